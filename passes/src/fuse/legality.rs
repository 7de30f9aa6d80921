//! Whether a node can be computed inside a group without changing any result.

use std::cmp::Reverse;

use smallvec::SmallVec;
use tenfuse_ir::{Op, Size, Value};

use super::{Fuser, GroupId, Kind, Link, Refusal, State};
use crate::views::push;

/// The most atoms in the coordinates of a link. Each reshape on its way may double them.
const MOST_ATOMS: usize = 128;

impl Fuser<'_> {
    /// The operands that a node reads at its own coordinates, or for a reduction along its rows.
    fn aligned_operands(&self, value: Value) -> &[Value] {
        let node = &self.fusion.graph[value];
        match node.op {
            Op::Gather(_) => &node.inputs[1..],
            Op::Reduce(..) => &node.inputs,
            _ if node.op.is_elementwise() => &node.inputs,
            _ => &[],
        }
    }

    /// The links that a node could inherit from its operands, the latest group first.
    pub(super) fn candidates(&self, value: Value) -> Vec<Link> {
        let operands = self.aligned_operands(value).iter();
        let mut links: Vec<Link> = operands.filter_map(|&x| self.states[x].link.clone()).collect();
        links.sort_by_key(|link| Reverse(self.fusion.groups[link.group].turn));
        links.dedup();
        links
    }

    /// The groups that must have ended before a node is computed along `link`.
    pub(super) fn needs(&self, value: Value, link: Option<&Link>) -> SmallVec<[GroupId; 2]> {
        let inputs = &self.fusion.graph[value].inputs;
        let first_aligned = inputs.len() - self.aligned_operands(value).len();
        let mut needs = SmallVec::new();
        for (position, &input) in inputs.iter().enumerate() {
            let state = &self.states[input];
            needs.extend_from_slice(&state.needs);
            let followed = position >= first_aligned && state.link.as_ref() == link;
            needs.extend(state.link.as_ref().filter(|_| !followed).map(|own| own.group));
        }
        needs.sort_unstable();
        needs.dedup();
        needs
    }

    /// The state of a view: it keeps its operand's link if it can be followed forwards.
    pub(super) fn through_view(&self, view: Value) -> State {
        let operand = &self.states[self.fusion.graph[view].inputs[0]];
        let link = operand.link.as_ref().and_then(|link| {
            let pushed = push(self.fusion.graph, view, &link.coords).filter(|coords| {
                let mut atoms = 0;
                coords.iter().for_each(|coord| coord.visit(&mut |_| atoms += 1));
                atoms <= MOST_ATOMS
            });
            pushed.map(|coords| Link { coords, ..*link }).or_else(|| self.along_rows(view, link))
        });
        let needs = if link.is_some() { operand.needs.clone() } else { self.needs(view, None) };
        State { link, needs, cost: operand.cost, regroupings: self.regroupings(view) }
    }

    /// The link of a broadcast that repeats one value per row back over the reduced axes.
    fn along_rows(&self, view: Value, link: &Link) -> Option<Link> {
        let graph = self.fusion.graph;
        let (Op::Broadcast(shape), true) = (&graph[view].op, link.per_row) else { return None };
        let mut reduced = self.fusion.groups[link.group].reduced.iter();
        let mut coords = link.coords.clone();
        for (axis, from) in graph.shape(graph[view].inputs[0]).iter().enumerate() {
            if *from != shape[axis] {
                let (_, coord) =
                    reduced.next().filter(|(size, _)| *from == 1 && *size == shape[axis])?;
                coords[axis] = coord.clone();
            }
        }
        reduced.next().is_none().then_some(Link { group: link.group, coords, per_row: false })
    }

    pub(super) fn may_join(&self, value: Value, link: &Link) -> Result<(), Refusal> {
        let (groups, needs) = (&self.fusion.groups, self.needs(value, Some(link)));
        let group = &groups[link.group];
        if needs.contains(&link.group) {
            return Err(Refusal::OtherElements);
        }
        if group.turn < self.barrier {
            return Err(Refusal::Barrier);
        }
        // The node may need groups that run later than this one. If nothing reads this group yet,
        // it can be moved after them.
        if group.is_read && needs.iter().any(|&need| groups[need].turn > group.turn) {
            return Err(Refusal::Order);
        }
        let Op::Reduce(_, axes) = &self.fusion.graph[value].op else { return Ok(()) };
        let used = |summed: bool, index: u32| {
            let coords = link.coords.iter().enumerate();
            let mut coords = coords.filter(|(axis, _)| axes.contains(axis) == summed);
            coords.any(|(_, coord): (_, &Size)| coord.uses_axis(index))
        };
        let separates = group.axes.iter().zip(0..).all(|(axis, index)| match group.kind {
            _ if axis.extent == 1 => true,
            Kind::Pointwise => used(true, index) != used(false, index),
            Kind::Reduction => used(axis.reduced, index) && !used(!axis.reduced, index),
            Kind::Epilogue | Kind::Alone => false,
        });
        let has_rows = matches!(group.kind, Kind::Pointwise | Kind::Reduction) && !link.per_row;
        if has_rows && separates { Ok(()) } else { Err(Refusal::OtherRows) }
    }
}
