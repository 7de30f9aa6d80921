//! Discrete Fourier transforms, as products with small matrices.
//!
//! A short transform is one product. A long one is split by the factors of its length (Cooley and
//! Tukey). One whose length is unknown, or has a large prime factor, becomes a convolution of a
//! length that does split (Bluestein). An unknown length takes an unknown number of splits, so those
//! run in a loop. Complex numbers are pairs along the last axis.

use std::f64::consts::FRAC_PI_2;

use crate::pad::pad_axis;
use crate::prelude::*;
use crate::steps::iterate;

/// The longest transform that is one product.
const LONGEST_DIRECT: usize = 256;
/// The most that a longer one is split by at once. A larger factor takes more arithmetic, and a
/// smaller one more passes over memory.
const LARGEST_FACTOR: usize = 64;

/// What the sums of a transform are divided by.
#[derive(Clone, Copy)]
pub enum Divisor {
    /// Nothing.
    One,
    /// The square root of the length.
    Root,
    /// The length.
    Length,
}

/// A discrete Fourier transform.
pub struct Transform {
    /// Its length, to which the signal is cut or padded with zeros.
    pub len: Size,
    /// Whether it goes from frequencies to a signal.
    pub inverse: bool,
    /// Whether the signal is real, and only the first half of its spectrum is stored.
    pub one_sided: bool,
    /// Its scale.
    pub divisor: Divisor,
}

impl Transform {
    /// One that divides by the length if it is an inverse.
    pub fn new(len: Size, inverse: bool, one_sided: bool) -> Self {
        let divisor = if inverse { Divisor::Length } else { Divisor::One };
        Self { len, inverse, one_sided, divisor }
    }

    /// As [`Transform::apply`], along any axis but the last.
    pub fn along(&self, b: &mut Builder, x: Value, axis: usize) -> Result {
        let mut order = Vec::from_iter(0..rank(b, x));
        ensure!(axis + 1 < order.len(), Model, "the last axis holds the parts of complex numbers");
        order.swap(axis, rank(b, x) - 2);
        let x = b.permute(x, &order)?;
        let result = self.apply(b, x)?;
        b.permute(result, &order)
    }

    /// Transforms the last axis but one. The last holds the real and perhaps the imaginary part.
    pub fn apply(&self, b: &mut Builder, x: Value) -> Result {
        let (Self { len, .. }, shape) = (self, b.shape(x).to_vec());
        let [outer @ .., held, parts] = &shape[..] else { bail!(Model, "there is no signal") };
        let fits = matches!(parts.as_const(), None | Some(1 | 2)) && b.dtype(x).is_float();
        ensure!(fits, Model, "{} is not real or complex", b[x].ty);
        if parts.as_const().is_none() {
            let x = as_complex(b, x)?;
            return self.apply(b, x);
        }
        b.require(Condition::at_most(1, len), "the transform has no length")?;
        let (half, to_real) = (len.floor_div(2) + 1, self.inverse && self.one_sided);
        let read = held.minimum(if to_real { &half } else { len });
        let written = if self.one_sided && !self.inverse { half } else { len.clone() };
        let kept = [written, if to_real { 1 } else { 2 }.into()];
        let x = b.slice(x, outer.len(), Span::new(0, &read))?;
        let x = b.reshape(x, &[outer.iter().product(), read.clone(), parts.clone()])?;
        let result = widened(b, x, |b, mut x| {
            if to_real {
                // A frequency stands for its mirror image too, unless it is its own.
                let j = b.positions(&[read.clone(), Size::ONE], 0)?;
                x = formula(b, [x, j], |[x, j]| x.unless((j * 2.0 % len).above(0.0), x * 2.0))?;
            }
            let sign = if self.inverse { 1.0 } else { -1.0 };
            let factors = len.as_usize().and_then(factors);
            let sums = match factors.as_deref() {
                Some([_]) => direct(b, x, len, &kept, sign)?,
                Some(factors) => factored(b, x, factors, sign)?,
                None => convolved(b, x, len, sign)?,
            };
            let spans = [Span::new(0, &b.shape(sums)[0])].into_iter();
            let spans = spans.chain(kept.iter().map(|size| Span::new(0, size))).collect();
            let mut sums = b.add(Op::Slice(spans), &[sums])?;
            if *parts == 1 && !to_real && factors.is_none_or(|factors| factors.len() > 1) {
                sums = with_real_ends(b, sums, len)?;
            }
            formula(b, [sums], |[sums]| match self.divisor {
                Divisor::One => sums,
                Divisor::Root => sums / sums.like(len).map(Sqrt),
                Divisor::Length => sums / len,
            })
        })?;
        b.reshape(result, &[outer, &kept].concat())
    }
}

