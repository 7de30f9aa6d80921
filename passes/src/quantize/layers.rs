//! Finding the nodes whose weights can be quantised.

use cranelift_entity::SecondaryMap;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Lookup;
use tenfuse_ir::{BinaryOp, Graph, Op, Result, Value};

use super::keep::Keep;
use super::matrix::Matrix;
use super::{parts, source_of};
use crate::fixed::{
    Weights, ancestry, beneath, evaluate, fixed_values, is_narrowable, matrix_beneath,
};
use crate::lora::SUFFIXES;
use crate::pattern::Pattern;
use crate::training::defaults_to_weights;

/// A shorter row would be mostly the padding of its block, or its scale.
pub(super) const SHORTEST_ROW: usize = 16;
/// The fewest weights of a table that is quantised. A smaller one, such as that of token types,
/// saves too little to be worth the loss of accuracy.
const SMALLEST_TABLE: usize = 4096;

/// What a node does with its weights.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// `x W`.
    Right,
    /// `W x`.
    Left,
    /// It looks up rows.
    Table,
    /// It convolves.
    Filter,
}

#[derive(Clone, Copy)]
pub(super) struct Layer {
    pub role: Role,
    /// The position of its matrix among the selection's.
    pub matrix: usize,
    /// The largest tensor that its weights come from.
    pub leaf: Value,
}

/// The layers of a graph or a function, by their nodes.
pub(super) type Layers = FxHashMap<Value, Layer>;

/// A layer whose weights have not been read yet.
struct Candidate<'a> {
    part: usize,
    graph: &'a Graph,
    node: Value,
    role: Role,
    weights: Weights,
    /// The largest tensor that the weights come from.
    leaf: Value,
}

/// Makes weights of the inputs with defaults that are to be quantised, as when an ONNX file lists its
/// initializers as inputs. Any other stays an input.
pub(super) fn adopt_defaults(graph: &Graph, keep: &Keep, is_calibrated: bool) -> Result<Graph> {
    let fixed = fixed_values(graph);
    let has_default = |value: Value| match graph[value].op {
        Op::Input(position) => graph.inputs()[position].default.is_some(),
        _ => false,
    };
    let operands = graph.nodes().filter_map(|(_, node)| {
        let choices = match node.op {
            Op::Dot if node.inputs.iter().any(|&x| fixed[x]) => return None,
            Op::Dot => vec![node.inputs[1], node.inputs[0]],
            Op::Conv(_) => vec![node.inputs[1]],
            Op::Gather(_) => vec![node.inputs[0]],
            _ => return None,
        };
        choices.into_iter().map(|x| beneath(graph, x)).find(|&x| has_default(x))
    });
    let possible: FxHashSet<Value> = operands.collect();
    // Values keep their numbers in the copy.
    let trial = defaults_to_weights(graph, &|input| possible.contains(&input.value))?;
    let found = candidates(0, &trial, keep, is_calibrated);
    let read: FxHashSet<Value> = found.iter().map(|layer| layer.leaf).collect();
    defaults_to_weights(graph, &|input| read.contains(&input.value))
}

/// The layers of each part of a graph, and their distinct matrices.
pub(super) fn find_layers(
    root: &Graph,
    keep: &Keep,
    is_calibrated: bool,
) -> Result<(Vec<Layers>, Vec<Matrix>)> {
    let found = parts(root).enumerate().flat_map(|(part, graph)| {
        candidates(part, graph, keep, is_calibrated && std::ptr::eq(graph, root))
    });
    let found: Vec<Candidate> = found.collect();
    let read: Vec<Option<Matrix>> = found.par_iter().map(read).collect::<Result<_>>()?;

    let mut layers = vec![FxHashMap::default(); parts(root).count()];
    let (mut matrices, mut alike) = (Vec::<Matrix>::new(), FxHashMap::<_, Vec<usize>>::default());
    let mut names = FxHashSet::default();
    for (&Candidate { part, node, role, leaf, .. }, matrix) in found.iter().zip(read) {
        let Some(mut matrix) = matrix else { continue };
        let alike = alike.entry((role == Role::Filter, matrix.fingerprint())).or_default();
        let earlier = alike.iter().copied().find(|&other| matrix.has_rows_of(&matrices[other]));
        let position = earlier.unwrap_or(matrices.len());
        if earlier.is_none() {
            // Slices of one weight are different matrices.
            if !names.insert(matrix.name.clone()) {
                matrix.name = format!("{}.{position}", matrix.name);
            }
            alike.push(position);
            matrices.push(matrix);
        }
        layers[part].insert(node, Layer { role, matrix: position, leaf });
    }
    Ok((layers, matrices))
}

