//! From a decoded model to a graph.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use tenfuse_host::Sources;
use tenfuse_ir::graph::Key;
use tenfuse_ir::{Builder, Graph, Port, Result, ensure, error, list};

use crate::custom::Operators;
use crate::external::ExternalData;
use crate::fold::{Assumed, Folder};
use crate::function::Functions;
use crate::import::Importer;
use crate::inputs::declared_output;
use crate::lineage::Lineages;
use crate::operator::{is_control, operator, opset, origin};
use crate::{keys, ops, proto};

/// Before this version of the format, every initializer had to be listed as an input.
const FIRST_WITH_DEFAULTS: i64 = 4;

/// Imports a model that was decoded from `file`, or defers it.
pub(crate) fn import(
    model: Arc<proto::Model>,
    file: Bytes,
    mut external: ExternalData,
    custom: Operators,
    assumed: Assumed,
) -> Result<Graph> {
    Ok(match attempt(&model, &mut external, &custom, &assumed)? {
        Imported::Whole(graph) => graph,
        Imported::Waiting { inputs, outputs, keys } => {
            let sources = Sources::of(external.open_all(&model).chain([&*file]));
            inputs.defer(outputs, keys.clone(), move |values| {
                let more = keys.iter().cloned().zip(values.iter().cloned());
                let assumed = assumed.iter().cloned().chain(more).collect();
                sources.guard(|| {
                    import(model.clone(), file.clone(), external.clone(), custom.clone(), assumed)
                })
            })
        }
    })
}

enum Imported {
    Whole(Graph),
    /// The rest cannot be imported without the values of these keys.
    Waiting {
        inputs: Graph,
        outputs: Vec<Port>,
        keys: Vec<Key>,
    },
}

fn attempt(
    model: &proto::Model,
    external: &mut ExternalData,
    custom: &Operators,
    assumed: &Assumed,
) -> Result<Imported> {
    let graph = model.graph.as_ref().ok_or_else(|| error!(Model, "there is no graph"))?;
    let functions = Functions::of(model, custom)?;
    let operators = functions.operators(&graph.node)?;
    check_operators(&operators, custom)?;
    ensure!(!graph.output.is_empty(), Model, "the graph has no outputs");

    let opset = opset(&model.opset_import).ok_or_else(|| {
        error!(Model, "the model names no ONNX operator set, so the file may be incomplete")
    })?;
    let ((builder, values, passed), folder) = (Default::default(), Folder::new(assumed.clone()));
    let mut importer = Importer {
        builder,
        folder,
        values,
        opset,
        loops: 0,
        spent: 0,
        passed,
        functions,
        lineages: Lineages::of(model),
        external,
        custom,
    };
    let mut initializers = importer.initializers(graph)?;
    importer.inputs(graph, &mut initializers, model.ir_version >= FIRST_WITH_DEFAULTS)?;
    // A deferred graph has the same inputs as each of its variants, whichever of those draw.
    let may_draw = operators.into_iter().any(ops::may_draw);
    if may_draw && !assumed.is_empty() {
        importer.builder.draw()?;
    }
    importer.folder.input_symbols = importer.builder.symbols().into();
    importer.assume(assumed)?;
    let failure = match importer.outputs(graph, initializers) {
        Ok(()) => return importer.builder.finish().map(Imported::Whole),
        Err(failure) => failure,
    };
    let keys = keys::find(&importer.builder, importer.folder.wants, assumed);
    if keys.is_empty() {
        return Err(failure);
    }
    let (partial, mut inputs) = (&importer.builder, Builder::new());
    for input in partial.inputs() {
        inputs.set_origin(partial[input.value].origin.clone());
        inputs.input(&input.name, partial[input.value].ty.clone(), input.default.clone())?;
    }
    if may_draw {
        inputs.draw()?;
    }
    let outputs = graph.output.iter().map(declared_output).collect::<Result<_>>();
    let outputs = outputs.map_err(|error| error.at(failure))?;
    Ok(Imported::Waiting { inputs: inputs.finish()?, outputs, keys })
}

/// Names every unsupported operator at once, so that nobody has to find them one by one.
fn check_operators(nodes: &[&proto::Node], custom: &Operators) -> Result<()> {
    let mut lacking = BTreeMap::new();
    for &node in nodes {
        let name = operator(node);
        if !ops::exists(&name) && !is_control(&name) && custom.find(node).is_none() {
            lacking.entry(name).or_insert((node, 0)).1 += 1;
        }
    }
    let described = lacking.iter().map(|(name, (first, count))| {
        let more = if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        format!("{name} (node '{}'{more})", origin(first).sources()[0].name)
    });
    ensure!(lacking.is_empty(), Unsupported, "unsupported operators: {}", list(described));
    Ok(())
}
