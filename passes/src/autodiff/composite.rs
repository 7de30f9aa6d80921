//! The derivatives of composites. A rule of its own is for one whose decomposition would lose
//! accuracy, keep too much in memory, or treat a kink otherwise than PyTorch does.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI};

use tenfuse_ir::ReduceOp::Min;
use tenfuse_ir::UnaryOp::{Erf, Exp, Sigmoid, Sqrt};
use tenfuse_ir::formula::formula;
use tenfuse_ir::{
    BinaryOp, Builder, Composite, DType, Op, Real, Result, Scalar, Size, Value, bail,
};
use tenfuse_ops::gradients;

use super::backward::{Backward, Cotangent};
use super::movement::unbroadcast;
use crate::pattern::Pattern;

/// Beyond this, the derivative of either GELU is exactly 0 or 1 even in f64.
const GELU_SATURATES: f64 = 40.0;

impl Backward<'_> {
    #[deny(clippy::wildcard_enum_match_arm)]
    pub(super) fn composite(
        &mut self,
        composite: &Composite,
        inputs: &[Value],
        y: Value,
        g: Cotangent,
    ) -> Result<()> {
        let x = inputs[0];
        match composite {
            Composite::StopGradient => Ok(()),
            Composite::Dropout(_) => self.pass(x, |_| Ok(g)),
            Composite::Relu => self.pass(x, |s| {
                let operands = [s.recall(y)?, g.value];
                Ok(g.with(formula(s.b, operands, |[y, g]| g.unless(y.at_most(0.0), 0.0))?))
            }),
            Composite::Clip => self.clip([x, inputs[1], inputs[2]], g),
            Composite::Gelu => self.chain(x, g, |s| {
                let saved = s.saved([x])?;
                formula(s.b, saved, |[x]| {
                    let density = (x * x * -0.5).map(Exp) * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0);
                    (x * FRAC_1_SQRT_2).map(Erf) * 0.5 + 0.5 + x * density
                })
            }),
            Composite::GeluTanh => self.chain(x, g, |s| {
                let saved = s.saved([x])?;
                formula(s.b, saved, |[x]| {
                    let (x, root) = (x.max(-GELU_SATURATES).min(GELU_SATURATES), FRAC_2_PI.sqrt());
                    let cubic = x * x * (2.0 * 0.044715 * root);
                    let gate = ((cubic + 2.0 * root) * x).map(Sigmoid);
                    gate * ((x.like(1.0) - gate) * x * (cubic * 3.0 + 2.0 * root) + 1.0)
                })
            }),
            Composite::FirstMax(axes) => self.first_max(axes, x, y, g),
            Composite::Softmax(axes) => self.pass(x, |s| {
                let y = s.wide_result(composite, x, y)?;
                let (y, wide) = (s.tamed(g, y)?, s.widen(g.value)?);
                Ok(g.with(gradients::of_softmax(s.b, [wide, y], axes)?))
            }),
            Composite::LogSoftmax(axes) => self.pass(x, |s| {
                let mut y = s.wide_result(composite, x, y)?;
                // A loss picks a class, and the scatter that its gradient makes ends a kernel.
                if matches!(s.b[s.b.base(g.value)].op, Op::Scatter(..)) {
                    y = s.b.add(Op::Recall, &[y])?;
                }
                let weights = s.b.unary(Exp, y)?;
                let (weights, wide) = (s.tamed(g, weights)?, s.widen(g.value)?);
                Ok(g.with(gradients::of_log_softmax(s.b, [wide, weights], axes)?))
            }),
            Composite::Standardize(axes, epsilon) | Composite::RmsNormalize(axes, epsilon) => {
                self.normalization(composite, axes, *epsilon, [x, y], g)
            }
            // The rows that a select discards are typically those that see no key, and are NaN.
            &Composite::Attention { scale, zero_nan } => {
                self.attention(scale, zero_nan || g.masked, inputs, g)
            }
            // Rounding has no slope, so the gradient passes straight through it.
            Composite::CodedDot(spec) => {
                self.decomposed(&Composite::CodedDot(spec.rounding(false)), inputs, g)
            }
            Composite::L2Normalize(..)
            | Composite::AttentionGradient { .. }
            | Composite::IntegerDot
            | Composite::IntegerConv(_)
            | Composite::BlockDot(_)
            | Composite::BatchNorm { .. }
            | Composite::LayerNorm(..)
            | Composite::RmsNorm(..)
            | Composite::InstanceNorm(_)
            | Composite::GroupNorm(..) => self.decomposed(composite, inputs, g),
            other => bail!(Unsupported, "{} has no derivative", other.name()),
        }
    }

    /// The result `y` of a composite of `x`, computed again if a half type has rounded it.
    fn wide_result(&mut self, composite: &Composite, x: Value, y: Value) -> Result<Value> {
        if !self.b.dtype(y).is_half() {
            return self.recall(y);
        }
        let [x] = self.saved([x])?;
        self.b.composite(composite.clone(), &[x])
    }

    fn clip(&mut self, inputs: [Value; 3], g: Cotangent) -> Result<()> {
        let [x, low, high] = self.saved(inputs)?;
        let wide = self.widen(g.value)?;
        for (position, operand) in inputs.into_iter().enumerate() {
            self.pass(operand, |s| {
                let value = formula(s.b, [x, low, high, wide], |[x, low, high, g]| {
                    let chosen = match position {
                        0 => x.at_least(low) & x.at_most(high),
                        1 => x.below(low) & low.at_most(high),
                        _ => x.above(high) | high.below(low),
                    };
                    g.like(0.0).unless(chosen, g)
                })?;
                Ok(g.with(summed_to(s.b, value, operand)?))
            })?;
        }
        Ok(())
    }

    fn first_max(&mut self, axes: &[usize], x: Value, y: Value, g: Cotangent) -> Result<()> {
        let mut window = vec![Size::ONE; self.b[x].ty.rank()];
        axes.iter().for_each(|&axis| window[axis] = self.b.shape(x)[axis].clone());
        let count: Size = window.iter().product();
        // Narrow integers vectorise better.
        let dtype = if count.at_most(i64::from(i32::MAX)) { DType::I32 } else { DType::I64 };
        self.pass(x, |s| {
            let at = s.b.add(Op::Iota(count.clone()), &[])?;
            let (at, real) = (s.b.reshape(at, &window)?, unpadded(s.b, x)?);
            let operands = [s.recall(x)?, s.recall(y)?, at, real, g.value];
            let value = formula(s.b, operands, |[x, y, at, real, g]| {
                let (at, is_best) = (at.cast(dtype), (x.equals(y) | !x.equals(x)) & real);
                let first = at.like(&count).unless(is_best, at).reduce(Min, axes);
                g.like(0.0).unless(at.equals(first), g)
            })?;
            Ok(g.with(value))
        })
    }

    fn normalization(
        &mut self,
        composite: &Composite,
        axes: &[usize],
        Real(epsilon): Real,
        [x, y]: [Value; 2],
        g: Cotangent,
    ) -> Result<()> {
        let centres = matches!(composite, Composite::Standardize(..));
        self.pass(x, |s| {
            // These are the nodes of the decomposition, so they merge with the forward pass.
            let mut centred = s.widen(x)?;
            if centres {
                let mean = s.b.mean(centred, axes)?;
                centred = s.b.binary(BinaryOp::Sub, centred, mean)?;
            }
            let square = s.b.binary(BinaryOp::Mul, centred, centred)?;
            let variance = s.b.mean(square, axes)?;
            let scale = formula(s.b, [variance], |[v]| v.like(1.0) / (v + epsilon).map(Sqrt))?;

            let (y, wide) = (s.wide_result(composite, x, y)?, s.widen(g.value)?);
            Ok(g.with(gradients::of_norm(s.b, [wide, y, scale], axes, centres)?))
        })
    }
}

