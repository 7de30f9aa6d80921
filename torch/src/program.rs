//! From a program's signature to a graph's inputs, weights and outputs.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Lineage;
use tenfuse_ir::{Builder, Graph, Op, Origin, Result, ensure, error, list};

use crate::archive::Stored;
use crate::control::subgraphs;
use crate::import::{Importer, Item, operator, origin};
use crate::inputs::{self, Inputs};
use crate::schema::{self, InputSpec, OutputSpec, Program};
use crate::tree;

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
    let declared = inputs::declared(program);
    let inputs = Inputs::of(program, &declared);
    let mut held = importer.inputs(&inputs, false)?;
    importer.constrain(program, &inputs)?;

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
            | OutputSpec::ParameterMutation { parameter_name: name } => {
                changes.extend(value.map(|value| (name.as_str(), value)));
            }
            OutputSpec::UserInputMutation { user_input_name: own } => {
                changes.extend(value.map(|value| (inputs.name(own), value)));
            }
        }
    }
    for (name, mut view) in held {
        if importer.memory.is_written(&view) && changes.iter().all(|(own, _)| *own != name) {
            changes.push((name, importer.memory.read(&mut importer.b, &mut view)?));
        }
    }
    for (name, _) in changes.iter().filter(|(name, _)| identities.contains_key(name)) {
        ensure!(
            !stored[*name].overlaps,
            Unsupported,
            "the program changes '{name}', which shares memory with another tensor; give each its \
             own with `clone()`"
        );
    }
    changes.iter().try_for_each(|&(name, value)| importer.b.output(&updated(name), value))?;
    ensure!(!importer.b.outputs().is_empty(), Model, "the program gives no tensor");
    let changed = changes.iter().filter_map(|(name, _)| identities.get(name).copied());
    Ok((importer.b.finish()?, changed.collect()))
}
