//! Looking up rows of a quantised table, without decoding the rest of it.

use tenfuse_ir::{Builder, Graph, Op, Result, Value};

use super::viewed_like;
use crate::pattern::Pattern;
use crate::widened::is_table;

/// The longest chain of elementwise steps from codes to floats.
const STEPS: usize = 6;

/// A gather from what is decoded from a constant table of bytes, as the same decoding of
/// gathers from the constants.
///
/// ```text
/// y = take (f32(w) * s), i      =>      y = f32(take w, i) * (take s, i)
/// ```
pub(super) fn gather_codes(
    b: &mut Builder,
    gather: &Op,
    inputs: &[Value],
) -> Result<Option<Value>> {
    let table = inputs[0];
    let is_decoded =
        b[b.base(table)].op.is_elementwise() && has_codes(b, table, STEPS) == Some(true);
    is_decoded.then(|| gathered(b, gather, table, &inputs[1..])).transpose()
}

/// If a value is at most so many elementwise steps from constants, whether one is a table of bytes.
fn has_codes(graph: &Graph, value: Value, steps: usize) -> Option<bool> {
    let node = &graph[graph.base(value)];
    match &node.op {
        Op::Constant(tensor) => {
            Some(tensor.dtype().is_integer() && tensor.dtype().bytes() == 1 && is_table(tensor))
        }
        op if op.is_elementwise() && steps > 0 => (node.inputs.iter())
            .try_fold(false, |any, &input| Some(any | has_codes(graph, input, steps - 1)?)),
        _ => None,
    }
}

fn gathered(b: &mut Builder, gather: &Op, value: Value, indices: &[Value]) -> Result<Value> {
    let node = b[b.base(value)].clone();
    if !node.op.is_elementwise() {
        return b.add(gather.clone(), &[&[value], indices].concat());
    }
    let operands = node.inputs.iter().map(|&input| match b.splat(input) {
        Some(number) => {
            let shape = b.shape(indices[0]).to_vec();
            b.full(&shape, number)
        }
        None => viewed_like(b, value, input).and_then(|input| gathered(b, gather, input, indices)),
    });
    let operands: Vec<Value> = operands.collect::<Result<_>>()?;
    b.add(node.op, &operands)
}
