//! Calling a finished graph within a trace.

use tenfuse_ir::{Graph, list};
use tenfuse_ops::inline::inline;

use super::prelude::*;
use crate::names::join;
use crate::state::{Scope, Trace, with_trace};

/// The outputs of a graph, such as an imported model, for these inputs. Optional ones may be left out.
///
/// Its weights keep their names, and what it requires of its sizes is required of those given.
#[track_caller]
pub fn call(graph: &Graph, inputs: &[(&str, Var)]) -> Result<Vec<(String, Var)>> {
    let operands: Vec<&Var> = inputs.iter().map(|(_, var)| var).collect();
    try_step("call", &operands, || {
        graph.require_specialized()?;
        with_trace(|trace| {
            let prefix = trace.names.import(graph);
            let arguments = arguments(trace, graph, &prefix, inputs)?;
            let Scope { builder, weights, .. } = trace.scope();
            let rename = |name: &str| join(&prefix, name).into();
            let results =
                inline(builder, graph, &arguments, &rename, &mut |b, op| weights.add(b, op))?;
            let named = graph.outputs().iter().zip(results);
            Ok(named
                .map(|(output, value)| (output.name.clone(), trace.scope().var(value)))
                .collect())
        })
    })
}

/// A value for each input of the graph, whose weights' names have this prefix.
fn arguments(
    trace: &mut Trace,
    graph: &Graph,
    prefix: &str,
    given: &[(&str, Var)],
) -> Result<Vec<Value>> {
    for (at, (name, _)) in given.iter().enumerate() {
        let names = || graph.inputs().iter().map(|input| &input.name);
        let known = names().any(|own| own == name);
        ensure!(known, Model, "there is no input '{name}', only {}", list(names()));
        ensure!(given[..at].iter().all(|x| x.0 != *name), Model, "'{name}' is given twice");
    }
    let arguments = graph.inputs().iter().map(|input| {
        let (name, wanted) = (&input.name, &graph[input.value].ty);
        match (given.iter().find(|(own, _)| own == name), &input.default) {
            (Some((_, var)), _) => trace.value(var),
            (None, _) if name == Graph::DRAW => {
                let (source, b) = (trace.source()?, trace.builder());
                let stream = b.size_value(&(source.stream as i64).into(), DType::I64)?;
                b.subdraw(source.draw, stream)
            }
            // A default that is left alone serves as a weight, as an ONNX initializer would.
            (None, Some(default)) if wanted.dtype.is_float() && *wanted == default.ty() => {
                let (trainable, lineage) = (wanted.rank() > 0, input.lineage.clone());
                let weight =
                    Op::weight_with(join(prefix, name), default.clone(), trainable, lineage);
                let Scope { builder, weights, .. } = trace.scope();
                weights.add(builder, weight)
            }
            (None, Some(default)) => trace.value(&default.into()),
            (None, None) => Err(error!(Model, "input '{name}' is missing")),
        }
    });
    arguments.collect()
}
