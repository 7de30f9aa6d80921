//! Using what the guards establish to give equal sizes one spelling.

use rustc_hash::FxHashMap;
use tenfuse_ir::{Atom, Builder, Condition, Graph, Op, Relation, Result, Size, Value, unlisted};

/// Replaces a size by a simpler one that it equals on every call that passes the guards. That
/// takes run-time broadcasts out of the kernels, and lets patterns match.
///
/// ```text
/// check n <= 512;               slice table to min(512, n)      =>   slice table to n
/// check broadcast(a, b) == a;   broadcast x to broadcast(a, b)  =>   broadcast x to a
/// ```
pub(crate) fn equal_sizes(graph: &Graph) -> Result<Graph> {
    let facts: FxHashMap<Atom, Size> =
        graph.guards().iter().filter_map(|guard| fact(&guard.condition)).collect();
    if facts.is_empty() {
        return Ok(graph.clone());
    }
    // Two sizes that were written alike may simplify differently, and then no longer be known to
    // match. If the rewrite fails for that reason, the original graph is still right, and is kept.
    Ok(respell(graph, &facts).unwrap_or_else(|_| graph.clone()))
}

#[deny(clippy::wildcard_enum_match_arm)]
fn fact(Condition { left, relation, right, .. }: &Condition) -> Option<(Atom, Size)> {
    match relation {
        Relation::AtMost => Some((left.minimum(right).as_atom()?.clone(), left.clone()))
            .filter(|(atom, _)| matches!(atom, Atom::Min(..)) && right.as_const().is_some()),
        Relation::Equal => [(left, right), (right, left)].into_iter().find_map(|(size, other)| {
            let atom = size.as_atom()?;
            atom.operands().any(|operand| operand == other).then(|| (atom.clone(), other.clone()))
        }),
        Relation::Broadcasts => None,
        other => unlisted(other),
    }
}

fn respell(graph: &Graph, facts: &FxHashMap<Atom, Size>) -> Result<Graph> {
    let mut b = Builder::like(graph)?;
    let inputs = graph.inputs().iter().zip(b.inputs());
    let mut copies: FxHashMap<Value, Value> =
        inputs.map(|(old, new)| (old.value, new.value)).collect();
    for (value, node) in graph.nodes().filter(|(_, node)| !matches!(node.op, Op::Input(_))) {
        let inputs: Vec<Value> = node.inputs.iter().map(|input| copies[input]).collect();
        let mut op = node.op.clone();
        for size in op.sizes_mut() {
            *size = size.substitute(&mut |atom| facts.get(atom).cloned());
        }
        b.set_origin(node.origin.clone());
        let untouched = op == node.op
            && node.inputs.iter().zip(&inputs).all(|(&old, &new)| graph[old].ty == b[new].ty);
        copies.insert(value, if untouched { b.copy(node, &inputs) } else { b.add(op, &inputs)? });
    }
    graph.outputs().iter().try_for_each(|output| b.output(&output.name, copies[&output.value]))?;
    b.finish_function()
}
