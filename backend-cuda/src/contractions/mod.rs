//! Kernels with an anchor: matrix products, convolutions and attention.
//!
//! The algorithms are templates in the `.cu` files here. A generated function describes its
//! operands and its epilogue as lambdas, and calls one of them.

mod attention;
mod depthwise;
mod pack;
mod product;
mod schedule;
mod tiling;
mod view;

use tenfuse_ir::kernel::{Anchor, Kernel};
use tenfuse_ir::{Claim, DType, Result, ensure, unlisted};

pub(crate) use self::pack::{pack, packs};
use self::product::Product;
use crate::arch::{Arch, Config};
use crate::code::Code;
use crate::plan::{Call, Generated};

/// As [`tenfuse_ir::Target::claims`].
pub(crate) fn claims(_config: Config, claim: Claim) -> bool {
    let is_supported = |dtype: DType| dtype == DType::F32 || dtype.is_half();
    match claim {
        Claim::MatMul(dtype) | Claim::Conv(dtype) => is_supported(dtype),
        Claim::Attention { dtype, depth: Some(depth), width: Some(width), .. } => {
            is_supported(dtype) && depth.max(width) <= attention::WIDEST
        }
        Claim::InPlace => true,
        _ => false,
    }
}

/// Writes the functions of a kernel with an anchor. Their names start with `name`.
#[deny(clippy::wildcard_enum_match_arm)]
pub(crate) fn generate(
    config: Config,
    name: &str,
    kernel: &Kernel,
    anchor: &Anchor,
) -> Result<Generated> {
    let hardware = Hardware::new(config, kernel.buffers[anchor.operands()[0].buffer].dtype);
    let Generated { functions, planner } = match anchor {
        Anchor::MatMul(matmul) => {
            schedule::generate(hardware, name, Product::matmul(kernel, matmul))
        }
        Anchor::Conv(conv) if depthwise::suits(conv) => depthwise::generate(name, kernel, conv),
        Anchor::Conv(conv) => schedule::generate(hardware, name, Product::conv(kernel, conv)),
        Anchor::AttentionGradient(_) | Anchor::Scan(_) | Anchor::Sort(_) => {
            tenfuse_ir::bail!(Internal, "cuda has no contraction {anchor}")
        }
        Anchor::Attention(attention) => attention::generate(hardware, name, kernel, attention)?,
        other => unlisted(other),
    };
    // Every allocation is aligned, so no function has a variant for a buffer that is not.
    let planner = Box::new(move |call: &Call| {
        let aligned = (0..call.buffers.len()).all(|buffer| call.is_aligned(buffer, 16));
        ensure!(aligned, Internal, "a buffer of a contraction is not aligned to 16 bytes");
        planner(call)
    });
    Ok(Generated { functions, planner })
}

/// What a GPU offers for operands of one type.
#[derive(Clone, Copy, Debug)]
struct Hardware {
    dtype: DType,
    /// Whether products run on the tensor cores.
    tensor_cores: bool,
    /// Whether copies to shared memory run in the background.
    copies_ahead: bool,
    /// The shared memory that a block can have on every GPU that runs the code, in bytes.
    shared: i64,
}

impl Hardware {
    fn new(config: Config, dtype: DType) -> Self {
        let ampere = config.arch >= Arch(80);
        Self {
            dtype,
            tensor_cores: ampere && (dtype.is_half() || config.tf32),
            copies_ahead: ampere,
            shared: if ampere { 99 << 10 } else { 64 << 10 },
        }
    }

    /// The elements in 16 bytes.
    fn chunk(self) -> i64 {
        16 / self.dtype.bytes() as i64
    }

    /// The template with which a warp multiplies tiles.
    fn arithmetic(self) -> &'static str {
        if self.tensor_cores { "tf_mma_warp" } else { "tf_fma_warp" }
    }

    /// The size of a `tf_tile`.
    fn tile_bytes(self, lines: i64, depth: i64, deep: bool) -> i64 {
        let elements = if deep { lines * (depth + self.chunk()) } else { depth * (lines + 8) };
        elements * self.dtype.bytes() as i64
    }
}

/// Starts a function that uses views and tiles, and these further templates.
fn start<'a>(kernel: &'a Kernel, templates: &'static str) -> Code<'a> {
    let mut code = Code::new(kernel);
    code.least_blocks(1);
    let shared = [include_str!("ptx.cu"), include_str!("view.cu"), include_str!("tile.cu")];
    shared.into_iter().chain([templates]).for_each(|support| code.require(support));
    code
}
