//! Calling a finished graph within a trace, by copying its nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenfuse_ir::graph::Control;
use tenfuse_ir::{
    Atom, Builder, DType, Graph, Guard, Node, Op, Result, Scalar, Size, TensorType, Value, ensure,
    error, list,
};

use crate::names::{join, renamed};
use crate::state::{Trace, with_trace};
use crate::step::try_step;
use crate::var::Var;

/// The outputs of a graph, such as an imported model, for these inputs. Optional ones may be left out.
///
/// Its weights keep their names, and what it requires of its sizes is required of those given.
#[track_caller]
pub fn call(graph: &Graph, inputs: &[(&str, Var)]) -> Result<Vec<(String, Var)>> {
    let operands: Vec<&Var> = inputs.iter().map(|(_, var)| var).collect();
    try_step("call", &operands, || {
        graph.require_specialized()?;
        with_trace(|trace| {
            let (weights, functions) = (trace.names.import(graph), trace.function_name("graph"));
            Copier { graph, trace, weights, functions, sizes: BTreeMap::new() }.copy(inputs)
        })
    })
}

struct Copier<'a> {
    graph: &'a Graph,
    trace: &'a mut Trace,
    /// The prefixes for the names of its weights and of its functions.
    weights: String,
    functions: Arc<str>,
    /// What each of its symbols stands for.
    sizes: BTreeMap<Arc<str>, Size>,
}

