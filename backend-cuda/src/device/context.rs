//! A device's context, and the objects that live in it.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags, CUresult};
use tenfuse_ir::{Address, Memory, Result, error};

use super::driver::{Gpu, call, found};

/// A device's primary context, which other CUDA libraries in the process share.
///
/// It is retained and never released. The last release would reset it, and the next module would
/// have to start it again.
pub(super) struct Context {
    handle: sys::CUcontext,
}

// SAFETY: a context may be current in any number of threads at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Keeps a context current in this thread. Dropping it brings back the one from before, so that
/// another library's choice of device survives our calls.
pub(super) struct Current {
    /// What to bring back, unless the context was current already.
    before: Option<sys::CUcontext>,
}

impl Context {
    pub fn retain(gpu: &Gpu) -> Result<Arc<Self>> {
        let mut handle = ptr::null_mut();
        // SAFETY: the device came from the driver.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, gpu.handle)) }?;
        Ok(Arc::new(Self { handle }))
    }

    pub fn enter(&self) -> Result<Current> {
        let mut before = ptr::null_mut();
        // SAFETY: the pointer is to a handle.
        unsafe { call!(cuCtxGetCurrent(&mut before)) }?;
        if before == self.handle {
            return Ok(Current { before: None });
        }
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxSetCurrent(self.handle)) }?;
        Ok(Current { before: Some(before) })
    }

    /// Makes an object with `create`, which is given where to put its handle.
    ///
    /// # Safety
    /// `destroy` must be what frees the object that `create` makes when it succeeds.
    pub unsafe fn own<H: Copy + Default>(
        self: &Arc<Self>,
        create: impl FnOnce(*mut H) -> Result<()>,
        destroy: unsafe fn(H) -> CUresult,
    ) -> Result<Owned<H>> {
        let (_current, mut handle) = (self.enter()?, H::default());
        create(&mut handle)?;
        Ok(Owned { handle, destroy, context: self.clone() })
    }

    /// Makes an event, with flags such as that for no timing.
    pub fn event(self: &Arc<Self>, flags: CUevent_flags) -> Result<Owned<sys::CUevent>> {
        // SAFETY: this pair of functions belongs together.
        unsafe { self.own(|at| call!(cuEventCreate(at, flags as u32)), found::cuEventDestroy_v2) }
    }

    /// Makes later work on `then` wait for what `first` has been given so far.
    ///
    /// # Safety
    /// Both must be live streams of this context.
    pub unsafe fn order(self: &Arc<Self>, first: sys::CUstream, then: sys::CUstream) -> Result<()> {
        let (_current, event) =
            (self.enter()?, self.event(CUevent_flags::CU_EVENT_DISABLE_TIMING)?);
        // SAFETY: the caller vouches for the streams. The wait outlives the event's handle.
        unsafe {
            call!(cuEventRecord(event.handle, first))?;
            call!(cuStreamWaitEvent(then, event.handle, 0))
        }
    }

    /// Allocates page-locked memory on the host, which kernels can reach too.
    pub fn pin(self: &Arc<Self>, bytes: usize) -> Result<Owned<*mut c_void>> {
        let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: this pair of functions belongs together.
        let pinned =
            unsafe { self.own(|at| call!(cuMemHostAlloc(at, bytes, flags)), found::cuMemFreeHost) };
        pinned.map_err(|error| error.at(format_args!("{bytes} bytes of page-locked memory")))
    }

    /// Allocates memory, aligned to 256 bytes.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Owned<Address>> {
        let refusal = || error!(Memory, "cannot allocate {bytes} bytes of CUDA device memory");
        // The driver refuses 0 bytes, and atomics on narrow types touch whole 32-bit words.
        let padded = bytes.max(1).checked_next_multiple_of(4).ok_or_else(refusal)?;
        // SAFETY: the pointer is to an address, and this pair of functions belongs together.
        unsafe {
            let create = |address| match found::cuMemAlloc_v2(address, padded) {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY | CUresult::CUDA_ERROR_INVALID_VALUE => {
                    Err(refusal())
                }
                status => super::driver::check("cuMemAlloc", status),
            };
            self.own(create, found::cuMemFree_v2)
        }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(before) = self.before {
            // SAFETY: this undoes `enter`, in the same thread. A null handle unbinds the context.
            let _ = unsafe { call!(cuCtxSetCurrent(before)) };
        }
    }
}

/// An object of the driver's, which is destroyed when this is dropped.
pub(super) struct Owned<H: Copy> {
    pub handle: H,
    destroy: unsafe fn(H) -> CUresult,
    context: Arc<Context>,
}

// SAFETY: the driver's handles belong to a context, and not to a thread.
unsafe impl<H: Copy> Send for Owned<H> {}
// SAFETY: sharing gives only the handle's value, and every use of that is unsafe in its own right.
unsafe impl<H: Copy> Sync for Owned<H> {}

impl<H: Copy> Drop for Owned<H> {
    fn drop(&mut self) {
        // Entering fails only when the driver has shut down, and has freed everything itself.
        if let Ok(_current) = self.context.enter() {
            // SAFETY: `own` was promised that this frees the object, which nothing uses afterwards.
            let _ = unsafe { (self.destroy)(self.handle) };
        }
    }
}

impl Memory for Owned<Address> {
    fn address(&self) -> Address {
        self.handle
    }
}
