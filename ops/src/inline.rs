//! Applying a finished graph within another, by copying its nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenfuse_ir::graph::Control;
use tenfuse_ir::{Atom, Graph, Guard, Node};

use crate::prelude::*;

/// A copy of a graph or a function, in which `rename` has changed the names within operations.
pub fn renamed(graph: &Graph, rename: &dyn Fn(&mut Op)) -> Result<Graph> {
    let mut b = Builder::like(graph)?;
    let mut copies = FxHashMap::<Value, Value>::default();
    for (value, node) in graph.nodes() {
        let copy = if let Op::Input(position) = node.op {
            b.inputs()[position].value
        } else {
            let inputs: Vec<Value> = node.inputs.iter().map(|input| copies[input]).collect();
            let mut node = node.clone();
            rename(&mut node.op);
            b.set_origin(node.origin.clone());
            b.copy(&node, &inputs)
        };
        copies.insert(value, copy);
    }
    graph.outputs().iter().try_for_each(|output| b.output(&output.name, copies[&output.value]))?;
    b.finish_function()
}

/// Copies the nodes of `graph`, and gives its outputs for these arguments. What it requires of its sizes
/// is required of theirs. `weight` gives the value that stands for each of its weights, whose names
/// `rename` has changed.
pub fn inline(
    b: &mut Builder,
    graph: &Graph,
    arguments: &[Value],
    rename: &dyn Fn(&str) -> Arc<str>,
    weight: &mut dyn FnMut(&mut Builder, Op) -> Result,
) -> Result<Vec<Value>> {
    graph.require_specialized()?;
    let prefix = b.function_name("graph");
    let rename = |op: &mut Op| match op {
        Op::Weight { name, .. } => *name = rename(name),
        Op::Control(control, _) => *control = control.map(|f| format!("{prefix}.{f}").into()),
        _ => {}
    };
    for (name, function) in graph.functions() {
        b.define(&format!("{prefix}.{name}"), renamed(function, &rename)?)?;
    }
    let sizes = graph.inherited().iter().map(|name| (name.clone(), Size::symbol(name))).collect();
    let mut copier = Copier { graph, b, sizes };
    let origin = copier.b.origin().clone();
    let (arguments, guards) = (copier.arguments(arguments)?, graph.staged_guards());
    copier.require(guards.get(&None))?;
    let (live, mut copies) = (graph.live(), FxHashMap::<Value, Value>::default());
    for (value, node) in graph.nodes().filter(|&(value, _)| live[value]) {
        let operands: Vec<Value> = node.inputs.iter().map(|input| copies[input]).collect();
        copier.b.set_origin(node.origin.clone());
        let mut op = node.op.clone();
        rename(&mut op);
        let copy = match op {
            Op::Input(position) => Ok(arguments[position]),
            Op::Weight { .. } => weight(copier.b, op),
            _ => copier.node(node, op, &operands),
        };
        copies.insert(value, copy.map_err(|error| error.at(&node.origin))?);
        copier.require(guards.get(&Some(value)))?;
    }
    copier.b.set_origin(origin);
    Ok(graph.outputs().iter().map(|output| copies[&output.value]).collect())
}

struct Copier<'a> {
    graph: &'a Graph,
    b: &'a mut Builder,
    /// What each of the graph's symbols stands for.
    sizes: BTreeMap<Arc<str>, Size>,
}

