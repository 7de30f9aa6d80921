//! The virtual machine of tenfuse: it runs a program on a device, and contains no compiler.
//!
//! A [`Machine`] is immutable and shared. Each running call has a worker to itself, with a queue and
//! a stack of frames. Workers keep their memory, so a steady-state call allocates only its outputs.
//!
//! This crate is internal: use `tenfuse`.

mod carry;
mod context;
mod control;
mod frame;
mod machine;
mod memory;
mod ports;
mod resident;
mod routines;
mod trace;
mod worker;

pub use carry::Carried;
pub use machine::{Machine, Request};
pub use resident::{DeviceTensor, Home, Resident};
pub use trace::{Collector, Event, Trace};

/// A hash of this crate's source.
pub const FINGERPRINT: &str = env!("TENFUSE_FINGERPRINT");
