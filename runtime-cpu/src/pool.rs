//! A fork-join thread pool for forks that last microseconds.
//!
//! Each thread has a queue, which is one atomic word holding a range of task numbers. A fork deals
//! the tasks out in contiguous ranges; a thread takes from the front of its own range and then
//! steals from the back of the others. So a thread tends to meet the same rows in consecutive
//! operations, can guess its next task when it prefetches, and is never waited for unless it has
//! claimed something: the caller steals whatever a descheduled, parked or vanished worker left.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, hint, io, mem, process, ptr};

use tenfuse_host::{StandardFloats, Team};

use crate::Error;
use crate::error::require;

/// Polls before a waiting thread starts to offer its core to others.
const SPINS: u32 = 2000;
/// How long an idle worker stays awake. It bridges the serial steps between a model's forks.
const AWAKE: Duration = Duration::from_micros(500);

type Body<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// A fork in progress. It lives on the caller's stack.
struct Job<'a> {
    body: Body<'a>,
    /// How many queues were dealt tasks.
    queues: usize,
    unfinished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// One thread's unclaimed tasks, on a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
struct Queue {
    /// The first task in the low half and the end in the high half.
    range: AtomicU64,
    /// The job that `range` belongs to. Only a thread that has claimed a task may follow it.
    job: AtomicPtr<()>,
    parked: AtomicBool,
}

impl Queue {
    fn bounds(range: u64) -> (usize, usize) {
        (range as u32 as usize, (range >> 32) as usize)
    }

    fn has_tasks(&self) -> bool {
        let (first, end) = Self::bounds(self.range.load(Relaxed));
        first < end
    }

    fn claim(&self, from_front: bool) -> Option<usize> {
        let before = self.range.fetch_update(AcqRel, Relaxed, |range| {
            let (first, end) = Self::bounds(range);
            (first < end).then(|| if from_front { range + 1 } else { range - (1 << 32) })
        });
        let (first, end) = Self::bounds(before.ok()?);
        Some(if from_front { first } else { end - 1 })
    }
}

struct Shared {
    queues: Box<[Queue]>,
    stop: AtomicBool,
}

impl Shared {
    fn deal(&self, job: &Job, tasks: usize) {
        let queues = &self.queues[..job.queues];
        let boundary = |owner: usize| (tasks as u64 * owner as u64).div_ceil(job.queues as u64);
        for (owner, queue) in queues.iter().enumerate() {
            queue.job.store(ptr::from_ref(job).cast_mut().cast(), Relaxed);
            queue.range.store(boundary(owner) | boundary(owner + 1) << 32, Release);
        }
    }

    /// Runs `claimed`, if any, and then every task of `job` that is left. Returns how many it ran.
    fn drain(&self, job: &Job, worker: usize, claimed: Option<usize>) -> usize {
        let mut count = 0;
        let mut run = |task| {
            count += 1;
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| (job.body)(task, worker))) {
                *job.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
            }
        };
        claimed.into_iter().for_each(&mut run);
        for owner in (worker..job.queues).chain(0..worker) {
            while let Some(task) = self.queues[owner].claim(owner == worker) {
                run(task);
            }
        }
        count
    }

    fn serve(&self, worker: usize) {
        let (queue, _floats) = (&self.queues[worker], StandardFloats::enter());
        while self.wait_for_tasks(queue) {
            let Some(task) = queue.claim(true) else { continue };
            let job = queue.job.load(Relaxed).cast::<Job>();
            // SAFETY: the claim synchronised with the fork that published `job`, and that fork
            // does not return until the subtraction below has reported the claimed task.
            unsafe {
                let count = self.drain(&*job, worker, Some(task));
                (*job).unfinished.fetch_sub(count, Release);
            }
        }
    }

    /// Returns false when the pool is shutting down.
    fn wait_for_tasks(&self, queue: &Queue) -> bool {
        for _ in 0..SPINS {
            if queue.has_tasks() {
                return true;
            }
            hint::spin_loop();
        }
        let idle_since = Instant::now();
        while !self.stop.load(Acquire) {
            if queue.has_tasks() {
                return true;
            }
            if idle_since.elapsed() < AWAKE {
                thread::yield_now();
                continue;
            }
            queue.parked.store(true, Relaxed);
            // Pairs with the fence in `run_on_workers`: either it sees the flag or this sees the tasks.
            fence(SeqCst);
            if !queue.has_tasks() {
                thread::park();
            }
            queue.parked.store(false, Relaxed);
            // Even if the caller has taken the tasks meanwhile, more forks are likely to follow.
            return true;
        }
        false
    }
}

