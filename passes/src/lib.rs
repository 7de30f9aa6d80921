//! Graph rewrites, fusion, lowering and memory planning for tenfuse.
//!
//! [`Pipeline`] takes a graph through simplification, legalisation and fusion, and [`lower`] makes
//! the kernels and the program. Nothing here names a back end: it asks the target what it can do.
//!
//! This crate is internal: use `tenfuse`.

#![forbid(unsafe_code)]

mod anchors;
mod autodiff;
mod contractions;
mod convolutions;
mod fixed;
mod fuse;
mod layout;
mod legalize;
mod loops;
pub mod lora;
mod lower;
mod memory;
mod names;
mod pattern;
mod pipeline;
mod precision;
mod projections;
pub mod quantize;
mod quantized;
mod reductions;
mod rewrite;
mod sampling;
mod simplify;
mod slices;
pub mod training;
mod views;
mod widened;
mod windows;

pub use autodiff::{Differentiated, differentiate, no_such};
pub use fuse::Fused;
pub use lower::{Constant, Lowered, Packing, Parts, lower, update_in_place};
pub use names::NamePattern;
pub use pipeline::Pipeline;
pub use precision::Precision;
pub use rewrite::{Site, rewrite};
pub use simplify::drop_custom_gradients;
