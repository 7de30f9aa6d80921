//! The CUDA target of tenfuse (internal).
//!
//! Each kernel becomes one or more functions in header-free CUDA C, and a planner that picks among
//! them at each launch. NVRTC compiles them to cubins. NVRTC, the driver and any cuBLASLt are
//! loaded at run time, so one binary builds without a toolkit and runs without a GPU.

mod arch;
mod cache;
mod chain;
mod code;
mod compile;
mod contractions;
mod device;
mod find;
mod gemm;
mod loops;
mod nvrtc;
mod plan;
mod routines;
mod system;
mod target;

pub use arch::Arch;
pub use target::CudaTarget;
