//! Cutting a graph down to some of its outputs, or of its inputs.

use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Builder, Change, Declared, Extras, Graph, Input, Op, Value};
use crate::{Atom, Guard, Result, Size, ensure, list};

type Symbols = FxHashSet<Arc<str>>;

struct Selecting(Arc<[String]>);

impl Change for Selecting {
    fn whole(&self, graph: &Graph) -> Result<Graph> {
        let shapes = self.0.iter().map(|name| Graph::shape_output(name));
        graph.select(&Vec::from_iter(self.0.iter().cloned().chain(shapes)))
    }

    fn deferred(&self, stub: &Graph, declared: &mut Declared) -> Result<Graph> {
        declared.outputs.retain(|port| self.0.contains(&port.name));
        Ok(stub.clone())
    }
}

impl Graph {
    /// The graph with the same inputs, the outputs that are named, and only the nodes that those
    /// need. Unlike the passes, this also drops barriers, and so whole loops and branches.
    #[doc(hidden)]
    pub fn with_outputs(&self, names: &Arc<[String]>) -> Result<Self> {
        let ports = self.output_ports();
        for name in names.iter() {
            let is_known = ports.iter().any(|port| port.name == *name);
            ensure!(is_known, Input, "the model has no output '{name}'");
        }
        let selected = self.changed(Arc::new(Selecting(names.clone())))?;
        let numerics = self.extras().map(|extras| extras.numerics.clone()).unwrap_or_default();
        Ok(selected.with_extras(Extras { numerics, ..Extras::default() }))
    }

    /// The graph with the inputs that are named or have defaults, and the outputs that need no other.
    #[doc(hidden)]
    pub fn with_inputs(&self, names: &[String]) -> Result<Self> {
        let stays = |input: &&Input| input.default.is_some() || names.contains(&input.name);
        let (kept, dropped): (Vec<_>, Vec<_>) = self.inputs.iter().partition(stays);
        let sizes = kept.iter().flat_map(|input| self.shape(input.value));
        let given: Symbols = sizes.filter_map(Size::as_symbol).cloned().collect();
        let binders = self.binders();
        let is_known = |symbol: &Arc<str>| {
            given.contains(symbol) || binders.get(symbol).is_some_and(Option::is_some)
        };
        let is_lost = |symbol: &Arc<str>| binders.contains_key(symbol) && !is_known(symbol);
        let outputs = self.outputs.iter().filter(|output| {
            let (needed, mut symbols) =
                (self.needed_for([output.value].into_iter()), Symbols::default());
            for (_, node) in self.nodes().filter(|&(value, _)| needed[value]) {
                let called = if let Op::Control(it, _) = &node.op {
                    self.reached(it.functions())
                } else {
                    Default::default()
                };
                let functions =
                    Vec::from_iter(called.into_iter().map(|name| &self.functions[name]));
                symbols.extend(functions.iter().flat_map(|it| it.guards.iter().flat_map(guarded)));
                for node in functions.iter().flat_map(|it| it.nodes()).map(|it| it.1).chain([node])
                {
                    node.ty.shape.iter().for_each(|size| collect(size, &mut symbols));
                    node.op
                        .clone()
                        .sizes_mut()
                        .into_iter()
                        .for_each(|size| collect(size, &mut symbols));
                }
            }
            dropped.iter().all(|input| !needed[input.value]) && !symbols.iter().any(is_lost)
        });
        let outputs = Vec::from_iter(outputs.map(|output| output.name.clone()));
        ensure!(
            !outputs.is_empty(),
            Input,
            "every output needs one of the inputs {}; make the prediction an output too",
            list(dropped.iter().map(|input| format!("'{}'", input.name)))
        );
        let part = Self { source: None, ..self.clone() }.select(&outputs)?;
        let (mut b, mut copies) = (Builder::new(), FxHashMap::<Value, Value>::default());
        for (value, node) in part.nodes() {
            b.set_origin(node.origin.clone());
            if let Op::Input(position) = node.op {
                let input @ Input { name, default, .. } = &part.inputs[position];
                if stays(&input) {
                    copies.insert(value, b.input(name, node.ty.clone(), default.clone())?);
                }
            } else {
                let operands: Vec<Value> = node.inputs.iter().map(|input| copies[input]).collect();
                copies.insert(value, b.copy(node, &operands));
            }
        }
        let mut guards = part.guards.iter().filter(|guard| guarded(guard).iter().all(is_known));
        guards.try_for_each(|guard| b.guard(guard.clone()))?;
        for (name, function) in part.functions.iter() {
            let mut function = function.clone();
            function.inherited.retain(|symbol| !is_lost(symbol));
            b.define(name, function)?;
        }
        part.outputs.iter().try_for_each(|output| b.output(&output.name, copies[&output.value]))?;
        b.finish()
    }

