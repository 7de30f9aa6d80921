//! Layout: the order in which each stored value's axes lie in memory.
//!
//! The graph keeps its logical shapes. A value takes the order that a reader asks for (channels
//! last for a convolution, row-major for an output), and otherwise the order of what it is computed
//! from. So a convolutional network stays channels-last without a transpose in it.

use std::cmp::Reverse;

use cranelift_entity::SecondaryMap;
use tenfuse_ir::graph::Lookup;
use tenfuse_ir::{Graph, Op, Size, Value};

use crate::anchors::{facts, split_mask};
use crate::fuse::{Fusion, Kind, is_given, is_opaque};
use crate::pattern::Pattern;
use crate::views::{Coords, address, positions, pull, push, typical_stride};

/// The axes of a value, outermost first.
pub(crate) type Order = Vec<usize>;

/// The order of a convolution's input and result.
pub(crate) const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

pub(crate) fn row_major(rank: usize) -> Order {
    (0..rank).collect()
}

/// The order of each value that is given or is a member of a group.
pub(crate) fn assign(fusion: &Fusion<'_>) -> SecondaryMap<Value, Order> {
    let graph = fusion.graph;
    let wishes = wishes(fusion);
    let mut orders = SecondaryMap::<Value, Order>::with_capacity(graph.nodes().len());
    for (value, node) in graph.nodes() {
        let rank = node.ty.rank();
        if !is_given(graph, value) && fusion.home[value].is_none() {
            continue;
        }
        orders[value] = match (&node.op, &wishes[value]) {
            (op, _) if is_given(graph, value) || is_opaque(op) && !matches!(op, Op::Scan(..)) => {
                row_major(rank)
            }
            (_, Some(Wish { order, turned: None })) => order.clone(),
            // Generated code transposes more slowly than a product does.
            (_, Some(Wish { order, turned: Some(turned) })) => {
                let natural = inherited(fusion, &orders, value).unwrap_or_else(|| row_major(rank));
                if natural.last() == turned.last() { turned.clone() } else { order.clone() }
            }
            // A concat of one part is a copy that exists to give the value a new layout.
            (Op::Concat(_), _) if node.inputs.len() == 1 => row_major(rank),
            (op, _) if let Some(anchor) = facts(op) => anchor.layout.order(rank),
            (op @ Op::Gather(_), _) if !resamples(op, rank) && !is_pointwise(op) => row_major(rank),
            _ => inherited(fusion, &orders, value).unwrap_or_else(|| row_major(rank)),
        };
    }
    orders
}

/// The order that a reader asks for.
#[derive(Clone)]
struct Wish {
    order: Order,
    /// Another that serves as well: a product reads its left operand by rows or by columns.
    turned: Option<Order>,
}

