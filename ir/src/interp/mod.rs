//! The reference interpreter, which every target is checked against.
//!
//! It computes one whole tensor for each node, in the plainest way, and shares no code with the
//! back ends. Floats are computed in f64 and rounded once for each node. Integers are exact and
//! then wrap.

mod arithmetic;
mod contract;
mod control;
mod layout;
mod lookup;
mod movement;
mod number;
mod suppress;
mod work;

use cranelift_entity::SecondaryMap;

use self::number::Number;
pub use self::work::{products, work};
use crate::{
    Bindings, Builder, Composite, DType, Error, ErrorKind, Graph, Node, Op, Origin, Result,
    RunOptions, Scalar, Size, Tensor, TensorType, Value, bail, error,
};

/// Runs a graph on its inputs, which are given by position with any defaults filled in.
pub fn run(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    run_with(graph, inputs, &RunOptions::new())
}

/// As [`run`], within limits.
pub fn run_with(graph: &Graph, inputs: &[Tensor], options: &RunOptions) -> Result<Vec<Tensor>> {
    graph.require_specialized()?;
    let mut bindings = Bindings::default();
    bindings.bind_tensors(&graph.input_ports(), inputs)?;
    Interpreter { root: graph, options, depth: 0, outer_bytes: 0 }.function(graph, inputs, bindings)
}

#[derive(Clone, Copy)]
struct Interpreter<'a> {
    /// The graph that has the functions.
    root: &'a Graph,
    options: &'a RunOptions,
    depth: usize,
    /// The bytes that the callers hold.
    outer_bytes: usize,
}

impl Interpreter<'_> {
    fn function(
        &self,
        graph: &Graph,
        inputs: &[Tensor],
        mut bindings: Bindings,
    ) -> Result<Vec<Tensor>> {
        let (ports, guards) = (graph.input_ports(), graph.staged_guards());
        let check = |stage: Option<Value>, bindings: &Bindings| {
            guards.get(&stage).into_iter().flatten().try_for_each(|g| bindings.check(g, &ports))
        };
        check(None, &bindings)?;
        let live = graph.live();
        let mut held = Held::new(graph, &live, self.outer_bytes);
        for (value, node) in graph.nodes().filter(|&(value, _)| live[value]) {
            let located = |error: Error| error.at(&node.origin);
            self.options.check_cancel()?;
            let before = held.bytes;
            let operands: Vec<Tensor> = node.inputs.iter().flat_map(|&x| held.read(x)).collect();
            let results = match &node.op {
                Op::Input(position) => vec![inputs[*position].clone()],
                Op::Result(position) => vec![operands[*position].clone()],
                Op::Measure(symbols) => bindings
                    .measure(symbols, operands[0].bytes())
                    .map(|()| Vec::new())
                    .map_err(located)?,
                Op::Control(control, types) => Self { outer_bytes: before, ..*self }.control(
                    node,
                    (control, types),
                    &operands,
                    &mut bindings,
                )?,
                Op::Constant(tensor) | Op::Weight { tensor, .. } => vec![tensor.clone()],
                _ => {
                    let bytes = bindings.count(&node.ty.bytes()).map_err(located)?;
                    self.options.check_memory(before.saturating_add(bytes)).map_err(located)?;
                    vec![run_node(node, &operands, &bindings)?]
                }
            };
            held.write(value, results);
            if node.op.is_barrier() {
                check(Some(value), &bindings)?;
            }
        }
        Ok(graph.outputs().iter().flat_map(|output| held.read(output.value)).collect())
    }
}

/// The tensors of the nodes that are still to be read. A control node has several.
struct Held<'a> {
    graph: &'a Graph,
    tensors: SecondaryMap<Value, Vec<Tensor>>,
    readers: SecondaryMap<Value, usize>,
    /// The bytes of those that were computed.
    bytes: usize,
}

impl<'a> Held<'a> {
    fn new(graph: &'a Graph, live: &SecondaryMap<Value, bool>, bytes: usize) -> Self {
        let mut readers = SecondaryMap::new();
        let nodes = graph.nodes().filter(|&(value, _)| live[value]);
        nodes.flat_map(|(_, node)| &node.inputs).for_each(|&input| readers[input] += 1);
        graph.outputs().iter().for_each(|output| readers[output.value] += 1);
        Self { graph, tensors: SecondaryMap::new(), readers, bytes }
    }

    fn bytes_of(&self, value: Value) -> usize {
        let given =
            matches!(self.graph[value].op, Op::Input(_) | Op::Constant(_) | Op::Weight { .. });
        self.tensors[value].iter().filter(|_| !given).map(|tensor| tensor.bytes().len()).sum()
    }

    fn write(&mut self, value: Value, tensors: Vec<Tensor>) {
        self.tensors[value] = tensors;
        self.bytes += self.bytes_of(value);
    }

    fn read(&mut self, value: Value) -> Vec<Tensor> {
        self.readers[value] -= 1;
        if self.readers[value] > 0 {
            return self.tensors[value].clone();
        }
        self.bytes -= self.bytes_of(value);
        std::mem::take(&mut self.tensors[value])
    }
}

/// Computes one node whose sizes are all constants.
///
/// `ty` and the operands' types must be those that a [`Builder`] accepted for `op`.
pub fn evaluate(op: &Op, ty: &TensorType, operands: &[&Tensor]) -> Result<Tensor> {
    let shape = ty.static_shape().ok_or_else(|| error!(Internal, "{ty} is not static"))?;
    compute(op, ty.dtype, &shape, operands, &Origin::default())
}

