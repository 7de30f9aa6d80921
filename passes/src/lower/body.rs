//! Writing a kernel's scalar body, by pulling coordinates back through the graph.

use rustc_hash::FxHashMap;
use tenfuse_ir::graph::Lookup;
use tenfuse_ir::kernel::{Access, Axis, Buffer, Expr, Inst, Kernel, Reg, Store, StoreMode};
use tenfuse_ir::program::BufferId;
use tenfuse_ir::{Atom, BinaryOp, DType, Op, Origin, Scalar, Size, Value};

use super::{Lowering, Place};
use crate::fuse::{GroupId, is_given};
use crate::views::{Coords, pull};

/// A kernel under construction, with sizes still in terms of the graph's symbols.
pub(super) struct Draft {
    pub kernel: Kernel,
    /// The buffer passed for each of the kernel's.
    pub arguments: Vec<BufferId>,
    /// The nodes that it computes.
    pub nodes: Vec<Value>,
    pub checks: Vec<(Reg, Origin)>,
    /// Whether it copies the input of an append.
    pub moves: bool,
    /// The constants that operands of the anchor read, which have no buffers until it is known
    /// whether they are packed.
    pub unplaced: Vec<(usize, Value)>,
    /// The group whose members it computes. Those of other groups are loaded.
    group: Option<GroupId>,
    /// Arguments before this belong to the anchor, which shares none.
    shared_from: usize,
    known: FxHashMap<Inst, Reg>,
    elements: FxHashMap<(Value, Coords, Option<Reg>), Reg>,
}

impl Draft {
    pub fn new(axes: Vec<Axis>, group: Option<GroupId>) -> Self {
        Self {
            kernel: Kernel::over(axes),
            arguments: Vec::new(),
            nodes: Vec::new(),
            checks: Vec::new(),
            moves: false,
            unplaced: Vec::new(),
            group,
            shared_from: 0,
            known: FxHashMap::default(),
            elements: FxHashMap::default(),
        }
    }

    /// A kernel with a point for each element of `shape`.
    pub fn over(shape: &[Size]) -> Self {
        Self::new(shape.iter().map(|size| Axis::new(size.clone(), false)).collect(), None)
    }

    /// Adds an argument for an operand of the anchor.
    pub fn anchor_argument(&mut self, buffer: BufferId, dtype: DType) -> usize {
        self.arguments.push(buffer);
        self.kernel.buffers.push(Buffer::new(dtype, Access::Read));
        self.shared_from = self.arguments.len();
        self.shared_from - 1
    }

    fn argument(&mut self, place: &Place, access: Access) -> usize {
        let found =
            (self.shared_from..self.arguments.len()).find(|&a| self.arguments[a] == place.buffer);
        found.unwrap_or_else(|| {
            self.arguments.push(place.buffer);
            self.kernel.buffers.push(Buffer::new(place.ty.dtype, access));
            self.arguments.len() - 1
        })
    }

    pub fn load(&mut self, place: &Place, coords: &[Size], when: Option<Reg>) -> Reg {
        let (buffer, index) = (self.argument(place, Access::Read), place.address(coords));
        self.inst(place.ty.dtype.computed(), Expr::Load { buffer, index, when })
    }

    pub fn store(&mut self, place: &Place, coords: &[Size], value: Reg, mode: StoreMode) {
        let buffer = self.argument(place, Access::Write);
        self.kernel.stores.push(Store::new(buffer, place.address(coords), value, mode));
    }

    fn inst(&mut self, dtype: DType, expr: Expr) -> Reg {
        let inst = Inst::new(dtype, expr);
        *self.known.entry(inst.clone()).or_insert_with(|| self.kernel.body.push(inst))
    }

    /// Rounds to `dtype`, if that is a half type.
    fn narrow(&mut self, dtype: DType, reg: Reg) -> Reg {
        let is_done = matches!(self.kernel.body[reg].expr, Expr::Narrow(to, _) if to == dtype);
        if dtype.is_half() && !is_done {
            self.inst(DType::F32, Expr::Narrow(dtype, reg))
        } else {
            reg
        }
    }

    fn constant(&mut self, value: Scalar) -> Reg {
        let dtype = value.dtype().computed();
        self.inst(dtype, Expr::Const(value.cast(dtype)))
    }

