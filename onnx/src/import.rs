//! From a decoded model to a graph.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tenfuse_ir::{Builder, Error, Graph, Op, Origin, Result, Tensor, Value, ensure, error, list};

use crate::call::Call;
use crate::external::ExternalData;
use crate::fold::Folder;
use crate::inputs::Dimensions;
use crate::{ops, order, proto, tensor};

/// Earlier operator sets have other rules for broadcasting.
const OLDEST_OPSET: i64 = 7;
/// Before this version of the format, every initializer had to be listed as an input.
const FIRST_WITH_DEFAULTS: i64 = 4;

struct Importer<'a> {
    builder: Builder,
    folder: Folder,
    external: ExternalData<'a>,
    values: FxHashMap<&'a str, Value>,
    opset: i64,
}

pub(crate) fn model<'a>(model: &'a proto::Model, external: ExternalData<'a>) -> Result<Graph> {
    let graph = model.graph.as_ref().ok_or_else(|| error!(Model, "there is no graph"))?;
    check_operators(&graph.node)?;
    let sparse = !graph.sparse_initializer.is_empty();
    ensure!(!sparse, Unsupported, "sparse initializers are not supported");
    ensure!(!graph.output.is_empty(), Model, "the graph has no outputs");

    let (builder, folder, values) = Default::default();
    let mut importer = Importer { builder, folder, external, values, opset: opset(model)? };
    importer.sources(graph, model.ir_version >= FIRST_WITH_DEFAULTS)?;
    for node in order::sorted(&graph.node, |name| importer.values.contains_key(name))? {
        importer.builder.set_origin(origin(node));
        importer.node(node).map_err(|error| error.at(origin(node)))?;
    }
    for proto::ValueInfo { name, .. } in &graph.output {
        let value = importer.values.get(name.as_str());
        let value = value.ok_or_else(|| error!(Model, "nothing provides the output '{name}'"))?;
        importer.builder.output(name, *value)?;
    }
    importer.builder.finish()
}

pub(crate) fn origin(node: &proto::Node) -> Origin {
    let name = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
    Origin::new(name.unwrap_or(&node.name), &node.op_type)
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn opset(model: &proto::Model) -> Result<i64> {
    let set = model.opset_import.iter().find(|set| is_standard(&set.domain));
    let version = set.map(|set| set.version).ok_or_else(|| {
        error!(Model, "the model names no ONNX operator set, so the file may be incomplete")
    })?;
    ensure!(
        version >= OLDEST_OPSET,
        Unsupported,
        "opset {version} is older than {OLDEST_OPSET}; upgrade it with `onnx.version_converter`"
    );
    Ok(version)
}

/// Names every unsupported operator at once, so that nobody has to find them one by one.
fn check_operators(nodes: &[proto::Node]) -> Result<()> {
    let mut lacking = BTreeMap::new();
    for node in nodes {
        let name = match is_standard(&node.domain) {
            true if ops::find(&node.op_type).is_some() => continue,
            true => node.op_type.clone(),
            false => format!("{}.{}", node.domain, node.op_type),
        };
        lacking.entry(name).or_insert((node, 0)).1 += 1;
    }
    let described = lacking.iter().map(|(name, (first, count))| {
        let more = if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        format!("{name} (node '{}'{more})", origin(first).sources()[0].name)
    });
    ensure!(lacking.is_empty(), Unsupported, "unsupported operators: {}", list(described));
    Ok(())
}

impl<'a> Importer<'a> {
    /// Adds the inputs, and then the initializers that are not their defaults.
    fn sources(&mut self, graph: &'a proto::Graph, has_defaults: bool) -> Result<()> {
        let mut initializers: FxHashMap<&str, Tensor> = FxHashMap::default();
        for initializer @ proto::Tensor { name, .. } in &graph.initializer {
            let tensor = tensor::convert(initializer, &mut self.external);
            let tensor = tensor.map_err(|error| error.at(format_args!("initializer '{name}'")))?;
            let fresh = initializers.insert(name, tensor).is_none();
            ensure!(fresh, Model, "two initializers are '{name}'");
        }

        let mut inputs: Vec<&proto::ValueInfo> = graph.input.iter().collect();
        inputs.retain(|input| has_defaults || !initializers.contains_key(input.name.as_str()));
        let mut dimensions = Dimensions::of(&inputs);
        for input @ proto::ValueInfo { name, .. } in inputs {
            let located = |error: Error| error.at(format_args!("input '{name}'"));
            let default = initializers.remove(name.as_str());
            let ty = dimensions.type_of(input, default.as_ref()).map_err(located)?;
            if let Some(own) = default.as_ref().map(Tensor::ty) {
                let fits = own.dtype == ty.dtype && own.rank() == ty.rank();
                ensure!(fits, Model, "input '{name}' is {ty}, but its initializer is {own}");
            }
            self.builder.set_origin(Origin::new(name, "Input"));
            self.values.insert(name, self.builder.input(name, ty, default)?);
        }

        for proto::Tensor { name, .. } in &graph.initializer {
            let Some(tensor) = initializers.remove(name.as_str()) else { continue };
            let op = match tensor.dtype().is_float() {
                true => Op::Weight(name.as_str().into(), tensor),
                false => Op::Constant(tensor),
            };
            self.builder.set_origin(Origin::new(name, "Initializer"));
            let value = self.builder.add(op, &[]);
            let value = value.map_err(|error| error.at(format_args!("initializer '{name}'")))?;
            self.values.insert(name, value);
        }
        Ok(())
    }

    fn node(&mut self, node: &'a proto::Node) -> Result<()> {
        let import = ops::find(&node.op_type).ok_or_else(|| error!(Unsupported, "unsupported"))?;
        let operand = |name: &String| self.values.get(name.as_str()).filter(|_| !name.is_empty());
        let operands = node.input.iter().map(|name| operand(name).copied()).collect();
        let mut call = Call::new(node, self.opset, operands, &mut self.folder, &mut self.external);
        let first = import(&mut self.builder, &mut call)?;
        for (name, value) in node.output.iter().zip(call.finish(first)?) {
            if let Some(value) = value {
                self.values.insert(name, self.folder.simplify(&mut self.builder, value)?);
            }
        }
        Ok(())
    }
}
