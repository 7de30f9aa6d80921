//! Fusion: deciding which nodes share a kernel.
//!
//! One greedy pass over the graph puts each node in one of three states.
//!
//! - **Given**: an input or a constant, already in memory.
//! - **Inlined**: views and cheap elementwise nodes. They belong to no kernel, and are computed
//!   inside each one that needs them, at whatever coordinates it needs them.
//! - **Member** of a [`Group`], computed once per point of the group's domain. It is stored only if
//!   something outside the group reads it.
//!
//! A node can join a group only along a [`Link`]: a path on which each element of the node depends
//! on exactly one point of the domain. Whether it may is in `legality`; whether it should is in
//! `profit`.

mod legality;
mod print;
mod profit;

use std::sync::Arc;

use cranelift_entity::packed_option::PackedOption;
use cranelift_entity::{PrimaryMap, SecondaryMap, entity_impl};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;
use tenfuse_ir::kernel::Axis;
use tenfuse_ir::{Graph, Op, Size, Value};

use self::profit::Demand;
pub(crate) use self::profit::is_routine;
use crate::anchors::facts;
use crate::layout::row_major;
use crate::projections::joined_constants;
use crate::views::{Coords, positions};
use crate::widened::widened_constant;

/// A group's name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GroupId(u32);
entity_impl!(GroupId, "g");

/// What leads a group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Elementwise work.
    Pointwise,
    /// One or more reductions over the same rows.
    Reduction,
    /// A dot or a convolution. The other members are its epilogue.
    Epilogue,
    /// A node that nothing joins: attention, concat, scatter, a host routine or control flow.
    Alone,
}

/// Nodes that are computed together.
pub(crate) struct Group {
    pub kind: Kind,
    /// The domain.
    pub axes: Vec<Axis>,
    /// The members in graph order, each with its coordinates at a point of the domain. For a
    /// reduction these are the coordinates of its operand.
    pub members: Vec<(Value, Coords)>,
    /// The size and coordinate of each axis that the first reduction sums over.
    reduced: Vec<(Size, Size)>,
    /// Groups run in rising order of this.
    turn: usize,
    /// Whether another group reads from this one, which fixes its turn.
    is_read: bool,
}

/// How a value's elements correspond to the points of a group's domain.
#[derive(Clone, PartialEq)]
struct Link {
    group: GroupId,
    coords: Coords,
    /// Whether there is an element for each row, as opposed to each point.
    per_row: bool,
}

/// What is known about a value.
#[derive(Clone, Default)]
struct State {
    link: Option<Link>,
    /// The groups that it depends on other than through the link, and that must have ended.
    needs: SmallVec<[GroupId; 2]>,
    /// The work per element of computing it from memory. It is 0 unless the value is inlined.
    cost: u32,
    /// The most reshapes that regroup axes on any path from memory to it.
    regroupings: u32,
}

/// Why a node did not join the group of one of its operands.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Refusal {
    OtherElements,
    Order,
    Barrier,
    OtherRows,
    Full,
    SplitsColumns,
    Recomputes,
    Serial,
}

/// The result of fusion.
pub struct Fused<'a> {
    pub(crate) main: Fusion<'a>,
    pub(crate) functions: Vec<(&'a Arc<str>, Fusion<'a>)>,
}

/// The groups of one function.
pub(crate) struct Fusion<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) groups: PrimaryMap<GroupId, Group>,
    /// The group that each member is in.
    pub(crate) home: SecondaryMap<Value, PackedOption<GroupId>>,
    /// Whether each member is written to memory.
    pub(crate) stored: SecondaryMap<Value, bool>,
    refusals: Vec<(Value, GroupId, Refusal)>,
}

struct Fuser<'a> {
    fusion: Fusion<'a>,
    states: SecondaryMap<Value, State>,
    demand: SecondaryMap<Value, Demand>,
    turns: usize,
    /// The turn of the last barrier. The groups before it are closed.
    barrier: usize,
    enabled: bool,
}

