//! The transposes of the operations that move elements about.

use tenfuse_ir::formula::formula;
use tenfuse_ir::graph::{Lookup, Span, WindowSpec};
use tenfuse_ir::{
    BinaryOp, Builder, Condition, DType, Op, ReduceOp, Result, Scalar, Size, Value, unlisted,
};
use tenfuse_ops::pad::pad_axis;
use tenfuse_ops::{along_axis, combined, reversed, without_axes};

use super::backward::{Backward, Cotangent};
use super::reduction::{Zeros, product_of_others};
use super::zeros_like;
use crate::pattern::Pattern;

/// The longest window whose gradient is a sum of shifted copies. A longer one is scattered.
const MOST_SHIFTS: usize = 8;
/// The most gradients of slices that are joined as one concat.
const MOST_JOINED: usize = 16;

impl Backward<'_> {
    pub(super) fn reshape(&mut self, x: Value, g: Cotangent) -> Result<()> {
        let shape = self.b.shape(x).to_vec();
        self.pass(x, |s| Ok(g.with(s.b.reshape(g.value, &shape)?)))
    }

    pub(super) fn permute(&mut self, order: &[usize], x: Value, g: Cotangent) -> Result<()> {
        let mut inverse: Vec<usize> = (0..order.len()).collect();
        inverse.sort_unstable_by_key(|&axis| order[axis]);
        self.pass(x, |s| Ok(g.with(s.b.permute(g.value, &inverse)?)))
    }

    pub(super) fn broadcast(&mut self, x: Value, g: Cotangent) -> Result<()> {
        let from = self.b.shape(x).to_vec();
        self.pass(x, |s| {
            let wide = s.widen(g.value)?;
            Ok(g.with(unbroadcast(s.b, wide, &from)?))
        })
    }

    pub(super) fn slice(&mut self, spans: &[Span], x: Value, g: Cotangent) -> Result<()> {
        let shape = self.b.shape(x).to_vec();
        self.pass(x, |s| {
            let mut value = g.value;
            for (axis, (span, size)) in spans.iter().zip(&shape).enumerate() {
                value = placed(s.b, value, axis, span, size)?;
            }
            Ok(g.with(value))
        })
    }

    pub(super) fn window(&mut self, spec: &WindowSpec, x: Value, g: Cotangent) -> Result<()> {
        let WindowSpec { axis, ref size, stride, dilation, .. } = *spec;
        let (shape, last) = (self.b.shape(x).to_vec(), self.b[x].ty.rank());
        let count = self.b.shape(g.value)[axis].clone();
        self.pass(x, |s| {
            let (wide, b) = (s.widen(g.value)?, &mut *s.b);
            let value = match size.as_usize() {
                Some(size) if size == stride && dilation == 1 => {
                    let order: Vec<_> = (0..=axis).chain([last]).chain(axis + 1..last).collect();
                    let (tiles, mut joined) = (b.permute(wide, &order)?, shape.clone());
                    joined[axis] = &count * size;
                    let tiles = b.reshape(tiles, &joined)?;
                    placed(b, tiles, axis, &Span::new(0, &joined[axis]), &shape[axis])?
                }
                Some(size @ ..=MOST_SHIFTS) => {
                    let shifted = (0..size).map(|offset| {
                        let part = b.slice(wide, last, Span::new(offset, 1))?;
                        let part = without_axes(b, part, &[last])?;
                        let span = Span::new(offset * dilation, &count).step_by(stride as i64);
                        placed(b, part, axis, &span, &shape[axis])
                    });
                    let shifted: Vec<Value> = shifted.collect::<Result<_>>()?;
                    combined(b, BinaryOp::Add, &shifted)?
                }
                _ => {
                    let windows = b.shape(wide).to_vec();
                    let at = [b.positions(&windows, axis)?, b.positions(&windows, last)?];
                    let index = formula(b, at, |[i, j]| i * stride as f64 + j * dilation as f64)?;
                    added_at(b, &shape, &along_axis(axis, last), wide, &[index])?
                }
            };
            Ok(g.with(value))
        })
    }

    pub(super) fn pad(
        &mut self,
        padding: &[(Size, Size)],
        [x, fill]: [Value; 2],
        g: Cotangent,
    ) -> Result<()> {
        let shape = self.b.shape(x).to_vec();
        self.pass(x, |s| {
            let spans = padding.iter().zip(&shape).map(|((before, _), len)| Span::new(before, len));
            Ok(g.with(s.b.add(Op::Slice(spans.collect()), &[g.value])?))
        })?;
        self.pass(fill, |s| {
            let [no, yes] = [0, 1].map(|bit| Scalar::from_int(DType::Bool, bit));
            let (ones, no) = (s.b.full(&shape, yes)?, s.b.scalar(no));
            let operands = [s.widen(g.value)?, s.b.add(Op::Pad(padding.into()), &[ones, no])?];
            let axes: Vec<usize> = (0..shape.len()).collect();
            let sum = formula(s.b, operands, |[g, inside]| {
                g.unless(inside, 0.0).reduce(ReduceOp::Sum, &axes)
            })?;
            Ok(g.with(s.b.reshape(sum, &[])?))
        })
    }

    pub(super) fn concat(&mut self, axis: usize, parts: &[Value], g: Cotangent) -> Result<()> {
        let mut start = Size::ZERO;
        for &part in parts {
            let span = Span::new(&start, &self.b.shape(part)[axis]);
            start = start + &span.len;
            self.pass(part, |s| Ok(g.with(s.b.slice(g.value, axis, span)?)))?;
        }
        Ok(())
    }

    pub(super) fn gather(
        &mut self,
        lookups: &[Lookup],
        inputs: &[Value],
        g: Cotangent,
    ) -> Result<()> {
        let shape = self.b.shape(inputs[0]).to_vec();
        self.pass(inputs[0], |s| {
            let (indices, wide) = (s.recall_all(&inputs[1..])?, s.widen(g.value)?);
            Ok(g.with(added_at(s.b, &shape, lookups, wide, &indices)?))
        })
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    pub(super) fn scatter(
        &mut self,
        lookups: &[Lookup],
        op: Option<ReduceOp>,
        inputs: &[Value],
        y: Value,
        g: Cotangent,
    ) -> Result<()> {
        let (data, updates, indices) = (inputs[0], inputs[1], self.recall_all(&inputs[2..])?);
        let gather = |b: &mut Builder, from: Value| {
            b.add(Op::Gather(lookups.into()), &[&[from], &indices[..]].concat())
        };
        let scatter = |b: &mut Builder, op: Option<ReduceOp>, [into, what]: [Value; 2]| {
            b.add(Op::Scatter(lookups.into(), op), &[&[into, what], &indices[..]].concat())
        };
        let picked = g.with(gather(self.b, g.value)?);
        let Some(op) = op else {
            self.pass(data, |s| {
                let zeros = zeros_like(s.b, updates)?;
                Ok(g.with(scatter(s.b, None, [g.value, zeros])?))
            })?;
            // Of the updates that go to one place, only the last has any effect.
            return self.pass(updates, |s| {
                let (places, ty) = (s.b.shape(data).to_vec(), s.b[updates].ty.clone());
                let keeps_apart = |(axis, size): (usize, &Size)| {
                    *size == 1 || lookups.contains(&Lookup::Along(axis))
                };
                if ty.shape.iter().enumerate().all(keeps_apart) {
                    return Ok(picked);
                }
                let none = s.b.full(&places, Scalar::from_int(DType::I64, -1))?;
                let turns = s.b.add(Op::Iota(ty.count()), &[])?;
                let turns = s.b.reshape(turns, &ty.shape)?;
                let last = scatter(s.b, Some(ReduceOp::Max), [none, turns])?;
                let operands = [picked.value, turns, gather(s.b, last)?];
                let kept = formula(s.b, operands, |[g, own, last]| g.unless(own.below(last), 0.0))?;
                Ok(g.with(kept))
            });
        };
        match op {
            ReduceOp::Sum => {
                self.pass(data, |_| Ok(g))?;
                self.pass(updates, |_| Ok(picked))
            }
            ReduceOp::Max | ReduceOp::Min => {
                let [old, new, y] = self.saved([data, updates, y])?;
                let (dtype, best) = (self.b.dtype(y), gather(self.b, y)?);
                let wins = |b: &mut Builder, pair| {
                    formula(b, pair, |[own, best]| own.equals(best).cast(dtype))
                };
                let wins = [wins(self.b, [old, y])?, wins(self.b, [new, best])?];
                let ties = scatter(self.b, Some(ReduceOp::Sum), wins)?;
                let ties = self.b.binary_with(BinaryOp::Max, ties, 1.0)?;
                self.chain(data, g, |s| s.b.binary(BinaryOp::Div, wins[0], ties))?;
                self.chain(updates, picked, |s| {
                    let ties = gather(s.b, ties)?;
                    s.b.binary(BinaryOp::Div, wins[1], ties)
                })
            }
            ReduceOp::Prod => {
                let [old, new] = self.saved([data, updates])?;
                let (old, new) = (Zeros::of(self.b, old)?, Zeros::of(self.b, new)?);
                let all = old.combine(&new, |op, pair| scatter(self.b, Some(op), pair))?;
                self.chain(data, g, |s| product_of_others(s.b, &old, &all))?;
                self.chain(updates, picked, |s| {
                    let all = all.combine(&all, |_, [part, _]| gather(s.b, part))?;
                    product_of_others(s.b, &new, &all)
                })
            }
            other => unlisted(other),
        }
    }

    pub(super) fn recall_all(&mut self, values: &[Value]) -> Result<Vec<Value>> {
        values.iter().map(|&value| self.recall(value)).collect()
    }
}

