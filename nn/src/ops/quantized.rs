//! Quantised tensors, in which a code stands for `(code - zero_point) * scale`.

use tenfuse_ir::graph::{BlockMatrix, BlockSpec};
use tenfuse_ops::quantize::{self, Granularity};
use tenfuse_ops::{gguf, single};

use super::prelude::*;
use super::promote::{implicit, real};
use super::{ConvOptions, cast, conv, flatten, matmul, reshape};

options! {
    /// How scales and zero points spread over a tensor. One of a single element serves all of it.
    QuantizeOptions {
        /// The axis along which they vary.
        axis: i64 = 1,
        /// How many neighbours along that axis share one. They then have the tensor's rank, and
        /// otherwise are vectors.
        block_size: Option<usize> = None,
        /// The result's type. By default codes have that of the zero point, or else u8, and floats
        /// that of the scale.
        dtype: Option<DType> = None,
    }
}

impl QuantizeOptions {
    fn granularity(&self) -> Result<Granularity> {
        ensure!(self.block_size != Some(0), Model, "block_size cannot be 0");
        Ok(Granularity { axis: self.axis, block: self.block_size })
    }
}

/// A zero point for codes of this type. Only a number is converted, since a tensor might wrap around.
fn zero_for(zero: &Var, dtype: DType) -> Result<Var> {
    let converts = matches!(zero.0, Repr::Number(_)) && zero.dtype()?.is_integer();
    ensure!(converts || zero.dtype()? == dtype, Model, "{zero} is no zero point for {dtype}");
    implicit(zero, dtype)
}

functions! {
    /// The integer codes `round(x / scale) + zero_point`, which saturate.
    quantize_linear(x, scale, zero_point: Option<Var>, options: &QuantizeOptions) = {
        let (zero, each) = (zero_point.unwrap_or_else(|| 0.into()), options.granularity()?);
        let own = if matches!(zero.0, Repr::Number(_)) { DType::U8 } else { zero.dtype()? };
        let (dtype, wide) = (options.dtype.unwrap_or(own), real(x.dtype()?).computed());
        build(
            [&cast(x, wide), &cast(scale, wide), &zero_for(&zero, dtype)?],
            |b, [x, scale, zero]| {
                let (scale, zero) = (each.spread(b, scale, x)?, each.spread(b, zero, x)?);
                quantize::quantize(b, x, scale, zero)
            },
        )
    };
    /// The floats `(codes - zero_point) * scale`.
    dequantize_linear(codes, scale, zero_point: Option<Var>, options: &QuantizeOptions) = {
        let (dtype, each) = (options.dtype.unwrap_or(real(scale.dtype()?)), options.granularity()?);
        ensure!(dtype.is_float(), Model, "cannot dequantise to {dtype}");
        let zero = optional(&zero_point.map(|zero| zero_for(&zero, codes.dtype()?)).transpose()?)?;
        build([codes, &cast(scale, dtype.computed())], |b, [codes, scale]| {
            let zero = zero.map(|zero| each.spread(b, zero, codes)).transpose()?;
            let scale = each.spread(b, scale, codes)?;
            quantize::dequantize(b, codes, scale, zero, dtype)
        })
    };
}

/// `x` as u8 codes that span its own range and 0, with their f32 scale and their zero point.
#[track_caller]
pub fn dynamic_quantize_linear(x: impl Into<Var>) -> [Var; 3] {
    let x = &x.into();
    several(try_step("dynamic_quantize_linear", &[x], || {
        build_all([&cast(x, DType::F32)], |b, [x]| {
            let axes = Vec::from_iter(0..rank(b, x));
            let [codes, scale, zero] = quantize::over_own_range(b, x, &axes)?;
            Ok([codes, single(b, scale)?, single(b, zero)?])
        })
    }))
}

/// Codes less a zero point that broadcasts to them, in the form that the compiler's integer routines know.
fn centred(codes: &Var, zero: Option<Var>) -> Result<Var> {
    let zero = optional(&zero.map(|zero| zero_for(&zero, codes.dtype()?)).transpose()?)?;
    build([codes], |b, [codes]| quantize::centred(b, codes, zero))
}

functions! {
    /// The exact i32 [`matmul`] of codes, each less a zero point that broadcasts to it.
    matmul_integer(a, b, a_zero_point: Option<Var>, b_zero_point: Option<Var>) =
        Ok(matmul(centred(a, a_zero_point)?, centred(b, b_zero_point)?));
}

/// The exact i32 [`conv`] of codes, each less its zero point, for which the padding stands. The weight
/// may have one for each output channel.
#[track_caller]
pub fn conv_integer(
    x: impl Into<Var>,
    weight: impl Into<Var>,
    x_zero_point: Option<Var>,
    weight_zero_point: Option<Var>,
    groups: usize,
    options: &ConvOptions,
) -> Var {
    step("conv_integer", [x.into(), weight.into()], |[x, weight]| {
        let mut column = vec![Size::ONE; weight.rank()?.max(1)];
        column[0] = (-1).into();
        let shaped = |zero: Option<Var>, codes: &Var, shape: &[Size]| -> Result<Option<Var>> {
            zero.map(|zero| Ok(reshape(zero_for(&zero, codes.dtype()?)?, shape))).transpose()
        };
        let x = centred(x, shaped(x_zero_point, x, &[])?)?;
        let weight = centred(weight, shaped(weight_zero_point, weight, &column)?)?;
        Ok(conv(x, weight, None, groups, options))
    })
}

options! {
    /// The format of the weights of [`matmul_nbits`].
    BlockOptions {
        /// The bits in a code: 2, 4 or 8.
        bits: usize = 4,
        /// How many neighbours in a row share a scale and a zero point.
        block_size: usize = 32,
        /// Whether each block of the input may be rounded to 8 bits, which is faster.
        round_input: bool = false,
    }
}

functions! {
    /// `x` times the transpose of an `[outputs, inputs]` weight that is quantised in blocks along its
    /// rows.
    ///
    /// The codes are u8 rows of whole blocks, as [`pack_bits`](super::pack_bits) gives them. The scales
    /// and the zero points are `[outputs, blocks]`, and without zero points the middle code stands for 0.
    matmul_nbits(x, codes, scales, zero_points: Option<Var>, options: &BlockOptions) = {
        let dtype = x.dtype()?;
        ensure!(dtype.computed() == DType::F32, Model, "the input cannot be {dtype}");
        let Some(depth) = x.shape()?.last().and_then(Size::as_usize) else {
            bail!(Model, "the input must have a last axis of a fixed size")
        };
        let spec = BlockSpec::new(options.bits, options.block_size).rounding(options.round_input);
        let zero = optional(&zero_points)?;
        build([x, &flatten(codes, 1, -1), scales], |b, [x, codes, scale]| {
            BlockMatrix { spec, depth, codes, scale, zero }.product(b, x)
        })
    };
}

/// The f32s of this shape that a vector of bytes holds, in a block format of GGUF such as `"q4_k"`.
#[track_caller]
pub fn dequantize_gguf(bytes: impl Into<Var>, format: &str, shape: &[Size]) -> Var {
    let format = format.to_lowercase();
    let format = format!("gguf:{}", format.trim_start_matches("gguf:"));
    node("dequantize_gguf", [bytes.into()], |b, [bytes]| gguf::decode(b, bytes, &format, shape))
}
