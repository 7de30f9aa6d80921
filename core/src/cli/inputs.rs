//! The inputs of a call: from files, or generated.

use std::path::Path;

use crate::{Graph, Scalar, Tensor, files};
use anyhow::{Result, bail, ensure};
use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::{Key, Lookup};
use tenfuse_ir::{Bindings, Op, Value, list};

use super::args::Call;

pub type Inputs = Vec<(String, Tensor)>;

/// What to try for a size that the user has not chosen, until the model's guards hold.
const GUESSES: [i64; 8] = [16, 32, 64, 224, 256, 8, 2, 1];

/// Reads the inputs, or generates them if none are given.
pub fn gather(graph: &Graph, call: &Call) -> Result<Inputs> {
    if let Some(inputs) = read(graph, call)? {
        return Ok(inputs);
    }
    if let Some(key) = needed_keys(graph).next() {
        bail!("the model's ranks or axes depend on {key}, which cannot be guessed; give --inputs");
    }
    let sizes = guess_sizes(graph, call)?;
    let inputs = generate(graph, &sizes)?;
    if !inputs.is_empty() {
        let with =
            describe(graph, &sizes)?.map(|sizes| format!(" with {sizes}")).unwrap_or_default();
        super::note(format_args!("no inputs given, so using seeded random ones{with}"));
    }
    Ok(inputs)
}

/// The keys of a deferred graph that neither a default nor a guess provides.
pub fn needed_keys(graph: &Graph) -> impl Iterator<Item = &Key> {
    let is_needed = |name: &str| graph.input_ports().iter().any(|p| p.name == name && !p.optional);
    graph.keys().iter().filter(move |key| match key {
        Key::Input(name) => is_needed(name),
        Key::Rank(_) => true,
        Key::Presence(_) | Key::Size(_) => false,
    })
}

/// The inputs in files, if any files are named.
pub fn read(graph: &Graph, call: &Call) -> Result<Option<Inputs>> {
    let known = symbols(graph);
    for (name, _) in &call.dim {
        let all = if known.is_empty() { "none".into() } else { list(&known) };
        ensure!(
            known.iter().any(|own| **own == *name),
            "the model has no size '{name}'; it has {all}"
        );
    }
    if call.inputs.is_empty() && call.input.is_empty() {
        return Ok(None);
    }
    let mut inputs = Inputs::new();
    for path in &call.inputs {
        inputs.extend(files::read_tensors(path)?);
    }
    for (name, path) in &call.input {
        inputs.push((name.clone(), files::read_tensor(path)?));
    }
    for port in graph.input_ports().into_iter().filter(|_| !call.dim.is_empty()) {
        let given = inputs.iter().filter(|(name, _)| *name == port.name);
        for (size, found) in given.flat_map(|(_, tensor)| port.ty.shape.iter().zip(tensor.shape()))
        {
            let named = |name: &String| size.as_symbol().is_some_and(|own| **own == *name);
            if let Some((name, n)) = call.dim.iter().find(|(name, n)| named(name) && n != found) {
                bail!("--dim gives {name} = {n}, but input '{}' has {found}", port.name);
            }
        }
    }
    Ok(Some(inputs))
}

/// The inputs of one call from one file. A model that needs only one input may take a bare tensor.
pub fn sample(graph: &Graph, path: &Path) -> Result<Inputs> {
    let needed: Vec<_> = graph.inputs().iter().filter(|input| input.default.is_none()).collect();
    Ok(match (files::extension(path).as_str(), &needed[..]) {
        ("npy" | "pb", [only]) => vec![(only.name.clone(), files::read_tensor(path)?)],
        _ => files::read_tensors(path)?,
    })
}

/// The symbolic sizes, in order of appearance.
pub fn symbols(graph: &Graph) -> Vec<std::sync::Arc<str>> {
    let mut seen = FxHashSet::default();
    let sizes = graph.inputs().iter().flat_map(|input| graph.shape(input.value));
    sizes.filter_map(crate::Size::as_symbol).filter(|&name| seen.insert(name)).cloned().collect()
}

