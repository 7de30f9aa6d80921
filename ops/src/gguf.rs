//! The block formats of GGUF that need no large codebook.

use tenfuse_ir::Tensor;

use crate::bits::float_from_bits;
use crate::prelude::*;

/// What the codes of the IQ4 formats stand for.
const NONLINEAR: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the floats of four bits.
const DOUBLED_FLOATS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The elements and the bytes of a block, and how to decode it.
type Format = (usize, usize, fn(&mut Blocks) -> Result);

const FORMATS: [(&str, Format); 18] = [
    ("gguf:q4_0", (32, 18, |k| k.field(2, 16, 4, 16).and_then(|q| k.centred(0, q, 8.0)))),
    ("gguf:q4_1", (32, 20, |k| k.field(4, 16, 4, 16).and_then(|q| k.offset(q)))),
    ("gguf:q5_0", (32, 22, |k| k.five_bits(2).and_then(|q| k.centred(0, q, 16.0)))),
    ("gguf:q5_1", (32, 24, |k| k.five_bits(4).and_then(|q| k.offset(q)))),
    ("gguf:q8_0", (32, 34, |k| k.signed(2, 32).and_then(|q| k.centred(0, q, 0.0)))),
    ("gguf:q8_1", (32, 36, |k| k.signed(4, 32).and_then(|q| k.centred(0, q, 0.0)))),
    ("gguf:q2_k", (256, 84, q2_k)),
    ("gguf:q3_k", (256, 110, q3_k)),
    ("gguf:q4_k", (256, 144, |k| k.field(16, 128, 4, 32).and_then(|q| k.six_bit_scaled(q)))),
    ("gguf:q5_k", (256, 176, q5_k)),
    ("gguf:q6_k", (256, 210, q6_k)),
    ("gguf:q8_k", (256, 292, q8_k)),
    ("gguf:iq4_nl", (32, 18, |k| k.coded(2, 16, NONLINEAR).and_then(|q| k.centred(0, q, 0.0)))),
    ("gguf:iq4_xs", (256, 136, iq4_xs)),
    ("gguf:tq2_0", (256, 66, |k| k.field(0, 64, 2, 32).and_then(|q| k.centred(64, q, 1.0)))),
    ("gguf:mxfp4", (32, 17, mxfp4)),
    ("gguf:q1_0", (128, 18, q1_0)),
    ("gguf:q2_0", (64, 18, |k| k.field(2, 16, 2, 1).and_then(|q| k.centred(0, q, 1.0)))),
];

/// The f32s of this shape that a vector of bytes holds, in a format such as `gguf:q4_0`.
pub fn decode(b: &mut Builder, x: Value, format: &str, shape: &[Size]) -> Result {
    let Some(&(_, (elements, bytes, decode))) = FORMATS.iter().find(|(name, _)| *name == format)
    else {
        let known = tenfuse_ir::list(FORMATS.map(|(name, _)| name));
        bail!(Unsupported, "format '{format}' is not supported, only {known}")
    };
    ensure!(b.dtype(x) == DType::U8, Model, "the packed data must be u8");
    let fits = shape.last().is_some_and(|last| last.modulo(elements) == 0);
    ensure!(fits && shape.iter().all(Size::is_nonnegative), Model, "{shape:?} is not whole blocks");
    let count = shape.iter().product::<Size>().floor_div(elements);
    let x = b.conform(x, &[&count * bytes], "the packed data has the wrong length")?;
    let bytes = b.reshape(x, &[count.clone(), bytes.into()])?;
    let decoded = decode(&mut Blocks { b, bytes, count })?;
    b.reshape(decoded, shape)
}

/// Bytes with a row for each block. Each method gives f32s with a row for each block too.
struct Blocks<'a> {
    b: &'a mut Builder,
    bytes: Value,
    count: Size,
}

