//! Branches, loops and checkpoints, whose bodies are traced as functions.
//!
//! A body may use any value of the code around it, which then becomes an extra input.

use std::sync::Arc;

use tenfuse_ir::graph::Control;
use tenfuse_ir::{Atom, Graph, list};
use tenfuse_ops::steps;

use super::prelude::*;
use super::promote::implicit;
use super::reshape;
use crate::state::{Role, Scope, with_trace};
use crate::step::var;

/// Traces `work` in a new scope, and gives that with the values that `work` gave.
pub(super) fn scoped(
    open: impl FnOnce(&mut Builder) -> Result<Scope>,
    work: impl FnOnce() -> Result<Vec<Var>>,
) -> Result<(Scope, Vec<Value>)> {
    let outer_step = with_trace(|trace| {
        let scope = open(trace.builder())?;
        trace.scopes.push(scope);
        // The body's operations have lines of their own.
        Ok(std::mem::take(&mut trace.step))
    })?;
    let outputs = work().and_then(|outputs| values(&outputs));
    let scope = with_trace(|trace| {
        trace.step = outer_step;
        Ok(trace.scopes.pop())
    })?;
    Ok((scope.expect("it was pushed above"), outputs?))
}

/// Traces `work` in a new function, which from the start has inputs for the values `captured`.
pub(super) fn function(
    captured: &[Value],
    work: &mut dyn FnMut() -> Result<Vec<Var>>,
) -> Result<Scope> {
    let open = |outer: &mut Builder| {
        let mut scope = Scope::new(outer.function());
        captured.iter().try_for_each(|&value| scope.capture(outer, value).map(drop))?;
        Ok(scope)
    };
    let (mut scope, outputs) = scoped(open, work)?;
    for (at, value) in outputs.into_iter().enumerate() {
        scope.builder.output(&format!("result{at}"), value)?;
    }
    Ok(scope)
}

/// Adds inputs of these types to the innermost function.
pub(super) fn parameters<'a>(types: impl IntoIterator<Item = &'a TensorType>) -> Result<Vec<Var>> {
    let input = |ty: &TensorType| {
        builder(|b| b.input(&format!("argument{}", b.inputs().len()), ty.clone(), None))
    };
    types.into_iter().map(|ty| var(input(ty)?)).collect()
}

/// Adds the innermost function's counter, so that each iteration gets random numbers of its own.
pub(super) fn counter() -> Result<Value> {
    let counter = values(&parameters([&TensorType::new::<Size>(DType::I64, [])])?)?[0];
    with_trace(|trace| {
        trace.scope().role = Role::Counted(counter);
        Ok(counter)
    })
}

pub(super) fn define(role: &str, scope: Scope) -> Result<Arc<str>> {
    builder(|b| b.close(role, scope.builder, &[]))
}

fn result_types(function: &Graph) -> Vec<TensorType> {
    function.output_ports().into_iter().map(|port| port.ty).collect()
}

/// Adds a control node. A result's size is a new symbol unless all its `candidates` agree on one that
/// means something outside the functions.
fn run(control: Control, operands: &[Value], candidates: &[Vec<TensorType>]) -> Result<Vec<Var>> {
    let results = builder(|b| {
        let known = b.symbols();
        let mut is_local = |atom: &Atom| matches!(atom, Atom::Symbol(s) if !known.contains(s));
        let (mut types, mut renamed) = (candidates[0].clone(), Vec::<(Vec<&Size>, Size)>::new());
        for (at, ty) in types.iter_mut().enumerate() {
            for (axis, size) in ty.shape.iter_mut().enumerate() {
                let all: Vec<&Size> = candidates.iter().map(|each| &each[at].shape[axis]).collect();
                if all.iter().any(|&other| other != size) || size.any(&mut is_local) {
                    let earlier = renamed.iter().find(|(sizes, _)| *sizes == all);
                    let earlier = earlier.map(|(_, symbol)| symbol.clone());
                    *size = earlier.unwrap_or_else(|| Size::symbol(&b.fresh_symbol()));
                    renamed.push((all, size.clone()));
                }
            }
        }
        b.control(control, operands, types)
    })?;
    results.into_iter().map(var).collect()
}

fn condition(var: &Var) -> Result<Var> {
    let ty = var.ty()?;
    let fits = ty.dtype == DType::Bool && ty.count() == 1;
    ensure!(fits, Model, "a condition must be one bool, not {ty}");
    Ok(reshape(var, &[]))
}

fn alike(a: &[TensorType], b: &[TensorType]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.dtype == b.dtype && a.rank() == b.rank())
}

/// Runs only the branch that the bool `predicate` chooses. The results of the two must agree in type
/// and rank, but their sizes may differ.
#[track_caller]
pub fn cond<const N: usize>(
    predicate: impl Into<Var>,
    mut then: impl FnMut() -> [Var; N],
    mut otherwise: impl FnMut() -> [Var; N],
) -> [Var; N] {
    several(cond_any(&predicate.into(), &mut || Ok(then().into()), &mut || Ok(otherwise().into())))
}

/// As [`cond`], for any number of results.
#[track_caller]
pub fn cond_any(
    predicate: &Var,
    then: &mut dyn FnMut() -> Result<Vec<Var>>,
    otherwise: &mut dyn FnMut() -> Result<Vec<Var>>,
) -> Result<Vec<Var>> {
    try_step("cond", &[predicate], || {
        let mut operands = values([&condition(predicate)?])?;
        let mut then = function(&[], then)?;
        let otherwise = function(&then.captured, otherwise)?;
        // Both branches take all that either one uses.
        for &value in &otherwise.captured {
            builder(|outer| then.capture(outer, value))?;
            operands.push(value);
        }
        let types = [&then, &otherwise].map(|branch| result_types(&branch.builder));
        let [a, b] = &types;
        ensure!(alike(a, b), Model, "one branch gives ({}) and the other ({})", list(a), list(b));
        run(Control::If(define("then", then)?, define("else", otherwise)?), &operands, &types)
    })
}

