//! How the learning rate changes from update to update.

use std::f64::consts::PI;

use tenfuse_ir::formula::Term;
use tenfuse_ir::{Result, UnaryOp, ensure};

/// A factor on every learning rate, which depends on how many updates have been made. The formulas
/// are those of Transformers, so the first update of a warm-up has the rate 0.
#[derive(Clone, Debug, Default)]
pub struct Schedule {
    decay: Option<(Decay, u64)>,
    warmup: u64,
    floor: f64,
}

#[derive(Clone, Copy, Debug)]
enum Decay {
    Linear,
    Cosine,
}

impl Schedule {
    /// The whole rate throughout.
    pub fn constant() -> Self {
        Self::default()
    }

    /// A straight line down to the floor, which is reached after this many updates in all.
    pub fn linear(updates: u64) -> Self {
        Self { decay: Some((Decay::Linear, updates)), ..Self::default() }
    }

    /// As [`Schedule::linear`], along half a wave of a cosine.
    pub fn cosine(updates: u64) -> Self {
        Self { decay: Some((Decay::Cosine, updates)), ..Self::default() }
    }

    /// Starts with a straight line up from 0, over this many updates.
    #[must_use]
    pub fn warmup(self, warmup: u64) -> Self {
        Self { warmup, ..self }
    }

    /// Sets the share of the rate at which a decay ends and stays. The default is 0.
    #[must_use]
    pub fn floor(self, floor: f64) -> Self {
        Self { floor, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { decay, warmup, floor } = *self;
        let is_share = (0.0..=1.0).contains(&floor);
        ensure!(is_share, Input, "a schedule's floor must be from 0 to 1, but is {floor}");
        let updates = decay.map_or(u64::MAX, |(_, updates)| updates);
        ensure!(
            decay.is_none() || warmup < updates,
            Input,
            "a schedule of {updates} updates must be longer than its warm-up of {warmup}"
        );
        Ok(())
    }

    /// The factor, given the updates so far as an f64.
    pub(super) fn factor<'f>(&self, made: Term<'f>) -> Term<'f> {
        let warmup = self.warmup as f64;
        let later = self.decay.map_or(made.like(1.0), |(decay, updates)| {
            let done = ((made - warmup) / (updates as f64 - warmup)).min(1.0);
            let left = match decay {
                Decay::Linear => 1.0 - done,
                Decay::Cosine => ((done * PI).map(UnaryOp::Cos) + 1.0) * 0.5,
            };
            left * (1.0 - self.floor) + self.floor
        });
        later.unless(made.below(warmup), made / warmup.max(1.0))
    }
}
