//! Importing the initializers and nodes of a graph, in a scope of names.

use std::cell::RefMut;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Key;
use tenfuse_ir::{Builder, Graph, Op, Origin, Port, Result, Tensor, ensure, error, limits};
use tenfuse_ops::bits::split_pairs;

use crate::call::{Attributes, Call};
use crate::custom::{self, Operators};
use crate::external::ExternalData;
use crate::fold::{Assumed, Folder, Presumed};
use crate::function::Functions;
use crate::inputs::{Input, declared_shape};
use crate::item::{Item, Narrow, truth};
use crate::lineage::Lineages;
use crate::operator::{is_control, operator, origin};
use crate::phase::Spectra;
use crate::{ops, order, proto, tensor};

/// Values with their names.
pub(crate) type Named<'a> = Vec<(&'a str, Item)>;

pub(crate) struct Importer<'a> {
    /// The function being built, what is known in it, and the names in scope.
    pub builder: Builder,
    pub folder: Folder,
    pub values: FxHashMap<&'a str, Item>,
    pub opset: i64,
    /// How many loops enclose the node being imported.
    pub loops: usize,
    /// How many nodes have been made so far, in every function and every attempt at one.
    pub spent: usize,
    /// The attributes of the model's function that is being imported.
    pub passed: Attributes<'a>,
    pub functions: Functions<'a>,
    pub lineages: Lineages<'a>,
    pub external: &'a mut ExternalData,
    pub custom: &'a Operators,
}

/// Whether an initializer is a table of 4-bit integers that only has its rows looked up. It then
/// stays as it is in the file, and the compiler decodes just those rows.
fn stays_in_pairs(graph: &proto::Graph, tensor: &proto::Tensor) -> bool {
    let is_table_of = |operator: &str| {
        let reads = |node: &proto::Node| node.input.first() == Some(&tensor.name);
        graph.node.iter().any(|node| node.op_type == operator && reads(node))
    };
    tensor::nibble_holder(tensor.data_type.into()).is_some()
        && matches!(tensor.dims[..], [rows, depth] if rows > 1 && depth > 2 && depth % 2 == 0)
        && is_table_of("GatherBlockQuantized")
        && !is_table_of("DequantizeLinear")
        && graph.input.iter().all(|input| input.name != tensor.name)
}

pub(crate) fn initializers<'a>(
    graph: &'a proto::Graph,
    external: &mut ExternalData,
) -> Result<FxHashMap<&'a str, Tensor>> {
    let (mut initializers, mut forms) = (FxHashMap::default(), FxHashMap::default());
    let mut sparse = graph.sparse_initializer.iter();
    ensure!(
        sparse.clone().all(|x| x.values.is_some()),
        Model,
        "a sparse initializer has no values"
    );
    for (at, stored @ proto::Tensor { name, data_type, dims, .. }) in graph.stored().enumerate() {
        let tensor = match (at >= graph.initializer.len()).then(|| sparse.next()).flatten() {
            Some(own) => crate::sparse::dense(own, external),
            None if stays_in_pairs(graph, stored) => tensor::pairs(stored, external),
            None => tensor::initializer(stored, external),
        };
        let tensor = tensor.map_err(|error| error.at(format_args!("initializer '{name}'")))?;
        // As in ONNX Runtime, the last of those with one name counts.
        let form = (data_type, tensor::nibble_holder((*data_type).into()).map(|_| dims));
        let agrees = forms.insert(name, form).is_none_or(|earlier| earlier == form);
        ensure!(agrees, Model, "two initializers of different types are '{name}'");
        initializers.insert(name.as_str(), tensor);
    }
    Ok(initializers)
}

impl<'a> Importer<'a> {
    /// Counts nodes towards the limit.
    pub fn spend(&mut self, nodes: usize) -> Result<()> {
        self.spent += nodes;
        limits::check_nodes(self.spent)
    }

