//! Hunts miscompilations: random graphs run on a target and in the interpreter, and must agree.
//!
//! A seed decides everything: the graph, its inputs and how it is compiled. This crate is for
//! tests and is never shipped; docs/testing.md says how to run it.

mod check;
mod data;
mod export;
mod generate;
mod guarded;
mod judge;
mod rng;
mod shrink;

pub use check::{Backend, Tally, check, check_with};
pub use generate::{differentiable, generate};
pub use guarded::{Guarded, Placement};
pub use rng::Rng;
pub use shrink::shrink;
