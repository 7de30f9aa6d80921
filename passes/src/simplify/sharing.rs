//! Computing nothing twice, and nothing needlessly.

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use tenfuse_ir::{Graph, Op, Origin, Result, Value};

use crate::rewrite::rewrite;

/// Merges nodes that apply one operation to the same operands.
///
/// ```text
/// a = exp x; b = exp x; y = add a, b   =>   a = exp x; y = add a, a
/// ```
pub(crate) fn common_subexpressions(graph: &Graph) -> Result<Graph> {
    let mut seen = FxHashMap::with_capacity_and_hasher(graph.nodes().len(), FxBuildHasher);
    // A merged contraction answers to all its names, so that any of them can keep it in f32.
    let mut origins = FxHashMap::<Value, Vec<&Origin>>::default();
    let merged = rewrite(graph, |b, site| {
        if site.node.op.is_barrier() {
            return Ok(None);
        }
        let node = &graph[site.value];
        let entry = seen.entry((&node.op, SmallVec::<[Value; 4]>::from(site.inputs)));
        let copy = *entry.or_insert_with(|| b.copy(node, site.inputs));
        if matches!(node.op, Op::Dot | Op::Conv(_)) && b[copy].origin != node.origin {
            origins.entry(copy).or_default().push(&node.origin);
        }
        Ok(Some(copy))
    })?;
    if origins.is_empty() {
        return Ok(merged);
    }
    rewrite(&merged, |b, site| {
        Ok(origins.get(&site.value).map(|others| {
            b.set_origin(Origin::merge([&site.node.origin].iter().chain(others).copied()));
            b.copy(site.node, site.inputs)
        }))
    })
}

/// Drops the nodes that no output depends on. Their guards stay.
///
/// ```text
/// a = exp x; y = neg x; return y   =>   y = neg x; return y
/// ```
pub(crate) fn dead_code(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |_, _| Ok(None))
}