/// With `all_filters`, even a depthwise filter counts, so that its activations can stay integers.
fn candidates<'a>(
    part: usize,
    graph: &'a Graph,
    keep: &Keep,
    all_filters: bool,
) -> Vec<Candidate<'a>> {
    let (fixed, live) = (fixed_values(graph), graph.live());
    let embeddings = more_than_factors(graph, &fixed);
    let nodes = graph.nodes().filter(|&(x, _)| live[x] && !fixed[x] && !keep.holds(graph, x));
    let found = nodes.filter(|(_, node)| is_narrowable(node.ty.dtype)).filter_map(|(x, node)| {
        let roles: &[Role] = match node.op {
            Op::Dot => &[Role::Right, Role::Left],
            Op::Conv(_) => &[Role::Filter],
            Op::Gather(_) if embeddings.contains(&x) => &[Role::Table],
            _ => &[],
        };
        roles.iter().find_map(|&role| {
            let weights = weights_of(graph, x, role).filter(|weights| fixed[weights.value])?;
            let count = weights.rows * weights.depth;
            let is_worthwhile = match role {
                Role::Filter if all_filters => true,
                Role::Table => weights.depth >= SHORTEST_ROW && count >= SMALLEST_TABLE,
                _ => weights.depth >= SHORTEST_ROW,
            };
            let leaf = largest_leaf(graph, weights.value, keep).filter(|_| is_worthwhile)?;
            (count > 0).then_some(Candidate { part, graph, node: x, role, weights, leaf })
        })
    });
    found.collect()
}

/// The values that are used for more than multiplying an activation. A lookup that is only such a
/// factor is not an embedding: it is a rotation for each position, or the scales of a table that is
/// quantised already.
fn more_than_factors(graph: &Graph, fixed: &SecondaryMap<Value, bool>) -> FxHashSet<Value> {
    let readers = graph.nodes().map(|(_, node)| node).filter(|node| match node.op {
        Op::Binary(BinaryOp::Mul) => node.inputs.iter().any(|&x| fixed[beneath(graph, x)]),
        Op::Cast(_) => false,
        ref op => !op.is_view(),
    });
    let outputs = graph.outputs().iter().map(|output| &output.value);
    readers.flat_map(|node| &node.inputs).chain(outputs).map(|&x| beneath(graph, x)).collect()
}

fn weights_of(graph: &Graph, node: Value, role: Role) -> Option<Weights> {
    let (op, inputs) = (&graph[node].op, &graph[node].inputs);
    match role {
        Role::Right => matrix_beneath(graph, inputs[1], true),
        Role::Left => matrix_beneath(graph, inputs[0], false),
        Role::Table => {
            let indices = graph.shape(graph.unbroadcast(*inputs.get(1)?));
            let last = indices.len().checked_sub(1).filter(|&last| indices[last] == 1)?;
            let takes_rows = *op == Op::Gather(vec![Lookup::Indexed, Lookup::Along(last)])
                && graph.shape(node)[last] == graph.shape(inputs[0])[1];
            matrix_beneath(graph, inputs[0], false).filter(|_| takes_rows)
        }
        Role::Filter => {
            let shape = graph[inputs[1]].ty.static_shape()?;
            let depth = shape[1..].iter().product();
            Some(Weights { value: inputs[1], rows: shape[0], depth, is_transposed: false })
        }
    }
}

/// The largest tensor behind a fixed value, unless the value is to be left alone: because it is
/// kept, or does not come from as many float parameters as it has elements. It is then a buffer,
/// such as a Fourier basis, or an adapter, or is generated by a formula, or is quantised already.
fn largest_leaf(graph: &Graph, value: Value, keep: &Keep) -> Option<Value> {
    let (ancestry, count) = (ancestry(graph, value), |x: Value| graph[x].ty.count().as_usize());
    let leaves = ancestry.iter().filter_map(|&leaf| match &graph[leaf].op {
        Op::Weight { lineage, .. } if lineage.buffer => None,
        Op::Weight { name, .. } if SUFFIXES.iter().any(|end| name.ends_with(end)) => None,
        Op::Weight { tensor, .. } | Op::Constant(tensor) => {
            tensor.dtype().is_float().then_some((tensor.len(), leaf))
        }
        _ => None,
    });
    let held: usize = leaves.clone().map(|(len, _)| len).sum();
    let is_plain =
        |&step: &Value| count(step).is_some_and(|n| n <= held) && !keep.holds(graph, step);
    leaves.max().map(|(_, leaf)| leaf).filter(|_| ancestry.iter().all(is_plain))
}

/// What a user knows a layer's weights by, which [`Keep`] accepts.
pub(super) fn weight_name(graph: &Graph, node: Value, leaf: Value) -> String {
    match (&graph[leaf].op, source_of(graph, node)) {
        (Op::Weight { name, lineage, .. }, _) => match &lineage.folded_from[..] {
            [original] => original.to_string(),
            _ => name.to_string(),
        },
        (_, Some(source)) => source.name.to_string(),
        (_, None) => leaf.to_string(),
    }
}

/// A candidate's matrix, unless it has a NaN or an infinity, which no code stands for.
fn read(&Candidate { graph, node, ref weights, leaf, .. }: &Candidate) -> Result<Option<Matrix>> {
    let Weights { value, rows, depth, is_transposed } = *weights;
    let name = weight_name(graph, node, leaf);
    let (origin, tensor) = (graph[leaf].origin.clone(), evaluate(graph, value)?);
    Ok(Some(Matrix { name, origin, tensor, rows, depth, is_transposed }).filter(Matrix::is_finite))
}
