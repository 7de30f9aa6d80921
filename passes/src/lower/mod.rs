//! Lowering: from the groups that fusion made to kernels and the program that launches them.

mod adoption;
mod anchors;
mod axes;
mod body;
mod program;
mod rounding;
mod routines;
mod shared;
mod transfers;
mod updates;
mod usage;

use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use tenfuse_ir::kernel::StoreMode;
use tenfuse_ir::program::{Buffer, BufferId, Function, Program, Routine, SizeReg, Storage};
use tenfuse_ir::{Claim, DType, Op, Size, Target, TensorType, Value};

use self::adoption::Start;
use self::body::Draft;
use self::shared::Shared;
pub use self::shared::{Constant, Packing, Parts};
pub use self::updates::update_in_place;
use crate::fuse::{Fused, Fusion, GroupId, Kind};
use crate::layout::{self, Order};
use crate::views::{address, positions};

/// A program and the constants that it reads.
#[derive(Debug)]
#[non_exhaustive]
pub struct Lowered {
    /// The program.
    pub program: Program,
    /// The constants, in the order that [`Storage::Constant`] counts them.
    pub constants: Vec<Constant>,
}

/// A value in memory.
#[derive(Clone)]
struct Place {
    buffer: BufferId,
    ty: TensorType,
    order: Order,
}

impl Place {
    fn address(&self, coords: &[Size]) -> Size {
        address(&self.ty.shape, &self.order, coords)
    }
}

/// The state of lowering one function.
struct Lowering<'a> {
    fusion: &'a Fusion<'a>,
    target: &'a dyn Target,
    shared: &'a mut Shared,
    function_positions: &'a FxHashMap<&'a Arc<str>, usize>,
    function: Function,
    orders: SecondaryMap<Value, Order>,
    /// The values that are [rounded](rounding) before they are read.
    rounded: SecondaryMap<Value, bool>,
    buffers: SecondaryMap<Value, Option<BufferId>>,
    /// The buffers of the f32 constants that are loaded from a half type.
    narrow_buffers: SecondaryMap<Value, Option<BufferId>>,
    /// The buffers of each control node's results.
    returned: FxHashMap<Value, Vec<BufferId>>,
    registers: FxHashMap<Size, SizeReg>,
    /// The copies that adoptions could replace. The first function has none.
    starts: Option<Vec<Start>>,
    /// The scatters whose updates have been computed ahead of them.
    set_aside: FxHashMap<Value, Place>,
}

/// Makes the program for a graph that has been fused.
pub fn lower(fused: &Fused<'_>, target: &dyn Target) -> Lowered {
    let function_positions = fused.functions.iter().map(|(name, _)| *name).zip(1..).collect();
    let mut shared = Shared::default();
    let mut handed = FxHashMap::<&Arc<str>, usize>::default();
    let all = [&fused.main].into_iter().chain(fused.functions.iter().map(|(_, fusion)| fusion));
    for (_, node) in all.flat_map(|fusion| fusion.graph.nodes()) {
        let Op::Control(control, _) = &node.op else { continue };
        for name in control.functions() {
            let most = handed.entry(name).or_default();
            *most = control.handed().max(*most);
        }
    }
    let named = fused.functions.iter().map(|(name, fusion)| (Some(name), fusion));
    let functions = [(None, &fused.main)].into_iter().chain(named).map(|(name, fusion)| {
        let mut lowering = Lowering {
            fusion,
            target,
            shared: &mut shared,
            function_positions: &function_positions,
            function: Function {
                name: name.map_or("main", |name| name).into(),
                ..Function::default()
            },
            orders: layout::assign(fusion),
            rounded: rounding::shared_halves(fusion.graph),
            buffers: SecondaryMap::new(),
            narrow_buffers: SecondaryMap::new(),
            returned: FxHashMap::default(),
            registers: FxHashMap::default(),
            starts: name.map(|_| Vec::new()),
            set_aside: FxHashMap::default(),
        };
        if name.is_none() {
            lowering.find_appends();
        }
        lowering.work(name.and_then(|name| handed.get(name).copied()).unwrap_or(usize::MAX));
        lowering.adopt();
        lowering.finish(name.is_none())
    });
    let functions = functions.collect();
    Lowered { program: Program { kernels: shared.kernels, functions }, constants: shared.constants }
}

