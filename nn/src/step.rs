//! What every operation is made of: a named step that adds nodes, or calls other operations.

use std::panic::Location;
use std::path::Path;

use tenfuse_ir::{Builder, Error, Origin, Result, Value, list};

pub(crate) use tenfuse_ops::axis;

use crate::state::{Trace, with_trace};
use crate::var::Var;

/// Runs an operation. Unless it is part of another, its nodes and its error get the caller's line.
#[track_caller]
pub(crate) fn try_step<T>(
    name: &str,
    operands: &[&Var],
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let caller = Location::caller();
    begin(name, caller)?;
    let result = operands.iter().try_for_each(|var| var.ty().map(drop)).and_then(|()| work());
    end(name, operands, caller, result.as_ref().err()).and(result)
}

fn site<'a>(trace: &'a Trace, caller: &'a Location) -> (&'a str, u32) {
    trace.step.site.as_ref().map_or((caller.file(), caller.line()), |(file, line)| (file, *line))
}

fn begin(name: &str, caller: &Location) -> Result<()> {
    with_trace(|trace| {
        trace.step.depth += 1;
        if trace.step.depth == 1 {
            let (file, line) = site(trace, caller);
            let file = Path::new(file).file_name().unwrap_or_default().display();
            let source = match trace.paths.last().filter(|path| !path.is_empty()) {
                Some(path) => format!("{path}@{file}:{line}"),
                None => format!("{file}:{line}"),
            };
            trace.builder().set_origin(Origin::new(&source, name));
        }
        Ok(())
    })
}

fn end(name: &str, operands: &[&Var], caller: &Location, error: Option<&Error>) -> Result<()> {
    with_trace(|trace| {
        trace.step.depth -= 1;
        trace.step.failure = trace.step.failure.take().or_else(|| error.cloned());
        let Some(error) = trace.step.failure.take_if(|_| trace.step.depth == 0) else {
            return Ok(());
        };
        let (file, line) = site(trace, caller);
        let module = trace.paths.last().filter(|path| !path.is_empty());
        let module = module.map(|path| format!(" in '{path}'")).unwrap_or_default();
        let error = error.at(format_args!("{file}:{line}: {name}({}){module}", list(operands)));
        Err(trace.failure.get_or_insert(error).clone())
    })
}

/// An operation with one result.
#[track_caller]
pub(crate) fn step<const N: usize>(
    name: &str,
    operands: [Var; N],
    work: impl FnOnce([&Var; N]) -> Result<Var>,
) -> Var {
    let operands = operands.each_ref();
    try_step(name, &operands, || work(operands)).unwrap_or_else(Var::failed)
}

/// An operation that only adds nodes.
#[track_caller]
pub(crate) fn node<const N: usize>(
    name: &str,
    operands: [Var; N],
    add: impl FnOnce(&mut Builder, [Value; N]) -> Result<Value>,
) -> Var {
    step(name, operands, |operands| build(operands, add))
}

/// Adds nodes, as part of a step. `add` must not call an operation.
pub(crate) fn build<const N: usize>(
    operands: [&Var; N],
    add: impl FnOnce(&mut Builder, [Value; N]) -> Result<Value>,
) -> Result<Var> {
    Ok(build_all(operands, |b, values| Ok([add(b, values)?]))?.remove(0))
}

/// As [`build`], for any number of results.
pub(crate) fn build_all<const N: usize, T: IntoIterator<Item = Value>>(
    operands: [&Var; N],
    add: impl FnOnce(&mut Builder, [Value; N]) -> Result<T>,
) -> Result<Vec<Var>> {
    let values = values(operands)?;
    builder(|b| add(b, std::array::from_fn(|at| values[at])))?.into_iter().map(var).collect()
}

/// Gives access to the innermost scope's builder. `work` must not call an operation.
pub(crate) fn builder<T>(work: impl FnOnce(&mut Builder) -> Result<T>) -> Result<T> {
    with_trace(|trace| work(trace.builder()))
}

/// The values in the innermost scope.
pub(crate) fn values<'a>(vars: impl IntoIterator<Item = &'a Var>) -> Result<Vec<Value>> {
    vars.into_iter().map(value).collect()
}

/// The value of an operand that may be absent.
pub(crate) fn optional(var: &Option<Var>) -> Result<Option<Value>> {
    var.as_ref().map(value).transpose()
}

fn value(var: &Var) -> Result<Value> {
    with_trace(|trace| trace.value(var))
}

/// A value of the innermost scope.
pub(crate) fn var(value: Value) -> Result<Var> {
    with_trace(|trace| Ok(trace.scope().var(value)))
}

/// The results of an operation that gives `N`, each of which passes on its error.
pub(crate) fn several<const N: usize>(results: Result<Vec<Var>>) -> [Var; N] {
    std::array::from_fn(|at| match &results {
        Ok(results) => results[at].clone(),
        Err(error) => Var::failed(error.clone()),
    })
}

/// Declares operations with one result. A parameter without a type is an operand: callers give anything
/// that converts to a [`Var`], and the body sees a `&Var`.
macro_rules! functions {
    (@type) => { impl Into<Var> };
    (@type $ty:ty) => { $ty };
    (@note $operands:ident $operand:ident) => {
        let $operand: &Var = &$operand.into();
        $operands.push($operand);
    };
    (@note $operands:ident $other:ident $ty:ty) => {};
    ($($(#[$doc:meta])+ $name:ident($($parameter:ident $(: $ty:ty)?),+) = $body:expr;)+) => {$(
        $(#[$doc])+
        #[track_caller]
        #[allow(unused_mut, clippy::vec_init_then_push)]
        pub fn $name($($parameter: functions!(@type $($ty)?)),+) -> Var {
            let (name, mut operands) = (stringify!($name).trim_start_matches("r#"), Vec::new());
            $(functions!(@note operands $parameter $($ty)?);)+
            $crate::step::try_step(name, &operands, || $body).unwrap_or_else(Var::failed)
        }
    )+};
}
pub(crate) use functions;

/// Implements `From` for a type.
macro_rules! conversions {
    ($to:ty: $($(<const $n:ident>)? |$value:tt: $from:ty| $result:expr,)+) => {$(
        impl $(<const $n: usize>)? From<$from> for $to {
            fn from($value: $from) -> Self {
                $result
            }
        }
    )+};
}
pub(crate) use conversions;
