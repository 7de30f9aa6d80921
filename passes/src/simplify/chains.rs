//! Keeping chains of views short.

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashSet;
use tenfuse_ir::{Graph, Op, Result, Value};

use crate::rewrite::rewrite;
use crate::views::regroups;

/// The most views in a row. Each reader of a view walks back through all of them.
const MOST_VIEWS: u32 = 64;
/// The most of those that regroup axes, each of which may double the length of an index.
const MOST_REGROUPINGS: u32 = 5;

/// Copies a value now and then in a long chain of views. A concat of one part is such a copy, and
/// no other pass removes it.
///
/// ```text
/// y = slice (.. (transpose x))   =>   y = slice (.. (concat (.. (transpose x))))
/// ```
pub(crate) fn cut_views(graph: &Graph) -> Result<Graph> {
    let mut lengths = SecondaryMap::<Value, (u32, u32)>::new();
    let mut cuts = FxHashSet::default();
    for (value, node) in graph.nodes().filter(|(_, node)| node.op.is_view()) {
        let operand = node.inputs[0];
        let (mut views, mut regroupings) = lengths[operand];
        let own = u32::from(regroups(graph, value));
        let is_full = views >= MOST_VIEWS || regroupings + own > MOST_REGROUPINGS;
        if is_full && !graph.shape(operand).is_empty() {
            cuts.insert(operand);
            (views, regroupings) = (0, 0);
        }
        lengths[value] = (views + 1, regroupings + own);
    }
    if cuts.is_empty() {
        return Ok(graph.clone());
    }
    rewrite(graph, |b, site| {
        let cut = cuts.contains(&site.value).then(|| b.copy(site.node, site.inputs));
        cut.map(|view| b.add(Op::Concat(0), &[view])).transpose()
    })
}
