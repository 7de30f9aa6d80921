//! Computing nothing twice, and nothing needlessly.

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use tenfuse_ir::{Graph, Result, Value};

use crate::rewrite::rewrite;

/// Merges nodes that apply one operation to the same operands.
///
/// ```text
/// a = exp x; b = exp x; y = add a, b   =>   a = exp x; y = add a, a
/// ```
pub(crate) fn common_subexpressions(graph: &Graph) -> Result<Graph> {
    let mut seen = FxHashMap::with_capacity_and_hasher(graph.nodes().len(), FxBuildHasher);
    rewrite(graph, |b, site| {
        if site.node.op.is_barrier() {
            return Ok(None);
        }
        let entry = seen.entry((&graph[site.value].op, SmallVec::<[Value; 4]>::from(site.inputs)));
        Ok(Some(*entry.or_insert_with(|| b.copy(site.node, site.inputs))))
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
