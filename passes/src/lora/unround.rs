//! Taking the rounding of activations out of a quantised graph, so that gradients pass through it.

use tenfuse_ir::BinaryOp::{Add, Div, Mul};
use tenfuse_ir::formula::formula;
use tenfuse_ir::{Builder, DType, Graph, Op, Result, UnaryOp, Value};

use crate::fixed::{fixed_values, matrix_beneath};
use crate::pattern::Pattern;
use crate::quantized::{centred, viewed_like};
use crate::rewrite::{Site, rewrite};
use crate::simplify::dead_code;

/// Leaves the weights as integers, and each product as one of floats.
///
/// ```text
/// y = f32(dot(code(x / s) - z, w)) * s * t    =>   y = dot x, f32(w) * t      if s is x's own
/// y = f32(code(x / s) - z)                    =>   y = clip(x / s, least - z, most - z)
/// ```
pub(super) fn unround(graph: &Graph) -> Result<Graph> {
    let fixed = fixed_values(graph);
    let rewritten = rewrite(graph, |b, site| match site.node.op {
        _ if fixed[site.value] || site.node.ty.dtype != DType::F32 => Ok(None),
        Op::Binary(Mul) => product(b, graph, site, &|value| fixed[value]),
        Op::Cast(_) => steps(b, site.inputs[0]),
        _ => Ok(None),
    })?;
    dead_code(&rewritten)
}

/// The quotient that codes were rounded from, and their zero points, if `value` is the difference.
fn rounded_from(b: &mut Builder, value: Value) -> Result<Option<[Value; 3]>> {
    let Some([codes, zero]) = centred(b, value)? else { return Ok(None) };
    let cast = &b[b.base(codes)];
    let sum = matches!(cast.op, Op::Cast(_)).then(|| cast.inputs[0]);
    let quotient = sum.and_then(|sum| {
        b.either_way(sum, Add).find_map(|(rounded, _)| b.unary_of(rounded, UnaryOp::Round))
    });
    Ok(quotient.map(|quotient| [quotient, codes, zero]))
}

fn steps(b: &mut Builder, difference: Value) -> Result<Option<Value>> {
    let Some([quotient, codes, zero]) = rounded_from(b, difference)? else { return Ok(None) };
    let least = if b.dtype(codes).is_signed() { -128.0 } else { 0.0 };
    // Saturation stays, since a quantiser may have left a ReLU to it.
    let (quotient, zero) = (viewed_like(b, codes, quotient)?, b.cast(zero, DType::F32)?);
    let zero = b.composite(tenfuse_ir::Composite::StopGradient, &[zero])?;
    let clipped = formula(b, [quotient, zero], |[x, zero]| {
        x.cast(DType::F32).max(least - zero).min(least + 255.0 - zero)
    });
    clipped.map(Some)
}

fn product(
    b: &mut Builder,
    graph: &Graph,
    site: &Site<'_>,
    is_fixed: &dyn Fn(Value) -> bool,
) -> Result<Option<Value>> {
    // The sums and the two scales are multiplied in either order.
    let split = |x: Value| {
        let both = graph.binary_of(graph.base(x), Mul).filter(|_| !is_fixed(x));
        both.map_or(vec![x], |(first, second)| vec![first, second])
    };
    let factors = Vec::from_iter(site.node.inputs.iter().flat_map(|&x| split(x)));
    let integers = |&x: &Value| {
        let dot = *graph[x].inputs.first().filter(|_| matches!(graph[x].op, Op::Cast(_)))?;
        let is_layer = graph[graph.base(dot)].op == Op::Dot && graph.dtype(dot) == DType::I32;
        is_layer
            .then_some(dot)
            .filter(|&dot| is_fixed(graph.base(graph[graph.base(dot)].inputs[1])))
    };
    let scale = factors.iter().find(|&&x| is_fixed(graph.base(x)));
    let (3, Some(sums), Some(&scale)) = (factors.len(), factors.iter().find_map(integers), scale)
    else {
        return Ok(None);
    };
    let (sums, scale) = (site.copy_of(sums), site.copy_of(graph.base(scale)));
    let [left, right] = [0, 1].map(|position| b[b.base(sums)].inputs[position]);
    let Some([quotient, codes, _]) = rounded_from(b, left)? else { return Ok(None) };
    let (columns, count) =
        (b.shape(right).last().cloned().unwrap_or_default(), b[scale].ty.count());
    let Some((x, step)) = b.binary_of(quotient, Div).filter(|_| count == 1 || count == columns)
    else {
        return Ok(None);
    };
    let is_step = |&factor: &Value| b.base(site.copy_of(factor)) == b.base(step);
    if !factors.iter().any(is_step) || b.dtype(x) != DType::F32 {
        return Ok(None);
    }
    let Some(found) = matrix_beneath(b, right, false) else { return Ok(None) };
    let (x, matrix) = (viewed_like(b, codes, x)?, found.matrix(b)?);
    b.set_origin(b[b.base(sums)].origin.clone());
    let scale = b.reshape(scale, &[count])?;
    let weights = formula(b, [matrix, scale], |[codes, scale]| codes.cast(DType::F32) * scale)?;
    let y = b.matmul(x, weights)?;
    viewed_like(b, sums, y).map(Some)
}