    fn presumed(&self) -> RefMut<'_, Presumed> {
        self.folder.presumptions.made.borrow_mut()
    }

    /// Adds the model's inputs. `ports` has the type of each in this import, unless it is absent.
    pub fn inputs(&mut self, declared: &'a [Input], ports: &[Port]) -> Result<()> {
        let mut ports = ports.iter().peekable();
        for Input { port: Port { name, ty: usual, .. }, default, is_optional, .. } in declared {
            let b = &mut self.builder;
            b.set_origin(Origin::new(name, "Input"));
            let value = ports.next_if(|port| port.name == *name).map(|Port { ty, .. }| {
                let default = default.clone().filter(|_| ty.rank() == usual.rank());
                b.input_with(name, ty.clone(), default, self.lineages.get(name))
            });
            self.values.insert(
                name,
                match value.transpose()?.map(Item::Tensor) {
                    Some(item) if !is_optional => item,
                    item => Item::Optional(truth(b, item.is_some()), item.map(Box::new)),
                },
            );
        }
        Ok(())
    }

    /// Lets the names of the inputs that are keys stand for their values.
    pub fn assume(&mut self, assumed: &Assumed) -> Result<()> {
        for (key, tensor) in assumed.iter() {
            let Key::Input(name) = key else { continue };
            self.builder.set_origin(Origin::new(name, "Input"));
            let constant = self.builder.add(Op::Constant(tensor.clone()), &[])?;
            match self.values.get_mut(name.as_str()) {
                Some(Item::Optional(_, Some(inner))) => **inner = Item::Tensor(constant),
                Some(item) => *item = Item::Tensor(constant),
                None => {}
            }
        }
        Ok(())
    }

    /// Adds the outermost graph's initializers, nodes and outputs.
    pub fn outputs(
        &mut self,
        graph: &'a proto::Graph,
        initializers: FxHashMap<&str, Tensor>,
    ) -> Result<()> {
        let items = self.body(graph, initializers)?;
        for (output @ proto::ValueInfo { name, .. }, item) in graph.output.iter().zip(items) {
            let checks = self.presumed().checks;
            let added = self.output(output, item);
            added.map_err(|error| error.at(format_args!("output '{name}'")))?;
            self.presumed().follow(checks, std::iter::empty(), std::slice::from_ref(name));
        }
        Ok(())
    }

    fn output(&mut self, output: &proto::ValueInfo, mut item: Item) -> Result<()> {
        let (b, name) = (&mut self.builder, &output.name);
        b.set_origin(Origin::new(name, "Output"));
        if let Item::Optional(present, inner) = item {
            item = ops::required_element(b, &mut self.folder, present, inner)?;
        }
        let Item::Ranked(ranked) = item else { return b.output(name, item.tensor()?) };
        let usual = declared_shape(output).map(<[_]>::len);
        if let Some(value) = ranked.presumed(b, &mut self.folder, usual)? {
            return b.output(name, value);
        }
        if b.outputs().iter().all(|earlier| earlier.name != *name) {
            let [elements, shape] = ranked.flattened(b, &mut self.folder)?;
            b.output(name, elements)?;
            b.output(&Graph::shape_output(name), shape)?;
        }
        Ok(())
    }

    /// Imports a subgraph in a scope of its own, and gives its outputs.
    pub fn subgraph(
        &mut self,
        graph: &'a proto::Graph,
        arguments: Vec<Item>,
        captured: Named<'a>,
    ) -> Result<Vec<Item>> {
        self.spend(graph.bulk())?;
        let initializers = initializers(graph, self.external)?;
        let names = graph.input.iter().map(|input| input.name.as_str());
        let names: Vec<&str> = names.filter(|name| !initializers.contains_key(name)).collect();
        let (takes, given) = (names.len(), arguments.len());
        ensure!(takes == given, Model, "a subgraph takes {takes} inputs but is given {given}");
        let own = FxHashSet::from_iter(order::captured(graph));
        let scope = captured
            .into_iter()
            .filter(|(name, _)| own.contains(name))
            .chain(names.into_iter().zip(arguments));
        let (outer, origin) =
            (std::mem::replace(&mut self.values, scope.collect()), self.builder.origin().clone());
        let outputs = self.body(graph, initializers);
        self.values = outer;
        self.builder.set_origin(origin);
        outputs
    }

    /// Adds the initializers and the nodes, and gives the outputs.
    fn body(
        &mut self,
        graph: &'a proto::Graph,
        initializers: FxHashMap<&str, Tensor>,
    ) -> Result<Vec<Item>> {
        self.stored(graph, initializers)?;
        self.nodes(&graph.node, &[])?;
        graph.output.iter().map(|output| self.result(&output.name)).collect()
    }

    /// Adds initializers as weights and constants.
    pub fn stored(
        &mut self,
        graph: &'a proto::Graph,
        mut initializers: FxHashMap<&str, Tensor>,
    ) -> Result<()> {
        for initializer @ proto::Tensor { name, data_type, .. } in graph.stored() {
            let Some(tensor) = initializers.remove(name.as_str()) else { continue };
            let narrow = Narrow::of((*data_type).into());
            let op = match tensor.dtype().is_float() && narrow.is_none() {
                true => self.lineages.weight(name, tensor),
                false => Op::Constant(tensor),
            };
            self.builder.set_origin(Origin::new(name, "Initializer"));
            let value = self.builder.add(op, &[]);
            let value = value.map_err(|error| error.at(format_args!("initializer '{name}'")))?;
            let value = match tensor::nibble_holder((*data_type).into()) {
                Some(dtype) if stays_in_pairs(graph, initializer) => {
                    split_pairs(&mut self.builder, value, dtype)?
                }
                _ => value,
            };
            self.values.insert(name, Item::holding(value, narrow));
        }
        Ok(())
    }

    /// Adds nodes. They may name `optional` values that are not in scope, which are then absent.
    pub fn nodes(&mut self, nodes: &'a [proto::Node], optional: &[String]) -> Result<()> {
        let optional: FxHashSet<&str> = optional.iter().map(String::as_str).collect();
        let is_given = |name: &str| self.values.contains_key(name) || optional.contains(name);
        let mut spectra = Spectra::default();
        for node in order::sorted(nodes, is_given)? {
            self.builder.set_origin(origin(node));
            let (spent, made) = (self.spent, self.builder.nodes().len());
            let checks = self.presumed().checks;
            self.node(node).map_err(|error| error.at(origin(node)))?;
            self.presumed().follow(checks, order::reads(node), &node.output);
            spectra.follow(self, node).map_err(|error| error.at(origin(node)))?;
            // Those of a function or a subgraph have been counted already.
            let own = (self.builder.nodes().len() - made).saturating_sub(self.spent - spent);
            self.spend(own.max(node.bulk()))?;
        }
        Ok(())
    }

    pub fn result(&self, name: &str) -> Result<Item> {
        let item = self.values.get(name).cloned();
        item.ok_or_else(|| error!(Model, "nothing provides the output '{name}'"))
    }

    pub fn call(&mut self, node: &'a proto::Node) -> (&mut Builder, Call<'_, 'a>) {
        let operand = |name: &String| self.values.get(name.as_str()).filter(|_| !name.is_empty());
        let operands = node.input.iter().map(|name| operand(name).cloned()).collect();
        let attributes = self.attributes(node);
        let shared = (&mut self.folder, &mut *self.external);
        (&mut self.builder, Call::new(node, self.opset, operands, attributes, shared))
    }

    fn node(&mut self, node: &'a proto::Node) -> Result<()> {
        for (name, item) in node.output.iter().zip(self.results(node)?) {
            if let Some(item) = item {
                self.spend(item.bulk())?;
                let item = item.map(&mut |value| self.folder.simplify(&mut self.builder, value))?;
                self.values.insert(name, item);
            }
        }
        Ok(())
    }

    /// Adds a node whose operands have one rank each, or that only passes them on.
    pub fn plain_results(&mut self, node: &'a proto::Node) -> Result<Vec<Option<Item>>> {
        let (function, meaning) = (self.functions.find(node), self.custom.find(node));
        let is_defined = function.is_some() || meaning.is_some();
        if is_defined || is_control(&node.op_type) {
            let results = match (function, meaning) {
                (Some(function), _) => self.inline(node, function)?,
                (_, Some(meaning)) => {
                    let (b, mut call) = self.call(node);
                    custom::import(b, &mut call, &meaning)?.into_iter().map(Item::Tensor).collect()
                }
                _ => self.control(node)?,
            };
            let (gives, listed) = (results.len(), node.output.len());
            ensure!(gives >= listed, Model, "it gives {gives} results, not {listed}");
            Ok(results.into_iter().map(Some).collect())
        } else {
            let (b, mut call) = self.call(node);
            let first = ops::import(&operator(node), b, &mut call)?;
            call.finish(first)
        }
    }
}
