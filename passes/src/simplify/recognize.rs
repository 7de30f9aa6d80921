//! Finding normalisations, softmax and GELU where an exporter has spelled them out.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use tenfuse_ir::BinaryOp::{Add, Div, Max, Mul, Sub};
use tenfuse_ir::{Composite, DType, Graph, Op, Real, ReduceOp, Result, Size, UnaryOp, Value};

use crate::pattern::Pattern;
use crate::rewrite::rewrite;

/// Replaces a spelled-out composite by its name. Only structure, axes and constants count, and an
/// intermediate value that has another user stays.
///
/// ```text
/// d = x - mean(x); y = d / sqrt(mean(d * d) + eps)   =>   y = standardize x
/// y = x * (erf(x / 1.4142135) + 1) * 0.5             =>   y = gelu x
/// ```
pub(crate) fn recognize(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| {
        if !site.node.ty.dtype.is_float() || !matches!(site.node.op, Op::Binary(Mul | Div)) {
            return Ok(None);
        }
        let found = normalization(graph, site.value).or_else(|| gelu(graph, site.value));
        let Some((composite, x)) = found else { return Ok(None) };
        b.set_origin(graph.origin_between(&[x], site.value));
        b.composite(composite, &[site.copy_of(x)]).map(Some)
    })
}

fn normalization(g: &Graph, value: Value) -> Option<(Composite, Value)> {
    let (x, divisor) = quotient(g, value)?;
    if let Some((summed, axes)) = reduction(g, divisor, ReduceOp::Sum) {
        let (scores, max) = g.binary_of(g.unary_of(x, UnaryOp::Exp)?, Sub)?;
        let shifted = reduction(g, g.unbroadcast(max), ReduceOp::Max)? == (scores, axes);
        return (summed == x && shifted).then(|| (Composite::Softmax(axes.into()), scores));
    }
    let is_square = |square: Value| g.binary_of(square, Mul) == Some((x, x));
    let l2 = |sum: Value, epsilon: f64| {
        let (square, axes) = reduction(g, sum, ReduceOp::Sum)?;
        is_square(square).then(|| (Composite::L2Normalize(axes.into(), Real(epsilon)), x))
    };
    if let Some((norm, floor)) = at_least(g, divisor) {
        // max(sqrt(s), e) is sqrt(max(s, e * e)) as long as the type can hold e * e.
        let holds = floor > 0.0 && ((floor * floor) as f32).is_normal();
        return l2(g.unary_of(norm, UnaryOp::Sqrt).filter(|_| holds)?, floor * floor);
    }
    let radicand = g.unary_of(divisor, UnaryOp::Sqrt)?;
    if let Some((sum, floor)) = at_least(g, radicand) {
        return l2(sum, floor);
    }
    let (variance, epsilon) = g.with_number(radicand, Add)?;
    let (square, axes) = mean(g, variance)?;
    let centred = g.binary_of(x, Sub).filter(|&(raw, centre)| {
        mean(g, g.unbroadcast(centre)).is_some_and(|found| found == (raw, axes))
    });
    is_square(square).then(|| match centred {
        Some((raw, _)) => (Composite::Standardize(axes.into(), Real(epsilon)), raw),
        None => (Composite::RmsNormalize(axes.into(), Real(epsilon)), x),
    })
}

/// `x` and `d` in `x / broadcast(d)` or `x * broadcast(1 / d)`.
fn quotient(g: &Graph, value: Value) -> Option<(Value, Value)> {
    let direct = g.binary_of(value, Div).map(|(x, divisor)| (x, g.unbroadcast(divisor)));
    direct.or_else(|| {
        g.either_way(value, Mul).find_map(|(x, factor)| {
            let (one, divisor) = g.binary_of(g.unbroadcast(factor), Div)?;
            (g.float(one)? == 1.0).then_some((x, divisor))
        })
    })
}

fn reduction(g: &Graph, value: Value, wanted: ReduceOp) -> Option<(Value, &[usize])> {
    match &g[value].op {
        Op::Reduce(op, axes) if *op == wanted => Some((g[value].inputs[0], axes)),
        _ => None,
    }
}

