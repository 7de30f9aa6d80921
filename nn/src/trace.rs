//! Turning a function into a graph.

use tenfuse_ir::{Builder, DType, Graph, Origin, Result, Size, TensorType, ensure};

use crate::parameter::Parameter;
use crate::state::{tracing, with_trace};
use crate::var::Var;

/// The shape and element type of an input. A size that is a name may differ from call to call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec(TensorType);

impl Spec {
    /// Makes one: `Spec::new(shape!["batch", 768], DType::F32)`.
    pub fn new(shape: impl IntoIterator<Item = Size>, dtype: DType) -> Self {
        Self(TensorType::new(dtype, shape))
    }
}

impl From<TensorType> for Spec {
    fn from(ty: TensorType) -> Self {
        Self(ty)
    }
}

/// What a traced function may return: one value, which is named `y`, or named values.
pub trait IntoOutputs {
    /// The outputs, in order.
    fn into_outputs(self) -> Result<Vec<(String, Var)>>;
}

impl IntoOutputs for Var {
    fn into_outputs(self) -> Result<Vec<(String, Var)>> {
        [("y", self)].into_outputs()
    }
}

impl<S: Into<String>, const N: usize> IntoOutputs for [(S, Var); N] {
    fn into_outputs(self) -> Result<Vec<(String, Var)>> {
        Vec::from(self).into_outputs()
    }
}

impl<S: Into<String>> IntoOutputs for Vec<(S, Var)> {
    fn into_outputs(self) -> Result<Vec<(String, Var)>> {
        Ok(self.into_iter().map(|(name, var)| (name.into(), var)).collect())
    }
}

impl<T: IntoOutputs> IntoOutputs for Result<T> {
    fn into_outputs(self) -> Result<Vec<(String, Var)>> {
        self?.into_outputs()
    }
}

/// Calls `function` once, on stand-ins for the inputs, and gives the graph of what it did.
///
/// The error is that of the first operation that failed, with its file, line and operands' types.
/// The graph keeps the values that the parameters have now.
pub fn trace<const N: usize, T: IntoOutputs>(
    inputs: [(&str, Spec); N],
    function: impl FnOnce([Var; N]) -> T,
) -> Result<Graph> {
    let function = |vars: Vec<Var>| function(crate::step::several(Ok(vars))).into_outputs();
    Ok(trace_any(&inputs, function)?.0)
}

/// As [`trace`], for any number of inputs. It also gives the parameters that the graph uses, under
/// the names of their weights.
pub fn trace_any(
    inputs: &[(&str, Spec)],
    function: impl FnOnce(Vec<Var>) -> Result<Vec<(String, Var)>>,
) -> Result<(Graph, Vec<(String, Parameter)>)> {
    trace_in(Builder::new(), inputs, function)
}

/// As [`trace_any`], into a builder that may inherit symbols. If that has an origin, the names of
/// the nodes start with it.
pub fn trace_in(
    builder: Builder,
    inputs: &[(&str, Spec)],
    function: impl FnOnce(Vec<Var>) -> Result<Vec<(String, Var)>>,
) -> Result<(Graph, Vec<(String, Parameter)>)> {
    let (result, mut trace) =
        tracing(builder, || declare_outputs(function(declare_inputs(inputs)?)?));
    trace.failure.take().map_or(result, Err)?;
    let graph = std::mem::take(trace.builder()).finish()?;
    trace.names.settle(&graph)
}

fn declare_inputs(inputs: &[(&str, Spec)]) -> Result<Vec<Var>> {
    with_trace(|trace| {
        let scope = trace.scope();
        let input = |(name, Spec(ty)): &(&str, Spec)| {
            scope.builder.set_origin(Origin::new(name, "input"));
            let value = scope.builder.input(name, ty.clone(), None)?;
            Ok(scope.var(value))
        };
        inputs.iter().map(input).collect()
    })
}

fn declare_outputs(outputs: Vec<(String, Var)>) -> Result<()> {
    ensure!(!outputs.is_empty(), Model, "the traced function gives no output");
    with_trace(|trace| {
        outputs.iter().try_for_each(|(name, var)| {
            trace.builder().set_origin(Origin::new(name, "output"));
            let value = trace.value(var).map_err(|e| e.at(format_args!("output '{name}'")))?;
            trace.builder().output(name, value)
        })
    })
}