impl Blocks<'_> {
    fn range(&mut self, start: usize, len: usize) -> Result {
        self.b.slice(self.bytes, 1, Span::new(start, len))
    }

    fn powers(&mut self, radix: i64, shape: &[usize]) -> Result {
        let powers = (0..shape[0] as u32).map(|exponent| radix.pow(exponent)).collect();
        self.b.add(Op::Constant(Tensor::new(shape, powers)?), &[])
    }

    fn signed(&mut self, start: usize, len: usize) -> Result {
        let bytes = self.range(start, len)?;
        formula(self.b, [bytes], |[byte]| byte.cast(DType::I8).cast(DType::F32))
    }

    fn float(&mut self, start: usize, dtype: DType) -> Result {
        let operands = [self.range(start, dtype.bytes())?, self.powers(256, &[dtype.bytes()])?];
        let bits = formula(self.b, operands, |[byte, power]| {
            (byte.cast(DType::I64) * power).reduce(ReduceOp::Sum, &[1])
        })?;
        let float = float_from_bits(self.b, bits, dtype)?;
        self.b.cast(float, DType::F32)
    }

    /// The codes of `bits` bits in `len` bytes. Each run of `run` bytes gives the lowest code of each
    /// byte, then the next of each, and so on.
    fn field(&mut self, start: usize, len: usize, bits: usize, run: usize) -> Result {
        let (bytes, rows) = (self.range(start, len)?, self.count.clone());
        let runs =
            self.b.reshape(bytes, &[rows.clone(), (len / run).into(), Size::ONE, run.into()])?;
        let powers = self.powers(1 << bits, &[8 / bits, 1])?;
        let codes = formula(self.b, [runs, powers], |[byte, power]| {
            (byte.cast(DType::I64) / power % f64::from(1 << bits)).cast(DType::F32)
        })?;
        self.b.reshape(codes, &[rows, (len * 8 / bits).into()])
    }

    /// The entries of a table that codes of four bits pick.
    fn coded(&mut self, start: usize, len: usize, table: [i8; 16]) -> Result {
        let codes = self.field(start, len, 4, 16)?;
        let codes = self.b.cast(codes, DType::I64)?;
        let table = Tensor::new(&[16], table.map(f32::from).into())?;
        let table = self.b.add(Op::Constant(table), &[])?;
        self.b.take(table, codes, 0)
    }

    /// Codes whose high bits, worth `unit` each, are stored apart, less `centre`.
    fn join(&mut self, low: Value, high: Value, unit: f64, centre: f64) -> Result {
        formula(self.b, [low, high], |[low, high]| low + high * unit - centre)
    }

    fn five_bits(&mut self, start: usize) -> Result {
        let (high, low) = (self.field(start, 4, 1, 1)?, self.field(start + 4, 16, 4, 16)?);
        self.join(low, high, 16.0, 0.0)
    }

    /// The codes less `centre`, times the f16 at `scale`.
    fn centred(&mut self, scale: usize, codes: Value, centre: f64) -> Result {
        let scale = self.float(scale, DType::F16)?;
        formula(self.b, [codes, scale], |[code, scale]| (code - centre) * scale)
    }

    /// The codes times the block's first f16, plus its second.
    fn offset(&mut self, codes: Value) -> Result {
        let (scaled, least) = (self.centred(0, codes, 0.0)?, self.float(2, DType::F16)?);
        self.b.binary(Add, scaled, least)
    }

    /// For each of 256 elements, the factor of its part of the block times the f16 at `scale`.
    fn spread(&mut self, scale: usize, factors: Value) -> Result {
        let factors = self.centred(scale, factors, 0.0)?;
        let each = Size::from(256).floor_div(&self.b.shape(factors)[1]);
        repeat(self.b, factors, &[Size::ONE, each], Repeated::EachElement)
    }

    fn scaled(&mut self, scale: usize, factors: Value, codes: Value) -> Result {
        let scales = self.spread(scale, factors)?;
        self.b.binary(Mul, scales, codes)
    }

    /// With a factor and a minimum for each part, whose own scales are neighbours at `scale`.
    fn lowered(&mut self, scale: usize, [factors, minima]: [Value; 2], q: Value) -> Result {
        let (scaled, minima) = (self.scaled(scale, factors, q)?, self.spread(scale + 2, minima)?);
        self.b.binary(Sub, scaled, minima)
    }

    /// Twelve bytes hold eight factors and eight minima. The last four of each have their two high
    /// bits above the first four.
    fn six_bit_scaled(&mut self, codes: Value) -> Result {
        let (nibbles, mut both) = (self.field(12, 4, 4, 4)?, [codes; 2]);
        for (at, all) in both.iter_mut().enumerate() {
            let bytes = self.range(4 + 4 * at, 4)?;
            let low = self.b.slice(nibbles, 1, Span::new(4 * at, 4))?;
            let first = formula(self.b, [bytes], |[byte]| (byte % 64.0).cast(DType::F32))?;
            let high = formula(self.b, [bytes], |[byte]| (byte / 64.0).cast(DType::F32))?;
            let last = self.join(low, high, 16.0, 0.0)?;
            *all = self.b.concat(&[first, last], 1)?;
        }
        self.lowered(0, both, codes)
    }
}

