//! Spreading a routine over threads and over the lanes of vectors.

use std::marker::PhantomData;
use std::ops::Range;

use tenfuse_ir::Device;

/// The least work that is worth handing to another thread, in units of about a cycle.
const LEAST_TASK: usize = 30_000;
/// Spare tasks let a thread that started late, or was interrupted, be helped out.
const TASKS_PER_THREAD: usize = 4;

/// How many threads this much work can keep busy.
pub(super) fn useful_threads(device: &dyn Device, work: usize) -> usize {
    (work / LEAST_TASK).clamp(1, device.threads().max(1))
}

/// One of `pieces` nearly equal parts of `0..len`.
pub(super) fn piece(len: usize, pieces: usize, index: usize) -> Range<usize> {
    let edge = |index: usize| index * (len / pieces) + index.min(len % pieces);
    edge(index)..edge(index + 1)
}

/// Calls `body` on ranges that cover `0..items` once. Each item is this much work.
pub(super) fn share(
    device: &dyn Device,
    items: usize,
    work: usize,
    body: &(dyn Fn(Range<usize>) + Sync),
) {
    let work = items.saturating_mul(work);
    match useful_threads(device, work).min(items) {
        0 | 1 => body(0..items),
        threads => {
            let tasks = (threads * (work / LEAST_TASK / threads).min(TASKS_PER_THREAD)).min(items);
            device.run_tasks(tasks, &|task| body(piece(items, tasks, task)));
        }
    }
}

/// A result that tasks write different parts of.
pub(super) struct Parts<'a, T> {
    start: *mut T,
    len: usize,
    _whole: PhantomData<&'a mut [T]>,
}

// SAFETY: the callers of `part` keep threads apart.
unsafe impl<T: Send> Sync for Parts<'_, T> {}

impl<'a, T> Parts<'a, T> {
    pub fn new(whole: &'a mut [T]) -> Self {
        Self { start: whole.as_mut_ptr(), len: whole.len(), _whole: PhantomData }
    }

    /// # Safety
    /// No other part that is in use may overlap this one.
    #[inline(always)]
    pub unsafe fn part(&self, first: usize, len: usize) -> &'a mut [T] {
        assert!(first <= self.len && len <= self.len - first);
        // SAFETY: it is within the whole, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(first), len) }
    }
}

/// Runs `body` compiled for wider vectors, if the processor has them. The closure and what it calls
/// must be marked to be inlined.
#[inline(always)]
pub(super) fn vectorised<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,bmi1")]
        fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }

        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi1") {
            // SAFETY: the processor has them.
            return unsafe { with_avx2(body) };
        }
    }
    body()
}

/// Visits the elements that are `wanted`, with their positions. It is fast where those are rare.
#[inline(always)]
pub(super) fn sift<T: Copy>(
    elements: &[T],
    wanted: impl Fn(T) -> bool,
    mut visit: impl FnMut(usize, T),
) {
    const WIDTH: usize = 32;
    let (blocks, rest) = elements.as_chunks::<WIDTH>();
    for (block, first) in blocks.iter().zip((0..).step_by(WIDTH)) {
        let mut any = false;
        for &element in block {
            any |= wanted(element);
        }
        let mut found = if any { mask(block, &wanted) } else { 0 };
        while found != 0 {
            let lane = found.trailing_zeros() as usize;
            visit(first + lane, block[lane]);
            found &= found - 1;
        }
    }
    for (position, &element) in (blocks.len() * WIDTH..).zip(rest) {
        if wanted(element) {
            visit(position, element);
        }
    }
}

/// A bit for each element that is `wanted`. `N` is a multiple of 8, up to 64.
#[inline(always)]
pub(super) fn mask<T: Copy, const N: usize>(block: &[T; N], wanted: impl Fn(T) -> bool) -> u64 {
    // The product moves the low bit of each byte to its own place in the top byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let mut ones = [0; N];
    for (one, &element) in ones.iter_mut().zip(block) {
        *one = u8::from(wanted(element));
    }
    // Without `black_box`, the compiler takes the bytes apart again and compares them one at a
    // time.
    let words = std::hint::black_box(&ones).as_chunks::<8>().0;
    let mut bits = 0;
    for (index, &word) in words.iter().enumerate() {
        bits |= (u64::from_le_bytes(word).wrapping_mul(GATHER) >> 56) << (8 * index);
    }
    bits
}
