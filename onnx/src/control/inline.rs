//! Each use of a function that the model defines is imported in place, in a scope of its own.

use tenfuse_ir::{Result, ensure};

use crate::call::Attributes;
use crate::import::Importer;
use crate::item::Item;
use crate::operator::{opset, origin};
use crate::proto::{Function, Node};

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
        let opset = opset(&function.opset_import).unwrap_or(self.opset);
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
        self.builder.set_origin(origin(node));
        results
    }
}
