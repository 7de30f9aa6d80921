//! Views and in-place updates, in a graph that has neither.
//!
//! Each tensor is a path of steps from a *storage*. Writing to it gives the storage a new value, by
//! undoing the steps, and a later read of any view of that storage takes its own steps again.
//!
//! A dropout in evaluation mode is a step too, since PyTorch gives back its operand. A trainer may turn
//! it on, so once a write has carried its effect into the storage, it is not taken again.

use std::rc::Rc;

use rustc_hash::FxHashSet;
use tenfuse_ir::{BinaryOp, Builder, Composite, Op, Result, Value, ensure};
use tenfuse_ops::strided::written_back;

use crate::schema::TensorMeta;

/// A node of the graph that makes a view. It is taken again with another first operand.
type Step = Value;

/// The longest path that is followed.
const MOST_STEPS: usize = 1024;

#[derive(Clone)]
pub(crate) struct View {
    pub storage: usize,
    path: Rc<[Step]>,
    /// Its value, and that of the storage when it was taken.
    value: Value,
    taken_from: Value,
}

struct Storage<'a> {
    value: Value,
    is_written: bool,
    /// Whether it shares memory with another storage, so that a write to either would be lost.
    is_entangled: bool,
    layout: Option<&'a TensorMeta>,
    /// The dropouts that have been written through.
    spent: FxHashSet<Step>,
}

#[derive(Default)]
pub(crate) struct Memory<'a>(Vec<Storage<'a>>);

impl<'a> Memory<'a> {
    /// A tensor that shares nothing.
    pub fn fresh(&mut self, value: Value, layout: Option<&'a TensorMeta>) -> View {
        self.0.push(Storage {
            value,
            is_written: false,
            is_entangled: false,
            layout,
            spent: Default::default(),
        });
        View { storage: self.0.len() - 1, path: Rc::default(), value, taken_from: value }
    }

    /// A view of `of`, which has just been read. One that cannot be followed is a copy, and neither can
    /// be written to from then on.
    pub fn view(&mut self, b: &Builder, of: &View, value: Value) -> View {
        self.followed(b, of, value).unwrap_or_else(|| {
            let copy = self.fresh(value, None);
            [of.storage, copy.storage].into_iter().for_each(|at| self.0[at].is_entangled = true);
            copy
        })
    }

    /// The view, if the first operands of nodes lead back to `of`.
    fn followed(&self, b: &Builder, of: &View, value: Value) -> Option<View> {
        let (mut steps, mut at) = (Vec::new(), value);
        while at != of.value {
            let op = &b[at].op;
            let selects = op.is_view()
                || is_dropout(b, at)
                || matches!(op, Op::Gather(_) | Op::Composite(Composite::StopGradient));
            steps.push(at);
            at = *b[at].inputs.first().filter(|_| selects && at > of.value)?;
        }
        let path: Rc<[Step]> = of.path.iter().copied().chain(steps.into_iter().rev()).collect();
        (path.len() <= MOST_STEPS).then(|| View { path, value, ..of.clone() })
    }

    /// The whole of a view's storage, and how PyTorch lays that out.
    pub fn whole(&self, view: &View) -> (View, Option<&'a TensorMeta>) {
        let Storage { value, layout, .. } = self.0[view.storage];
        (View { storage: view.storage, path: Rc::default(), value, taken_from: value }, layout)
    }

    pub fn is_written(&self, view: &View) -> bool {
        self.0[view.storage].is_written
    }

    pub fn read(&self, b: &mut Builder, view: &mut View) -> Result<Value> {
        if view.taken_from != self.0[view.storage].value {
            view.taken_from = self.0[view.storage].value;
            view.value = self.along(b, view)?[view.path.len()];
        }
        Ok(view.value)
    }

    /// Gives a view a new value of its own type.
    pub fn write(&mut self, b: &mut Builder, view: &mut View, new: Value) -> Result<()> {
        let is_alone = !self.0[view.storage].is_entangled;
        ensure!(
            is_alone,
            Unsupported,
            "the tensor has a view that an update in place cannot reach"
        );
        let mut whole = new;
        for pair in self.along(b, view)?.windows(2).rev() {
            if !is_dropout(b, pair[1]) {
                whole = written_back(b, [pair[0], pair[1]], whole)?;
            }
        }
        let storage = &mut self.0[view.storage];
        (storage.value, storage.is_written) = (whole, true);
        storage.spent.extend(view.path.iter().filter(|&&step| is_dropout(b, step)));
        (view.value, view.taken_from) = (new, whole);
        Ok(())
    }

    /// The storage, and its value after each step.
    fn along(&self, b: &mut Builder, view: &View) -> Result<Vec<Value>> {
        let Storage { value, spent, .. } = &self.0[view.storage];
        let mut values = vec![*value];
        for step in view.path.iter() {
            let (last, node) = (values[values.len() - 1], b[*step].clone());
            values.push(match spent.contains(step) {
                true => last,
                false => b.add(node.op, &[&[last], &node.inputs[1..]].concat())?,
            });
        }
        Ok(values)
    }
}

/// Whether a step drops elements, or multiplies by a dropout of ones, which drops whole channels.
fn is_dropout(b: &Builder, step: Step) -> bool {
    let mut at = if b[step].op == Op::Binary(BinaryOp::Mul) { b[step].inputs[1] } else { step };
    while at != step && b[at].op.is_view() {
        at = b[at].inputs[0];
    }
    matches!(b[at].op, Op::Composite(Composite::Dropout(_)))
}
