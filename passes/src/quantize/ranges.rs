//! Choosing the range of an activation from the values that calibration sees.

/// The low bits of an f32 that a bin does not tell apart. Each is then 3% wide at most.
const DROPPED: u32 = 18;
/// Each end of the range is tried at this many places.
const TRIALS: i32 = 48;
/// The ratio of one such place to the one before.
const SHRINK: f64 = 0.95;
/// How much more a clipped value's squared error counts than a rounded one's. Clipping errs always
/// in one direction, so the next layer's sums do not average it out.
const CLIPPING: f64 = 4.0;
const STEPS: f64 = u8::MAX as f64;

/// An activation is `(code - zero) * scale`.
#[derive(Clone, Copy)]
pub(super) struct Coding {
    pub scale: f32,
    pub zero: u8,
}

/// Counts of values by their leading bits. Such bins need no range in advance, so one pass over the
/// samples is enough, and their order does not matter.
pub(super) struct Histogram {
    counts: Vec<u64>,
    /// The extremes, with 0 among the values, since padding needs a code for it.
    ends: [f32; 2],
}

impl Histogram {
    pub fn new() -> Self {
        Self { counts: vec![0; 1 << (u32::BITS - DROPPED)], ends: [0.0; 2] }
    }

    pub fn add(&mut self, values: &[f32]) {
        let [mut low, mut high] = self.ends;
        for &x in values {
            self.counts[(x.to_bits() >> DROPPED) as usize] += 1;
            (low, high) = (if x < low { x } else { low }, if x > high { x } else { high });
        }
        self.ends = [low, high];
    }

    /// The middle and the count of each bin that is not empty.
    fn bins(&self) -> impl Iterator<Item = (f64, f64)> {
        let filled = self.counts.iter().zip(0u32..).filter(|&(&count, _)| count > 0);
        let middle = |bin: u32| f32::from_bits(bin << DROPPED | 1 << (DROPPED - 1));
        filled.map(move |(&count, bin)| (middle(bin).into(), count as f64))
    }

    pub fn is_finite(&self) -> bool {
        self.bins().all(|(middle, _)| middle.is_finite())
    }

    /// The coding with the least squared error: a narrower range rounds more finely, and clips more.
    pub fn coding(&self) -> Coding {
        let seen = self.ends.map(f64::from);
        let bins: Vec<_> = self.bins().map(|(x, n)| (x.clamp(seen[0], seen[1]), n)).collect();
        let error = |[low, high]: [f64; 2]| -> f64 {
            let rounding = ((high - low) / STEPS).powi(2) / 12.0;
            let each = |x: f64| rounding.min(x * x) + CLIPPING * (x - x.clamp(low, high)).powi(2);
            bins.iter().map(|&(x, count)| count * each(x)).sum()
        };
        let mut ends = seen;
        for end in [1, 0, 1] {
            let trials = (0..TRIALS).map(|trial| {
                let mut tried = ends;
                tried[end] = seen[end] * SHRINK.powi(trial);
                (error(tried), tried)
            });
            ends = trials.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(ends, |(_, tried)| tried);
        }
        let scale = Some(((ends[1] - ends[0]) / STEPS) as f32).filter(|scale| scale.is_normal());
        let scale = scale.unwrap_or(1.0);
        Coding { scale, zero: (-ends[0] / f64::from(scale)).round() as u8 }
    }
}
