//! Borrowing the threads of an OpenMP runtime that another library has loaded.
//!
//! Idle threads spin for a while, both OpenMP's and ours. Two pools that take turns would spin
//! against each other, so a call from PyTorch runs on the threads that PyTorch's own operators use.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::path::Path;

use crate::system::loaded_symbol;

type Work = unsafe extern "C" fn(*mut c_void);
type Parallel = unsafe extern "C" fn(Work, *mut c_void, c_uint, c_uint);
type ThreadNumber = unsafe extern "C" fn() -> c_int;

/// The entry points of an OpenMP runtime.
#[derive(Clone, Copy)]
pub struct Team {
    parallel: Parallel,
    thread_number: ThreadNumber,
}

thread_local! {
    static LENT: Cell<Option<Team>> = const { Cell::new(None) };
}

/// While it lives, the work that its thread shares out goes to a team.
pub struct Loan(Option<Team>, std::marker::PhantomData<*const ()>);

impl Drop for Loan {
    fn drop(&mut self) {
        LENT.set(self.0);
    }
}

impl Team {
    /// Finds the runtime that a loaded library uses, if it uses one.
    pub fn of(library: &Path) -> Option<Self> {
        let parallel = loaded_symbol(library, c"GOMP_parallel")?;
        let thread_number = loaded_symbol(library, c"omp_get_thread_num")?;
        // SAFETY: the runtimes of GCC, LLVM and Intel all have both functions, with these types, and
        // finding them keeps their library loaded.
        unsafe {
            Some(Self {
                parallel: std::mem::transmute::<usize, Parallel>(parallel),
                thread_number: std::mem::transmute::<usize, ThreadNumber>(thread_number),
            })
        }
    }

    /// Lends the team to this thread.
    pub fn lend(self) -> Loan {
        Loan(LENT.replace(Some(self)), std::marker::PhantomData)
    }

    /// The team that this thread has on loan.
    pub fn lent() -> Option<Self> {
        LENT.get()
    }

    /// Calls `body` with its number on each of at most `threads` threads, and waits for them. This
    /// thread is number 0. A panic in `body` aborts.
    pub fn run(self, threads: usize, body: &(dyn Fn(usize) + Sync)) {
        type Job<'a> = (ThreadNumber, &'a (dyn Fn(usize) + Sync));
        unsafe extern "C" fn work(job: *mut c_void) {
            // SAFETY: this is the job below, which outlives the parallel region.
            let (thread_number, body) = unsafe { *job.cast::<Job<'_>>() };
            // SAFETY: as in `Team::of`.
            body(unsafe { thread_number() } as usize);
        }
        let mut job: Job<'_> = (self.thread_number, body);
        // SAFETY: as in `Team::of`. It returns when every thread has.
        unsafe { (self.parallel)(work, (&raw mut job).cast(), threads as c_uint, 0) }
    }
}
