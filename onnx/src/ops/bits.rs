//! Codes that are packed into words, and the bits of floats, by arithmetic alone.

use tenfuse_ir::UnaryOp::{Abs, Floor, Log};
use tenfuse_ir::graph::Span;
use tenfuse_ir::{
    Builder, Condition, DType, Op, ReduceOp, Result, Scalar, Size, Tensor, Value, bail, ensure,
};

use super::formula::formula;
use super::pad::pad_axis;
use super::rank;
use crate::call::{Call, required};
use crate::tensor;

/// How many digits a number has, and in which radix. The least significant comes first.
#[derive(Clone, Copy)]
pub(super) struct Digits {
    pub radix: usize,
    pub count: usize,
}

impl Digits {
    fn binary(count: usize) -> Self {
        Self { radix: 2, count }
    }

    fn powers(self, b: &mut Builder, dtype: DType) -> Result<Value> {
        let power = |k| Scalar::from_int(dtype, (self.radix as i128).pow(k as u32));
        let powers = Tensor::from_scalars(dtype, &[self.count], (0..self.count).map(power))?;
        b.add(Op::Constant(powers), &[])
    }

    /// Replaces the numbers along the last axis by their digits, and keeps the first `len` of those.
    pub fn split(self, b: &mut Builder, x: Value, len: &Size) -> Result<Value> {
        let (mut shape, last) = (b.shape(x).to_vec(), rank(b, x) - 1);
        let fits = Condition::equal(&shape[last], len.ceil_div(self.count));
        b.require(fits, "the packed data has the wrong length")?;
        if self.count == 1 {
            return b.slice(x, last, Span::new(0, len));
        }
        let column = b.reshape(x, &[&shape[..], &[Size::ONE]].concat())?;
        let powers = self.powers(b, b.dtype(x))?;
        let digits = formula(b, [column, powers], |[x, power]| x / power % self.radix as f64)?;
        shape[last] = &shape[last] * self.count;
        let digits = b.reshape(digits, &shape)?;
        b.slice(digits, last, Span::new(0, len))
    }

    /// The inverse of [`Digits::split`]. Zeros fill the last number.
    fn join(self, b: &mut Builder, x: Value) -> Result<Value> {
        let (mut shape, last) = (b.shape(x).to_vec(), rank(b, x) - 1);
        let numbers = shape[last].ceil_div(self.count);
        let x = pad_axis(b, x, last, (Size::ZERO, &numbers * self.count - &shape[last]), 0.0)?;
        shape[last] = numbers;
        let digits = b.reshape(x, &[&shape[..], &[self.count.into()]].concat())?;
        let powers = self.powers(b, b.dtype(x))?;
        let sums =
            formula(b, [digits, powers], |[x, p]| (x * p).reduce(ReduceOp::Sum, &[last + 1]))?;
        b.reshape(sums, &shape)
    }
}

/// Converts the first operand's rows, as i64, given the digits and the bits of a group of codes.
fn repack(
    b: &mut Builder,
    n: &mut Call,
    dtype: DType,
    convert: &dyn Fn(&mut Builder, Value, Digits, Digits) -> Result<Value>,
) -> Result<Value> {
    let group = match (n.count("bits")?, n.count("radix")?, n.count("group_size")?) {
        (Some(bits @ ..=8), None, None) => Digits { radix: 1 << bits, count: 1 },
        (None, Some(radix @ 2..=256), Some(count)) => Digits { radix, count },
        _ => {
            bail!(Model, "it needs either bits up to 8, or a radix from 2 to 256 and a group_size")
        }
    };
    let Some(range) = (group.radix as i64).checked_pow(group.count as u32) else {
        bail!(Model, "a group does not fit 63 bits")
    };
    let x = n.operand(0)?;
    let mut order: Vec<usize> = (0..rank(b, x)).collect();
    order.swap(n.axis(-1, rank(b, x))?, rank(b, x) - 1);
    let (x, bits) = (b.permute(x, &order)?, Digits::binary((range - 1).ilog2() as usize + 1));
    let x = b.cast(x, DType::I64)?;
    let rows = convert(b, x, group, bits)?;
    let rows = b.cast(rows, dtype)?;
    b.permute(rows, &order)
}

fn word(dtype: DType) -> Result<Digits> {
    ensure!(matches!(dtype, DType::U8 | DType::U32), Model, "words cannot be {dtype}");
    Ok(Digits::binary(8 * dtype.bytes()))
}

pub(super) fn pack(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let dtype = tensor::dtype(n.int("output_type")?.unwrap_or(2))?;
    ensure!(b.dtype(n.operand(0)?) == DType::U8, Model, "the codes must be u8");
    repack(b, n, dtype, &|b, codes, group, bits| {
        let groups = group.join(b, codes)?;
        let len = &b.shape(groups)[rank(b, groups) - 1] * bits.count;
        let stream = bits.split(b, groups, &len)?;
        word(dtype)?.join(b, stream)
    })
}

