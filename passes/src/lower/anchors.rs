//! Describing dot, conv and attention to the target, in terms of strided buffers.

use cranelift_entity::packed_option::ReservedValue;
use tenfuse_ir::kernel::{Access, Anchor, Attention, Coding, Conv, Kernel, MatMul, Operand};
use tenfuse_ir::program::{BufferId, Storage};
use tenfuse_ir::{Atom, Composite, Op, Size, Value};

use super::body::Draft;
use super::{Lowering, Packing};
use crate::layout::{CHANNELS_LAST, row_major};
use crate::views::{address, positions, pull_to_base};
use crate::widened::held;

/// A convolution with more input channels than this is worth a transposing copy first.
const FEW_CHANNELS: i64 = 4;

impl Lowering<'_> {
    /// The anchor for a group's leader. It emits copies of the operands that need one.
    pub(super) fn anchor(&mut self, draft: &mut Draft, leader: Value) -> Option<Anchor> {
        let graph = self.plan.graph;
        let inputs = &graph[leader].inputs;
        let mut operand = |position: usize| {
            let value = *inputs.get(position)?;
            let view = self.strided(value);
            Some(self.operand(draft, value, view, &row_major(graph[value].ty.rank())))
        };
        let size = |position: usize, from_end: usize| {
            let shape = graph.shape(inputs[position]);
            shape[shape.len() - from_end].clone()
        };
        Some(match &graph[leader].op {
            op @ (Op::Dot | Op::Composite(Composite::IntegerDot | Composite::BlockDot(_))) => {
                let (a, b) = (operand(0)?, operand(1)?);
                let coding = match *op {
                    Op::Dot => None,
                    Op::Composite(Composite::BlockDot(block)) => {
                        Some(Coding::Blocks { block, scale: operand(2)?, zero: operand(3) })
                    }
                    _ => Some(Coding::Integers {
                        signed: [0, 1].map(|position| graph.dtype(inputs[position]).is_signed()),
                        zeros: [operand(2)?, operand(3)?],
                    }),
                };
                Anchor::MatMul(MatMul::new(a, b, size(0, 1), coding))
            }
            &Op::Composite(Composite::Attention { scale, zero_nan }) => {
                let (operands, mask) = ([operand(0)?, operand(1)?, operand(2)?], operand(3));
                let (keys, depth) = (size(1, 2), size(0, 1));
                Anchor::Attention(Attention::new(operands, mask, keys, depth, scale, zero_nan))
            }
            Op::Conv(spec) => {
                let weights = operand(1)?;
                let few = size(0, 3).at_most(FEW_CHANNELS);
                let view = self.strided(inputs[0]).filter(|view| few || view.strides[1] == 1);
                let mut input = self.operand(draft, inputs[0], view, &CHANNELS_LAST);
                input.strides[1..].rotate_left(1);
                let [image, window] = [0, 1].map(|position| [size(position, 2), size(position, 1)]);
                Anchor::Conv(Conv::new([input, weights], image, size(0, 3), window, spec))
            }
            _ => return None,
        })
    }

    /// An operand that reads `view`, or if there is none a copy of `value` in this order.
    fn operand(
        &mut self,
        draft: &mut Draft,
        value: Value,
        view: Option<View>,
        order: &[usize],
    ) -> Operand {
        let View { source, offset, strides } = view.unwrap_or_else(|| {
            let place = self.copy(value, order, Storage::Arena);
            let index = place.address(&positions(&place.ty.shape));
            let view = View::of(Source::Buffer(place.buffer), &index, place.ty.rank());
            view.expect("a dense buffer has strides")
        });
        let buffer = match source {
            Source::Buffer(buffer) => buffer,
            Source::Constant(constant) => {
                draft.unplaced.push((draft.arguments.len(), constant));
                BufferId::reserved_value()
            }
        };
        Operand::new(draft.anchor_argument(buffer, self.plan.graph.dtype(value)), offset, strides)
    }

    /// A value as a strided view of what lies beneath it, if it is one.
    fn strided(&mut self, value: Value) -> Option<View> {
        let graph = self.plan.graph;
        let (base, coords) = pull_to_base(graph, value, positions(graph.shape(value)));
        let (source, index) = if held(graph, base).is_some() {
            (Source::Constant(base), address(graph.shape(base), &row_major(coords.len()), &coords))
        } else {
            let place = self.place(base);
            (Source::Buffer(place.buffer), place.address(&coords))
        };
        View::of(source, &index, graph[value].ty.rank())
    }

    /// Gives buffers to the anchor's constants: packed copies, where the target wants them.
    pub(super) fn place_constants(
        &mut self,
        kernel: &mut Kernel,
        arguments: &mut [BufferId],
        constants: &[(usize, Value)],
    ) {
        for &(buffer, constant) in constants {
            let operands = kernel.anchor.iter().flat_map(Anchor::operands);
            let fixed = operands.filter(|operand| operand.buffer == buffer).all(|operand| {
                operand
                    .strides
                    .iter()
                    .chain([&operand.offset])
                    .all(|size| size.as_const().is_some())
            });
            let tensor = held(self.plan.graph, constant).expect("`strided` found it");
            let ty = &self.plan.graph[constant].ty;
            let packs = fixed && self.target.packs(kernel, buffer);
            let stays_narrow = packs && self.target.widens_weights();
            let dtype = if stays_narrow { tensor.dtype() } else { ty.dtype };
            let packing = packs.then(|| {
                kernel.buffers[buffer].access = Access::Packed;
                Packing { kernel: kernel.clone(), buffer }
            });
            arguments[buffer] = self.constant(ty, tensor, dtype, packing);
        }
    }
}

enum Source {
    Buffer(BufferId),
    Constant(Value),
}

struct View {
    source: Source,
    offset: Size,
    strides: Vec<Size>,
}

impl View {
    fn of(source: Source, index: &Size, rank: usize) -> Option<Self> {
        let strides = (0..rank as u32).map(|axis| index.stride(axis)).collect::<Option<_>>()?;
        let offset =
            index.substitute(&mut |atom| matches!(atom, Atom::Axis { .. }).then_some(Size::ZERO));
        Some(Self { source, offset, strides })
    }
}
