//! Collecting the pieces that a loop joins to a value which it never reads.

use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Control;
use tenfuse_ir::{Atom, Builder, Graph, Op, Result, Size, TensorType, Value, limits};

use super::Loop;
use super::walk::{Given, Rebuilt, each_loop};
use crate::rewrite::users;

/// A carried value whose next value is itself with more after it.
struct Append {
    /// Its position among the carried values.
    position: usize,
    axis: usize,
    /// The concat in the body.
    joined: Value,
    /// The symbol for its length after the loop.
    last: Arc<str>,
}

/// Joins the pieces once, after the loop, if `is_wanted` accepts the value's shape and the axis.
///
/// ```text
/// y = loop (all): concat(all, f(..))   =>   pieces = loop: collect f(..); y = concat(all, pieces)
/// ```
pub(crate) fn collect_appends(
    graph: &Graph,
    is_wanted: fn(&[Size], usize) -> bool,
) -> Result<Graph> {
    each_loop(graph, |b, given| {
        let mut appends = find(b, given);
        appends.retain(|append| is_wanted(given.body.shape(append.joined), append.axis));
        if appends.is_empty() { Ok(None) } else { rebuild(b, given, &appends).map(Some) }
    })
}

/// How many of the items mention each symbol.
fn mentions(items: impl Iterator<Item = Vec<Size>>) -> FxHashMap<Arc<str>, usize> {
    let mut counts = FxHashMap::<Arc<str>, usize>::default();
    for sizes in items {
        let mut seen = FxHashSet::default();
        for size in sizes {
            size.visit(&mut |atom| {
                if let Atom::Symbol(symbol) = atom
                    && seen.insert(symbol.clone())
                {
                    *counts.entry(symbol.clone()).or_default() += 1;
                }
            });
        }
    }
    counts
}

fn find(b: &Builder, given: &Given<'_>) -> Vec<Append> {
    let body = given.body;
    // A function that the body runs might use the growing length as a size, out of sight of the
    // search below.
    if body.nodes().any(|(_, node)| node.op.is_barrier()) {
        return Vec::new();
    }
    let (users, shared) = (users(body), Loop::new(given, b).shared);
    let nodes =
        body.nodes().filter(|&(value, node)| users[value] > 0 || matches!(node.op, Op::Input(_)));
    let nodes = nodes.map(|(_, node)| {
        let mut op = node.op.clone();
        op.sizes_mut().into_iter().map(|size| size.clone()).chain(node.ty.shape.clone()).collect()
    });
    let guards =
        body.guards().iter().map(|x| vec![x.condition.left.clone(), x.condition.right.clone()]);
    let within = mentions(nodes.chain(guards));
    let after = mentions(given.results.iter().flat_map(|ty| &ty.shape).map(|x| vec![x.clone()]));
    let is_steady = |size: &Size| {
        let mut is_own = |atom: &Atom| matches!(atom, Atom::Symbol(s) if !shared.contains(s));
        size.is_nonnegative() && !size.any(&mut is_own)
    };
    let appends = (0..given.carried).filter_map(|position| {
        let (old, joined) = (body.inputs()[position].value, body.outputs()[1 + position].value);
        let (&Op::Concat(axis), [first, pieces @ ..]) =
            (&body[joined].op, &body[joined].inputs[..])
        else {
            return None;
        };
        let (len, last) =
            (body.shape(old)[axis].as_symbol()?, &given.results[position].shape[axis]);
        let is_unread = *first == old
            && users[old] == 1
            && users[joined] == 1
            && within[len] == 2
            && !shared.contains(len);
        let start = &b[given.operands[1 + position]].ty;
        let differs =
            |ty: &TensorType| (0..ty.rank()).any(|a| a != axis && ty.shape[a] != start.shape[a]);
        let fits = !pieces.is_empty()
            && pieces.iter().flat_map(|&piece| body.shape(piece)).all(is_steady)
            && start.rank() < limits::AXES
            && !differs(&body[old].ty)
            && !differs(&given.results[position]);
        let last = last.as_symbol().filter(|last| after[*last] == 1)?.clone();
        (is_unread && fits).then_some(Append { position, axis, joined, last })
    });
    appends.collect()
}

