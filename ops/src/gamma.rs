//! The logarithm of the gamma function, and its derivative.
//!
//! Both are computed in f64, by Stirling's series at the argument plus 10. An argument below a
//! half is reflected first.

use std::f64::consts::{PI, TAU};

use crate::prelude::*;

const SHIFT: u32 = 10;
/// The Bernoulli numbers of index 2, 4 and so on.
const BERNOULLI: [f64; 6] =
    [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0];

/// The sum over `k` from 1 of the Bernoulli number `2k`, over `divisor(2k) * z^(2k)`.
fn series(z: Term<'_>, divisor: fn(f64) -> f64) -> Term<'_> {
    let terms = BERNOULLI.iter().enumerate().rev();
    terms.fold(z.like(0.0), |sum, (at, number)| {
        (sum + number / divisor(2.0 * (at + 1) as f64)) / (z * z)
    })
}

/// `log |gamma(x)|`.
pub fn log_gamma(b: &mut Builder, x: Value) -> Result {
    let dtype = b.dtype(x);
    formula(b, [x], |[x]| {
        let x = x.cast(DType::F64);
        let (reflects, is_large) = (x.below(0.5), x.map(Abs).above(1e6));
        let y = x.unless(reflects, 1.0 - x);
        // The product of the shift's factors would overflow for a large argument, which needs none.
        let (small, z) = (y.unless(is_large, 1.0), (y + f64::from(SHIFT)).unless(is_large, y));
        let factors =
            (1..SHIFT).fold(small, |all, k| all * (small + f64::from(k))).unless(is_large, 1.0);
        let stirling =
            (z - 0.5) * z.map(Log) - z + TAU.ln() / 2.0 + series(z, |k| k * (k - 1.0)) * z;
        let direct = stirling - factors.map(Log);
        let sine = ((x - x.map(Round)) * PI).map(Sin).map(Abs).unless(!reflects, 1.0);
        let result = direct.unless(reflects, PI.ln() - sine.map(Log) - direct);
        let result = result.unless(x.equals(1.0) | x.equals(2.0), 0.0);
        result.unless(x.map(Abs).equals(f64::INFINITY), f64::INFINITY).cast(dtype)
    })
}

/// The derivative of [`log_gamma`]. It is NaN at the negative integers, and infinite at 0.
pub fn digamma(b: &mut Builder, x: Value) -> Result {
    let dtype = b.dtype(x);
    formula(b, [x], |[x]| {
        let x = x.cast(DType::F64);
        let reflects = x.below(0.0);
        let y = x.unless(reflects, 1.0 - x);
        let z = y + f64::from(SHIFT);
        let shifted = z.map(Log) - 0.5 / z - series(z, |k| k);
        let direct = (0..SHIFT).fold(shifted, |sum, k| sum - 1.0 / (y + f64::from(k)));
        let turn = ((x - x.map(Round)) * PI).unless(!reflects, 1.0);
        let result = direct.unless(reflects, direct - turn.map(Cos) / turn.map(Sin) * PI);
        result.unless(turn.equals(0.0), f64::NAN).unless(x.equals(0.0), -1.0 / x).cast(dtype)
    })
}
