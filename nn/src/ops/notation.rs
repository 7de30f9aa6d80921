//! Operations that are written by index notation.

use tenfuse_ops::notation::{Notation, spell};

use super::control::{inline, scoped};
use super::prelude::*;
use super::reduce::summable;
use crate::state::{Role, Scope, with_trace};
use crate::step::var;

/// The tensor of this shape whose elements `element` gives.
///
/// It is called once, with a rank-0 i64 for each axis, and reads tensors with [`Var::at`]. An index
/// that is out of range is refused, or else fails the call. One that uses an index never counts from the end.
#[track_caller]
pub fn compute<const N: usize>(shape: [Size; N], element: impl FnOnce([Var; N]) -> Var) -> Var {
    over_any(None, &shape, |at| Ok(element(several(Ok(at))))).unwrap_or_else(Var::failed)
}

/// The rank-0 sum, product, maximum or minimum of what `element` gives, for indices up to these sizes.
///
/// Within [`compute`] or another `reduce`, it may use their indices too.
#[track_caller]
pub fn reduce<const N: usize>(
    op: ReduceOp,
    sizes: [Size; N],
    element: impl FnOnce([Var; N]) -> Var,
) -> Var {
    over_any(Some(op), &sizes, |at| Ok(element(several(Ok(at))))).unwrap_or_else(Var::failed)
}

/// [`reduce`], or without `op` [`compute`], for any number of indices.
#[track_caller]
pub fn over_any(
    op: Option<ReduceOp>,
    sizes: &[Size],
    element: impl FnOnce(Vec<Var>) -> Result<Var>,
) -> Result<Var> {
    try_step(if op.is_some() { "reduce" } else { "compute" }, &[], || {
        if with_notation(|_, _| Ok(())).is_ok() {
            return nested(op, sizes, element);
        }
        let open = |outer: &mut Builder| {
            let mut scope = Scope::new(outer.elemental_function());
            scope.role = Role::Indexed(Notation::default());
            Ok(scope)
        };
        let (scope, result) = scoped(open, || Ok(vec![nested(op, sizes, element)?]))?;
        let Role::Indexed(notation) = &scope.role else {
            bail!(Internal, "a scope changed its role")
        };
        var(with_trace(|trace| {
            let Scope { builder, weights, .. } = trace.scope();
            spell(builder, (notation, &scope.builder), result[0], &mut |b, value| match &scope
                .builder[value]
                .op
            {
                weight @ Op::Weight { .. } => weights.add(b, weight.clone()),
                _ => scope.outer(value).ok_or_else(|| error!(Internal, "{value} was not captured")),
            })
        })?)
    })
}

/// Traces an element within the innermost scope, which is one of index notation.
fn nested(
    op: Option<ReduceOp>,
    sizes: &[Size],
    element: impl FnOnce(Vec<Var>) -> Result<Var>,
) -> Result<Var> {
    let index = |size| with_notation(|notation, body| notation.index(body, size));
    let indices: Vec<Value> = sizes.iter().map(index).collect::<Result<_>>()?;
    let given = indices.iter().map(|&index| var(index)).collect::<Result<_>>()?;
    let element = inline(|| {
        let element = element(given)?;
        if matches!(op, Some(ReduceOp::Sum | ReduceOp::Prod)) {
            summable(&element)
        } else {
            Ok(element)
        }
    })?;
    let element = values([&element])?[0];
    var(with_notation(|notation, body| notation.over(body, &indices, element, op))?)
}

fn with_notation<T>(work: impl FnOnce(&mut Notation, &mut Builder) -> Result<T>) -> Result<T> {
    with_trace(|trace| match trace.scope() {
        Scope { role: Role::Indexed(notation), builder, .. } => work(notation, builder),
        _ => bail!(Internal, "the scope is not one of index notation"),
    })
}