/// Replaces the values with what `body` makes of them, for as long as `condition` holds of them.
///
/// Their types and ranks must stay, but their sizes may change. The body is then traced again, with
/// symbols for those sizes.
#[track_caller]
pub fn while_loop<const N: usize>(
    mut condition: impl FnMut([Var; N]) -> Var,
    mut body: impl FnMut([Var; N]) -> [Var; N],
    initial: [Var; N],
) -> [Var; N] {
    let condition = &mut |values| Ok(condition(several(Ok(values))));
    several(while_loop_any(condition, &mut |values| Ok(body(several(Ok(values))).into()), &initial))
}

/// As [`while_loop`], for any number of values.
#[track_caller]
pub fn while_loop_any(
    holds: &mut dyn FnMut(Vec<Var>) -> Result<Var>,
    body: &mut dyn FnMut(Vec<Var>) -> Result<Vec<Var>>,
    initial: &[Var],
) -> Result<Vec<Var>> {
    try_step("while_loop", &Vec::from_iter(initial), || {
        let start = initial.iter().map(Var::ty).collect::<Result<Vec<_>>>()?;
        let initial = values(initial)?;
        let vars = initial.iter().map(|&value| var(value)).collect::<Result<_>>()?;
        let first = values([&condition(&inline(|| holds(vars))?)?])?;
        // The axes of each carried value that are known to change.
        let mut varying: Vec<Vec<bool>> = start.iter().map(|ty| vec![false; ty.rank()]).collect();
        // Only a body that draws random numbers needs a counter, which it carries last.
        let mut counts = false;
        loop {
            let mut inputs = start.clone();
            let scope = function(&[], &mut || {
                let (given, counter) =
                    (declare_carried(&mut inputs, &varying)?, counts.then(counter));
                let next = carried(&start, body(given)?)?;
                let counter = counter.map(|counter| var(builder(|b| steps::next(b, counter?))?));
                let again = condition(&holds(next.clone())?)?;
                Ok([again].into_iter().chain(next).chain(counter.transpose()?).collect())
            })?;
            let (outputs, before) = (result_types(&scope.builder), varying.clone());
            for ((input, output), varies) in inputs.iter().zip(&outputs[1..]).zip(&mut varying) {
                let changes = input.shape.iter().zip(&output.shape).map(|(a, b)| a != b);
                varies.iter_mut().zip(changes).for_each(|(varies, changes)| *varies |= changes);
            }
            if varying == before && (counts || scope.draw.is_none()) {
                let zero = counts.then(|| Var::from(0));
                inputs.extend(zero.as_ref().map(Var::ty).transpose()?);
                let operands = [first, initial, values(&zero)?, scope.captured.clone()].concat();
                let control = Control::Loop { body: define("body", scope)?, carried: inputs.len() };
                return Ok(run(control, &operands, &[inputs])?[..start.len()].to_vec());
            }
            counts |= scope.draw.is_some();
        }
    })
}

/// Runs the caller's code in the current scope, where its operations have lines of their own.
pub(super) fn inline<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (step, origin) = with_trace(|trace| {
        Ok((std::mem::take(&mut trace.step), trace.builder().origin().clone()))
    })?;
    let result = work();
    with_trace(|trace| {
        trace.step = step;
        trace.builder().set_origin(origin);
        result
    })
}

/// Adds a loop body's inputs, after giving their `types` a new symbol for each size that varies.
fn declare_carried(types: &mut [TensorType], varying: &[Vec<bool>]) -> Result<Vec<Var>> {
    for (ty, varies) in types.iter_mut().zip(varying) {
        for (size, _) in ty.shape.iter_mut().zip(varies).filter(|(_, varies)| **varies) {
            *size = Size::symbol(&builder(|b| Ok(b.fresh_symbol()))?);
        }
    }
    parameters(&*types)
}

/// Checks what a loop's body gives. A number takes the type that is carried.
pub(super) fn carried(start: &[TensorType], mut next: Vec<Var>) -> Result<Vec<Var>> {
    for (var, ty) in next.iter_mut().zip(start) {
        if matches!(var.0, Repr::Number(_)) && (ty.dtype.is_float() || !var.dtype()?.is_float()) {
            *var = implicit(var, ty.dtype)?;
        }
    }
    let types = next.iter().map(Var::ty).collect::<Result<Vec<_>>>()?;
    let (given, taken) = (list(&types), list(start));
    let fits = alike(start, &types);
    ensure!(fits, Model, "the body gives ({given}), unlike what it takes, ({taken})");
    Ok(next)
}

/// What `body` gives. A gradient computes it again, and so need not keep the values within it.
#[track_caller]
pub fn checkpoint<const N: usize>(mut body: impl FnMut() -> [Var; N]) -> [Var; N] {
    several(checkpoint_any(&mut || Ok(body().into())))
}

/// As [`checkpoint`], for any number of results.
#[track_caller]
pub fn checkpoint_any(body: &mut dyn FnMut() -> Result<Vec<Var>>) -> Result<Vec<Var>> {
    try_step("checkpoint", &[], || {
        let scope = function(&[], body)?;
        let (operands, types) = (scope.captured.clone(), result_types(&scope.builder));
        run(Control::Call(define("checkpoint", scope)?), &operands, &[types])
    })
}
