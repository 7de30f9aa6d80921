//! Making a graph, one checked node at a time.

use std::ops::Deref;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cranelift_entity::EntityRef;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Control, Graph, Input, Lineage, Node, Op, Output, Value};
use crate::{
    Atom, Condition, Guard, Origin, Result, Size, Tensor, TensorType, bail, ensure, limits,
};

/// A graph under construction. It dereferences to the graph so far.
///
/// Errors do not name the node being built: the caller knows it, and adds it.
#[derive(Debug, Default)]
pub struct Builder {
    graph: Graph,
    origin: Origin,
    guarded: FxHashSet<Condition>,
    symbols: FxHashSet<Arc<str>>,
    /// How many names [`Builder::fresh_symbol`] has tried.
    named: usize,
    /// The symbols that get their values from data.
    measured: FxHashSet<Arc<str>>,
    /// These two cover the first inputs and outputs, and catch up when they are needed.
    input_names: FxHashSet<String>,
    output_values: FxHashMap<String, Value>,
    /// Whether [`Builder::copy`] has taken a node on trust.
    has_copies: bool,
    /// Whether this is the body of a loop over indices, which may run no times.
    pub(super) is_elemental: bool,
    /// How many functions have been named, here and in the builders that share the count.
    functions_named: Option<Arc<AtomicUsize>>,
}

impl Deref for Builder {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

/// Opens a graph again, to add to it.
impl From<Graph> for Builder {
    fn from(graph: Graph) -> Self {
        let (mut symbols, mut measured) = (FxHashSet::default(), FxHashSet::default());
        for (symbol, binder) in graph.binders() {
            symbols.insert(symbol.clone());
            measured.extend(binder.map(|_| symbol.clone()));
        }
        let guarded = graph.guards.iter().map(|guard| guard.condition.clone()).collect();
        let graph = Graph { extras: None, source: None, ..graph };
        Self { graph, guarded, symbols, measured, ..Self::default() }
    }
}

impl Builder {
    /// Starts an empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts a function that inherits these symbols from its caller.
    #[doc(hidden)]
    pub fn inheriting(symbols: impl IntoIterator<Item = Arc<str>>) -> Self {
        let mut b = Self::new();
        b.graph.inherited = symbols.into_iter().collect();
        b.symbols.extend(b.graph.inherited.iter().cloned());
        b
    }

    /// Starts a function for this graph to run. It sees this one's symbols, and has its origin.
    #[doc(hidden)]
    pub fn function(&mut self) -> Self {
        let functions_named = Some(self.functions_named.get_or_insert_default().clone());
        Self { origin: self.origin.clone(), functions_named, ..Self::inheriting(self.symbols()) }
    }

    /// As [`Builder::function`], for a body that computes one element of a tensor. It may index an empty
    /// axis, since that tensor may have no elements either.
    #[doc(hidden)]
    pub fn elemental_function(&mut self) -> Self {
        Self { is_elemental: true, ..self.function() }
    }

    /// A name that this method has not given before, in this builder or in any that is related to it
    /// by [`Builder::function`].
    #[doc(hidden)]
    pub fn function_name(&mut self, role: &str) -> Arc<str> {
        let earlier = self.functions_named.get_or_insert_default().fetch_add(1, Ordering::Relaxed);
        format!("{role}{}", earlier + 1).into()
    }

    /// Ends a function with these results, defines it under a new name, and gives that.
    #[doc(hidden)]
    pub fn close(&mut self, role: &str, mut function: Self, results: &[Value]) -> Result<Arc<str>> {
        for (position, &value) in results.iter().enumerate() {
            function.output(&format!("result{position}"), value)?;
        }
        let name = self.function_name(role);
        self.define(&name, function.finish_function()?).map(|()| name)
    }

    /// Starts a copy of a graph, with its inputs, guards and functions but no other node.
    #[doc(hidden)]
    pub fn like(graph: &Graph) -> Result<Self> {
        graph.require_specialized()?;
        let mut b = Self::inheriting(graph.inherited.iter().cloned());
        (b.graph.nodes, b.graph.inputs) = (graph.nodes.rewound(), graph.inputs.rewound());
        b.graph.outputs = graph.outputs.rewound();
        for input in graph.inputs() {
            let node = &graph[input.value];
            b.set_origin(node.origin.clone());
            b.symbols.extend(node.ty.shape.iter().filter_map(Size::as_symbol).cloned());
            let value = b.copy(node, &[]);
            if !b.graph.inputs.follow(|_| value == input.value) {
                b.graph.inputs.push(Input { value, ..input.clone() });
            }
        }
        b.guarded.extend(graph.guards.iter().map(|guard| guard.condition.clone()));
        b.graph.guards.clone_from(&graph.guards);
        b.graph.functions = graph.functions.clone();
        Ok(b)
    }

    /// The symbols that have values so far, sorted.
    #[doc(hidden)]
    pub fn symbols(&self) -> Vec<Arc<str>> {
        let mut symbols: Vec<_> = self.symbols.iter().cloned().collect();
        symbols.sort_unstable();
        symbols
    }

