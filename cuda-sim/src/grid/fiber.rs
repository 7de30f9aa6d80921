//! Stacks for the threads of a block, and switching between them.

use std::arch::naked_asm;
use std::ops::Range;
use std::sync::Mutex;

use crate::allocation::map;
use crate::gpu::MAX_THREADS;

/// A GPU thread has at most 512 KiB. The odd part spreads the stacks' tops over the cache's sets.
const STRIDE: usize = (640 << 10) + 448;

/// Mappings that are not in use. Keeping them saves a page fault for each thread of each launch.
static SPARE: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// A stack for each thread of the largest block.
pub struct Stacks(usize);

impl Stacks {
    pub fn new() -> Self {
        let bytes = STRIDE * MAX_THREADS as usize;
        Self(SPARE.lock().unwrap().pop().unwrap_or_else(|| {
            let base = map(0, bytes).expect("room for stacks");
            // SAFETY: the advice is about the new mapping, and does not change its contents.
            unsafe { libc::madvise(base as *mut _, bytes, libc::MADV_NOHUGEPAGE) };
            base
        }))
    }

    pub fn range(&self, stack: usize) -> Range<usize> {
        self.0 + stack * STRIDE..self.0 + (stack + 1) * STRIDE
    }

    /// Returns a stack pointer from which [`switch`] calls `entry(argument)` with `r15` set, and
    /// then `exit(r15)`, which must not return.
    ///
    /// # Safety
    /// The stack is one of these, and no thread that will run again is using it.
    pub unsafe fn prepare(
        &self,
        stack: usize,
        entry: usize,
        argument: usize,
        r15: usize,
        exit: usize,
    ) -> usize {
        let frame = [r15, exit, entry, argument, 0, 0, start as *const () as usize];
        let pointer = self.range(stack).end - size_of_val(&frame);
        // SAFETY: by the caller's promise.
        unsafe { (pointer as *mut [usize; 7]).write(frame) };
        pointer
    }
}

impl Drop for Stacks {
    fn drop(&mut self) {
        SPARE.lock().unwrap().push(self.0);
    }
}

#[unsafe(naked)]
unsafe extern "C" fn start() {
    naked_asm!("mov rdi, r12", "call r13", "mov rdi, r15", "call r14", "ud2")
}

/// Suspends the caller, whose stack pointer goes to `save`, and resumes the one at `to`.
///
/// # Safety
/// `to` comes from [`Stacks::prepare`] or from an earlier `save`, and is resumed only once.
#[unsafe(naked)]
pub unsafe extern "C" fn switch(save: *mut usize, to: usize) {
    naked_asm!(
        "push rbp; push rbx; push r12; push r13; push r14; push r15",
        "mov [rdi], rsp",
        "mov rsp, rsi",
        "pop r15; pop r14; pop r13; pop r12; pop rbx; pop rbp",
        "ret",
    )
}
