//! Doing at compile time what does not depend on the inputs.

use tenfuse_ir::limits::{FOLDED_ELEMENTS, FOLDING_GROWTH, FOLDING_WORK};
use tenfuse_ir::{DType, Graph, Op, Result, Tensor, Value, interp};

use crate::pattern::Pattern;
use crate::quantized::is_byte;
use crate::rewrite::rewrite;
use crate::widened::{is_table, widen_constant, widened_constant};

/// A result may be this long even if its operands are shorter.
const FREE_ELEMENTS: usize = 1 << 16;

/// Turns every named weight into a constant, which may then be folded and packed.
pub(crate) fn freeze(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| match &site.node.op {
        Op::Weight { tensor, .. } => b.add(Op::Constant(tensor.clone()), &[]).map(Some),
        _ => Ok(None),
    })
}

/// Evaluates nodes whose operands are constants.
///
/// A view of a constant stays a view, so a transposed weight is packed straight from the model's
/// file, and no result is much larger than what it was made from. For the same reason a table in a
/// half type is not widened.
///
/// ```text
/// a = constant [1, 4]; b = sqrt a; y = mul x, b   =>   b = constant [1, 2]; y = mul x, b
/// ```
pub(crate) fn fold_constants(graph: &Graph) -> Result<Graph> {
    fold_within(graph, room_for(graph), true)
}

/// As [`fold_constants`], once composites are inlined. A large cast of bytes is then the decoding
/// of quantised weights, which stay narrow.
pub(crate) fn fold_inlined_constants(graph: &Graph) -> Result<Graph> {
    fold_within(graph, room_for(graph), false)
}

fn room_for(graph: &Graph) -> usize {
    let constants = graph.nodes().map(|(_, node)| match &node.op {
        Op::Constant(tensor) => tensor.len().saturating_mul(FOLDING_GROWTH),
        _ => 0,
    });
    constants.fold(FOLDED_ELEMENTS, usize::saturating_add)
}

/// Folds until the results, which all live until the pass ends, come to `room` elements.
fn fold_within(graph: &Graph, mut room: usize, decodes: bool) -> Result<Graph> {
    rewrite(graph, |b, site| {
        let (op, ty) = (&site.node.op, &site.node.ty);
        if *op == Op::Cast(DType::F32)
            && b.viewed_constant(site.inputs[0]).is_some_and(|x| x.dtype().is_half() && is_table(x))
        {
            return widen_constant(b, site.inputs[0]).map(Some);
        }
        let Some(count) = ty.count().as_usize() else { return Ok(None) };
        let held: Option<usize> = site.inputs.iter().map(|&input| elements_held(b, input)).sum();
        let worthwhile = match op {
            Op::Constant(_)
            | Op::Weight { .. }
            | Op::Iota(_)
            | Op::Measure(_)
            | Op::Control(..) => false,
            Op::Cast(DType::F32 | DType::I32)
                if !decodes && count > FREE_ELEMENTS && is_byte(b, site.inputs[0]) =>
            {
                false
            }
            Op::Sizes(sizes) => sizes.iter().all(|size| size.as_const().is_some()),
            Op::Reshape(_) => matches!(b[site.inputs[0]].op, Op::Constant(_)),
            _ if op.is_view() => count == 1 && held.is_some_and(|held| held <= FREE_ELEMENTS),
            _ => held.is_some_and(|held| {
                let limit = held.max(FREE_ELEMENTS);
                let sizes = site.inputs.iter().map(|&input| b[input].ty.count().as_usize());
                sizes.chain([Some(count)]).all(|size| size.is_some_and(|size| size <= limit))
                    && interp::products(b, op, site.inputs, count) <= FOLDING_WORK
                    && count <= room
            }),
        };
        // A node that fails, such as a gather out of range, is left to fail when it runs.
        let folded = worthwhile.then(|| {
            let operands = site.inputs.iter().map(|&input| materialize(b, input));
            let operands: Vec<Tensor> = operands.collect::<Option<_>>()?;
            let result = interp::evaluate(op, ty, &operands.iter().collect::<Vec<_>>()).ok();
            let sources = site.inputs.iter().filter_map(|&input| b.viewed_constant(input));
            sources.for_each(Tensor::release_pages);
            result
        });
        let Some(tensor) = folded.flatten() else { return Ok(None) };
        room = room.saturating_sub(if op.is_view() { 0 } else { count });
        b.add(Op::Constant(tensor), &[]).map(Some)
    })
}

/// How many elements lie behind a value, if it is known at compile time.
fn elements_held(graph: &Graph, value: Value) -> Option<usize> {
    let base = graph.base(value);
    match &graph[base].op {
        Op::Constant(tensor) => Some(tensor.len()),
        Op::Iota(len) => len.as_const().map(|_| 0),
        _ => widened_constant(graph, base).map(Tensor::len),
    }
}

/// The elements of a view of a constant, widened or not, or of an iota.
pub(crate) fn materialize(graph: &Graph, value: Value) -> Option<Tensor> {
    let limit = elements_held(graph, value)?.saturating_mul(4).max(1 << 26);
    let chain = std::iter::successors(Some(value), |&view| graph[view].inputs.first().copied());
    let chain: Vec<Value> = chain.collect();
    let evaluated = chain.iter().rev().try_fold(None, |operand: Option<Tensor>, &value| {
        let node = &graph[value];
        node.ty.count().as_usize().filter(|&count| count <= limit)?;
        interp::evaluate(&node.op, &node.ty, operand.as_ref().as_slice()).ok().map(Some)
    });
    evaluated.flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The operations that the outputs still need after folding.
    fn left(statements: &str, room: usize) -> Vec<&'static str> {
        let graph =
            tenfuse_ir::text::parse(&format!("tfir 1\n{statements}"), "test", &mut |_| None);
        let graph = fold_within(&graph.unwrap(), room, false).unwrap();
        let live = graph.live();
        let needed = graph.nodes().filter(|&(value, node)| live[value] && !node.inputs.is_empty());
        needed.map(|(_, node)| node.op.name()).collect()
    }

    #[test]
    fn folding_stops_when_its_results_fill_the_room() {
        let chain = "%a = constant 1 : f32[100]\n%b = exp %a\n%c = neg %b\n%d = abs %c\noutput %d";
        assert_eq!(left(chain, 300), [""; 0]);
        assert_eq!(left(chain, 299), ["abs"]);
    }

    #[test]
    fn inlined_codes_are_not_decoded() {
        for (from, to) in [("u8", "f32"), ("i8", "i32")] {
            let cast =
                |n| format!("%a = constant 1 : {from}[{n}, 256]\n%y = cast %a, {to}\noutput %y");
            assert_eq!(left(&cast(2), usize::MAX), [""; 0]);
            assert_eq!(left(&cast(257), usize::MAX), ["cast"]);
        }
    }

    #[test]
    fn a_small_result_of_much_work_is_not_folded() {
        let column =
            "%a = constant 1 : f32[60000, 1]\n%y = attention %a, %a, %a, scale=1\noutput %y";
        assert_eq!(left(column, usize::MAX), ["attention"]);
        let padded = "%a = constant 1 : f32[1, 1, 1]
            %y = conv %a, %a, after=[2000000000], strides=[2000000000]\noutput %y";
        assert_eq!(left(padded, usize::MAX), ["conv"]);
    }
}