/// A fixed set of threads that run the tasks of one fork at a time.
pub struct Pool {
    shared: Arc<Shared>,
    /// The queues for threads that are lent, which the workers do not watch.
    for_team: Shared,
    workers: OnceLock<Workers>,
    busy: AtomicBool,
}

struct Workers {
    threads: Vec<JoinHandle<()>>,
    /// The process that they live in.
    process: u32,
}

impl Pool {
    /// Far above any machine's core count; it keeps a mistaken count from exhausting memory.
    pub const MAX_THREADS: usize = 4096;

    /// Starts `threads - 1` workers; the thread that calls [`run`](Self::run) is the last one.
    ///
    /// While a team is on loan, the work goes there, so they start only if it later runs without one.
    pub fn new(threads: usize) -> Result<Self, Error> {
        require(
            (1..=Self::MAX_THREADS).contains(&threads),
            "the thread count must be from 1 to 4096",
        )?;
        let shared = || {
            let queues = (0..threads).map(|_| Queue::default()).collect();
            Shared { queues, stop: AtomicBool::new(false) }
        };
        let pool = Self {
            shared: Arc::new(shared()),
            for_team: shared(),
            workers: OnceLock::new(),
            busy: AtomicBool::new(false),
        };
        let fault = if Team::lent().is_none() { pool.start().1 } else { None };
        fault.map_or(Ok(pool), |fault| Err(Error::Spawn(fault)))
    }

    /// The workers, which the first call starts. That call also gives the reason if some are missing.
    fn start(&self) -> (&Workers, Option<io::Error>) {
        let mut fault = None;
        let workers = self.workers.get_or_init(|| {
            let threads = (1..self.threads()).map_while(|worker| {
                let shared = Arc::clone(&self.shared);
                let builder = thread::Builder::new().name(format!("tenfuse-{worker}"));
                builder.spawn(move || shared.serve(worker)).map_err(|x| fault = Some(x)).ok()
            });
            Workers { threads: threads.collect(), process: process::id() }
        });
        (workers, fault)
    }

    /// The number of threads, counting the caller.
    pub fn threads(&self) -> usize {
        self.shared.queues.len()
    }

    /// Calls `body(task, worker)` once for each task in `0..tasks` and returns when all are done.
    ///
    /// `worker` is below both [`threads`](Self::threads) and `tasks`, and no two tasks of one call
    /// run at the same time with the same `worker`. If the pool is busy with another call, the
    /// caller runs every task itself as worker 0. A panic in `body` resumes in the caller.
    pub fn run(&self, tasks: usize, body: &(dyn Fn(usize, usize) + Sync)) {
        let parallel = tasks > 1 && self.threads() > 1 && u32::try_from(tasks).is_ok();
        if !parallel || self.busy.swap(true, Acquire) {
            return (0..tasks).for_each(|task| body(task, 0));
        }
        let job = Job {
            body,
            queues: tasks.min(self.threads()),
            unfinished: AtomicUsize::new(tasks),
            panic: Mutex::new(None),
        };
        match Team::lent() {
            Some(team) => self.run_on(team, &job, tasks),
            None => self.run_on_workers(&job, tasks),
        }
        self.busy.store(false, Release);
        if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(payload);
        }
    }

    fn run_on(&self, team: Team, job: &Job, tasks: usize) {
        self.for_team.deal(job, tasks);
        // The team keeps one size, since OpenMP ends the threads that a smaller one lacks.
        team.run(self.threads(), &|worker| {
            if worker < job.queues {
                let _floats = StandardFloats::enter();
                self.for_team.drain(job, worker, None);
            }
        });
    }

    fn run_on_workers(&self, job: &Job, tasks: usize) {
        // The caller takes the tasks of any worker that could not start.
        let (workers, _) = self.start();
        self.shared.deal(job, tasks);
        fence(SeqCst);
        for (queue, worker) in self.shared.queues[1..job.queues].iter().zip(&workers.threads) {
            if queue.parked.load(Relaxed) {
                worker.thread().unpark();
            }
        }
        let own = self.shared.drain(job, 0, None);
        let mut polls = 0;
        while job.unfinished.load(Acquire) != own {
            if polls < SPINS {
                polls += 1;
                hint::spin_loop();
            } else {
                thread::yield_now();
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let Some(Workers { threads, process }) = self.workers.take() else { return };
        if process::id() != process {
            // A forked child has the handles but not the threads, so a join would never return.
            return mem::forget(threads);
        }
        self.shared.stop.store(true, Release);
        threads.iter().for_each(|worker| worker.thread().unpark());
        for worker in threads {
            // Workers catch the panics of tasks, so there is no error to report.
            let _ = worker.join();
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("threads", &self.threads()).finish()
    }
}
