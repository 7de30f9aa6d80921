//! The device that is simulated.

use std::sync::LazyLock;

use crate::error::{Code, Result};

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
/// The shared memory that a block may use without opting in to more.
pub const DEFAULT_SHARED: usize = 48 << 10;

/// What differs between devices.
pub struct Gpu {
    /// The compute capability, as in `sm_80`.
    pub arch: u32,
    pub memory: usize,
    pub max_shared: usize,
    processors: u32,
    threads_per_processor: u32,
}

/// The device that the environment asks for.
pub fn get() -> Result<&'static Gpu> {
    static GPU: LazyLock<Result<Gpu>> = LazyLock::new(from_environment);
    GPU.as_ref().map_err(Clone::clone)
}

fn from_environment() -> Result<Gpu> {
    let name = std::env::var("CUDA_SIM_ARCH").unwrap_or_else(|_| "sm_80".into());
    let (arch, shared_kib, processors, threads_per_processor) = match name.as_str() {
        "sm_75" => (75, 64, 40, 1024),
        "sm_80" => (80, 163, 108, 2048),
        "sm_86" => (86, 99, 82, 1536),
        "sm_89" => (89, 99, 128, 1536),
        "sm_90" => (90, 227, 132, 2048),
        _ => {
            let known = "sm_75, sm_80, sm_86, sm_89 and sm_90";
            return Err(Code::NoDevice.because(format!("CUDA_SIM_ARCH={name} is none of {known}")));
        }
    };
    let memory = std::env::var("CUDA_SIM_MEMORY").map_or(Ok(16 << 30), |bytes| bytes.parse());
    let memory =
        memory.map_err(|_| Code::NoDevice.because("CUDA_SIM_MEMORY is not a number of bytes"))?;
    Ok(Gpu { arch, memory, max_shared: shared_kib << 10, processors, threads_per_processor })
}

impl Gpu {
    /// The value of a `CUdevice_attribute`.
    pub fn attribute(&self, attribute: usize) -> Option<u32> {
        Some(match attribute {
            1 => MAX_THREADS,
            2..=4 => MAX_BLOCK[attribute - 2],
            5..=7 => MAX_GRID[attribute - 5],
            8 => DEFAULT_SHARED as u32,
            10 => 32,             // Warp size.
            12 | 82 => 65_536,    // Registers for a block, and for a multiprocessor.
            13 | 36 => 1_000_000, // Core and memory clocks, in kHz.
            16 => match std::env::var("CUDA_SIM_PROCESSORS") {
                Ok(count) => count.parse().ok().filter(|&count| count > 0)?,
                Err(_) => self.processors,
            },
            37 => 4096,     // Width of the memory bus.
            38 => 40 << 20, // Size of the L2 cache.
            39 => self.threads_per_processor,
            41 | 115 => 1, // Unified addressing, and memory pools.
            75 => self.arch / 10,
            76 => self.arch % 10,
            81 => self.max_shared as u32 + 1024, // Shared memory of a multiprocessor.
            97 => self.max_shared as u32,
            _ => return None,
        })
    }
}
