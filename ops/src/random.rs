//! Random numbers.

use std::f64::consts::TAU;

use crate::prelude::*;
use crate::reduce::top_k;

/// The most steps of the search for a class.
const MOST_CLASS_BITS: u32 = 32;
/// What SELU tends to, far below 0.
const SELU_LIMIT: f64 = -1.758_099_340_847_376_6;

/// Where an operator's random numbers come from. Two operators with the same source get the same ones.
#[derive(Clone, Copy)]
pub struct Source {
    /// The rank-0 i64 that differs from call to call, and from one iteration of a loop to the next.
    pub draw: Value,
    /// What sets this operator apart from the others of its graph. It is below 2^63.
    pub stream: u64,
}

impl Source {
    /// One of two tensors of numbers that are uniform in [0, 1), in f32 unless `dtype` is wider.
    fn shares(self, b: &mut Builder, part: u64, shape: &[Size], dtype: DType) -> Result {
        ensure!(dtype.is_float(), Model, "it needs floats, not {dtype}");
        b.uniform(self.draw, self.stream ^ (part << 63), shape, dtype.computed())
    }

    /// Numbers that are uniform from `low` up to `high`.
    pub fn uniform(self, b: &mut Builder, ty: &TensorType, low: f64, high: f64) -> Result {
        let shares = self.shares(b, 0, &ty.shape, ty.dtype)?;
        formula(b, [shares], |[share]| {
            // Rounding can reach the upper end, which is outside the range.
            let x = (share * (high - low) + low).cast(ty.dtype);
            x.unless(x.cast(ty.dtype.computed()).equals(high), low)
        })
    }

    /// Normal numbers, by the Box-Muller transform.
    pub fn normal(self, b: &mut Builder, ty: &TensorType, mean: f64, scale: f64) -> Result {
        let [tail, turn] = [0, 1].map(|part| self.shares(b, part, &ty.shape, ty.dtype));
        formula(b, [tail?, turn?], |[tail, turn]| {
            let radius = ((-tail).map(Log1p) * -2.0).map(Sqrt);
            (radius * (turn * TAU).map(Cos) * scale + mean).cast(ty.dtype)
        })
    }

    /// Exponential numbers. They are drawn in f64, so that a 0, whose logarithm is infinite, is rare.
    pub fn exponential(self, b: &mut Builder, ty: &TensorType, rate: f64) -> Result {
        let shares = self.shares(b, 0, &ty.shape, DType::F64)?;
        formula(b, [shares], |[share]| ((-share).map(Log1p) / -rate).cast(ty.dtype))
    }

    /// Bools that are true with these probabilities.
    pub fn bernoulli(self, b: &mut Builder, p: Value) -> Result {
        let TensorType { dtype, shape, .. } = b[p].ty.clone();
        let operands = [self.shares(b, 0, &shape, dtype)?, p];
        formula(b, operands, |[share, p]| share.below(p.cast(dtype.computed())))
    }

    /// `x` with a rank-0 share of its elements zeroed and the rest scaled up, and which were kept.
    pub fn dropout(self, b: &mut Builder, x: Value, ratio: Value) -> Result<[Value; 2]> {
        let TensorType { dtype, shape, .. } = b[x].ty.clone();
        let (share, ratio) = (self.shares(b, 0, &shape, dtype)?, b.cast(ratio, dtype.computed())?);
        let kept = formula(b, [share], |[share]| share.at_least(ratio))?;
        Ok([of_reals(b, x, |x| x.like(0.0).unless(kept, x / (1.0 - x.like(ratio))))?, kept])
    }

    /// Dropout that makes one choice for each element of a `shape`, which broadcasts. If `for_selu`,
    /// what it drops becomes SELU's lower limit, and a mean of 0 and a variance of 1 are kept.
    pub fn shared_dropout(
        self,
        b: &mut Builder,
        x: Value,
        shape: &[Size],
        ratio: f64,
        for_selu: bool,
    ) -> Result {
        ensure!((0.0..=1.0).contains(&ratio), Model, "the probability cannot be {ratio}");
        let shares = self.shares(b, 0, shape, b.dtype(x))?;
        let (fill, gain) = match (ratio, for_selu) {
            (1.0, _) => (0.0, 0.0),
            (_, true) => {
                (SELU_LIMIT, ((SELU_LIMIT.powi(2) * ratio + 1.0) * (1.0 - ratio)).powf(-0.5))
            }
            (_, false) => (0.0, (1.0 - ratio).recip()),
        };
        of_reals(b, x, |x| (x.unless(x.like(shares).below(ratio), fill) - fill * ratio) * gain)
    }

