//! Lists of tensors, whose length and shapes may depend on data.

use tenfuse_ir::ReduceOp::{Max, Min, Prod, Sum};

use crate::index::Places;
use crate::prelude::*;

/// A list of any length, as three vectors.
#[derive(Clone, Copy)]
pub struct Packed {
    /// The elements of its tensors, one tensor after another.
    pub data: Value,
    /// Their shapes, one after another.
    pub shapes: Value,
    /// How many elements each has.
    pub counts: Value,
    /// The rank of every tensor, unless there has never been one.
    pub rank: Option<usize>,
}

/// The rank that two lists share.
pub fn common_rank(a: Option<usize>, b: Option<usize>) -> Result<Option<usize>> {
    let agree = a.zip(b).is_none_or(|(a, b)| a == b);
    ensure!(agree, Unsupported, "tensors of different ranks need a sequence of fixed length");
    Ok(a.or(b))
}

impl Packed {
    /// Packs tensors of one rank.
    pub fn of(b: &mut Builder, dtype: DType, values: &[Value]) -> Result<Self> {
        let rank = values.iter().try_fold(None, |all, &x| common_rank(all, Some(rank(b, x))))?;
        let shapes = values.iter().flat_map(|&x| b.shape(x).to_vec()).collect();
        let counts = values.iter().map(|&x| b[x].ty.count()).collect();
        let vectors: Vec<Value> = values.iter().map(|&x| flat(b, x)).collect::<Result<_>>()?;
        let data =
            if values.is_empty() { zeros(b, dtype, &[Size::ZERO]) } else { b.concat(&vectors, 0) }?;
        Ok(Self {
            data,
            shapes: b.add(Op::Sizes(shapes), &[])?,
            counts: b.add(Op::Sizes(counts), &[])?,
            rank,
        })
    }

    /// How many elements the first `position` tensors have.
    fn offset(&self, b: &mut Builder, position: &Size) -> Result<Size> {
        if *position == b.shape(self.counts)[0] {
            return Ok(b.shape(self.data)[0].clone());
        }
        let before = b.slice(self.counts, 0, Span::new(0, position))?;
        let total = b.reduce(Sum, before, &[0])?;
        Ok(b.measure(total)?.remove(0))
    }

    fn known_rank(&self) -> Result<usize> {
        self.rank.ok_or_else(|| error!(Model, "the sequence is always empty"))
    }

    /// One of its tensors.
    pub fn at(&self, b: &mut Builder, position: &Size) -> Result {
        let rank = self.known_rank()?;
        let shape = b.slice(self.shapes, 0, Span::new(position * rank, rank))?;
        let (shape, start) = (b.measure(shape)?, self.offset(b, position)?);
        let flat = b.slice(self.data, 0, Span::new(start, shape.iter().product::<Size>()))?;
        b.reshape(flat, &shape)
    }

    /// Replaces the tensors from `start` up to `end` by those of `new`.
    pub fn splice(&self, b: &mut Builder, [start, end]: [Size; 2], new: &Self) -> Result<Self> {
        let rank = common_rank(self.rank, new.rank)?;
        let first = self.offset(b, &start)?;
        let last = if start == end { first.clone() } else { self.offset(b, &end)? };
        // Said so, an append leaves the old elements where they are.
        let appends = start == b.shape(self.counts)[0];
        let mut replace = |old: Value, new: Value, [start, end]: [Size; 2]| {
            if appends {
                return b.concat(&[old, new], 0);
            }
            let rest = &b.shape(old)[0] - &end;
            let head = b.slice(old, 0, Span::new(0, start))?;
            let parts = [head, new, b.slice(old, 0, Span::new(end, rest))?];
            b.concat(&parts, 0)
        };
        Ok(Self {
            data: replace(self.data, new.data, [first, last])?,
            shapes: replace(
                self.shapes,
                new.shapes,
                [&start, &end].map(|at| at * rank.unwrap_or(0)),
            )?,
            counts: replace(self.counts, new.counts, [start, end])?,
            rank,
        })
    }

    /// Cuts an axis into parts of length `chunk`. Those lack the axis if it is `dropped`.
    pub fn split_evenly(
        b: &mut Builder,
        x: Value,
        axis: usize,
        chunk: &Size,
        dropped: bool,
    ) -> Result<Self> {
        let size = &b.shape(x)[axis].clone();
        let (part, positions) = (iota(b, size.ceil_div(chunk))?, iota(b, size)?);
        let starts = with_size(b, Mul, part, chunk)?;
        let lens = formula(b, [starts], |[start]| (start.like(size) - start).min(chunk))?;
        let owners = formula(b, [positions], |[at]| at / chunk)?;
        Self::of_parts(b, x, axis, [starts, lens, owners], dropped)
    }

    /// Cuts an axis by a vector of lengths that is itself of any length.
    pub fn split(b: &mut Builder, x: Value, axis: usize, lens: Value) -> Result<Self> {
        ensure!(rank(b, lens) == 1, Model, "{} is not a list of lengths", b[lens].ty);
        let (size, lens) = (b.shape(x)[axis].clone(), b.cast(lens, DType::I64)?);
        let total = formula(b, [lens], |[lens]| lens.reduce(Sum, &[0]).with(single))?;
        // Measuring the least length refuses a negative one.
        let least = formula(b, [lens], |[lens]| lens.reduce(Min, &[0]).min(0.0).with(single))?;
        let total = measure_all(b, &[total, least])?.remove(0);
        b.require(Condition::equal(total, &size), "the parts do not add up to the axis")?;
        let parts = parts(b, lens, &size)?;
        Self::of_parts(b, x, axis, parts, false)
    }

