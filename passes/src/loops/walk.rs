//! Rewriting each loop of a graph together with its body.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenfuse_ir::graph::Control;
use tenfuse_ir::{Builder, Graph, Node, Op, Result, TensorType, Value};

use crate::rewrite::rewrite;

/// A loop whose body nothing else runs.
pub(super) struct Given<'a> {
    pub node: &'a Node,
    pub name: &'a Arc<str>,
    pub body: &'a Graph,
    pub carried: usize,
    /// The operands, in the new graph.
    pub operands: &'a [Value],
    pub results: &'a [TensorType],
    /// The symbols of the function that the loop is in, with the barriers that bind them.
    pub binders: &'a FxHashMap<&'a Arc<str>, Option<Value>>,
}

/// What has been added in place of a loop.
pub(super) struct Rebuilt {
    pub node: Value,
    /// A value for each result of the old loop.
    pub results: Vec<Value>,
    /// The body, which keeps its name.
    pub body: Graph,
}

/// Applies a rule to each loop, inner ones first, and drops the functions that nothing runs.
pub(super) fn each_loop(
    graph: &Graph,
    rule: impl Fn(&mut Builder, &Given<'_>) -> Result<Option<Rebuilt>>,
) -> Result<Graph> {
    if graph.functions().is_empty() {
        return Ok(graph.clone());
    }
    let (mut order, mut runners) = (Vec::new(), FxHashMap::<&Arc<str>, usize>::default());
    let mut callers = vec![graph];
    while let Some(caller) = callers.pop() {
        for name in callees(caller) {
            let count = runners.entry(name).or_default();
            *count += 1;
            if *count == 1 {
                order.push(name);
                callers.extend(graph.functions().get(name));
            }
        }
    }
    let apply = |caller: &Graph, functions: &mut BTreeMap<Arc<str>, Graph>| {
        let (binders, mut replaced) = (caller.binders(), FxHashMap::<_, Vec<Value>>::default());
        rewrite(caller, |b, site| match &site.node.op {
            &Op::Control(Control::Loop { body: ref name, carried }, ref results)
                if runners[name] == 1 =>
            {
                let (node, body, operands) = (site.node, &functions[name], site.inputs);
                let given =
                    Given { node, name, body, carried, operands, results, binders: &binders };
                Ok(rule(b, &given)?.map(|Rebuilt { node, results, body }| {
                    functions.insert(name.clone(), body);
                    replaced.insert(site.value, results);
                    node
                }))
            }
            Op::Result(at) => Ok(replaced.get(&site.node.inputs[0]).map(|results| results[*at])),
            _ => Ok(None),
        })
    };
    let mut functions = graph.functions().clone();
    functions.retain(|name, _| runners.contains_key(name));
    for &name in order.iter().rev() {
        let function = apply(&functions[name].clone(), &mut functions)?;
        functions.insert(name.clone(), function);
    }
    Ok(apply(graph, &mut functions)?.with_functions(functions))
}

fn callees(graph: &Graph) -> impl Iterator<Item = &Arc<str>> {
    graph.nodes().flat_map(|(_, node)| match &node.op {
        Op::Control(control, _) => control.functions(),
        _ => Vec::new(),
    })
}
