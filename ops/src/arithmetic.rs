//! Elementwise arithmetic that takes more than one primitive. Operands broadcast.

use crate::prelude::*;

/// The mean of one or more tensors.
pub fn average(b: &mut Builder, operands: &[Value]) -> Result {
    let wide = b.dtype(operands[0]).computed();
    widened(b, operands[0], |b, first| {
        formula(b, [first], |[first]| {
            let sum = operands[1..].iter().fold(first, |sum, &x| sum + first.like(x).cast(wide));
            sum / operands.len() as f64
        })
    })
}

/// `1 / x`.
pub fn reciprocal(b: &mut Builder, x: Value) -> Result {
    formula(b, [x], |[x]| 1.0 / x)
}

/// `1 / sqrt(x)`.
pub fn rsqrt(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| 1.0 / x.map(Sqrt))
}

/// Whether a truncated remainder and its divisor have different signs.
fn overshoots<'f>(rest: Term<'f>, divisor: Term<'f>) -> Term<'f> {
    (rest.below(0.0) ^ divisor.below(0.0)) & rest.differs(0.0)
}

/// The remainder with the divisor's sign. A zero keeps the dividend's, unless `signs_zero`.
pub fn remainder(b: &mut Builder, operands: [Value; 2], signs_zero: bool) -> Result {
    let signs_zero = signs_zero && b.dtype(operands[0]).is_float();
    formula(b, operands, |[x, divisor]| {
        let rest = x % divisor;
        let rest = rest.unless(overshoots(rest, divisor), rest + divisor);
        // Adding 0 makes either zero positive.
        if signs_zero { (rest + 0.0).unless(divisor.below(0.0), -(-rest + 0.0)) } else { rest }
    })
}

/// The quotient, rounded down.
pub fn floor_divide(b: &mut Builder, operands: [Value; 2]) -> Result {
    let dtype = b.dtype(operands[0]);
    formula(b, operands, |[x, divisor]| {
        let (quotient, rest) = (x / divisor, x % divisor);
        // A float quotient can round up to a whole number that the true one lies below.
        let whole = match dtype.is_float() {
            true => quotient.unless(quotient.with(is_finite), ((x - rest) / divisor).map(Round)),
            false => quotient,
        };
        whole - overshoots(rest, divisor).cast(dtype)
    })
}

/// -1, 0 or 1. NaN gives 0, unless `keeps_nan`.
pub fn sign(b: &mut Builder, x: Value, keeps_nan: bool) -> Result {
    let own =
        if keeps_nan { b.composite(Composite::StopGradient, &[x])? } else { b.number(x, 0.0) };
    formula(b, [x, own], |[x, own]| own.unless(x.below(0.0), -1.0).unless(x.above(0.0), 1.0))
}

/// Whether each element is NaN.
pub fn is_nan(b: &mut Builder, x: Value) -> Result {
    formula(b, [x], |[x]| x.differs(x))
}

/// Whether each float is an infinity of a sign that is asked for.
pub fn is_infinite(b: &mut Builder, x: Value, negative: bool, positive: bool) -> Result {
    formula(b, [x], |[x]| match (negative, positive) {
        (true, true) => x.map(Abs).equals(f64::INFINITY),
        (true, false) => x.equals(f64::NEG_INFINITY),
        (false, true) => x.equals(f64::INFINITY),
        (false, false) => x.below(x),
    })
}

/// Whether each float is neither infinite nor NaN.
pub fn is_finite(b: &mut Builder, x: Value) -> Result {
    formula(b, [x], |[x]| x.map(Abs).below(f64::INFINITY))
}

/// A product with a power of two, or a quotient rounded down. Beyond the type's width the power is 0.
pub fn shift(b: &mut Builder, [x, amount]: [Value; 2], left: bool) -> Result {
    let dtype = b.dtype(x);
    ensure!(dtype.is_integer(), Model, "{dtype} cannot be shifted");
    let bits = 8 * dtype.bytes();
    let unsigned = match bits {
        8 => DType::U8,
        16 => DType::U16,
        32 => DType::U32,
        _ => DType::U64,
    };
    formula(b, [x, amount], |[x, amount]| {
        let amount = amount.cast(unsigned);
        // A fixed shift for each bit of the amount, since those take vectors and a power does not.
        let shifted = |x| {
            let steps = (0..bits.ilog2()).map(|bit| 1 << bit);
            let within = steps.fold(Term::cast(x, unsigned), |x, step| {
                let moved = if left { x * 2f64.powi(step) } else { x / 2f64.powi(step) };
                moved.unless((amount & f64::from(step)).equals(0.0), x)
            });
            within.unless(amount.at_least(bits as f64), 0.0).cast(dtype)
        };
        if left || !dtype.is_signed() {
            return shifted(x);
        }
        let complemented = |y| Term::unless(y, x.below(0.0), !y);
        complemented(shifted(complemented(x)))
    })
}
