//! Named operations that are defined by one decomposition into simpler ones.
//!
//! The decomposition gives a composite its shape and its meaning. Half types are widened to f32 for
//! the whole of it and rounded once.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::{BlockSpec, Builder, ConvSpec, Op, Value, attention};
use crate::BinaryOp::{Add, Div, Max, Min, Mul, Sub};
use crate::formula::formula;
use crate::{Condition, DType, Real, ReduceOp, Result, Size, UnaryOp, bail, ensure, list};

/// A named operation. Variances are biased, and a `scale` or `bias` broadcasts unless it is said
/// to be per channel: a vector along axis 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Composite {
    /// `max(x, 0)`.
    Relu,
    /// `(x, low, high)`: `min(max(x, low), high)`. The bounds broadcast.
    Clip,
    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    Gelu,
    /// The tanh formula for GELU, which is a different function.
    GeluTanh,
    /// The maximum over these axes, which remain with size 1. Unlike a reduction, it gives its
    /// whole gradient to the first of equal elements.
    FirstMax(Vec<usize>),
    /// Softmax over these axes together.
    Softmax(Vec<usize>),
    /// The logarithm of a softmax.
    LogSoftmax(Vec<usize>),
    /// `(x - mean) / sqrt(variance + epsilon)` over these axes.
    Standardize(Vec<usize>, Real),
    /// `x / sqrt(mean(x * x) + epsilon)` over these axes.
    RmsNormalize(Vec<usize>, Real),
    /// `x / sqrt(max(sum(x * x), epsilon))` over these axes.
    L2Normalize(Vec<usize>, Real),
    /// `(query, key, value, mask?)`: `softmax(scale * query key' + mask) value`. The operands are
    /// `[batch.., queries, depth]`, `[batch.., keys, depth]`, `[batch.., keys, width]` and
    /// `[batch.., queries, keys]`.
    Attention {
        /// The factor on the scores.
        scale: Real,
        /// Whether weights that are NaN, as in a row masked wholly with -inf, count as 0.
        zero_nan: bool,
    },
    /// `(a, b, a_zero, b_zero)`: the i32 product `(a - a_zero) (b - b_zero)`. Each zero point has
    /// the type and shape of its operand.
    IntegerDot,
    /// `(x, codes, scale, zero?)`: the product of `x`, which is `[m, k]`, and `(code - zero) * scale`.
    /// The u8 `codes` are `[k / 2, n]` and hold two rows each, the first in the low four bits. The
    /// others have a row for each block of this many rows, and `zero` is 8 if it is left out.
    BlockDot(usize),
    /// `x`. In training mode, this share of the elements is dropped.
    Dropout(Real),
    /// `x`, which gradients treat as a constant.
    StopGradient,
    /// `(x, scale, bias, mean, variance)`, the last four per channel.
    BatchNorm {
        /// What is added to the variance.
        epsilon: Real,
        /// In training mode, the weight of a batch's statistics in the running ones.
        momentum: Real,
    },
    /// `(x, scale, bias?)`, standardised over these axes.
    LayerNorm(Vec<usize>, Real),
    /// `(x, scale)`, normalised by the root mean square over these axes.
    RmsNorm(Vec<usize>, Real),
    /// `(x, scale, bias)`, the last two per channel, standardised over the axes after the channels.
    InstanceNorm(Real),
    /// `(x, scale, bias)`, the last two per channel, standardised within this many groups of
    /// channels.
    GroupNorm(usize, Real),
    /// `(x, codes, scale, zero?)`: as [`Composite::BlockDot`], for any format. The u8 `codes` are
    /// `[k * bits / 8, n]`.
    CodedDot(BlockSpec),
    /// `(x, weights, x_zero, weights_zero)`: the i32 convolution of `x - x_zero` with
    /// `weights - weights_zero`. Each zero point has the type and shape of its operand.
    IntegerConv(ConvSpec),
    /// `(query, key, value, gradient, mask?)`: the gradients of an [`Composite::Attention`]'s first
    /// three operands, given that of its result. They lie one below another in a value of
    /// `[batch.., queries + 2 * keys, max(depth, width)]`, with zeros to the right of a narrow one.
    AttentionGradient {
        /// The factor on the scores.
        scale: Real,
        /// Whether weights that are NaN count as 0.
        zero_nan: bool,
    },
}

