//! The reference interpreter, which every target is checked against.
//!
//! It computes one whole tensor for each node, in the plainest way, and shares no code with the
//! back ends. Floats are computed in f64 and rounded once for each node. Integers are exact and
//! then wrap.

mod arithmetic;
mod contract;
mod layout;
mod lookup;
mod movement;
mod number;

use cranelift_entity::SecondaryMap;

use self::number::Number;
use crate::{
    Bindings, Builder, Composite, DType, Error, ErrorKind, Graph, Node, Op, Origin, Result, Scalar,
    Size, Tensor, TensorType, Value, bail, error,
};

/// Runs a graph on its inputs, which are given by position with any defaults filled in.
pub fn run(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let ports = graph.input_ports();
    let mut bindings = Bindings::default();
    bindings.bind(&ports, inputs)?;
    graph.guards().iter().try_for_each(|guard| bindings.check(guard, &ports))?;

    let live = graph.live();
    let nodes = || graph.nodes().filter(|&(value, _)| live[value]);
    let mut readers: SecondaryMap<Value, usize> = SecondaryMap::new();
    nodes().flat_map(|(_, node)| &node.inputs).for_each(|&input| readers[input] += 1);
    graph.outputs().iter().for_each(|output| readers[output.value] += 1);

    let mut held: SecondaryMap<Value, Option<Tensor>> = SecondaryMap::new();
    let mut read = |held: &mut SecondaryMap<Value, Option<Tensor>>, value: Value| {
        readers[value] -= 1;
        let tensor = if readers[value] == 0 { held[value].take() } else { held[value].clone() };
        tensor.ok_or_else(|| error!(Internal, "{value} is read before it is computed"))
    };
    for (value, node) in nodes() {
        let operands = node.inputs.iter().map(|&input| read(&mut held, input));
        let operands: Vec<Tensor> = operands.collect::<Result<_>>()?;
        held[value] = Some(match node.op {
            Op::Input(position) => inputs[position].clone(),
            _ => run_node(node, &operands, &bindings)?,
        });
    }
    graph.outputs().iter().map(|output| read(&mut held, output.value)).collect()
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
        // A bad index names its node already, and so does a failure within a decomposition.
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
        (Op::Constant(tensor) | Op::Weight(_, tensor), []) => Ok(tensor.clone()),
        (Op::Sizes(sizes), []) => {
            Tensor::new(shape, sizes.iter().map(constant).collect::<Result<_>>()?)
        }
        (Op::Iota(len), []) => Tensor::from_scalars(dtype, shape, (0..constant(len)?).map(integer)),
        (Op::Select, [condition, a, b]) => movement::select(condition, a, b),
        (Op::Cast(_), [x]) => arithmetic::cast(x, dtype),
        (Op::Reshape(_), [x]) => x.reshape(shape),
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
