//! A target whose memory shows up stray accesses.
//!
//! Host memory lies between two pages that cannot be touched, flush against one of them, and starts
//! as 0xff, which reads as NaN. The slack on the other side is checked when it is freed. The CUDA
//! simulator's memory has such checks already, and needs only that buffers do not share an arena.

use std::sync::{Arc, Mutex, PoisonError};

use tenfuse_ir::kernel::Kernel;
use tenfuse_ir::{Address, Claim, Device, Memory, PackJob, Queue, Result, Target, Tensor, ensure};

const POISON: u8 = 0xff;

/// Where buffers go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    /// In arenas, as usual, which tests their plan. Inputs and outputs are the caller's.
    Arena,
    /// Each alone, right after a guard page.
    AfterGuard,
    /// Each alone, right before a guard page, and so aligned no better than its length is.
    BeforeGuard,
}

/// A target, with guarded memory.
pub struct Guarded<T: ?Sized> {
    placement: Placement,
    inner: Box<T>,
}

impl Guarded<dyn Target> {
    /// Wraps a target.
    pub fn new(inner: Box<dyn Target>, placement: Placement) -> Arc<Self> {
        Arc::new(Self { placement, inner })
    }
}

// SAFETY: the inner target compiles and packs.
unsafe impl Target for Guarded<dyn Target> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn claims(&self, claim: Claim) -> bool {
        self.inner.claims(claim)
    }

    fn packs(&self, kernel: &Kernel, buffer: usize) -> bool {
        self.inner.packs(kernel, buffer)
    }

    fn widens_weights(&self) -> bool {
        self.inner.widens_weights()
    }

    fn reduces_rows_serially(&self) -> bool {
        self.inner.reduces_rows_serially()
    }

    fn pack(&self, jobs: &[PackJob<'_>]) -> Result<Vec<Tensor>> {
        self.inner.pack(jobs)
    }

    fn load(&self, kernels: &[Kernel]) -> Result<Box<dyn Device>> {
        Ok(Box::new(Guarded { placement: self.placement, inner: self.inner.load(kernels)? }))
    }
}

// SAFETY: host memory is the inner device's own kind, and each allocation has the bytes asked for.
// The CPU's kernels need no more alignment than that of their elements.
unsafe impl Device for Guarded<dyn Device> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    /// Saying no makes the VM copy inputs, outputs and constants to memory from here.
    fn is_host(&self) -> bool {
        self.inner.is_host() && !self.isolates_buffers()
    }

    fn isolates_buffers(&self) -> bool {
        self.placement != Placement::Arena
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        if !self.inner.is_host() {
            return self.inner.allocate(bytes);
        }
        let pages = Pages::new(bytes)?;
        let offset = if self.placement == Placement::AfterGuard { 0 } else { pages.len - bytes };
        Ok(Box::new(Buffer { pages, offset, bytes }))
    }

    fn threads(&self) -> usize {
        self.inner.threads()
    }

    fn run_tasks(&self, tasks: usize, body: &(dyn Fn(usize) + Sync)) {
        self.inner.run_tasks(tasks, body);
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        self.inner.queue()
    }
}

/// Poisoned pages between two guard pages.
#[derive(Clone, Copy)]
struct Pages {
    start: usize,
    len: usize,
}

/// Pages are reused, since mapping them would take most of the time. Their lengths are powers of
/// two, so that few are ever needed.
static SPARE: Mutex<Vec<Pages>> = Mutex::new(Vec::new());

impl Pages {
    fn new(bytes: usize) -> Result<Self> {
        // SAFETY: this only reads a setting.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let len = bytes.max(page).next_power_of_two();
        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(position) = spare.iter().rposition(|pages| pages.len == len) {
            return Ok(spare.swap_remove(position));
        }
        let (flags, open) =
            (libc::MAP_PRIVATE | libc::MAP_ANON, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the mapping is new, and only its middle is opened and written.
        unsafe {
            let whole =
                libc::mmap(std::ptr::null_mut(), len + 2 * page, libc::PROT_NONE, flags, -1, 0);
            let start = whole.wrapping_byte_add(page);
            let mapped = whole != libc::MAP_FAILED && libc::mprotect(start, len, open) == 0;
            ensure!(mapped, Memory, "cannot map {len} bytes");
            start.cast::<u8>().write_bytes(POISON, len);
            Ok(Self { start: start as usize, len })
        }
    }
}

struct Buffer {
    pages: Pages,
    offset: usize,
    bytes: usize,
}

impl Memory for Buffer {
    fn address(&self) -> Address {
        (self.pages.start + self.offset) as Address
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the pages are this buffer's alone, and no kernel runs while it is freed.
        let all =
            unsafe { std::slice::from_raw_parts_mut(self.pages.start as *mut u8, self.pages.len) };
        all[self.offset..][..self.bytes].fill(POISON);
        let is_intact = all.iter().fold(POISON, |common, byte| common & byte) == POISON;
        assert!(
            is_intact || std::thread::panicking(),
            "a write missed a buffer of {} bytes",
            self.bytes
        );
        SPARE
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .extend(is_intact.then_some(self.pages));
    }
}
