//! Lowering: from a fusion plan to kernels and the program that launches them.

mod anchors;
mod axes;
mod body;
mod program;

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use tenfuse_ir::kernel::{Kernel, StoreMode};
use tenfuse_ir::program::{Action, Buffer, BufferId, Program, Routine, SizeReg, Storage};
use tenfuse_ir::{Op, Size, Target, Tensor, TensorType, Value};

use self::body::Draft;
use crate::fuse::{GroupId, Kind, Plan};
use crate::layout::{self, Order, row_major};
use crate::views::{address, is_invertible, positions, pull_to_base};

/// A program and the constants that it reads.
#[derive(Debug)]
#[non_exhaustive]
pub struct Lowered {
    /// The program.
    pub program: Program,
    /// The constants, in the order that [`Storage::Constant`] counts them.
    pub constants: Vec<Constant>,
}

/// A constant of a program.
#[derive(Debug)]
#[non_exhaustive]
pub struct Constant {
    /// Its elements.
    pub tensor: Tensor,
    /// What the target is to pack it for, if the program expects that.
    pub packing: Option<Packing>,
}

/// The use of a constant that a target packs it for.
#[derive(Debug)]
#[non_exhaustive]
pub struct Packing {
    /// A kernel that reads it.
    pub kernel: Kernel,
    /// The buffer argument that it is passed as.
    pub buffer: usize,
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

struct Lowering<'a> {
    plan: &'a Plan<'a>,
    target: &'a dyn Target,
    orders: SecondaryMap<Value, Order>,
    buffers: SecondaryMap<Value, Option<BufferId>>,
    program: Program,
    constants: Vec<Constant>,
    kernels: FxHashMap<Kernel, usize>,
    registers: FxHashMap<Size, SizeReg>,
    /// Packed copies, by constant, operand, and the static part of the anchor.
    packed: FxHashMap<(usize, usize, Kernel), BufferId>,
}

/// Makes the program for a plan.
pub fn lower(plan: &Plan<'_>, target: &dyn Target) -> Lowered {
    let mut lowering = Lowering {
        plan,
        target,
        orders: layout::assign(plan),
        buffers: SecondaryMap::new(),
        program: Program::default(),
        constants: Vec::new(),
        kernels: FxHashMap::default(),
        registers: FxHashMap::default(),
        packed: FxHashMap::default(),
    };
    for group in plan.schedule() {
        lowering.group(group);
    }
    let outputs = plan.graph.outputs().iter();
    lowering.program.results = outputs.map(|output| lowering.result(output.value)).collect();
    lowering.finish()
}

