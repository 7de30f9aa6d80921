//! Gradients that both differentiation and the backward operators of a front end need. In each, `g`
//! is the gradient of the result.

use tenfuse_ir::ReduceOp::Sum;

use crate::index::Places;
use crate::prelude::*;

/// That of a softmax's operand, from `g` and the result.
pub fn of_softmax(b: &mut Builder, both: [Value; 2], axes: &[usize]) -> Result {
    formula(b, both, |[g, y]| y * (g - (g * y).reduce(Sum, axes)))
}

/// That of a log-softmax's operand, from `g` and the exponential of the result.
pub fn of_log_softmax(b: &mut Builder, both: [Value; 2], axes: &[usize]) -> Result {
    formula(b, both, |[g, weights]| g - weights * g.reduce(Sum, axes))
}

/// That of a normalisation's operand, from `g`, the result `y` and what it multiplied by:
/// `(g - mean(g) - y * mean(g * y)) * scale`, without `mean(g)` unless it `centres`.
pub fn of_norm(
    b: &mut Builder,
    [g, y, scale]: [Value; 3],
    axes: &[usize],
    centres: bool,
) -> Result {
    let product = b.binary(Mul, g, y)?;
    let along = b.mean(product, axes)?;
    let level = if centres { b.mean(g, axes).and_then(|mean| b.binary(Sub, g, mean))? } else { g };
    formula(b, [level, y, along, scale], |[g, y, along, scale]| (g - y * along) * scale)
}

/// Those of `x`, the weight and the bias in `(x - mean) * scale * weight + bias`. The statistics are of
/// `x` along `axes`, or else are fixed. The last two gradients are summed along `shared`.
pub fn of_affine_norm(
    b: &mut Builder,
    [g, x]: [Value; 2],
    [mean, scale]: [Value; 2],
    weight: Option<Value>,
    axes: Option<&[usize]>,
    shared: &[usize],
) -> Result<[Value; 3]> {
    let y = formula(b, [x, mean, scale], |[x, mean, scale]| (x - mean) * scale)?;
    let weighted =
        |b: &mut Builder, x: Value| weight.map_or(Ok(x), |weight| b.binary(Mul, x, weight));
    let dx = match axes {
        // A weight that is the same along the axes can wait, and the sums are then those below.
        Some(axes) if axes == shared => {
            weighted(b, scale).and_then(|scale| of_norm(b, [g, y, scale], axes, true))?
        }
        Some(axes) => weighted(b, g).and_then(|g| of_norm(b, [g, y, scale], axes, true))?,
        None => weighted(b, scale).and_then(|scale| b.binary(Mul, g, scale))?,
    };
    Ok([dx, formula(b, [g, y], |[g, y]| (g * y).reduce(Sum, shared))?, b.reduce(Sum, g, shared)?])
}

/// That of a table of `rows` rows, from `g` and the indices. The row `padding` gets none. If `by_count`,
/// each row's is divided by how often it is used.
pub fn of_embedding(
    b: &mut Builder,
    [g, indices]: [Value; 2],
    rows: Size,
    padding: &Size,
    by_count: bool,
) -> Result {
    let width =
        b.shape(g).last().cloned().ok_or_else(|| error!(Model, "the gradient has no axes"))?;
    let (indices, table) = (as_indices(b, indices)?, zeros(b, b.dtype(g), &[rows, width])?);
    let (places, column) =
        (Places::by_axis(b, table, &[(0, indices)], 0)?, with_axis(b, indices, rank(b, indices))?);
    let g = if *padding == -1 {
        g
    } else {
        formula(b, [g, column], |[g, at]| g.unless(at.equals(padding), 0.0))?
    };
    match by_count {
        true => places.scatter_mean(b, [table, g], false),
        false => places.scatter(b, [table, g], Some(Sum)),
    }
}

/// The value of `new`, whose gradient goes unchanged to the finite elements of `old`.
pub fn straight_through(b: &mut Builder, old: Value, new: Value) -> Result {
    if !b.dtype(old).is_float() {
        return Ok(new);
    }
    let [held, new] = [old, new].map(|x| b.composite(Composite::StopGradient, &[x]));
    formula(b, [old, held?, new?], |[old, held, new]| {
        let nothing = held - old;
        new - new.like(0.0).unless(nothing.at_most(0.0), nothing)
    })
}
