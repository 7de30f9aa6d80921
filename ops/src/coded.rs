//! Weights and tables in codes that no target multiplies directly, and so are decoded first.

use tenfuse_ir::Tensor;
use tenfuse_ir::graph::BlockMatrix;

use crate::bits::Digits;
use crate::prelude::*;
use crate::quantize::Granularity;

/// The 4-bit floats of bitsandbytes, as shares of the largest.
pub const FLOAT_LEVELS: [f32; 16] = {
    let (twelfths, mut levels, mut code) = ([0.0, 0.0625, 8., 12., 4., 6., 2., 3.], [0.0; 16], 0);
    while code < 8 {
        (levels[code], levels[code + 8]) = (twelfths[code] / 12.0, -twelfths[code] / 12.0);
        code += 1;
    }
    levels
};

/// QLoRA's 4-bit normal floats, which are quantiles of a normal distribution.
#[rustfmt::skip]
pub const NORMAL_LEVELS: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

/// A tensor whose elements each pick one of 16 levels, the first of a byte by its high bits. Each
/// `block` of elements, in row-major order, has a scale.
pub fn from_levels(
    b: &mut Builder,
    [bytes, scales]: [Value; 2],
    levels: &[f32; 16],
    block: usize,
    shape: &[Size],
) -> Result {
    ensure!(b.dtype(bytes) == DType::U8, Model, "{} are not packed weights", b[bytes].ty);
    let (count, bytes, scales) =
        (shape.iter().product::<Size>(), flat(b, bytes)?, flat(b, scales)?);
    let bytes = b.conform(bytes, &[count.ceil_div(2)], "the packed data has the wrong length")?;
    let scales = b.conform(scales, &[count.ceil_div(block)], "there is not one scale per block")?;
    let pairs = (0..256).flat_map(|byte| [levels[byte / 16], levels[byte % 16]]);
    let pairs = b.add(Op::Constant(Tensor::new(&[256, 2], pairs.collect())?), &[])?;
    let picked = b.take(pairs, bytes, 0)?;
    let picked = flat(b, picked)?;
    let picked = b.slice(picked, 0, Span::new(0, count))?;
    let (dtype, wide) = (b.dtype(scales), b.dtype(scales).computed());
    let scales = Granularity { axis: 0, block: Some(block) }.spread(b, scales, picked)?;
    let values =
        formula(b, [picked, scales], |[x, scale]| (x.cast(wide) * scale.cast(wide)).cast(dtype))?;
    b.reshape(values, shape)
}

/// The f32 `[n, depth]` weights of a matrix whose columns take their scale and zero point from the
/// blocks that `groups` names, and not from the ones that they lie in.
pub fn regrouped(b: &mut Builder, matrix: &BlockMatrix, groups: Value) -> Result {
    let (spec, depth) = (matrix.spec, Size::from(matrix.depth));
    let digits = Digits { radix: 1 << spec.bits, count: 8 / spec.bits };
    let bytes = b.slice(matrix.codes, 1, Span::new(0, depth.ceil_div(digits.count)))?;
    let (codes, groups) = (digits.split(b, bytes, &depth)?, flat(b, groups)?);
    let groups = b.slice(groups, 0, Span::new(0, depth))?;
    let groups = as_indices(b, groups)?;
    let groups = never_from_end(b, groups)?;
    let zero = match matrix.zero {
        Some(zero) => b.take(zero, groups, 1)?,
        None => b.number(codes, spec.middle().into()),
    };
    let operands = [codes, zero, b.take(matrix.scale, groups, 1)?];
    formula(b, operands, |terms| {
        let [code, zero, scale] = terms.map(|term| term.cast(DType::F32));
        (code - zero) * scale
    })
}

/// Indices into an axis, of which those out of range pick zeros.
pub struct LenientPicks {
    /// The i64 positions, counted from the start. They are 0 where the index is out of range.
    pub positions: Value,
    is_outside: Value,
}

impl LenientPicks {
    /// For an axis of this length. A negative index counts from its end.
    pub fn new(b: &mut Builder, indices: Value, len: &Size) -> Result<Self> {
        let indices = as_indices(b, indices)?;
        let at = formula(b, [indices], |[at]| at.unless(at.below(0.0), at + len))?;
        let is_outside = formula(b, [at], |[at]| at.below(0.0) | at.at_least(len))?;
        Ok(Self { positions: formula(b, [at], |[at]| at.unless(is_outside, 0.0))?, is_outside })
    }

    /// The block that each position lies in.
    pub fn blocks(&self, b: &mut Builder, block: usize) -> Result {
        b.binary_with(Div, self.positions, block as f64)
    }

    /// Puts the zeros in what was gathered along `axis`.
    pub fn blank(&self, b: &mut Builder, picked: Value, axis: usize) -> Result {
        let mut shape = b.shape(self.is_outside).to_vec();
        shape.resize(rank(b, picked) - axis, Size::ONE);
        let is_outside = b.reshape(self.is_outside, &shape)?;
        formula(b, [picked], |[x]| x.unless(is_outside, 0.0))
    }
}
