//! Seeded choices.

/// SplitMix64, whose sequence never changes under a stored seed as a library's might.
pub struct Rng(pub u64);

impl Rng {
    /// A generator for one purpose, unrelated to those for other purposes under the same seed.
    pub(crate) fn keyed(seed: u64, purpose: &str) -> Self {
        purpose.bytes().fold(Self(seed), |mut rng, byte| Self(rng.bits() ^ u64::from(byte)))
    }

    /// 64 random bits.
    pub fn bits(&mut self) -> u64 {
        let mut random = tenfuse_ir::SplitMix(self.0);
        let bits = random.bits();
        self.0 = random.0;
        bits
    }

    /// A number in `0..limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    /// A number in `-1..1`.
    pub fn signed(&mut self) -> f64 {
        self.bits() as f64 / 2f64.powi(63) - 1.0
    }

    /// True one time in so many.
    pub fn chance(&mut self, one_in: usize) -> bool {
        self.below(one_in) == 0
    }

    /// One of the items.
    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    /// `0..len` in some order.
    pub(crate) fn order(&mut self, len: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..len).collect();
        (1..len).for_each(|i| order.swap(i, self.below(i + 1)));
        order
    }
}
