//! Types, symbolic sizes and the three IR levels of tenfuse.
//!
//! This crate is internal: use `tenfuse`, which re-exports what is stable.

mod error;
mod host;
pub mod kernel;
mod names;
mod scalar;
mod size;
mod target;
mod tensor;
mod types;

pub use error::{Error, ErrorKind, Result};
pub use host::HostBuffer;
pub use names::list;
pub use scalar::{BinaryOp, CompareOp, Real, ReduceOp, Scalar, UnaryOp};
pub use size::{Atom, Size, Term};
pub use target::{Address, Claim, Device, Fault, Launch, Memory, PackJob, Queue, Target};
pub use tensor::{Element, Tensor};
pub use types::{DType, TensorType};