impl From<Order> for Wish {
    fn from(order: Order) -> Self {
        Self { order, turned: None }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Reader {
    Output,
    Product,
    Other,
}

/// What readers ask for. An output's wish comes first, since it saves a copy.
fn wishes(fusion: &Fusion<'_>) -> SecondaryMap<Value, Option<Wish>> {
    let graph = fusion.graph;
    let mut wishes = SecondaryMap::<Value, Option<Wish>>::new();
    let outputs = graph.outputs().iter().map(|output| (output.value, None, Reader::Output));
    let operands = graph.nodes().flat_map(|(value, node)| {
        let (wishing, order) = match node.op {
            _ if let Some(anchor) = facts(&node.op) => {
                ((anchor.laid_out)(graph, value), Some(anchor.layout.order(node.ty.rank())))
            }
            Op::Scan(..) => (0, None),
            _ => (if is_opaque(&node.op) { node.inputs.len() } else { 0 }, None),
        };
        let reader = if node.op == Op::Dot { Reader::Product } else { Reader::Other };
        node.inputs[..wishing].iter().map(move |&input| (input, order.clone(), reader))
    });
    for (viewed, order, reader) in outputs.chain(operands) {
        wish(fusion, &mut wishes, viewed, order, reader);
    }
    for mask in graph.nodes().filter_map(|(value, _)| attention_mask(graph, value)) {
        wish(fusion, &mut wishes, mask, None, Reader::Other);
    }
    // A gather that also transposes is slow, so the operand of a resampling is asked to have the
    // same order as its result.
    for (value, node) in graph.nodes().rev() {
        let Some(Wish { order, .. }) = wishes[value].clone() else { continue };
        let is_inlined = |operand: Value| fusion.home[operand].is_none();
        if matches!(node.op, Op::Scan(..)) {
            // A scan's operand and result lie alike.
            wish(fusion, &mut wishes, node.inputs[0], Some(order), Reader::Other);
        } else if resamples(&node.op, order.len()) {
            let data = node.inputs[0];
            if fusion.home[data]
                .expand()
                .is_some_and(|home| fusion.groups[home].kind == Kind::Pointwise)
            {
                wishes[data].get_or_insert(order.into());
            }
        } else if is_pointwise(&node.op) {
            let is_alike = |&&operand: &&Value| graph[operand].ty.rank() == order.len();
            for &operand in node.inputs.iter().filter(is_alike).filter(|&&it| is_inlined(it)) {
                wishes[operand].get_or_insert_with(|| order.clone().into());
            }
        }
    }
    wishes
}

/// The mask of an attention, before it is repeated over the batch. It is read a row at a time.
fn attention_mask(graph: &Graph, value: Value) -> Option<Value> {
    let mask = split_mask(&graph[value]).1?;
    Some(if matches!(graph[mask].op, Op::Broadcast(_)) { graph[mask].inputs[0] } else { mask })
}

/// Asks for the value beneath `viewed` to lie so that the view has an order, by default row-major.
fn wish(
    fusion: &Fusion<'_>,
    wishes: &mut SecondaryMap<Value, Option<Wish>>,
    viewed: Value,
    order: Option<Order>,
    reader: Reader,
) {
    let (graph, base) = (fusion.graph, fusion.graph.base(viewed));
    let Some(home) = fusion.home[base].expand().filter(|_| wishes[base].is_none()) else {
        return;
    };
    let Some(coords) = pushed(graph, viewed) else { return };
    let mut order = order.unwrap_or_else(|| row_major(coords.len()));
    let beneath =
        |order: &Order| order_of(graph.shape(base), &address(graph.shape(viewed), order, &coords));
    let wish = beneath(&order);
    // A contraction writes rows of its last axis, and is slow at anything else.
    let contracts = fusion.groups[home].kind == Kind::Epilogue;
    let wish = wish.filter(|wish| match facts(&graph[base].op) {
        Some(_) if !contracts => wish.last() == Some(&(wish.len() - 1)),
        _ => reader == Reader::Output || !contracts,
    });
    wishes[base] = wish.map(|wish| {
        let turned = (reader == Reader::Product).then(|| {
            order.swap(coords.len() - 2, coords.len() - 1);
            beneath(&order)
        });
        Wish { turned: turned.flatten().filter(|it| it.last() != wish.last()), order: wish }
    });
}

/// The coordinates in a chain of views of each position of its base, if it is invertible.
fn pushed(graph: &Graph, viewed: Value) -> Option<Coords> {
    let is_view = |value: &Value| graph[*value].op.is_view();
    let chain = std::iter::successors(Some(viewed), |&view| graph[view].inputs.first().copied());
    let chain: Vec<Value> = chain.take_while(is_view).collect();
    let start = positions(graph.shape(graph.base(viewed)));
    chain.iter().rev().try_fold(start, |coords, &view| push(graph, view, &coords))
}

/// The order of the first operand in memory that a member reads all of.
fn inherited(
    fusion: &Fusion<'_>,
    orders: &SecondaryMap<Value, Order>,
    member: Value,
) -> Option<Order> {
    let graph = fusion.graph;
    let shape = graph.shape(member);
    let operands = |value: Value| graph[value].inputs.iter().rev().copied();
    let mut pending: Vec<_> = operands(member).map(|input| (input, positions(shape))).collect();
    while let Some((value, coords)) = pending.pop() {
        let op = &graph[value].op;
        if graph[value].ty.rank() != coords.len() || graph.viewed_constant(value).is_some() {
            continue;
        } else if is_given(graph, value) || fusion.home[value].is_some() {
            let found = order_of(shape, &address(graph.shape(value), &orders[value], &coords));
            // One column, of a join or of the updates of a scatter, says nothing of the order.
            let is_flat = |(size, at): (&Size, &Size)| *size == 1 && at.as_const().is_none();
            if found.is_some() && !graph.shape(value).iter().zip(&coords).any(is_flat) {
                return found;
            }
        } else if op.is_view() || matches!(op, Op::Pad(_)) {
            pending.push((graph[value].inputs[0], pull(graph, value, &coords)));
        } else if resamples(op, coords.len()) {
            pending.push((graph[value].inputs[0], coords));
        } else if is_pointwise(op) {
            pending.extend(operands(value).map(|input| (input, coords.clone())));
        }
    }
    None
}

/// Whether a node works on each element alone, as looking it up in a table does.
fn is_pointwise(op: &Op) -> bool {
    op.is_elementwise() || matches!(op, Op::Gather(lookups) if lookups[..] == [Lookup::Indexed])
}

/// Whether this is a gather whose result has the axes of its data, as in resizing an image.
fn resamples(op: &Op, rank: usize) -> bool {
    let Op::Gather(lookups) = op else { return false };
    let stays =
        |(axis, lookup): (usize, &Lookup)| [Lookup::Indexed, Lookup::Along(axis)].contains(lookup);
    lookups.len() == rank && lookups.iter().enumerate().all(stays)
}

/// The axes of `shape` by falling stride in `index`, unless it is constant along one of them.
fn order_of(shape: &[Size], index: &Size) -> Option<Order> {
    let strides = shape.iter().enumerate().map(|(axis, size)| match typical_stride(index, axis) {
        _ if *size == 1 => Some(u64::MAX),
        0 => None,
        stride => Some(stride),
    });
    let strides: Vec<u64> = strides.collect::<Option<_>>()?;
    let mut order = row_major(shape.len());
    order.sort_by_key(|&axis| Reverse(strides[axis]));
    Some(order)
}