/// The sum of the gradients of two slices, if one ends where the other starts. As a concat it has
/// no zeros to add, and no load with a condition.
pub(super) fn side_by_side(b: &mut Builder, pair: [Value; 2]) -> Result<Option<Value>> {
    let padded = |value: Value| {
        let (Op::Pad(padding), &[x, fill]) = (&b[value].op, &b[value].inputs[..]) else {
            return None;
        };
        let mut axes = (0..padding.len()).filter(|&axis| padding[axis] != Default::default());
        let axis = axes.next().filter(|_| axes.next().is_none() && b.float(fill) == Some(0.0))?;
        Some((axis, padding[axis].clone(), x))
    };
    let [Some(one), Some(other)] = pair.map(padded) else { return Ok(None) };
    for ((axis, (before, _), low), (same, (start, after), high)) in [(&one, &other), (&other, &one)]
    {
        if axis != same || before + &b.shape(*low)[*axis] != *start {
            continue;
        }
        let parts = |x: Value| match b[x].op == Op::Concat(*axis) {
            true => b[x].inputs.clone(),
            false => vec![x],
        };
        let parts = [parts(*low), parts(*high)].concat();
        if parts.len() <= MOST_JOINED {
            let joined = b.concat(&parts, *axis)?;
            if *before == 0 && *after == 0 {
                return Ok(Some(joined));
            }
            let mut padding = vec![Default::default(); b[joined].ty.rank()];
            padding[*axis] = (before.clone(), after.clone());
            let zero = b.number(joined, 0.0);
            return b.add(Op::Pad(padding), &[joined, zero]).map(Some);
        }
    }
    Ok(None)
}

