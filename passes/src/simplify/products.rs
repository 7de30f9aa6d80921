//! Computing once the products of constants that are too much work for the interpreter.

use std::cell::Cell;

use rustc_hash::FxHashMap;
use tenfuse_ir::limits::PRODUCT_WORK;
use tenfuse_ir::{Builder, Graph, Op, Result, Tensor, Value, interp};

use crate::pattern::Pattern;
use crate::rewrite::rewrite;

/// Gives the outputs of a graph that has no inputs.
pub type Evaluate<'a> = &'a dyn Fn(&Graph) -> Result<Vec<Tensor>>;

/// Replaces each product of constants, if it is no larger than they are, by what `evaluate` makes of
/// it. `work` is the multiply-adds so far.
///
/// ```text
/// p = dot (constant a), (permute (constant b)); y = add x, p   =>   y = add x, (constant p)
/// ```
pub(crate) fn fold_products(
    graph: &Graph,
    evaluate: Evaluate<'_>,
    work: &Cell<usize>,
) -> Result<Graph> {
    let (mut b, mut chosen, live) = (Builder::new(), Vec::new(), graph.live());
    for (value, node) in graph.nodes().filter(|&(value, _)| live[value]) {
        let Some(own) = cost(graph, value).filter(|&own| own <= PRODUCT_WORK - work.get()) else {
            continue;
        };
        let operands = node.inputs.iter().map(|&input| copy_views(&mut b, graph, input));
        let operands: Vec<Value> = operands.collect::<Result<_>>()?;
        b.set_origin(node.origin.clone());
        let product = b.add(node.op.clone(), &operands)?;
        b.output(&value.to_string(), product)?;
        chosen.push(value);
        work.set(work.get() + own);
    }
    if chosen.is_empty() {
        return Ok(graph.clone());
    }
    let results: FxHashMap<Value, Tensor> =
        chosen.into_iter().zip(evaluate(&b.finish()?)?).collect();
    rewrite(graph, |b, site| {
        results.get(&site.value).map(|result| b.add(Op::Constant(result.clone()), &[])).transpose()
    })
}

/// The multiply-adds of a node that is worth replacing.
fn cost(graph: &Graph, value: Value) -> Option<usize> {
    let node = &graph[value];
    if !matches!(node.op, Op::Dot | Op::Conv(_)) || !node.ty.dtype.is_float() {
        return None;
    }
    let held = node.inputs.iter().map(|&input| {
        let is_fixed = views(graph, input).all(|view| is_static(graph, view));
        graph.viewed_constant(input).filter(|_| is_fixed).map(Tensor::len)
    });
    let (held, count) = (held.sum::<Option<usize>>()?, node.ty.count().as_usize()?);
    (count <= held && is_static(graph, value))
        .then(|| interp::products(graph, &node.op, &node.inputs, count))
}

fn is_static(graph: &Graph, value: Value) -> bool {
    let mut op = graph[value].op.clone();
    let is_fixed = op.sizes_mut().into_iter().all(|size| size.as_const().is_some());
    is_fixed && graph[value].ty.static_shape().is_some()
}

/// A value, and all that it is a view of.
fn views(graph: &Graph, value: Value) -> impl Iterator<Item = Value> {
    let beneath = |&view: &Value| graph[view].op.is_view().then(|| graph[view].inputs[0]);
    std::iter::successors(Some(value), beneath)
}

fn copy_views(b: &mut Builder, graph: &Graph, value: Value) -> Result<Value> {
    let constant = b.add(graph[graph.base(value)].op.clone(), &[])?;
    let mut chain = views(graph, value).collect::<Vec<_>>().into_iter().rev().skip(1);
    chain.try_fold(constant, |operand, view| b.add(graph[view].op.clone(), &[operand]))
}
