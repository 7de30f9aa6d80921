//! Operators with subgraphs: branches, loops, and the regions of `no_grad` and autocast.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tenfuse_ir::graph::Control;
use tenfuse_ir::{
    Atom, Builder, Composite, DType, Op, Result, Size, TensorType, Value, bail, ensure, error,
};
use tenfuse_ops::gradients::straight_through;
use tenfuse_ops::single;

use crate::argument::Arg;
use crate::import::{Importer, Item, operator};
use crate::schema::{Argument, Graph, Node};

pub(crate) fn exists(operator: &str) -> bool {
    let names = ["cond", "while_loop", "wrap_with_set_grad_enabled", "wrap_with_autocast"];
    operator.strip_prefix("higher_order.").is_some_and(|name| names.contains(&name))
}

/// The subgraphs of a node.
pub(crate) fn subgraphs(node: &Node) -> impl Iterator<Item = &Graph> {
    node.inputs.iter().filter_map(|input| match &input.arg {
        Argument::Graph(subgraph) => Some(&subgraph.graph),
        _ => None,
    })
}

/// A tensor, or a number as one.
fn as_tensor(b: &mut Builder, arg: &Arg<'_>) -> Result<Value> {
    arg.to(b, arg.dtype(b)?)
}

/// The tensors among some arguments, and the numbers that depend on data.
fn values(arguments: &[Arg<'_>]) -> Vec<Value> {
    let value = |arg: &Arg<'_>| match *arg {
        Arg::Tensor(value) | Arg::Complex(value) | Arg::Number(value) => Some(value),
        _ => None,
    };
    arguments.iter().filter_map(value).collect()
}

/// Gives a function an input for each of the [`values`], and returns the arguments as it sees them.
fn passed<'a>(outer: &Builder, inner: &mut Builder, arguments: &[Arg<'a>]) -> Result<Vec<Arg<'a>>> {
    let mut pass = |x: Value| {
        inner.input(&format!("argument{}", inner.inputs().len()), outer[x].ty.clone(), None)
    };
    let each = arguments.iter().map(|arg| match *arg {
        Arg::Tensor(value) => pass(value).map(Arg::Tensor),
        Arg::Complex(value) => pass(value).map(Arg::Complex),
        Arg::Number(value) => pass(value).map(Arg::Number),
        _ => Ok(arg.clone()),
    });
    each.collect()
}

