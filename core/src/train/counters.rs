//! The integers that decide whether a step updates the parameters, and how its loss is scaled.
//!
//! They are state of the step's own graph, so that a program in C trains as a [`Trainer`] does.
//!
//! [`Trainer`]: super::Trainer

use tenfuse_ir::formula::formula;
use tenfuse_ir::{Builder, DType, Op, Result, Scalar, Size, Tensor, TensorType, Value};

use super::step::next;

/// The updates that have been made.
pub(super) const UPDATES: &str = "tenfuse.updates";
/// The updates that were left out, since their gradients were not finite.
pub(super) const SKIPPED: &str = "tenfuse.skipped";
/// The batches whose gradients wait for the next update.
const PENDING: &str = "tenfuse.pending";
/// How often the loss scale has been halved, less how often it has been doubled.
pub(super) const HALVINGS: &str = "tenfuse.halvings";
/// The updates since that last changed.
const CALM: &str = "tenfuse.calm";
/// Each is an i64 of rank 0, which starts as 0.
pub(super) const ALL: [&str; 5] = [UPDATES, SKIPPED, PENDING, HALVINGS, CALM];

/// The first scale and the updates after which it doubles, as in PyTorch's `GradScaler`.
const FIRST_EXPONENT: f64 = 16.0;
const PATIENCE: f64 = 2000.0;
/// The scale stays within this many powers of two of the first, so that it is never 0 or infinite.
const REACH: f64 = 32.0;

pub(super) fn tensor(count: u64) -> Tensor {
    Scalar::from_bits(DType::I64, count).into()
}

/// What a counter is if each of so many steps was an update. A checkpoint leaves such a one out.
pub(super) fn usual(name: &str, steps: u64) -> Tensor {
    tensor(if name == UPDATES { steps } else { 0 })
}

/// The loss scale after so many halvings, on the host.
pub(super) fn scale_after(halvings: f64) -> f64 {
    (FIRST_EXPONENT - halvings).exp2()
}

/// Adds the counters as inputs.
pub(super) fn declare(b: &mut Builder) -> Result<()> {
    let integer = TensorType::new::<Size>(DType::I64, []);
    ALL.iter().try_for_each(|name| b.input(name, integer.clone(), None).map(drop))
}

/// The input of a counter that has been declared.
pub(super) fn get(b: &Builder, name: &str) -> Value {
    b.inputs().iter().find(|input| input.name == name).expect("it has been declared").value
}

/// What the loss is multiplied by, as an f64.
pub(super) fn loss_scale(b: &mut Builder) -> Result<Value> {
    formula(b, [get(b, HALVINGS)], |[halvings]| {
        let halvings = halvings.cast(DType::F64);
        halvings.like(2.0).pow(FIRST_EXPONENT - halvings)
    })
}

/// Gives the counters their next values. The results say whether this batch is the last of the
/// `batches` that make an update, and whether that update is made.
pub(super) fn advance(
    b: &mut Builder,
    is_finite: Value,
    batches: u64,
    scales: bool,
) -> Result<[Value; 2]> {
    let [updates, skipped, pending, halvings, calm] = ALL.map(|name| get(b, name));
    let is_last = formula(b, [pending], |[pending]| pending.at_least((batches - 1) as f64))?;
    let is_made = formula(b, [is_last, is_finite], |[last, finite]| last & finite)?;
    let is_skipped = formula(b, [is_last, is_finite], |[last, finite]| last & !finite)?;
    let mut count = |so_far: Value, event: Value| {
        formula(b, [so_far, event], |[so_far, event]| so_far + event.cast(DType::I64))
    };
    let (updates, skipped, calmer) =
        (count(updates, is_made)?, count(skipped, is_skipped)?, count(calm, is_made)?);
    let pending = formula(b, [pending], |[pending]| (pending + 1.0).unless(is_last, 0.0))?;
    let [halvings, calm] = if scales {
        let is_due = formula(b, [calmer], |[calm]| calm.at_least(PATIENCE))?;
        let halvings = formula(b, [halvings, is_skipped, is_due], |[halvings, skips, is_due]| {
            (halvings + skips.cast(DType::I64) - is_due.cast(DType::I64)).max(-REACH).min(REACH)
        })?;
        [halvings, formula(b, [calmer, is_due], |[calm, due]| calm.unless(due | is_skipped, 0.0))?]
    } else {
        [halvings, calm]
    };
    for (name, value) in ALL.into_iter().zip([updates, skipped, pending, halvings, calm]) {
        b.output(&next(name), value)?;
    }
    Ok([b.add(Op::Recall, &[is_last])?, b.add(Op::Recall, &[is_made])?])
}
