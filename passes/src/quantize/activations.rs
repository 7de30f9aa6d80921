//! Choosing the activations that become 8-bit codes.
//!
//! Elementwise work after a convolution runs in its epilogue, in f32 and in registers, so rounding
//! there would only lose accuracy. A tensor is rounded where it is stored anyway, and only once.
//! Such a tensor is a *point*, and has a range of its own. Views and max pools only move elements,
//! so they move a point's codes.

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashSet;
use tenfuse_ir::{Composite, Graph, Op, ReduceOp, Value};

use super::keep::Keep;
use super::{Layers, Role};
use crate::fixed::fixed_values;
use crate::pattern::Pattern;

/// The points of the outermost graph. Calibration cannot see into functions.
#[derive(Default)]
pub(super) struct Activations {
    /// In the graph's order.
    pub points: Vec<Value>,
}

impl Activations {
    /// Makes points of what a quantised convolution reads, and of what one stores on the way to
    /// another: for a pool, for a join, or for a residual sum.
    pub fn place(graph: &Graph, layers: &Layers, keep: &Keep) -> Self {
        let is_conv = |value: Value| layers.get(&value).is_some_and(|x| x.role == Role::Filter);
        let (fixed, mut points) = (fixed_values(graph), FxHashSet::default());
        let mut follows_conv = SecondaryMap::<Value, bool>::new();
        for (value, node) in graph.nodes() {
            follows_conv[value] = is_conv(value) || node.inputs.iter().any(|&x| follows_conv[x]);
        }
        // The channels of an input may be in different units, so a slice of one has its own range.
        let has_own_range = |value: Value| {
            keep.holds(graph, value)
                || matches!(graph[value].op, Op::Slice(_)) && !follows_conv[value]
        };
        let mut leads_to_conv = SecondaryMap::<Value, bool>::new();
        for (value, node) in graph.nodes().rev() {
            if is_conv(value) {
                points.insert(unmoved(graph, node.inputs[0], has_own_range));
            }
            if is_conv(value) || leads_to_conv[value] {
                node.inputs.iter().for_each(|&input| leads_to_conv[input] = true);
            }
        }

        // The convolution in whose epilogue each value is computed.
        let mut anchors = SecondaryMap::<Value, Option<Value>>::new();
        for (value, node) in graph.nodes().filter(|&(x, _)| leads_to_conv[x] && !fixed[x]) {
            let unstored = node.inputs.iter().filter(|input| !points.contains(*input));
            let pending: Vec<_> = unstored.filter_map(|&x| Some((x, anchors[x]?))).collect();
            let latest = pending.iter().map(|&(_, anchor)| anchor).max();
            let stored: Vec<Value> = match &node.op {
                _ if is_conv(value) => {
                    anchors[value] = Some(value);
                    Vec::new()
                }
                op if is_elementwise(op) => {
                    anchors[value] = latest;
                    pending.iter().filter(|x| Some(x.1) != latest).map(|x| x.0).collect()
                }
                Op::Window(_) | Op::Pad(_) | Op::Reduce(..) => {
                    pending.iter().map(|x| x.0).collect()
                }
                Op::Concat(_) if latest.is_some() => vec![value],
                _ => Vec::new(),
            };
            if !keep.holds(graph, value) {
                points.extend(stored.into_iter().filter(|&x| !keep.holds(graph, x)));
            }
        }
        let mut points: Vec<Value> = points.into_iter().collect();
        points.sort_unstable();
        Self { points }
    }
}

fn is_elementwise(op: &Op) -> bool {
    use Composite::{BatchNorm, Clip, Dropout, Gelu, GeluTanh, Relu, StopGradient};
    op.is_elementwise()
        || matches!(
            op,
            Op::Composite(
                Relu | Clip | Gelu | GeluTanh | Dropout(_) | StopGradient | BatchNorm { .. }
            )
        )
}

/// The value whose elements this one only moves about.
fn unmoved(graph: &Graph, mut value: Value, stops: impl Fn(Value) -> bool) -> Value {
    while let Some(steps) = moves(graph, value).filter(|_| !stops(value)) {
        value = graph[steps[0]].inputs[0];
    }
    value
}

/// The nodes that end in `value`, first to last, if together they give the same whether they come
/// before rounding or after: a view, padding with zeros, or a max pool with its own padding.
pub(super) fn moves(graph: &Graph, value: Value) -> Option<Vec<Value>> {
    let fill =
        |x: Value| matches!(graph[x].op, Op::Pad(_)).then(|| graph.float(graph[x].inputs[1]))?;
    match &graph[value].op {
        op if op.is_view() || fill(value) == Some(0.0) => Some(vec![value]),
        Op::Composite(Composite::FirstMax(_)) | Op::Reduce(ReduceOp::Max, _) => {
            let (mut steps, mut operand) = (vec![value], graph[value].inputs[0]);
            while matches!(graph[operand].op, Op::Window(_) | Op::Slice(_))
                || fill(operand) == Some(f64::NEG_INFINITY)
            {
                steps.insert(0, operand);
                operand = graph[operand].inputs[0];
            }
            steps.iter().any(|&step| matches!(graph[step].op, Op::Window(_))).then_some(steps)
        }
        _ => None,
    }
}
