//! The choices that training offers.

use tenfuse_ir::{DType, Result, ensure};

use super::optim::{Group, Optimizer, Schedule, check_amount};
use crate::{CompileOptions, RunOptions};

/// What to train, and how. By default that is every trainable weight, in training mode and without
/// clipping.
///
/// In a list of weights, `*` stands for any text and `?` for any character, and a pattern that fits
/// nothing is an error. A weight that an exporter folded, as by transposing it, also answers to its
/// original name.
#[derive(Clone, Debug)]
pub struct TrainOptions {
    pub(super) parameters: Option<Vec<String>>,
    pub(super) frozen: Vec<String>,
    pub(super) clip_norm: Option<f64>,
    pub(super) clip_value: Option<f64>,
    pub(super) inference_mode: bool,
    pub(super) seed: u64,
    pub(super) compile: CompileOptions,
    pub(super) accumulate: u64,
    pub(super) groups: Vec<Group>,
    pub(super) schedule: Schedule,
    pub(super) precision: Option<DType>,
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self {
            parameters: None,
            frozen: Vec::new(),
            clip_norm: None,
            clip_value: None,
            inference_mode: false,
            seed: 0,
            compile: CompileOptions::new(),
            accumulate: 1,
            groups: Vec::new(),
            schedule: Schedule::constant(),
            precision: None,
        }
    }
}

fn owned(names: &[impl AsRef<str>]) -> Vec<String> {
    names.iter().map(|name| name.as_ref().into()).collect()
}

impl TrainOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Trains only these weights. A buffer is among them only if its whole name is.
    #[must_use]
    pub fn parameters(self, names: &[impl AsRef<str>]) -> Self {
        Self { parameters: Some(owned(names)), ..self }
    }

    /// Leaves these weights as they are. A batch norm whose running statistics are among them
    /// keeps normalising by those.
    #[must_use]
    pub fn frozen(self, names: &[impl AsRef<str>]) -> Self {
        Self { frozen: owned(names), ..self }
    }

    /// Scales the gradients, taken as one vector, down to at most this length.
    #[must_use]
    pub fn clip_norm(self, most: f64) -> Self {
        Self { clip_norm: Some(most), ..self }
    }

    /// Limits each element of each gradient to this magnitude, before any clipping of the norm.
    #[must_use]
    pub fn clip_value(self, most: f64) -> Self {
        Self { clip_value: Some(most), ..self }
    }

    /// Chooses whether dropout drops, and batch norm uses the batch's statistics and updates its
    /// running ones.
    #[must_use]
    pub fn training_mode(self, training: bool) -> Self {
        Self { inference_mode: !training, ..self }
    }

    /// Seeds dropout, and any other random numbers.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets how the step is compiled.
    #[must_use]
    pub fn compile_options(self, compile: &CompileOptions) -> Self {
        Self { compile: compile.clone(), ..self }
    }

    /// Updates the parameters once in this many steps, by the mean of their gradients.
    #[must_use]
    pub fn accumulate(self, steps: u64) -> Self {
        Self { accumulate: steps, ..self }
    }

    /// Adds a group of parameters. A parameter belongs to the first that names it.
    #[must_use]
    pub fn group(mut self, group: Group) -> Self {
        self.groups.push(group);
        self
    }

    /// Sets how the learning rates change from update to update.
    #[must_use]
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Trains in mixed precision, with f16 or bf16. Every parameter is updated in f32, even if the
    /// model holds it in a half type, and with f16 the loss is scaled.
    #[must_use]
    pub fn precision(self, half: DType) -> Self {
        Self { precision: Some(half), ..self }
    }

    pub(super) fn check(&self, optimizer: &Optimizer) -> Result<()> {
        optimizer.check()?;
        self.groups.iter().try_for_each(|group| optimizer.within(group).check())?;
        let mut limits = self.clip_norm.iter().chain(&self.clip_value);
        limits.try_for_each(|&most| check_amount("clipping limit", most))?;
        let steps = self.accumulate;
        let is_valid = (1..=u32::MAX.into()).contains(&steps);
        ensure!(is_valid, Input, "gradients can accumulate over 1 to 2^32 - 1 steps, not {steps}");
        self.schedule.check()
    }
}

/// What may differ from step to step.
#[derive(Clone, Debug, Default)]
pub struct StepOptions {
    pub(super) learning_rate: Option<f64>,
    pub(super) run: RunOptions,
}

impl StepOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes this step with another learning rate than the optimiser's, in place of any schedule.
    /// The rates of groups change in proportion.
    #[must_use]
    pub fn learning_rate(self, rate: f64) -> Self {
        Self { learning_rate: Some(rate), ..self }
    }

    /// Gives a way to cancel the step, or a limit on its memory.
    #[must_use]
    pub fn run_options(self, run: &RunOptions) -> Self {
        Self { run: run.clone(), ..self }
    }
}