/// The symbolic sizes with their values, if there are any.
pub fn describe(graph: &Graph, sizes: &Bindings) -> Result<Option<String>> {
    let each = symbols(graph).into_iter().map(|symbol| {
        Ok(format!(
            "{}={}",
            super::printable(&symbol),
            sizes.evaluate(&crate::Size::symbol(&symbol))?
        ))
    });
    let each: Vec<String> = each.collect::<Result<_>>()?;
    Ok((!each.is_empty()).then(|| list(each)))
}

/// Takes sizes from `--dim`, and guesses the rest. A size that leads a shape is a batch: 1.
pub fn guess_sizes(graph: &Graph, call: &Call) -> Result<Bindings> {
    let ports = graph.input_ports();
    let mut guards = graph.staged_guards().remove(&None).unwrap_or_default();
    guards.retain(|guard| !graph.presumes(guard));
    let shapes = ports.iter().map(|port| &port.ty.shape).filter(|shape| shape.len() > 1);
    let leading: FxHashSet<_> = shapes.filter_map(|shape| shape[0].as_symbol()).collect();
    let with = |guess: i64| {
        let mut sizes = Bindings::default();
        for symbol in symbols(graph) {
            let leads = leading.contains(&symbol);
            let chosen = call.dim.iter().rfind(|(name, _)| *name == *symbol);
            let chosen = chosen.map(|&(_, size)| i64::try_from(size).unwrap_or(i64::MAX));
            sizes.set(&symbol, chosen.unwrap_or(if leads { 1 } else { guess }));
        }
        guards.iter().try_for_each(|guard| sizes.check(guard, &ports)).map(|()| sizes)
    };
    Ok(GUESSES
        .into_iter()
        .find_map(|guess| with(guess).ok())
        .map_or_else(|| with(GUESSES[0]), Ok)?)
}

/// Floats are uniform in -1..1. Integers that index a table are uniform over its rows, and other
/// integers, which are mostly masks, are 1.
fn generate(graph: &Graph, sizes: &Bindings) -> Result<Inputs> {
    let mut state = 0u64;
    let mut uniform = move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 11) as f64 / (1u64 << 53) as f64
    };
    let tables = rows_indexed(graph, sizes);
    let required = graph.inputs().iter().filter(|input| input.default.is_none());
    let inputs = required.map(|input| {
        let (dtype, shape) = (graph.dtype(input.value), sizes.shape(graph.shape(input.value))?);
        let rows = tables.get(&input.value).copied();
        let count = Tensor::bytes_needed(dtype, &shape)? / dtype.bytes();
        let elements = (0..count).map(|_| match rows {
            _ if dtype.is_float() => Scalar::from_f64(dtype, uniform() * 2.0 - 1.0),
            Some(rows) => Scalar::from_f64(dtype, uniform() * rows as f64),
            None => Scalar::from_int(dtype, 1),
        });
        let tensor = Tensor::from_scalars(dtype, &shape, elements);
        Ok((input.name.clone(), tensor.map_err(|e| e.at(format_args!("input '{}'", input.name)))?))
    });
    inputs.collect()
}

/// The length of the shortest axis that each input indexes.
fn rows_indexed(graph: &Graph, sizes: &Bindings) -> FxHashMap<Value, usize> {
    let source = |mut value: Value| {
        while graph[value].op.is_view() || matches!(graph[value].op, Op::Cast(_)) {
            value = graph[value].inputs[0];
        }
        value
    };
    let mut shortest = FxHashMap::<Value, usize>::default();
    for (_, node) in graph.nodes() {
        let (Op::Gather(lookups) | Op::Scatter(lookups, _)) = &node.op else { continue };
        let axes = lookups.iter().zip(graph.shape(node.inputs[0])).rev();
        let indexed = axes.filter(|(lookup, _)| **lookup == Lookup::Indexed);
        for ((_, extent), &index) in indexed.zip(node.inputs.iter().rev()) {
            let Ok(rows) = sizes.count(extent) else { continue };
            shortest.entry(source(index)).and_modify(|old| *old = rows.min(*old)).or_insert(rows);
        }
    }
    shortest
}
