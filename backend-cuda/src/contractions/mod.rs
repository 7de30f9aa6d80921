//! Kernels with an anchor: matrix products, convolutions and attention.
//!
//! The algorithms are templates in the `.cu` files here. A generated function describes its
//! operands and its epilogue as lambdas, and calls one of them.

mod attention;
mod blocks;
mod depthwise;
mod hardware;
mod pack;
mod plain;
mod product;
mod schedule;
mod tiling;
mod view;

use tenfuse_ir::kernel::{Anchor, Kernel};
use tenfuse_ir::{Claim, DType, Result, ensure, unlisted};

use self::hardware::Hardware;
pub(crate) use self::pack::{pack, packs};
use self::plain::Plain;
use self::product::Product;
use crate::arch::Config;
use crate::code::Code;
use crate::device::cublas::Cublas;
use crate::plan::{Call, Generated};

/// As [`tenfuse_ir::Target::claims`].
pub(crate) fn claims(_config: Config, claim: Claim) -> bool {
    let is_supported = |dtype: DType| dtype == DType::F32 || dtype.is_half();
    match claim {
        Claim::MatMul(dtype) | Claim::Conv(dtype) => is_supported(dtype),
        Claim::Attention { dtype, depth: Some(depth), width: Some(width), .. } => {
            is_supported(dtype) && depth.max(width) <= attention::WIDEST
        }
        Claim::IntegerMatMul | Claim::IntegerConv | Claim::BlockMatMul | Claim::CodedMatMul => true,
        Claim::InPlace | Claim::HalfWeights | Claim::Chains => true,
        _ => false,
    }
}

/// As [`tenfuse_ir::Target::candidates`].
pub(crate) fn candidates(config: Config, kernel: &Kernel) -> Vec<String> {
    let Some(anchor) = &kernel.anchor else { return Vec::new() };
    let product = match anchor {
        Anchor::MatMul(matmul) => Product::matmul(kernel, matmul),
        Anchor::Conv(conv) if !depthwise::suits(conv) => Product::conv(kernel, conv),
        _ => return Vec::new(),
    };
    let hardware = Hardware::of(config, kernel, anchor);
    let plain = Plain::of(hardware, &product).filter(|_| matches!(Cublas::find(), Ok(Some(_))));
    let blas = plain.into_iter().flat_map(|plain| plain.candidates());
    blas.chain(schedule::candidate_names(hardware, &product)).collect()
}

/// Writes the functions of a kernel with an anchor. Their names start with `name`.
#[deny(clippy::wildcard_enum_match_arm)]
pub(crate) fn generate(
    config: Config,
    name: &str,
    kernel: &Kernel,
    anchor: &Anchor,
) -> Result<Generated> {
    let hardware = Hardware::of(config, kernel, anchor);
    let Generated { functions, planner } = match anchor {
        Anchor::MatMul(matmul) => multiply(hardware, name, Product::matmul(kernel, matmul)),
        Anchor::Conv(conv) if depthwise::suits(conv) => depthwise::generate(name, kernel, conv),
        Anchor::Conv(conv) => multiply(hardware, name, Product::conv(kernel, conv)),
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

/// Writes the functions of a product, with those that let cuBLASLt stand in for them.
fn multiply(hardware: Hardware, name: &str, product: Product) -> Generated {
    let plain =
        Plain::of(hardware, &product).and_then(|it| Some((it.functions(name, &product)?, it)));
    let own = schedule::generate(hardware, name, product);
    match plain {
        Some((functions, plain)) => plain.add(functions, own),
        None => own,
    }
}

/// Starts a function that uses views and tiles, and these further templates.
fn start<'a>(
    hardware: Hardware,
    kernel: &'a Kernel,
    templates: &'static str,
    is_short: bool,
) -> Code<'a> {
    let mut code = Code::new(kernel).with_short_indices(is_short);
    code.least_blocks(1);
    // The simulator sees no `__CUDA_ARCH__`, and must take the path that the GPU does.
    code.require(match hardware.is_turing {
        true => "constexpr bool TF_TURING = true;\n",
        false => "constexpr bool TF_TURING = false;\n",
    });
    let shared = [include_str!("ptx.cu"), include_str!("view.cu"), include_str!("tile.cu")];
    shared.into_iter().chain([templates]).for_each(|support| code.require(support));
    code
}
