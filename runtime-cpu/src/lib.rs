//! Microkernels, weight packing and the thread pool of tenfuse (internal).
//!
//! Generated code handles elementwise work. Contractions need the widest vectors and careful use of
//! the caches, so they are routines in this crate: [`matmul()`], [`conv()`] and [`attention()`].
//! Each takes plain numbers and raw pointers, and runs in a [`Context`]. The crate contains no
//! compiler, so that programs compiled ahead of time can link against it.
//!
//! # Guarantees
//!
//! - **The same bits at any thread count.** Threads split rows and columns, never a sum. The
//!   algorithm and the order of each sum depend on sizes, strides and the [`Candidate`] alone.
//! - **No access outside the operands**, and no assumption about their alignment: weights come
//!   straight from a mapped file.
//! - **No allocation** once a context's scratch has grown.
//! - **NaN and infinities go where the definition puts them.**
//!
//! # Design
//!
//! One register tile (`strip`) does the multiplications of every matrix product, and is written
//! once over a small vector trait (`simd`). It reads its left operand in place through two strides
//! and its right operand in panels (`panels`), and applies the [`Epilogue`] before it stores. It
//! is as wide as the registers allow, and blocks are as wide as the processor's `caches` allow.
//!
//! | Work | Method | Why |
//! |---|---|---|
//! | Matrix product | Strips of A pass over a cached block of B, while the next block is prefetched | Inference uses each weight for few rows, so waiting for weights costs more than packing A would gain |
//! | f64 | The same, with two lanes for each element | Only the multiply-add differs |
//! | 8-bit integers | Four terms at a time into each 32-bit sum, and the zero points afterwards | That is what the processors' dot products do, and it is exact |
//! | Convolution of 8-bit integers | The same tile, which finds each pixel of a window in a table of addresses. For a depthwise filter a word holds four lines | No window is copied |
//! | Weights in blocks | Multiplied as integers if the rows may be rounded. Otherwise decoded, in registers for a few rows and else a cached block at a time | Memory holds only the codes |
//! | Convolution | The same, on windows gathered a block at a time; 1×1 reads in place | The block stays in cache, where a whole matrix of windows would not |
//! | Up to four input channels | The register tile reads each term in place, in a padded copy of some lines | Such windows take nearly as long to gather as to multiply |
//! | 3×3, stride 1 | Winograd tiles of 4×4 or 2×2, chosen by a cost model | Up to four times fewer multiplications. Weights are transformed in cache during the call, since holding them so would take four times the memory |
//! | Other windows, stride 1 | Winograd tiles along each line, of four to six results from seven products | About half the multiplications, for filters of any size and in one dimension too |
//! | Depthwise, with few taps | The register tile across channels | There is no sum over channels to make a product of |
//! | Small groups, and other depthwise filters | Windows slide over a copy in which each lane has its own group's input | Vectors stay full, and neighbouring taps share their loads |
//! | Attention | Blocks of transposed scores with an online softmax, less those that the mask hides | Memory is linear in the length, and keys and values need no packing |
//!
//! Constant weights are rearranged once, by a [`PackPlan`]. The [`Pool`] is this crate's own because
//! a decoding step has hundreds of forks of a few microseconds each, which is less than a
//! general-purpose pool takes to wake a thread.

mod attention;
mod blocks;
mod caches;
mod candidates;
mod context;
mod conv;
mod device;
mod epilogue;
mod error;
mod format;
pub mod image;
mod integer;
mod launch;
mod matmul;
mod operand;
mod pack;
mod panels;
mod peak;
mod pool;
mod routines;
mod simd;
mod split;
mod strip;
mod view;

pub use attention::{Attention, attention, attention_gradient};
pub use blocks::{BlockMatmul, block_matmul};
pub use candidates::Candidate;
pub use context::Context;
pub use conv::{Conv, Filter, conv};
pub use device::CpuDevice;
pub use epilogue::{Epilogue, Rows, Sink, Tile, TileFn};
pub use error::Error;
pub use integer::Integers;
pub use integer::conv::{IntegerConv, integer_conv};
pub use integer::matmul::{IntegerMatmul, integer_matmul};
pub use launch::{
    Arguments, AttentionPlan, Bounds, EpiloguePlan, KernelFn, Loaded, LoopAxis, LoopsPlan, Plan,
    RowsPlan, TransposePlan,
};
pub use matmul::doubles::double_matmul;
pub use matmul::{Matmul, matmul};
pub use operand::{Matrices, Tensor4, Weights};
pub use pack::PackPlan;
pub use pool::Pool;
pub use routines::{Real, Routine, RoutineFn, elementary};
pub use simd::Isa;
