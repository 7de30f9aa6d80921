//! Specialisation keys: what must be known at import, but comes from a call.
//!
//! An operator that needs such a value notes it in the [`Folder`](crate::fold::Folder) and fails. If the value follows
//! from small inputs or from sizes, the model becomes a deferred graph, and is imported again, with
//! those known, for each of their values.

use rustc_hash::FxHashSet;
use tenfuse_ir::graph::{Given, Key, Scope};
use tenfuse_ir::{Atom, Builder, DType, Graph, Op, Result, Scalar, Tensor};

use crate::fit::{Sizes, evaluate};
use crate::fold::{Assumed, SMALL, Want};
use crate::inputs::Input;

/// The value of a key, if these inputs and their sizes decide it. That of a size is a rank-0 i64.
pub(crate) fn value(key: &Key, given: &Given<'_>, sizes: &Sizes) -> Option<Tensor> {
    match key {
        Key::Input(name) => given.tensor(name).cloned(),
        Key::Size(size) => Some(Scalar::from_int(DType::I64, evaluate(size, sizes)?.into()).into()),
        Key::Rank(_) | Key::Presence(_) => None,
    }
}

/// The single bools among inputs that are fixed for all calls. As keys, they leave only the
/// branches that they choose.
pub(crate) fn flags(declared: &[Input], given: &Given<'_>) -> Result<Assumed> {
    let ports = declared.iter().map(|input| &input.port).filter(|_| given.scope == Scope::Partial);
    let flags = ports.filter_map(|port| {
        let flag = given.tensor(&port.name).filter(|x| x.dtype() == DType::Bool && x.len() == 1)?;
        (flag.ty() == port.ty).then(|| Ok((Key::Input(port.name.clone()), flag.copied()?)))
    });
    Ok(flags.collect::<Result<Vec<_>>>()?.into())
}

/// The inputs of a function, and the sizes, that `wants` follow from, unless a loop or a size from
/// data is in the way.
pub(crate) fn sources(graph: &Graph, wants: Vec<Want>) -> Option<Vec<Want>> {
    let (mut pending, mut found, mut seen) = (wants, Vec::new(), FxHashSet::default());
    while let Some(want) = pending.pop() {
        let Want::Value(value) = want else {
            found.push(want);
            continue;
        };
        match &graph[value].op {
            _ if !seen.insert(value) => {}
            Op::Input(_) => found.push(want),
            Op::Control(tenfuse_ir::graph::Control::Loop { .. }, _) => return None,
            _ => pending.extend(graph[value].inputs.iter().copied().map(Want::Value)),
        }
    }
    Some(found)
}

/// The keys that would provide `wants` in the outermost graph, or none if no keys could.
pub(crate) fn find(b: &Builder, wants: Vec<Want>, assumed: &Assumed) -> Vec<Key> {
    let binders = b.binders();
    let key = |source: Want| match source {
        Want::Size(size) => {
            let is_late =
                |atom: &Atom| matches!(atom, Atom::Symbol(s) if binders.get(s) != Some(&None));
            (!size.any(&mut |atom| is_late(atom))).then_some(Key::Size(size))
        }
        Want::Value(value) => {
            let (input, ty) = (b.inputs().iter().find(|x| x.value == value)?, &b[value].ty);
            let is_list = ty.rank() == 1 && ty.dtype.is_integer();
            let is_small = ty.count().as_usize().map_or(is_list, |count| count <= SMALL);
            (is_small && input.name != Graph::DRAW).then(|| Key::Input(input.name.clone()))
        }
    };
    let found: Option<Vec<Key>> =
        sources(b, wants).and_then(|all| all.into_iter().map(key).collect());
    let Some(found) = found.filter(|found| !found.is_empty()) else { return Vec::new() };
    // Some exporters list every initializer as an input. Finding those one at a time would take an
    // import for each, and leave the shapes among them to be measured in each call.
    let listed = b.inputs().iter().filter(|x| x.default.is_some() && b.dtype(x.value).is_integer());
    let listed = listed.filter_map(|input| key(Want::Value(input.value)));
    let mut keys = Vec::new();
    for key in found.into_iter().rev().chain(listed) {
        if !keys.contains(&key) && assumed.iter().all(|(known, _)| *known != key) {
            keys.push(key);
        }
    }
    keys
}
