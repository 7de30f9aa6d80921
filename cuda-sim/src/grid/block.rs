//! Running one block: a scheduler for its threads, and the functions that they call back.
//!
//! A thread runs until it ends or waits. One that ends hands its stack to the next, so a kernel
//! that never waits uses a single stack.

use std::ops::Range;

use super::Grid;
use super::fiber::{Stacks, switch};
use super::races::{Access, History, Stamp};
use crate::allocation::POISON;
use crate::error::{Code, Failure, Result};
use crate::object::Object;
use crate::source;

const WARP: usize = 32;

/// What a kernel finds at `r15`. `scheduler.h` knows the offsets.
#[repr(C)]
struct Registers {
    thread_index: [u32; 3],
    block_index: [u32; 3],
    block_size: [u32; 3],
    grid_size: [u32; 3],
    access: unsafe extern "C" fn(usize, usize, Access, *mut Runner),
    trap: unsafe extern "C" fn(u32, usize, *mut Runner),
    wait: unsafe extern "C" fn(u32, u32, *const u8, usize, *mut Runner) -> usize,
    dynamic_shared: usize,
    /// The running thread's position in the block.
    thread: usize,
}

/// Why a thread is not running. The numbers are lines of the source.
#[derive(Clone, Copy, PartialEq)]
enum Status {
    New,
    Barrier(u32),
    WarpBarrier(u32),
    Exchange(u32),
    Ended,
}

struct Thread {
    index: [u32; 3],
    status: Status,
    stack: usize,
    stack_pointer: usize,
}

/// What one lane gives to a shuffle, a vote or a matrix instruction.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Slot([u8; 64]);

/// Runs blocks of a grid, one after another, on the calling host thread.
#[repr(C)]
pub struct Runner<'a> {
    registers: Registers,
    grid: &'a Grid<'a>,
    threads: Vec<Thread>,
    stacks: Stacks,
    free_stacks: Vec<usize>,
    scheduler: usize,
    fault: Option<Failure>,
    accesses: usize,

    /// What the running thread may touch, besides the grid's buffers.
    stack: Range<usize>,
    image: Range<usize>,
    static_shared: Range<usize>,
    dynamic_shared: Vec<u128>,

    watched: bool,
    history: History,
    phase: u32,
    warp_phase: u32,

    /// Lanes fill one set while slower ones still read the other.
    slots: [[Slot; WARP]; 2],
    filling: usize,
    /// The votes for the barrier that threads are reaching, and for the one that they are leaving.
    votes: [usize; 2],
}

fn coordinates(position: usize, sizes: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = sizes.map(|size| size as usize);
    [position % x, position / x % y, position / x / y].map(|index| index as u32)
}

/// Whether a range holds all of an access.
fn holds(range: &Range<usize>, address: usize, bytes: usize) -> bool {
    range.start <= address && address.saturating_add(bytes) <= range.end
}

impl<'a> Runner<'a> {
    pub fn new(grid: &'a Grid<'a>) -> Self {
        let shape = grid.shape;
        let mut dynamic_shared = vec![0; shape.dynamic_shared.div_ceil(16)];
        let threads = (0..shape.threads()).map(|position| Thread {
            index: coordinates(position, shape.block),
            status: Status::New,
            stack: 0,
            stack_pointer: 0,
        });
        Self {
            registers: Registers {
                thread_index: [0; 3],
                block_index: [0; 3],
                block_size: shape.block,
                grid_size: shape.grid,
                access,
                trap,
                wait,
                dynamic_shared: dynamic_shared.as_mut_ptr() as usize,
                thread: 0,
            },
            grid,
            threads: threads.collect(),
            stacks: Stacks::new(),
            free_stacks: (0..shape.threads()).collect(),
            scheduler: 0,
            fault: None,
            accesses: 0,
            stack: 0..0,
            image: 0..0,
            static_shared: 0..0,
            dynamic_shared,
            watched: false,
            history: History::default(),
            phase: 0,
            warp_phase: 0,
            slots: [[Slot([POISON; 64]); WARP]; 2],
            filling: 0,
            votes: [0; 2],
        }
    }

