//! Operations that users make from functions: one with a gradient of its own, and a scan.

use tenfuse_ir::graph::Control;
use tenfuse_ops::steps;

use super::control::{carried, counter, define, function, inline, parameters, scoped};
use super::prelude::*;
use super::promote::implicit;
use super::stop_gradient;
use crate::state::Scope;
use crate::step::var;

fn types(vars: &[Var]) -> Result<Vec<TensorType>> {
    vars.iter().map(Var::ty).collect()
}

/// `forward(inputs)`, where `backward(inputs, outputs, cotangents)` gives the gradients of the inputs.
///
/// Whatever else `forward` uses, such as a parameter, gets its gradient in the usual way.
#[track_caller]
pub fn custom_gradient<const N: usize, const M: usize>(
    inputs: [Var; N],
    mut forward: impl FnMut([Var; N]) -> [Var; M],
    mut backward: impl FnMut([Var; N], [Var; M], [Var; M]) -> [Var; N],
) -> [Var; M] {
    several(custom_gradient_any(&inputs, &mut |x| Ok(forward(several(Ok(x))).into()), &mut |[
        x,
        y,
        g,
    ]| {
        Ok(backward(several(Ok(x)), several(Ok(y)), several(Ok(g))).into())
    }))
}

/// As [`custom_gradient`], for any numbers of values.
#[track_caller]
pub fn custom_gradient_any(
    inputs: &[Var],
    forward: &mut dyn FnMut(Vec<Var>) -> Result<Vec<Var>>,
    backward: &mut dyn FnMut([Vec<Var>; 3]) -> Result<Vec<Var>>,
) -> Result<Vec<Var>> {
    try_step("custom_gradient", &Vec::from_iter(inputs), || {
        // A number stays one, so that it takes the type of what it meets.
        let is_number = |x: &Var| matches!(x.0, Repr::Number(_) | Repr::Size(_));
        let or_numbers = |tensors: Vec<Var>| {
            let pairs = inputs.iter().zip(tensors);
            pairs.map(|(x, tensor)| if is_number(x) { x.clone() } else { tensor }).collect()
        };
        let stopped = or_numbers(inputs.iter().map(stop_gradient).collect());
        let outputs = inline(|| forward(stopped))?;
        let (given, results) = (types(inputs)?, types(&outputs)?);
        let scope = function(&[], &mut || {
            let (cotangents, outputs) = (parameters(&results)?, parameters(&results)?);
            let gradients = backward([or_numbers(parameters(&given)?), outputs, cotangents])?;
            let (count, wanted) = (gradients.len(), given.len());
            ensure!(count == wanted, Model, "backward gives {count} gradients for {wanted} inputs");
            gradients.iter().zip(&given).map(|(gradient, ty)| as_gradient(gradient, ty)).collect()
        })?;
        let operands = [values(&outputs)?, values(inputs)?, scope.captured.clone()].concat();
        let control = Control::CustomGradient(define("backward", scope)?);
        builder(|b| b.control(control, &operands, results))?.into_iter().map(var).collect()
    })
}

/// A gradient must have the shape of its input, since one that broadcast would be wrong without a sign.
/// A number stands for itself throughout.
fn as_gradient(gradient: &Var, input: &TensorType) -> Result<Var> {
    let complaint = format!("backward gives {gradient} as the gradient of {input}");
    build([&implicit(gradient, input.dtype)?], |b, [x]| match gradient.0 {
        Repr::Number(_) => b.broadcast_to(x, &input.shape),
        _ => b.conform(x, &input.shape, &complaint),
    })
}

/// Runs `body(carry, slices)` on each slice along the first axis of `xs`, in order. It gives the next
/// carry, which keeps its types, and values to collect. The results are the last carry, and each
/// collected value stacked along a new first axis. A float number in `first` takes the type of the first
/// floats in `xs`.
#[track_caller]
pub fn scan<const C: usize, const X: usize, const Y: usize>(
    mut body: impl FnMut([Var; C], [Var; X]) -> ([Var; C], [Var; Y]),
    first: [Var; C],
    xs: [Var; X],
) -> ([Var; C], [Var; Y]) {
    let body = &mut |carry, x| {
        let (carry, y) = body(several(Ok(carry)), several(Ok(x)));
        Ok(carry.into_iter().chain(y).collect())
    };
    let all = scan_any(body, &first, &xs, None);
    (several(all.clone()), several(all.map(|mut all| all.split_off(C))))
}

/// As [`scan`], with the carry and the collected values in one list. Without `xs` it needs a `length`.
#[track_caller]
pub fn scan_any(
    body: &mut dyn FnMut(Vec<Var>, Vec<Var>) -> Result<Vec<Var>>,
    first: &[Var],
    xs: &[Var],
    length: Option<Size>,
) -> Result<Vec<Var>> {
    try_step("scan", &Vec::from_iter(first.iter().chain(xs)), || {
        ensure!(types(xs)?.iter().all(|ty| ty.rank() > 0), Model, "an input has no axis to scan");
        let lengths: Vec<Size> = length.into_iter().chain(xs.iter().map(|x| x.size(0))).collect();
        ensure!(!lengths.is_empty(), Model, "there is nothing to scan, and no length");
        builder(|b| b.require(Condition::at_most(0, &lengths[0]), "the length is negative"))?;
        for other in &lengths {
            builder(|b| {
                b.require(Condition::equal(&lengths[0], other), "the inputs differ in length")
            })?;
        }
        let float = types(xs)?.into_iter().map(|ty| ty.dtype).find(|dtype| dtype.is_float());
        let typed = first.iter().map(|x| match (&x.0, float) {
            (Repr::Number(number), Some(dtype)) if number.dtype().is_float() => implicit(x, dtype),
            _ => Ok(x.clone()),
        });
        let first = &typed.collect::<Result<Vec<_>>>()?;
        let start = types(first)?;
        let (scope, given) = scoped(
            |outer| Ok(Scope::new(outer.function())),
            || {
                let (step, carry) = (counter()?, parameters(&start)?);
                let slices = xs.iter().map(|x| build([x], |b, [x]| steps::slice_at(b, x, step, 0)));
                let mut next = body(carry, slices.collect::<Result<_>>()?)?;
                let collected = next.split_off(start.len().min(next.len()));
                let next = carried(&start, next)?.into_iter().zip(&start).map(|(x, ty)| {
                    build([&x], |b, [x]| {
                        b.conform(x, &ty.shape, "the body changes the shape of the carry")
                    })
                });
                next.chain(collected.into_iter().map(Ok)).collect()
            },
        )?;
        let operands = [values(first)?, scope.captured].concat();
        let results = builder(|b| {
            steps::run(b, &lengths[0], (scope.builder, &given), &operands, first.len())
        })?;
        results.into_iter().map(var).collect()
    })
}
