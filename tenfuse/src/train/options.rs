//! The choices that training offers.

use crate::{CompileOptions, RunOptions};

/// What to train, and how. By default that is every trainable weight, in training mode and without
/// clipping.
///
/// A name in a list of weights may end in `*`, to stand for all that start with the rest. A weight
/// that an exporter folded, as by transposing it, also answers to its original name.
#[derive(Clone, Debug, Default)]
pub struct TrainOptions {
    pub(super) parameters: Option<Vec<String>>,
    pub(super) frozen: Vec<String>,
    pub(super) clip_norm: Option<f64>,
    pub(super) clip_value: Option<f64>,
    pub(super) inference_mode: bool,
    pub(super) seed: u64,
    pub(super) compile: CompileOptions,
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

    /// Takes this step with another learning rate than the optimiser's.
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