impl Lowering<'_> {
    /// Where a given or stored value is.
    fn place(&mut self, value: Value) -> Place {
        let node = &self.plan.graph[value];
        let buffer = self.buffers[value].unwrap_or_else(|| match &node.op {
            Op::Input(position) => self.buffer(&node.ty, Storage::Input(*position)),
            Op::Constant(tensor) | Op::Weight(_, tensor) => {
                self.constant(Constant { tensor: tensor.clone(), packing: None })
            }
            _ => self.buffer(&node.ty, Storage::Arena),
        });
        self.buffers[value] = Some(buffer);
        Place { buffer, ty: node.ty.clone(), order: self.orders[value].clone() }
    }

    fn buffer(&mut self, ty: &TensorType, storage: Storage) -> BufferId {
        self.program.buffers.push(Buffer { ty: ty.clone(), storage })
    }

    fn constant(&mut self, constant: Constant) -> BufferId {
        let buffer = self.buffer(&constant.tensor.ty(), Storage::Constant(self.constants.len()));
        self.constants.push(constant);
        buffer
    }

    fn group(&mut self, id: GroupId) {
        let (graph, group) = (self.plan.graph, &self.plan.groups[id]);
        let leader = group.members[0].0;
        match graph[leader].op {
            Op::Concat(axis) if group.kind == Kind::Alone => return self.concat(leader, axis),
            Op::Scatter(..) => return self.scatter(leader),
            Op::Scan(op, axis) => return self.host(leader, Routine::Scan(op, axis)),
            Op::Argsort { axis, descending } => {
                return self.host(leader, Routine::Argsort { axis, descending });
            }
            _ => {}
        }
        let mut draft = Draft::new(group.axes.clone(), Some(id));
        draft.kernel.anchor = self.anchor(&mut draft, leader);
        for (member, coords) in &group.members {
            let reg = self.member(&mut draft, *member, coords);
            if self.plan.stored[*member] {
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
        let shape = self.plan.graph.shape(value);
        let (mut draft, mut coords) = (Draft::over(shape), positions(shape));
        draft.nodes.push(node);
        let element = self.element(&mut draft, value, coords.clone(), None);
        if let Some((axis, offset)) = shift {
            coords[axis] = &coords[axis] + offset;
        }
        draft.store(place, &coords, element, StoreMode::Unique);
        self.launch(draft);
    }

    /// Computes a value into a new buffer.
    fn copy(&mut self, value: Value, order: &[usize], storage: Storage) -> Place {
        let ty = self.plan.graph[value].ty.clone();
        let place = Place { buffer: self.buffer(&ty, storage), ty, order: order.into() };
        self.write(value, value, &place, None);
        place
    }

    /// One kernel for each part, so that none needs a condition.
    fn concat(&mut self, value: Value, axis: usize) {
        let (graph, place) = (self.plan.graph, self.place(value));
        let mut offset = Size::ZERO;
        for &part in graph[value].inputs.iter().filter(|&&part| graph.shape(part)[axis] != 0) {
            self.write(value, part, &place, Some((axis, &offset)));
            offset = offset + &graph.shape(part)[axis];
        }
    }

    fn scatter(&mut self, value: Value) {
        let (graph, place) = (self.plan.graph, self.place(value));
        let (Op::Scatter(lookups, op), inputs) = (&graph[value].op, &graph[value].inputs) else {
            return;
        };
        self.write(value, inputs[0], &place, None);
        let shape = graph.shape(inputs[1]);
        let (mut draft, at) = (Draft::over(shape), positions(shape));
        draft.nodes.push(value);
        let update = self.element(&mut draft, inputs[1], at.clone(), None);
        let (coords, _) = self.look_up(&mut draft, value, lookups, &at, None);
        draft.store(&place, &coords, update, op.map_or(StoreMode::Replace, StoreMode::Combine));
        self.launch(draft);
    }

    fn host(&mut self, value: Value, routine: Routine) {
        let node = &self.plan.graph[value];
        let input = match self.row_major_buffer(node.inputs[0]) {
            Some(buffer) => buffer,
            None => self.copy(node.inputs[0], &row_major(node.ty.rank()), Storage::Arena).buffer,
        };
        let output = self.place(value).buffer;
        self.emit(node.op.name(), node.origin.clone(), Action::Host { routine, input, output });
    }

    /// The buffer that holds exactly the elements of `value`, in row-major order, if there is one.
    fn row_major_buffer(&mut self, value: Value) -> Option<BufferId> {
        let graph = self.plan.graph;
        let mut base = value;
        while is_invertible(&graph[base].op) {
            base = graph[base].inputs[0];
        }
        self.plan.home[base].expand()?;
        let (shape, place) = (graph.shape(value), self.place(base));
        let at = positions(shape);
        let wanted = address(shape, &row_major(shape.len()), &at);
        (place.address(&pull_to_base(graph, value, at).1) == wanted).then_some(place.buffer)
    }

    /// The buffer that the caller gets for an output.
    fn result(&mut self, value: Value) -> BufferId {
        let Some(buffer) = self.row_major_buffer(value) else {
            let order = row_major(self.plan.graph[value].ty.rank());
            return self.copy(value, &order, Storage::Result).buffer;
        };
        self.program.buffers[buffer].storage = Storage::Result;
        buffer
    }
}
