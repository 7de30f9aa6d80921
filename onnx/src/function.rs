//! Functions that the model defines, and what they come to when they are expanded.

use rustc_hash::FxHashMap;
use tenfuse_ir::limits::{self, FUNCTION_DEPTH};
use tenfuse_ir::{Result, bail, ensure, error};

use crate::custom::Operators;
use crate::proto::{Function, Model, Node};

/// A function's domain, name and overload.
type Key<'a> = (&'a str, &'a str, &'a str);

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
    /// Those that the user gives a meaning are left out.
    pub fn of(model: &'a Model, custom: &Operators) -> Result<Self> {
        let mut functions = FxHashMap::default();
        for function @ Function { domain, name, overload, .. } in &model.functions {
            let fresh = functions.insert((&**domain, &**name, &**overload), function).is_none();
            ensure!(fresh, Model, "two functions are '{name}'");
        }
        functions.retain(|&(domain, name, _), _| custom.named(domain, name).is_none());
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