    fn of_parts(
        b: &mut Builder,
        x: Value,
        axis: usize,
        parts: [Value; 3],
        dropped: bool,
    ) -> Result<Self> {
        let (shape, total, count) = (b.shape(x).to_vec(), b[x].ty.count(), b[parts[1]].ty.count());
        let (places, empty) = (places(b, &shape, axis, parts)?, zeros(b, b.dtype(x), &[total])?);
        let data = Places::flat(places).scatter(b, [empty, x], None)?;
        let whole = b.add(Op::Sizes(shape.clone()), &[])?;
        let operands = [whole, iota(b, shape.len())?, b.along(parts[1], 0, 2)?];
        let shapes =
            formula(b, operands, |[whole, at, len]| whole.unless(at.equals(axis as f64), len))?;
        let counts = b.reduce(Prod, shapes, &[1])?;
        let kept: Vec<Size> =
            (0..shape.len()).filter(|&at| !dropped || at != axis).map(Size::from).collect();
        let (rank, kept) = (kept.len(), b.add(Op::Sizes(kept), &[])?);
        let shapes = b.take(shapes, kept, 1)?;
        let (shapes, counts) = (b.reshape(shapes, &[&count * rank])?, b.reshape(counts, &[count])?);
        Ok(Self { data, shapes, counts, rank: Some(rank) })
    }

    /// Joins the tensors along an axis, which is a new one if it `stacks`.
    pub fn join(&self, b: &mut Builder, along: i64, stacks: bool) -> Result {
        let (rank, count) = (self.known_rank()?, b.shape(self.counts)[0].clone());
        let axis = axis(along, rank + usize::from(stacks))?;
        let mut shapes = b.reshape(self.shapes, &[count.clone(), rank.into()])?;
        if stacks {
            let mut parts = crate::view::split(b, shapes, 1, &[axis.into(), (rank - axis).into()])?;
            parts.insert(1, b.full(&[count.clone(), Size::ONE], Scalar::from_int(DType::I64, 1))?);
            shapes = b.concat(&parts, 1)?;
        }
        let summary = [Min, Max, Sum].map(|op| b.reduce(op, shapes, &[0]));
        let summary = b.concat(&summary.into_iter().collect::<Result<Vec<_>>>()?, 0)?;
        let summary = b.measure(summary)?;
        let [least, most, total] =
            [0, 1, 2].map(|row| summary.chunks(summary.len() / 3).nth(row).unwrap_or_default());
        let mut shape = most.to_vec();
        shape[axis] = total[axis].clone();
        for other in (0..shape.len()).filter(|&other| other != axis) {
            let agree = Condition::equal(&least[other], &most[other]);
            b.require(agree, "the tensors to join differ in size")?;
        }
        if axis == 0 {
            return b.reshape(self.data, &shape);
        }
        let lens = b.slice(shapes, 1, Span::new(axis, 1))?;
        let lens = b.reshape(lens, &[count])?;
        let parts = parts(b, lens, &shape[axis])?;
        let places = places(b, &shape, axis, parts)?;
        b.take(self.data, places, 0)
    }
}

/// For parts of an axis with these lengths: their starts, their lengths, and the part of each position.
fn parts(b: &mut Builder, lens: Value, size: &Size) -> Result<[Value; 3]> {
    let (ends, count) = (b.add(Op::Scan(Sum, 0), &[lens])?, b.shape(lens).to_vec());
    // A position is in the part whose number is how many have ended by then.
    let terms =
        [zeros(b, DType::I64, &[size + 1])?, b.full(&count, Scalar::from_int(DType::I64, 1))?];
    let ending = Places::flat(ends).scatter(b, terms, Some(Sum))?;
    let ended = b.add(Op::Scan(Sum, 0), &[ending])?;
    Ok([b.binary(Sub, ends, lens)?, lens, b.slice(ended, 0, Span::new(0, size))?])
}

/// Where each element of a tensor lies when an axis is cut into [`parts`] and those are packed.
fn places(
    b: &mut Builder,
    shape: &[Size],
    axis: usize,
    [starts, lens, owners]: [Value; 3],
) -> Result {
    let [outer, inner] =
        [&shape[..axis], &shape[axis + 1..]].map(|sizes| sizes.iter().product::<Size>());
    let grouped = [outer.clone(), shape[axis].clone(), inner.clone()];
    let [row, at, column] = [0, 1, 2].map(|axis| b.positions(&grouped, axis));
    let [start, len] = [starts, lens].map(|x| b.take(x, owners, 0).and_then(|x| b.along(x, 1, 3)));
    let places =
        formula(b, [row?, at?, column?, start?, len?], |[row, at, column, start, len]| {
            (start * &outer + row * len + (at - start)) * &inner + column
        })?;
    b.reshape(places, shape)
}
