//! The VM, on programs lowered from small graphs, and on a device that the tests can watch.

mod calls;
mod carry;
mod device;
mod harness;
mod memory;
#[allow(dead_code, reason = "the fuzzer uses the rest")]
#[path = "../../../fuzz/src/rng.rs"]
mod rng;
mod routines;