/// Groups the nodes of a legalised graph. Unless `enabled`, only views are inlined.
pub(crate) fn fuse(graph: &Graph, enabled: bool) -> Fused<'_> {
    let functions = graph.functions().iter().map(|(name, f)| (name, fuse_function(f, enabled)));
    Fused { main: fuse_function(graph, enabled), functions: functions.collect() }
}

fn fuse_function(graph: &Graph, enabled: bool) -> Fusion<'_> {
    let fusion = Fusion {
        graph,
        groups: PrimaryMap::new(),
        home: SecondaryMap::new(),
        stored: SecondaryMap::new(),
        refusals: Vec::new(),
    };
    let demand = profit::demands(graph);
    let mut fuser =
        Fuser { fusion, states: SecondaryMap::new(), demand, turns: 0, barrier: 0, enabled };
    for (value, _) in graph.nodes() {
        if fuser.demand[value].reads > 0 && !is_given(graph, value) {
            fuser.place(value);
        }
    }
    fuser.fusion.mark_stored();
    fuser.fusion
}

/// Whether a node's value is in memory from the start.
pub(crate) fn is_given(graph: &Graph, value: Value) -> bool {
    matches!(graph[value].op, Op::Input(_) | Op::Constant(_) | Op::Weight { .. })
        || joined_constants(graph, value).is_some()
}

/// Whether a node runs outside any kernel, and so takes and gives row-major tensors.
pub(crate) fn is_opaque(op: &Op) -> bool {
    op.is_barrier()
        || matches!(op, Op::Scan(..) | Op::Argsort { .. } | Op::Suppress | Op::Result(_))
}

impl Fuser<'_> {
    fn place(&mut self, value: Value) {
        let node = &self.fusion.graph[value];
        match node.op {
            _ if node.op.is_view() => self.states[value] = self.through_view(value),
            // Loading a half widens it anyway.
            _ if widened_constant(self.fusion.graph, value).is_some() => {}
            _ if let Some(anchor) = facts(&node.op) => {
                self.start(value, if anchor.has_epilogue { Kind::Epilogue } else { Kind::Alone });
            }
            Op::Concat(_) if !self.inlines_concat(value) => self.start(value, Kind::Alone),
            Op::Measure(_) | Op::Control(..) => {
                self.start(value, Kind::Alone);
                self.barrier = self.turns;
            }
            Op::Scatter(..) => self.start(value, Kind::Alone),
            _ if is_opaque(&node.op) => self.start(value, Kind::Alone),
            Op::Reduce(..) => {
                if !self.try_join(value) {
                    match self.twin(value).filter(|link| self.may_join(value, link).is_ok()) {
                        Some(link) => self.join(value, link),
                        None => self.start(value, Kind::Reduction),
                    }
                }
            }
            _ => self.place_pointwise(value),
        }
    }

    fn place_pointwise(&mut self, value: Value) {
        let cost = self.cost(value);
        let stays_narrow = self.widens_bytes(value);
        let affordable = stays_narrow || self.may_inline(value, cost);
        let waits = stays_narrow || affordable && self.demand[value].only_feeds_a_reduction();
        if !waits && self.try_join(value) {
            return;
        }
        if !affordable {
            return match self.sibling(value).filter(|link| self.may_join(value, link).is_ok()) {
                Some(link) => self.join(value, link),
                None => self.start(value, Kind::Pointwise),
            };
        }
        let link = self
            .candidates(value)
            .into_iter()
            .find(|link| !self.needs(value, Some(link)).contains(&link.group));
        let (needs, regroupings) = (self.needs(value, link.as_ref()), self.regroupings(value));
        self.states[value] = State { needs, link, cost, regroupings };
    }

    /// Joins the latest group of an operand that is both legal and profitable.
    fn try_join(&mut self, value: Value) -> bool {
        for link in self.candidates(value).into_iter().filter(|_| self.enabled) {
            match self.may_join(value, &link).and_then(|()| self.should_join(value, &link)) {
                Ok(()) => {
                    self.join(value, link);
                    return true;
                }
                Err(refusal) => self.fusion.refusals.push((value, link.group, refusal)),
            }
        }
        false
    }

    fn start(&mut self, value: Value, kind: Kind) {
        let graph = self.fusion.graph;
        let domain = if kind == Kind::Reduction { graph[value].inputs[0] } else { value };
        let rank = graph[domain].ty.rank();
        let order =
            facts(&graph[value].op).map_or_else(|| row_major(rank), |a| a.layout.order(rank));
        let shape: Vec<Size> =
            order.iter().map(|&axis| graph.shape(domain)[axis].clone()).collect();
        let mut coords = vec![Size::ZERO; rank];
        order.iter().zip(positions(&shape)).for_each(|(&axis, at)| coords[axis] = at);
        self.turns += 1;
        let group = self.fusion.groups.push(Group {
            kind: if kind == Kind::Reduction { Kind::Pointwise } else { kind },
            axes: shape.into_iter().map(|extent| Axis::new(extent, false)).collect(),
            members: Vec::new(),
            reduced: Vec::new(),
            turn: self.turns,
            is_read: false,
        });
        self.join(value, Link { group, coords, per_row: false });
    }

    fn join(&mut self, value: Value, mut link: Link) {
        let id = link.group;
        for need in self.needs(value, Some(&link)) {
            self.fusion.groups[need].is_read = true;
            if self.fusion.groups[need].turn > self.fusion.groups[id].turn {
                self.turns += 1;
                self.fusion.groups[id].turn = self.turns;
            }
        }
        let (node, group) = (&self.fusion.graph[value], &mut self.fusion.groups[id]);
        group.members.push((value, link.coords.clone()));
        if let Op::Reduce(_, axes) = &node.op {
            if group.kind == Kind::Pointwise {
                group.reduce_over(axes, self.fusion.graph.shape(node.inputs[0]), &link.coords);
            }
            axes.iter().for_each(|&axis| link.coords[axis] = Size::ZERO);
            link.per_row = true;
        }
        self.fusion.home[value] = id.into();
        self.states[value] = match group.kind {
            Kind::Alone => State { needs: [id].into_iter().collect(), ..State::default() },
            _ => State { link: Some(link), ..State::default() },
        };
    }
}

