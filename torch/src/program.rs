//! From a program's signature to a graph's inputs, weights and outputs.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Lineage;
use tenfuse_ir::{
    Builder, Condition, DType, Error, Graph, Op, Origin, Result, Size, Tensor, TensorType, Value,
    bail, ensure, error, limits, list,
};

use crate::archive::Stored;
use crate::argument::Arg;
use crate::control::subgraphs;
use crate::import::{Importer, Item, operator, origin};
use crate::memory::View;
use crate::schema::{self, Argument, InputSpec, OutputSpec, Program, SymInt};
use crate::{sympy, tree};

/// The name of the output that holds an input or a buffer after the program has changed it.
fn updated(name: &str) -> String {
    format!("updated.{name}")
}

pub(crate) fn import(program: &Program, stored: &FxHashMap<String, Stored>) -> Result<Graph> {
    let module = &program.graph_module;
    let fits = module.signature.input_specs.len() == module.graph.inputs.len()
        && module.signature.output_specs.len() == module.graph.outputs.len();
    ensure!(fits, Model, "the signature does not match the graph");
    check_operators(&module.graph)?;
    // Which buffers change is known only once the nodes have been imported.
    let (graph, changed) = attempt(program, stored, &FxHashSet::default())?;
    if changed.is_empty() { Ok(graph) } else { Ok(attempt(program, stored, &changed)?.0) }
}

/// Names every unsupported operator at once, so that nobody has to find them one by one.
fn check_operators(graph: &schema::Graph) -> Result<()> {
    let (mut pending, mut lacking) = (vec![graph], BTreeMap::new());
    while let Some(graph) = pending.pop() {
        for node in &graph.nodes {
            pending.extend(subgraphs(node));
            if !crate::knows(operator(node)) {
                lacking.entry(operator(node)).or_insert((node, 0)).1 += 1;
            }
        }
    }
    let described = lacking.iter().map(|(name, (first, count))| {
        let more = if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        format!("{name} (node '{}'{more})", origin(first).sources()[0].name)
    });
    ensure!(
        lacking.is_empty(),
        Unsupported,
        "unsupported operators: {}; call `run_decompositions()` on the program before saving it, or \
         use `torch.compile`, which leaves such operators to PyTorch",
        list(described)
    );
    Ok(())
}

fn stored_name(spec: &InputSpec) -> Option<&str> {
    match spec {
        InputSpec::UserInput {} | InputSpec::ConstantInput {} => None,
        InputSpec::Parameter { parameter_name: name }
        | InputSpec::Buffer { buffer_name: name }
        | InputSpec::TensorConstant { tensor_constant_name: name } => Some(name),
    }
}

/// Imports with the `changing` tensors as inputs that have defaults. It also gives those that do change.
fn attempt(
    program: &Program,
    stored: &FxHashMap<String, Stored>,
    changing: &FxHashSet<usize>,
) -> Result<(Graph, FxHashSet<usize>)> {
    let schema::Module { graph, signature, module_call_graph } = &program.graph_module;
    let mut importer = Importer::new(Builder::new(), graph, Default::default());
    importer.streams = Some(0);
    let specs = || signature.input_specs.iter().zip(&graph.inputs);
    let users = specs().filter(|(spec, _)| matches!(spec, InputSpec::UserInput {}));
    let mut held = importer.inputs(&Vec::from_iter(users.map(|(_, input)| input)))?;
    for (symbol, range) in &program.range_constraints {
        let Some(size) = importer.sizes.named(symbol).cloned() else { continue };
        importer.b.set_origin(Origin::new(symbol, "Input"));
        let complaint = "a size is outside the range that the model was exported for";
        // PyTorch traces as if no size were 0 or 1, but allows both.
        let low = range.min_val.filter(|&low| low > 2).map(|low| Condition::at_most(low, &size));
        let high = range.max_val.map(|high| Condition::at_most(&size, high));
        low.into_iter().chain(high).try_for_each(|bound| importer.b.require(bound, complaint))?;
    }

    // Tied tensors are one weight, under the first of their names.
    let mut tied = BTreeMap::<usize, Vec<_>>::new();
    for (position, (spec, input)) in specs().enumerate() {
        let Some((name, &Some(own))) = stored_name(spec).zip(input.names().first()) else {
            continue;
        };
        let found = stored
            .get(name)
            .ok_or_else(|| error!(Model, "the archive lacks the tensor '{name}'"))?;
        tied.entry(found.identity).or_default().push((name, own, spec, position));
    }
    let mut identities = FxHashMap::default();
    let mut tied = Vec::from_iter(tied);
    tied.sort_by_key(|(_, uses)| uses[0].3);
    for (identity, uses) in tied {
        let (name, own, spec, _) = uses[0];
        let Stored { tensor, requires_grad, .. } = stored[name].clone();
        let is_parameter = matches!(spec, InputSpec::Parameter { .. });
        let lineage = Lineage::new(!is_parameter, uses[1..].iter().map(|(name, ..)| *name));
        let b = &mut importer.b;
        b.set_origin(Origin::new(name, "Weight"));
        let value = match spec {
            _ if changing.contains(&identity) => {
                b.input_with(name, tensor.ty(), Some(tensor), lineage)?
            }
            InputSpec::TensorConstant { .. } => b.add(Op::Constant(tensor), &[])?,
            _ if !tensor.dtype().is_float() => b.add(Op::Constant(tensor), &[])?,
            _ => b.add(Op::weight_with(name, tensor, requires_grad, lineage), &[])?,
        };
        let value =
            importer.as_recorded(own, value).map_err(|e| e.at(format_args!("tensor '{name}'")))?;
        let view = importer.define(own, value);
        importer.items.extend(uses.iter().map(|(_, own, ..)| (*own, Item::Tensor(view.clone()))));
        identities.extend(uses.iter().map(|(name, ..)| (*name, identity)));
        held.push((name, view));
    }
    importer.nodes()?;

    let spec = module_call_graph.first().and_then(|call| call.signature.as_ref());
    let is_plain =
        |spec: &&OutputSpec| matches!(spec, OutputSpec::UserOutput {} | OutputSpec::LossOutput {});
    let count = signature.output_specs.iter().filter(is_plain).count();
    let leaves = spec.and_then(|spec| tree::leaves(&spec.out_spec));
    let leaves =
        leaves.filter(|all| all.len() == count && FxHashSet::from_iter(all).len() == count);
    let mut leaves =
        leaves.unwrap_or_else(|| (0..count).map(|at| format!("output.{at}")).collect()).into_iter();
    let mut changes = Vec::new();
    for (spec, output) in signature.output_specs.iter().zip(&graph.outputs) {
        let value = importer.output(output)?;
        match spec {
            OutputSpec::UserOutput {} | OutputSpec::LossOutput {} => {
                let name = leaves.next().unwrap_or_default();
                value.map(|value| importer.b.output(&name, value)).transpose()?;
            }
            OutputSpec::BufferMutation { buffer_name: name }
            | OutputSpec::ParameterMutation { parameter_name: name }
            | OutputSpec::UserInputMutation { user_input_name: name } => {
                changes.extend(value.map(|value| (name.as_str(), value)));
            }
        }
    }
    for (name, mut view) in held {
        if importer.memory.is_written(&view) && changes.iter().all(|(own, _)| *own != name) {
            changes.push((name, importer.memory.read(&mut importer.b, &mut view)?));
        }
    }
    changes.iter().try_for_each(|&(name, value)| importer.b.output(&updated(name), value))?;
    ensure!(!importer.b.outputs().is_empty(), Model, "the program gives no tensor");
    let changed = changes.iter().filter_map(|(name, _)| identities.get(name).copied());
    Ok((importer.b.finish()?, changed.collect()))
}

