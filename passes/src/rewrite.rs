//! The machinery of graph passes. A pass copies a graph, node by node, and may build something else
//! in place of any node; so each takes linear time and leaves no dead node of its input behind.

use cranelift_entity::SecondaryMap;
use cranelift_entity::packed_option::PackedOption;
use smallvec::SmallVec;
use tenfuse_ir::{Builder, Graph, Node, Op, Result, Value, ensure};

/// The node of the old graph that a rule is asked about.
pub struct Site<'a> {
    /// The node's value in the old graph.
    pub value: Value,
    /// The node.
    pub node: &'a Node,
    /// Its operands, in the new graph.
    pub inputs: &'a [Value],
    copies: &'a SecondaryMap<Value, PackedOption<Value>>,
}

impl Site<'_> {
    /// What a value that this node depends on has become in the new graph.
    pub fn copy_of(&self, old: Value) -> Value {
        self.copies[old].expect("a live node's ancestors are copied before it")
    }
}

/// Copies the live nodes of `graph`, except where `rule` gives a value of the same type instead.
pub fn rewrite(
    graph: &Graph,
    rule: impl FnMut(&mut Builder, &Site<'_>) -> Result<Option<Value>>,
) -> Result<Graph> {
    rewrite_into(Builder::like(graph)?, graph, rule)
}

/// As [`rewrite`], with a builder that is [`Builder::like`] the graph and may have been added to.
pub(crate) fn rewrite_into(
    mut b: Builder,
    graph: &Graph,
    mut rule: impl FnMut(&mut Builder, &Site<'_>) -> Result<Option<Value>>,
) -> Result<Graph> {
    let mut copies = SecondaryMap::<Value, PackedOption<Value>>::with_capacity(graph.nodes().len());
    for (old, new) in graph.inputs().iter().zip(b.inputs()) {
        copies[old.value] = new.value.into();
    }
    let live = graph.live();
    for (value, node) in graph.nodes() {
        if !live[value] || matches!(node.op, Op::Input(_)) {
            continue;
        }
        let inputs: SmallVec<[Value; 4]> =
            node.inputs.iter().map(|&i| copies[i].unwrap()).collect();
        b.set_origin(node.origin.clone());
        let site = Site { value, node, inputs: &inputs, copies: &copies };
        let copy = match rule(&mut b, &site).map_err(|error| error.at(&node.origin))? {
            Some(copy) => copy,
            None => b.copy(node, &inputs),
        };
        let (before, after) = (&node.ty, &b[copy].ty);
        ensure!(before == after, Internal, "{}: {before} became {after}", node.origin);
        copies[value] = copy.into();
    }
    for output in graph.outputs() {
        b.output(&output.name, copies[output.value].unwrap())?;
    }
    b.finish_function()
}

/// How many live nodes and outputs read each value. A node that reads it twice counts once.
pub(crate) fn users(graph: &Graph) -> SecondaryMap<Value, u32> {
    let mut users = SecondaryMap::with_capacity(graph.nodes().len());
    graph.outputs().iter().for_each(|output| users[output.value] += 1);
    for (value, node) in graph.nodes().rev() {
        if users[value] > 0 || node.op.is_barrier() {
            distinct(&node.inputs).for_each(|input| users[input] += 1);
        }
    }
    users
}

/// The values, without those that repeat their neighbour.
pub(crate) fn distinct(values: &[Value]) -> impl Iterator<Item = Value> {
    values.chunk_by(|a, b| a == b).map(|run| run[0])
}
