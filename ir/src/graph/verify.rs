//! An independent check of a graph, for use between passes.

use super::{Builder, Graph, Op};
use crate::{Result, ensure};

impl Graph {
    /// Infers every node's type again, and checks that it is the recorded one.
    pub fn verify(&self) -> Result<()> {
        self.require_specialized()?;
        self.link()?;
        [self].into_iter().chain(self.functions.values()).try_for_each(Self::verify_function)
    }

    fn verify_function(&self) -> Result<()> {
        let mut b = Builder::inheriting(self.inherited.iter().cloned());
        for (value, node) in self.nodes() {
            let again = match node.op {
                Op::Input(position) => {
                    let input = self.inputs.get(position).filter(|input| input.value == value);
                    let listed = input.is_some() && position == b.inputs.len();
                    ensure!(listed, Internal, "{value} is not input {position}");
                    b.input(&self.inputs[position].name, node.ty.clone(), None)
                }
                _ => b.add(node.op.clone(), &node.inputs),
            };
            let again =
                again.map_err(|error| error.at(format_args!("{value}, {}", node.origin)))?;
            ensure!(
                b[again].ty == node.ty,
                Internal,
                "{value} is {}, not {}",
                b[again].ty,
                node.ty
            );
        }
        self.guards.iter().try_for_each(|guard| b.guard(guard.clone()))?;
        self.outputs.iter().try_for_each(|output| b.output(&output.name, output.value))?;
        b.finish_function().map(drop)
    }
}
