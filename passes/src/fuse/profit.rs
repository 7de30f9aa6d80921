//! Whether a legal fusion pays. Joining a group always saves writing and reading a tensor, so the
//! rules here are the exceptions, and the price of inlining.

use cranelift_entity::SecondaryMap;
use tenfuse_ir::{Atom, BinaryOp, DType, Graph, Op, Size, UnaryOp, Value};

use super::{Fuser, Kind, Link, Refusal, is_opaque};
use crate::anchors::facts;
use crate::pattern::Pattern;
use crate::rewrite::distinct;
use crate::views::{is_invertible, positions, regroups};

/// The most members of a group.
const LARGEST_GROUP: usize = 64;
/// The members that a normalisation needs room for once its first reduction has joined.
const ROOM_FOR_A_NORM: usize = 24;
/// The cost of a maths routine, where an addition costs 1.
const ROUTINE: u32 = 8;
/// The most that an inlined value may cost when each element is computed once.
const INLINED_ONCE: u32 = 40;
/// The same when it is computed again for each reader: about the cost of a store and a load.
const INLINED_AGAIN: u32 = 2;
/// The most reshapes that regroup axes beneath an inlined value. Each may double its indices.
const MOST_REGROUPINGS: u32 = 3;
/// How far back a reduction looks for another of the same rows.
const RECENT_GROUPS: usize = 4;
/// The most parts of an inlined concat, each of which is a conditional load.
const MOST_PARTS: usize = 4;

/// The most steps from a byte to the float that it stands for.
const DEQUANTIZING: usize = 4;

/// What a value's readers want of it.
#[derive(Clone, Default)]
pub(super) struct Demand {
    /// How often each element is read, counted through views; 2 stands for "several times".
    pub reads: u32,
    /// Whether a reader can only take it from memory.
    in_memory: bool,
    /// Whether it reaches something other than a reduction through elementwise nodes.
    escapes: bool,
    /// Whether a reader is anything but elementwise.
    moved: bool,
    /// Whether a reader is a reduction.
    reduced: bool,
    /// Whether a reader broadcasts it.
    repeated: bool,
}

impl Demand {
    /// Whether its one reader leads only to a reduction. It is then best computed inside that
    /// reduction, since in an epilogue it would have to be stored.
    pub fn only_feeds_a_reduction(&self) -> bool {
        self.reads == 1 && !self.escapes
    }
}

pub(super) fn demands(graph: &Graph) -> SecondaryMap<Value, Demand> {
    let mut demands = SecondaryMap::<Value, Demand>::with_capacity(graph.nodes().len());
    for output in graph.outputs() {
        let mut value = output.value;
        demands[value].reads += 1;
        demands[value].escapes = true;
        while is_invertible(&graph[value].op) {
            value = graph[value].inputs[0];
        }
        demands[value].in_memory = !graph[value].op.is_view();
    }
    for (value, node) in graph.nodes().rev() {
        demands[value].reads += u32::from(node.op.is_barrier());
        let own = demands[value].clone();
        let passes_on = node.op.is_elementwise() || is_invertible(&node.op);
        for (position, input) in distinct(&node.inputs).enumerate().filter(|_| own.reads > 0) {
            let demand = &mut demands[input];
            demand.reads += match node.op {
                Op::Broadcast(_) | Op::Window(_) => 2,
                Op::Gather(_) if position == 0 => 2,
                Op::Reshape(_) | Op::Permute(_) | Op::Slice(_) | Op::Recall | Op::Pad(_) => {
                    own.reads.min(2)
                }
                _ => 1,
            };
            demand.escapes |= !matches!(node.op, Op::Reduce(..)) && (!passes_on || own.escapes);
            demand.reduced |= matches!(node.op, Op::Reduce(..));
            demand.repeated |=
                matches!(node.op, Op::Broadcast(_)) || node.op.is_view() && own.repeated;
            demand.moved |= !node.op.is_elementwise();
            demand.in_memory |= facts(&node.op).is_some()
                || is_opaque(&node.op)
                || node.op.is_view() && own.in_memory;
        }
    }
    demands
}

/// Whether an operation is a maths routine.
pub(crate) fn is_routine(op: &Op) -> bool {
    own_cost(op) >= ROUTINE
}

