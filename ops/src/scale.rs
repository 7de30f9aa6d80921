//! Sizes that are multiplied by a float and rounded down.
//!
//! The product is rounded to a float first, so it can fall short of an integer that the intended
//! fraction reaches: in f32, 90 times 1.3 gives 116 and not 117.

use crate::prelude::*;

/// What a size is multiplied by.
pub struct Factor {
    /// The fraction that it stands for, which is positive.
    pub quotient: (Size, Size),
    /// The f32 or f64 that approximates the fraction, if it is given as one.
    pub float: Option<Scalar>,
}

impl Factor {
    /// An f64, with the quotient that it stands for, such as a third for `1.0 / 3.0`.
    pub fn of(factor: f64) -> Result<Self> {
        const FINEST: i64 = 1 << 20;
        ensure!((1e-6..=1e6).contains(&factor), Model, "the scale factor cannot be {factor}");
        let numerator = |denominator: i64| (factor * denominator as f64).round();
        let simplest =
            (1..=10_000).find(|&q| (numerator(q) / q as f64 - factor).abs() < 1e-14 * factor);
        let denominator = simplest.unwrap_or(FINEST);
        let quotient = ((numerator(denominator) as i64).into(), denominator.into());
        Ok(Self { quotient, float: Some(Scalar::from_f64(DType::F64, factor)) })
    }
}

/// Whether a fraction that a float holds exactly has so few digits that its products with sizes are
/// exact too.
pub fn is_short(p: i64, q: i64) -> bool {
    q == 1 || p.unsigned_abs() <= 256
}

/// `size * factor`, in the type of the factor.
pub fn float_product(size: i64, factor: Scalar) -> Scalar {
    let size = Scalar::from_int(factor.dtype(), size.into());
    Scalar::from_f64(factor.dtype(), size.to_f64() * factor.to_f64())
}

/// The most that `n * p` may be for the float product `n * factor` to have the floor of `n * p / q`.
/// There is no such range if the factor is too far below the fraction.
pub fn same_floor_until(factor: Scalar, p: i64, q: i64) -> Option<i64> {
    let digits = match factor.dtype() {
        DType::F32 => f32::MANTISSA_DIGITS,
        DType::F64 => f64::MANTISSA_DIGITS,
        _ => return None,
    };
    // In units of the relative error that rounding to nearest can make.
    let shortfall =
        factor.to_f64().mul_add(-q as f64, p as f64) / p as f64 * (1_u64 << digits) as f64;
    // With at most half of that, rounding lifts a product to the integer that it just misses. Up to
    // the limit, the other products are too far from an integer for either error to carry them over.
    (-1.0..=0.5).contains(&shortfall).then_some(1 << (digits - 2))
}

/// Each size times its factor, rounded down. Where no expression of the size gives that, the graph
/// computes the product and measures it.
pub fn scaled_sizes(b: &mut Builder, products: &[(Size, Factor)]) -> Result<Vec<Size>> {
    let (mut sizes, mut places, mut computed) = (Vec::new(), Vec::new(), Vec::new());
    for (place, (size, Factor { quotient: (p, q), float })) in products.iter().enumerate() {
        sizes.push((size * p).floor_div(q));
        let (Some(float), Some(p), Some(q)) = (*float, p.as_const(), q.as_const()) else {
            continue;
        };
        if float.to_f64().mul_add(-q as f64, p as f64) == 0.0 && is_short(p, q) {
            continue;
        }
        if let Some(size) = size.as_const() {
            sizes[place] = (float_product(size, float).to_f64() as i64).into();
        } else {
            let factor = b.scalar(float);
            computed.push(with_size(b, BinaryOp::Mul, factor, size)?);
            places.push(place);
        }
    }
    places.into_iter().zip(measure_all(b, &computed)?).for_each(|(at, size)| sizes[at] = size);
    Ok(sizes)
}
