//! Lists of tensors, whose length and shapes may depend on data.

use tenfuse_ir::ReduceOp::{Max, Min, Prod, Sum};

use crate::index::Places;
use crate::pad::pad_axis;
use crate::prelude::*;

/// A list of any length, as three vectors.
#[derive(Clone, Copy)]
pub struct Packed {
    /// The elements of its tensors, one tensor after another.
    pub data: Value,
    /// Their shapes, one after another. Each is filled up to the highest rank with -1.
    pub shapes: Value,
    /// How many elements each has.
    pub counts: Value,
    /// The ranks that they may have.
    pub ranks: Ranks,
}

/// A set of ranks.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Ranks(u128);

impl Ranks {
    /// Those of some values.
    pub fn of(b: &Builder, values: &[Value]) -> Self {
        values.iter().fold(Self::default(), |all, &x| all.or(Self::only(rank(b, x))))
    }

    fn only(rank: usize) -> Self {
        const { assert!(tenfuse_ir::limits::AXES < u128::BITS as usize) };
        Self(1 << rank)
    }

    /// Those that are in either.
    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    fn highest(self) -> usize {
        self.0.checked_ilog2().unwrap_or(0) as usize
    }

    fn all(self) -> Result<Vec<usize>> {
        ensure!(self.0 != 0, Model, "the sequence is always empty");
        Ok((0..=self.highest()).filter(|rank| self.0 >> rank & 1 == 1).collect())
    }
}

/// A tensor that comes from a list.
pub enum Element {
    /// Its rank is known.
    Plain(Value),
    /// Its rank as a rank-0 i64, and a tensor for each that it may be, of which the others mean nothing.
    Choice(Value, Vec<Value>),
}

impl Packed {
    /// Packs tensors.
    pub fn of(b: &mut Builder, dtype: DType, values: &[Value]) -> Result<Self> {
        let ranks = Ranks::of(b, values);
        let filled = |&x| b.shape(x).iter().cloned().chain(std::iter::repeat(Size::from(-1)));
        let shapes = values.iter().flat_map(|x| filled(x).take(ranks.highest())).collect();
        let counts = values.iter().map(|&x| b[x].ty.count()).collect();
        let vectors: Vec<Value> = values.iter().map(|&x| flat(b, x)).collect::<Result<_>>()?;
        let data =
            if values.is_empty() { zeros(b, dtype, &[Size::ZERO]) } else { b.concat(&vectors, 0) }?;
        Ok(Self {
            data,
            shapes: b.add(Op::Sizes(shapes), &[])?,
            counts: b.add(Op::Sizes(counts), &[])?,
            ranks,
        })
    }

    /// Packs one tensor of any of these ranks, whose elements and shape are given as vectors.
    pub fn of_one(b: &mut Builder, [data, shape]: [Value; 2], ranks: Ranks) -> Result<Self> {
        let (width, counts) = (Size::from(ranks.highest()), vec![b[data].ty.count()]);
        let shapes = pad_axis(b, shape, 0, (Size::ZERO, &width - b[shape].ty.count()), -1.0)?;
        let shapes = b.reshape(shapes, &[width])?;
        Ok(Self { data, shapes, counts: b.add(Op::Sizes(counts), &[])?, ranks })
    }

    /// The same list, with room for further ranks.
    pub fn widened(&self, b: &mut Builder, others: Ranks) -> Result<Self> {
        let (ranks, mut shapes) = (self.ranks.or(others), self.shapes);
        let more = ranks.highest() - self.ranks.highest();
        if more > 0 {
            shapes = self.rows(b)?;
            shapes = pad_axis(b, shapes, 1, (Size::ZERO, more.into()), -1.0)?;
            shapes = flat(b, shapes)?;
        }
        Ok(Self { shapes, ranks, ..*self })
    }

    /// The shapes, as a matrix.
    fn rows(&self, b: &mut Builder) -> Result {
        b.reshape(self.shapes, &[b.shape(self.counts)[0].clone(), self.ranks.highest().into()])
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

    /// One of its tensors.
    pub fn at(&self, b: &mut Builder, position: &Size) -> Result<Element> {
        let (ranks, width) = (self.ranks.all()?, self.ranks.highest());
        let row = b.slice(self.shapes, 0, Span::new(position * width, width))?;
        let read = |b: &mut Builder, data: Value, shape: Value| {
            let (shape, start) = (b.measure(shape)?, self.offset(b, position)?);
            let flat = b.slice(data, 0, Span::new(start, shape.iter().product::<Size>()))?;
            b.reshape(flat, &shape)
        };
        if ranks.len() == 1 {
            return read(b, self.data, row).map(Element::Plain);
        }
        // A choice that means nothing has one element, which the list itself may lack.
        let data = pad_axis(b, self.data, 0, (Size::ZERO, Size::ONE), 0.0)?;
        let real = ranks_of(b, row).and_then(|real| single(b, real))?;
        let choices = ranks.into_iter().map(|rank| {
            let shape = shapes_if(b, row, real, rank)?;
            read(b, data, shape)
        });
        Ok(Element::Choice(real, choices.collect::<Result<_>>()?))
    }

    /// Replaces the tensors from `start` up to `end` by those of `new`.
    pub fn splice(&self, b: &mut Builder, [start, end]: [Size; 2], new: &Self) -> Result<Self> {
        let (old, new) = (self.widened(b, new.ranks)?, new.widened(b, self.ranks)?);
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
                old.shapes,
                new.shapes,
                [&start, &end].map(|at| at * old.ranks.highest()),
            )?,
            counts: replace(self.counts, new.counts, [start, end])?,
            ranks: old.ranks,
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
        Ok(Self { data, shapes, counts, ranks: Ranks::only(rank) })
    }

