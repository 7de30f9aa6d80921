//! Floats of eight bits. An f16 holds any of them exactly, so a graph keeps them in that type.

use tenfuse_ir::Tensor;

use crate::prelude::*;

/// A format. `FN` has no infinities, and `UZ` has NaN in place of -0.
#[derive(Clone, Copy, PartialEq)]
pub struct Minifloat {
    /// The bits of the fraction.
    digits: i32,
    /// The power of two of the least normal number.
    least: i32,
    largest: f64,
    has_infinity: bool,
    has_negative_zero: bool,
}

impl Minifloat {
    /// Four bits of exponent.
    pub const E4M3FN: Self =
        Self { digits: 3, least: -6, largest: 448.0, has_infinity: false, has_negative_zero: true };
    /// Four bits of exponent, with a bias that is one more.
    pub const E4M3FNUZ: Self =
        Self { least: -7, largest: 240.0, has_negative_zero: false, ..Self::E4M3FN };
    /// The high byte of an f16.
    pub const E5M2: Self = Self {
        digits: 2,
        least: -14,
        largest: 57344.0,
        has_infinity: true,
        has_negative_zero: true,
    };
    /// Five bits of exponent, with a bias that is one more.
    pub const E5M2FNUZ: Self =
        Self { least: -15, has_infinity: false, has_negative_zero: false, ..Self::E5M2 };

    fn value(self, code: u8) -> f64 {
        let (exponent, fraction) =
            (i32::from(code & 127) >> self.digits, code % (1 << self.digits));
        let steps = f64::from(fraction) + if exponent > 0 { 2f64.powi(self.digits) } else { 0.0 };
        let size = match steps * 2f64.powi(self.least + exponent.max(1) - 1 - self.digits) {
            _ if code == 128 && !self.has_negative_zero => f64::NAN,
            size if size <= self.largest => size,
            _ if self.has_infinity && fraction == 0 => f64::INFINITY,
            _ => f64::NAN,
        };
        if code < 128 { size } else { -size }
    }

    /// The f16s that a tensor of bytes stands for.
    pub fn decode(self, codes: &Tensor) -> Result<Tensor> {
        let table = Vec::from_iter((0..=255).map(|x| Scalar::from_f64(DType::F16, self.value(x))));
        let values = codes.bytes().iter().map(|&code| table[usize::from(code)]);
        Tensor::from_scalars(DType::F16, codes.shape(), values)
    }

    /// Rounds to the nearest number of this format, and ties to the even one, as f16. What is too large
    /// becomes the largest if it `saturates`, and else infinity or, without one, NaN.
    pub fn round(self, b: &mut Builder, x: Value, saturates: bool) -> Result {
        let wide = if b.dtype(x) == DType::F64 { DType::F64 } else { DType::F32 };
        formula(b, [x], |[x]| {
            let x = x.cast(wide);
            // A binary search for the distance between the numbers around `x`, which is a power of two.
            let finest = x.like(2f64.powi(self.least - self.digits));
            let step = [16, 8, 4, 2, 1].into_iter().fold(finest, |step, by| {
                let coarser = step * 2f64.powi(by);
                step.unless(x.map(Abs).at_least(coarser * 2f64.powi(self.digits)), coarser)
            });
            let rounded = (x / step).map(Round) * step;
            let beyond = match (saturates, self.has_infinity) {
                (true, _) => self.largest,
                (false, true) => f64::INFINITY,
                (false, false) => f64::NAN,
            };
            let y = rounded.unless(rounded.above(self.largest), beyond);
            let y = y.unless(rounded.below(-self.largest), -beyond);
            if self.has_negative_zero { y } else { y.unless(y.equals(0.0), 0.0) }.cast(DType::F16)
        })
    }

    /// `x / scale + zero`, [rounded](Self::round). The scale has the type of `x`.
    pub fn quantize(self, b: &mut Builder, operands: [Value; 3], saturates: bool) -> Result {
        let wide = b.dtype(operands[0]).computed();
        let steps =
            formula(b, operands, |[x, scale, zero]| (x / scale).cast(wide) + zero.cast(wide))?;
        self.round(b, steps, saturates)
    }
}

/// `(x - zero) * scale`, in a float type.
pub fn dequantize(b: &mut Builder, operands: [Value; 3], dtype: DType) -> Result {
    formula(b, operands, |terms| {
        let [x, scale, zero] = terms.map(|term| term.cast(dtype.computed()));
        ((x - zero) * scale).cast(dtype)
    })
}
