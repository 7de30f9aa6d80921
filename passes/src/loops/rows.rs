//! Making one tall product of those that a loop takes of each row of a tensor.
//!
//! A function of row `i` is row `i` of that function of all rows, whatever `i` is. It pays to
//! compute them all if the loop has as many iterations as there are rows.

use tenfuse_ir::graph::{Lookup, Span};
use tenfuse_ir::{BinaryOp, Builder, CompareOp, Node, Op, Size, Value};

use super::{Loop, Outside, is_modest};
use crate::pattern::Pattern;

/// A value that is a row of a tensor in the caller.
#[derive(Clone)]
pub(super) struct Row {
    pub stack: Outside,
    /// The gather that picks the row, and the one element that is its index.
    pub gather: Value,
    pub index: Value,
}

impl Loop<'_> {
    /// Adds to the caller the stack of each value that depends only on one row and on invariants.
    pub(super) fn find_rows(&mut self, b: &mut Builder) {
        let Some((counter, count)) = self.counter(b) else { return };
        for (value, node) in self.body.nodes() {
            if self.invariants[value].is_none() && self.is_shared(node) {
                b.set_origin(node.origin.clone());
                self.rows[value] = match &node.op {
                    Op::Gather(lookups) => self.picked(b, value, lookups, (counter, &count)),
                    _ => self.stacked(b, node, &count),
                };
            }
        }
    }

    /// The input that counts from 0, and the size at which it ends the loop if nothing else does.
    fn counter(&self, b: &Builder) -> Option<(Value, Size)> {
        let body = self.body;
        let again = &body[body.outputs()[0].value];
        let (Op::Compare(CompareOp::Lt), &[next, limit]) = (&again.op, &again.inputs[..]) else {
            return None;
        };
        let is = |graph: &tenfuse_ir::Graph, value: Value, number: i128| {
            graph.splat(value).and_then(|x| x.to_int()) == Some(number)
        };
        let (counter, _) =
            body.either_way(next, BinaryOp::Add).find(|&(_, step)| is(body, step, 1))?;
        let Op::Input(position) = body[counter].op else { return None };
        let counts = position < self.changes.len()
            && body.outputs()[1 + position].value == next
            && is(b, self.arguments[position], 0);
        let limit = b.base(self.invariants[limit].as_ref().filter(|_| counts)?.value);
        match &b[limit].op {
            Op::Sizes(sizes) if sizes.len() == 1 => Some((counter, sizes[0].clone())),
            _ => Some((counter, i64::try_from(b.splat(limit)?.to_int()?).ok()?.into())),
        }
    }

    /// A gather of one whole slice of an invariant that has a slice for each iteration.
    fn picked(
        &self,
        b: &mut Builder,
        gather: Value,
        lookups: &[Lookup],
        (counter, count): (Value, &Size),
    ) -> Option<Row> {
        let body = self.body;
        let &[data, indices] = &body[gather].inputs[..] else { return None };
        let (all, index) = (self.invariants[data].as_ref()?, body.base(indices));
        let axis = lookups.iter().position(|&lookup| lookup == Lookup::Indexed)?;
        let (mut shape, mut others) = (body.shape(data).to_vec(), lookups.to_vec());
        others.remove(axis);
        let is_whole = shape.remove(axis) == *count
            && shape == body.shape(gather)
            && others.into_iter().eq((0..shape.len()).map(Lookup::Along));
        // An index is not checked if its row is empty, and a product of that row need not be.
        let is_checked = index == counter || shape.last().is_none_or(|len| Size::ONE.at_most(len));
        if !is_whole || !is_checked || body[index].ty.count() != 1 {
            return None;
        }
        let order = [axis].into_iter().chain((0..lookups.len()).filter(|&other| other != axis));
        let value = b.add_unguarded(Op::Permute(order.collect()), &[all.value])?;
        Some(Row { stack: Outside { value, source: all.source.clone() }, gather, index })
    }

    /// A node of rows and invariants, applied to all the rows at once.
    fn stacked(&self, b: &mut Builder, node: &Node, count: &Size) -> Option<Row> {
        let row = node.inputs.iter().find_map(|&input| self.rows[input].clone())?;
        let tall = |shape: &[Size]| [std::slice::from_ref(count), shape].concat();
        let op = match &node.op {
            Op::Reshape(shape) => Op::Reshape(tall(shape)),
            Op::Broadcast(shape) => Op::Broadcast(tall(shape)),
            Op::Permute(order) => {
                Op::Permute([0].into_iter().chain(order.iter().map(|axis| axis + 1)).collect())
            }
            Op::Slice(spans) => Op::Slice([&[Span::new(0, count)], &spans[..]].concat()),
            op if *op == Op::Dot || op.is_elementwise() => op.clone(),
            _ => return None,
        };
        if !op.is_view() && !is_modest(&(count * node.ty.count()), &row.stack.source) {
            return None;
        }
        // Products become one only if they share their right operand.
        let turns = op == Op::Dot && self.rows[node.inputs[1]].is_some();
        let turned = |b: &mut Builder, x: Value| if turns { b.transpose(x).ok() } else { Some(x) };
        let operands = node.inputs.iter().map(|&input| match &self.rows[input] {
            Some(other) => turned(b, (other.index == row.index).then_some(other.stack.value)?),
            None => {
                let same = turned(b, self.invariants[input].as_ref()?.value)?;
                let (source, shape) = (b.unbroadcast(same), tall(b.shape(same)));
                let one = [&[Size::ONE], b.shape(source)].concat();
                let one = b.add_unguarded(Op::Reshape(one), &[source])?;
                b.add_unguarded(Op::Broadcast(shape), &[one])
            }
        });
        let mut operands: Vec<Value> = operands.collect::<Option<_>>()?;
        operands.rotate_left(usize::from(turns));
        let value = b.add_unguarded(op, &operands)?;
        Some(Row { stack: Outside { value: turned(b, value)?, ..row.stack }, ..row })
    }
}
