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