/// The transpose of a broadcast from a shape of the same rank.
pub(super) fn unbroadcast(b: &mut Builder, g: Value, from: &[Size]) -> Result<Value> {
    let (mut split, mut summed) = (Vec::new(), Vec::new());
    for (from, to) in from.iter().zip(b.shape(g)) {
        if from != to {
            summed.push(split.len());
        }
        if from == to || *from == 1 {
            split.push(to.clone());
        } else {
            // Only a call shows whether the size is 1. There are then `to` copies, or else one.
            let is_one = from.less(2) * Size::ZERO.less(from);
            split.extend([(to - 1) * is_one + 1, from.clone()]);
        }
    }
    let copies = b.reshape(g, &split)?;
    let sum = b.reduce(ReduceOp::Sum, copies, &summed)?;
    b.reshape(sum, from)
}

/// Zeros of a shape, to which each update is added where a gather would have read it from.
pub(super) fn added_at(
    b: &mut Builder,
    shape: &[Size],
    lookups: &[Lookup],
    updates: Value,
    indices: &[Value],
) -> Result<Value> {
    let zeros = b.full(shape, Scalar::from_int(b.dtype(updates), 0))?;
    let scatter = Op::Scatter(lookups.into(), Some(ReduceOp::Sum));
    b.add(scatter, &[&[zeros, updates], indices].concat())
}

/// The transpose of a slice: an axis of `size` with `x` at the positions of the span, else zeros.
fn placed(
    b: &mut Builder,
    mut x: Value,
    axis: usize,
    Span { start, step, len, .. }: &Span,
    size: &Size,
) -> Result<Value> {
    if *start == 0 && *step == 1 && (len == size || b.requires(&Condition::equal(size, len))) {
        return Ok(x);
    }
    let mut first = start.clone();
    if *step < 0 {
        (x, first) = (reversed(b, x, axis)?, start + (len - 1) * *step);
    }
    let gap = step.unsigned_abs() as usize - 1;
    if gap > 0 && *len != 1 {
        let mut shape = b.shape(x).to_vec();
        shape.insert(axis + 1, Size::ONE);
        x = b.reshape(x, &shape)?;
        x = pad_axis(b, x, axis + 1, (Size::ZERO, gap.into()), 0.0)?;
        shape.splice(axis..=axis + 1, [len * (gap + 1)]);
        x = b.reshape(x, &shape)?;
        x = b.slice(x, axis, Span::new(0, (&shape[axis] - gap).maximum(0)))?;
    }
    // An empty span may start anywhere.
    let spare = size - &b.shape(x)[axis];
    let before = if Size::ONE.at_most(len) { first } else { first.maximum(0).minimum(&spare) };
    let mut padding = vec![(Size::ZERO, Size::ZERO); b[x].ty.rank()];
    padding[axis] = (before.clone(), spare - before);
    if padding[axis] == (Size::ZERO, Size::ZERO) {
        return Ok(x);
    }
    let zero = b.number(x, 0.0);
    b.add(Op::Pad(padding), &[x, zero])
}