impl Composite {
    /// The name in text forms.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Relu => "relu",
            Self::Clip => "clip",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_tanh",
            Self::FirstMax(_) => "first_max",
            Self::Softmax(_) => "softmax",
            Self::LogSoftmax(_) => "log_softmax",
            Self::Standardize(..) => "standardize",
            Self::RmsNormalize(..) => "rms_normalize",
            Self::L2Normalize(..) => "l2_normalize",
            Self::Attention { .. } => "attention",
            Self::IntegerDot => "integer_dot",
            Self::IntegerConv(_) => "integer_conv",
            Self::BlockDot(_) => "block_dot",
            Self::Dropout(_) => "dropout",
            Self::StopGradient => "stop_gradient",
            Self::BatchNorm { .. } => "batch_norm",
            Self::LayerNorm(..) => "layer_norm",
            Self::RmsNorm(..) => "rms_norm",
            Self::InstanceNorm(_) => "instance_norm",
            Self::GroupNorm(..) => "group_norm",
            Self::CodedDot(_) => "coded_dot",
            Self::AttentionGradient { .. } => "attention_gradient",
        }
    }

    /// The format of the weights, if this is a product with weights in blocks.
    pub fn blocks(&self) -> Option<BlockSpec> {
        match *self {
            Self::BlockDot(block) => Some(BlockSpec::new(4, block)),
            Self::CodedDot(spec) => Some(spec),
            _ => None,
        }
    }

    /// Where an attention or its gradient has its mask, if it has one: after all other operands.
    #[doc(hidden)]
    pub fn mask_position(&self) -> Option<usize> {
        match self {
            Self::Attention { .. } => Some(3),
            Self::AttentionGradient { .. } => Some(4),
            _ => None,
        }
    }

    /// Adds the decomposition, which may use simpler composites.
    pub fn expand(&self, b: &mut Builder, inputs: &[Value]) -> Result<Value> {
        let Some(&first) = inputs.first() else { bail!(Model, "{} needs operands", self.name()) };
        let dtype = b.dtype(first);
        let is_exact = matches!(
            self,
            Self::Relu | Self::Clip | Self::FirstMax(_) | Self::Dropout(_) | Self::StopGradient
        );
        if is_exact
            || matches!(
                self,
                Self::IntegerDot | Self::IntegerConv(_) | Self::BlockDot(_) | Self::CodedDot(_)
            )
        {
            return self.decompose(b, inputs);
        }
        ensure!(dtype.is_float(), Model, "{} does not apply to {dtype}", self.name());
        let wide = inputs.iter().map(|&input| b.cast(input, dtype.computed()));
        let wide: Vec<Value> = wide.collect::<Result<_>>()?;
        let result = self.decompose(b, &wide)?;
        b.cast(result, dtype)
    }

    fn decompose(&self, b: &mut Builder, inputs: &[Value]) -> Result<Value> {
        match (self, inputs) {
            (Self::Relu, &[x]) => b.binary_with(Max, x, 0.0),
            (Self::Clip, &[x, low, high]) => {
                let raised = b.binary(Max, x, low)?;
                b.binary(Min, raised, high)
            }
            (Self::Gelu, &[x]) => {
                let scaled = b.binary_with(Mul, x, FRAC_1_SQRT_2)?;
                gate(b, x, UnaryOp::Erf, scaled)
            }
            (Self::GeluTanh, &[x]) => {
                let square = b.binary(Mul, x, x)?;
                let factor = b.binary_with(Mul, square, 0.044715 * FRAC_2_PI.sqrt())?;
                let factor = b.binary_with(Add, factor, FRAC_2_PI.sqrt())?;
                let scaled = b.binary(Mul, x, factor)?;
                gate(b, x, UnaryOp::Tanh, scaled)
            }
            (Self::FirstMax(axes), &[x]) => b.reduce(ReduceOp::Max, x, axes),
            (Self::Softmax(axes), &[x]) => {
                let (_, exp, sum) = exponentials(b, x, axes)?;
                times_reciprocal(b, exp, sum)
            }
            (Self::LogSoftmax(axes), &[x]) => {
                let (shifted, _, sum) = exponentials(b, x, axes)?;
                let log = b.unary(UnaryOp::Log, sum)?;
                b.binary(Sub, shifted, log)
            }
            (Self::Standardize(axes, epsilon), &[x]) => {
                let mean = b.mean(x, axes)?;
                let centred = b.binary(Sub, x, mean)?;
                b.composite(Self::RmsNormalize(axes.clone(), *epsilon), &[centred])
            }
            (Self::RmsNormalize(axes, epsilon), &[x]) => {
                let square = b.binary(Mul, x, x)?;
                let mean = b.mean(square, axes)?;
                let padded = b.binary_with(Add, mean, epsilon.0)?;
                let root = b.unary(UnaryOp::Sqrt, padded)?;
                times_reciprocal(b, x, root)
            }
            (Self::L2Normalize(axes, epsilon), &[x]) => {
                let square = b.binary(Mul, x, x)?;
                let sum = b.reduce(ReduceOp::Sum, square, axes)?;
                let floored = b.binary_with(Max, sum, epsilon.0)?;
                let root = b.unary(UnaryOp::Sqrt, floored)?;
                times_reciprocal(b, x, root)
            }
            (&Self::Attention { scale, zero_nan }, &[query, key, value, ref mask @ ..])
                if mask.len() <= 1 =>
            {
                let weights = attention::weights(b, [query, key], mask, scale, zero_nan)?;
                b.add(Op::Dot, &[weights, value])
            }
            (
                &Self::AttentionGradient { scale, zero_nan },
                &[query, key, value, gradient, ref mask @ ..],
            ) if mask.len() <= 1 => {
                let weights = attention::weights(b, [query, key], mask, scale, zero_nan)?;
                attention::gradients(b, [query, key, value], [weights, gradient], scale)
            }
            (Self::IntegerDot, &[x, y, x_zero, y_zero]) => {
                let factors = [centred(b, x, x_zero)?, centred(b, y, y_zero)?];
                b.add(Op::Dot, &factors)
            }
            (Self::IntegerConv(spec), &[x, weights, x_zero, weights_zero]) => {
                let factors = [centred(b, x, x_zero)?, centred(b, weights, weights_zero)?];
                b.add(Op::Conv(spec.clone()), &factors)
            }
            (_, &[x, codes, scale, ref zero @ ..])
                if let Some(spec) = self.blocks().filter(|_| zero.len() <= 1) =>
            {
                spec.multiply(b, [x, codes, scale], zero.first().copied())
            }
            (Self::Dropout(Real(ratio)), &[x]) => {
                ensure!((0.0..=1.0).contains(ratio), Model, "cannot drop a share of {ratio}");
                Ok(x)
            }
            (Self::StopGradient, &[x]) => Ok(x),
            (Self::BatchNorm { epsilon, .. }, &[x, scale, bias, mean, variance]) => {
                let padded = b.binary_with(Add, variance, epsilon.0)?;
                let root = b.unary(UnaryOp::Sqrt, padded)?;
                let factor = b.binary(Div, scale, root)?;
                let shift = b.binary(Mul, mean, factor)?;
                let shift = b.binary(Sub, bias, shift)?;
                per_channel(b, x, factor, shift)
            }
            (Self::LayerNorm(axes, epsilon), &[x, scale, ref bias @ ..]) if bias.len() <= 1 => {
                let normal = b.composite(Self::Standardize(axes.clone(), *epsilon), &[x])?;
                affine(b, normal, scale, bias.first().copied())
            }
            (Self::RmsNorm(axes, epsilon), &[x, scale]) => {
                let normal = b.composite(Self::RmsNormalize(axes.clone(), *epsilon), &[x])?;
                affine(b, normal, scale, None)
            }
            (Self::InstanceNorm(epsilon), &[x, scale, bias]) => {
                let axes = (2..b[x].ty.rank()).collect();
                let normal = b.composite(Self::Standardize(axes, *epsilon), &[x])?;
                per_channel(b, normal, scale, bias)
            }
            (&Self::GroupNorm(groups, epsilon), &[x, scale, bias])
                if groups > 0 && b[x].ty.rank() >= 2 =>
            {
                let shape = b.shape(x).to_vec();
                let divisible = Condition::equal(shape[1].modulo(groups), 0);
                b.require(divisible, "the channels leave a remainder over the groups")?;
                let rest = shape[1].floor_div(groups) * shape[2..].iter().product::<Size>();
                let grouped = b.reshape(x, &[shape[0].clone(), groups.into(), rest])?;
                let normal = b.composite(Self::Standardize(vec![2], epsilon), &[grouped])?;
                let normal = b.reshape(normal, &shape)?;
                per_channel(b, normal, scale, bias)
            }
            _ => {
                let types = list(inputs.iter().map(|&input| &b[input].ty));
                bail!(Model, "this {} does not apply to ({types})", self.name())
            }
        }
    }
}

