//! Making one product of several that share their left operand.

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use tenfuse_ir::graph::Span;
use tenfuse_ir::{
    BinaryOp, Builder, Composite, Graph, Node, Op, Origin, Result, Scalar, Size, Tensor, Value,
    interp,
};

use crate::pattern::Pattern;
use crate::rewrite::{Site, rewrite, users};
use crate::views::{is_invertible, positions, pull_to_base};
use crate::widened::held;

/// The most products that become one, since all their results then live as long as any does.
const MOST_MERGED: usize = 4;
/// The shortest sum of a product that is merged. A merged product loses its own epilogue, and with
/// a shorter sum that costs more than merging gains.
const SHORTEST_SUM: usize = 256;
/// The most weights of a product that is merged. A larger one takes so long that saving its launch
/// would not show.
const MOST_WEIGHTS: usize = 1 << 20;
/// Each result starts on a cache line, and on a panel of packed weights.
const COLUMN_UNIT: usize = 32;

/// The axis and the parts of a concat of constant matrices. Like a constant it is in memory from the
/// start. Its parts are joined only as it is packed, so the model is not held twice.
pub(crate) fn joined_constants(graph: &Graph, value: Value) -> Option<(usize, Vec<&Tensor>)> {
    let node = &graph[value];
    let (&Op::Concat(axis), 2, 2..) = (&node.op, node.ty.rank(), node.inputs.len()) else {
        return None;
    };
    let parts: Vec<_> = node.inputs.iter().map(|&part| held(graph, part)).collect::<Option<_>>()?;
    parts.iter().all(|part| part.dtype() == parts[0].dtype()).then_some((axis, parts))
}

/// Tensors side by side along an axis.
pub(crate) fn join(parts: &[&Tensor], axis: usize) -> Result<Tensor> {
    let mut ty = parts[0].ty();
    ty.shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum::<usize>().into();
    interp::evaluate(&Op::Concat(axis), &ty, parts)
}

/// Merges projections of one value, such as queries, keys and values, with their biases.
///
/// ```text
/// q = dot x, a; k = dot x, b   =>   both = dot x, concat(a, b); q = slice both; k = slice both
/// ```
pub(crate) fn merge_projections(graph: &Graph) -> Result<Graph> {
    let is_plain = |&weights: &Value| graph.viewed_constant(weights).is_some();
    merge_those(graph, &|node| node.op == Op::Dot && node.inputs.last().is_some_and(is_plain))
}

/// The same for weights that are widened, or in blocks. The latter are joined here, since a target
/// may read them as they are.
pub(crate) fn merge_narrow_projections(graph: &Graph) -> Result<Graph> {
    use Composite::{BlockDot, CodedDot};
    merge_those(graph, &|node| {
        matches!(node.op, Op::Dot | Op::Composite(BlockDot(_) | CodedDot(_)))
    })
}

fn merge_those(graph: &Graph, is_product: &dyn Fn(&Node) -> bool) -> Result<Graph> {
    let mut alike = FxHashMap::<_, Vec<Projection<'_>>>::default();
    let products = graph.nodes().filter(|(_, node)| is_product(node));
    for found in products.filter_map(|(value, _)| Projection::of(graph, value)) {
        let (node, weights) = (&graph[found.product], found.weights.iter());
        let forms = Vec::from_iter(weights.map(|(tensor, axis)| (tensor.dtype(), *axis)));
        alike.entry((&node.op, node.inputs[0], forms)).or_default().push(found);
    }
    alike.retain(|_, projections| projections.len() > 1);
    if alike.is_empty() {
        return Ok(graph.clone());
    }
    let (users, mut reader) = (users(graph), SecondaryMap::<Value, Option<Value>>::new());
    for (value, node) in graph.nodes().filter(|&(value, _)| users[value] > 0) {
        node.inputs.iter().filter(|&&x| users[x] == 1).for_each(|&x| reader[x] = Some(value));
    }
    for projections in alike.values_mut() {
        projections.retain_mut(|projection| {
            projection.take_bias(graph, &reader);
            // A product writes an output in place, where a slice would be copied.
            let moved =
                |&value: &Value| reader[value].filter(|&next| is_invertible(&graph[next].op));
            let last = std::iter::successors(Some(projection.result), moved).last();
            users[projection.product] > 0
                && graph.outputs().iter().all(|output| Some(output.value) != last)
        });
    }
    let sets = alike.values().flat_map(|all| all.chunks(MOST_MERGED)).filter(|set| set.len() > 1);
    let members =
        sets.flat_map(|set| set.iter().enumerate().map(move |(at, it)| (it.result, (set, at))));
    let (members, mut merged): (FxHashMap<_, _>, _) = (members.collect(), FxHashMap::default());
    rewrite(graph, |b, site| {
        let Some(&(set, position)) = members.get(&site.value) else { return Ok(None) };
        let all = match merged.get(&set[0].product) {
            Some(&all) => all,
            None => merge(b, graph, site, set)?,
        };
        merged.insert(set[0].product, all);
        let start: usize = set[..position].iter().map(Projection::columns).sum();
        b.set_origin(site.node.origin.clone());
        let own = b.slice(all, 1, Span::new(start, set[position].columns()))?;
        b.reshape(own, &site.node.ty.shape).map(Some)
    })
}