impl<'a> Importer<'a> {
    pub(crate) fn control(&mut self, node: &'a Node, names: &[Option<&'a str>]) -> Result<()> {
        if operator(node).contains("wrap_with") {
            return self.region(node, names);
        }
        let arguments = node.inputs.iter().map(|input| self.argument(&input.arg));
        let results = match &arguments.collect::<Result<Vec<_>>>()?[..] {
            [condition, Arg::Graph(then), Arg::Graph(otherwise), Arg::List(operands)] => {
                self.branch(condition, [then, otherwise], operands)?
            }
            [Arg::Graph(condition), Arg::Graph(body), Arg::List(carried), Arg::List(fixed)] => {
                self.repeat([condition, body], carried, fixed)?
            }
            _ => bail!(Unsupported, "its arguments are not supported"),
        };
        ensure!(results.len() >= names.len(), Model, "it has too many results");
        for (name, value) in names.iter().zip(results).filter_map(|(name, x)| Some(((*name)?, x))) {
            if self.meta(name).is_some() {
                let value = self.as_recorded(name, value)?;
                self.define(name, value);
            } else {
                self.items.insert(name, Item::Other(Arg::Number(value)));
            }
        }
        Ok(())
    }

    /// Imports a subgraph in place. It shares the memory, so that it can update its operands. The types
    /// that its nodes record already show what autocast has done.
    fn region(&mut self, node: &'a Node, names: &[Option<&'a str>]) -> Result<()> {
        let mut inputs = node.inputs.iter().map(|input| &input.arg);
        let graph =
            inputs.find_map(|arg| if let Argument::Graph(x) = arg { Some(&x.graph) } else { None });
        let graph = graph.ok_or_else(|| error!(Model, "it has no subgraph"))?;
        let mut items = FxHashMap::default();
        for (own, given) in graph.inputs.iter().zip(inputs) {
            let item = self.item_of(given)?;
            items.extend(own.names().into_iter().flatten().map(|name| (name, item.clone())));
        }
        let stops = matches!(node.inputs[0].arg, Argument::Bool(false));
        let mut before = BTreeMap::new();
        for item in items.values().filter(|_| stops) {
            if let Item::Tensor(view) = item {
                let mut whole = self.memory.whole(view).0;
                before.insert(view.storage, (self.memory.read(&mut self.b, &mut whole)?, whole));
            }
        }
        let outer = (
            std::mem::replace(&mut self.graph, graph),
            std::mem::replace(&mut self.items, items),
            self.refused.take(),
        );
        let results =
            self.nodes().and_then(|()| graph.outputs.iter().map(|x| self.item_of(x)).collect());
        (self.graph, self.items, self.refused) = outer;
        let results: Vec<Item<'a>> = results?;
        // Autograd does not see an update under `no_grad`, so the gradient goes to the old value.
        let mut updated = Vec::new();
        for (storage, (old, mut whole)) in before {
            let new = self.memory.read(&mut self.b, &mut whole)?;
            if new != old {
                let new = match self.b[old].op {
                    Op::Input(_) | Op::Composite(Composite::StopGradient) => {
                        self.b.composite(Composite::StopGradient, &[new])?
                    }
                    _ => straight_through(&mut self.b, old, new)?,
                };
                self.memory.write(&mut self.b, &mut whole, new)?;
                updated.push(storage);
            }
        }
        for (name, mut item) in
            names.iter().zip(results).filter_map(|(name, x)| Some(((*name)?, x)))
        {
            if let (Item::Tensor(view), true) = (&mut item, stops)
                && !updated.contains(&view.storage)
            {
                let value = self.memory.read(&mut self.b, view)?;
                let value = self.b.composite(Composite::StopGradient, &[value])?;
                *view = self.memory.view(&self.b, view, value);
            }
            self.items.insert(name, item);
        }
        Ok(())
    }

    fn item_of(&mut self, argument: &'a Argument) -> Result<Item<'a>> {
        match argument.names()[..] {
            [Some(name)] => self.item(name),
            _ => self.argument(argument).map(Item::Other),
        }
    }

    /// Adds a subgraph that changes none of its arguments to a builder, and gives its results.
    fn apply(
        &self,
        b: &mut Builder,
        graph: &'a Graph,
        arguments: &[Arg<'a>],
    ) -> Result<Vec<Value>> {
        let (takes, given) = (graph.inputs.len(), arguments.len());
        ensure!(takes == given, Model, "a subgraph takes {takes} inputs but is given {given}");
        let origin = b.origin().clone();
        let mut inner = Self::new(std::mem::take(b), graph, self.sizes.clone());
        let results = inner.body(arguments);
        *b = inner.b;
        b.set_origin(origin);
        results
    }

    fn body(&mut self, arguments: &[Arg<'a>]) -> Result<Vec<Value>> {
        let mut views = Vec::new();
        for (own, given) in self.graph.inputs.iter().zip(arguments) {
            let Some(&Some(name)) = own.names().first() else { continue };
            if let Arg::Tensor(value) = *given {
                let value = self.as_recorded(name, value)?;
                views.push(self.define(name, value));
            } else {
                self.items.insert(name, Item::Other(given.clone()));
            }
        }
        self.nodes()?;
        let is_pure = !views.iter().any(|view| self.memory.is_written(view));
        ensure!(is_pure, Unsupported, "a branch or a loop updates its operand in place");
        let results = self.graph.outputs.iter().map(|output| {
            let result = self.argument(output)?;
            as_tensor(&mut self.b, &result)
        });
        results.collect()
    }

    fn branch(
        &mut self,
        condition: &Arg<'a>,
        graphs: [&'a Graph; 2],
        operands: &[Arg<'a>],
    ) -> Result<Vec<Value>> {
        let condition = condition.to(&mut self.b, DType::Bool)?;
        let condition = single(&mut self.b, condition)?;
        let (mut functions, mut types) = (Vec::new(), Vec::<Vec<TensorType>>::new());
        for (role, graph) in ["then", "else"].into_iter().zip(graphs) {
            let mut inner = self.b.function();
            let arguments = passed(&self.b, &mut inner, operands)?;
            let results = self.apply(&mut inner, graph, &arguments)?;
            types.push(results.iter().map(|&x| inner[x].ty.clone()).collect());
            functions.push(self.b.close(role, inner, &results)?);
        }
        let (mut results, known) = (types.swap_remove(0), self.b.symbols());
        for (ty, other) in results.iter_mut().zip(&types[0]) {
            for (size, other) in ty.shape.iter_mut().zip(&other.shape) {
                let is_local = |atom: &Atom| matches!(atom, Atom::Symbol(x) if !known.contains(x));
                if size != other || size.any(&mut |atom| is_local(atom)) {
                    *size = Size::symbol(&self.b.fresh_symbol());
                }
            }
        }
        let control = Control::If(functions.remove(0), functions.remove(0));
        self.b.control(control, &[vec![condition], values(operands)].concat(), results)
    }

    fn repeat(
        &mut self,
        [test, body]: [&'a Graph; 2],
        carried: &[Arg<'a>],
        fixed: &[Arg<'a>],
    ) -> Result<Vec<Value>> {
        // An integer that is carried changes, so it is data.
        let mut arguments = Vec::new();
        for arg in carried {
            let value = as_tensor(&mut self.b, arg)?;
            arguments.push(if let Arg::Tensor(_) = arg {
                Arg::Tensor(value)
            } else {
                Arg::Number(value)
            });
        }
        arguments.extend_from_slice(fixed);
        let goes_on = |this: &Self, b: &mut Builder, arguments: &[Arg<'a>]| {
            let results = this.apply(b, test, arguments)?;
            let result =
                results.first().ok_or_else(|| error!(Model, "the condition gives nothing"))?;
            single(b, *result)
        };
        let mut outer = std::mem::take(&mut self.b);
        let entered = goes_on(self, &mut outer, &arguments);
        self.b = outer;
        let (entered, mut inner) = (entered?, self.b.function());
        let mut own = passed(&self.b, &mut inner, &arguments)?;
        let mut results = self.apply(&mut inner, body, &own)?;
        ensure!(
            results.len() == carried.len(),
            Model,
            "the body does not give back what it carries"
        );
        for (arg, result) in own.iter_mut().zip(&mut results) {
            if let Arg::Tensor(value) | Arg::Number(value) = arg {
                let shape = inner.shape(*value).to_vec();
                *result =
                    inner.conform(*result, &shape, "a loop changes the shape of its state")?;
                *value = *result;
            }
        }
        results.insert(0, goes_on(self, &mut inner, &own)?);
        let types =
            values(&arguments[..carried.len()]).into_iter().map(|x| self.b[x].ty.clone()).collect();
        let control =
            Control::Loop { body: self.b.close("body", inner, &results)?, carried: carried.len() };
        self.b.control(control, &[vec![entered], values(&arguments)].concat(), types)
    }
}
