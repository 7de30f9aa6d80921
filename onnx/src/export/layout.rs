//! Putting the nodes that are needed in order, and naming them and their values.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::Origin;

use super::net::{Attribute, Call, Id, Net, Source};

pub(super) struct Layout {
    /// For each block, its nodes, each after those that it reads.
    pub orders: Vec<Vec<usize>>,
    /// The initializers that are needed.
    pub stored: Vec<(Id, usize)>,
    pub node_names: FxHashMap<usize, String>,
    value_names: FxHashMap<usize, String>,
}

impl Layout {
    pub fn of(net: &mut Net) -> Self {
        give_outputs_nodes(net);
        let mut orders = vec![Vec::new(); net.blocks.len()];
        let inputs = net.blocks[0].inputs.iter().map(|port| port.id);
        let outside = inputs.chain(order(net, 0, &mut orders));
        let mut stored = Vec::from_iter(outside.filter_map(|id| match net.sources[id.index] {
            Source::Stored(position) => Some((id, position)),
            _ => None,
        }));
        stored.sort_unstable_by_key(|&(_, position)| Reverse(position));
        stored.dedup();
        let node_names = node_names(net, orders.concat());
        let value_names = value_names(net, &orders, &stored);
        Self { orders, stored, node_names, value_names }
    }

    pub fn name(&self, net: &Net, id: Id) -> &str {
        &self.value_names[&net.resolve(id).index]
    }
}

/// Adds an Identity for each output that no node of its own block gives to it alone.
fn give_outputs_nodes(net: &mut Net) {
    let mut taken = FxHashSet::default();
    for block in 0..net.blocks.len() {
        for position in 0..net.blocks[block].outputs.len() {
            let port = &net.blocks[block].outputs[position];
            let mut id = net.resolve(port.id);
            let is_own = match net.sources[id.index] {
                Source::Node(node) => {
                    let call = &net.nodes[node].call;
                    call.block == block && call.op != "Constant" && taken.insert(id)
                }
                _ => block == 0 && net.blocks[0].inputs.iter().any(|x| x.name == port.name),
            };
            if !is_own {
                let call = Call { block, op: "Identity", inputs: vec![id], attributes: Vec::new() };
                id = net.push(call, &[id.dtype], Origin::default())[0];
            }
            net.blocks[block].outputs[position].id = id;
        }
    }
}

/// Orders a block and those within it, and gives the values that they read from outside it.
fn order(net: &Net, block: usize, orders: &mut [Vec<usize>]) -> Vec<Id> {
    enum Step {
        Read(Id),
        Place(usize),
    }
    let (mut outside, mut seen) = (Vec::new(), FxHashSet::default());
    let outputs = net.blocks[block].outputs.iter().rev();
    let mut steps = Vec::from_iter(outputs.map(|port| Step::Read(port.id)));
    while let Some(step) = steps.pop() {
        let id = match step {
            Step::Read(id) => net.resolve(id),
            Step::Place(node) => {
                orders[block].push(node);
                continue;
            }
        };
        match net.sources[id.index] {
            Source::Node(node) if net.nodes[node].call.block == block => {
                if !seen.insert(node) {
                    continue;
                }
                let call = &net.nodes[node].call;
                steps.push(Step::Place(node));
                for (_, attribute) in &call.attributes {
                    if let &Attribute::Block(inner) = attribute {
                        steps.extend(order(net, inner, orders).into_iter().map(Step::Read));
                    }
                }
                steps.extend(call.inputs.iter().rev().copied().map(Step::Read));
            }
            _ => outside.push(id),
        }
    }
    outside
}

/// Hands out names that differ.
#[derive(Default)]
struct Names {
    /// Each with the last number that was tried after it.
    taken: FxHashMap<String, usize>,
}

impl Names {
    fn fresh(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_string();
        while self.taken.contains_key(&name) {
            let tried = self.taken.entry(wanted.into()).or_default();
            *tried += 1;
            name = format!("{wanted}_{tried}");
        }
        self.taken.insert(name.clone(), 0);
        name
    }
}

/// Of the nodes that stand for one source node, the most like it gets its name. The others' names
/// start with that.
fn node_names(net: &Net, mut nodes: Vec<usize>) -> FxHashMap<usize, String> {
    let source = |node: usize| net.nodes[node].origin.sources().first();
    nodes.sort_by_key(|&node| match net.nodes[node].call.op {
        op if source(node).is_some_and(|source| *source.op == *op) => 0,
        "Conv" | "MatMul" | "MatMulInteger" => 1,
        "Constant" => 3,
        _ => 2,
    });
    let mut names = Names::default();
    let name = |node: usize| {
        let op = net.nodes[node].call.op;
        let wanted = match source(node).map(|source| &*source.name) {
            None | Some("") => op.into(),
            Some(name) if names.taken.contains_key(name) => format!("{name}.{op}"),
            Some(name) => name.into(),
        };
        (node, names.fresh(&wanted))
    };
    nodes.into_iter().map(name).collect()
}

fn value_names(
    net: &Net,
    orders: &[Vec<usize>],
    stored: &[(Id, usize)],
) -> FxHashMap<usize, String> {
    let (mut names, mut given) = (Names::default(), FxHashMap::default());
    let mut name = |id: Id, wanted: &str| {
        given.entry(id.index).or_insert_with(|| names.fresh(wanted));
    };
    name(Id::ABSENT, "");
    let main = &net.blocks[0];
    main.inputs.iter().chain(&main.outputs).for_each(|port| name(port.id, &port.name));
    for is_recoded in [false, true] {
        let each = stored.iter().map(|&(id, position)| (id, &net.stored[position]));
        let each = each.filter(|(_, stored)| stored.recoding.is_some() == is_recoded);
        each.for_each(|(id, stored)| name(id, &stored.name));
    }
    let arguments = net.blocks.iter().flat_map(|block| &block.inputs).map(|port| port.id);
    let results = orders.iter().flatten().flat_map(|&node| &net.nodes[node].outputs);
    arguments.chain(results.copied()).for_each(|id| name(id, "value"));
    given
}
