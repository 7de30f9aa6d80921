//! Building a loop's body again, with further arguments in place of the work that has left it.

use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Control;
use tenfuse_ir::{Builder, Node, Op, Result, Value};

use super::Loop;
use super::rows::Row;
use super::walk::Rebuilt;
use crate::pattern::Pattern;
use crate::widened::held;

/// Where the new body gets a value of the old one.
#[derive(Clone, Copy, Default)]
enum Source<'a> {
    #[default]
    Unused,
    Computed,
    /// This value of the caller.
    Caller(Value),
    Row(&'a Row),
}

/// A body under construction.
#[derive(Default)]
struct Draft {
    f: Builder,
    names: FxHashSet<String>,
    /// The caller's value for each input.
    arguments: Vec<Value>,
    /// What stands for each of the caller's values that do not change.
    received: FxHashMap<Value, Value>,
}

impl Loop<'_> {
    /// Adds the new loop.
    pub(super) fn rebuild(&self, b: &mut Builder, name: &Arc<str>) -> Result<Rebuilt> {
        let (body, sources) = (self.body, self.sources(b));
        let mut symbols: Vec<_> = self.shared.iter().cloned().collect();
        symbols.sort_unstable();
        let mut draft = Draft { f: Builder::inheriting(symbols), ..Draft::default() };
        let mut copies = SecondaryMap::<Value, Option<Value>>::new();
        for carried in [true, false] {
            for (position, input) in body.inputs().iter().enumerate() {
                let changes = self.changes.get(position) == Some(&true);
                if changes == carried && self.invariants[input.value].is_none() {
                    let (node, argument) = (&body[input.value], self.arguments[position]);
                    copies[input.value] = Some(draft.input(&input.name, node, argument)?);
                }
            }
        }
        for (value, node) in body.nodes() {
            let copy_of = |old: Value| copies[old].expect("an operand is copied before its reader");
            draft.f.set_origin(node.origin.clone());
            copies[value] = Some(match sources[value] {
                _ if copies[value].is_some() => continue,
                Source::Unused => continue,
                Source::Computed => {
                    let inputs: Vec<Value> = node.inputs.iter().map(|&x| copy_of(x)).collect();
                    draft.f.copy(node, &inputs)
                }
                Source::Caller(outer) => draft.receive(b, outer)?,
                Source::Row(row) => {
                    let stack = draft.receive(b, row.stack.value)?;
                    draft.f.set_origin(body[row.gather].origin.clone());
                    let index = draft.f.reshape(copy_of(row.index), &[])?;
                    draft.f.take(stack, index, 0)?
                }
            });
        }
        let Draft { mut f, arguments, .. } = draft;
        body.guards().iter().try_for_each(|guard| f.guard(guard.clone()))?;
        for (position, output) in body.outputs().iter().enumerate() {
            if let Some(value) = copies[output.value].filter(|_| self.keeps_output(position)) {
                f.output(&output.name, value)?;
            }
        }

        let kept = |&(position, _): &(usize, _)| self.keeps_output(1 + position);
        let types = self.results.iter().enumerate().filter(kept).map(|(_, ty)| ty.clone());
        let carried = self.changes.iter().filter(|&&changes| changes).count();
        let op = Op::Control(Control::Loop { body: name.clone(), carried }, types.collect());
        let node = b.add(op, &[&[self.condition], &arguments[..]].concat())?;
        let (mut results, mut next) = (Vec::new(), 0);
        for position in 0..self.results.len() {
            if self.keeps_output(1 + position) {
                results.push(b.add(Op::Result(next), &[node])?);
                next += 1;
            } else {
                results.push(self.arguments[position]);
            }
        }
        Ok(Rebuilt { node, results, body: f.finish_function()? })
    }

    /// Whether an output is anything but a carried value that never changes.
    fn keeps_output(&self, position: usize) -> bool {
        position == 0 || self.changes.get(position - 1) != Some(&false)
    }

    fn sources(&self, b: &Builder) -> SecondaryMap<Value, Source<'_>> {
        let body = self.body;
        let (mut sources, mut needed) = (SecondaryMap::new(), SecondaryMap::<Value, bool>::new());
        for (position, output) in body.outputs().iter().enumerate() {
            needed[output.value] |= self.keeps_output(position);
        }
        let mut transposed = FxHashSet::default();
        for (value, node) in body.nodes().rev() {
            if !needed[value] && !node.op.is_barrier() {
                continue;
            }
            sources[value] = match (&self.invariants[value], &self.rows[value], &node.op) {
                (Some(outer), _, Op::Input(_)) => Source::Caller(outer.value),
                (Some(outer), ..) if transposed.contains(&value) => Source::Caller(outer.value),
                (Some(_), _, op) if op.is_view() || node.inputs.is_empty() => Source::Computed,
                (Some(outer), ..) => Source::Caller(outer.value),
                (_, Some(row), Op::Dot) => Source::Row(row),
                _ => Source::Computed,
            };
            match sources[value] {
                Source::Computed => node.inputs.iter().for_each(|&input| needed[input] = true),
                Source::Row(row) => needed[row.index] = true,
                Source::Unused | Source::Caller(_) => {}
            }
            // A product reads its right operand fastest by rows, so a transposed one is copied into
            // that order once, ahead of the loop.
            if let (Source::Computed, Op::Dot) = (sources[value], &node.op)
                && let Some(outer) = &self.invariants[node.inputs[1]]
                && is_transposed(b, outer.value)
            {
                transposed.insert(node.inputs[1]);
            }
        }
        sources
    }
}

