//! Choosing a token from its scores.
//!
//! A small model makes a token in a few milliseconds, and sorting its vocabulary would take as
//! long. So each filter only finds the least score that it keeps, and the loops over the whole
//! vocabulary are ones that the compiler vectorises.

use tenfuse_ir::SplitMix;

/// The scores that share a maximum or a sum.
const BLOCK: usize = 64;
const LANES: usize = 8;

/// The filters, which apply in this order.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// What divides the scores. At 0, the best token is taken.
    pub temperature: f32,
    /// How many tokens are kept, with any that tie with the last. At 0, there is no limit.
    pub top_k: usize,
    /// The fewest tokens that have this share of the weight are kept, again with ties.
    pub top_p: f64,
    /// The least weight that is kept, where the best token's is 1.
    pub min_p: f32,
}

/// One of the independent streams of a seed.
pub(crate) fn stream(seed: u64, number: usize) -> SplitMix {
    SplitMix(SplitMix(SplitMix(seed).bits().wrapping_add(number as u64)).bits())
}

impl Sampling {
    /// It takes the first of the best tokens.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0 };

    /// Whether it takes the first of the best tokens, and so has no use for a random number.
    pub fn is_greedy(&self) -> bool {
        self.temperature < f32::MIN_POSITIVE || self.top_k == 1
    }

    /// Chooses a token, and gives the best score. Unless that is finite, the token means nothing.
    /// The tokens that are kept share `0..1` by their weights, in the order of the vocabulary, and
    /// `draw` picks one. It leaves the scores overwritten.
    pub(crate) fn choose(&self, scores: &mut [f32], draw: f64) -> (u32, f32) {
        let maxima = Vec::from_iter(scores.chunks(BLOCK).map(largest));
        let best = largest(&maxima);
        (if best.is_finite() { self.token(scores, &maxima, best, draw) } else { 0 }, best)
    }

    fn token(&self, scores: &mut [f32], maxima: &[f32], best: f32, draw: f64) -> u32 {
        if self.is_greedy() {
            let find = |among: &[f32]| among.iter().position(|&x| x == best).unwrap_or(0);
            let start = find(maxima) * BLOCK;
            return (start + find(&scores[start..])) as u32;
        }
        if !(1..scores.len()).contains(&self.top_k) {
            return self.draw(scores, best, draw) as u32;
        }
        let (tokens, mut scores) = top(scores, maxima, self.top_k);
        tokens[self.draw(&mut scores, best, draw)]
    }

    fn draw(&self, weights: &mut [f32], best: f32, draw: f64) -> usize {
        let factor = std::f32::consts::LOG2_E / self.temperature;
        weights.iter_mut().for_each(|x| *x = exp2((*x - best) * factor));
        // The best token weighs 1.
        let floor = if self.top_p < 1.0 { nucleus(weights, self.top_p) } else { 0.0 };
        let floor = floor.max(self.min_p);
        weights.iter_mut().for_each(|x| *x = if *x >= floor { *x } else { 0.0 });
        let sums = Vec::from_iter(weights.chunks(BLOCK).map(sum));
        let mut left = draw * sums.iter().map(|&x| f64::from(x)).sum::<f64>();
        let block = pick(&sums, &mut left);
        block * BLOCK + pick(weights.chunks(BLOCK).nth(block).unwrap_or_default(), &mut left)
    }
}

/// The weight in which `left` runs out, or the last one that is not 0 if rounding leaves some over.
fn pick(weights: &[f32], left: &mut f64) -> usize {
    let last = weights.iter().rposition(|&x| x > 0.0).unwrap_or(0);
    for (at, &weight) in weights[..last].iter().enumerate() {
        if *left < weight.into() {
            return at;
        }
        *left -= f64::from(weight);
    }
    last
}

fn reduce(values: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let ((rows, rest), mut lanes) = (values.as_chunks::<LANES>(), [start; LANES]);
    for row in rows {
        lanes = std::array::from_fn(|at| combine(lanes[at], row[at]));
    }
    lanes.iter().chain(rest).fold(start, |all, &x| combine(all, x))
}

/// It passes over NaN.
fn largest(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, |most, x| if x > most { x } else { most })
}

fn sum(values: &[f32]) -> f32 {
    reduce(values, 0.0, |all, x| all + x)
}

fn descending(a: &f32, b: &f32) -> std::cmp::Ordering {
    b.total_cmp(a)
}

/// The tokens with the `k` best scores and any that tie with them, and those scores.
fn top(scores: &[f32], maxima: &[f32], k: usize) -> (Vec<u32>, Vec<f32>) {
    let kth = |values: &[f32]| match k <= values.len() {
        true => *values.to_vec().select_nth_unstable_by(k - 1, descending).1,
        false => f32::NEG_INFINITY,
    };
    // At least `k` scores reach the kth best maximum, so no block below that matters.
    let bound = kth(maxima);
    let blocks = scores.chunks(BLOCK).zip((0..).step_by(BLOCK)).zip(maxima);
    let near = blocks.filter(|&(_, &most)| most >= bound);
    let near = near.flat_map(|((block, start), _)| (start..).zip(block.iter().copied()));
    let (tokens, scores): (Vec<u32>, Vec<f32>) = near.filter(|&(_, x)| x >= bound).unzip();
    let floor = kth(&scores);
    tokens.into_iter().zip(scores).filter(|&(_, x)| x >= floor).unzip()
}