pub(super) fn unpack(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (word, len) = (word(b.dtype(n.operand(0)?))?, n.size(b, 1)?);
    repack(b, n, DType::U8, &|b, words, group, bits| {
        let stream = word.split(b, words, &(len.ceil_div(group.count) * bits.count))?;
        let groups = bits.join(b, stream)?;
        group.split(b, groups, &len)
    })
}

/// The fields of a float.
struct Format {
    dtype: DType,
    /// The value of the exponent's lowest bit.
    unit: f64,
    /// The exponent of infinities and NaNs.
    top: i32,
}

impl Format {
    fn of(dtype: DType) -> Self {
        let fraction_bits = Scalar::from_f64(dtype, f64::INFINITY).bits().trailing_zeros();
        let top = (Scalar::from_f64(dtype, f64::INFINITY).bits() >> fraction_bits) as i32;
        Self { dtype, unit: (1u64 << fraction_bits) as f64, top }
    }

    /// For each exponent, the power of two that scales the significand.
    fn power(&self, b: &mut Builder, exponents: Value) -> Result<Value> {
        let bits = |exponent: i32| exponent.max(1) as u64 * self.unit as u64;
        let powers = (0..=self.top).map(|e| Scalar::from_bits(self.dtype, bits(e)).to_f64());
        let powers = Tensor::new(&[self.top as usize + 1], powers.collect())?;
        let powers = b.add(Op::Constant(powers), &[])?;
        b.take(powers, exponents, 0)
    }

    /// The value of the sign bit, which wraps to the least i64 in the widest format.
    fn sign(&self) -> f64 {
        -self.unit * f64::from(self.top + 1)
    }

    /// The float that has the low bits of an i64.
    fn decode(&self, b: &mut Builder, bits: Value) -> Result<Value> {
        let &Self { dtype, unit, top } = self;
        let magnitude = formula(b, [bits], |[bits]| bits & !bits.like(self.sign()))?;
        let exponent = formula(b, [magnitude], |[magnitude]| magnitude / unit)?;
        let power = self.power(b, exponent)?;
        formula(b, [bits, magnitude, exponent, power], |[bits, magnitude, exponent, power]| {
            let significand = magnitude % unit + exponent.min(1.0) * unit;
            let value = significand.cast(DType::F64) / unit * power;
            let is_nan = exponent.equals(f64::from(top)) & significand.above(unit);
            let value = value.unless(is_nan, f64::NAN);
            (-value).unless(bits.equals(magnitude), value).cast(dtype)
        })
    }

    /// The bits of a float, as an i64. Arithmetic cannot read those of a NaN, so one fails the call.
    fn encode(&self, b: &mut Builder, x: Value) -> Result<Value> {
        let (&Self { unit, top, .. }, axes) = (self, Vec::from_iter(0..rank(b, x)));
        let nans = formula(b, [x], |[x]| {
            (!x.at_most(f64::INFINITY)).cast(DType::I64).reduce(ReduceOp::Sum, &axes)
        })?;
        let nans = b.measure(nans)?.remove(0);
        b.require(Condition::equal(nans, 0), "reading the bits of a NaN is not supported")?;
        let x = b.cast(x, DType::F64)?;
        // The rounded logarithm is the exponent or one more, and a comparison settles which.
        let guess = formula(b, [x], |[x]| {
            let log = (x.map(Abs).map(Log) / std::f64::consts::LN_2 + 0.5).map(Floor);
            (log + f64::from(top / 2)).min(f64::from(top)).cast(DType::I64).max(1.0)
        })?;
        let power = self.power(b, guess)?;
        let exponent = formula(b, [x, guess, power], |[x, guess, power]| {
            (guess - x.map(Abs).below(power).cast(DType::I64)).max(1.0)
        })?;
        let power = self.power(b, exponent)?;
        formula(b, [x, exponent, power], |[x, exponent, power]| {
            let significand = (x.map(Abs) / power).unless(power.equals(f64::INFINITY), 1.0) * unit;
            let bits = (exponent - 1.0) * unit + significand.cast(DType::I64);
            bits.unless(x.below(0.0) | (x.like(1.0) / x).below(0.0), bits | self.sign())
        })
    }
}

/// The float that has the low bits of an i64.
pub(super) fn float_from_bits(b: &mut Builder, bits: Value, dtype: DType) -> Result<Value> {
    Format::of(dtype).decode(b, bits)
}

pub(super) fn bit_cast(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (x, to) = (n.operand(0)?, tensor::dtype(required("to", n.int("to")?)?)?);
    let from = b.dtype(x);
    ensure!(from.bytes() == to.bytes(), Model, "{from} and {to} differ in width");
    if from == to {
        return Ok(x);
    }
    ensure!(to != DType::Bool, Unsupported, "not every byte is a bool");
    let bits = if from.is_float() { Format::of(from).encode(b, x)? } else { x };
    if !to.is_float() {
        return b.cast(bits, to);
    }
    let bits = b.cast(bits, DType::I64)?;
    float_from_bits(b, bits, to)
}
