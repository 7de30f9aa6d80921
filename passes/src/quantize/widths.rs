//! The rules for the bits and the blocks of each matrix.

use cranelift_entity::SecondaryMap;
use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::{Graph, Op, Value};

use super::encode::Format;
use super::matrix::Matrix;
use super::{Layers, Role, Settings, parts};
use crate::pattern::Pattern;

const BLOCK: usize = 32;
/// A product with fewer outputs, such as a router, makes a decision and takes little room.
const FEW_OUTPUTS: usize = 32;
/// The last products stay wide if the rest of the model has at least this many times their weights.
const REST_OVER_LAST: usize = 2;
/// A last product with this many outputs is taken to score a vocabulary.
const VOCABULARY: usize = 8192;
/// No sum of this many products of an activation's code and a weight's overflows an i32.
const LONGEST_ROW: usize = 1 << 16;

/// The format of each matrix. These have 8 bits whatever the scheme:
///
/// - filters;
/// - embedding tables, and with them any product that is tied to one;
/// - products with few outputs;
/// - the last products, whose errors no later layer averages out, unless they are much of the model.
///
/// At 8 bits, a product's block is its whole row, unless the model generates text or `block` is
/// given. Short blocks spend a third of the arithmetic on rescaling. A text decoder can afford
/// that, since it waits for memory anyway, and it needs them to confine the effect of its outlying
/// activations.
///
/// Whole rows leave their eighth bit unused, unless asked. x86 without VNNI sums pairs of products
/// in 16 bits, so it must widen weights of the full range, and takes half as long again.
pub(super) fn choose_formats(
    graph: &Graph,
    layers: &[Layers],
    matrices: &[Matrix],
    Settings { bits, block, is_calibrated, has_full_range }: Settings,
) -> Vec<Format> {
    let last = last_products(graph, layers);
    let total: usize = matrices.iter().map(Matrix::len).sum();
    let share: usize = last.iter().map(|&matrix| matrices[matrix].len()).sum();
    let is_minor = share * REST_OVER_LAST <= total - share;
    let generates = has_cache(graph) || last.iter().any(|&x| matrices[x].rows >= VOCABULARY);
    let takes_rows = bits == 8 && block.is_none() && !generates;

    let with_role = |role: Role| -> FxHashSet<usize> {
        let all = layers.iter().flat_map(FxHashMap::values);
        all.filter(|layer| layer.role == role).map(|layer| layer.matrix).collect()
    };
    let (filters, tables) = (with_role(Role::Filter), with_role(Role::Table));
    let formats = matrices.iter().enumerate().map(|(position, matrix)| {
        let (is_table, is_last) = (tables.contains(&position), last.contains(&position));
        let is_filter = filters.contains(&position);
        if is_filter || (takes_rows && !is_table && matrix.depth <= LONGEST_ROW) {
            let is_widened = is_filter && !is_calibrated;
            return Format::Channels { bits: if has_full_range || is_widened { 8 } else { 7 } };
        }
        let is_sensitive = is_table || matrix.rows < FEW_OUTPUTS || (is_minor && is_last);
        let block = block.unwrap_or(BLOCK).min(matrix.depth.next_multiple_of(BLOCK));
        Format::Blocks { bits: if is_sensitive { 8 } else { bits }, block }
    });
    formats.collect()
}

/// Whether an output extends an input, as a key/value cache does.
fn has_cache(root: &Graph) -> bool {
    parts(root).any(|graph| {
        let is_input = |value: Value| matches!(graph[graph.base(value)].op, Op::Input(_));
        let mut outputs = graph.outputs().iter().map(|output| &graph[graph.base(output.value)]);
        outputs.any(|node| matches!(node.op, Op::Concat(_)) && is_input(node.inputs[0]))
    })
}

/// The matrices of the products that no other layer follows.
fn last_products(root: &Graph, layers: &[Layers]) -> FxHashSet<usize> {
    let functions: Vec<_> = root.functions().iter().collect();
    let (mut last, mut seen) = (FxHashSet::default(), FxHashSet::default());
    let mut pending = vec![functions.len()];
    while let Some(part) = pending.pop() {
        let graph = functions.get(part).map_or(root, |&(_, function)| function);
        let mut is_followed = SecondaryMap::<Value, bool>::new();
        for (value, node) in graph.nodes().rev() {
            let layer = layers[part].get(&value).filter(|layer| layer.role != Role::Table);
            let callees = match &node.op {
                Op::Control(control, _) => control.functions(),
                _ => Vec::new(),
            };
            let callees = callees.into_iter().filter_map(|callee| {
                functions.binary_search_by_key(&callee, |&(name, _)| name).ok()
            });
            let callees: Vec<usize> = callees.collect();
            let has_layers = layer.is_some() || callees.iter().any(|&x| !layers[x].is_empty());
            if !is_followed[value] {
                last.extend(layer.filter(|x| x.role != Role::Filter).map(|layer| layer.matrix));
                pending.extend(callees.into_iter().filter(|&callee| seen.insert(callee)));
            }
            if is_followed[value] || has_layers {
                node.inputs.iter().for_each(|&input| is_followed[input] = true);
            }
        }
    }
    last
}
