//! Writing models directly: tracing, operations and modules.
//!
//! This crate is internal: use `tenfuse`, which re-exports what is stable.
//!
//! The graph under construction belongs to the thread, so that a number, a parameter or
//! [`ops::zeros`] needs no handle to it. A failed operation gives a [`Var`] that passes its error on,
//! and [`trace`] returns the first one. That is what lets operators be overloaded without panics.

#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod bridge;
pub mod layers;
mod module;
mod names;
pub mod ops;
mod options;
mod parameter;
mod state;
mod step;
mod trace;
mod var;

pub use trace::{IntoOutputs, Spec, trace};
pub use var::Var;
