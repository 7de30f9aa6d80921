//! Finding the values that a half type would spoil, within functions and across them.

use std::ops::Range;

use half::{bf16, f16};
use tenfuse_ir::graph::Control;
use tenfuse_ir::{Composite, DType, Graph, Node, Op, Tensor, UnaryOp, Value};

/// What is known of one value.
#[derive(Clone, Copy, Default)]
pub(super) struct Hazard {
    /// It leads to the argument of a sine or cosine, whose absolute error grows with its size.
    pub is_angle: bool,
    /// It is a constant beyond the half type's range, or may have the magnitude of one.
    pub is_huge: bool,
    /// It is a constant that lies wholly below the half type's normal numbers.
    pub is_tiny: bool,
}

/// The hazards of every value, by function and position. The outermost graph comes last, as it does
/// in [`Graph::map_functions`].
pub(super) fn find(graph: &Graph, half: DType) -> Vec<Vec<Hazard>> {
    let flows = Flows::new(graph);
    let mut hazards = vec![Hazard::default(); flows.nodes.len()];
    let (mut angles, mut huge) = (Vec::new(), Vec::new());
    let normal = match half {
        DType::F16 => f16::MIN_POSITIVE.to_f32()..=f16::MAX.to_f32(),
        _ => bf16::MIN_POSITIVE.to_f32()..=bf16::MAX.to_f32(),
    };
    for (at, node) in flows.nodes.iter().enumerate() {
        match &node.op {
            Op::Unary(UnaryOp::Sin | UnaryOp::Cos) => angles.push(at),
            Op::Constant(tensor) if tensor.dtype() == DType::F32 => {
                let largest = largest_finite(tensor);
                hazards[at].is_tiny = 0.0 < largest && largest < *normal.start();
                huge.extend((largest > *normal.end()).then_some(at));
            }
            _ => {}
        }
    }
    let is_float = |at: usize| flows.nodes[at].ty.dtype.is_float();
    for at in reach(angles, &flows.sources, is_float) {
        hazards[at].is_angle = true;
    }
    for at in reach(huge, &flows.readers, |at| is_float(at) && !is_bounded(&flows.nodes[at].op)) {
        hazards[at].is_huge = true;
    }
    flows.spans.into_iter().map(|span| hazards[span].to_vec()).collect()
}

fn largest_finite(tensor: &Tensor) -> f32 {
    let infinity = f32::INFINITY.to_bits() as i32;
    // Magnitudes compare as integers, which vectorises.
    let sizes = tensor.bytes().as_chunks().0.iter().map(|&x| i32::from_le_bytes(x) & i32::MAX);
    let largest = sizes.fold(0, |most, size| most.max(if size < infinity { size } else { 0 }));
    tensor.release_pages();
    f32::from_bits(largest as u32)
}

/// Whether the magnitude of the operands says nothing of the result's. A huge operand of `exp` is a
/// mask, or else the result is infinite in any type.
fn is_bounded(op: &Op) -> bool {
    use Composite::{L2Normalize, RmsNormalize, Softmax, Standardize};
    use UnaryOp::{Cos, Erf, Exp, Log, Sigmoid, Sin, Tanh};
    matches!(
        op,
        Op::Unary(Cos | Erf | Exp | Log | Sigmoid | Sin | Tanh)
            | Op::Composite(L2Normalize(..) | RmsNormalize(..) | Softmax(_) | Standardize(..))
    )
}

/// `seeds`, and what `edges` lead to from them through the values that `admits` accepts.
fn reach(
    mut seeds: Vec<usize>,
    edges: &[Vec<usize>],
    admits: impl Fn(usize) -> bool,
) -> Vec<usize> {
    let (mut seen, mut found) = (vec![false; edges.len()], Vec::new());
    while let Some(at) = seeds.pop() {
        if !std::mem::replace(&mut seen[at], true) {
            found.push(at);
            seeds.extend(edges[at].iter().filter(|&&next| admits(next)));
        }
    }
    found
}

/// How values flow into each other, with the nodes of all functions in one list.
struct Flows<'a> {
    nodes: Vec<&'a Node>,
    spans: Vec<Range<usize>>,
    sources: Vec<Vec<usize>>,
    /// The reverse of `sources`, less the masks of attentions, whose size does not reach the result.
    readers: Vec<Vec<usize>>,
}

impl<'a> Flows<'a> {
    fn new(graph: &'a Graph) -> Self {
        let functions: Vec<&Graph> = graph.functions().values().chain([graph]).collect();
        let names: Vec<_> = graph.functions().keys().collect();
        let (mut nodes, mut spans) = (Vec::new(), Vec::new());
        for function in &functions {
            spans.push(nodes.len()..nodes.len() + function.nodes().len());
            nodes.extend(function.nodes().map(|(_, node)| node));
        }
        let (mut sources, mut readers) = (vec![vec![]; nodes.len()], vec![vec![]; nodes.len()]);
        let mut link = |from: (usize, Value), to: (usize, Value), keeps_size: bool| {
            let [from, to] = [from, to].map(|(f, value)| spans[f].start + value.as_u32() as usize);
            sources[to].push(from);
            readers[from].extend(keeps_size.then_some(to));
        };
        let is_custom = |control: &Control| matches!(control, Control::CustomGradient(_));
        let callees = |control: &Control| -> Vec<usize> {
            let run = control.functions().into_iter().filter(|_| !is_custom(control));
            run.filter_map(|name| names.binary_search(&name).ok()).collect()
        };
        let carried = |control: &Control| match *control {
            Control::Loop { carried, .. } => carried,
            _ => 0,
        };
        for (caller, function) in functions.iter().enumerate() {
            for (value, node) in function.nodes() {
                if let Op::Control(control, _) = &node.op {
                    for callee in callees(control) {
                        let (inputs, outputs) =
                            (functions[callee].inputs(), functions[callee].outputs());
                        for (&operand, to) in node.inputs[control.conditions()..].iter().zip(inputs)
                        {
                            link((caller, operand), (callee, to.value), true);
                        }
                        for (from, to) in outputs.iter().skip(1).zip(&inputs[..carried(control)]) {
                            link((callee, from.value), (callee, to.value), true);
                        }
                    }
                } else if let Op::Result(position) = node.op
                    && let invoker = &function[node.inputs[0]]
                    && let Op::Control(control, _) = &invoker.op
                {
                    let output = position + usize::from(matches!(control, Control::Loop { .. }));
                    for callee in callees(control) {
                        let from = functions[callee].outputs()[output].value;
                        link((callee, from), (caller, value), true);
                    }
                    // A loop may not run at all, and a custom gradient passes its operands on.
                    if position < carried(control) || is_custom(control) {
                        let first = invoker.inputs[control.conditions() + position];
                        link((caller, first), (caller, value), true);
                    }
                } else {
                    let operands = super::operands(node).len();
                    for (position, &input) in node.inputs.iter().enumerate() {
                        link((caller, input), (caller, value), position < operands);
                    }
                }
            }
        }
        Self { nodes, spans, sources, readers }
    }
}