/// The first and the middle frequency of a real signal are real. A transform of several steps leaves
/// rounding errors in their imaginary parts, which would turn a phase of π into -π at random.
fn with_real_ends(b: &mut Builder, sums: Value, len: &Size) -> Result {
    let [_, held, parts] = dimensions(b, sums)?;
    let (k, part) = (b.positions(&[held, Size::ONE], 0)?, iota(b, parts)?);
    formula(b, [sums, k, part], |[sums, k, part]| {
        sums.unless((k.equals(0.0) | (k * 2.0).equals(len)) & part.equals(1.0), 0.0)
    })
}

/// Gives imaginary parts of 0 to numbers that turn out to have none.
fn as_complex(b: &mut Builder, x: Value) -> Result {
    let (mut shape, last) = (b.shape(x).to_vec(), rank(b, x) - 1);
    let parts = std::mem::replace(&mut shape[last], 2.into());
    for fits in [Condition::at_most(1, &parts), Condition::at_most(&parts, 2)] {
        b.require(fits, "the signal is not real or complex")?;
    }
    let x = pad_axis(b, x, last, (Size::ZERO, &shape[last] - parts), 0.0)?;
    b.reshape(x, &shape)
}

/// Factors of `len` that are each short enough to transform directly.
fn factors(mut len: usize) -> Option<Vec<Size>> {
    let mut found = Vec::new();
    while len > LONGEST_DIRECT {
        let factor = (2..=LARGEST_FACTOR.min(len.isqrt())).rfind(|&x| len.is_multiple_of(x))?;
        found.push(factor.into());
        len /= factor;
    }
    found.push(len.into());
    Some(found)
}

/// The cosine of `steps`, `unit` of which make a right angle. Whole steps lose no precision.
fn cosine(b: &mut Builder, steps: Value, unit: &Size, dtype: DType) -> Result {
    formula(b, [steps], |[steps]| {
        let steps = steps % &(unit * 4);
        let cosine = (steps.cast(DType::F64) / unit * FRAC_PI_2).map(Cos);
        cosine.unless((steps % &(unit * 2)).equals(unit), 0.0).cast(dtype)
    })
}

/// exp(2πi · sign · turns / len), where the last axis of `turns` has size 1.
fn phase(b: &mut Builder, turns: Value, len: &Size, sign: f64, dtype: DType) -> Result {
    let part = b.add(Op::Iota(2.into()), &[])?;
    let steps =
        formula(b, [turns, part], |[turns, part]| turns % len * 4.0 + (part * -sign + 4.0) * len)?;
    cosine(b, steps, len, dtype)
}

/// The product of complex numbers, of which `x` may have only real parts.
fn multiply(b: &mut Builder, x: Value, y: Value) -> Result {
    let (last, other) = (b.shape(x).len() - 1, b.shape(y).len() - 1);
    if b.shape(x)[last] == 1 {
        return formula(b, [x, y], |[x, y]| x * y);
    }
    let [real, imaginary] = [0, 1].map(|part| b.slice(x, last, Span::new(part, 1)));
    let swapped = b.slice(y, other, Span::new(1, 2).step_by(-1))?;
    let part = b.add(Op::Iota(2.into()), &[])?;
    formula(b, [real?, imaginary?, y, swapped, part], |[real, imaginary, y, swapped, part]| {
        real * y + imaginary * swapped.unless(part.equals(0.0), -swapped)
    })
}

/// The real matrix of a transform from some of its positions and parts to some others.
fn matrix(
    b: &mut Builder,
    len: &Size,
    [read, kept]: [&[Size; 2]; 2],
    sign: f64,
    dtype: DType,
) -> Result {
    let layout = [&read[..], kept].concat();
    let [j, from, k, to] = [0, 1, 2, 3].map(|axis| b.positions(&layout, axis));
    let angles = formula(b, [j?, from?, k?, to?], |[j, from, k, to]| {
        (j * k * 4.0 + ((from - to) * sign + 4.0) * len) % &(len * 4)
    })?;
    let steps = b.add(Op::Iota(len * 4), &[])?;
    let cosines = cosine(b, steps, len, dtype)?;
    let matrix = b.take(cosines, angles, 0)?;
    b.reshape(matrix, &[&read[0] * &read[1], &kept[0] * &kept[1]])
}

