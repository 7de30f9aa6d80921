//! Backward operators, derived from their forward ones.

use tenfuse_ops::inline::inline;
use tenfuse_passes::{Differentiated, differentiate};

use super::prelude::*;

/// The gradient of each operand that is wanted, given the gradient `g` of what `forward` makes of them.
pub(super) fn pullback<const N: usize>(
    b: &mut Builder,
    g: Value,
    operands: [(Value, bool); N],
    forward: impl FnOnce(&mut Builder, [Value; N]) -> Result,
) -> Result<[Option<Value>; N]> {
    let (mut inner, mut inputs) = (Builder::inheriting(b.symbols()), [g; N]);
    inner.set_origin(b.origin().clone());
    let names: [String; N] = std::array::from_fn(|position| position.to_string());
    for ((input, name), (operand, _)) in inputs.iter_mut().zip(&names).zip(operands) {
        *input = inner.input(name, b[operand].ty.clone(), None)?;
    }
    let y = forward(&mut inner, inputs)?;
    let y = inner.conform(y, b.shape(g), "the gradient does not have the result's shape")?;
    inner.output("y", y)?;
    let g = b.cast(g, inner.dtype(y))?;
    let wanted = Vec::from_iter((0..N).filter(|&at| operands[at].1).map(|at| names[at].as_str()));
    let Differentiated { builder: mut inner, gradients, .. } =
        differentiate(&inner.finish()?, "y", &wanted, Some("g"))?;
    inner.take_outputs();
    wanted
        .iter()
        .zip(gradients)
        .try_for_each(|(name, (_, gradient))| inner.output(name, gradient))?;
    let arguments = [&operands.map(|(operand, _)| operand)[..], &[g]].concat();
    let results =
        inline(b, &inner.finish()?, &arguments, &|name| name.into(), &mut |b, op| b.add(op, &[]));
    let mut results = results?.into_iter();
    Ok(operands.map(|(_, is_wanted)| is_wanted.then(|| results.next()).flatten()))
}
