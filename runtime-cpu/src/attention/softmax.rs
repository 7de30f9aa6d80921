//! The arithmetic that the attention kernels share.

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Range;

use crate::simd::Vector;
use crate::view::View;

/// `e^x` for `x ≤ 0`. It is exactly 1 at 0, exactly 0 below about -87.7, and NaN for NaN.
#[inline(always)]
pub(super) fn exp<V: Vector>(x: V) -> V {
    /// Adding this leaves the nearest integer, plus the exponent's bias, in the low bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    /// A minimax fit of `e^r` for `|r| ≤ ln 2 / 2`, with a relative error of 1e-7; highest first.
    const TERMS: [f32; 6] =
        [0.008_290_315, 0.041_897_93, 0.166_676_36, 0.499_991_5, 0.999_999_7, 1.0];

    // At -88 the biased exponent is 0, so the power of two below is zero.
    let x = x.at_least(x.constant(-88.0));
    let rounded = x.scale_add(LOG2_E, x.constant(ROUND));
    let r = (rounded - x.constant(ROUND)).scale_add(-LN_2, x);
    let mut sum = x.constant(TERMS[0]);
    for &term in &TERMS[1..] {
        sum = sum.mul_add(r, x.constant(term));
    }
    sum * rounded.fraction_to_exponent()
}

/// The highest score of a row before it has any. It is finite so that a score of -∞ gets the weight
/// `exp(-∞ - LOWEST) = 0` rather than NaN: later scores of the row may still be finite.
pub(super) const LOWEST: f32 = f32::MIN;

/// Raw scores, with a row for each key and a column for each query.
pub(super) struct Scores {
    pub scores: View,
    pub mask: View,
    pub keys: usize,
    /// The rows outside which the mask is zero, and is not read.
    pub masked: Range<usize>,
    pub scale: f32,
}

impl Scores {
    /// Turns `W` vectors of columns into weights relative to the highest score, which is at least
    /// `top`. Gives that score, and the sum of the weights.
    ///
    /// # Safety
    /// The columns from `query` on exist in both matrices.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    pub unsafe fn exponentiate<V: Vector, const W: usize>(
        &self,
        query: usize,
        mut top: [V; W],
    ) -> [[V; W]; 2] {
        let Self { scores, mask, keys, ref masked, scale } = *self;
        // SAFETY: the caller's promise.
        unsafe {
            for key in 0..keys {
                for w in 0..W {
                    let column = query + w * V::LANES;
                    let at = scores.at(key, 0).add(column).cast_mut();
                    let mut score = V::load(at) * V::splat(scale);
                    if masked.contains(&key) {
                        score = score + V::load(mask.at(key, 0).add(column));
                    }
                    score.store(at);
                    top[w] = top[w].at_least(score);
                }
            }
            let mut total = [V::splat(0.0); W];
            for key in 0..keys {
                for w in 0..W {
                    let at = scores.at(key, 0).add(query + w * V::LANES).cast_mut();
                    let weight = exp(V::load(at) - top[w]);
                    weight.store(at);
                    total[w] = total[w] + weight;
                }
            }
            [top, total]
        }
    }
}
