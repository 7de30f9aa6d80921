//! Codes that are packed into words, and the bits of floats, by arithmetic alone.

use tenfuse_ir::BinaryOp::{And, Xor};
use tenfuse_ir::Tensor;

use crate::pad::pad_axis;
use crate::prelude::*;

/// How many digits a number has, and in which radix. The least significant comes first.
#[derive(Clone, Copy)]
pub struct Digits {
    /// How many values a digit has.
    pub radix: usize,
    /// How many digits there are.
    pub count: usize,
}

impl Digits {
    /// Numbers of these counts of bits, in the longest digits that divide both.
    fn in_common(bits: [usize; 2]) -> [Self; 2] {
        let digit = bits[0].trailing_zeros().min(bits[1].trailing_zeros()).min(3);
        bits.map(|bits| Self { radix: 1 << (1 << digit), count: bits >> digit })
    }

    fn powers(self, b: &mut Builder, dtype: DType) -> Result {
        let power = |k| Scalar::from_int(dtype, (self.radix as i128).pow(k as u32));
        let powers = Tensor::from_scalars(dtype, &[self.count], (0..self.count).map(power))?;
        b.add(Op::Constant(powers), &[])
    }

    /// Replaces the numbers along the last axis by their digits, and keeps the first `len` of those.
    pub fn split(self, b: &mut Builder, x: Value, len: &Size) -> Result {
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
    fn join(self, b: &mut Builder, x: Value) -> Result {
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

/// The 4-bit integers that lie in pairs along the last axis of bytes, each as a u8 or an i8.
pub fn split_pairs(b: &mut Builder, pairs: Value, dtype: DType) -> Result {
    let len = &b.shape(pairs)[rank(b, pairs) - 1] * 2;
    let codes = Digits { radix: 16, count: 2 }.split(b, pairs, &len)?;
    if !dtype.is_signed() {
        return Ok(codes);
    }
    let raised = b.binary_with(Xor, codes, 8.0)?;
    formula(b, [raised], |[raised]| raised.cast(dtype) - 8.0)
}

/// The `[columns, blocks]` zero points, from bytes that hold those of a column like its codes.
pub fn packed_zeros(
    b: &mut Builder,
    bytes: Value,
    bits: usize,
    [columns, blocks]: [usize; 2],
) -> Result {
    let (per_byte, radix) = (8 / bits, f64::from(1 << bits));
    let mut zeros = b.reshape(bytes, &[columns, blocks.div_ceil(per_byte), 1].map(Size::from))?;
    if per_byte > 1 {
        // Unlike a broadcast, these steps are no larger than their operands, and so they fold.
        let digit = |place| formula(b, [zeros], |[x]| x / radix.powi(place as i32) % radix);
        let digits: Vec<Value> = (0..per_byte).map(digit).collect::<Result<_>>()?;
        zeros = b.concat(&digits, 2)?;
    }
    let zeros = b.reshape(zeros, &[columns, blocks.next_multiple_of(per_byte)].map(Size::from))?;
    b.slice(zeros, 1, Span::new(0, blocks))
}

/// How codes are packed into words: each group of them is a number, of as many bits as it needs.
#[derive(Clone, Copy)]
pub struct Packing {
    /// The codes of a group.
    pub group: Digits,
    /// The type of a word, which is u8 or u32.
    pub word: DType,
    /// The axis along which the codes lie.
    pub axis: usize,
}

impl Packing {
    /// Converts the rows of `x`, as i64. `convert` is given the pieces of a group and of a word,
    /// which are of one size.
    fn convert(
        self,
        b: &mut Builder,
        x: Value,
        dtype: DType,
        convert: impl Fn(&mut Builder, Value, [Digits; 2]) -> Result,
    ) -> Result {
        let Self { group, word, axis } = self;
        ensure!(matches!(word, DType::U8 | DType::U32), Model, "words cannot be {word}");
        let Some(range) = (group.radix as i64).checked_pow(group.count as u32) else {
            bail!(Model, "a group does not fit 63 bits")
        };
        let mut order: Vec<usize> = (0..rank(b, x)).collect();
        order.swap(axis, rank(b, x) - 1);
        let pieces = Digits::in_common([(range - 1).ilog2() as usize + 1, 8 * word.bytes()]);
        let x = b.permute(x, &order)?;
        let x = b.cast(x, DType::I64)?;
        let rows = convert(b, x, pieces)?;
        let rows = b.cast(rows, dtype)?;
        b.permute(rows, &order)
    }

    /// The words that hold u8 codes.
    pub fn pack(self, b: &mut Builder, codes: Value) -> Result {
        ensure!(b.dtype(codes) == DType::U8, Model, "the codes must be u8");
        self.convert(b, codes, self.word, |b, codes, [pieces, word]| {
            let groups = self.group.join(b, codes)?;
            // A code that is too large for its bits must not reach its neighbour's.
            let groups = match pieces.count {
                1 => b.binary_with(And, groups, (pieces.radix - 1) as f64)?,
                _ => groups,
            };
            let len = &b.shape(groups)[rank(b, groups) - 1] * pieces.count;
            let stream = pieces.split(b, groups, &len)?;
            word.join(b, stream)
        })
    }

    /// The `len` codes that words hold.
    pub fn unpack(self, b: &mut Builder, words: Value, len: &Size) -> Result {
        self.convert(b, words, DType::U8, |b, words, [pieces, word]| {
            let stream = word.split(b, words, &(len.ceil_div(self.group.count) * pieces.count))?;
            let groups = pieces.join(b, stream)?;
            self.group.split(b, groups, len)
        })
    }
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
    fn power(&self, b: &mut Builder, exponents: Value) -> Result {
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
    fn decode(&self, b: &mut Builder, bits: Value) -> Result {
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

    /// The bits of a float, as an i32 or an i64. Arithmetic cannot read those of a NaN, so one fails
    /// the call.
    fn encode(&self, b: &mut Builder, x: Value) -> Result {
        let (&Self { dtype, unit, top }, axes) = (self, Vec::from_iter(0..rank(b, x)));
        let int = if dtype == DType::F64 { DType::I64 } else { DType::I32 };
        let nans = formula(b, [x], |[x]| {
            let is_nan = !x.at_most(f64::INFINITY);
            is_nan.cast(DType::I32).reduce(ReduceOp::Max, &axes).max(0.0).cast(DType::I64)
        })?;
        let nans = b.measure(nans)?.remove(0);
        b.require(Condition::equal(nans, 0), "reading the bits of a NaN is not supported")?;
        formula(b, [x], |[x]| {
            let (x, bias) = (x.cast(dtype.computed()), top / 2);
            let (a, zero) = (x.map(Abs), x.cast(int).like(0.0));
            // A binary search, which scales the number down to its significand. `field` ends as one
            // less than the exponent, since the significand's leading bit adds that one.
            let low = a.below(2.0);
            let mut scaled = a * a.like(0.5).unless(low, 2f64.powi(bias - 1));
            let mut field = zero.like(f64::from(bias) * unit).unless(low, 0.0);
            for step in (0..=bias.ilog2()).rev().map(|bit| 1 << bit) {
                let less = scaled.below(2f64.powi(step));
                scaled = (scaled * 2f64.powi(-step)).unless(less, scaled);
                field = field + zero.like(f64::from(step) * unit).unless(less, 0.0);
            }
            let bits = field + (scaled.unless(a.equals(f64::INFINITY), 1.0) * unit).cast(int);
            bits.unless((x + x.like(1.0) / x).below(0.0), bits | self.sign())
        })
    }
}

/// The float that has the low bits of an i64.
pub(crate) fn float_from_bits(b: &mut Builder, bits: Value, dtype: DType) -> Result {
    Format::of(dtype).decode(b, bits)
}

/// The elements of another type, of the same width, that have the same bits.
pub fn bit_cast(b: &mut Builder, x: Value, to: DType) -> Result {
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
