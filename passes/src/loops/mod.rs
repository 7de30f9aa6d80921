//! Taking work out of loops.
//!
//! Nothing that moves may fail where it did not: a loop may run no times, and the guards of its body
//! are then never checked. `invariants` and `rows` compute outside the loop whatever they can, and
//! `body` builds the body again from those of their values that it needs.

mod appends;
mod body;
mod invariants;
mod rows;
mod walk;

use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashSet;
use tenfuse_ir::{Atom, Builder, Graph, Node, Result, Size, TensorType, Value};

pub(crate) use self::appends::collect_appends;
use self::walk::{Given, each_loop};

/// A value that is computed ahead of a loop may be at most this many times larger than its sources.
const MOST_GROWTH: usize = 32;
/// A value may be this long whatever its sources.
const FREE_ELEMENTS: usize = 1 << 16;

/// Stops carrying values that never change, moves constants into bodies so that they are packed,
/// and computes ahead of a loop what is the same in each iteration or is a product of its row.
///
/// ```text
/// loop (h, w): (sin(dot(h, exp w)), w)       =>   v = exp w; loop (h): sin(dot(h, v))
/// loop (i, h) over n: h + dot(x[i], w)       =>   p = dot(x, w); loop (i, h) over n: h + p[i]
/// ```
pub(crate) fn lighten_loops(graph: &Graph) -> Result<Graph> {
    // The VM appends in place along the outermost axis.
    let graph = collect_appends(graph, |shape, axis| shape[..axis].iter().any(|size| *size != 1))?;
    each_loop(&graph, |b, given| {
        let mut repeated = Loop::new(given, b);
        repeated.find_invariants(b);
        repeated.find_rows(b);
        b.set_origin(given.node.origin.clone());
        repeated.rebuild(b, given.name).map(Some)
    })
}

/// A loop that is being rewritten.
struct Loop<'a> {
    body: &'a Graph,
    /// The condition and the arguments, in the caller.
    condition: Value,
    arguments: &'a [Value],
    results: &'a [TensorType],
    /// Whether each carried value may change.
    changes: Vec<bool>,
    /// The symbols that have the same value throughout, and in the caller.
    shared: FxHashSet<Arc<str>>,
    /// The values of the body that are the same in each iteration.
    invariants: SecondaryMap<Value, Option<Outside>>,
    /// The values that are each a row of a stack in the caller.
    rows: SecondaryMap<Value, Option<rows::Row>>,
}

/// A value that the caller has.
#[derive(Clone)]
struct Outside {
    value: Value,
    /// The element count of the largest tensor in memory that it is made from.
    source: Size,
}

impl<'a> Loop<'a> {
    fn new(given: &Given<'a>, b: &Builder) -> Self {
        let &Given { body, carried, operands, results, .. } = given;
        let arguments = &operands[1..];
        let changes = (0..carried).map(|position| {
            let (input, ty) = (body.inputs()[position].value, &b[arguments[position]].ty);
            body.outputs()[1 + position].value != input
                || body[input].ty != *ty
                || results[position] != *ty
        });
        let mut repeated = Self {
            body,
            condition: operands[0],
            arguments,
            results,
            changes: changes.collect(),
            shared: body.inherited().iter().cloned().collect(),
            invariants: SecondaryMap::new(),
            rows: SecondaryMap::new(),
        };
        for (position, input) in body.inputs().iter().enumerate() {
            if repeated.is_fixed(position, b) {
                let symbols = body.shape(input.value).iter().filter_map(Size::as_symbol);
                repeated.shared.extend(symbols.cloned());
            }
        }
        repeated
    }

    /// Whether an argument never changes, and has the same type within the body.
    fn is_fixed(&self, position: usize, b: &Builder) -> bool {
        self.changes.get(position) != Some(&true)
            && self.body[self.body.inputs()[position].value].ty == b[self.arguments[position]].ty
    }

    /// Whether a node's sizes mean the same in the body and in the caller.
    fn is_shared(&self, node: &Node) -> bool {
        let mut is_own = |atom: &Atom| matches!(atom, Atom::Symbol(s) if !self.shared.contains(s));
        let mut op = node.op.clone();
        let mut sizes = op.sizes_mut().into_iter().map(|size| &*size).chain(&node.ty.shape);
        !sizes.any(|size| size.any(&mut is_own))
    }
}

/// Whether a result is small enough to compute for a loop that may not need it.
fn is_modest(count: &Size, source: &Size) -> bool {
    count.at_most(FREE_ELEMENTS) || count.at_most(source * MOST_GROWTH)
}