    /// Joins the tensors along an axis, which is a new one if it `stacks`.
    pub fn join(&self, b: &mut Builder, along: i64, stacks: bool) -> Result<Element> {
        let (mut ranks, rows, added) = (self.ranks.all()?, self.rows(b)?, usize::from(stacks));
        if ranks.len() == 1 {
            return join(b, [self.data, rows], along, stacks).map(Element::Plain);
        }
        axis(along, self.ranks.highest() + added)?;
        ranks.retain(|rank| axis(along, rank + added).is_ok());
        let each = ranks_of(b, rows)?;
        let [least, real] = [Min, Max].map(|op| reduced(b, op, each, &[0, 1]));
        let (bounds, count) = (measure_all(b, &[least?, real.clone()?])?, b.shape(rows)[0].clone());
        b.require(Condition::equal(&bounds[0], &bounds[1]), "the tensors to join differ in rank")?;
        b.require(Condition::at_most(ranks[0], &bounds[0]), "the tensors lack the axis to join")?;
        // A choice that means nothing joins tensors of one element.
        let (data, real) = (pad_axis(b, self.data, 0, (Size::ZERO, count), 0.0)?, real?);
        let choices = ranks.into_iter().map(|rank| {
            let shapes = shapes_if(b, rows, real, rank)?;
            let total =
                formula(b, [shapes], |[x]| x.reduce(Prod, &[1]).reduce(Sum, &[0]).with(flat))?;
            let total = b.measure(total)?.remove(0);
            let data = b.slice(data, 0, Span::new(0, total))?;
            join(b, [data, shapes], along, stacks)
        });
        let choices: Vec<Value> = choices.collect::<Result<_>>()?;
        if let [only] = choices[..] {
            return Ok(Element::Plain(only));
        }
        Ok(Element::Choice(b.binary_with(Add, real, added as f64)?, choices))
    }
}

/// The ranks of the filled shapes along the last axis, which remains.
fn ranks_of(b: &mut Builder, shapes: Value) -> Result {
    let last = rank(b, shapes) - 1;
    formula(b, [shapes], |[sizes]| sizes.at_least(0.0).cast(DType::I64).reduce(Sum, &[last]))
}

/// The first `rank` sizes of filled shapes if that is the `real` rank, and otherwise as many ones.
fn shapes_if(b: &mut Builder, shapes: Value, real: Value, rank: usize) -> Result {
    let sizes = b.slice(shapes, b.shape(shapes).len() - 1, Span::new(0, rank))?;
    formula(b, [sizes, real], |[sizes, real]| sizes.unless(real.differs(rank as f64), 1.0))
}

/// Joins tensors of one rank, whose shapes are the rows of a matrix.
fn join(b: &mut Builder, [data, mut shapes]: [Value; 2], along: i64, stacks: bool) -> Result {
    let (count, rank) = (b.shape(shapes)[0].clone(), b.shape(shapes)[1].as_usize().unwrap_or(0));
    let axis = axis(along, rank + usize::from(stacks))?;
    if stacks {
        let mut parts = crate::view::split(b, shapes, 1, &[axis.into(), (rank - axis).into()])?;
        parts.insert(1, b.full(&[count.clone(), Size::ONE], Scalar::from_int(DType::I64, 1))?);
        shapes = b.concat(&parts, 1)?;
    }
    let (lens, rows) =
        (b.slice(shapes, 1, Span::new(axis, 1))?, b.positions(&[count.clone(), Size::ONE], 0)?);
    // A tensor of length 0 need not agree with the others. If all are such, the first decides.
    let is_spare = formula(b, [lens, rows], |[len, row]| {
        len.equals(0.0) & (row + len.reduce(Sum, &[0])).above(0.0)
    })?;
    let summary = [Min, Max, Sum].map(|op| {
        let identity = b.scalar(op.identity(DType::I64));
        formula(b, [shapes, identity], |[x, identity]| {
            x.unless(is_spare, identity).reduce(op, &[0])
        })
    });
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
        return b.reshape(data, &shape);
    }
    let lens = b.reshape(lens, &[count])?;
    let parts = parts(b, lens, &shape[axis])?;
    let places = places(b, &shape, axis, parts)?;
    b.take(data, places, 0)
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
