//! The virtual machine of tenfuse: it runs a program on a device, and contains no compiler.
//!
//! This crate is internal: use `tenfuse`.

mod frame;
mod machine;
mod memory;
mod routines;

pub use machine::Machine;
