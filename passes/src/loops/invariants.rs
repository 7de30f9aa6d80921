//! Computing ahead of a loop what is the same in each iteration.

use tenfuse_ir::{Builder, Node, Op, Size, Value};

use super::{Loop, Outside, is_modest};
use crate::views::typical;

impl Loop<'_> {
    /// Adds to the caller each invariant that is safe there. Those that go unused are dead code.
    pub(super) fn find_invariants(&mut self, b: &mut Builder) {
        let surely_runs = b.splat(self.condition).is_some_and(|holds| holds.bits() != 0);
        for (value, node) in self.body.nodes() {
            self.invariants[value] = match node.op {
                _ if !self.is_shared(node) => None,
                Op::Input(position) => self
                    .is_fixed(position, b)
                    .then(|| Outside { value: self.arguments[position], source: node.ty.count() }),
                Op::Measure(_) | Op::Control(..) => None,
                // An index may be out of range, which must not fail a call whose loop never runs.
                Op::Gather(_) | Op::Scatter(..) if !surely_runs => None,
                _ => self.hoist(b, node),
            };
        }
    }

    fn hoist(&self, b: &mut Builder, node: &Node) -> Option<Outside> {
        let operands = node.inputs.iter().map(|&input| self.invariants[input].as_ref());
        let operands: Vec<&Outside> = operands.collect::<Option<_>>()?;
        let source = match node.op {
            Op::Constant(_) | Op::Weight { .. } => node.ty.count(),
            _ => {
                let sources = operands.iter().map(|operand| &operand.source);
                sources.max_by_key(|&source| typical(source)).cloned().unwrap_or(Size::ONE)
            }
        };
        let takes_no_memory = node.op.is_view() || node.inputs.is_empty();
        if !takes_no_memory && !is_modest(&node.ty.count(), &source) {
            return None;
        }
        let inputs: Vec<Value> = operands.iter().map(|operand| operand.value).collect();
        b.set_origin(node.origin.clone());
        Some(Outside { value: b.add_unguarded(node.op.clone(), &inputs)?, source })
    }
}
