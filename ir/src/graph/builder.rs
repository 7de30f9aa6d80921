//! Making a graph, one checked node at a time.

use std::ops::Deref;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{Graph, Input, Node, Op, Output, Value};
use crate::{Atom, Condition, Guard, Origin, Result, Size, Tensor, TensorType, bail, ensure};

/// A graph under construction. It dereferences to the graph so far.
///
/// Errors do not name the node being built: the caller knows it, and adds it.
#[derive(Debug, Default)]
pub struct Builder {
    graph: Graph,
    origin: Origin,
    guarded: FxHashSet<Condition>,
    symbols: FxHashSet<Arc<str>>,
}

impl Deref for Builder {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl Builder {
    /// Starts an empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// The origin that new nodes and guards get.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Sets the origin of the nodes and guards that follow.
    pub fn set_origin(&mut self, origin: Origin) {
        self.origin = origin;
    }

    /// Adds an input. A symbol takes its value from the first input that has it, alone, as a size.
    pub fn input(&mut self, name: &str, ty: TensorType, default: Option<Tensor>) -> Result<Value> {
        let inputs = &self.graph.inputs;
        ensure!(inputs.iter().all(|input| input.name != name), Model, "two inputs are '{name}'");
        let negative = ty.shape.iter().any(|size| size.as_const().is_some_and(|size| size < 0));
        ensure!(!negative && ty.rank() <= Graph::MOST_AXES, Model, "input '{name}' cannot be {ty}");
        self.symbols.extend(ty.shape.iter().filter_map(Size::as_symbol).cloned());
        let value = self.push(Op::Input(inputs.len()), &[], ty);
        self.graph.inputs.push(Input { name: name.into(), value, default });
        Ok(value)
    }

    /// Adds an output. Naming the same value the same way again changes nothing.
    pub fn output(&mut self, name: &str, value: Value) -> Result<()> {
        self.check_operands(&[value])?;
        match self.graph.outputs.iter().find(|output| output.name == name) {
            Some(output) => ensure!(output.value == value, Model, "two outputs are '{name}'"),
            None => self.graph.outputs.push(Output { name: name.into(), value }),
        }
        Ok(())
    }

    /// Adds a node, inferring its type and guarding the sizes that it relies on.
    ///
    /// Sizes that must match have to be the same expression: [`Builder::conform`] makes them so.
    pub fn add(&mut self, mut op: Op, inputs: &[Value]) -> Result<Value> {
        self.check_operands(inputs)?;
        op.sizes_mut().into_iter().try_for_each(|size| self.check_size(size))?;
        let ty = self.infer(&op, inputs)?;
        let (rank, most) = (ty.rank(), Graph::MOST_AXES);
        ensure!(rank <= most, Unsupported, "the result has {rank} axes, and the limit is {most}");
        ensure!(!ty.bytes().overflowed(), Memory, "the result, {ty}, is too large");
        Ok(self.push(op, inputs, ty))
    }

    /// Adds a node of another graph whose guards this one has inherited, on operands of the types
    /// that it had there. This skips inference, which is most of the cost of a pass.
    #[doc(hidden)]
    pub fn copy(&mut self, node: &Node, inputs: &[Value]) -> Value {
        self.push(node.op.clone(), inputs, node.ty.clone())
    }

    /// Requires a condition of every call. `complaint` says what is wrong if it does not hold.
    pub fn require(&mut self, condition: Condition, complaint: &str) -> Result<()> {
        self.guard(Guard { condition, complaint: complaint.into(), origin: self.origin.clone() })
    }

    /// Adds a guard, unless it is already there or always holds. One that never does is an error.
    pub fn guard(&mut self, guard: Guard) -> Result<()> {
        if self.guarded.contains(&guard.condition) {
            return Ok(());
        }
        let Condition { left, relation, right } = &guard.condition;
        match guard.condition.decide() {
            Some(true) => {}
            Some(false) => {
                bail!(Model, "{}: {left} {} {right}", guard.complaint, relation.denial())
            }
            None => {
                self.check_size(left)?;
                self.check_size(right)?;
                self.guarded.insert(guard.condition.clone());
                self.graph.guards.push(guard);
            }
        }
        Ok(())
    }

    /// Gives the graph.
    pub fn finish(self) -> Result<Graph> {
        for Input { name, value, .. } in &self.graph.inputs {
            let checked = self.shape(*value).iter().try_for_each(|size| self.check_size(size));
            checked.map_err(|error| error.at(format_args!("input '{name}'")))?;
        }
        Ok(self.graph)
    }

    /// The type of what `build` makes, without keeping its nodes. Its guards stay.
    pub(super) fn type_of(
        &mut self,
        inputs: &[Value],
        build: impl FnOnce(&mut Builder, &[Value]) -> Result<Value>,
    ) -> Result<TensorType> {
        let mut scratch = Self { symbols: self.symbols.clone(), ..Self::default() };
        scratch.set_origin(self.origin.clone());
        let stand_in = |&input: &Value| scratch.push(Op::Input(0), &[], self[input].ty.clone());
        let inputs: Vec<Value> = inputs.iter().map(stand_in).collect();
        let result = build(&mut scratch, &inputs)?;
        let ty = scratch[result].ty.clone();
        scratch.graph.guards.into_iter().try_for_each(|guard| self.guard(guard))?;
        Ok(ty)
    }

    pub(super) fn push(&mut self, op: Op, inputs: &[Value], ty: TensorType) -> Value {
        self.graph.nodes.push(Node { op, inputs: inputs.into(), ty, origin: self.origin.clone() })
    }

    fn check_operands(&self, values: &[Value]) -> Result<()> {
        let known = values.iter().all(|&value| self.graph.nodes.is_valid(value));
        ensure!(known, Model, "an operand belongs to another graph");
        Ok(())
    }

    fn check_size(&self, size: &Size) -> Result<()> {
        ensure!(!size.overflowed(), Memory, "a size is too large for 64 bits");
        let unbound = size.any(&mut |atom| match atom {
            Atom::Symbol(name) => !self.symbols.contains(name),
            _ => atom.is_position() || matches!(atom, Atom::Param { .. }),
        });
        ensure!(!unbound, Model, "the size {size} has a symbol that no input gives a value");
        Ok(())
    }
}
