//! Gates around linear attention, and between the `[.., count, width]` streams of a residual path.
//!
//! The operands may have different float types. A result has that of the first.

use crate::activation::{softplus, swish};
use crate::normalize::reciprocal_rms;
use crate::prelude::*;

/// Applies a formula to floats that are all as wide as the first is computed.
fn of_floats<const N: usize>(
    b: &mut Builder,
    operands: [Value; N],
    write: impl for<'f> FnOnce([Term<'f>; N]) -> Term<'f>,
) -> Result {
    for x in operands {
        ensure!(b.dtype(x).is_float(), Model, "it does not apply to {}", b.dtype(x));
    }
    let dtype = b.dtype(operands[0]);
    formula(b, operands, |terms| write(terms.map(|x| x.cast(dtype.computed()))).cast(dtype))
}

/// `x * factor`.
pub fn times(b: &mut Builder, x: Value, factor: Value) -> Result {
    of_floats(b, [x, factor], |[x, factor]| x * factor)
}

/// `x + y * gate`, where the product is rounded first.
pub fn add_gated(b: &mut Builder, x: Value, [y, gate]: [Value; 2]) -> Result {
    let gate = spread_over(b, gate, y)?;
    times(b, y, gate).and_then(|y| b.binary(Add, x, y))
}

/// The logarithm of a linear attention's decay: `factor * softplus(x + bias)`.
pub fn decay(b: &mut Builder, [x, bias, factor]: [Value; 3]) -> Result {
    let (bias, factor) = (spread_over(b, bias, x)?, spread_over(b, factor, x)?);
    of_floats(b, [x, bias, factor], |[x, bias, factor]| (x + bias).with(softplus) * factor)
}

/// An RMS norm of each stream. The scale is for one stream or for all.
pub fn norm_by_stream(b: &mut Builder, x: Value, scale: Option<Value>, epsilon: f64) -> Result {
    let last = axis(-1, rank(b, x))?;
    let scale = match scale {
        Some(scale) => {
            let width = b.shape(x)[last].clone();
            let count = b[scale].ty.count().floor_div(width.maximum(1));
            b.reshape(scale, &[count, width])?
        }
        None => b.number(x, 1.0),
    };
    let scale = spread_over(b, scale, x)?;
    of_floats(b, [x, scale], |[x, scale]| {
        x * x.with(|b, x| reciprocal_rms(b, x, &[last], epsilon)) * scale
    })
}

/// An RMS norm of each run of as many elements as `scale` has, times the swish or sigmoid of `gate`.
pub fn gated_rms_norm(
    b: &mut Builder,
    [x, scale, gate]: [Value; 3],
    epsilon: f64,
    by_swish: bool,
) -> Result {
    let (shape, [width], last) =
        (b.shape(x).to_vec(), dimensions(b, scale)?, axis(-1, rank(b, x))?);
    let runs = [&shape[..last], &[shape[last].floor_div(width.maximum(1)), width]].concat();
    let gate = b.conform(gate, &shape, "the gate does not have the input's shape")?;
    widened(b, x, |b, x| {
        let x = b.reshape(x, &runs)?;
        let y = norm_by_stream(b, x, Some(scale), epsilon)?;
        let y = b.reshape(y, &shape)?;
        of_floats(b, [y, gate], |[y, gate]| {
            y * if by_swish { gate.with(|b, gate| swish(b, gate, 1.0)) } else { gate.map(Sigmoid) }
        })
    })
}

/// `factor` times the sum of the streams, each times its gates.
pub fn merge_streams(b: &mut Builder, [x, gates]: [Value; 2], factor: f64) -> Result {
    let (across, gates) = ([axis(-2, rank(b, x))?], spread_over(b, gates, x)?);
    let sums =
        of_floats(b, [x, gates], |[x, gates]| (x * gates).reduce(ReduceOp::Sum, &across) * factor)?;
    without_axes(b, sums, &across)
}

/// Adds `[.., width]` news to each stream, times its gates. Before that, a `[.., from, to]` matrix may
/// mix the streams.
pub fn feed_streams(b: &mut Builder, [x, news, gates]: [Value; 3], mix: Option<Value>) -> Result {
    let across = axis(-2, rank(b, x))?;
    let news = with_axis(b, news, across)?;
    let (news, gates) = (spread_over(b, news, x)?, spread_over(b, gates, x)?);
    widened(b, x, |b, mut x| {
        if let Some(mix) = mix {
            let shape = [&b.shape(x)[..=across], &b.shape(x)[across..=across]].concat();
            let mix = b.conform(mix, &shape, "the matrix does not fit the streams")?;
            let terms = [with_axis(b, x, across + 1)?, with_axis(b, mix, across + 2)?];
            // There are too few streams for a matrix product to pay.
            x = of_floats(b, terms, |[x, mix]| (x * mix).reduce(ReduceOp::Sum, &[across]))?;
            x = without_axes(b, x, &[across])?;
        }
        of_floats(b, [x, news, gates], |[x, news, gates]| x + news * gates)
    })
}