fn own_cost(op: &Op) -> u32 {
    use UnaryOp::{Abs, Ceil, Floor, Neg, Not, Round, Sqrt};
    match op {
        Op::Iota(_) | Op::Sizes(_) | Op::Pad(_) => 0,
        Op::Unary(Sqrt) | Op::Binary(BinaryOp::Div) | Op::Gather(_) => 3,
        Op::Unary(Neg | Abs | Not | Floor | Ceil | Round) => 1,
        Op::Unary(_) | Op::Binary(BinaryOp::Pow | BinaryOp::Rem) => ROUTINE,
        _ => 1,
    }
}

impl Fuser<'_> {
    /// The work per element of computing a node from memory.
    pub(super) fn cost(&self, value: Value) -> u32 {
        let node = &self.fusion.graph[value];
        let operands: u32 = distinct(&node.inputs).map(|input| self.states[input].cost).sum();
        // A pad is free on its own, but a chain of them is not.
        let nested = matches!(node.op, Op::Pad(_))
            && self.fusion.home[self.fusion.graph.base(node.inputs[0])].is_none();
        own_cost(&node.op) + u32::from(nested) + u32::from(self.may_contract(value)) + operands
    }

    /// Whether a node adds an inlined product that has other readers. A back end fuses the two into
    /// an FMA only in a kernel that lacks those readers, so two kernels could round the sum
    /// differently. Such a sum is priced too high to be computed twice.
    fn may_contract(&self, value: Value) -> bool {
        let graph = self.fusion.graph;
        let inlined = graph[value].inputs.iter().filter(|&&input| self.states[input].cost > 0);
        let is_shared = |product: Value| {
            graph[product].op == Op::Binary(BinaryOp::Mul) && self.demand[product].reads > 1
        };
        graph[value].op == Op::Binary(BinaryOp::Add)
            && graph.dtype(value).is_float()
            && inlined.map(|&input| graph.base(input)).any(is_shared)
    }

    pub(super) fn regroupings(&self, value: Value) -> u32 {
        let operands = self.fusion.graph[value].inputs.iter();
        let beneath = operands.map(|&input| self.states[input].regroupings).max();
        beneath.unwrap_or(0) + u32::from(regroups(self.fusion.graph, value))
    }

    pub(super) fn may_inline(&self, value: Value, cost: u32) -> bool {
        let (node, demand) = (&self.fusion.graph[value], &self.demand[value]);
        if !self.enabled {
            // Even without fusion, the products of a contraction that is written as a reduction are
            // inlined, since they would not fit in memory.
            return node.op == Op::Binary(BinaryOp::Mul)
                && demand.reads == 1
                && demand.moved
                && demand.only_feeds_a_reduction();
        }
        // Back ends hoist a single element out of their loops.
        let once = demand.reads == 1 || node.ty.count() == 1;
        // What a reduction reads may be too large for memory, so it is inlined regardless.
        let is_simple = self.regroupings(value) <= MOST_REGROUPINGS || demand.reduced;
        !demand.in_memory && is_simple && cost <= if once { INLINED_ONCE } else { INLINED_AGAIN }
    }

    /// Whether a node is a step in dequantising bytes. Each reader does that for itself, so that
    /// memory holds the bytes and not the floats.
    pub(super) fn widens_bytes(&self, value: Value) -> bool {
        let (graph, demand) = (self.fusion.graph, &self.demand[value]);
        let is_byte = |value: Value| matches!(graph.dtype(value), DType::U8 | DType::I8);
        let operand = |&value: &Value| match (&graph[value].op, &graph[value].inputs[..]) {
            _ if is_byte(value) => None,
            (Op::Cast(_), &[x]) => Some(x),
            (Op::Binary(BinaryOp::Sub | BinaryOp::Mul), &[x, y]) => {
                graph.viewed_constant(y).map(|_| x)
            }
            _ => None,
        };
        let is_wanted = self.enabled && !demand.in_memory && !demand.repeated;
        is_wanted && std::iter::successors(operand(&value), operand).take(DEQUANTIZING).any(is_byte)
    }

    /// Equal parts are told apart by a quotient, so the choice of part leaves the inner loop.
    pub(super) fn inlines_concat(&self, value: Value) -> bool {
        let (graph, demand) = (self.fusion.graph, &self.demand[value]);
        let parts = &graph[value].inputs;
        self.may_inline(value, self.cost(value))
            && (demand.reads == 1 && !demand.moved)
            && parts.len() <= MOST_PARTS
            && parts.iter().all(|&part| graph[part].ty == graph[parts[0]].ty)
    }

    /// The group just before, if it is elementwise work on a tensor that this node reads as well.
    /// Joining it saves reading that twice.
    pub(super) fn sibling(&self, value: Value) -> Option<Link> {
        let (graph, (id, group)) = (self.fusion.graph, self.fusion.groups.last()?);
        let (shape, leader) = (graph.shape(value), group.members[0].0);
        let fits = self.enabled
            && group.kind == Kind::Pointwise
            && group.members.len() < LARGEST_GROUP
            && graph.shape(leader) == shape;
        let read = Some(leader).filter(|_| fits).map(|leader| self.read_whole(leader))?;
        let shares = self.read_whole(value).iter().any(|operand| read.contains(operand));
        shares.then(|| Link { group: id, coords: positions(shape), per_row: false })
    }

    /// A recent group that starts by reducing the same rows of the same value, as when both a
    /// minimum and a maximum are wanted. Joining it saves reading those twice.
    pub(super) fn twin(&self, value: Value) -> Option<Link> {
        let graph = self.fusion.graph;
        let mut recent =
            self.fusion.groups.iter().rev().take(RECENT_GROUPS).filter(|_| self.enabled);
        recent.find_map(|(id, group)| {
            let (leader, coords) = &group.members[0];
            let is_twin = group.kind == Kind::Reduction
                && group.members.len() < LARGEST_GROUP
                && matches!(graph[*leader].op, Op::Reduce(..))
                && graph[*leader].inputs == graph[value].inputs
                && graph[*leader].ty == graph[value].ty;
            is_twin.then(|| Link { group: id, coords: coords.clone(), per_row: false })
        })
    }

    /// The values in memory that an elementwise node reads at its own coordinates, or a slice of.
    fn read_whole(&self, value: Value) -> Vec<Value> {
        let (graph, mut found, mut pending) = (self.fusion.graph, Vec::new(), vec![value]);
        while let Some(next) = pending.pop() {
            let op = &graph[next].op;
            let is_inlined = next == value || self.fusion.home[next].is_none();
            if is_inlined && op.is_elementwise() {
                pending.extend(distinct(&graph[next].inputs));
            } else if matches!(op, Op::Slice(_)) {
                // Work on the parts of one tensor, such as the gates of a cell, tends to meet again.
                found.push(graph[next].inputs[0]);
            } else if !matches!(op, Op::Broadcast(_)) {
                found.push(next);
            }
        }
        found
    }

    pub(super) fn should_join(&self, value: Value, link: &Link) -> Result<(), Refusal> {
        let (graph, group) = (self.fusion.graph, &self.fusion.groups[link.group]);
        if group.members.len() >= LARGEST_GROUP {
            return Err(Refusal::Full);
        }
        match (group.kind, &graph[value].op) {
            (Kind::Epilogue, _) => {
                let column = group.axes.len() as u32 - 1;
                let splits = |coord: &Size| {
                    coord.any(&mut |atom| {
                        matches!(atom, Atom::Div(x, _) | Atom::Mod(x, _) if x.uses_axis(column))
                    })
                };
                if link.coords.iter().any(splits) { Err(Refusal::SplitsColumns) } else { Ok(()) }
            }
            (Kind::Pointwise, Op::Reduce(..)) => {
                if group.members.len() + ROOM_FOR_A_NORM > LARGEST_GROUP {
                    Err(Refusal::Full)
                } else if group.members.iter().any(|(m, _)| is_routine(&graph[*m].op)) {
                    Err(Refusal::Recomputes)
                } else if graph[value].ty.count() == 1 {
                    Err(Refusal::Serial)
                } else {
                    Ok(())
                }
            }
            _ => Ok(()),
        }
    }
}
