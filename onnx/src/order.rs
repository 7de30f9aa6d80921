//! Putting nodes after those whose results they read.

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::{Result, bail, ensure};

use crate::operator::origin;
use crate::proto::{Graph, Node};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unseen,
    /// Waiting for the nodes that give its operands.
    Open,
    Placed,
}

/// The names that a node reads, those in its subgraphs included.
pub(crate) fn reads(node: &Node) -> impl Iterator<Item = &str> {
    let graphs = node.attribute.iter().filter_map(|attribute| attribute.g.as_deref());
    node.input.iter().map(String::as_str).chain(graphs.flat_map(captured))
}

/// The names that a subgraph reads from the graphs around it.
pub(crate) fn captured(graph: &Graph) -> Vec<&str> {
    let given = graph.input.iter().map(|input| &input.name).chain(graph.stored().map(|t| &t.name));
    let defined = given.chain(graph.node.iter().flat_map(|node| &node.output));
    let mut seen: FxHashSet<&str> = defined.map(String::as_str).chain([""]).collect();
    let read =
        graph.node.iter().flat_map(reads).chain(graph.output.iter().map(|output| &*output.name));
    read.filter(|name| seen.insert(name)).collect()
}

/// The nodes in an order to import them in, which is their own if that is valid. `is_given` tells
/// the names of inputs and initializers.
pub(crate) fn sorted(nodes: &[Node], is_given: impl Fn(&str) -> bool) -> Result<Vec<&Node>> {
    let mut producers = FxHashMap::with_capacity_and_hasher(nodes.len(), Default::default());
    for (index, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            let fresh = !is_given(name) && producers.insert(name.as_str(), index).is_none();
            ensure!(fresh, Model, "{}: the value '{name}' is defined twice", origin(node));
        }
    }
    let mut states = vec![State::Unseen; nodes.len()];
    let mut order = Vec::with_capacity(nodes.len());
    let mut stack = Vec::new();
    for root in 0..nodes.len() {
        if states[root] == State::Unseen {
            stack.push((root, reads(&nodes[root])));
        }
        while let Some((index, operands)) = stack.last_mut() {
            let node = &nodes[*index];
            states[*index] = State::Open;
            let Some(name) = operands.next() else {
                states[*index] = State::Placed;
                order.push(node);
                stack.pop();
                continue;
            };
            match producers.get(name).map(|&producer| (producer, states[producer])) {
                Some((producer, State::Unseen)) => {
                    stack.push((producer, reads(&nodes[producer])));
                }
                Some((_, State::Open)) => {
                    bail!(Model, "{}: the graph has a cycle through '{name}'", origin(node))
                }
                Some((_, State::Placed)) => {}
                None => ensure!(
                    name.is_empty() || is_given(name),
                    Model,
                    "{}: no input, initializer or node provides '{name}'",
                    origin(node)
                ),
            }
        }
    }
    Ok(order)
}
