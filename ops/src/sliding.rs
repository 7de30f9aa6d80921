//! A key/value cache of fixed capacity, which keeps only the latest positions.

use crate::index::Places;
use crate::prelude::*;

/// A cache whose first rows hold the latest positions in order. When it overflows, it drops as many as
/// it can at once, which leaves a `window` of them. Counts are i64, and `[batch, 1, 1, 1]`.
pub struct SlidingCache {
    capacity: Size,
    window: usize,
}

impl SlidingCache {
    /// Requires that the window fits.
    pub fn new(b: &mut Builder, capacity: Size, window: usize) -> Result<Self> {
        b.require(Condition::at_most(window, &capacity), "the cache is shorter than the window")?;
        Ok(Self { capacity, window })
    }

    /// How many positions it has dropped by the time that it has seen `count`.
    pub fn dropped(&self, b: &mut Builder, count: Value) -> Result {
        let step = &self.capacity - self.window + 1;
        formula(b, [count], |[count]| {
            ((count - &self.capacity).max(0.0) + &(&step - 1)) / &step * &step
        })
    }

    /// The cache after `count` positions, from `[batch, heads, rows, depth]` whose first row is the
    /// position `first`. Zeros fill the rows that it does not use.
    pub fn kept(&self, b: &mut Builder, rows: Value, [first, count]: [Value; 2]) -> Result {
        let (mut shape, dropped) = (dimensions::<4>(b, rows)?, self.dropped(b, count)?);
        shape[2] = self.capacity.clone();
        let places = b.positions(&[self.capacity.clone(), Size::ONE], 0)?;
        let is_spare = formula(b, [places, dropped], |[at, gone]| (at + gone).at_least(count))?;
        let sources =
            formula(b, [places, dropped], |[at, gone]| (at + gone - first).unless(is_spare, 0.0))?;
        let sources = b.broadcast_to(sources, &shape)?;
        let moved = Places::along(b, rows, 2, sources)?.gather(b, rows)?;
        formula(b, [moved], |[x]| x.unless(is_spare, 0.0))
    }
}

/// The `len` columns of a `[batch, heads, queries, keys]` bias from each sample's `first` on. Its last
/// column stands for any beyond it.
pub fn columns_from(b: &mut Builder, bias: Value, first: Value, len: &Size) -> Result {
    let ([_, heads, queries, keys], [batch, ..]) =
        (dimensions(b, bias)?, dimensions::<4>(b, first)?);
    let bias =
        b.broadcast_to(bias, &[batch.clone(), heads.clone(), queries.clone(), keys.clone()])?;
    let steps = iota(b, len)?;
    let sources = formula(b, [steps], |[at]| (at + first).min(&(&keys - 1)))?;
    let sources = b.broadcast_to(sources, &[batch, heads, queries, len.clone()])?;
    Places::along(b, bias, 3, sources)?.gather(b, bias)
}
