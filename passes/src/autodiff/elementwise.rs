//! The derivatives of elementwise operations.

use std::f64::consts::FRAC_2_SQRT_PI;

use tenfuse_ir::formula::formula;
use tenfuse_ir::{BinaryOp, DType, Node, Op, ReduceOp, Result, Size, UnaryOp, Value, unlisted};

use super::backward::{Backward, Cotangent};
use super::zeros_like;
use crate::pattern::Pattern;

impl Backward<'_> {
    #[deny(clippy::wildcard_enum_match_arm)]
    pub(super) fn unary(&mut self, op: UnaryOp, x: Value, y: Value, g: Cotangent) -> Result<()> {
        use UnaryOp::*;
        let from = match op {
            Neg => return self.pass(x, |s| Ok(g.with(s.b.unary(Neg, g.value)?))),
            Floor | Ceil | Round | Not => return self.pass(x, |s| Ok(g.with(zeros_like(s.b, x)?))),
            // A result that was rounded to a half type would lose too much in a difference.
            Tanh | Sigmoid | Expm1 if self.b.dtype(x).is_half() => x,
            Sqrt | Exp | Expm1 | Tanh | Sigmoid => y,
            Abs | Log | Log1p | Sin | Cos | Erf => x,
            other => unlisted(other),
        };
        let is_norm = op == Sqrt && self.is_sum_of_powers(x);
        self.chain(x, g, |s| {
            let saved = s.saved([from])?;
            formula(s.b, saved, |[v]| {
                let (one, result) = (v.like(1.0), || if from == y { v } else { v.map(op) });
                match op {
                    Abs => v.like(0.0).unless(v.above(0.0), 1.0).unless(v.below(0.0), -1.0),
                    // A norm has a kink at 0, where PyTorch gives 0.
                    Sqrt if is_norm => (v.like(0.5) / v).unless(v.equals(0.0), 0.0),
                    Sqrt => v.like(0.5) / v,
                    Exp => v,
                    Expm1 => result() + 1.0,
                    Log => one / v,
                    Log1p => one / (v + 1.0),
                    Sin => v.map(Cos),
                    Cos => -v.map(Sin),
                    Tanh => one - result().pow(2.0),
                    Erf => (-(v * v)).map(Exp) * FRAC_2_SQRT_PI,
                    Sigmoid => result() * (one - result()),
                    Neg | Floor | Ceil | Round | Not => v.like(0.0),
                    other => unlisted(other),
                }
            })
        })
    }

    /// A divisor, or 1 if its dividend is a sum of no elements, as in the mean of an empty axis. No
    /// element gets that cotangent, but an infinity in it would make the next derivative NaN.
    fn unless_nothing_is_summed(&mut self, dividend: Value, divisor: Value) -> Result<Value> {
        let sum = &self.b[dividend];
        let Op::Reduce(ReduceOp::Sum, axes) = &sum.op else { return Ok(divisor) };
        let count: Size = axes.iter().map(|&axis| &self.b.shape(sum.inputs[0])[axis]).product();
        if Size::ONE.at_most(&count) {
            return Ok(divisor);
        }
        let (any, one) = (self.b.size_value(&count, DType::Bool)?, self.b.number(divisor, 1.0));
        self.b.select(any, divisor, one)
    }

    /// Whether a root of this value is a p-norm: it is a sum or a mean of `|x|^p`, which may have
    /// only one term.
    fn is_sum_of_powers(&self, mut value: Value) -> bool {
        let is_magnitude = |x: Value| self.b[self.b.base(x)].op == Op::Unary(UnaryOp::Abs);
        loop {
            let Node { op, inputs, .. } = &self.b[value];
            match op {
                // A mean may be spelled as a product.
                Op::Binary(BinaryOp::Mul) if self.b.float(inputs[1]).is_some() => {}
                Op::Binary(BinaryOp::Mul) => {
                    // Small powers are products by now.
                    let is_cube = |(square, x)| {
                        is_magnitude(x) && self.b.binary_of(square, BinaryOp::Mul) == Some((x, x))
                    };
                    return inputs[0] == inputs[1]
                        || self.b.either_way(value, BinaryOp::Mul).any(is_cube);
                }
                Op::Binary(BinaryOp::Pow) => {
                    return is_magnitude(inputs[0]) || self.is_even(inputs[1]);
                }
                Op::Pad(_) if self.b.float(inputs[1]) == Some(0.0) => {}
                Op::Reduce(ReduceOp::Sum, _) | Op::Binary(BinaryOp::Div) | Op::Cast(_) => {}
                op if op.is_view() => {}
                _ => return false,
            }
            value = inputs[0];
        }
    }

    /// Whether an exponent is one even number. Exporters store such numbers as weights.
    fn is_even(&self, mut exponent: Value) -> bool {
        loop {
            match &self.b[self.b.base(exponent)] {
                Node { op: Op::Cast(_), inputs, .. } => exponent = inputs[0],
                Node { op: Op::Constant(x) | Op::Weight { tensor: x, .. }, .. } => {
                    return x.len() == 1 && x.scalars().all(|p| p.to_f64() % 2.0 == 0.0);
                }
                _ => return false,
            }
        }
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    pub(super) fn binary(
        &mut self,
        op: BinaryOp,
        [a, b]: [Value; 2],
        y: Value,
        g: Cotangent,
    ) -> Result<()> {
        use BinaryOp::*;
        match op {
            Add => [a, b].into_iter().try_for_each(|x| self.pass(x, |_| Ok(g))),
            Sub => {
                self.pass(a, |_| Ok(g))?;
                self.unary(UnaryOp::Neg, b, y, g)
            }
            Mul if a == b => self.chain(a, g, |s| {
                let [a] = s.saved([a])?;
                s.b.binary_with(Mul, a, 2.0)
            }),
            Mul => {
                if self.needs(a) && self.needs(b) {
                    self.saved([a, b])?;
                }
                self.chain(a, g, |s| Ok(s.saved([b])?[0]))?;
                self.chain(b, g, |s| Ok(s.saved([a])?[0]))
            }
            Div => {
                self.chain(a, g, |s| {
                    let [b] = s.saved([b])?;
                    let b = s.unless_nothing_is_summed(a, b)?;
                    formula(s.b, [b], |[b]| b.like(1.0) / b)
                })?;
                self.chain(b, g, |s| {
                    let saved = s.saved([b, y])?;
                    formula(s.b, saved, |[b, y]| -y / b)
                })
            }
            Rem => {
                self.pass(a, |_| Ok(g))?;
                self.chain(b, g, |s| {
                    let saved = s.saved([a, b, y])?;
                    formula(s.b, saved, |[a, b, y]| ((y - a) / b).map(UnaryOp::Round))
                })
            }
            Pow => self.power([a, b], y, g),
            Max | Min => [(a, b), (b, a)].into_iter().try_for_each(|(own, other)| {
                self.pass(own, |s| {
                    let ([own, other], g) = (s.saved([own, other])?, s.widen(g.value)?);
                    let value = formula(s.b, [own, other, g], |[own, other, g]| {
                        let lost = if op == Max { own.below(other) } else { own.above(other) };
                        g.unless(own.equals(other), g * 0.5).unless(lost, 0.0)
                    })?;
                    Ok(Cotangent { value, masked: true })
                })
            }),
            And | Or | Xor => Ok(()),
            other => unlisted(other),
        }
    }

    /// `x^0` and `0^x` are constant, although the general formulas give NaN for them.
    fn power(&mut self, [base, exponent]: [Value; 2], y: Value, g: Cotangent) -> Result<()> {
        let is_norm = self.is_sum_of_powers(base);
        self.chain(base, g, |s| {
            let saved = s.saved([base, exponent])?;
            formula(s.b, saved, |[base, exponent]| {
                let slope = |flat| exponent * base.unless(flat, 1.0).pow(exponent - 1.0);
                if !is_norm {
                    return slope(exponent.equals(0.0) & base.equals(0.0));
                }
                // A norm has a kink at 0, where PyTorch gives 0.
                let kink = exponent.at_least(0.0) & exponent.below(1.0) & base.equals(0.0);
                slope(kink).unless(kink, 0.0)
            })
        })?;
        self.chain(exponent, g, |s| {
            let saved = s.saved([base, exponent, y])?;
            formula(s.b, saved, |[base, exponent, y]| {
                let flat = base.equals(0.0) & exponent.at_least(0.0);
                y * base.unless(flat, 1.0).map(UnaryOp::Log)
            })
        })
    }

    pub(super) fn select(
        &mut self,
        condition: Value,
        [yes, no]: [Value; 2],
        g: Cotangent,
    ) -> Result<()> {
        let (condition, zero) = (self.recall(condition)?, self.b.number(g.value, 0.0));
        [(yes, [g.value, zero]), (no, [zero, g.value])].into_iter().try_for_each(|(x, [a, b])| {
            self.pass(x, |s| Ok(Cotangent { value: s.b.select(condition, a, b)?, masked: true }))
        })
    }
}
