//! Everything that the one context owns.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use super::backlog::Backlog;
use super::graph::{Executable, Graph};
use super::module::Module;
use super::stream::Event;
use crate::allocation::{Allocation, is_device_address};
use crate::error::{Code, Result, require};
use crate::kernel::Kernel;

/// Any of the driver's opaque pointers. No value is used twice.
pub type Handle = usize;

/// The handle of the primary context.
pub const CONTEXT: Handle = 0x100;

thread_local! {
    /// The calling thread's context, or 0.
    pub static CURRENT: Cell<Handle> = const { Cell::new(0) };
}

pub fn fresh_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

/// The live objects of one kind.
pub struct Table<T>(pub BTreeMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Table<T> {
    pub fn add(&mut self, value: T) -> Handle {
        let handle = fresh_handle();
        self.0.insert(handle, value);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or_else(|| {
            Code::InvalidHandle
                .because(format!("the handle {handle:#x} is destroyed or of the wrong kind"))
        })
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.get(handle)?;
        Ok(self.0.remove(&handle).expect("it was just found"))
    }
}

#[derive(Default)]
pub struct State {
    pub initialised: bool,
    /// The number of times that the context is retained.
    pub retained: usize,
    /// The first fault of a kernel.
    pub fault: Option<Code>,
    /// By their first address.
    pub allocations: BTreeMap<usize, Arc<Allocation>>,
    pub bytes_in_use: usize,
    /// Page-locked host memory with its length, by its address.
    pub pinned: BTreeMap<usize, (usize, Vec<u128>)>,
    pub modules: Table<Module>,
    pub kernels: Table<Arc<Kernel>>,
    pub legacy: Arc<Backlog>,
    pub streams: Table<Arc<Backlog>>,
    pub events: Table<Event>,
    pub graphs: Table<Graph>,
    pub executables: Table<Executable>,
}

pub type Guard = MutexGuard<'static, State>;

/// The state, whatever condition it is in.
pub fn lock() -> Guard {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock().unwrap()
}

/// The state, for a call that needs `cuInit`.
pub fn initialised() -> Result<Guard> {
    let state = lock();
    require!(state.initialised, NotInitialized, "cuInit has not been called");
    Ok(state)
}

/// The state, for a call that needs a current context in which no kernel has faulted.
pub fn current() -> Result<Guard> {
    let state = initialised()?;
    require!(CURRENT.get() == CONTEXT, InvalidContext, "this thread has no current context");
    require!(state.retained > 0, InvalidContext, "the context has been released");
    let fault = state.fault;
    fault.map_or(Ok(state), |code| Err(code.because("")))
}

impl State {
    /// The page-locked memory that holds an address, if any does.
    pub fn pinned(&self, address: usize) -> Option<std::ops::Range<usize>> {
        let (&start, (bytes, _)) = self.pinned.range(..=address).next_back()?;
        Some(start..start + bytes).filter(|range| range.contains(&address))
    }

    /// The allocation that holds `bytes` bytes at an address.
    pub fn allocation(&self, address: usize, bytes: usize) -> Result<Arc<Allocation>> {
        require!(is_device_address(address), InvalidValue, "{address:#x} is a host pointer");
        let before = self.allocations.range(..=address).next_back();
        let Some((_, allocation)) = before.filter(|(_, it)| address <= it.range.end) else {
            return Err(
                Code::InvalidValue.because(format!("{address:#x} is freed or out of bounds"))
            );
        };
        let left = allocation.range.end - address;
        require!(
            bytes <= left,
            InvalidValue,
            "{bytes} bytes overrun an allocation with {left} left"
        );
        Ok(allocation.clone())
    }
}