impl Copier<'_> {
    fn copy(mut self, inputs: &[(&str, Var)]) -> Result<Vec<(String, Var)>> {
        let (graph, arguments) = (self.graph, self.arguments(inputs)?);
        for (name, function) in graph.functions() {
            let function = renamed(function, &|op| self.rename(op))?;
            self.trace.builder().define(&join(&self.functions, name), function)?;
        }
        let guards = graph.staged_guards();
        self.require(guards.get(&None))?;
        let (live, mut copies) = (graph.live(), FxHashMap::<Value, Value>::default());
        for (value, node) in graph.nodes().filter(|&(value, _)| live[value]) {
            let operands: Vec<Value> = node.inputs.iter().map(|input| copies[input]).collect();
            self.trace.builder().set_origin(node.origin.clone());
            let copy = match node.op {
                Op::Input(position) => arguments[position],
                _ => self.node(node, &operands).map_err(|error| error.at(&node.origin))?,
            };
            copies.insert(value, copy);
            self.require(guards.get(&Some(value)))?;
        }
        let (scope, outputs) = (self.trace.scope(), graph.outputs().iter());
        Ok(outputs.map(|output| (output.name.clone(), scope.var(copies[&output.value]))).collect())
    }

    /// A value for each input, whose shape gives the symbols their meaning.
    fn arguments(&mut self, given: &[(&str, Var)]) -> Result<Vec<Value>> {
        let (graph, mut arguments) = (self.graph, Vec::new());
        for (at, (name, _)) in given.iter().enumerate() {
            let names = || graph.inputs().iter().map(|input| &input.name);
            let known = names().any(|own| own == name);
            ensure!(known, Model, "there is no input '{name}', only {}", list(names()));
            ensure!(given[..at].iter().all(|x| x.0 != *name), Model, "'{name}' is given twice");
        }
        for input in graph.inputs() {
            let (name, wanted) = (&input.name, &graph[input.value].ty);
            let var = given.iter().find(|(own, _)| own == name).map(|(_, var)| var.clone());
            // A default that is left alone serves as a weight, as an ONNX initializer would.
            if let (None, Some(default)) = (&var, &input.default)
                && wanted.dtype.is_float()
                && *wanted == default.ty()
            {
                let (name, trainable) = (join(&self.weights, name).into(), wanted.rank() > 0);
                let (tensor, lineage) = (default.clone(), input.lineage.clone());
                arguments.push(self.trace.scope().weight(name, tensor, trainable, lineage)?);
                continue;
            }
            let var = var.or_else(|| input.default.as_ref().map(Var::from));
            let var = var.ok_or_else(|| error!(Model, "input '{name}' is missing"))?;
            let ty = var.ty()?;
            let fits = ty.dtype == wanted.dtype && ty.rank() == wanted.rank();
            ensure!(fits, Model, "input '{name}' must be {wanted}, not {ty}");
            for (own, size) in wanted.shape.iter().zip(ty.shape) {
                if let Some(symbol) = own.as_symbol() {
                    self.sizes.entry(symbol.clone()).or_insert(size);
                }
            }
            arguments.push(self.trace.value(&var)?);
        }
        let fitted = graph.inputs().iter().zip(arguments).map(|(input, argument)| {
            let ty = &graph[input.value].ty;
            let (shape, complaint) = (self.ty(ty).shape, format!("'{}' must be {ty}", input.name));
            self.trace.builder().conform(argument, &shape, &complaint)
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

    fn rename(&self, op: &mut Op) {
        match op {
            Op::Weight { name, .. } => *name = join(&self.weights, name).into(),
            Op::Control(control, _) => *control = control.map(|f| join(&self.functions, f).into()),
            _ => {}
        }
    }

    fn require(&mut self, guards: Option<&Vec<&Guard>>) -> Result<()> {
        guards.into_iter().flatten().try_for_each(|&guard| {
            let mut copy = guard.clone();
            copy.condition.left = self.size(&guard.condition.left);
            copy.condition.right = self.size(&guard.condition.right);
            self.trace.builder().guard(copy).map_err(|error| error.at(&guard.origin))
        })
    }

    /// A new symbol of the trace for one of the graph.
    fn bind(&mut self, symbol: &Arc<str>) -> Arc<str> {
        let fresh = self.trace.builder().fresh_symbol();
        self.sizes.insert(symbol.clone(), Size::symbol(&fresh));
        fresh
    }

    fn node(&mut self, node: &Node, operands: &[Value]) -> Result<Value> {
        let mut op = node.op.clone();
        self.rename(&mut op);
        op.sizes_mut().into_iter().for_each(|size| *size = self.size(size));
        match op {
            Op::Weight { name, tensor, trainable, lineage, .. } => {
                self.trace.scope().weight(name, tensor, trainable, lineage)
            }
            Op::Control(control, results) => self.control(node, control, &results, operands),
            Op::Measure(symbols) => {
                let symbols = symbols.iter().map(|symbol| self.bind(symbol)).collect();
                self.trace.builder().add(Op::Measure(symbols), operands)
            }
            op => {
                // Inference may spell a size otherwise than substitution does.
                let (shape, b) = (self.ty(&node.ty).shape, self.trace.builder());
                let value = b.add(op, operands)?;
                b.conform(value, &shape, "a size differs from that in the called graph")
            }
        }
    }

    /// The graph's functions inherit its symbols by name. So its control node goes into a function of
    /// its own, where an empty input for each symbol gives it its value.
    fn control(
        &mut self,
        node: &Node,
        control: Control,
        results: &[TensorType],
        operands: &[Value],
    ) -> Result<Value> {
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

        let (mut wrapper, mut arguments) = (Builder::new(), Vec::new());
        wrapper.set_origin(node.origin.clone());
        for (symbol, size) in self.sizes.iter().filter(|(symbol, _)| needed.contains(*symbol)) {
            let ty = TensorType::new(DType::Bool, [Size::ZERO, Size::symbol(symbol)]);
            wrapper.input(&format!("size{}", arguments.len()), ty, None)?;
            let nothing = Scalar::from_int(DType::Bool, 0);
            arguments.push(self.trace.builder().full(&[Size::ZERO, size.clone()], nothing)?);
        }
        arguments.extend(operands);
        let inputs = types
            .enumerate()
            .map(|(at, ty)| wrapper.input(&format!("operand{at}"), ty.clone(), None));
        let inputs: Vec<Value> = inputs.collect::<Result<_>>()?;
        for (at, value) in
            wrapper.control(control, &inputs, results.into())?.into_iter().enumerate()
        {
            wrapper.output(&format!("result{at}"), value)?;
        }

        for symbol in node.op.binds() {
            if !self.sizes.contains_key(symbol) {
                self.bind(symbol);
            }
        }
        let results = results.iter().map(|ty| self.ty(ty)).collect();
        let name = self.trace.function_name("control");
        self.trace.builder().define(&name, wrapper.finish_function()?)?;
        self.trace.builder().add(Op::Control(Control::Call(name), results), &arguments)
    }
}
