//! Functions that the model defines. Each use is imported in place, in a scope of its own.

use rustc_hash::FxHashMap;
use tenfuse_ir::limits::{self, FUNCTION_DEPTH};
use tenfuse_ir::{Result, bail, ensure, error};

use crate::import::{self, Importer};
use crate::item::Item;
use crate::proto::{Attribute, Function, Model, Node};

/// A function's domain, name and overload.
type Key<'a> = (&'a str, &'a str, &'a str);
/// Attributes under the names that they have in one use.
pub(crate) type Attributes<'a> = Vec<(&'a str, &'a Attribute)>;

pub(crate) struct Functions<'a>(FxHashMap<Key<'a>, &'a Function>);

/// What some nodes come to when the functions among them are expanded.
#[derive(Clone, Copy, Default)]
struct Extent {
    nodes: usize,
    depth: usize,
}

/// The functions that have been met, with `None` for those that are still being measured.
type Measured<'a> = FxHashMap<Key<'a>, Option<Extent>>;

impl<'a> Functions<'a> {
    pub fn of(model: &'a Model) -> Result<Self> {
        let mut functions = FxHashMap::default();
        for function @ Function { domain, name, overload, .. } in &model.functions {
            let fresh = functions.insert((&**domain, &**name, &**overload), function).is_none();
            ensure!(fresh, Model, "two functions are '{name}'");
        }
        Ok(Self(functions))
    }

    pub fn find(&self, node: &'a Node) -> Option<&'a Function> {
        self.0.get(&key(node)).copied()
    }

    /// The uses of operators among these nodes, in their subgraphs and in the functions that they
    /// reach. It refuses recursion, and expansion beyond the limits.
    pub fn operators(&self, nodes: &'a [Node]) -> Result<Vec<&'a Node>> {
        let mut operators = Vec::new();
        self.measure(nodes, 0, &mut Measured::default(), &mut operators)?;
        Ok(operators)
    }

    fn measure(
        &self,
        nodes: &'a [Node],
        depth: usize,
        measured: &mut Measured<'a>,
        operators: &mut Vec<&'a Node>,
    ) -> Result<Extent> {
        let too_deep = || {
            error!(
                Unsupported,
                "functions and subgraphs nest deeper than the limit of {FUNCTION_DEPTH}"
            )
        };
        if depth > FUNCTION_DEPTH {
            return Err(too_deep());
        }
        let mut total = Extent::default();
        for node in nodes {
            let mut parts = Vec::new();
            match (self.find(node), measured.get(&key(node))) {
                (None, _) => operators.push(node),
                (_, Some(Some(known))) => parts.push(*known),
                (_, Some(None)) => bail!(Model, "the function '{}' is recursive", node.op_type),
                (Some(function), None) => {
                    measured.insert(key(node), None);
                    parts.push(self.measure(&function.node, depth + 1, measured, operators)?);
                    measured.insert(key(node), Some(parts[0]));
                }
            }
            for graph in node.attribute.iter().filter_map(|attribute| attribute.g.as_deref()) {
                parts.push(self.measure(&graph.node, depth + 1, measured, operators)?);
            }
            total.nodes += node.bulk() + parts.iter().map(|part| part.nodes).sum::<usize>();
            total.depth = parts.iter().map(|part| part.depth + 1).fold(total.depth, usize::max);
            limits::check_nodes(total.nodes)?;
        }
        if total.depth > FUNCTION_DEPTH { Err(too_deep()) } else { Ok(total) }
    }
}

fn key(node: &Node) -> Key<'_> {
    (&node.domain, &node.op_type, &node.overload)
}

impl<'a> Importer<'a> {
    /// A node's attributes. One that refers to the enclosing function's is that one, or is absent.
    pub(crate) fn attributes(&self, node: &'a Node) -> Attributes<'a> {
        let resolved = node.attribute.iter().filter_map(|own| {
            let passed = || self.passed.iter().find(|(name, _)| *name == own.ref_attr_name);
            Some((&*own.name, if own.ref_attr_name.is_empty() { own } else { passed()?.1 }))
        });
        resolved.collect()
    }

    /// Imports one use of a function.
    pub(crate) fn inline(&mut self, node: &'a Node, function: &'a Function) -> Result<Vec<Item>> {
        let (takes, given) = (function.input.len(), node.input.len());
        ensure!(given <= takes, Model, "the function takes {takes} operands but is given {given}");
        self.spend(function.bulk())?;
        let mut passed = self.attributes(node);
        let defaults = function.attribute_proto.iter().map(|default| (&*default.name, default));
        for &(name, _) in &passed {
            let declared = function.attribute.iter().any(|own| own == name)
                || defaults.clone().any(|(own, _)| own == name);
            ensure!(declared, Model, "the function has no attribute '{name}'");
        }
        passed.extend(defaults);
        let has_graph = passed.iter().any(|(_, attribute)| attribute.g.is_some());
        ensure!(!has_graph, Unsupported, "a graph as a function's attribute is not supported");
        let opset = import::opset(&function.opset_import).unwrap_or(self.opset);
        let arguments = function.input.iter().zip(&node.input).filter_map(|(own, outer)| {
            Some((own.as_str(), self.values.get(outer.as_str()).filter(|_| !outer.is_empty())?))
        });
        let values = arguments.map(|(name, item)| (name, item.clone())).collect();

        let outer = (
            std::mem::replace(&mut self.values, values),
            std::mem::replace(&mut self.passed, passed),
            std::mem::replace(&mut self.opset, opset),
        );
        let results = self.nodes(&function.node, &function.input).and_then(|()| {
            function.output.iter().take(node.output.len()).map(|name| self.result(name)).collect()
        });
        (self.values, self.passed, self.opset) = outer;
        self.builder.set_origin(import::origin(node));
        results
    }
}