pub(crate) fn import_bare(
    graph: &schema::Graph,
    constants: &FxHashMap<String, Tensor>,
) -> Result<Result<Graph, Vec<(String, Error)>>> {
    let mut importer = Importer::new(Builder::new(), graph, Default::default());
    (importer.streams, importer.refused) = (Some(0), Some(Vec::new()));
    let constant = |input: &'_ Argument| constants.get_key_value((*input.names().first()?)?);
    importer
        .inputs(&Vec::from_iter(graph.inputs.iter().filter(|input| constant(input).is_none())))?;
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

impl<'a> Importer<'a> {
    /// Adds the inputs that a call gives, and returns those that are tensors.
    fn inputs(&mut self, inputs: &[&'a Argument]) -> Result<Vec<(&'a str, View)>> {
        let names = Vec::from_iter(inputs.iter().flat_map(|input| input.names()).flatten());
        for size in names
            .iter()
            .filter_map(|name| self.meta(name))
            .flat_map(|meta| &meta.sizes)
            .collect::<Vec<_>>()
        {
            if let SymInt::Expression { expr_str } = size {
                sympy::symbol(expr_str).inspect(|name| self.sizes.learn(size, &Size::symbol(name)));
            }
        }
        let mut views = Vec::new();
        for name in names {
            self.b.set_origin(Origin::new(name, "Input"));
            let Some(meta) = self.meta(name) else {
                let value = self.b.input(name, TensorType::new::<Size>(DType::I64, []), None)?;
                self.items.insert(name, Item::Other(Arg::Number(value)));
                continue;
            };
            let located = |error: Error| error.at(format_args!("input '{name}'"));
            limits::check_axes(meta.sizes.len()).map_err(located)?;
            // A size such as `2*s0` has a symbol of its own if no input has `s0` alone.
            let shape = meta.sizes.iter().enumerate().map(|(axis, size)| {
                self.sizes.get(size).unwrap_or_else(|| {
                    let own = Size::symbol(&format!("{name}_{axis}"));
                    self.sizes.learn(size, &own);
                    own
                })
            });
            let shape = shape.chain(meta.is_complex().then(|| 2.into()));
            let ty = TensorType::new(meta.dtype().map_err(located)?, shape);
            let value = self.b.input(name, ty, None)?;
            views.push((name, self.define(name, value)));
        }
        Ok(views)
    }

    /// An output as a tensor, unless it is `None` or a string.
    fn output(&mut self, output: &'a Argument) -> Result<Option<Value>> {
        match self.argument(output)? {
            Arg::None | Arg::Text(_) => Ok(None),
            Arg::Complex(parts) => Ok(Some(parts)),
            Arg::List(_) => bail!(Unsupported, "an output is a list"),
            other => {
                let dtype = other.dtype(&self.b)?;
                other.to(&mut self.b, dtype).map(Some)
            }
        }
    }
}
