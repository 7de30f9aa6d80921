//! What each thread has asked of the driver, for tests to count.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};

use super::Out;
use crate::error::{Code, require};

macro_rules! counters {
    ($($variant:ident $name:literal)*) => {
        /// `docs/cuda-sim.md` says what each counts.
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Counter { $($variant),* }
        const NAMES: &[(&str, Counter)] = &[$(($name, Counter::$variant)),*];
    };
}
counters! {
    Kernels "kernels" Launches "launches" Replays "replays" Graphs "graphs" Updates "updates"
    ToDevice "to_device" ToHost "to_host" Pageable "pageable" Waits "waits" Allocations "allocations"
    Products "products"
}

thread_local!(static COUNTS: RefCell<BTreeMap<Counter, u64>> = RefCell::default());

pub fn count(counter: Counter, more: usize) {
    // A thread that is ending may still free things.
    let _ = COUNTS.try_with(|all| *all.borrow_mut().entry(counter).or_default() += more as u64);
}

exports! {
    // Not the driver's.
    fn cudaSimCount(name: *const c_char, total: Out<u64>) {
        require!(!name.is_null(), InvalidValue, "the name is null");
        // SAFETY: the caller passes a string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let found = NAMES.iter().find(|(known, _)| *known == name);
        let (_, counter) = found.ok_or(Code::NotFound.because(format!("nothing counts {name}")))?;
        total.set(COUNTS.with_borrow(|all| all.get(counter).copied().unwrap_or(0)))
    }
}
