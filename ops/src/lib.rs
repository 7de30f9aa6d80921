//! The meaning of each operator, written once for every front end.
//!
//! An operator is a function that *spells* it: it adds the primitives that compute it to a builder.
//! Names, defaults and type promotion are left to the front ends. Unless a function says otherwise,
//! its operands have one element type, and a half type is computed in f32 and rounded once. At a kink,
//! the gradient is PyTorch's.
//!
//! This crate is internal: use `tenfuse`, which re-exports what is stable.

#![forbid(unsafe_code)]

pub mod activation;
pub mod arithmetic;
pub mod attention;
pub mod bits;
pub mod coded;
pub mod complex;
pub mod create;
pub mod distance;
pub mod einsum;
pub mod elementary;
pub mod encoding;
pub mod experts;
pub mod fourier;
pub mod gamma;
pub mod gates;
pub mod gguf;
pub mod gradients;
pub mod index;
pub mod inline;
pub mod linear;
pub mod loss;
pub mod minifloat;
pub mod normalize;
pub mod notation;
pub mod order;
pub mod overlap;
pub mod pad;
mod parts;
pub mod pointwise;
pub mod pool;
mod prelude;
pub mod promote;
pub mod quantize;
pub mod ragged;
pub mod random;
pub mod recurrent;
pub mod reduce;
pub mod resize;
pub mod sample;
pub mod scale;
pub mod select;
pub mod signal;
pub mod sliding;
pub mod stateful;
pub mod steps;
pub mod strided;
mod transposed;
pub mod view;
pub mod window;

pub use self::parts::*;