    /// Runs a block, looking for races if it is `watched`, and counts its accesses to memory.
    pub fn run(&mut self, object: &Object, block: usize, watched: bool) -> Result<usize> {
        self.registers.block_index = coordinates(block, self.grid.shape.grid);
        (self.watched, self.accesses) = (watched, self.threads.len());
        (self.image, self.static_shared) = (object.layout.image.clone(), object.static_shared());
        self.dynamic_shared.fill(u128::from_ne_bytes([POISON; 16]));
        if !self.static_shared.is_empty() {
            // SAFETY: this host thread's copy of the variables is not in use between blocks.
            unsafe {
                (self.static_shared.start as *mut u8).write_bytes(POISON, self.static_shared.len())
            };
        }
        self.threads.iter_mut().for_each(|thread| thread.status = Status::New);
        // Both orders are used, so that a race through global memory tends to give wrong answers.
        let order = |count: usize| {
            (0..count)
                .map(move |turn| if block.is_multiple_of(2) { count - 1 - turn } else { turn })
        };
        let count = self.threads.len();
        loop {
            self.phase += 1;
            self.votes = [0, self.votes[0]];
            for warp in order(count.div_ceil(WARP)) {
                let lanes = warp * WARP..count.min((warp + 1) * WARP);
                if lanes.len() < WARP {
                    self.slots = [[Slot([POISON; 64]); WARP]; 2];
                }
                loop {
                    for lane in order(lanes.len()) {
                        self.resume(object, lanes.start + lane)?;
                    }
                    match self.common_status(lanes.clone())? {
                        Status::WarpBarrier(_) => self.warp_phase += 1,
                        Status::Exchange(_) => self.filling ^= 1,
                        _ => break,
                    }
                }
            }
            if self.common_status(0..count)? == Status::Ended {
                return Ok(self.accesses);
            }
        }
    }

    /// Runs a thread until it waits, ends or faults.
    fn resume(&mut self, object: &Object, position: usize) -> Result {
        let this = &raw mut *self;
        let thread = &mut self.threads[position];
        if thread.status == Status::New {
            thread.stack = self.free_stacks.pop().expect("there is a stack for each thread");
            let (arguments, end) =
                (self.grid.arguments.as_ptr() as usize, end as *const () as usize);
            // SAFETY: the stack was free.
            thread.stack_pointer = unsafe {
                self.stacks.prepare(thread.stack, object.entry, arguments, this as usize, end)
            };
        }
        (self.registers.thread_index, self.registers.thread) = (thread.index, position);
        self.stack = self.stacks.range(thread.stack);
        // SAFETY: the thread is new or waiting. It reaches the runner through `this` alone, while
        // the scheduler is suspended.
        unsafe { switch(&raw mut (*this).scheduler, thread.stack_pointer) };
        self.fault.take().map_or(Ok(()), Err)
    }

    /// The place at which all of these threads have stopped. Different places are a fault.
    fn common_status(&self, positions: Range<usize>) -> Result<Status> {
        let threads = &self.threads[positions];
        let Some(other) = threads.iter().find(|thread| thread.status != threads[0].status) else {
            return Ok(threads[0].status);
        };
        let [first, other] = [&threads[0], other].map(|thread| match thread.status {
            Status::Barrier(line) | Status::WarpBarrier(line) | Status::Exchange(line) => {
                format!("thread {:?} waits at {}", thread.index, self.quote(line))
            }
            Status::New | Status::Ended => format!("thread {:?} has ended", thread.index),
        });
        let block = self.registers.block_index;
        Err(Code::LaunchFailed.because(format!("block {block:?} diverges: {first}, but {other}")))
    }

    fn quote(&self, line: u32) -> String {
        match source::line(&self.grid.kernel.source, line) {
            Some(text) => format!("`{}`", text.trim()),
            None => "a built-in function".into(),
        }
    }

    /// Notes a fault of the running thread.
    #[cold]
    fn fail(&mut self, code: Code, message: std::fmt::Arguments) {
        let Registers { thread_index, block_index, .. } = self.registers;
        let message = format!("block {block_index:?}, thread {thread_index:?}: {message}");
        self.fault = Some(code.because(message));
    }

    fn dynamic_range(&self) -> Range<usize> {
        let start = self.registers.dynamic_shared;
        start..start + self.grid.shape.dynamic_shared
    }

    /// Whether the running thread may make an access. If not, the fault is noted.
    #[inline(always)]
    fn allows(&mut self, address: usize, bytes: usize, access: Access) -> bool {
        self.accesses += 1;
        let within = |range: &Range<usize>| holds(range, address, bytes);
        if within(&self.stack) {
            true
        } else if within(&self.static_shared) {
            let offset = self.grid.shape.dynamic_shared + address - self.static_shared.start;
            !self.watched || self.is_ordered(offset, bytes, access)
        } else if within(&self.dynamic_range()) {
            !self.watched || self.is_ordered(address - self.registers.dynamic_shared, bytes, access)
        } else if self.grid.buffers.iter().any(within) || within(&self.image) {
            true
        } else {
            self.out_of_bounds(address, bytes, access);
            false
        }
    }

