//! Products with one fixed matrix.

use tenfuse_ir::{Graph, Op, Value};

use crate::fixed::{beneath, matrix_beneath};

/// `x W`, or `W x`.
#[derive(Clone, Copy)]
pub(super) struct Layer {
    pub x: Value,
    /// Whether the weights are the left operand.
    pub is_left: bool,
    /// The value beneath the weights' transposes and batch axes, or else their codes.
    pub matrix: Value,
    /// Whether that value has a row for each input.
    pub is_transposed: bool,
    pub inputs: usize,
    pub outputs: usize,
}

impl Layer {
    /// `is_fixed` says whether a value depends on no input.
    pub fn of(graph: &Graph, value: Value, is_fixed: &dyn Fn(Value) -> bool) -> Option<Self> {
        let node = Some(&graph[value]).filter(|node| node.ty.dtype.is_float())?;
        match &node.op {
            Op::Dot => {
                let (is_left, found) = [false, true].into_iter().find_map(|is_left| {
                    let found =
                        matrix_beneath(graph, node.inputs[usize::from(!is_left)], !is_left)?;
                    is_fixed(found.value).then_some((is_left, found))
                })?;
                let x = node.inputs[usize::from(is_left)];
                let (matrix, inputs, outputs) = (found.value, found.depth, found.rows);
                Some(Self {
                    x,
                    is_left,
                    matrix,
                    is_transposed: found.is_transposed,
                    inputs,
                    outputs,
                })
            }
            Op::Composite(product) if product.blocks().is_some() && is_fixed(node.inputs[1]) => {
                // The last block of each row may have been filled with zeros.
                let mut x = node.inputs[0];
                if let Op::Pad(padding) = &graph[x].op
                    && padding[0] == Default::default()
                    && padding[1].0 == 0
                    && graph.splat(graph[x].inputs[1]).is_some_and(|fill| fill.bits() == 0)
                {
                    x = graph[x].inputs[0];
                }
                let (inputs, outputs) =
                    (graph.shape(x)[1].as_usize()?, node.ty.shape[1].as_usize()?);
                let matrix = beneath(graph, node.inputs[1]);
                Some(Self { x, is_left: false, matrix, is_transposed: false, inputs, outputs })
            }
            _ => None,
        }
    }
}