    /// A name that no symbol has, and that this method has not given before.
    #[doc(hidden)]
    pub fn fresh_symbol(&mut self) -> Arc<str> {
        loop {
            self.named += 1;
            let name = format!("size{}", self.named);
            if !self.symbols.contains(name.as_str()) {
                return name.into();
            }
        }
    }

    /// Adds a function for control nodes to run, and with it any that it has defined.
    #[doc(hidden)]
    pub fn define(&mut self, name: &str, mut function: Graph) -> Result<()> {
        function.require_specialized()?;
        let nested = Arc::unwrap_or_clone(std::mem::take(&mut function.functions));
        for (name, function) in nested.into_iter().chain([(name.into(), function)]) {
            let clash = Arc::make_mut(&mut self.graph.functions).insert(name.clone(), function);
            ensure!(clash.is_none(), Model, "two functions are '{name}'");
        }
        Ok(())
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
        self.input_with(name, ty, default, Lineage::default())
    }

    /// Adds an input whose default has a lineage.
    #[doc(hidden)]
    pub fn input_with(
        &mut self,
        name: &str,
        ty: TensorType,
        default: Option<Tensor>,
        lineage: Lineage,
    ) -> Result<Value> {
        let is_measured =
            |atom: &Atom| matches!(atom, Atom::Symbol(s) if self.measured.contains(s));
        let late = ty.shape.iter().any(|size| size.any(&mut |atom| is_measured(atom)));
        ensure!(!late, Model, "input '{name}' cannot have a size that depends on data");
        let unlisted = &self.graph.inputs[self.input_names.len()..];
        self.input_names.extend(unlisted.iter().map(|input| input.name.clone()));
        ensure!(!self.input_names.contains(name), Model, "two inputs are '{name}'");
        ty.check_limits().map_err(|error| error.at(format_args!("input '{name}'")))?;
        let negative = ty.shape.iter().any(|size| size.as_const().is_some_and(|size| size < 0));
        ensure!(!negative, Model, "input '{name}' cannot be {ty}");
        self.symbols.extend(ty.shape.iter().filter_map(Size::as_symbol).cloned());
        let value = self.push(Op::Input(self.inputs.len()), &[], ty);
        self.graph.inputs.push(Input { name: name.into(), value, default, lineage });
        Ok(value)
    }

    /// Adds an output. Naming the same value the same way again changes nothing.
    pub fn output(&mut self, name: &str, value: Value) -> Result<()> {
        self.check_operands(&[value])?;
        ensure!(!self[value].op.is_barrier(), Model, "output '{name}' has no value");
        if self.graph.outputs.follow(|next| next.value == value && next.name == name) {
            return Ok(());
        }
        let unlisted = &self.graph.outputs[self.output_values.len()..];
        self.output_values.extend(unlisted.iter().map(|x| (x.name.clone(), x.value)));
        match self.output_values.get(name) {
            Some(&earlier) => ensure!(earlier == value, Model, "two outputs are '{name}'"),
            None => self.graph.outputs.push(Output { name: name.into(), value }),
        }
        Ok(())
    }

    /// Removes the outputs, and gives them.
    #[doc(hidden)]
    pub fn take_outputs(&mut self) -> Vec<Output> {
        self.output_values.clear();
        std::mem::take(&mut self.graph.outputs).to_vec()
    }

    /// Adds a node, inferring its type and guarding the sizes that it relies on.
    ///
    /// Sizes that must match have to be the same expression: [`Builder::conform`] makes them so.
    pub fn add(&mut self, mut op: Op, inputs: &[Value]) -> Result<Value> {
        self.check_operands(inputs)?;
        limits::check_nodes(self.graph.nodes.len() + 1)?;
        op.sizes_mut().into_iter().try_for_each(|size| self.check_size(size))?;
        let ty = self.infer(&op, inputs)?;
        self.check_bound(&op)?;
        ty.check_limits()?;
        Ok(self.push(op, inputs, ty))
    }

    /// Adds a node only if it is valid for every call that the guards so far let through.
    #[doc(hidden)]
    pub fn add_unguarded(&mut self, mut op: Op, inputs: &[Value]) -> Option<Value> {
        let known = self.graph.guards.len();
        let is_bound = op.sizes_mut().into_iter().all(|size| self.check_size(size).is_ok());
        let ty = is_bound.then(|| self.infer(&op, inputs).ok()).flatten();
        let needs_guards = self.graph.guards.len() > known;
        for guard in self.graph.guards.drain(known..) {
            self.guarded.remove(&guard.condition);
        }
        let has_room = limits::check_nodes(self.graph.nodes.len() + 1).is_ok();
        let ty = ty.filter(|ty| !needs_guards && has_room && ty.check_limits().is_ok())?;
        Some(self.push(op, inputs, ty))
    }

