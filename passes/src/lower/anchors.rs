//! An anchor's operands as strided views of buffers.

use cranelift_entity::packed_option::ReservedValue;
use tenfuse_ir::kernel::{Access, Anchor, Kernel, Operand};
use tenfuse_ir::program::{BufferId, Storage};
use tenfuse_ir::{Size, Value};

use super::body::Draft;
use super::{Lowering, Packing, Parts};
use crate::anchors::{FEW_CHANNELS, Operands, facts};
use crate::layout::{CHANNELS_LAST, row_major};
use crate::views::{address, positions, pull_to_base};

impl Lowering<'_> {
    /// The anchor for a group's leader. It emits copies of the operands that need one.
    pub(super) fn anchor(&mut self, draft: &mut Draft, leader: Value) -> Option<Anchor> {
        let graph = self.fusion.graph;
        let describe = facts(&graph[leader].op)?.describe;
        describe(
            graph,
            leader,
            &mut Reader { lowering: self, draft, inputs: &graph[leader].inputs },
        )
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
        Operand::new(draft.anchor_argument(buffer, self.fusion.graph.dtype(value)), offset, strides)
    }

    /// A value as a strided view of what lies beneath it, if it is one.
    fn strided(&mut self, value: Value) -> Option<View> {
        let graph = self.fusion.graph;
        let (base, coords) = pull_to_base(graph, value, positions(graph.shape(value)));
        let (source, index) = if Parts::of(graph, base).is_some() {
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
            let parts = Parts::of(self.fusion.graph, constant).expect("`strided` found it");
            let is_weight = match &kernel.anchor {
                Some(Anchor::MatMul(matmul)) => matmul.a.buffer != buffer,
                Some(Anchor::Conv(conv)) => conv.input.buffer != buffer,
                _ => false,
            };
            let narrowed = is_weight.then(|| self.narrowed(constant, &parts)).flatten();
            let ty = narrowed.as_ref().unwrap_or(&self.fusion.graph[constant].ty);
            kernel.buffers[buffer].dtype = ty.dtype;
            let packs = fixed && self.target.packs(kernel, buffer);
            let stays_narrow = packs && self.target.widens_weights();
            let dtype = if stays_narrow { parts.dtype() } else { ty.dtype };
            let packing = packs.then(|| {
                kernel.buffers[buffer].access = Access::Packed;
                Packing { kernel: kernel.clone(), buffer }
            });
            arguments[buffer] = self.constant(ty, parts, dtype, packing);
        }
    }
}

/// The operands of one anchor.
struct Reader<'a, 'b> {
    lowering: &'a mut Lowering<'b>,
    draft: &'a mut Draft,
    inputs: &'a [Value],
}

impl Operands for Reader<'_, '_> {
    fn strided(&mut self, position: usize) -> Option<Operand> {
        let (value, graph) = (*self.inputs.get(position)?, self.lowering.fusion.graph);
        let view = self.lowering.strided(value);
        Some(self.lowering.operand(self.draft, value, view, &row_major(graph[value].ty.rank())))
    }

    fn image(&mut self, position: usize) -> Option<Operand> {
        let (value, graph) = (*self.inputs.get(position)?, self.lowering.fusion.graph);
        let few = graph.shape(value)[1].at_most(FEW_CHANNELS);
        let view = self.lowering.strided(value).filter(|view| few || view.strides[1] == 1);
        let mut image = self.lowering.operand(self.draft, value, view, &CHANNELS_LAST);
        image.strides[1..].rotate_left(1);
        Some(image)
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
        let offset = index.at_start();
        Some(Self { source, offset, strides })
    }
}
