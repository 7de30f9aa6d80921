//! Operations on traced tensors, named as in PyTorch.
//!
//! An operand is anything that converts to a [`Var`](crate::Var). A negative axis counts from the
//! end. No operation panics: one that fails makes [`trace`](crate::trace) return its error.

mod activation;
mod attention;
mod bits;
mod call;
pub(crate) mod control;
mod create;
pub(crate) mod custom;
mod detection;
mod elementwise;
mod encoding;
mod index;
mod linear;
mod loss;
mod normalize;
pub(crate) mod notation;
mod patches;
mod prelude;
mod promote;
mod quantized;
mod random;
pub(crate) mod recurrent;
mod reduce;
mod resample;
mod sample;
mod select;
mod sequence;
mod signal;
mod trigonometry;
mod view;
mod window;

pub use self::activation::*;
pub use self::attention::*;
pub use self::bits::*;
pub use self::call::call;
pub use self::control::{checkpoint, cond, while_loop};
pub use self::create::*;
pub use self::custom::{custom_gradient, scan};
pub use self::detection::*;
pub use self::elementwise::*;
pub use self::encoding::*;
pub use self::index::*;
pub use self::linear::*;
pub use self::loss::*;
pub use self::normalize::*;
pub use self::notation::{compute, reduce};
pub use self::patches::*;
pub use self::quantized::*;
pub use self::random::*;
pub use self::reduce::*;
pub use self::resample::*;
pub use self::sample::*;
pub use self::select::*;
pub use self::sequence::*;
pub use self::signal::*;
pub use self::trigonometry::*;
pub use self::view::*;
pub use self::window::*;
pub use tenfuse_ir::ReduceOp;
