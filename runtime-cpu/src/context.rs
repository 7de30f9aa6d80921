//! What one running call needs besides its operands: threads, an instruction set and scratch.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr;
use std::sync::Arc;

use crate::split::{Split, useful_tasks};
use crate::{Candidate, Error, Isa, Pool, caches};

/// A page-aligned buffer of floats that only grows.
#[derive(Debug)]
struct Scratch {
    data: *mut f32,
    layout: Layout,
}

// SAFETY: the buffer is owned, and is reached only through `&mut self`.
unsafe impl Send for Scratch {}
// SAFETY: `&Scratch` gives no access to the buffer.
unsafe impl Sync for Scratch {}

impl Scratch {
    fn new() -> Self {
        Self { data: ptr::null_mut(), layout: Layout::new::<()>() }
    }

    /// Makes room for `floats`. The contents do not survive growth.
    fn reserve(&mut self, floats: usize) -> Result<*mut f32, Error> {
        let bytes = floats.max(1).saturating_mul(size_of::<f32>());
        if bytes > self.layout.size() {
            // The slack keeps a size that creeps up, as in decoding, from allocating every time.
            let layout = Layout::from_size_align(bytes.saturating_add(bytes / 4), 4096)
                .map_err(|_| Error::OutOfMemory(bytes))?;
            *self = Self::new();
            // SAFETY: the size is not zero.
            let data = unsafe { alloc_zeroed(layout) };
            if data.is_null() {
                return Err(Error::OutOfMemory(bytes));
            }
            *self = Self { data: data.cast(), layout };
        }
        Ok(self.data)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if !self.data.is_null() {
            // SAFETY: `reserve` allocated `data` with this layout.
            unsafe { dealloc(self.data.cast(), self.layout) };
        }
    }
}

/// The workspace of one running call. Keep it between calls: once its scratch has grown, the
/// routines allocate nothing. Calls that run at the same time need one each and may share a pool.
#[derive(Debug)]
pub struct Context {
    pool: Arc<Pool>,
    isa: Isa,
    /// How the routines depart from their estimates.
    pub candidate: Candidate,
    private: Scratch,
    shared: Scratch,
}

impl Context {
    /// A workspace with no scratch yet.
    pub fn new(pool: Arc<Pool>, isa: Isa) -> Self {
        Self {
            pool,
            isa,
            candidate: Candidate::default(),
            private: Scratch::new(),
            shared: Scratch::new(),
        }
    }

    /// The threads that the routines run on.
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// The instruction set that the routines use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// How many tasks a job of `work` multiply-adds is worth: 1 means that it should not fork.
    pub(crate) fn useful_tasks(&self, work: usize) -> usize {
        let threads = self.pool.threads();
        self.candidate.tasks(threads, useful_tasks(threads, work))
    }

    /// The floats of cache that blocks are sized for.
    pub(crate) fn cache(&self) -> usize {
        self.candidate.block.of(caches::level2())
    }

    /// Calls `body(task, scratch)` for each task in `0..tasks` on the pool. `scratch` points to
    /// `floats` floats of arbitrary content, aligned to 64 bytes, that no other running task has.
    pub fn run_with_scratch(
        &mut self,
        tasks: usize,
        floats: usize,
        body: &(dyn Fn(usize, *mut f32) + Sync),
    ) -> Result<(), Error> {
        // Whole pages, so that one thread's hardware prefetcher does not take another's lines.
        let stride = floats.checked_next_multiple_of(1024).ok_or(Error::OutOfMemory(usize::MAX))?;
        let workers = self.pool.threads().min(tasks);
        let base = Unchecked(self.private.reserve(stride.saturating_mul(workers))?);
        self.pool.run(tasks, &|task, worker| body(task, base.get().wrapping_add(worker * stride)));
        Ok(())
    }

    /// As [`run_with_scratch`](Self::run_with_scratch), for `items` that are together worth
    /// `useful` tasks. Light items share a task, so a job that is worth one does not fork.
    pub(crate) fn run_items(
        &mut self,
        items: usize,
        useful: usize,
        floats: usize,
        body: &(dyn Fn(usize, *mut f32) + Sync),
    ) -> Result<(), Error> {
        let tasks = Split::new(items, 1, if useful == 1 { 1 } else { 16 * useful });
        self.run_with_scratch(tasks.count(), floats, &|task, scratch| {
            tasks.piece(task).for_each(|item| body(item, scratch));
        })
    }

    /// Returns `floats` floats of arbitrary content, aligned to 64 bytes, for all tasks to share.
    /// They stay valid until the next call of this function or of a routine.
    pub fn shared_scratch(&mut self, floats: usize) -> Result<*mut f32, Error> {
        self.shared.reserve(floats)
    }
}

/// Lets tasks share a value that holds raw pointers.
pub(crate) struct Unchecked<T>(pub T);

// SAFETY: it wraps only pointers and descriptors made of them. Following one is itself unsafe, and
// each driver gives its tasks disjoint parts to write.
unsafe impl<T> Sync for Unchecked<T> {}

impl<T> Unchecked<T> {
    /// A method, because a closure that named the field would capture it without the wrapper.
    pub fn get(&self) -> &T {
        &self.0
    }
}