/// Sums `[rows, at most len, parts]` into `[rows, kept..]` by one product.
fn direct(b: &mut Builder, x: Value, len: &Size, kept: &[Size; 2], sign: f64) -> Result {
    let [rows, read, parts] = dimensions(b, x)?;
    let matrix = matrix(b, len, [&[read.clone(), parts.clone()], kept], sign, b.dtype(x))?;
    let x = b.reshape(x, &[rows.clone(), read * parts])?;
    let sums = b.matmul(x, matrix)?;
    b.reshape(sums, &[rows, kept[0].clone(), kept[1].clone()])
}

/// Extends `[rows, at most len, parts]` with zeros.
fn padded(b: &mut Builder, x: Value, len: &Size) -> Result {
    let missing = len - &b.shape(x)[1];
    pad_axis(b, x, 1, (Size::ZERO, missing), 0.0)
}

/// The transform whose length is the product of `factors`.
fn factored(b: &mut Builder, x: Value, factors: &[Size], sign: f64) -> Result {
    let (first, rest, two) = (&factors[0], &factors[1..], Size::from(2));
    if rest.is_empty() {
        return direct(b, x, first, &[first.clone(), two], sign);
    }
    let (others, len): (Size, Size) = (rest.iter().product(), factors.iter().product());
    let ([rows, _, _], x) = (dimensions(b, x)?, padded(b, x, &len)?);
    // Takes `[rows, outer * inner, parts]` to `[rows * inner, outer, parts]`.
    let transposed = |b: &mut Builder, x: Value, outer: &Size, inner: &Size| {
        let parts = b.shape(x)[b.shape(x).len() - 1].clone();
        let x = b.reshape(x, &[rows.clone(), outer.clone(), inner.clone(), parts.clone()])?;
        let x = b.permute(x, &[0, 2, 1, 3])?;
        b.reshape(x, &[&rows * inner, outer.clone(), parts])
    };
    let x = transposed(b, x, first, &others)?;
    let x = factored(b, x, &factors[..1], sign)?;
    let x = b.reshape(x, &[rows.clone(), others.clone(), first.clone(), two.clone()])?;
    let [j, k] = [0, 1].map(|axis| b.positions(&[others.clone(), first.clone(), Size::ONE], axis));
    let turns = formula(b, [j?, k?], |[j, k]| j * k)?;
    let twiddles = phase(b, turns, &len, sign, b.dtype(x))?;
    let x = multiply(b, x, twiddles)?;
    let x = transposed(b, x, &others, first)?;
    let x = factored(b, x, rest, sign)?;
    let x = transposed(b, x, first, &others)?;
    b.reshape(x, &[rows, len, two])
}

/// A transform of length `radix` to the power `count`, as a loop in which every stage has the same
/// shapes (Pease). The spectrum is in the order of its positions' reversed digits. A convolution does
/// not mind that, since its way back undoes the stages one by one.
struct Stages {
    count: Size,
    radix: Size,
    /// The length over the radix.
    others: Size,
}

impl Stages {
    /// The fewest that are `least` long, which is over 1. Sizes have no roots, so these are measured.
    fn covering(b: &mut Builder, least: &Size) -> Result<Self> {
        let least = b.size_value(least, DType::F64)?;
        // Rounding errors cannot carry this across a whole power.
        let nearly = formula(b, [least], |[least]| least - 0.5)?;
        let count =
            formula(b, [nearly], |[x]| (x.map(Log) / (LARGEST_FACTOR as f64).ln()).map(Ceil))?;
        let radix = formula(b, [nearly, count], |[x, count]| x.pow(1.0 / count).map(Ceil))?;
        let others = formula(b, [radix, count], |[radix, count]| {
            radix.cast(DType::I64).pow(count.cast(DType::I64) - 1.0)
        })?;
        let sizes = measure_all(b, &[count, radix, others])?;
        let [count, radix, others] = [0, 1, 2].map(|at| sizes[at].clone());
        Ok(Self { count, radix, others })
    }

    fn len(&self) -> Size {
        &self.radix * &self.others
    }