/// The least weight among the fewest that make up this share of the total.
fn nucleus(weights: &[f32], share: f64) -> f32 {
    let mass = |weights: &[f32]| weights.chunks(BLOCK).map(|x| f64::from(sum(x))).sum::<f64>();
    let total = mass(weights);
    // Even if all weights were this small, they would not exceed what is left out.
    let negligible = ((1.0 - share) * total / weights.len() as f64) as f32;
    let mut open = Vec::from_iter(weights.iter().copied().filter(|&x| x >= negligible.min(1.0)));
    let (mut open, mut wanted) = (&mut open[..], share * total);
    while open.len() > 1 {
        let middle = open.len() / 2;
        open.select_nth_unstable_by(middle, descending);
        let (upper, lower) = open.split_at_mut(middle);
        let held = mass(upper);
        (open, wanted) = if held >= wanted { (upper, wanted) } else { (lower, wanted - held) };
    }
    open[0]
}

/// Two to a power of at most 0, within 3e-7 of itself, and the same on every platform. It is 0 for
/// NaN and for powers below -100.
fn exp2(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const SERIES: [f32; 6] = [
        1.540_353e-4,
        1.333_355_8e-3,
        9.618_129e-3,
        5.550_411e-2,
        0.240_226_5,
        std::f32::consts::LN_2,
    ];
    let rounded = x + ROUNDER;
    let fraction = x - (rounded - ROUNDER);
    let near = SERIES.iter().fold(0.0, |sum, term| (sum + term) * fraction) + 1.0;
    let power = f32::from_bits(near.to_bits().wrapping_add(rounded.to_bits() << 23));
    if x >= -100.0 { power } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The probabilities, found by sorting.
    fn expected(scores: &[f32], sampling: &Sampling) -> Vec<f64> {
        let mut order = Vec::from_iter(0..scores.len());
        order.sort_by(|&a, &b| descending(&scores[a], &scores[b]));
        order.truncate(if sampling.top_k == 0 { usize::MAX } else { sampling.top_k });
        let weight =
            |at: usize| f64::from((scores[at] - scores[order[0]]) / sampling.temperature).exp();
        let total: f64 = order.iter().map(|&at| weight(at)).sum();
        let (mut kept, mut before) = (vec![0.0; scores.len()], 0.0);
        for &at in &order {
            if before < sampling.top_p * total && weight(at) >= sampling.min_p.into() {
                kept[at] = weight(at);
            }
            before += weight(at);
        }
        let total: f64 = kept.iter().sum();
        kept.iter().map(|weight| weight / total).collect()
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        const DRAWS: usize = 4000;
        let mut random = stream(1, 0);
        let mut scores = Vec::from_iter((0..203).map(|_| random.unit() as f32 * 4.0));
        scores[7] = f32::NEG_INFINITY;
        for (temperature, top_k, top_p, min_p) in [
            (1.5, 0, 1.0, 0.0),
            (0.5, 3, 1.0, 0.0),
            (1.0, 50, 0.6, 0.0),
            (0.7, 0, 0.9, 0.0),
            (1.0, 500, 0.95, 0.4),
        ] {
            let sampling = Sampling { temperature, top_k, top_p, min_p };
            let mut counts = vec![0.0; scores.len()];
            for _ in 0..DRAWS {
                counts[sampling.choose(&mut scores.clone(), random.unit()).0 as usize] += 1.0;
            }
            let (mut statistic, mut cells) = (0.0, 0.0);
            for (count, share) in counts.into_iter().zip(expected(&scores, &sampling)) {
                let mean = share * DRAWS as f64;
                assert!(if mean == 0.0 { count == 0.0 } else { count > 0.0 || mean < 10.0 });
                if mean > 0.0 {
                    (statistic, cells) = (statistic + (count - mean).powi(2) / mean, cells + 1.0);
                }
            }
            assert!(statistic < cells + 4.0 * f64::sqrt(2.0 * cells), "{sampling:?}: {statistic}");
        }
    }

    #[test]
    fn the_edges_take_the_best_token_or_fail() {
        let choose = |temperature, top_p, scores: &[f32]| {
            let sampling = Sampling { temperature, top_k: 0, top_p, min_p: 0.0 };
            let (token, best) = sampling.choose(&mut scores.to_vec(), 0.7);
            best.is_finite().then_some(token)
        };
        for (temperature, top_p) in [(0.0, 1.0), (1e-30, 1.0), (9.0, 0.0)] {
            assert_eq!(choose(temperature, top_p, &[f32::NAN, 1.0, 2.0, 0.0]), Some(2));
            assert_eq!(choose(temperature, top_p, &[f32::NAN; 3]), None);
            assert_eq!(choose(temperature, top_p, &[]), None);
        }
    }

    #[test]
    fn powers_of_two_are_accurate() {
        for x in (0..9999).map(|step| step as f32 * -0.01) {
            assert!((f64::from(exp2(x)) / f64::from(x).exp2() - 1.0).abs() < 3e-7, "{x}");
        }
    }
}
