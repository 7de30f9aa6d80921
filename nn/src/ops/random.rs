//! Random numbers.
//!
//! Each operation has numbers of its own, which differ from call to call and from one iteration of a loop
//! to the next. A call that gives the input [`Graph::DRAW`](tenfuse_ir::Graph::DRAW) chooses them.

use tenfuse_ops::random::Source;

use super::prelude::*;
use crate::state::{Trace, with_trace};

#[track_caller]
fn drawn<const N: usize>(
    name: &str,
    operands: [Var; N],
    draw: impl FnOnce(Source, &mut Builder, [Value; N]) -> Result<Value>,
) -> Var {
    step(name, operands, |operands| {
        let source = with_trace(Trace::source)?;
        build(operands, |b, operands| draw(source, b, operands))
    })
}

/// Floats that are uniform from 0 up to 1, which they never reach.
#[track_caller]
pub fn rand(shape: &[Size], dtype: DType) -> Var {
    drawn("rand", [], |source, b, []| source.uniform(b, &TensorType::new(dtype, shape), 0.0, 1.0))
}

/// Normal floats with a mean of 0 and a variance of 1.
#[track_caller]
pub fn randn(shape: &[Size], dtype: DType) -> Var {
    drawn("randn", [], |source, b, []| source.normal(b, &TensorType::new(dtype, shape), 0.0, 1.0))
}

functions! {
    /// [`rand`], in the shape and type of `x`.
    rand_like(x) = Ok(rand(&x.shape()?, x.dtype()?));
    /// [`randn`], in the shape and type of `x`.
    randn_like(x) = Ok(randn(&x.shape()?, x.dtype()?));
}

/// 1 with each of these probabilities and else 0, in their type. It has no gradient.
#[track_caller]
pub fn bernoulli(p: impl Into<Var>) -> Var {
    drawn("bernoulli", [p.into()], |source, b, [p]| {
        let drawn = source.bernoulli(b, p)?;
        b.cast(drawn, b.dtype(p))
    })
}

/// Samples of the i64 classes, in proportion to `[classes]` or `[batch, classes]` weights. Without
/// `replacement`, no class is drawn twice.
#[track_caller]
pub fn multinomial(weights: impl Into<Var>, samples: impl Into<Size>, replacement: bool) -> Var {
    drawn("multinomial", [weights.into()], |source, b, [weights]| {
        let (samples, is_vector) = (samples.into(), rank(b, weights) == 1);
        let rows = if is_vector { b.along(weights, 1, 2)? } else { weights };
        let chosen = source.multinomial(b, rows, samples.clone(), replacement)?;
        if is_vector { b.reshape(chosen, &[samples]) } else { Ok(chosen) }
    })
}
