//! Finding the first node that makes a NaN or an infinity from finite values.
//!
//! The graph is copied with a test after each source node, so one run finds it, in branches and
//! loops too. Values that are internal to one source node are not tested.

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Control;
use tenfuse_ir::{
    BinaryOp, Builder, CompareOp, DType, Graph, Node, Op, ReduceOp, Result, Scalar, Size, Tensor,
    TensorType, UnaryOp, Value,
};
use tenfuse_passes::drop_custom_gradients;

use super::{NonFinite, source_of};

/// In place of a suspect's number, when there is no culprit.
const NOBODY: i64 = i64::MAX;

/// The nodes that a watched graph tests, by number.
#[derive(Default)]
pub(super) struct Suspects(Vec<NonFinite>);

impl Suspects {
    /// The same graph with one more output, the last, which is for [`Suspects::culprit`].
    pub fn watch(&mut self, graph: &Graph) -> Result<Graph> {
        drop_custom_gradients(graph)?.map_functions(|function| self.watch_function(function))
    }

    pub fn culprit(&self, verdict: &Tensor) -> Option<NonFinite> {
        self.0.get(usize::try_from(verdict.scalars().next()?.to_int()?).ok()?).cloned()
    }

    fn watch_function(&mut self, graph: &Graph) -> Result<Graph> {
        let (mut b, live) = (Builder::like(graph)?, graph.live());
        let (tested, symbols) = (results_of_sources(graph), graph.binders());
        let inputs = graph.inputs().iter().zip(b.inputs());
        let mut copies: FxHashMap<_, _> = inputs.map(|(old, new)| (old.value, new.value)).collect();
        // Whether each tested value is finite, and whether all is that went into each other one.
        let mut finite = FxHashMap::<Value, Value>::default();
        let mut first = number(&mut b, NOBODY);
        for (value, node) in graph.nodes().filter(|&(value, _)| live[value]) {
            b.set_origin(node.origin.clone());
            let operands: Vec<_> = node.inputs.iter().map(|input| copies[input]).collect();
            let copy = match &node.op {
                Op::Input(_) => copies[&value],
                Op::Control(control, results) => {
                    let is_taken = |name: &str| symbols.keys().any(|own| ***own == *name);
                    let trips = Size::symbol(&unused(format!("trips{value}"), is_taken));
                    let (copy, found) = call_watched(&mut b, control, results, &operands, trips)?;
                    first = earlier(&mut b, first, found)?;
                    copy
                }
                _ => b.copy(node, &operands),
            };
            copies.insert(value, copy);
            let is_spelling = matches!(node.op, Op::Constant(_)) && !tested.contains(&value);
            if is_spelling || !node.ty.dtype.is_float() {
                continue;
            }
            let mut each = node.inputs.iter().filter_map(|input| finite.get(input).copied());
            let all =
                each.next().map(|one| each.try_fold(one, |x, y| b.binary(BinaryOp::And, x, y)));
            let mut is_finite = all.transpose()?;
            if is_given(node) || tested.contains(&value) {
                let result = all_finite(&mut b, copy)?;
                if !is_given(node) {
                    let mut is_culprit = b.unary(UnaryOp::Not, result)?;
                    if let Some(operands) = is_finite {
                        is_culprit = b.binary(BinaryOp::And, is_culprit, operands)?;
                    }
                    let [own, nobody] = [self.0.len() as i64, NOBODY].map(|n| number(&mut b, n));
                    let found = b.select(is_culprit, own, nobody)?;
                    first = earlier(&mut b, first, found)?;
                    let (node, op) = source_of(graph, value);
                    self.0.push(NonFinite { node, op });
                }
                is_finite = Some(result);
            }
            finite.extend(is_finite.map(|is_finite| (value, is_finite)));
        }
        for output in graph.outputs() {
            b.output(&output.name, copies[&output.value])?;
        }
        let is_taken = |name: &str| graph.outputs().iter().any(|output| output.name == name);
        b.output(&unused("culprit".into(), is_taken), first)?;
        b.finish_function()
    }
}

/// Whether a node only hands on what came from outside its function.
fn is_given(node: &Node) -> bool {
    node.inputs.is_empty() || matches!(node.op, Op::Result(_))
}

/// The values that leave the source node that makes them.
fn results_of_sources(graph: &Graph) -> FxHashSet<Value> {
    let read = graph.nodes().flat_map(|(_, node)| {
        let is_apart = node.origin.sources().is_empty() || node.op.is_barrier();
        node.inputs.iter().filter(move |&&input| is_apart || graph[input].origin != node.origin)
    });
    read.copied().chain(graph.outputs().iter().map(|output| output.value)).collect()
}

/// Adds a control node whose functions are watched. Gives it, and the culprit that they found.
fn call_watched(
    b: &mut Builder,
    control: &Control,
    results: &[TensorType],
    operands: &[Value],
    trips: Size,
) -> Result<(Value, Value)> {
    // A loop collects one verdict from each trip.
    let shape = matches!(control, Control::Loop { .. }).then_some(trips);
    let is_stacked = shape.is_some();
    let types = [results, &[TensorType::new(DType::I64, shape)]].concat();
    let node = b.add(Op::Control(control.clone(), types), operands)?;
    let found = b.add(Op::Result(results.len()), &[node])?;
    if !is_stacked {
        return Ok((node, found));
    }
    let least = b.reduce(ReduceOp::Min, found, &[0])?;
    Ok((node, b.reshape(least, &[])?))
}

fn all_finite(b: &mut Builder, x: Value) -> Result<Value> {
    let (magnitude, infinity) = (b.unary(UnaryOp::Abs, x)?, b.number(x, f64::INFINITY));
    let each = b.compare(CompareOp::Lt, magnitude, infinity)?;
    let axes: Vec<_> = (0..b.shape(x).len()).collect();
    let all = b.reduce(ReduceOp::Min, each, &axes)?;
    b.reshape(all, &[])
}

/// The first of two verdicts that names a culprit.
fn earlier(b: &mut Builder, first: Value, second: Value) -> Result<Value> {
    let nobody = number(b, NOBODY);
    let is_open = b.compare(CompareOp::Eq, first, nobody)?;
    b.select(is_open, second, first)
}

fn number(b: &mut Builder, n: i64) -> Value {
    b.scalar(Scalar::from_int(DType::I64, n.into()))
}

fn unused(mut name: String, is_taken: impl Fn(&str) -> bool) -> String {
    while is_taken(&name) {
        name.push('_');
    }
    name
}
