//! The numeric suite: every target against the interpreter.
//!
//! It runs on the CPU, or on the targets listed in `TENFUSE_TEST_TARGETS`. It reads no files, so
//! the binary can be taken to another machine.

mod blocks;
mod contractions;
mod draws;
mod dynamic;
mod elementwise;
mod gradients;
mod harness;
mod loops;
mod movement;
mod notation;
mod precision;
mod quantized;
mod random;
mod reductions;
mod rewrites;
mod routines;
mod schedules;
mod slices;
mod training;
