//! Importing a graph without a signature, as the `torch.compile` back end writes it.

use rustc_hash::FxHashMap;
use tenfuse_ir::{Builder, Error, Graph, Op, Origin, Result, Tensor, error};

use crate::import::Importer;
use crate::inputs::Inputs;
use crate::schema::{self, Argument};

pub(crate) fn import(
    graph: &schema::Graph,
    constants: &FxHashMap<String, Tensor>,
) -> Result<Result<Graph, Vec<(String, Error)>>> {
    let mut importer = Importer::new(Builder::new(), graph, Default::default());
    (importer.streams, importer.refused) = (Some(0), Some(Vec::new()));
    let constant = |input: &'_ Argument| constants.get_key_value((*input.names().first()?)?);
    let given = graph.inputs.iter().filter(|input| constant(input).is_none());
    importer.inputs(&Inputs::bare(given), true)?;
    for (name, tensor) in graph.inputs.iter().filter_map(constant) {
        importer.b.set_origin(Origin::new(name, "Weight"));
        let value = importer.b.add(Op::Constant(tensor.clone()), &[])?;
        let value = importer.as_recorded(name, value)?;
        importer.define(name, value);
    }
    importer.nodes()?;
    if let Some(refused) = importer.refused.take().filter(|refused| !refused.is_empty()) {
        return Ok(Err(refused));
    }
    for (position, output) in graph.outputs.iter().enumerate() {
        let value =
            importer.output(output)?.ok_or_else(|| error!(Model, "an output has no value"))?;
        importer.b.output(&position.to_string(), value)?;
    }
    importer.b.finish().map(Ok)
}
