//! Hand-built kernels, compiled and compared with a plain evaluation of their meaning.

mod anchors;
mod build;
mod device;
mod harness;
mod indexing;
mod objects;
mod operations;
mod random;
mod reductions;
mod reference;
