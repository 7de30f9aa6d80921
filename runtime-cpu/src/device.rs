//! The CPU as a [`Device`].

use std::sync::Arc;
use std::time::{Duration, Instant};

use tenfuse_host::HostBuffer;
use tenfuse_ir::kernel::Reg;
use tenfuse_ir::{Address, Device, Fault, Launch, Memory, PeakRates, Queue, Result, error};

use crate::launch::Workspace;
use crate::{Context, Isa, Loaded, Pool};

/// Kernels, and the threads that run them.
pub struct CpuDevice {
    program: Arc<Program>,
    pool: Arc<Pool>,
    isa: Isa,
}

struct Program {
    kernels: Vec<Loaded>,
    _code: Box<dyn Send + Sync>,
}

impl CpuDevice {
    /// Makes a device. Packed weights must have been packed for `isa`.
    ///
    /// # Safety
    /// Each function must do what its plan expects, and stay callable until `code` is dropped.
    pub unsafe fn new(
        kernels: Vec<Loaded>,
        code: Box<dyn Send + Sync>,
        pool: Arc<Pool>,
        isa: Isa,
    ) -> Self {
        Self { program: Arc::new(Program { kernels, _code: code }), pool, isa }
    }
}

// SAFETY: each allocation is a `HostBuffer`, and whoever made the device vouched for its kernels.
unsafe impl Device for CpuDevice {
    fn name(&self) -> &str {
        "cpu"
    }

    fn is_host(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(HostBuffer::zeroed(bytes)?))
    }

    fn threads(&self) -> usize {
        self.pool.threads()
    }

    fn run_tasks(&self, tasks: usize, body: &(dyn Fn(usize) + Sync)) {
        self.pool.run(tasks, &|task, _| body(task));
    }

    fn peak_rates(&self) -> Option<PeakRates> {
        crate::peak::peak_rates(&self.pool, self.isa)
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        let workspace = Workspace::new(Context::new(self.pool.clone(), self.isa));
        Ok(Box::new(CpuQueue { program: self.program.clone(), workspace, fault: None }))
    }
}

/// Does all its work at once.
struct CpuQueue {
    program: Arc<Program>,
    workspace: Workspace,
    fault: Option<Fault>,
}

impl Queue for CpuQueue {
    unsafe fn write(&mut self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the caller promises that many bytes at `to`.
        unsafe { (to as *mut u8).copy_from(from.as_ptr(), from.len()) };
        Ok(())
    }

    unsafe fn read(&mut self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: the caller promises that many bytes at `from`.
        unsafe { to.as_mut_ptr().copy_from(from as *const u8, to.len()) };
        Ok(())
    }

    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()> {
        let kernel = self.program.kernels.get(launch.kernel);
        let kernel = kernel.ok_or_else(|| error!(Internal, "no kernel {}", launch.kernel))?;
        // SAFETY: the contracts are the same.
        if let Some((check, index)) = unsafe { self.workspace.run(kernel, &launch) }? {
            self.fault.get_or_insert(Fault::new(launch.tag, Reg::from_u32(check), index));
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<Option<Fault>> {
        Ok(self.fault.take())
    }

    fn time(&mut self, work: &mut dyn FnMut(&mut dyn Queue) -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        work(self)?;
        Ok(start.elapsed())
    }
}
