//! An independent check of a graph, for use between passes and on what other crates build.

use rustc_hash::FxHashSet;

use super::{Builder, Graph, Op};
use crate::{Result, ensure};

impl Graph {
    /// Infers every node's type again, and checks that it is the recorded one.
    pub fn verify(&self) -> Result<()> {
        self.require_specialized()?;
        self.link()?;
        [self]
            .into_iter()
            .chain(self.functions.values())
            .try_for_each(|f| f.verify_function().map(drop))
    }

    /// Verifies a rewrite of `original`, which may be a function whose callees are elsewhere, and
    /// restores any guards that its nodes rely on.
    #[doc(hidden)]
    pub fn verified_rewrite_of(&self, original: &Self) -> Result<Self> {
        let graph = self.inferred_again()?;
        if original.inherited.is_empty() && original.link().is_ok() {
            graph.link()?;
        }
        Ok(graph)
    }

    /// Checks every type, and gives the graph with all the guards that inference asks for.
    pub(super) fn inferred_again(&self) -> Result<Self> {
        self.map_functions(|function| {
            let had: FxHashSet<_> = function.guards.iter().map(|guard| &guard.condition).collect();
            let needed = function.verify_function()?.guards.into_iter();
            let mut function = function.clone();
            function.guards.extend(needed.filter(|guard| !had.contains(&guard.condition)));
            Ok(function)
        })
    }

    /// Gives the function as it is when built afresh.
    fn verify_function(&self) -> Result<Self> {
        let mut b = Builder::inheriting(self.inherited.iter().cloned());
        for (value, node) in self.nodes() {
            b.set_origin(node.origin.clone());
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
        b.finish_function()
    }
}
