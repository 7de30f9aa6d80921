//! Making a failing graph small.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use tenfuse_ir::{Atom, Builder, Graph, Op, Result, Size, Value, ensure, error};

/// A change to one node.
#[derive(Clone, Copy)]
enum Edit {
    /// It becomes the only output.
    Expose,
    /// It is no longer an output, and if it is a barrier, it runs only if something needs it.
    Drop,
    /// An input takes its place.
    Cut,
    /// One of its operands takes its place.
    Bypass(usize),
}

/// Removes nodes for as long as the graph still `fails`.
pub fn shrink(graph: &Graph, mut fails: impl FnMut(&Graph) -> bool) -> Graph {
    let mut best = graph.clone();
    loop {
        let before = weight(&best);
        let functions = best.functions().keys().cloned().map(Some);
        for function in [None].into_iter().chain(functions).collect::<Vec<_>>() {
            let outer =
                [Edit::Expose, Edit::Drop, Edit::Cut].into_iter().filter(|_| function.is_none());
            for edit in outer.chain((0..3).map(Edit::Bypass)) {
                // The earliest node that goes wrong is the one to expose, and the latest that can
                // be replaced takes the most with it.
                let count = part(&best, &function).map_or(0, |part| part.nodes().len());
                for step in 0..count {
                    let position = if let Edit::Expose = edit { step } else { count - 1 - step };
                    let smaller = edited(&best, &function, position, edit).ok();
                    if let Some(smaller) = smaller.filter(|g| weight(g) < weight(&best) && fails(g))
                    {
                        best = smaller;
                    }
                }
            }
        }
        if weight(&best) == before {
            return best;
        }
    }
}

fn part<'a>(graph: &'a Graph, function: &Option<Arc<str>>) -> Option<&'a Graph> {
    function.as_ref().map_or(Some(graph), |name| graph.functions().get(name))
}

/// What every edit must lower.
fn weight(graph: &Graph) -> usize {
    let own =
        |graph: &Graph| 2 * graph.nodes().len() - graph.inputs().len() + graph.outputs().len();
    own(graph) + graph.functions().values().map(own).sum::<usize>()
}

fn edited(
    graph: &Graph,
    function: &Option<Arc<str>>,
    position: usize,
    edit: Edit,
) -> Result<Graph> {
    let target = part(graph, function).and_then(|part| part.nodes().nth(position));
    let change = (target.ok_or_else(|| error!(Input, "no such node"))?.0, edit);
    let change_in = |name: Option<&Arc<str>>| (name == function.as_ref()).then_some(change);
    let mut main = rebuild(graph, change_in(None), true)?;
    // Loading such a graph fails, which would pass for the fault.
    ensure!(!main.outputs().is_empty(), Input, "no output is left");
    let (mut wanted, mut defined) = (callees(&main), HashSet::new());
    while let Some(name) = wanted.pop_first() {
        if defined.insert(name.clone()) {
            let callee = rebuild(&graph.functions()[&name], change_in(Some(&name)), false)?;
            wanted.extend(callees(&callee));
            main.define(&name, callee.finish_function()?)?;
        }
    }
    main.finish()
}

fn callees(graph: &Graph) -> BTreeSet<Arc<str>> {
    let named = graph.nodes().flat_map(|(_, node)| match &node.op {
        Op::Control(control, _) => control.functions(),
        _ => Vec::new(),
    });
    named.cloned().collect()
}

/// Copies what the outputs need, with only the guards that those nodes ask for.
fn rebuild(graph: &Graph, change: Option<(Value, Edit)>, is_main: bool) -> Result<Builder> {
    let edit = |value: Value| change.filter(|change| change.0 == value).map(|change| change.1);
    let mut outputs: Vec<_> = graph.outputs().iter().map(|x| (x.name.as_str(), x.value)).collect();
    match change {
        Some((value, Edit::Expose)) => outputs = vec![("y", value)],
        Some((value, Edit::Drop)) => outputs.retain(|output| output.1 != value),
        _ => {}
    }
    let is_exposing = matches!(change, Some((_, Edit::Expose)));
    let mut live: HashSet<Value> = outputs.iter().map(|output| output.1).collect();
    let (binders, mut symbols) = (graph.binders(), HashSet::new());
    for (value, node) in graph.nodes().rev() {
        let is_kept = match node.op {
            // The first input gives the symbols their values.
            Op::Input(position) => !is_main || position == 0,
            _ => node.op.is_barrier() && !is_exposing && edit(value).is_none(),
        };
        let is_bound =
            |symbol: &&Arc<str>| binders[symbol] == Some(value) && symbols.contains(*symbol);
        if !is_kept && !live.contains(&value) && !node.op.binds().iter().any(is_bound) {
            continue;
        }
        live.insert(value);
        live.extend(match edit(value) {
            Some(Edit::Cut) => &[],
            Some(Edit::Bypass(operand)) => node.inputs.get(operand..=operand).unwrap_or_default(),
            _ => &node.inputs[..],
        });
        let mut op = node.op.clone();
        let sizes = op.sizes_mut().into_iter().map(|size| &*size).chain(&node.ty.shape);
        sizes.for_each(|size| note_symbols(size, &mut symbols));
    }

    let mut b = Builder::inheriting(graph.inherited().iter().cloned());
    let mut copies: HashMap<Value, Value> = HashMap::new();
    for (value, node) in graph.nodes().filter(|(value, _)| live.contains(value)) {
        let copy = match (edit(value), &node.op) {
            (Some(Edit::Bypass(operand)), _) => {
                let same = node.inputs.get(operand).filter(|&&x| graph[x].ty == node.ty);
                copies[same.ok_or_else(|| error!(Input, "the types differ"))?]
            }
            (_, Op::Input(position)) => {
                b.input(&graph.inputs()[*position].name, node.ty.clone(), None)?
            }
            (Some(Edit::Cut), _) => {
                b.input(&format!("v{}", value.as_u32()), node.ty.clone(), None)?
            }
            (_, op) => {
                b.add(op.clone(), &node.inputs.iter().map(|x| copies[x]).collect::<Vec<_>>())?
            }
        };
        copies.insert(value, copy);
    }
    outputs.into_iter().try_for_each(|(name, value)| b.output(name, copies[&value]))?;
    Ok(b)
}

fn note_symbols(size: &Size, symbols: &mut HashSet<Arc<str>>) {
    size.visit(&mut |atom| {
        if let Atom::Symbol(symbol) = atom {
            symbols.insert(symbol.clone());
        }
    });
}