/// Whether a value is a transposed view, with no broadcast, of a tensor that is not a constant.
fn is_transposed(b: &Builder, mut value: Value) -> bool {
    let mut is_permuted = false;
    while let op @ (Op::Permute(_) | Op::Reshape(_) | Op::Slice(_) | Op::Recall) = &b[value].op {
        is_permuted |= matches!(op, Op::Permute(_));
        value = b[value].inputs[0];
    }
    is_permuted && !b[value].op.is_view() && held(b, value).is_none()
}

impl Draft {
    /// Adds an input like a node, for which the caller passes `argument`.
    fn input(&mut self, name: &str, like: &Node, argument: Value) -> Result<Value> {
        let mut name = name.to_string();
        while !self.names.insert(name.clone()) {
            name.push('_');
        }
        self.arguments.push(argument);
        self.f.set_origin(like.origin.clone());
        self.f.input(&name, like.ty.clone(), None)
    }

    /// A value of the caller. The body holds a constant itself, so that it can be packed.
    fn receive(&mut self, b: &Builder, outer: Value) -> Result<Value> {
        if let Some(&known) = self.received.get(&outer) {
            return Ok(known);
        }
        let value = match constant_chain(b, outer) {
            Some(chain) => {
                let mut copy = None;
                for &step in chain.iter().rev() {
                    self.f.set_origin(b[step].origin.clone());
                    copy = Some(self.f.copy(&b[step], copy.as_slice()));
                }
                copy.expect("a chain has a node")
            }
            None => self.input(&format!("fixed{}", self.arguments.len()), &b[outer], outer)?,
        };
        self.received.insert(outer, value);
        Ok(value)
    }
}

/// The nodes from a value down to a constant, if they only view or widen it and have no symbols.
fn constant_chain(b: &Builder, value: Value) -> Option<Vec<Value>> {
    held(b, b.base(value))?;
    let chain = std::iter::successors(Some(value), |&step| b[step].inputs.first().copied());
    let is_static = |step: Value| {
        let mut op = b[step].op.clone();
        op.sizes_mut().iter().all(|size| size.as_const().is_some())
    };
    chain.map(|step| is_static(step).then_some(step)).collect()
}