/// A product of two matrices, of which the second is constant.
struct Projection<'a> {
    product: Value,
    /// The weights, or their codes, scales and zero points, each with the axis that the product's
    /// columns lie along.
    weights: Vec<(&'a Tensor, usize)>,
    bias: Option<&'a Tensor>,
    /// The product, or its sum with the bias.
    result: Value,
}

impl<'a> Projection<'a> {
    fn of(graph: &'a Graph, product: Value) -> Option<Self> {
        let (node, [_, columns]) = (&graph[product], graph.shape(product)) else { return None };
        let (depth, columns) =
            (graph.shape(node.inputs[0]).last()?.as_usize()?, columns.as_usize()?);
        let whole = |&operand: &Value| {
            let at = positions(graph.shape(operand));
            let (base, coords) = pull_to_base(graph, operand, at.clone());
            let tensor = held(graph, base).filter(|_| at.len() == 2)?;
            let axis = (0..2).find(|&axis| coords == [at[1 - axis].clone(), at[axis].clone()])?;
            let shape = [1 - axis, axis].map(|axis| Size::from(tensor.shape()[axis]));
            (graph.shape(operand) == shape).then_some((tensor, axis))
        };
        let weights = node.inputs[1..].iter().map(whole).collect::<Option<_>>()?;
        let fits = node.ty.dtype.is_float()
            && depth >= SHORTEST_SUM
            && depth.saturating_mul(columns) <= MOST_WEIGHTS
            && columns.is_multiple_of(COLUMN_UNIT);
        fits.then_some(Self { product, weights, bias: None, result: product })
    }

    fn columns(&self) -> usize {
        let (weights, axis) = self.weights[0];
        weights.shape()[axis]
    }

    /// Extends the result to the addition of a constant for each column, if that alone reads it.
    fn take_bias(&mut self, graph: &'a Graph, reader: &SecondaryMap<Value, Option<Value>>) {
        let reshaped =
            reader[self.product].filter(|&next| matches!(graph[next].op, Op::Reshape(_)));
        let shaped = reshaped.unwrap_or(self.product);
        let Some(sum) = reader[shaped] else { return };
        let bias = graph.either_way(sum, BinaryOp::Add).find_map(|(x, bias)| {
            let (tensor, at) = (graph.viewed_constant(bias)?, positions(graph.shape(bias)));
            let (_, mut coords) = pull_to_base(graph, bias, at.clone());
            coords.retain(|coord| *coord != 0);
            let fits = x == shaped
                && tensor.len() == self.columns()
                && *graph.shape(bias).last()? == self.columns() as i64
                && coords == at[at.len() - 1..];
            fits.then_some(tensor)
        });
        if bias.is_some() {
            (self.bias, self.result) = (bias, sum);
        }
    }
}

fn merge(b: &mut Builder, graph: &Graph, site: &Site<'_>, set: &[Projection<'_>]) -> Result<Value> {
    let first = &graph[set[0].product];
    b.set_origin(Origin::merge(set.iter().map(|it| &graph[it.product].origin)));
    let mut operands = vec![site.copy_of(first.inputs[0])];
    for (at, &(_, axis)) in set[0].weights.iter().enumerate() {
        let parts = Vec::from_iter(set.iter().map(|it| it.weights[at].0));
        let mut constant = |tensor: Tensor| {
            let constant = b.add(Op::Constant(tensor), &[])?;
            b.cast(constant, graph.dtype(first.inputs[1 + at]))
        };
        let joined = if first.op == Op::Dot {
            let parts = parts.iter().map(|&part| constant(part.clone()));
            let parts: Vec<Value> = parts.collect::<Result<_>>()?;
            b.add(Op::Concat(axis), &parts)?
        } else {
            constant(join(&parts, axis)?)?
        };
        operands.push(b.permute(joined, &[1 - axis, axis])?);
    }
    let product = b.add(first.op.clone(), &operands)?;
    if set.iter().all(|it| it.bias.is_none()) {
        return Ok(product);
    }
    let (dtype, mut biases) = (first.ty.dtype, Vec::new());
    for it in set {
        match it.bias {
            Some(bias) => biases.extend(bias.scalars()),
            // Adding -0.0 changes no number, where adding 0.0 would change the sign of a negative
            // zero.
            None => biases.extend(vec![Scalar::from_f64(dtype, -0.0); it.columns()]),
        }
    }
    b.set_origin(Origin::merge(set.iter().map(|it| &graph[it.result].origin)));
    let biases = b.add(Op::Constant(Tensor::from_scalars(dtype, &[biases.len()], biases)?), &[])?;
    b.binary(BinaryOp::Add, product, biases)
}
