//! Deciding whether any candidate for a site is both right and clearly faster than the default.
//!
//! The best of many noisy times flatters its owner. So a few heats only pick the finalists, and
//! those must then beat the default in fresh timings, taken in turns so that drift falls on all.

use std::time::Instant;

use tenfuse_host::StandardFloats;
use tenfuse_ir::kernel::{Choice, Expr, Kernel};
use tenfuse_ir::{DType, Result, Target, Tensor};

use super::bench::{Bench, Budget};
use super::report::{Outcome, Timing};
use super::sites::Site;

/// A timing has enough launches to last this many seconds, so that the clock's own cost is small.
const SHORTEST: f64 = 5e-4;
const MOST_LAUNCHES: f64 = 64.0;
const HEATS: usize = 3;
/// A candidate that takes this many times as long as the default runs in no further heat.
const HOPELESS: f64 = 1.5;
const FINALISTS: usize = 3;
/// The winner must be ahead in `WINS` of `ROUNDS`, which an equal is once in 270 trials, and at the
/// median must take at most `MARGIN` of the default's time.
const ROUNDS: usize = 15;
const WINS: usize = 13;
const MARGIN: f64 = 0.98;

/// Holds the trial. A failure, such as a lack of memory, only leaves the default in place.
pub(super) fn hold(
    kernel: &Kernel,
    site: &Site<'_>,
    candidates: &[String],
    (target, pool): (&dyn Target, &rayon::ThreadPool),
    budget: &Budget,
) -> Outcome {
    if budget.is_spent() {
        return Outcome::OutOfTime;
    }
    let names = [None].into_iter().chain(candidates.iter().cloned().map(Some));
    let timings = Vec::from_iter(names.map(|candidate| Timing { candidate, seconds: None }));
    let kernels = Vec::from_iter(timings.iter().map(|Timing { candidate, .. }| {
        let mut kernel = kernel.clone();
        kernel.choices.extend(candidate.clone().map(|name| Choice::new(Some(name), Vec::new())));
        kernel
    }));
    let outcome = pool.install(|| target.load(&kernels)).and_then(|device| {
        let _floats = StandardFloats::enter();
        // SAFETY: the kernels differ only in their choices.
        let mut bench = unsafe { Bench::new(&*device, kernel, site) }?;
        compete(&mut bench, kernel, timings, budget)
    });
    outcome.unwrap_or_else(|error| Outcome::Failed(error.to_string()))
}

/// The default is the first of the timings.
fn compete(
    bench: &mut Bench<'_>,
    kernel: &Kernel,
    mut timings: Vec<Timing>,
    budget: &Budget,
) -> Result<Outcome> {
    let (expected, mut running) = (bench.answer(0)?, vec![0]);
    for which in 1..timings.len() {
        if budget.is_spent() {
            return Ok(Outcome::OutOfTime);
        }
        let agrees = |got: Vec<Tensor>| got.iter().zip(&expected).all(|it| agrees(kernel, it));
        running.extend(bench.answer(which).is_ok_and(agrees).then_some(which));
    }
    // A simulated device takes far longer than it reports.
    let start = Instant::now();
    let once = bench.time(0, 1, budget)?.max(start.elapsed().as_secs_f64());
    let launches = (SHORTEST / once).ceil().clamp(1.0, MOST_LAUNCHES) as u32;
    // The times of some kernels, in their order, taken forwards or backwards by turns.
    let mut round = |of: &[usize], number: usize| -> Result<Option<Vec<f64>>> {
        let mut times = vec![0.0; of.len()];
        for step in 0..of.len() {
            if budget.is_spent() {
                return Ok(None);
            }
            let at = if number.is_multiple_of(2) { step } else { of.len() - 1 - step };
            times[at] = bench.time(of[at], launches, budget)?;
        }
        Ok(Some(times))
    };

    let mut least = vec![f64::INFINITY; timings.len()];
    for heat in 0..HEATS {
        let Some(times) = round(&running, heat)? else { return Ok(Outcome::OutOfTime) };
        for (&which, time) in running.iter().zip(times) {
            least[which] = least[which].min(time);
            timings[which].seconds = Some(least[which]);
        }
        running.retain(|&which| least[which] <= HOPELESS * least[0]);
    }
    running.retain(|&which| which == 0 || least[which] < least[0]);
    running[1..].sort_by(|&a, &b| least[a].total_cmp(&least[b]));
    running.truncate(1 + FINALISTS);

    // For each finalist, its time over the default's in each round.
    let mut finalists = Vec::from_iter(running[1..].iter().map(|&which| (which, Vec::new())));
    for number in 0..ROUNDS {
        if finalists.is_empty() {
            break;
        }
        let running = Vec::from_iter([0].into_iter().chain(finalists.iter().map(|it| it.0)));
        let Some(times) = round(&running, number)? else { return Ok(Outcome::OutOfTime) };
        finalists.iter_mut().zip(&times[1..]).for_each(|(it, time)| it.1.push(time / times[0]));
        let wins = |ratios: &[f64]| ratios.iter().filter(|&&ratio| ratio < 1.0).count();
        finalists.retain(|(_, ratios)| ratios.len() - wins(ratios) <= ROUNDS - WINS);
    }
    let medians = finalists.into_iter().map(|(which, mut ratios)| {
        ratios.sort_by(f64::total_cmp);
        (which, ratios[ROUNDS / 2])
    });
    let best = medians.filter(|&(_, ratio)| ratio <= MARGIN).min_by(|a, b| a.1.total_cmp(&b.1));
    let (winner, ratio) = best.unwrap_or((0, 1.0));
    Ok(Outcome::Timed { timings, winner, ratio })
}

/// Whether two results of a kernel differ by no more than another order of summing explains. An
/// epilogue with a step in it can magnify that, and a right candidate is then turned down too.
fn agrees(kernel: &Kernel, (got, want): (&Tensor, &Tensor)) -> bool {
    if got.bytes() == want.bytes() {
        return true;
    }
    let rounding = |dtype| match dtype {
        DType::F64 => 1e-12,
        DType::F32 => 1e-4,
        DType::F16 => 2e-3,
        DType::BF16 => 2e-2,
        _ => 0.0,
    };
    let steps = kernel.body.values().map(|inst| match inst.expr {
        Expr::Narrow(dtype, _) => rounding(dtype),
        _ => rounding(inst.dtype),
    });
    let sum = kernel.body.values().find(|inst| inst.expr == Expr::Anchor);
    let allowed = match want.dtype() {
        // Sums of integers are exact.
        _ if sum.is_some_and(|sum| !sum.dtype.is_float()) => return false,
        // A sum that is quantised may round the other way.
        DType::U8 | DType::I8 => 1.0,
        dtype if dtype.is_float() => {
            let largest = numbers(want).filter(|x| x.is_finite()).map(f64::abs).fold(0.0, f64::max);
            largest * steps.fold(rounding(dtype), f64::max)
        }
        _ => return false,
    };
    let close = |(a, b): (f64, f64)| a == b || (a - b).abs() <= allowed || a.is_nan() && b.is_nan();
    numbers(got).zip(numbers(want)).all(close)
}

fn numbers(tensor: &Tensor) -> Box<dyn Iterator<Item = f64> + '_> {
    match tensor.dtype() {
        DType::F32 => {
            Box::new(tensor.bytes().as_chunks().0.iter().map(|&x| f32::from_le_bytes(x).into()))
        }
        _ => Box::new(tensor.scalars().map(|x| x.to_f64())),
    }
}