    #[inline(never)]
    fn is_ordered(&mut self, offset: usize, bytes: usize, access: Access) -> bool {
        let thread = self.registers.thread as u16;
        let now = Stamp {
            phase: self.phase,
            warp_phase: self.warp_phase,
            warp: thread / WARP as u16,
            thread,
        };
        let Some(earlier) = self.history.record(offset, bytes, access, now) else { return true };
        let (this, other) = (access.name(), earlier.name());
        self.fail(
            Code::LaunchFailed,
            format_args!(
                "missing barrier between this {this} of shared memory and another thread's {other}"
            ),
        );
        false
    }

    #[cold]
    #[inline(never)]
    fn out_of_bounds(&mut self, address: usize, bytes: usize, access: Access) {
        let shared = [self.static_shared.clone(), self.dynamic_range()]
            .map(|range| ("shared memory", range));
        let global = self.grid.buffers.iter().map(|range| ("an allocation", range.clone()));
        let nearest = global.chain(shared).min_by_key(|(_, range)| {
            range.start.abs_diff(address).min(range.end.abs_diff(address))
        });
        let (name, range) = nearest.expect("shared memory is always a candidate");
        let (offset, size) = (address.wrapping_sub(range.start) as isize, range.len());
        let access = access.name();
        self.fail(
            Code::IllegalAddress,
            format_args!("out-of-bounds {access} of {bytes} bytes at offset {offset} of {name} of {size} bytes"),
        );
    }
}

// The functions below are called by a kernel's thread, with the runner that resumed it.

/// Goes back to the scheduler.
#[inline(always)]
unsafe fn suspend(runner: *mut Runner, status: Status) {
    // SAFETY: the scheduler is suspended in `resume`, so nothing else is using the runner.
    unsafe {
        let Runner { threads, registers, scheduler, .. } = &mut *runner;
        let thread = &mut threads[registers.thread];
        thread.status = status;
        switch(&raw mut thread.stack_pointer, *scheduler);
    }
}

unsafe extern "C" fn end(runner: *mut Runner) {
    // SAFETY: as in `suspend`. The stack is not reused until the scheduler runs.
    unsafe {
        let Runner { threads, registers, free_stacks, .. } = &mut *runner;
        free_stacks.push(threads[registers.thread].stack);
        suspend(runner, Status::Ended);
    }
}

unsafe extern "C" fn access(address: usize, bytes: usize, access: Access, runner: *mut Runner) {
    // SAFETY: as in `suspend`.
    unsafe {
        if !(*runner).allows(address, bytes, access) {
            end(runner);
        }
    }
}

/// `kind` is a `sim::Trap`.
unsafe extern "C" fn trap(line: u32, kind: usize, runner: *mut Runner) {
    let (code, what) = [
        (Code::MisalignedAddress, "misaligned access"),
        (Code::IllegalAddress, "out-of-bounds array index"),
        (Code::LaunchFailed, "integer division by zero"),
        (Code::LaunchFailed, "a mask that is not the full one"),
        (Code::LaunchFailed, "trap"),
    ][kind as u8 as usize];
    // SAFETY: as in `suspend`.
    unsafe {
        (*runner).fail(code, format_args!("{what} at {}", (*runner).quote(line)));
        end(runner);
    }
}

/// `kind` is a `sim::Wait`. A barrier adds up `bytes` over the block. An exchange takes that many
/// bytes of `data`, and gives the address of the warp's slots.
unsafe extern "C" fn wait(
    line: u32,
    kind: u32,
    data: *const u8,
    bytes: usize,
    runner: *mut Runner,
) -> usize {
    // SAFETY: as in `suspend`. `sim::exchange` passes a value that fits a slot.
    unsafe {
        match kind {
            0 => {
                (*runner).votes[0] += bytes;
                suspend(runner, Status::Barrier(line));
                (*runner).votes[1]
            }
            1 => {
                suspend(runner, Status::WarpBarrier(line));
                0
            }
            _ => {
                let slots = &raw mut (*runner).slots[(*runner).filling];
                (*slots)[(*runner).registers.thread % WARP].0.as_mut_ptr().copy_from(data, bytes);
                suspend(runner, Status::Exchange(line));
                slots as usize
            }
        }
    }
}