/// 8-bit integers less their zero points, as i32.
fn centred(b: &mut Builder, x: Value, zero: Value) -> Result<Value> {
    let (ty, other) = (&b[x].ty, &b[zero].ty);
    let fits = matches!(ty.dtype, DType::U8 | DType::I8) && ty == other;
    ensure!(fits, Model, "{ty} and {other} are not 8-bit integers and their zero points");
    formula(b, [x, zero], |[x, zero]| x.cast(DType::I32) - zero.cast(DType::I32))
}

/// `x * (1 + function(argument)) / 2`.
fn gate(b: &mut Builder, x: Value, function: UnaryOp, argument: Value) -> Result<Value> {
    let signed = b.unary(function, argument)?;
    let half = b.binary_with(Mul, signed, 0.5)?;
    let gate = b.binary_with(Add, half, 0.5)?;
    b.binary(Mul, x, gate)
}

/// `x` less its maximum, the exponential of that, and the sum of those.
fn exponentials(b: &mut Builder, x: Value, axes: &[usize]) -> Result<(Value, Value, Value)> {
    let max = b.reduce(ReduceOp::Max, x, axes)?;
    let shifted = b.binary(Sub, x, max)?;
    let exp = b.unary(UnaryOp::Exp, shifted)?;
    Ok((shifted, exp, b.reduce(ReduceOp::Sum, exp, axes)?))
}

/// `x / divisor` with one division per row. The divisors here are square roots or at least 1, so
/// their reciprocals cannot overflow.
fn times_reciprocal(b: &mut Builder, x: Value, divisor: Value) -> Result<Value> {
    let one = b.number(x, 1.0);
    let reciprocal = b.binary(Div, one, divisor)?;
    b.binary(Mul, x, reciprocal)
}

/// `x * scale + bias`, in the shape of `x`.
fn affine(b: &mut Builder, x: Value, scale: Value, bias: Option<Value>) -> Result<Value> {
    let shape = b.shape(x).to_vec();
    let scale = b.broadcast_to(scale, &shape)?;
    let scaled = b.binary(Mul, x, scale)?;
    let Some(bias) = bias else { return Ok(scaled) };
    let bias = b.broadcast_to(bias, &shape)?;
    b.binary(Add, scaled, bias)
}

fn per_channel(b: &mut Builder, x: Value, scale: Value, bias: Value) -> Result<Value> {
    let rank = b[x].ty.rank();
    let (scale, bias) = (b.along(scale, 1, rank)?, b.along(bias, 1, rank)?);
    affine(b, x, scale, Some(bias))
}
