//! Where half values are rounded.
//!
//! A kernel holds them in f32, and need not round one that has a single reader. But all the readers
//! of a value must see the same number, or a maximum would equal none of the elements it came from.

use cranelift_entity::SecondaryMap;
use tenfuse_ir::{Graph, Value};

use crate::rewrite::users;

/// The half values that have several readers, directly or through views.
pub(super) fn shared_halves(graph: &Graph) -> SecondaryMap<Value, bool> {
    let mut shared = SecondaryMap::new();
    if !graph.nodes().any(|(_, node)| node.ty.dtype.is_half()) {
        return shared;
    }
    let users = users(graph);
    for (value, node) in graph.nodes().rev().filter(|(_, node)| node.ty.dtype.is_half()) {
        shared[value] |= users[value] > 1;
        if shared[value] && node.op.is_view() {
            shared[node.inputs[0]] = true;
        }
    }
    shared
}
