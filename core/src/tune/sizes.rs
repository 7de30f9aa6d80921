//! The values of the symbolic sizes that a model is tuned for.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tenfuse_ir::program::{Action, Function};
use tenfuse_ir::{Bindings, Guard, Result, Size, ensure, list};

use super::TuneOptions;

/// What to try for a size that is not given, until the model's guards hold.
const GUESSES: [i64; 8] = [128, 224, 256, 64, 32, 16, 8, 1];
/// The height and width of an image, which go first.
const IMAGE: i64 = 224;
/// For a model with a key/value cache: its length and the other sizes, in a step of decoding and in
/// a prompt.
const DECODING: [(i64, i64); 2] = [(256, 1), (0, 64)];

/// No memory holds a longer axis, and the algebra of sizes does not allow for every i64.
const LARGEST: i64 = 1 << 48;

/// The sizes of each call to tune for. A call that no guess makes valid is left out.
pub(super) fn choose(main: &Function, how: &TuneOptions) -> Result<Vec<Bindings>> {
    let symbols = symbols(main);
    if how.calls.is_empty() && !main.appends.is_empty() {
        let cached = main.appends.iter().map(|it| &main.inputs[it.input].ty.shape[it.axis]);
        let cached = FxHashSet::from_iter(cached.filter_map(Size::as_symbol));
        let calls = DECODING.iter().filter_map(|&(past, others)| {
            let given = Vec::from_iter(cached.iter().map(|&symbol| (symbol.clone(), past)));
            complete(main, &given, &[&[others], &GUESSES[..]].concat()).ok()
        });
        return Ok(calls.collect());
    }
    let mut calls = Vec::new();
    for named in how.calls.iter().chain(how.calls.is_empty().then_some(&Vec::new())) {
        let mut given = Vec::new();
        for (name, size) in named {
            let symbol = symbols.iter().find(|symbol| ***symbol == **name);
            let all = if symbols.is_empty() { "none".into() } else { list(&symbols) };
            let is_fine = symbol.is_some() || how.is_lenient;
            ensure!(is_fine, Input, "the model has no size '{name}' to tune for; it has {all}");
            let size = i64::try_from(*size).unwrap_or(i64::MAX).min(LARGEST);
            given.extend(symbol.map(|symbol| (symbol.clone(), size)));
        }
        match complete(main, &given, &GUESSES) {
            Ok(call) => calls.push(call),
            Err(_) if how.is_lenient || given.is_empty() => {}
            Err(error) => return Err(error.at("the sizes to tune for")),
        }
    }
    Ok(calls)
}

/// The inputs' symbols with their values.
pub(super) fn named(main: &Function, call: &Bindings) -> Vec<(Arc<str>, i64)> {
    let value =
        |symbol: Arc<str>| Some((symbol.clone(), call.evaluate(&Size::symbol(&symbol)).ok()?));
    symbols(main).into_iter().filter_map(value).collect()
}

fn symbols(main: &Function) -> Vec<Arc<str>> {
    let mut seen = FxHashSet::default();
    let sizes = main.inputs.iter().flat_map(|port| &port.ty.shape);
    sizes.filter_map(Size::as_symbol).filter(|&name| seen.insert(name)).cloned().collect()
}

/// Guesses the sizes that are not given. One that leads a shape is a batch: 1. If no guess is
/// valid, the error is that of the first.
fn complete(main: &Function, given: &[(Arc<str>, i64)], guesses: &[i64]) -> Result<Bindings> {
    let shapes = || main.inputs.iter().map(|port| &port.ty.shape);
    let leading = shapes().filter(|shape| shape.len() > 1).map(|shape| &shape[0]);
    let leading = FxHashSet::from_iter(leading.filter_map(Size::as_symbol));
    let mut free = symbols(main);
    free.retain(|symbol| given.iter().all(|(own, _)| own != symbol));
    let with = |guess: i64| {
        let mut sizes = Bindings::default();
        free.iter().for_each(|it| sizes.set(it, if leading.contains(it) { 1 } else { guess }));
        given.iter().for_each(|(symbol, size)| sizes.set(symbol, *size));
        guards(main).for_each(|guard| mend(&mut sizes, guard, &free));
        set_capacities(main, &mut sizes)?;
        guards(main).try_for_each(|guard| sizes.check(guard, &main.inputs)).map(|()| sizes)
    };
    let is_image = main.appends.is_empty() && shapes().any(|shape| shape.len() == 4);
    with(if is_image { IMAGE } else { guesses[0] })
        .or_else(|error| guesses.iter().find_map(|&guess| with(guess).ok()).ok_or(error))
}

/// The conditions on the inputs' sizes.
fn guards(main: &Function) -> impl Iterator<Item = &Guard> {
    let actions = main.code.iter().map(|instr| &instr.action);
    actions.take_while(|action| !action.is_barrier()).flat_map(|action| match action {
        Action::Check(guards) => &guards[..],
        _ => &[],
    })
}

/// Raises a guessed size by as much as a guard misses, if that makes it hold. So the length of a mask
/// becomes that of the cache and the new tokens together.
fn mend(sizes: &mut Bindings, guard: &Guard, free: &[Arc<str>]) {
    let holds = |sizes: &Bindings| sizes.check(guard, &[]).is_ok();
    if holds(sizes) {
        return;
    }
    let gap = &guard.condition.right - &guard.condition.left;
    let raised = |symbol: &Arc<str>| {
        let (mut raised, before) = (sizes.clone(), sizes.evaluate(&Size::symbol(symbol)).ok()?);
        raised.set(symbol, before + 1);
        let (gap, next) = (sizes.evaluate(&gap).ok()?, raised.evaluate(&gap).ok()?);
        let steps = gap.unsigned_abs().div_ceil(gap.abs_diff(next).max(1));
        raised.set(symbol, before.saturating_add_unsigned(steps).min(LARGEST));
        holds(&raised).then_some(raised)
    };
    if let Some(raised) = free.iter().rev().find_map(raised) {
        *sizes = raised;
    }
}

/// In an ordinary call, a cache's capacity is its length.
pub(crate) fn set_capacities(main: &Function, sizes: &mut Bindings) -> Result<()> {
    for append in &main.appends {
        let ports = [&main.inputs[append.input], &main.outputs[append.output]];
        for (capacity, port) in append.capacities.iter().zip(ports) {
            sizes.set(capacity, sizes.evaluate(&port.ty.shape[append.axis])?);
        }
    }
    Ok(())
}
