//! The CPU target of tenfuse, on Cranelift (internal).
//!
//! A kernel takes these steps:
//!
//! 1. `plan` decides how it is launched. A contraction goes to a routine of the runtime, with as
//!    much of its epilogue as runs in registers (`epilogue`).
//! 2. `schedule` orders the loops of what remains, writes out a short reduction (`unroll`), and
//!    picks the axis to vectorise and the width.
//! 3. `lower` writes Cranelift IR. The code refers to nothing outside itself, so it needs no
//!    relocations and can be placed anywhere.
//! 4. Cranelift compiles that if its vectors have 128 bits, and `wide` if they have more.
//! 5. `jit` makes it executable, or `object` puts it in an object file.

mod codegen;
mod epilogue;
mod jit;
mod lower;
mod object;
mod pack;
mod plan;
mod platform;
mod regroup;
mod schedule;
mod target;
mod transpose;
mod unroll;
mod walk;
mod wide;

pub use object::{Contents, Object};
pub use target::CpuTarget;
pub use tenfuse_runtime_cpu::image::Stamp;