impl Lowering<'_> {
    /// Where a given or stored value is.
    fn place(&mut self, value: Value) -> Place {
        let node = &self.fusion.graph[value];
        let buffer = self.buffers[value].unwrap_or_else(|| match &node.op {
            Op::Input(position) => self.buffer(&node.ty, Storage::Input(*position)),
            _ if let Some(parts) = Parts::of(self.fusion.graph, value) => {
                self.constant(&node.ty, parts, node.ty.dtype, None)
            }
            Op::Result(position) => self.returned[&node.inputs[0]][*position],
            _ => self.buffer(&node.ty, Storage::Arena),
        });
        self.buffers[value] = Some(buffer);
        let ty = self.function.buffers[buffer].ty.clone();
        Place { buffer, ty, order: self.orders[value].clone() }
    }

    /// As [`Self::place`], for a load, which widens whatever half type it finds.
    fn place_to_load(&mut self, value: Value) -> Place {
        let parts = Parts::of(self.fusion.graph, value);
        let Some((ty, parts)) =
            parts.and_then(|parts| self.narrowed(value, &parts).zip(Some(parts)))
        else {
            return self.place(value);
        };
        let buffer = match self.narrow_buffers[value] {
            Some(buffer) => buffer,
            None => self.constant(&ty, parts, ty.dtype, None),
        };
        self.narrow_buffers[value] = Some(buffer);
        Place { buffer, ty, order: self.orders[value].clone() }
    }

    /// The type of an f32 constant in memory, if the target is to hold it in a half type.
    fn narrowed(&mut self, value: Value, parts: &Parts) -> Option<TensorType> {
        let ty = &self.fusion.graph[value].ty;
        let may_narrow = ty.dtype == DType::F32 && self.target.claims(Claim::HalfWeights);
        let half = may_narrow.then(|| self.shared.half_type(parts))??;
        Some(TensorType::new(half, ty.shape.iter().cloned()))
    }

    fn buffer(&mut self, ty: &TensorType, storage: Storage) -> BufferId {
        self.function.buffers.push(Buffer { ty: ty.clone(), storage })
    }

    /// A buffer that kernels see as `ty`, made from `parts` once those are cast to `dtype`.
    fn constant(
        &mut self,
        ty: &TensorType,
        parts: Parts,
        dtype: DType,
        packing: Option<Packing>,
    ) -> BufferId {
        let position = self.shared.constant(parts, dtype, packing);
        self.buffer(ty, Storage::Constant(position))
    }

    fn group(&mut self, id: GroupId) {
        let (graph, group) = (self.fusion.graph, &self.fusion.groups[id]);
        let leader = group.members[0].0;
        match graph[leader].op {
            Op::Concat(axis) if group.kind == Kind::Alone => return self.concat(leader, axis),
            Op::Scatter(..) => return self.scatter(leader),
            Op::Scan(op, axis) => return self.scan(leader, op, axis),
            Op::Argsort { axis, descending } => {
                return self.listing(leader, Routine::Argsort { axis, descending }, axis);
            }
            Op::Suppress => return self.listing(leader, Routine::Suppress, 2),
            Op::Measure(ref symbols) => return self.measure(leader, symbols),
            Op::Control(ref control, ref types) => return self.invoke(leader, control, types),
            Op::Result(_) => return,
            _ => {}
        }
        let mut draft = Draft::new(group.axes.clone(), Some(id));
        draft.kernel.anchor = self.anchor(&mut draft, leader);
        for (member, coords) in &group.members {
            let reg = self.member(&mut draft, *member, coords);
            if self.fusion.stored[*member] {
                let mut coords = coords.clone();
                if let Op::Reduce(_, axes) = &graph[*member].op {
                    axes.iter().for_each(|&axis| coords[axis] = Size::ZERO);
                }
                draft.store(&self.place(*member), &coords, reg, StoreMode::Unique);
            }
        }
        self.launch(draft);
    }

    /// Computes `value` into `place`, moved along by `shift`, on behalf of `node`.
    fn write(&mut self, node: Value, value: Value, place: &Place, shift: Option<(usize, &Size)>) {
        let shape = self.fusion.graph.shape(value);
        let (mut draft, mut coords) = (Draft::over(shape), positions(shape));
        draft.nodes.push(node);
        draft.moves = shift.is_some_and(|(_, offset)| *offset == 0) && self.appends(node);
        let element = self.element(&mut draft, value, coords.clone(), None);
        if let Some((axis, offset)) = shift {
            coords[axis] = &coords[axis] + offset;
        }
        draft.store(place, &coords, element, StoreMode::Unique);
        self.launch(draft);
    }

    /// Computes a value into a new buffer.
    fn copy(&mut self, value: Value, order: &[usize], storage: Storage) -> Place {
        let ty = self.fusion.graph[value].ty.clone();
        let place = Place { buffer: self.buffer(&ty, storage), ty, order: order.into() };
        self.write(value, value, &place, None);
        place
    }

    /// One kernel for each part, so that none needs a condition.
    fn concat(&mut self, value: Value, axis: usize) {
        let (graph, place) = (self.fusion.graph, self.place(value));
        let mut offset = Size::ZERO;
        for &part in graph[value].inputs.iter().filter(|&&part| graph.shape(part)[axis] != 0) {
            self.write(value, part, &place, Some((axis, &offset)));
            if offset == 0 {
                self.note_start(part, &place, false);
            }
            offset = offset + &graph.shape(part)[axis];
        }
    }

    fn scatter(&mut self, value: Value) {
        let (graph, place) = (self.fusion.graph, self.place(value));
        let (Op::Scatter(lookups, op), inputs) = (&graph[value].op, &graph[value].inputs) else {
            return;
        };
        let shape = graph.shape(inputs[1]);
        let (mut draft, at) = (Draft::over(shape), positions(shape));
        draft.nodes.push(value);
        self.set_updates_aside(&[value]);
        self.write(value, inputs[0], &place, None);
        self.note_start(inputs[0], &place, true);
        let update = match self.set_aside.remove(&value) {
            Some(copy) => draft.load(&copy, &at, None),
            None => self.element(&mut draft, inputs[1], at.clone(), None),
        };
        let (coords, _) = self.look_up(&mut draft, value, lookups, &at, None);
        draft.store(&place, &coords, update, op.map_or(StoreMode::Replace, StoreMode::Combine));
        self.launch(draft);
    }
}