    /// Takes `[rows, len, 2]` to its spectrum, or back without dividing. `roots` are the `[len, 2]` powers
    /// of exp(-2πi / len).
    fn run(&self, b: &mut Builder, x: Value, roots: Value, back: bool) -> Result {
        let (Self { count, radix, others }, [rows, len, two]) = (self, dimensions(b, x)?);
        let (whole, sign) = ([radix.clone(), two.clone()], if back { 1.0 } else { -1.0 });
        let matrix = matrix(b, radix, [&whole; 2], sign, b.dtype(x))?;
        let [digit_first, digit_last] = [[radix, others], [others, radix]]
            .map(|[outer, inner]| [&rows, outer, inner, &two].map(Size::clone));
        let given = iterate(b, count, &[x], &[matrix, roots], &|b, step, x, fixed| {
            let (rest, digit) = (b.positions(&[others.clone(), Size::ONE], 0)?, iota(b, radix)?);
            let turns = formula(b, [step, rest, digit], |[step, rest, digit]| {
                // The low digits of the rest are the frequencies that earlier stages found.
                let found = step.like(radix).pow(if back { -step + &(count - 1) } else { step });
                // A negative index counts from the end, which gives the conjugate.
                (rest - rest % found) * -sign * digit
            })?;
            let twiddles = b.take(fixed[1], turns, 0)?;
            let summed = |b: &mut Builder, x: Value| {
                let x = b.reshape(x, &[&rows * others, radix * 2])?;
                let sums = b.matmul(x, fixed[0])?;
                b.reshape(sums, &digit_last)
            };
            let x = if back {
                let x = b.reshape(x[0], &digit_last)?;
                let x = multiply(b, x, twiddles)?;
                let x = summed(b, x)?;
                b.permute(x, &[0, 2, 1, 3])?
            } else {
                let x = b.reshape(x[0], &digit_first)?;
                let x = b.permute(x, &[0, 2, 1, 3])?;
                let x = summed(b, x)?;
                multiply(b, x, twiddles)?
            };
            Ok(vec![b.reshape(x, &[&rows, &len, &two].map(Size::clone))?])
        })?;
        Ok(given[0])
    }

    /// As [`cyclic`].
    fn cyclic(&self, b: &mut Builder, x: Value, filter: Value) -> Result {
        let ([rows, _, two], len) = (dimensions(b, x)?, self.len());
        let turns = b.positions(&[len.clone(), Size::ONE], 0)?;
        let (roots, x) = (phase(b, turns, &len, -1.0, b.dtype(x))?, padded(b, x, &len)?);
        let x = b.reshape(x, &[rows, len, two])?;
        let (x, filter) = (self.run(b, x, roots, false)?, self.run(b, filter, roots, false)?);
        let x = multiply(b, x, filter)?;
        self.run(b, x, roots, true)
    }
}

/// The cyclic convolution of `[rows, at most period, 2]` with a `[1, period, 2]` filter, times the period.
fn cyclic(b: &mut Builder, x: Value, filter: Value, factors: &[Size]) -> Result {
    let (x, filter) = (factored(b, x, factors, -1.0)?, factored(b, filter, factors, -1.0)?);
    let x = multiply(b, x, filter)?;
    factored(b, x, factors, 1.0)
}

/// A transform of any length, from 2jk = j² + k² - (k - j)².
fn convolved(b: &mut Builder, x: Value, len: &Size, sign: f64) -> Result {
    let (least, dtype) = (len * 2, b.dtype(x));
    // The period is at least twice the length, so only the filter's far half counts from the end.
    let chirp = |b: &mut Builder, count: &Size, period: &Size, sign: f64| {
        let j = b.positions(&[Size::ONE, count.clone(), Size::ONE], 1)?;
        let squares = formula(b, [j], |[j]| {
            let distance = j.min(-j + period);
            distance * distance
        })?;
        phase(b, squares, &least, sign, dtype)
    };
    let inward = chirp(b, &dimensions::<3>(b, x)?[1], &least, sign)?;
    let x = multiply(b, x, inward)?;
    let x = match least.as_usize().and_then(usize::checked_next_power_of_two).and_then(factors) {
        Some(factors) => {
            let period = factors.iter().product();
            let filter = chirp(b, &period, &period, -sign)?;
            cyclic(b, x, filter, &factors)?
        }
        None => {
            let stages = Stages::covering(b, &least)?;
            let filter = chirp(b, &stages.len(), &stages.len(), -sign)?;
            stages.cyclic(b, x, filter)?
        }
    };
    let [_, period, _] = dimensions(b, x)?;
    let (x, outward) = (b.slice(x, 1, Span::new(0, len))?, chirp(b, len, &least, sign)?);
    let x = multiply(b, x, outward)?;
    formula(b, [x], |[x]| x / &period)
}
