//! Functions from 8-bit codes to 8-bit codes, as tables.

use rustc_hash::FxHashMap;
use tenfuse_ir::{BinaryOp, Builder, Composite, DType, Graph, Op, Result, Scalar, Tensor, Value};

use super::is_byte;
use crate::pattern::Pattern;
use crate::rewrite::rewrite;

/// The most nodes in a function.
const MOST_NODES: usize = 64;
/// Looking an element up costs about as much as this many additions.
const LOOKUP: usize = 18;

/// Looks up what is computed from each element of one tensor of bytes alone, and is bytes again.
/// Constant folding then computes the table.
///
/// ```text
/// y = quantize(sigmoid(dequantize x))   =>   y = take quantize(sigmoid(dequantize 0..256)), x
/// ```
pub(crate) fn tabulate(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| {
        let ends = matches!(site.node.op, Op::Cast(_)) && is_byte(graph, site.value);
        let found = ends.then(|| Function::longest(graph, site.value)).flatten();
        let Some(function) = found.filter(|function| function.cost(graph) > LOOKUP) else {
            return Ok(None);
        };
        b.set_origin(graph.origin_between(&[function.argument], site.value));
        let table = function.table(b, graph)?;
        let positions = b.cast(site.copy_of(function.argument), DType::U8)?;
        b.take(table, positions, 0).map(Some)
    })
}

struct Function {
    argument: Value,
    /// In the order of the graph.
    nodes: Vec<Value>,
}

impl Function {
    /// The longest function of one tensor of bytes that gives `result`.
    fn longest(graph: &Graph, result: Value) -> Option<Self> {
        let (mut nodes, mut needed, mut found) = (Vec::new(), vec![result], None);
        // Values are visited latest first, so the one that is taken here cannot be a source of any
        // that remain.
        while let Some(value) = needed.pop().filter(|_| nodes.len() < MOST_NODES) {
            if needed.is_empty() && value != result && is_byte(graph, value) {
                found =
                    Some(Self { argument: value, nodes: nodes.iter().rev().copied().collect() });
            }
            let node = &graph[value];
            let is_function = node.op.is_elementwise()
                || matches!(
                    node.op,
                    Op::Composite(
                        Composite::Relu | Composite::Clip | Composite::Gelu | Composite::GeluTanh
                    )
                );
            if !is_function {
                break;
            }
            nodes.push(value);
            needed.extend(node.inputs.iter().filter(|&&input| graph.splat(input).is_none()));
            needed.sort_unstable();
            needed.dedup();
        }
        found
    }

    fn cost(&self, graph: &Graph) -> usize {
        let cost = |&value: &Value| match graph[value].op {
            Op::Composite(Composite::Gelu | Composite::GeluTanh) => LOOKUP,
            Op::Cast(DType::U8 | DType::I8) => 3,
            Op::Binary(BinaryOp::Div) => 4,
            ref op if crate::fuse::is_routine(op) => LOOKUP,
            _ => 1,
        };
        self.nodes.iter().map(cost).sum()
    }

    /// Its result for each pattern of bits.
    fn table(&self, b: &mut Builder, graph: &Graph) -> Result<Value> {
        let dtype = graph.dtype(self.argument);
        let all = Tensor::from_scalars(
            dtype,
            &[256],
            (0..256).map(|bits| Scalar::from_bits(dtype, bits)),
        )?;
        let mut last = b.add(Op::Constant(all), &[])?;
        let mut made = FxHashMap::from_iter([(self.argument, last)]);
        for &value in &self.nodes {
            let inputs = graph[value].inputs.iter().map(|input| match graph.splat(*input) {
                Some(number) => b.full(&[256.into()], number),
                None => Ok(made[input]),
            });
            let inputs: Vec<Value> = inputs.collect::<Result<_>>()?;
            last = b.add(graph[value].op.clone(), &inputs)?;
            made.insert(value, last);
        }
        Ok(last)
    }
}