impl Group {
    /// Makes a pointwise group a reduction over the domain's axes that `axes` of a value run along.
    fn reduce_over(&mut self, axes: &[usize], shape: &[Size], coords: &[Size]) {
        self.kind = Kind::Reduction;
        let summed = axes.iter().filter(|&&axis| shape[axis] != 1);
        self.reduced = summed.map(|&axis| (shape[axis].clone(), coords[axis].clone())).collect();
        for (axis, index) in self.axes.iter_mut().zip(0..) {
            axis.reduced = self.reduced.iter().any(|(_, coord)| coord.uses_axis(index));
        }
    }
}

impl Fusion<'_> {
    /// The groups in the order that they run.
    pub(crate) fn schedule(&self) -> Vec<GroupId> {
        let mut order: Vec<GroupId> = self.groups.keys().collect();
        order.sort_unstable_by_key(|&group| self.groups[group].turn);
        order
    }

    /// The members that `values` are computed from, directly or through inlined nodes.
    fn members_beneath(&self, values: impl IntoIterator<Item = Value>) -> Vec<Value> {
        let (mut pending, mut seen): (Vec<Value>, _) =
            (values.into_iter().collect(), FxHashSet::default());
        let mut members = Vec::new();
        while let Some(value) = pending.pop() {
            match seen.insert(value) {
                true if self.home[value].is_some() => members.push(value),
                true => pending.extend(&self.graph[value].inputs),
                false => {}
            }
        }
        members
    }

    fn mark_stored(&mut self) {
        for member in self.members_beneath(self.graph.outputs().iter().map(|output| output.value)) {
            self.stored[member] = true;
        }
        for (id, group) in &self.groups {
            let operands = group.members.iter().flat_map(|(member, _)| &self.graph[*member].inputs);
            for member in self.members_beneath(operands.copied()) {
                self.stored[member] |= self.home[member] != id.into();
            }
        }
    }
}
