//! Seeded random numbers on the host.

/// The increment of the state.
pub(crate) const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
/// The finaliser. Each round is an xor with a right shift, and then a multiplication.
pub(crate) const ROUNDS: [(u32, u64); 3] =
    [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];

/// Steele, Lea and Flood's SplitMix64, from its state. A library's generator may change with its
/// version, and every seeded model, text and file with it.
#[derive(Clone, Copy, Debug)]
pub struct SplitMix(pub u64);

impl SplitMix {
    /// 64 random bits.
    #[inline]
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(GOLDEN);
        ROUNDS.iter().fold(self.0, |x, &(shift, factor)| (x ^ (x >> shift)).wrapping_mul(factor))
    }

    /// Uniform in `0..1`.
    #[inline]
    pub fn unit(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1_u64 << 53) as f64
    }
}
