//! What a model or a tensor file may ask for. `docs/limits.md` states the same for users.
//!
//! Each limit is far above real use. They keep a small file from taking the stack, the memory or
//! hours.

use crate::{Result, ensure};

/// The axes of a tensor.
pub const AXES: usize = 24;
/// The bytes of a tensor, with its empty axes counted as 1 so that its strides fit too. Sums of
/// many such sizes still fit in 64 bits.
pub const TENSOR_BYTES: u64 = 1 << 56;
/// The entries of an ONNX operand that lists sizes or axes.
pub const LIST_ENTRIES: usize = 1 << 16;

/// The names and functions in a size, once it is multiplied out.
pub const SIZE_PARTS: usize = 10_000;
/// How deeply `div`, `mod`, `min`, `max` and `broadcast` nest in a size.
pub const SIZE_DEPTH: usize = 100;
/// How deeply brackets and signs nest in text IR. Each level of a size can print as two.
pub const TEXT_DEPTH: usize = 256;
/// How deeply protobuf messages nest. The number is prost's, and a subgraph takes three levels.
pub const MESSAGE_DEPTH: usize = 100;
/// How deeply ONNX functions and subgraphs nest, counted together.
pub const FUNCTION_DEPTH: usize = 64;
/// How deeply ONNX loops nest. A body is imported again whenever a carried size turns out to
/// change, which takes time that is exponential in the depth.
pub const LOOP_DEPTH: usize = 8;

/// The nodes of a graph, and of an ONNX model whose functions are inlined and maps unrolled.
pub const NODES: usize = volume(1 << 24, 1 << 14) as usize;
/// The bytes of the tensors that one text fills with a value, or with random numbers.
pub const GENERATED_BYTES: u64 = volume(16 << 30, 1 << 16);
/// The bytes that the compressed arrays of an `.npz` archive come to.
pub const NPZ_BYTES: u64 = volume(64 << 30, 1 << 22);
/// The bytes beyond its own that a `.pt2` archive comes to, once its compressed entries are inflated
/// and its strided tensors copied.
pub const PT2_BYTES: u64 = volume(16 << 30, 1 << 22);
/// The bytes that the compressed sections of a `.tfx` file come to. Weights are not among them.
pub const TFX_BYTES: u64 = volume(2 << 30, 1 << 22);

/// The total [work](crate::interp::work) of the nodes that one ONNX import folds. It is also the
/// most multiply-adds in any one node that the `fold-constants` pass evaluates.
pub const FOLDING_WORK: usize = volume(1 << 26, 1 << 18) as usize;
/// The total multiply-adds that the `fold-products` pass spends on one graph.
pub const PRODUCT_WORK: usize = volume(1 << 38, 1 << 18) as usize;
/// The elements that the `fold-constants` pass may make for any graph, however few its constants.
pub const FOLDED_ELEMENTS: usize = 1 << 28;
/// The further elements that it may make for each element of the graph's constants.
pub const FOLDING_GROWTH: usize = 16;

/// A fuzzer would take honest work near a limit for a hang, so its builds have a lower one.
const fn volume(limit: u64, when_fuzzing: u64) -> u64 {
    if cfg!(fuzzing) { when_fuzzing } else { limit }
}

/// Refuses a rank above [`AXES`].
pub fn check_axes(rank: usize) -> Result<()> {
    ensure!(rank <= AXES, Unsupported, "{rank} axes are over the limit of {AXES}");
    Ok(())
}

/// Refuses a count above [`NODES`].
pub fn check_nodes(count: usize) -> Result<()> {
    ensure!(count <= NODES, Unsupported, "the model expands to over the limit of {NODES} nodes");
    Ok(())
}

/// Refuses a length above [`LIST_ENTRIES`].
pub fn check_list(len: usize) -> Result<()> {
    let fits = len <= LIST_ENTRIES;
    ensure!(fits, Unsupported, "a list of {len} sizes is over the limit of {LIST_ENTRIES}");
    Ok(())
}

/// The bytes of a tensor whose empty axes count as 1, unless they are above [`TENSOR_BYTES`].
pub(crate) fn span(element: usize, shape: impl IntoIterator<Item = usize>) -> Option<usize> {
    let span = shape.into_iter().try_fold(element, |n, size| n.checked_mul(size.max(1)));
    span.filter(|&bytes| bytes as u64 <= TENSOR_BYTES)
}
