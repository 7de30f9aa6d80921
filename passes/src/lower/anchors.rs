//! Describing dot, conv and attention to the target, in terms of strided buffers.

use tenfuse_ir::kernel::{Access, Anchor, Attention, Conv, Kernel, MatMul, Operand};
use tenfuse_ir::program::{BufferId, Storage};
use tenfuse_ir::{Atom, Composite, Op, Size, Value};

use super::body::Draft;
use super::{Constant, Lowering, Packing, Place};
use crate::layout::{CHANNELS_LAST, row_major};
use crate::views::{positions, pull_to_base};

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
            Op::Dot => Anchor::MatMul(MatMul { a: operand(0)?, b: operand(1)?, depth: size(0, 1) }),
            &Op::Composite(Composite::Attention { scale, zero_nan }) => {
                Anchor::Attention(Attention {
                    query: operand(0)?,
                    key: operand(1)?,
                    value: operand(2)?,
                    mask: operand(3),
                    keys: size(1, 2),
                    depth: size(0, 1),
                    scale,
                    zero_nan,
                })
            }
            Op::Conv(spec) => {
                let weights = operand(1)?;
                let few = size(0, 3).at_most(FEW_CHANNELS);
                let view = self.strided(inputs[0]).filter(|view| few || view.strides[1] == 1);
                let mut input = self.operand(draft, inputs[0], view, &CHANNELS_LAST);
                input.strides[1..].rotate_left(1);
                Anchor::Conv(Conv {
                    input,
                    weights,
                    image: [size(0, 2), size(0, 1)],
                    channels: size(0, 3),
                    window: [size(1, 2), size(1, 1)],
                    padding: [0, 1].map(|axis| spec.padding[axis].0.clone()),
                    strides: [0, 1].map(|axis| spec.strides[axis]),
                    dilations: [0, 1].map(|axis| spec.dilations[axis]),
                    groups: spec.groups,
                })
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
        let View { place, offset, strides } = view.unwrap_or_else(|| {
            let place = self.copy(value, order, Storage::Arena);
            let index = place.address(&positions(&place.ty.shape));
            View::of(place.clone(), &index, place.ty.rank()).expect("a dense buffer has strides")
        });
        Operand { buffer: draft.anchor_argument(&place), offset, strides }
    }

    /// A value as a strided view of the buffer beneath it, if it is one.
    fn strided(&mut self, value: Value) -> Option<View> {
        let graph = self.plan.graph;
        let (base, coords) = pull_to_base(graph, value, positions(graph.shape(value)));
        let place = self.place(base);
        let index = place.address(&coords);
        View::of(place, &index, graph[value].ty.rank())
    }

    /// Swaps the constant operands that the target wants packed for packed copies.
    pub(super) fn pack_operands(&mut self, kernel: &mut Kernel, arguments: &mut [BufferId]) {
        let Some(anchor) = kernel.anchor.clone() else { return };
        for (position, operand) in anchor.operands().into_iter().enumerate() {
            let slot = operand.buffer;
            let Storage::Constant(constant) = self.program.buffers[arguments[slot]].storage else {
                continue;
            };
            let fixed =
                operand.strides.iter().chain([&operand.offset]).all(|s| s.as_const().is_some());
            if !fixed || !self.target.packs(kernel, slot) {
                continue;
            }
            kernel.buffers[slot].access = Access::Packed;
            let mut geometry = Kernel {
                axes: kernel.axes.clone(),
                anchor: Some(anchor.clone()),
                ..Kernel::default()
            };
            geometry.map_sizes(&mut |size| size.as_const().unwrap_or(-1).into());
            let key = (constant, position, geometry);
            if !self.packed.contains_key(&key) {
                let packing = Some(Packing { kernel: kernel.clone(), buffer: slot });
                let tensor = self.constants[constant].tensor.clone();
                let buffer = self.constant(Constant { tensor, packing });
                self.packed.insert(key.clone(), buffer);
            }
            arguments[slot] = self.packed[&key];
        }
    }
}

struct View {
    place: Place,
    offset: Size,
    strides: Vec<Size>,
}

impl View {
    fn of(place: Place, index: &Size, rank: usize) -> Option<Self> {
        let strides = (0..rank as u32).map(|axis| index.stride(axis)).collect::<Option<_>>()?;
        let offset =
            index.substitute(&mut |atom| matches!(atom, Atom::Axis { .. }).then_some(Size::ZERO));
        Some(Self { place, offset, strides })
    }
}