/// The operand and axes of a sum that is divided by the number of its terms.
fn mean(g: &Graph, value: Value) -> Option<(Value, &[usize])> {
    let (sum, divisor) = match g.scaled(value) {
        Some((sum, factor)) => {
            let count = factor.recip().round();
            (sum, close(g.dtype(value), factor, count.recip()).then(|| Size::from(count as i64))?)
        }
        None => {
            let (sum, divisor) = g.binary_of(value, Div)?;
            let cast = &g[g.base(divisor)];
            let source = g.base(*cast.inputs.first().filter(|_| matches!(cast.op, Op::Cast(_)))?);
            let Op::Sizes(sizes) = &g[source].op else { return None };
            (sum, sizes.first().filter(|_| sizes.len() == 1)?.clone())
        }
    };
    let (x, axes) = reduction(g, sum, ReduceOp::Sum)?;
    (axes.iter().map(|&axis| &g.shape(x)[axis]).product::<Size>() == divisor).then_some((x, axes))
}

/// `x` and `floor` in `max(x, floor)`.
fn at_least(g: &Graph, value: Value) -> Option<(Value, f64)> {
    match (&g[value].op, &g[value].inputs[..]) {
        (Op::Composite(Composite::Clip), &[x, low, high]) => {
            (g.float(high)? == f64::INFINITY).then_some((x, g.float(low)?))
        }
        _ => g.with_number(value, Max),
    }
}

/// Whether a constant is `exact`, but for its rounding to the type.
fn close(dtype: DType, constant: f64, exact: f64) -> bool {
    let tolerance = match dtype {
        DType::F64 => 4.0 * f64::EPSILON,
        DType::F16 => 1e-3,
        DType::BF16 => 8e-3,
        _ => 2.0 * f64::from(f32::EPSILON),
    };
    (constant - exact).abs() <= tolerance * exact.abs()
}

/// `x`, `1/2` and `1 + f(p(x))` multiplied in any order, for the `f` and `p` of either GELU.
fn gelu(g: &Graph, value: Value) -> Option<(Composite, Value)> {
    let halved = |value: Value| g.scaled(value).filter(|&(_, by)| by == 0.5).map(|(x, _)| x);
    let mut pairs: Vec<_> = halved(value).into_iter().flat_map(|v| g.either_way(v, Mul)).collect();
    for (a, b) in g.either_way(value, Mul) {
        pairs.extend(halved(a).into_iter().flat_map(|a| [(a, b), (b, a)]));
    }
    pairs.into_iter().find_map(|(x, gate)| {
        let (signed, _) = g.with_number(gate, Add).filter(|&(_, one)| one == 1.0)?;
        let root = FRAC_2_PI.sqrt();
        let (composite, exact) = match g[signed].op {
            Op::Unary(UnaryOp::Erf) => (Composite::Gelu, [0.0, FRAC_1_SQRT_2, 0.0, 0.0]),
            Op::Unary(UnaryOp::Tanh) => (Composite::GeluTanh, [0.0, root, 0.0, 0.044715 * root]),
            _ => return None,
        };
        let found = cubic(g, g[signed].inputs[0], x, 6)?;
        let same = found.iter().zip(exact).all(|(&found, exact)| close(g.dtype(x), found, exact));
        same.then_some((composite, x))
    })
}

/// The coefficients of `value` as a polynomial in `x` of degree 3 at most, lowest first.
fn cubic(g: &Graph, value: Value, x: Value, depth: u32) -> Option<[f64; 4]> {
    if value == x {
        return Some([0.0, 1.0, 0.0, 0.0]);
    }
    if let Some(number) = g.float(value) {
        return Some([number, 0.0, 0.0, 0.0]);
    }
    let Op::Binary(op) = g[value].op else { return None };
    let operand = |position: usize| cubic(g, g[value].inputs[position], x, depth.checked_sub(1)?);
    let (a, b) = (operand(0)?, operand(1)?);
    let degree = |p: [f64; 4]| p.iter().rposition(|&coefficient| coefficient != 0.0).unwrap_or(0);
    match op {
        Add => Some(std::array::from_fn(|i| a[i] + b[i])),
        Div if degree(b) == 0 => Some(a.map(|coefficient| coefficient / b[0])),
        Mul if degree(a) + degree(b) <= 3 => {
            Some(std::array::from_fn(|i| (0..=i).map(|j| a[j] * b[i - j]).sum()))
        }
        _ => None,
    }
}
