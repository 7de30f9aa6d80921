//! Measuring how fast this machine can compute and move memory.

use std::hint::black_box;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use tenfuse_host::HostBuffer;
use tenfuse_ir::PeakRates;

use crate::context::Unchecked;
use crate::simd::{Vector, vectorised};
use crate::{Isa, Pool};

/// Enough independent sums to keep every multiplier busy.
const CHAINS: usize = 12;
/// The multiply-adds in each, which take under a millisecond.
const STEPS: usize = 100_000;
/// The memory that is passed over, which is more than most caches hold.
const BYTES: usize = 64 << 20;
/// The best trial counts, since anything else that runs can only slow one down.
const TRIALS: usize = 3;

/// The rates of this many threads with this instruction set, which a process measures once.
pub(crate) fn peak_rates(pool: &Pool, isa: Isa) -> Option<PeakRates> {
    static KNOWN: Mutex<Vec<((usize, Isa), PeakRates)>> = Mutex::new(Vec::new());
    let (key, known) =
        ((pool.threads(), isa), || KNOWN.lock().unwrap_or_else(PoisonError::into_inner));
    if let Some(&(_, rates)) = known().iter().find(|(other, _)| *other == key) {
        return Some(rates);
    }
    let rates = PeakRates::new(arithmetic(pool, isa), memory(pool)?);
    known().push((key, rates));
    Some(rates)
}

/// The most that is done in a second, when each thread has a task and they do `amount` in all.
fn rate(pool: &Pool, amount: usize, task: &(dyn Fn(usize, usize) + Sync)) -> f64 {
    let trials = (0..TRIALS).map(|_| {
        let start = Instant::now();
        pool.run(pool.threads(), task);
        amount as f64 / start.elapsed().as_secs_f64().max(1e-9)
    });
    trials.fold(0.0, f64::max)
}

fn arithmetic(pool: &Pool, isa: Isa) -> f64 {
    rate(pool, 2 * CHAINS * STEPS * isa.lanes() * pool.threads(), &|_, _| {
        // SAFETY: an `Isa` is the proof that its instructions exist.
        black_box(unsafe { vectorised!(isa, V => multiply_add::<V>()) });
    })
}

/// # Safety
/// The processor must have the instructions of `V`.
#[inline(always)]
unsafe fn multiply_add<V: Vector>() -> f32 {
    // SAFETY: the caller vouches for the instructions.
    let half = unsafe { V::splat(black_box(0.5)) };
    let mut sums = black_box([half; CHAINS]);
    for _ in 0..STEPS {
        for sum in &mut sums {
            *sum = sum.mul_add(half, half);
        }
    }
    let mut total = half;
    for sum in sums {
        total = total + sum;
    }
    total.sum()
}

/// Counts the bytes that a copy reads and those that it writes, as a profile does.
fn memory(pool: &Pool) -> Option<f64> {
    let mut buffer = HostBuffer::zeroed(BYTES).ok()?;
    // Pages that were never written would all be one page of zeros.
    buffer.as_mut().fill(1);
    let (start, half) = (Unchecked(buffer.as_ptr()), BYTES / pool.threads() / 2);
    Some(rate(pool, 2 * half * pool.threads(), &|task, _| {
        // SAFETY: each task has two halves of its own within the buffer.
        unsafe {
            let from = black_box(start.get().add(2 * half * task));
            from.add(half).copy_from_nonoverlapping(from, half);
        }
    }))
}
