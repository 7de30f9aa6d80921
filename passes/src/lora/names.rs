//! Finding the layers of a graph, and the paths that their modules have in PyTorch.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::{DType, Graph, Op, Value};

use super::layer::Layer;
use crate::fixed::{ancestry, fixed_values};

/// One use of a layer that could take an adapter.
pub struct Candidate {
    /// The path of its module, such as `model.layers.0.mlp.up_proj`. Only uses of one matrix share it.
    pub module: String,
    /// The names of its weight and of its node.
    pub names: Vec<String>,
    pub(super) layer: Layer,
    /// The position of its function among the parts, and its node.
    pub(super) place: (usize, Value),
}

impl Candidate {
    /// The widths of what it takes and gives.
    pub fn widths(&self) -> [usize; 2] {
        [self.layer.inputs, self.layer.outputs]
    }
}

/// What a graph says of one use.
struct Use<'a> {
    layer: Layer,
    place: (usize, Value),
    /// The name of its weight, after that of the one parameter which an exporter folded it from.
    weights: Vec<&'a str>,
    nodes: Vec<&'a str>,
    path: Option<String>,
    /// How its matrix is computed, without names, and which way it is read.
    identity: (Vec<Op>, bool),
}

pub(super) fn candidates(parts: &[&Graph]) -> Vec<Candidate> {
    let (mut uses, mut tables) = (Vec::new(), FxHashSet::default());
    for (part, &graph) in parts.iter().enumerate() {
        let fixed = fixed_values(graph);
        for (value, node) in graph.nodes() {
            if matches!(node.op, Op::Gather(_)) && fixed[node.inputs[0]] {
                let leaves = ancestry(graph, node.inputs[0]).into_iter();
                tables.extend(leaves.flat_map(|leaf| weight_names(graph, leaf)));
            }
            let layer = Layer::of(graph, value, &|value| fixed[value]);
            uses.extend(layer.and_then(|layer| Use::of(graph, (part, value), layer)));
        }
    }
    fold_calls(&mut uses);
    let mut paths = FxHashMap::<&str, BTreeSet<&String>>::default();
    uses.iter().for_each(|own| paths.entry(own.weights[0]).or_default().extend(&own.path));

    let mut identities = FxHashMap::<String, Vec<_>>::default();
    let each = uses.iter().map(|own| {
        // A weight that is tied has the name of only one of its modules.
        let is_tied = tables.contains(own.weights[0]) || paths[own.weights[0]].len() > 1;
        let by_weight = own.weights.iter().find_map(|name| Some(&name[..name.rfind(".weight")?]));
        let module = match (by_weight, own.path.as_deref()) {
            (_, Some(path)) if is_tied => path,
            (Some(path), _) | (None, Some(path)) => path,
            (None, None) => own.weights[0],
        };
        // Slices of one weight are different layers.
        let known = identities.entry(module.into()).or_default();
        let position = known.iter().position(|&it| it == &own.identity).unwrap_or(known.len());
        known.extend((position == known.len()).then_some(&own.identity));
        Candidate {
            module: if position == 0 { module.into() } else { format!("{module}.{position}") },
            names: own.weights.iter().chain(&own.nodes).map(|&name| name.into()).collect(),
            layer: own.layer,
            place: own.place,
        }
    });
    each.collect()
}

impl<'a> Use<'a> {
    /// There is none for a product that has no parameter, such as that of a rotary embedding.
    fn of(graph: &'a Graph, place: (usize, Value), layer: Layer) -> Option<Self> {
        let node = &graph[place.1];
        // The codes of a product with blocks may have no name, where its scales have.
        let scales = node.inputs.get(2).into_iter().flat_map(|&scales| ancestry(graph, scales));
        let steps = Vec::from_iter(ancestry(graph, layer.matrix).into_iter().chain(scales));
        let is_coded =
            node.op != Op::Dot || steps.iter().any(|&x| graph[x].op == Op::Cast(DType::I32));
        let leaves = steps.iter().filter_map(|&step| match &graph[step].op {
            Op::Weight { tensor, lineage, .. } if is_coded || !lineage.buffer => {
                Some((tensor.len(), step))
            }
            _ => None,
        });
        let (_, leaf) = leaves.max().filter(|_| layer.inputs > 1)?;
        let unnamed = steps.iter().map(|&step| match &graph[step].op {
            Op::Weight { tensor, .. } => Op::Constant(tensor.clone()),
            op => op.clone(),
        });
        let nodes = Vec::from_iter(node.origin.sources().iter().map(|source| &*source.name));
        let path = nodes.iter().find_map(|name| path_of(name));
        let identity = (unnamed.collect(), layer.is_transposed);
        Some(Self { layer, place, weights: weight_names(graph, leaf), nodes, path, identity })
    }
}

/// Exporters write `/model/layers.0/mlp/up_proj/MatMul`, and tracing `layers.0.up@model.py:7`. Within a
/// `Sequential`, an exporter repeats its name: `/net/net.0/MatMul`.
fn path_of(node: &str) -> Option<String> {
    let Some(path) = node.strip_prefix('/') else {
        return Some(node.split_once('@')?.0.into());
    };
    let steps = Vec::from_iter(path.rsplit_once('/')?.0.split('/'));
    let is_repeated = |at: usize| {
        let rest = steps.get(at + 1).and_then(|next| next.strip_prefix(steps[at]));
        rest.is_some_and(|rest| rest.starts_with('.'))
    };
    Some(
        Vec::from_iter((0..steps.len()).filter(|&at| !is_repeated(at)).map(|at| steps[at]))
            .join("."),
    )
}

/// PyTorch's older exporter calls the second use of a module `query_1`.
fn fold_calls(uses: &mut [Use<'_>]) {
    let is_numbered = |path: &str, first: &str| {
        let same_or_numbered = |(own, first): (&str, &str)| {
            let number = own.strip_prefix(first).and_then(|rest| rest.strip_prefix('_'));
            own == first || number.is_some_and(|number| number.parse::<usize>().is_ok())
        };
        path.split('.').count() == first.split('.').count()
            && path.split('.').zip(first.split('.')).all(same_or_numbered)
    };
    for at in 0..uses.len() {
        let (earlier, [own, ..]) = uses.split_at_mut(at) else { return };
        let first = earlier.iter().find(|other| {
            own.path.iter().zip(&other.path).any(|(path, first)| is_numbered(path, first))
                && other.identity == own.identity
        });
        if let Some(first) = first {
            own.path.clone_from(&first.path);
        }
    }
}

fn weight_names(graph: &Graph, value: Value) -> Vec<&str> {
    let Op::Weight { name, lineage, .. } = &graph[value].op else { return Vec::new() };
    let original = lineage.folded_from.iter().filter(|_| lineage.folded_from.len() == 1);
    original.chain([name]).map(|name| &**name).collect()
}