fn q2_k(k: &mut Blocks) -> Result {
    let (nibbles, codes) = (k.field(0, 16, 4, 16)?, k.field(16, 64, 2, 32)?);
    let [factors, minima] = [0, 16].map(|start| k.b.slice(nibbles, 1, Span::new(start, 16)));
    k.lowered(80, [factors?, minima?], codes)
}

fn q3_k(k: &mut Blocks) -> Result {
    let (high, low) = (k.field(0, 32, 1, 32)?, k.field(32, 64, 2, 32)?);
    let codes = k.join(low, high, 4.0, 4.0)?;
    let (low, high) = (k.field(96, 8, 4, 8)?, k.field(104, 4, 2, 4)?);
    let factors = k.join(low, high, 16.0, 32.0)?;
    k.scaled(108, factors, codes)
}

fn q5_k(k: &mut Blocks) -> Result {
    let (high, low) = (k.field(16, 32, 1, 32)?, k.field(48, 128, 4, 32)?);
    let codes = k.join(low, high, 16.0, 0.0)?;
    k.six_bit_scaled(codes)
}

fn q6_k(k: &mut Blocks) -> Result {
    let (low, high) = (k.field(0, 128, 4, 64)?, k.field(128, 64, 2, 32)?);
    let (codes, factors) = (k.join(low, high, 16.0, 32.0)?, k.signed(192, 16)?);
    k.scaled(208, factors, codes)
}

fn q8_k(k: &mut Blocks) -> Result {
    let (scale, codes) = (k.float(0, DType::F32)?, k.signed(4, 256)?);
    k.b.binary(Mul, scale, codes)
}

fn iq4_xs(k: &mut Blocks) -> Result {
    let (high, low) = (k.field(2, 2, 2, 1)?, k.field(4, 4, 4, 1)?);
    let (factors, codes) = (k.join(low, high, 16.0, 32.0)?, k.coded(8, 128, NONLINEAR)?);
    k.scaled(0, factors, codes)
}

fn mxfp4(k: &mut Blocks) -> Result {
    let (exponent, codes) = (k.range(0, 1)?, k.coded(1, 16, DOUBLED_FLOATS)?);
    formula(k.b, [exponent, codes], |[exponent, code]| {
        let exponent = exponent.cast(DType::F64) - 128.0;
        exponent.like(2.0).pow(exponent).cast(DType::F32) * code
    })
}

fn q1_0(k: &mut Blocks) -> Result {
    let bits = k.field(2, 16, 1, 1)?;
    let doubled = k.b.binary(Add, bits, bits)?;
    k.centred(0, doubled, 1.0)
}
