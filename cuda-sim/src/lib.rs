//! A stand-in for the CUDA driver that runs kernels on the host and checks what they do.
//!
//! The library exports the driver's functions, NVRTC's and some of cuBLASLt's. It is for tests,
//! through `cargo xtask cuda-sim -- COMMAND`. `docs/cuda-sim.md` says what it checks and misses.
//!
//! A kernel's source travels from `nvrtc` to `driver` behind its cubin (`image`). At its first
//! launch it is cut out of the module (`source`), compiled by g++ with a call before each access to
//! memory (`object`), and run with a stack for each thread (`grid`).

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod allocation;
mod driver;
mod error;
mod gpu;
mod grid;
mod image;
mod kernel;
mod nvrtc;
mod object;
mod source;
