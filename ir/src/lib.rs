//! Types, symbolic sizes and the three IR levels of tenfuse.
//!
//! This crate is internal: use `tenfuse`, which re-exports what is stable.

mod convert;
mod error;
pub mod formula;
pub mod graph;
mod guard;
pub mod interp;
pub mod kernel;
pub mod limits;
mod names;
mod origin;
pub mod pager;
pub mod program;
mod run_options;
mod scalar;
mod signature;
mod size;
mod split_mix;
mod target;
mod tensor;
pub mod text;
mod types;

pub use error::{Error, ErrorKind, Result};
pub use graph::{Builder, Composite, Graph, Node, Op, Value};
pub use guard::{Condition, Guard, Relation};
pub use names::{list, unlisted};
pub use origin::{Origin, Source};
pub use run_options::{CancelToken, RunOptions};
pub use scalar::{BinaryOp, CompareOp, Real, ReduceOp, Scalar, UnaryOp};
pub use signature::{Bindings, Port, REFUSED, check_collected, index_out_of_range};
pub use size::{Atom, Size, Term};
pub use split_mix::SplitMix;
pub use target::{
    Address, Claim, Device, DeviceStream, Fault, Launch, Memory, PackJob, PeakRates, Queue, Target,
};
pub use tensor::{Element, Tensor};
pub use types::{DType, TensorType};

/// A hash of this crate's source.
pub const FINGERPRINT: &str = env!("TENFUSE_FINGERPRINT");
