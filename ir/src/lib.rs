//! Types, symbolic sizes and the three IR levels of tenfuse.
//!
//! This crate is internal: use `tenfuse`, which re-exports what is stable.

mod cache;
mod convert;
mod error;
mod float_mode;
pub mod graph;
mod guard;
mod host;
pub mod interp;
pub mod kernel;
pub mod limits;
mod mapped;
mod names;
mod origin;
pub mod program;
mod run_options;
mod scalar;
mod signature;
mod size;
pub mod spell;
mod target;
mod tensor;
pub mod text;
mod threads;
mod types;

pub use cache::cache_folder;
pub use error::{Error, ErrorKind, Result};
pub use float_mode::StandardFloats;
pub use graph::{Builder, Composite, Graph, Node, Op, Value};
pub use guard::{Condition, Guard, Relation};
pub use host::HostBuffer;
pub use mapped::{Hold, Sources, open_file, release as release_pages};
pub use names::{list, unlisted};
pub use origin::{Origin, Source};
pub use run_options::{CancelToken, RunOptions};
pub use scalar::{BinaryOp, CompareOp, Real, ReduceOp, Scalar, UnaryOp};
pub use signature::{Bindings, Port, check_collected, index_out_of_range};
pub use size::{Atom, Size, Term};
pub use target::{
    Address, Claim, Device, Fault, Launch, Memory, PackJob, PeakRates, Queue, Target,
};
pub use tensor::{Element, Tensor};
pub use threads::{MOST_THREADS, default_threads};
pub use types::{DType, TensorType};

/// A hash of this crate's source.
pub const FINGERPRINT: &str = env!("TENFUSE_FINGERPRINT");
