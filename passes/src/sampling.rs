//! Laying an image out for gathers that take whole pixels from it.

use rustc_hash::FxHashMap;
use tenfuse_ir::graph::Lookup;
use tenfuse_ir::{Graph, Op, Result, Size, Value};

use crate::rewrite::rewrite;
use crate::views::typical;

/// The fewest channels that are worth a vector.
const CHANNELS: i64 = 8;
/// How often each element must be read, on average, to pay for copying it.
const READS: i64 = 8;

/// Copies an image with its channels last, if gathers pick many pixels and take every channel of
/// each. They then work out an address once for a pixel, and read it as vectors.
///
/// ```text
/// y = gather x[c, h, w], rows, columns   =>   y = gather (permute (copy x[h, w, c])), rows, columns
/// ```
pub(crate) fn interleave_channels(graph: &Graph) -> Result<Graph> {
    let key = |value: Value| channel_axis(graph, value).map(|axis| (graph[value].inputs[0], axis));
    let mut reads = FxHashMap::<(Value, usize), i64>::default();
    for (key, value) in graph.nodes().filter_map(|(value, _)| Some((key(value)?, value))) {
        let total = reads.entry(key).or_default();
        *total = total.saturating_add(typical(&per_image(graph, value, key.1)));
    }
    reads.retain(|&(data, axis), reads| {
        // A batch of unknown size counts as one image.
        let (batch, image) = graph.shape(data).split_at(axis);
        let fixed = batch.iter().filter(|size| size.as_const().is_some());
        *reads / READS >= typical(&fixed.chain(image).product())
    });
    if reads.is_empty() {
        return Ok(graph.clone());
    }
    let mut copies = FxHashMap::default();
    rewrite(graph, |b, site| {
        let Some(key @ (_, axis)) = key(site.value).filter(|key| reads.contains_key(key)) else {
            return Ok(None);
        };
        if let std::collections::hash_map::Entry::Vacant(entry) = copies.entry(key) {
            let mut order = Vec::from_iter(0..b[site.inputs[0]].ty.rank());
            order[axis..].rotate_left(1);
            let moved = b.permute(site.inputs[0], &order)?;
            let copy = b.add(Op::Concat(0), &[moved])?;
            order.sort_unstable();
            order[axis..].rotate_right(1);
            entry.insert(b.permute(copy, &order)?);
        }
        Ok(Some(b.copy(site.node, &[&[copies[&key]], &site.inputs[1..]].concat())))
    })
}

/// The elements of a gather, without those axes of unknown size that run along its data's batch.
fn per_image(graph: &Graph, value: Value, channels: usize) -> Size {
    let Op::Gather(lookups) = &graph[value].op else { return Size::ZERO };
    let is_batch = |axis: usize| lookups[..channels].contains(&Lookup::Along(axis));
    let sizes = graph.shape(value).iter().enumerate();
    sizes
        .filter(|(axis, size)| size.as_const().is_some() || !is_batch(*axis))
        .map(|it| it.1)
        .product()
}

/// The axis of a gather's data that it takes whole, just before two or more that it looks up.
fn channel_axis(graph: &Graph, value: Value) -> Option<usize> {
    let Op::Gather(lookups) = &graph[value].op else { return None };
    let (data, indices) = graph[value].inputs.split_first()?;
    let axis = lookups.iter().rposition(|lookup| *lookup != Lookup::Indexed)?;
    let Lookup::Along(along) = lookups[axis] else { return None };
    let is_shared = |&index: &Value| {
        matches!(graph[index].op, Op::Broadcast(_))
            && graph.shape(graph[index].inputs[0])[along] == 1
    };
    let fits = axis + 2 < lookups.len() && typical(&graph.shape(*data)[axis]) >= CHANNELS;
    (fits && indices.iter().all(is_shared)).then_some(axis)
}
