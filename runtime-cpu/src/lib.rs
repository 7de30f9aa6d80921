//! Microkernels, weight packing and the thread pool of tenfuse (internal).

mod attention;
mod context;
mod conv;
mod direct;
mod epilogue;
mod error;
mod matmul;
mod operand;
mod pool;
mod simd;

pub use attention::Attention;
pub use context::Context;
pub use conv::{Conv, Filter};
pub use direct::{PackPlan, attention, conv, matmul};
pub use epilogue::{Epilogue, Rows, Sink, Tile, TileFn};
pub use error::Error;
pub use matmul::Matmul;
pub use operand::{Matrices, Tensor4, Weights};
pub use pool::Pool;
pub use simd::Isa;