impl Copier<'_> {
    /// Fits a value to each input, whose shape gives the symbols their meaning.
    fn arguments(&mut self, given: &[Value]) -> Result<Vec<Value>> {
        let inputs = self.graph.input_ports();
        for (input, &argument) in inputs.iter().zip(given) {
            let (name, wanted, ty) = (&input.name, &input.ty, &self.b[argument].ty);
            let fits = ty.dtype == wanted.dtype && ty.rank() == wanted.rank();
            ensure!(fits, Model, "input '{name}' must be {wanted}, not {ty}");
            for (own, size) in wanted.shape.iter().zip(&ty.shape) {
                if let Some(symbol) = own.as_symbol() {
                    self.sizes.entry(symbol.clone()).or_insert(size.clone());
                }
            }
        }
        let fitted = inputs.iter().zip(given).map(|(input, &argument)| {
            let complaint = format!("'{}' must be {}", input.name, input.ty);
            self.b.conform(argument, &self.ty(&input.ty).shape, &complaint)
        });
        fitted.collect()
    }

    fn size(&self, size: &Size) -> Size {
        size.substitute(&mut |atom| match atom {
            Atom::Symbol(symbol) => self.sizes.get(symbol).cloned(),
            _ => None,
        })
    }

    fn ty(&self, ty: &TensorType) -> TensorType {
        TensorType::new(ty.dtype, ty.shape.iter().map(|size| self.size(size)))
    }

    fn require(&mut self, guards: Option<&Vec<&Guard>>) -> Result<()> {
        guards.into_iter().flatten().try_for_each(|&guard| {
            let mut copy = guard.clone();
            copy.condition.left = self.size(&guard.condition.left);
            copy.condition.right = self.size(&guard.condition.right);
            self.b.guard(copy).map_err(|error| error.at(&guard.origin))
        })
    }

    /// A new symbol for one of the graph's.
    fn bind(&mut self, symbol: &Arc<str>) -> Arc<str> {
        let fresh = self.b.fresh_symbol();
        self.sizes.insert(symbol.clone(), Size::symbol(&fresh));
        fresh
    }

    fn node(&mut self, node: &Node, mut op: Op, operands: &[Value]) -> Result {
        op.sizes_mut().into_iter().for_each(|size| *size = self.size(size));
        match op {
            Op::Control(control, results) => self.control(node, control, &results, operands),
            Op::Measure(symbols) => {
                let symbols = symbols.iter().map(|symbol| self.bind(symbol)).collect();
                self.b.add(Op::Measure(symbols), operands)
            }
            op => {
                // Inference may spell a size otherwise than substitution does.
                let value = self.b.add(op, operands)?;
                let complaint = "a size differs from that in the called graph";
                self.b.conform(value, &self.ty(&node.ty).shape, complaint)
            }
        }
    }

    /// The graph's functions inherit its symbols by name. So unless those mean the same here, its control
    /// node goes into a function of its own, where an empty input for each symbol gives it its value.
    fn control(
        &mut self,
        node: &Node,
        control: Control,
        results: &[TensorType],
        operands: &[Value],
    ) -> Result {
        let graph = self.graph;
        let mut needed = BTreeSet::new();
        let types = node.inputs.iter().map(|&input| &graph[input].ty);
        for size in types.clone().chain(results).flat_map(|ty| &ty.shape) {
            size.visit(&mut |atom| {
                if let Atom::Symbol(symbol) = atom {
                    needed.insert(symbol.clone());
                }
            });
        }
        if let Op::Control(original, _) = &node.op {
            let callees = original.functions().into_iter().map(|name| &graph.functions()[name]);
            needed.extend(callees.flat_map(Graph::inherited).cloned());
        }

        let known = self.b.symbols();
        let is_same = |symbol| {
            known.contains(symbol) && self.sizes.get(symbol) == Some(&Size::symbol(symbol))
        };
        if needed.iter().all(is_same) {
            return self.b.add(Op::Control(control, results.into()), operands);
        }

        let (mut wrapper, mut arguments) = (Builder::new(), Vec::new());
        wrapper.set_origin(node.origin.clone());
        for (symbol, size) in self.sizes.iter().filter(|(symbol, _)| needed.contains(*symbol)) {
            let ty = TensorType::new(DType::Bool, [Size::ZERO, Size::symbol(symbol)]);
            wrapper.input(&format!("size{}", arguments.len()), ty, None)?;
            let nothing = Scalar::from_int(DType::Bool, 0);
            arguments.push(self.b.full(&[Size::ZERO, size.clone()], nothing)?);
        }
        arguments.extend(operands);
        let inputs = types
            .enumerate()
            .map(|(at, ty)| wrapper.input(&format!("operand{at}"), ty.clone(), None));
        let inputs: Vec<Value> = inputs.collect::<Result<_>>()?;
        let given = wrapper.control(control, &inputs, results.into())?;

        for symbol in node.op.binds() {
            if !self.sizes.contains_key(symbol) {
                self.bind(symbol);
            }
        }
        let results = results.iter().map(|ty| self.ty(ty)).collect();
        let name = self.b.close("control", wrapper, &given)?;
        self.b.add(Op::Control(Control::Call(name), results), &arguments)
    }
}