fn run_node(node: &Node, operands: &[Tensor], bindings: &Bindings) -> Result<Tensor> {
    let located = |error: Error| error.at(&node.origin);
    let shape = bindings.shape(&node.ty.shape).map_err(located)?;
    let mut op = node.op.clone();
    for size in op.sizes_mut() {
        *size = bindings.evaluate(size).map_err(located)?.into();
    }
    let operands: Vec<&Tensor> = operands.iter().collect();
    compute(&op, node.ty.dtype, &shape, &operands, &node.origin).map_err(|error| {
        // The error for a bad index already names its node, as does one from within a composite.
        let named = error.kind() == ErrorKind::Input || matches!(op, Op::Composite(_));
        if named { error } else { located(error) }
    })
}

fn compute(
    op: &Op,
    dtype: DType,
    shape: &[usize],
    operands: &[&Tensor],
    origin: &Origin,
) -> Result<Tensor> {
    if Tensor::bytes_needed(dtype, shape)? == 0 {
        return Tensor::from_fill(dtype, shape, |_| Ok(()));
    }
    let integer = |value: i64| Scalar::from_int(DType::I64, value.into());
    match (op, operands) {
        (Op::Constant(tensor) | Op::Weight { tensor, .. }, []) => Ok(tensor.clone()),
        (Op::Sizes(sizes), []) => {
            Tensor::new(shape, sizes.iter().map(constant).collect::<Result<_>>()?)
        }
        (Op::Iota(len), []) => Tensor::from_scalars(dtype, shape, (0..constant(len)?).map(integer)),
        (Op::Select, [condition, a, b]) => movement::select(condition, a, b),
        (Op::Cast(_), [x]) => arithmetic::cast(x, dtype),
        (Op::Reshape(_) | Op::Recall, [x]) => x.reshape(shape),
        (Op::Permute(order), [x]) => movement::permute(x, order),
        (Op::Broadcast(_), [x]) => movement::broadcast(x, shape),
        (Op::Slice(spans), [x]) => movement::slice(x, spans, shape),
        (Op::Window(spec), [x]) => movement::window(x, spec, shape),
        (Op::Pad(padding), [x, fill]) => movement::pad(x, fill, padding),
        (Op::Concat(axis), parts) => movement::concat(parts, *axis, dtype, shape),
        (Op::Gather(lookups), [data, indices @ ..]) => {
            lookup::gather(data, &lookup::addresses(lookups, data, indices, origin)?, shape)
        }
        (Op::Scatter(lookups, None), [data, updates, indices @ ..]) => {
            lookup::replace(data, &lookup::addresses(lookups, data, indices, origin)?, updates)
        }
        (Op::Suppress, _) => suppress::suppress(operands),
        (Op::Composite(composite), _) => decompose(composite, operands, origin),
        (_, [first, ..]) if first.dtype().is_float() => {
            calculate::<f64>(op, shape, operands, origin)
        }
        _ => calculate::<i128>(op, shape, operands, origin),
    }
}

/// The operations that look at the values of elements, which they hold as `N`.
fn calculate<N: Number>(
    op: &Op,
    shape: &[usize],
    operands: &[&Tensor],
    origin: &Origin,
) -> Result<Tensor> {
    match (op, operands) {
        (Op::Unary(op), [x]) => arithmetic::unary::<N>(*op, x),
        (Op::Binary(op), [a, b]) => arithmetic::binary::<N>(*op, a, b),
        (Op::Compare(op), [a, b]) => arithmetic::compare::<N>(*op, a, b),
        (Op::Reduce(op, _), [x]) => arithmetic::reduce::<N>(*op, x, shape),
        (Op::Scan(op, axis), [x]) => arithmetic::scan::<N>(*op, x, *axis),
        (Op::Argsort { axis, descending }, [x]) => arithmetic::argsort::<N>(x, *axis, *descending),
        (Op::Scatter(lookups, Some(op)), [data, updates, indices @ ..]) => {
            let addresses = lookup::addresses(lookups, data, indices, origin)?;
            lookup::combine::<N>(*op, data, &addresses, updates)
        }
        (Op::Dot, [a, b]) => contract::dot::<N>(a, b, shape),
        (Op::Conv(spec), [x, weights]) => contract::conv::<N>(spec, x, weights, shape),
        _ => bail!(Internal, "cannot evaluate {} on {} operands", op.name(), operands.len()),
    }
}

/// Runs a composite's decomposition as a graph of its own.
fn decompose(composite: &Composite, operands: &[&Tensor], origin: &Origin) -> Result<Tensor> {
    let mut b = Builder::new();
    b.set_origin(origin.clone());
    let constants = operands.iter().map(|&tensor| b.add(Op::Constant(tensor.clone()), &[]));
    let constants: Vec<Value> = constants.collect::<Result<_>>()?;
    let result = composite.expand(&mut b, &constants).map_err(|error| error.at(origin))?;
    b.output("result", result)?;
    Ok(run(&b.finish()?, &[])?.remove(0))
}

fn constant(size: &Size) -> Result<i64> {
    size.as_const().ok_or_else(|| error!(Internal, "the size {size} is not static"))
}
