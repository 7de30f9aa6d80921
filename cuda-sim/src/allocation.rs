//! Device memory.
//!
//! The addresses that the driver hands out lie in a range that is never mapped, so the host faults
//! on them. The bytes are `SPAN` higher, and a launch adds that to its pointer arguments. No address
//! is used twice, so a stale pointer is always recognised.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Result, require};

/// Linux puts nothing in the two spans from here. They are not reserved, so that the simulator runs
/// under a limit on address space.
const BASE: usize = 3 << 44;
const SPAN: usize = 1 << 44;
/// The least distance between allocations, so that a stray access seldom lands in another.
const GAP: usize = 1 << 20;
/// A GPU promises this alignment, so the simulator gives no more.
const ALIGNMENT: usize = 256;
/// Fresh memory reads as NaN or -1.
pub const POISON: u8 = 0xff;

/// Maps fresh pages at an address that is free, or anywhere if it is 0.
pub fn map(address: usize, bytes: usize) -> Option<usize> {
    let fixed = if address == 0 { 0 } else { libc::MAP_FIXED_NOREPLACE };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | fixed;
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: with these flags, no mapping is replaced.
    let start = unsafe { libc::mmap(address as *mut c_void, bytes, protection, flags, -1, 0) };
    (start != libc::MAP_FAILED).then_some(start as usize)
}

/// Whether an address is, or could have been, one that the driver handed out.
pub fn is_device_address(address: usize) -> bool {
    address.wrapping_sub(BASE) < SPAN
}

/// Where the byte at a device address is kept.
pub fn storage(address: usize) -> usize {
    address + SPAN
}

/// One allocation, which is unmapped when it is dropped.
pub struct Allocation {
    /// Its device addresses.
    pub range: Range<usize>,
}

impl Allocation {
    pub fn new(bytes: usize) -> Result<Self> {
        static USED: AtomicUsize = AtomicUsize::new(0);
        let room = bytes.next_multiple_of(GAP) + 2 * GAP;
        let offset = USED.fetch_add(room, Ordering::Relaxed);
        require!(offset + room <= SPAN, OutOfMemory, "the simulator has used up its addresses");
        let page = BASE + offset + GAP;
        let mapped = map(storage(page), ALIGNMENT + bytes);
        require!(mapped == Some(storage(page)), OutOfMemory, "the host cannot map {bytes} bytes");
        let start = page + ALIGNMENT;
        // SAFETY: the bytes were just mapped.
        unsafe { (storage(start) as *mut u8).write_bytes(POISON, bytes) };
        explain_host_faults();
        Ok(Self { range: start..start + bytes })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let page = storage(self.range.start - ALIGNMENT);
        // SAFETY: the pages are this allocation's own.
        unsafe { libc::munmap(page as *mut c_void, ALIGNMENT + self.range.len()) };
    }
}

/// Makes a fault on a device address say what it is before the process dies of it.
fn explain_host_faults() {
    static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();
    extern "C" fn handle(signal: i32, info: &libc::siginfo_t, _: *mut c_void) {
        const MESSAGE: &str = "cuda-sim: the host dereferenced a device pointer\n";
        // SAFETY: these calls are allowed in a handler. Returning repeats the fault, which then
        // goes to the previous handler.
        unsafe {
            if is_device_address(info.si_addr() as usize) {
                libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            }
            if let Some(previous) = PREVIOUS.get() {
                libc::sigaction(signal, previous, std::ptr::null_mut());
            }
        }
    }
    // SAFETY: a zeroed `sigaction` is valid, and `handle` has the signature for `SA_SIGINFO`.
    PREVIOUS.get_or_init(|| unsafe {
        let [mut action, mut previous]: [libc::sigaction; 2] = std::mem::zeroed();
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGSEGV, &action, &mut previous);
        previous
    });
}
