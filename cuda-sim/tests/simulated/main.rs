//! Each of the simulator's checks catches a planted fault, and passes the same code without it.

mod builtins;
mod driver;
mod graphs;
mod harness;
mod kernels;
mod streams;