    /// Gives a loop a body that does the same and collects more, and gives those further results.
    #[doc(hidden)]
    pub fn collect_more(
        &mut self,
        node: Value,
        with: Arc<str>,
        more: Vec<TensorType>,
    ) -> Result<Vec<Value>> {
        let Op::Control(Control::Loop { body, .. }, results) =
            &mut self.graph.nodes.get_mut(node.index()).op
        else {
            bail!(Internal, "{node} is not a loop");
        };
        let added = results.len()..results.len() + more.len();
        *body = with;
        results.extend(more);
        self.check_bound(&self[node].op.clone())?;
        added.map(|position| self.add(Op::Result(position), &[node])).collect()
    }

    /// Adds a node of another graph whose guards this one has inherited, on operands of the types
    /// that it had there. This skips inference, which is most of the cost of a pass.
    #[doc(hidden)]
    pub fn copy(&mut self, node: &Node, inputs: &[Value]) -> Value {
        self.has_copies = true;
        let same =
            node.inputs[..] == *inputs && ptr::eq(node.origin.sources(), self.origin.sources());
        if self.graph.nodes.follow(|next| same && ptr::eq(next, node)) {
            self.bind(&node.op);
            return Value::new(self.graph.nodes.len() - 1);
        }
        self.push(node.op.clone(), inputs, node.ty.clone())
    }

    /// Requires a condition of every call. `complaint` says what is wrong if it does not hold.
    pub fn require(&mut self, condition: Condition, complaint: &str) -> Result<()> {
        self.guard(Guard { condition, complaint: complaint.into(), origin: self.origin.clone() })
    }

    /// Whether this very condition has been required.
    #[doc(hidden)]
    pub fn requires(&self, condition: &Condition) -> bool {
        self.guarded.contains(condition)
    }

    /// Adds a guard, unless it is already there or always holds. One that never does is an error.
    #[doc(hidden)]
    pub fn guard(&mut self, guard: Guard) -> Result<()> {
        if self.guarded.contains(&guard.condition) {
            return Ok(());
        }
        let Condition { left, relation, right } = &guard.condition;
        // Two sizes that have overflowed would pass for equal.
        left.check_limits().and_then(|()| right.check_limits())?;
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

    /// Gives the graph, with every node checked. Its control nodes must fit its functions.
    pub fn finish(self) -> Result<Graph> {
        let has_copies = self.has_copies;
        let graph = self.finish_function()?;
        let graph = if has_copies { graph.inferred_again()? } else { graph };
        graph.link().map(|()| graph)
    }

    /// Gives a graph to [`Builder::define`] in another, which may be where its callees are.
    #[doc(hidden)]
    pub fn finish_function(mut self) -> Result<Graph> {
        self.graph.nodes.part();
        self.graph.outputs.part();
        for Input { name, value, .. } in self.inputs() {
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
        let mut scratch = Self { symbols: std::mem::take(&mut self.symbols), ..Self::default() };
        scratch.set_origin(self.origin.clone());
        let stand_in = |&input: &Value| scratch.push(Op::Input(0), &[], self[input].ty.clone());
        let inputs: Vec<Value> = inputs.iter().map(stand_in).collect();
        let result = build(&mut scratch, &inputs);
        self.symbols = std::mem::take(&mut scratch.symbols);
        let ty = scratch[result?].ty.clone();
        scratch.graph.guards.into_iter().try_for_each(|guard| self.guard(guard))?;
        Ok(ty)
    }

    pub(super) fn push(&mut self, op: Op, inputs: &[Value], ty: TensorType) -> Value {
        self.bind(&op);
        self.graph.nodes.push(Node { op, inputs: inputs.into(), ty, origin: self.origin.clone() });
        Value::new(self.graph.nodes.len() - 1)
    }

    /// Checks the symbols that a barrier binds, and the sizes that it spells with them.
    fn check_bound(&mut self, op: &Op) -> Result<()> {
        match op {
            Op::Measure(symbols) => {
                let mut seen = FxHashSet::default();
                symbols.iter().try_for_each(|symbol| {
                    let taken = self.symbols.contains(symbol) || !seen.insert(symbol);
                    ensure!(!taken, Model, "the size {symbol} has a value already");
                    Ok(())
                })
            }
            Op::Control(_, results) => {
                self.bind(op);
                results.iter().flat_map(|ty| &ty.shape).try_for_each(|size| self.check_size(size))
            }
            _ => Ok(()),
        }
    }

    fn bind(&mut self, op: &Op) {
        let new = op.binds().into_iter().filter(|&symbol| self.symbols.insert(symbol.clone()));
        self.measured.extend(new.cloned());
    }

    fn check_operands(&self, values: &[Value]) -> Result<()> {
        let known = values.iter().all(|&value| value.index() < self.graph.nodes.len());
        ensure!(known, Model, "an operand belongs to another graph");
        Ok(())
    }

    fn check_size(&self, size: &Size) -> Result<()> {
        size.check_limits()?;
        let unbound = size.any(&mut |atom| match atom {
            Atom::Symbol(name) => !self.symbols.contains(name),
            _ => atom.is_position() || matches!(atom, Atom::Param { .. }),
        });
        ensure!(!unbound, Model, "the size {size} has a symbol that no input gives a value");
        Ok(())
    }
}