/// Whether each element of `x` is other than a pool's padding, which ties with an element of -inf.
fn unpadded(b: &mut Builder, x: Value) -> Result<Value> {
    let [no, yes] = [0, 1].map(|truth| Scalar::from_int(DType::Bool, truth));
    let pad = b[b.base(x)].clone();
    let is_lowest = |fill: Value| b.float(fill) == Some(f64::NEG_INFINITY);
    if !matches!(pad.op, Op::Pad(_)) || !is_lowest(pad.inputs[1]) {
        return Ok(b.scalar(yes));
    }
    let chain = std::iter::successors(Some(x), |&view| b[view].inputs.first().copied());
    let views: Vec<Op> = chain.map(|view| b[view].op.clone()).take_while(Op::is_view).collect();
    let shape = b.shape(pad.inputs[0]).to_vec();
    let operands = [b.full(&shape, yes)?, b.scalar(no)];
    let padded = b.add(pad.op, &operands)?;
    views.into_iter().rev().try_fold(padded, |value, view| b.add(view, &[value]))
}

/// Sums a cotangent back over the axes along which an operand was broadcast to it.
fn summed_to(b: &mut Builder, g: Value, operand: Value) -> Result<Value> {
    let shape = b.shape(operand).to_vec();
    let mut aligned = vec![Size::ONE; b[g].ty.rank() - shape.len()];
    aligned.extend(shape.iter().cloned());
    let sum = unbroadcast(b, g, &aligned)?;
    b.reshape(sum, &shape)
}