    /// `when && 0 <= index < extent`, where `None` is true.
    fn within(&mut self, when: Option<Reg>, index: &Size, extent: &Size) -> Option<Reg> {
        if index.is_nonnegative() && (index + 1).at_most(extent) {
            return when;
        }
        let test =
            self.inst(DType::Bool, Expr::Within { index: index.clone(), extent: extent.clone() });
        Some(
            when.map_or(test, |when| {
                self.inst(DType::Bool, Expr::Binary(BinaryOp::And, when, test))
            }),
        )
    }

    fn select(&mut self, when: Option<Reg>, yes: Reg, no: Reg) -> Reg {
        when.map_or(yes, |when| self.inst(self.kernel.body[yes].dtype, Expr::Select(when, yes, no)))
    }
}

impl Lowering<'_> {
    /// Computes a member of the draft's group at its own coordinates. Members that it depends on
    /// must have been computed.
    pub(super) fn member(&mut self, draft: &mut Draft, value: Value, coords: &Coords) -> Reg {
        let reg = self.compute(draft, value, coords, None);
        draft.elements.insert((value, Coords::new(), None), reg);
        reg
    }

    /// The element of `value` at `coords`, which are in range wherever `when` holds.
    pub(super) fn element(
        &mut self,
        draft: &mut Draft,
        mut value: Value,
        mut coords: Coords,
        when: Option<Reg>,
    ) -> Reg {
        let graph = self.fusion.graph;
        if let Some(fill) = graph.splat(value) {
            return draft.constant(fill);
        }
        while graph[value].op.is_view() {
            draft.nodes.push(value);
            coords = pull(graph, value, &coords);
            value = graph[value].inputs[0];
        }
        let home = self.fusion.home[value].expand();
        if home.is_some() && home == draft.group {
            // Fusion allows a member to be read within its group only at the coordinates where it
            // is computed, so its register already holds the element.
            let reg = draft.elements[&(value, Coords::new(), None)];
            // Another kernel may compute the same reader from the stored value, which is rounded.
            // This one must round too, so that the two agree.
            let is_rounded = self.rounded[value] || self.fusion.stored[value];
            return if is_rounded { draft.narrow(graph.dtype(value), reg) } else { reg };
        }
        if home.is_some() || is_given(graph, value) {
            return draft.load(&self.place_to_load(value), &coords, when);
        }
        let key = (value, coords, when);
        if let Some(&reg) = draft.elements.get(&key) {
            return reg;
        }
        let reg = self.compute(draft, value, &key.1, when);
        let reg = if self.rounded[value] { draft.narrow(graph.dtype(value), reg) } else { reg };
        draft.elements.insert(key, reg);
        reg
    }

    fn compute(&mut self, draft: &mut Draft, value: Value, at: &Coords, when: Option<Reg>) -> Reg {
        let graph = self.fusion.graph;
        let (node, dtype) = (&graph[value], graph.dtype(value).computed());
        draft.nodes.push(value);
        let mut operand =
            |position: usize| self.element(draft, node.inputs[position], at.clone(), when);
        let expr = match &node.op {
            Op::Unary(op) => Expr::Unary(*op, operand(0)),
            Op::Binary(op) => Expr::Binary(*op, operand(0), operand(1)),
            Op::Compare(op) => Expr::Compare(*op, operand(0), operand(1)),
            Op::Select => Expr::Select(operand(0), operand(1), operand(2)),
            Op::Reduce(op, _) => Expr::Reduce(*op, operand(0)),
            Op::Iota(_) => Expr::Index(at[0].clone()),
            Op::Cast(to) => {
                let mut reg = operand(0);
                if draft.kernel.body[reg].dtype != dtype {
                    reg = draft.inst(dtype, Expr::Cast(reg));
                }
                return draft.narrow(*to, reg);
            }
            Op::Sizes(sizes) => return pick_size(draft, sizes, &at[0]),
            Op::Pad(padding) => {
                let inner = pull(graph, value, at);
                let mut inside = when;
                for (axis, (before, after)) in padding.iter().enumerate() {
                    if *before != 0 || *after != 0 {
                        inside =
                            draft.within(inside, &inner[axis], &graph.shape(node.inputs[0])[axis]);
                    }
                }
                let element = self.element(draft, node.inputs[0], inner, inside);
                let fill = self.element(draft, node.inputs[1], Coords::new(), when);
                return draft.select(inside, element, fill);
            }
            Op::Concat(axis) => return self.equal_parts(draft, &node.inputs, *axis, at, when),
            Op::Gather(lookups) => {
                let (coords, when) = self.look_up(draft, value, lookups, at, when);
                return self.element(draft, node.inputs[0], coords, when);
            }
            _ => Expr::Anchor,
        };
        draft.inst(dtype, expr)
    }

    /// An element of a concat whose parts have one length.
    fn equal_parts(
        &mut self,
        draft: &mut Draft,
        parts: &[Value],
        axis: usize,
        at: &Coords,
        when: Option<Reg>,
    ) -> Reg {
        let len = &self.fusion.graph.shape(parts[0])[axis];
        let (which, mut inner) = (at[axis].floor_div(len), at.clone());
        inner[axis] = at[axis].modulo(len);
        let mut result = None;
        for (position, &part) in parts.iter().enumerate() {
            let chosen = draft.within(when, &(&which - position), &Size::ONE);
            let element = self.element(draft, part, inner.clone(), chosen);
            result = Some(result.map_or(element, |earlier| draft.select(chosen, element, earlier)));
        }
        result.expect("a concat has a part")
    }

    /// The coordinates in the data of a gather or scatter, and the condition for using them.
    pub(super) fn look_up(
        &mut self,
        draft: &mut Draft,
        value: Value,
        lookups: &[Lookup],
        at: &Coords,
        mut when: Option<Reg>,
    ) -> (Coords, Option<Reg>) {
        let graph = self.fusion.graph;
        let node = &graph[value];
        let mut indices =
            node.inputs[if matches!(node.op, Op::Gather(_)) { 1 } else { 2 }..].iter();
        let mut coords = Coords::new();
        for (lookup, extent) in lookups.iter().zip(graph.shape(node.inputs[0])) {
            if let Lookup::Along(axis) = lookup {
                coords.push(at[*axis].clone());
                continue;
            }
            let indices = *indices.next().expect("the builder counted the index operands");
            if let Some(fixed) = fixed_position(graph.splat(indices), extent) {
                coords.push(fixed);
                continue;
            }
            // An empty gather from an empty axis is valid, and must not load when it is hoisted out
            // of an empty reduction.
            if draft.kernel.reduced_axes() != 0 && !Size::ONE.at_most(extent) {
                when = draft.within(when, &Size::ZERO, &graph[indices].ty.count());
            }
            let index = self.element(draft, indices, at.clone(), when);
            let reg = draft.inst(DType::I64, Expr::Check { index, extent: extent.clone(), when });
            draft.checks.push((reg, node.origin.clone()));
            coords.push(Atom::Checked { reg: reg.as_u32(), extent: extent.clone() }.into());
        }
        (coords, when)
    }
}

/// The position that a constant index stands for, if it is surely in range. A guard has seen to it
/// that the axis is not empty.
fn fixed_position(index: Option<Scalar>, extent: &Size) -> Option<Size> {
    let index = i64::try_from(index?.to_int()?).ok()?;
    let (position, needed) = if index < 0 {
        (extent + index, -Size::from(index))
    } else {
        (index.into(), Size::from(index) + 1)
    };
    (needed == 1 || needed.at_most(extent)).then_some(position)
}

fn pick_size(draft: &mut Draft, sizes: &[Size], position: &Size) -> Reg {
    let mut result = None;
    for (index, size) in sizes.iter().enumerate() {
        if position.as_usize().is_none_or(|fixed| fixed == index) {
            let value = draft.inst(DType::I64, Expr::Index(size.clone()));
            result = Some(result.map_or(value, |earlier| {
                let chosen = draft.within(None, &(position - index), &Size::ONE);
                draft.select(chosen, value, earlier)
            }));
        }
    }
    // A constant position can be out of range under a condition that never holds.
    result.unwrap_or_else(|| draft.constant(Scalar::from_int(DType::I64, 0)))
}
