use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use tenfuse_runtime_cpu::{Context, Error, Isa, Pool};

/// Checks that each task runs once, and that no worker number is in use twice at a time.
fn check_fork(pool: &Pool, tasks: usize) {
    let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
    let working: Vec<_> = (0..pool.threads().min(tasks)).map(|_| AtomicBool::new(false)).collect();
    pool.run(tasks, &|task, worker| {
        assert!(!working[worker].swap(true, SeqCst));
        runs[task].fetch_add(1, SeqCst);
        working[worker].store(false, SeqCst);
    });
    assert!(runs.iter().all(|count| count.load(SeqCst) == 1));
}

#[test]
fn every_task_runs_once_even_with_concurrent_callers() {
    for threads in [1, 2, 7] {
        let pool = Pool::new(threads).unwrap();
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..3000).for_each(|round| check_fork(&pool, round % 40)));
            }
        });
    }
}

#[test]
fn parked_workers_wake_for_the_next_fork() {
    let (pool, all_running) = (Pool::new(4).unwrap(), Barrier::new(4));
    for _ in 0..3 {
        thread::sleep(Duration::from_millis(10));
        let workers = AtomicUsize::new(0);
        pool.run(4, &|_, worker| {
            all_running.wait();
            workers.fetch_or(1 << worker, SeqCst);
        });
        assert_eq!(workers.into_inner(), 0b1111);
    }
}

#[test]
fn a_task_may_fork_again() {
    let pool = Pool::new(3).unwrap();
    pool.run(5, &|_, _| check_fork(&pool, 9));
}

#[test]
fn a_panic_reaches_the_caller_and_spares_the_pool() {
    let pool = Pool::new(3).unwrap();
    let outcome = catch_unwind(AssertUnwindSafe(|| pool.run(8, &|task, _| assert_ne!(task, 7))));
    assert!(outcome.is_err());
    check_fork(&pool, 8);
}

#[test]
fn a_forked_child_can_use_and_drop_the_pool() {
    let pool = Pool::new(3).unwrap();
    check_fork(&pool, 8);
    // SAFETY: the child takes no lock and allocates nothing before it exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let sum = AtomicUsize::new(0);
            pool.run(10, &|task, _| _ = sum.fetch_add(task, SeqCst));
            drop(pool);
            libc::_exit(sum.into_inner() as i32);
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        assert!(libc::WIFEXITED(status));
        assert_eq!(libc::WEXITSTATUS(status), 45);
    }
}

#[test]
fn impossible_requests_are_errors() {
    assert!(matches!(Pool::new(0), Err(Error::Invalid(_))));
    assert!(matches!(Pool::new(usize::MAX), Err(Error::Invalid(_))));
    let mut context = Context::new(Arc::new(Pool::new(2).unwrap()), Isa::best());
    for floats in [1 << 56, usize::MAX] {
        assert!(matches!(context.shared_scratch(floats), Err(Error::OutOfMemory(_))));
        assert!(matches!(
            context.run_with_scratch(2, floats, &|_, _| ()),
            Err(Error::OutOfMemory(_))
        ));
    }
    let scratch = context.shared_scratch(100).unwrap();
    assert_eq!(context.shared_scratch(90).unwrap(), scratch);
}
