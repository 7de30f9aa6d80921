//! The work that a stream has been given, which runs as late as it can.
//!
//! Nothing runs until the host waits for it, directly or through an event. So code that reads a
//! result without waiting finds the old contents, and code that changes an operand too early gets
//! a wrong result, every time.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::work::Work;

enum Item {
    Work(Work),
    Wait(Mark),
}

#[derive(Default)]
pub struct Backlog {
    /// Whether it and the default stream wait for each other.
    pub blocks: bool,
    /// What has not started, and how many items and operations it has ever been given.
    pending: Mutex<(VecDeque<Item>, usize, u64)>,
    /// Held while an item runs.
    running: Mutex<()>,
    done: AtomicUsize,
}

/// A point in a stream's work.
#[derive(Clone)]
pub struct Mark {
    backlog: Arc<Backlog>,
    items: usize,
    /// The operations before it. Events measure this, and not time.
    pub clock: u64,
}

impl Backlog {
    pub fn new(blocks: bool) -> Arc<Self> {
        Arc::new(Self { blocks, ..Self::default() })
    }

    fn add(&self, item: Item) {
        let (pending, items, clock) = &mut *self.pending.lock().unwrap();
        (*items, *clock) = (*items + 1, *clock + u64::from(matches!(item, Item::Work(_))));
        pending.push_back(item);
    }

    pub fn push(&self, work: Work) {
        self.add(Item::Work(work));
    }

    pub fn wait_for(&self, mark: Mark) {
        if !mark.is_reached() {
            self.add(Item::Wait(mark));
        }
    }

    /// The end of what it has been given.
    pub fn mark(self: &Arc<Self>) -> Mark {
        let (_, items, clock) = *self.pending.lock().unwrap();
        Mark { backlog: self.clone(), items, clock }
    }
}

impl Mark {
    pub fn is_reached(&self) -> bool {
        self.backlog.done.load(Ordering::Acquire) >= self.items
    }

    /// Runs the work before it, and what that waits for, and nothing else.
    pub fn reach(&self) {
        let backlog = &self.backlog;
        while !self.is_reached() {
            let running = backlog.running.lock().unwrap();
            let mut pending = backlog.pending.lock().unwrap();
            if self.is_reached() {
                return;
            }
            if let Some(Item::Wait(other)) = pending.0.front()
                && !other.is_reached()
            {
                // The other stream may in turn wait for this one, on another thread.
                let other = other.clone();
                drop((pending, running));
                other.reach();
                continue;
            }
            let item = pending.0.pop_front();
            drop(pending);
            if let Some(Item::Work(work)) = item {
                work.run();
            }
            backlog.done.fetch_add(1, Ordering::Release);
        }
    }
}