    /// Samples of the i64 classes of `[batch, classes]` weights. The call fails if a weight is negative or
    /// not finite, or if too few of a row are positive.
    pub fn multinomial(
        self,
        b: &mut Builder,
        weights: Value,
        samples: Size,
        replaces: bool,
    ) -> Result {
        let (shape, weights) = (dimensions::<2>(b, weights)?, b.cast(weights, DType::F64)?);
        let needed = if replaces { samples.minimum(1) } else { samples.clone() };
        let is_faulty = formula(b, [weights], |[x]| {
            let is_short = x.above(0.0).cast(DType::I64).reduce(ReduceOp::Sum, &[1]).below(&needed);
            (is_short | !(x.at_least(0.0) & x.below(f64::INFINITY)))
                .reduce(ReduceOp::Max, &[0, 1])
                .with(single)
        })?;
        let faults = Condition::equal(measure_all(b, &[is_faulty])?.remove(0), 0);
        b.require(faults, "a weight is negative or not finite, or too few are positive")?;
        if replaces {
            // The sum of the weights themselves could overflow.
            let weights = formula(b, [weights], |[x]| x / x.reduce(ReduceOp::Max, &[1]))?;
            return self.choose(b, weights, samples);
        }
        // The classes come in the order in which exponential clocks with these rates would ring.
        let shares = self.shares(b, 0, &shape, DType::F64)?;
        let times = formula(b, [shares, weights], |[share, rate]| {
            // As logarithms, since a slow clock's time would overflow.
            (-(-share).map(Log1p)).map(Log) - rate.map(Log)
        })?;
        Ok(top_k(b, times, samples, 1, false)?[1])
    }

    /// Samples of the i64 classes of `[batch, classes]` logits, with replacement.
    pub fn choose_by_logits(self, b: &mut Builder, logits: Value, samples: Size) -> Result {
        dimensions::<2>(b, logits)?;
        let weights = formula(b, [logits], |[logits]| {
            let logits = logits.cast(DType::F64);
            (logits - logits.reduce(ReduceOp::Max, &[1])).map(Exp)
        })?;
        self.choose(b, weights, samples)
    }

    /// Samples of the i64 classes of `[batch, classes]` weights. Each is the number of classes whose
    /// running total does not exceed a uniform share of the whole.
    fn choose(self, b: &mut Builder, weights: Value, samples: Size) -> Result {
        let [batch, classes] = dimensions(b, weights)?;
        b.require(Condition::at_most(1, &classes), "there are no classes")?;
        let most = Condition::at_most(&classes, 1i64 << MOST_CLASS_BITS);
        b.require(most, "there are more than 2^32 classes")?;
        let (shape, last, weights) = ([batch, samples], &classes - 1, b.cast(weights, DType::F64)?);
        let share = self.shares(b, 0, &shape, DType::F64)?;
        let totals = b.add(Op::Scan(ReduceOp::Sum, 1), &[weights])?;
        let goal = formula(b, [totals], |[all]| all.reduce(ReduceOp::Max, &[1]) * share)?;
        // A binary search for the first class whose total is beyond the goal.
        let mut chosen = zeros(b, DType::I64, &shape)?;
        let steps = (0..MOST_CLASS_BITS).rev().map(|bit| 1i64 << bit);
        for step in steps.filter(|&step| !classes.at_most(step)) {
            let probe = formula(b, [chosen], |[chosen]| (chosen + (step - 1) as f64).min(&last))?;
            let total = b.add(Op::Gather(along_axis(1, 2)), &[totals, probe])?;
            chosen = formula(b, [chosen, probe, total], |[chosen, probe, total]| {
                chosen.unless(total.at_most(goal), (probe + 1.0).min(&last))
            })?;
        }
        Ok(chosen)
    }
}

/// Dropout that does nothing until a trainer turns it on. It then makes one choice for each element of
/// a `shape`, which broadcasts.
pub fn idle_dropout(b: &mut Builder, x: Value, shape: &[Size], ratio: f64) -> Result {
    let one = b.number(x, 1.0);
    let ones = b.broadcast_to(one, shape)?;
    let factors = b.composite(Composite::Dropout(Real(ratio)), &[ones])?;
    b.binary(Mul, x, factors)
}