    fn select(&self, names: &[String]) -> Result<Self> {
        let outputs = || self.outputs.iter().filter(|output| names.contains(&output.name));
        // A rank that was presumed leaves no trace in the operands of the nodes that rely on it.
        let relies = self.source().is_some_and(|x| outputs().any(|own| x.needs_checks(&own.name)));
        let checks = if relies { self.checks() } else { Vec::new() };
        let needed = self.needed_for(outputs().map(|output| output.value).chain(checks));
        let binders = self.binders();
        let is_bound =
            |symbol: &Arc<str>| binders.get(symbol).copied().flatten().is_none_or(|at| needed[at]);
        let guards = self.guards.iter().filter(|guard| guarded(guard).iter().all(is_bound));
        let mut b = Builder::like(&Self { guards: guards.cloned().collect(), ..self.clone() })?;
        let inputs = self.inputs.iter().zip(b.inputs());
        let mut copies: FxHashMap<_, _> = inputs.map(|(old, new)| (old.value, new.value)).collect();
        for (value, node) in self.nodes().filter(|&(value, _)| needed[value]) {
            if !matches!(node.op, Op::Input(_)) {
                let operands: Vec<Value> = node.inputs.iter().map(|input| copies[input]).collect();
                b.set_origin(node.origin.clone());
                copies.insert(value, b.copy(node, &operands));
            }
        }
        outputs().try_for_each(|output| b.output(&output.name, copies[&output.value]))?;
        let mut graph = b.finish_function()?;
        let reached = graph.reached(graph.controls().flat_map(|control| control.functions()));
        let kept = reached.into_iter().map(|name| (name.clone(), self.functions[name].clone()));
        graph.functions = Arc::new(kept.collect());
        Ok(graph)
    }

    /// The nodes that find out whether the graph's presumptions hold.
    fn checks(&self) -> Vec<Value> {
        let (binders, own) = (self.binders(), self.guards.iter().filter(|x| self.presumes(x)));
        let measures = own.flat_map(guarded).filter_map(|symbol| *binders.get(&symbol)?);
        let presumes = |name| self.functions[name].guards.iter().any(|guard| self.presumes(guard));
        let controls = self.nodes().filter_map(|(value, node)| {
            let Op::Control(control, _) = &node.op else { return None };
            self.reached(control.functions()).into_iter().any(presumes).then_some(value)
        });
        measures.chain(controls).collect()
    }

    /// Whether these values depend on each node, through an operand, a size or a guard.
    fn needed_for(&self, values: impl Iterator<Item = Value>) -> SecondaryMap<Value, bool> {
        let (mut needed, mut symbols) = (SecondaryMap::new(), Symbols::default());
        let binders = self.binders();
        values.for_each(|value| needed[value] = true);
        loop {
            let mut origins = FxHashSet::default();
            for (value, node) in self.nodes().rev() {
                let is_awaited =
                    |symbol: &Arc<str>| symbols.contains(symbol) && binders[symbol] == Some(value);
                needed[value] |= node.op.binds().into_iter().any(is_awaited);
                if needed[value] {
                    node.inputs.iter().for_each(|&input| needed[input] = true);
                    node.ty.shape.iter().for_each(|size| collect(size, &mut symbols));
                    self.collect_from(&node.op, &mut symbols);
                    origins.insert(&node.origin);
                }
            }
            // A source node may measure a value only to check it, which no type then shows.
            let known = symbols.len();
            let own = self.guards.iter().filter(|guard| origins.contains(&guard.origin));
            symbols.extend(own.flat_map(guarded));
            if symbols.len() == known {
                return needed;
            }
        }
    }

    fn collect_from(&self, op: &Op, symbols: &mut Symbols) {
        op.clone().sizes_mut().into_iter().for_each(|size| collect(size, symbols));
        if let Op::Control(control, results) = op {
            results.iter().flat_map(|ty| &ty.shape).for_each(|size| collect(size, symbols));
            for name in self.reached(control.functions()) {
                symbols.extend(self.functions[name].inherited.iter().cloned());
            }
        }
    }
}

fn guarded(guard: &Guard) -> Symbols {
    let mut symbols = Symbols::default();
    collect(&guard.condition.left, &mut symbols);
    collect(&guard.condition.right, &mut symbols);
    symbols
}

fn collect(size: &Size, symbols: &mut Symbols) {
    size.visit(&mut |atom| {
        if let Atom::Symbol(symbol) = atom {
            symbols.insert(symbol.clone());
        }
    });
}