fn rebuild(b: &mut Builder, given: &Given<'_>, appends: &[Append]) -> Result<Rebuilt> {
    let mut is_gone = vec![false; given.operands.len() + given.results.len()];
    appends.iter().for_each(|append| is_gone[append.position] = true);
    let (body, pieces) = body_without(given.body, appends, &is_gone)?;

    let mut name = format!("{}_pieces", appends[0].last);
    while given.binders.contains_key(&Arc::from(name.as_str())) {
        name.push('_');
    }
    let count = Size::symbol(&name);
    let kept = given.results.iter().zip(&is_gone).filter(|(_, gone)| !**gone);
    let mut types: Vec<TensorType> = kept.map(|(ty, _)| ty.clone()).collect();
    let first_stack = types.len();
    for mut ty in pieces {
        ty.shape.insert(0, count.clone());
        types.push(ty);
    }
    let arguments = given.operands[1..].iter().zip(&is_gone).filter(|(_, gone)| !**gone);
    let operands: Vec<Value> =
        given.operands[..1].iter().chain(arguments.map(|x| x.0)).copied().collect();
    let carried = given.carried - appends.len();
    let control = Control::Loop { body: given.name.clone(), carried };
    let node = b.add(Op::Control(control, types), &operands)?;

    let (mut results, mut kept, mut appends) =
        (Vec::new(), 0..first_stack, appends.iter().zip(first_stack..));
    for (position, ty) in given.results.iter().enumerate() {
        let Some((append, stack)) = is_gone[position].then(|| appends.next()).flatten() else {
            results.extend(kept.next().map(|at| b.add(Op::Result(at), &[node])).transpose()?);
            continue;
        };
        let stack = b.add(Op::Result(stack), &[node])?;
        let whole = join(b, given.operands[1 + position], stack, append.axis)?;
        if b.add_unguarded(Op::Sizes(vec![ty.shape[append.axis].clone()]), &[]).is_none() {
            // The old loop gave this symbol its value.
            let len = b.add(Op::Sizes(vec![b.shape(whole)[append.axis].clone()]), &[])?;
            b.add(Op::Measure(vec![append.last.clone()]), &[len])?;
        }
        results.push(b.conform(whole, &ty.shape, "the loop's result has another length")?);
    }
    Ok(Rebuilt { node, results, body })
}

/// The body that collects the pieces in place of carrying the values, and the pieces' types.
fn body_without(
    body: &Graph,
    appends: &[Append],
    is_gone: &[bool],
) -> Result<(Graph, Vec<TensorType>)> {
    let mut f = Builder::inheriting(body.inherited().iter().cloned());
    let mut copies = SecondaryMap::<Value, Option<Value>>::new();
    for (input, _) in body.inputs().iter().zip(is_gone).filter(|(_, gone)| !**gone) {
        f.set_origin(body[input.value].origin.clone());
        copies[input.value] = Some(f.input(&input.name, body[input.value].ty.clone(), None)?);
    }
    body.guards().iter().try_for_each(|guard| f.guard(guard.clone()))?;
    let mut live = body.live();
    appends.iter().for_each(|append| live[append.joined] = false);
    for (value, node) in
        body.nodes().filter(|&(x, node)| live[x] && !matches!(node.op, Op::Input(_)))
    {
        let inputs: Vec<Value> = node.inputs.iter().filter_map(|&input| copies[input]).collect();
        f.set_origin(node.origin.clone());
        copies[value] = Some(f.copy(node, &inputs));
    }
    let mut outputs: Vec<Value> = body.outputs().iter().filter_map(|x| copies[x.value]).collect();
    let mut types = Vec::new();
    for &Append { joined, axis, .. } in appends {
        let parts: Vec<Value> =
            body[joined].inputs[1..].iter().filter_map(|&x| copies[x]).collect();
        f.set_origin(body[joined].origin.clone());
        let piece = f.concat(&parts, axis)?;
        types.push(f[piece].ty.clone());
        outputs.push(piece);
    }
    for (position, output) in outputs.into_iter().enumerate() {
        f.output(&format!("result{position}"), output)?;
    }
    Ok((f.finish_function()?, types))
}

/// `start`, and then along `axis` each piece of a stack.
fn join(b: &mut Builder, start: Value, stack: Value, axis: usize) -> Result<Value> {
    let mut order: Vec<usize> = (0..b[stack].ty.rank()).collect();
    order[..=axis].rotate_left(1);
    let pieces = b.permute(stack, &order)?;
    let mut shape = b.shape(pieces).to_vec();
    let count = shape.remove(axis);
    shape[axis] = count * &shape[axis];
    let pieces = b.reshape(pieces, &shape)?;
    b.concat(&[start, pieces], axis)
}
