//! The derivatives of reductions and scans.

use tenfuse_ir::formula::{Term, formula};
use tenfuse_ir::{Builder, Op, ReduceOp, Result, Value, unlisted};
use tenfuse_ops::{along_axis, reversed};

use super::backward::{Backward, Cotangent};
use super::movement::added_at;

impl Backward<'_> {
    #[deny(clippy::wildcard_enum_match_arm)]
    pub(super) fn reduce(
        &mut self,
        op: ReduceOp,
        axes: &[usize],
        x: Value,
        y: Value,
        g: Cotangent,
    ) -> Result<()> {
        let shape = self.b.shape(x).to_vec();
        match op {
            ReduceOp::Sum => self.pass(x, |s| Ok(g.with(s.b.broadcast_to(g.value, &shape)?))),
            ReduceOp::Max | ReduceOp::Min => self.pass(x, |s| {
                let ([x, y], wide) = (s.saved([x, y])?, s.widen(g.value)?);
                let dtype = s.b.dtype(x);
                let shares = formula(s.b, [x, y, wide], |[x, y, g]| {
                    let ties = x.equals(y).cast(dtype).reduce(ReduceOp::Sum, axes).max(1.0);
                    g.like(0.0).unless(x.equals(y), g / ties)
                })?;
                Ok(Cotangent { value: shares, masked: true })
            }),
            ReduceOp::Prod => self.chain(x, g, |s| {
                let [x] = s.saved([x])?;
                let own = Zeros::of(s.b, x)?;
                let all = own.combine(&own, |op, [part, _]| s.b.reduce(op, part, axes))?;
                product_of_others(s.b, &own, &all)
            }),
            other => unlisted(other),
        }
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    pub(super) fn scan(
        &mut self,
        op: ReduceOp,
        axis: usize,
        x: Value,
        y: Value,
        g: Cotangent,
    ) -> Result<()> {
        let shape = self.b.shape(x).to_vec();
        self.pass(x, |s| {
            let wide = s.widen(g.value)?;
            let value = match op {
                ReduceOp::Sum => sums_from_the_end(s.b, wide, axis)?,
                // As in PyTorch, the latest of equal elements gets the gradient.
                ReduceOp::Max | ReduceOp::Min => {
                    let ([x, y], at) = (s.saved([x, y])?, s.b.positions(&shape, axis)?);
                    let records =
                        formula(s.b, [x, y, at], |[x, y, at]| at.unless(!x.equals(y), 0.0))?;
                    let holders = s.b.add(Op::Scan(ReduceOp::Max, axis), &[records])?;
                    added_at(s.b, &shape, &along_axis(axis, shape.len()), wide, &[holders])?
                }
                ReduceOp::Prod => {
                    let [x] = s.saved([x])?;
                    running_product(s.b, x, wide, axis)?
                }
                other => unlisted(other),
            };
            Ok(g.with(value))
        })
    }
}

fn sums_from_the_end(b: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let backwards = reversed(b, x, axis)?;
    let sums = b.add(Op::Scan(ReduceOp::Sum, axis), &[backwards])?;
    reversed(b, sums, axis)
}

/// Factors with their zeros set apart, so that one factor can be divided out of a product again.
///
/// A lone zero stays in as a value, which makes the second derivative right as well. The third is
/// not, where three factors are exactly zero.
pub(super) struct Zeros {
    /// The product of the factors that are not zero.
    rest: Value,
    /// How many are zero.
    count: Value,
    /// The sum of those.
    sum: Value,
}

impl Zeros {
    /// Each element as a product of its own.
    pub fn of(b: &mut Builder, x: Value) -> Result<Self> {
        let dtype = b.dtype(x);
        Ok(Self {
            rest: formula(b, [x], |[x]| x.unless(x.equals(0.0), 1.0))?,
            count: formula(b, [x], |[x]| x.equals(0.0).cast(dtype))?,
            sum: formula(b, [x], |[x]| x.like(0.0).unless(x.equals(0.0), x))?,
        })
    }

    /// Applies a function to each part of two products, with the way that such parts combine.
    pub fn combine(
        &self,
        other: &Self,
        mut with: impl FnMut(ReduceOp, [Value; 2]) -> Result<Value>,
    ) -> Result<Self> {
        Ok(Self {
            rest: with(ReduceOp::Prod, [self.rest, other.rest])?,
            count: with(ReduceOp::Sum, [self.count, other.count])?,
            sum: with(ReduceOp::Sum, [self.sum, other.sum])?,
        })
    }
}

/// The product of `count` zeros whose sum is given.
fn product_of_zeros<'f>(count: Term<'f>, sum: Term<'f>) -> Term<'f> {
    sum.unless(count.below(1.0), 1.0).unless(count.above(1.0), 0.0)
}

/// The product `all` without its factor `own`.
pub(super) fn product_of_others(b: &mut Builder, own: &Zeros, all: &Zeros) -> Result<Value> {
    let parts = [own.rest, own.count, own.sum, all.rest, all.count, all.sum];
    formula(b, parts, |[own_rest, own_count, own_sum, rest, count, sum]| {
        rest / own_rest * product_of_zeros(count - own_count, sum - own_sum)
    })
}

/// The gradient of a running product: for each factor, the sum over the later products of their
/// cotangents times their other factors.
fn running_product(b: &mut Builder, x: Value, g: Value, axis: usize) -> Result<Value> {
    let own = Zeros::of(b, x)?;
    let all = own.combine(&own, |op, [part, _]| b.add(Op::Scan(op, axis), &[part]))?;
    let parts = [g, all.rest, all.count, all.sum];
    let terms = [
        formula(b, parts, |[g, rest, count, sum]| g * rest * product_of_zeros(count, sum))?,
        formula(b, parts, |[g, rest, count, sum]| g * rest * product_of_zeros(count - 1.0, sum))?,
        formula(b, parts, |[g, rest, count, _]| g.like(0.0).unless(count.equals(2.0), g * rest))?,
    ];
    let sums = terms.iter().map(|&term| sums_from_the_end(b, term, axis));
    let sums: Vec<Value> = sums.collect::<Result<_>>()?;
    formula(b, [x, own.rest, sums[0], sums[1], sums[2]], |[x, own, usual, at_zero, doubled]| {
        (usual / own).unless(x.equals(0.0), at_zero - x * doubled)
    })
}
