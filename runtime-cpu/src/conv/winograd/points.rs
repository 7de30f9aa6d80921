//! The one-dimensional transforms. Each is applied down the columns and then along the rows.

use crate::simd::Vector;

/// Winograd's F(`M`, 3): `M` outputs of a filter of three taps from `N = M + 2` products.
pub(super) trait Transforms<const M: usize, const N: usize> {
    fn input<V: Vector>(d: [V; N]) -> [V; N];
    fn weights<V: Vector>(g: [V; 3]) -> [V; N];
    fn output<V: Vector>(m: [V; N]) -> [V; M];
}

/// Interpolates at 0, ±1 and ∞.
pub(super) struct F2;

impl Transforms<2, 4> for F2 {
    #[inline(always)]
    fn input<V: Vector>(d: [V; 4]) -> [V; 4] {
        [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    }

    #[inline(always)]
    fn weights<V: Vector>(g: [V; 3]) -> [V; 4] {
        let (even, half) = (g[0] + g[2], g[0].constant(0.5));
        [g[0], (even + g[1]) * half, (even - g[1]) * half, g[2]]
    }

    #[inline(always)]
    fn output<V: Vector>(m: [V; 4]) -> [V; 2] {
        [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    }
}

/// Interpolates at 0, ±[`A`], ±[`B`] and ∞. Points that are nearly each other's reciprocals round
/// less than the textbook 1 and 2, and the powers of these two are exact in f32.
pub(super) struct F4;

const A: f32 = 0.625;
const B: f32 = 1.5;
const AA: f32 = A * A;
const BB: f32 = B * B;

impl Transforms<4, 6> for F4 {
    #[inline(always)]
    fn input<V: Vector>(d: [V; 6]) -> [V; 6] {
        let (even_a, odd_a) = (d[2].scale_add(-BB, d[4]), d[1].scale_add(-BB, d[3]));
        let (even_b, odd_b) = (d[2].scale_add(-AA, d[4]), d[1].scale_add(-AA, d[3]));
        [
            d[0].scale_add(AA * BB, d[2].scale_add(-(AA + BB), d[4])),
            odd_a.scale_add(A, even_a),
            odd_a.scale_add(-A, even_a),
            odd_b.scale_add(B, even_b),
            odd_b.scale_add(-B, even_b),
            d[1].scale_add(AA * BB, d[3].scale_add(-(AA + BB), d[5])),
        ]
    }

    #[inline(always)]
    fn weights<V: Vector>(g: [V; 3]) -> [V; 6] {
        let (even_a, even_b) = (g[2].scale_add(AA, g[0]), g[2].scale_add(BB, g[0]));
        let scale_a = g[0].constant(1.0 / (2.0 * AA * (AA - BB)));
        let scale_b = g[0].constant(1.0 / (2.0 * BB * (BB - AA)));
        [
            g[0] * g[0].constant(1.0 / (AA * BB)),
            g[1].scale_add(A, even_a) * scale_a,
            g[1].scale_add(-A, even_a) * scale_a,
            g[1].scale_add(B, even_b) * scale_b,
            g[1].scale_add(-B, even_b) * scale_b,
            g[2],
        ]
    }

    #[inline(always)]
    fn output<V: Vector>(m: [V; 6]) -> [V; 4] {
        let (even_a, odd_a, even_b, odd_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
        [
            m[0] + even_a + even_b,
            odd_a.scale_add(A, odd_b * odd_b.constant(B)),
            even_a.scale_add(AA, even_b * even_b.constant(BB)),
            odd_a.scale_add(AA * A, odd_b.scale_add(BB * B, m[5])),
        ]
    }
}

/// F(`M`, 8 - `M`) for up to four taps. It interpolates at three pairs `±p`, and at ∞.
pub(super) mod seven {
    use crate::simd::Vector;

    pub const POINTS: usize = 7;
    pub const MOST_TAPS: usize = 4;
    /// Of the short binary fractions, these round least.
    const PAIRS: [f32; 3] = [0.375, 0.75, 2.0];

    /// The squares of the pairs other than `pair`.
    #[inline(always)]
    fn others(pair: usize) -> [f32; 2] {
        let (b, c) = (PAIRS[(pair + 1) % 3], PAIRS[(pair + 2) % 3]);
        [b * b, c * c]
    }

    /// Applies the polynomial that is zero at the other pairs to every second value from `at` on.
    #[inline(always)]
    fn vanish<V: Vector>(d: &[V; POINTS], pair: usize, at: usize) -> V {
        let [bb, cc] = others(pair);
        d[at].scale_add(bb * cc, d[at + 2].scale_add(-(bb + cc), d[at + 4]))
    }

    #[inline(always)]
    pub fn input<V: Vector>(d: [V; POINTS]) -> [V; POINTS] {
        let mut points =
            [vanish(&d, 0, 0).scale_add(-PAIRS[0] * PAIRS[0], vanish(&d, 0, 2)); POINTS];
        for pair in 0..3 {
            let (even, odd) = (vanish(&d, pair, 0), vanish(&d, pair, 1));
            points[2 * pair] = even.scale_add(PAIRS[pair], odd);
            points[2 * pair + 1] = even.scale_add(-PAIRS[pair], odd);
        }
        points
    }

    /// For a filter of `taps` taps. If those are fewer than four, `g` ends with zeros.
    #[inline(always)]
    pub fn weights<V: Vector>(g: [V; MOST_TAPS], taps: usize) -> [V; POINTS] {
        let last = match taps {
            2 => g[1],
            3 => g[2],
            _ => g[3],
        };
        let mut points = [last; POINTS];
        for pair in 0..3 {
            let (p, [bb, cc]) = (PAIRS[pair], others(pair));
            let scale = last.constant(1.0 / (2.0 * p * (p * p - bb) * (p * p - cc)));
            let (even, odd) = (g[2].scale_add(p * p, g[0]), g[3].scale_add(p * p, g[1]));
            points[2 * pair] = odd.scale_add(p, even) * scale;
            points[2 * pair + 1] = odd.scale_add(-p, even) * (last.constant(0.0) - scale);
        }
        points
    }

    #[inline(always)]
    pub fn output<V: Vector, const M: usize>(m: [V; POINTS]) -> [[V; 1]; M] {
        let mut results = [[m[0].constant(0.0)]; M];
        results[M - 1] = [m[POINTS - 1]];
        for pair in 0..3 {
            let (plus, minus, mut power) = (m[2 * pair], m[2 * pair + 1], 1.0);
            let parts = [plus + minus, plus - minus];
            for i in 0..M {
                results[i] = [parts[i % 2].scale_add(power, results[i][0])];
                power *= PAIRS[pair];
            }
        }
        results
    }
}
