//! The choices that opening a language model and generating offer.

use tenfuse_text::Choices;

use crate::{CompileOptions, Graph, RunOptions, Scheme};

/// How [`Generator::with_options`](crate::Generator::with_options) opens a model.
#[derive(Clone, Debug, Default)]
pub struct GeneratorOptions {
    pub(super) compile: CompileOptions,
    pub(super) quantize: Option<Scheme>,
    pub(super) revision: Option<String>,
    pub(super) graph: Option<Graph>,
    pub(super) has_f32_weights: bool,
    pub(super) shows_progress: bool,
    pub(super) run: RunOptions,
}

impl GeneratorOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses the target, the threads and the rest of how the model is compiled.
    #[must_use]
    pub fn compile_options(self, options: &CompileOptions) -> Self {
        Self { compile: options.clone(), ..self }
    }

    /// Quantises the weights, as [`quantize`](crate::quantize()) does.
    #[must_use]
    pub fn quantize(self, scheme: Scheme) -> Self {
        Self { quantize: Some(scheme), ..self }
    }

    /// Chooses the branch, tag or commit of an `hf:` model. The default is `main`.
    #[must_use]
    pub fn revision(self, revision: &str) -> Self {
        Self { revision: Some(revision.into()), ..self }
    }

    /// Replaces the folder's weights or decoder, which are then not read.
    ///
    /// A graph with a cache runs as it is. One without, such as a trained
    /// [`Generator::graph`](crate::Generator::graph), lends its weights by name to a model of the
    /// Llama family, with any adapters merged in.
    #[must_use]
    pub fn graph(self, graph: &Graph) -> Self {
        Self { graph: Some(graph.clone()), ..self }
    }

    /// Widens safetensors weights to f32. They otherwise keep the file's type, which gives the same
    /// text in less memory. But training a half type rounds small updates away.
    #[must_use]
    pub fn f32_weights(self, has_f32_weights: bool) -> Self {
        Self { has_f32_weights, ..self }
    }

    /// Shows progress bars while downloading and quantising, if standard error is a terminal.
    #[must_use]
    pub fn progress(self, shows_progress: bool) -> Self {
        Self { shows_progress, ..self }
    }

    /// Lets a token cancel the quantising.
    #[must_use]
    pub fn run_options(self, options: &RunOptions) -> Self {
        Self { run: options.clone(), ..self }
    }
}

/// How to generate. What is not set follows the model's `generation_config.json`.
#[derive(Clone, Debug, Default)]
pub struct GenerateOptions {
    pub(super) choices: Choices,
    pub(super) variables: Vec<(String, String)>,
    pub(super) run: RunOptions,
}

impl GenerateOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Limits the new tokens. The default is the model's `max_new_tokens`, or else 256.
    #[must_use]
    pub fn max_tokens(mut self, max_tokens: usize) -> Self {
        self.choices.max_tokens = Some(max_tokens);
        self
    }

    /// Samples, with the logits divided by this. At 0, the likeliest token is always taken.
    #[must_use]
    pub fn temperature(mut self, temperature: f64) -> Self {
        self.choices.temperature = Some(temperature);
        self
    }

    /// Samples among the `k` likeliest tokens, or among all if it is 0. Unless the model says
    /// otherwise, sampling is among 50.
    #[must_use]
    pub fn top_k(mut self, k: usize) -> Self {
        self.choices.top_k = Some(k);
        self
    }

    /// Samples among the fewest tokens whose probabilities add up to `p`.
    #[must_use]
    pub fn top_p(mut self, p: f64) -> Self {
        self.choices.top_p = Some(p);
        self
    }

    /// Samples among the tokens that are at least `p` times as likely as the likeliest.
    #[must_use]
    pub fn min_p(mut self, p: f64) -> Self {
        self.choices.min_p = Some(p);
        self
    }

    /// Above 1, makes each token that has occurred less likely, those of the prompt too.
    #[must_use]
    pub fn repetition_penalty(mut self, penalty: f64) -> Self {
        self.choices.repetition_penalty = Some(penalty);
        self
    }

    /// Adds a string that ends the text, and is left out of it. A special token must stand alone.
    #[must_use]
    pub fn stop(mut self, text: &str) -> Self {
        self.choices.stop.push(text.into());
        self
    }

    /// Makes sampling repeatable.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.choices.seed = Some(seed);
        self
    }

    /// Tells Whisper the language that is spoken, by a code such as `de`. It otherwise detects it.
    #[must_use]
    pub fn language(mut self, code: &str) -> Self {
        self.choices.language = Some(code.into());
        self
    }

    /// Tells Whisper to `transcribe`, which is the default, or to `translate` into English.
    #[must_use]
    pub fn task(mut self, task: &str) -> Self {
        self.choices.task = Some(task.into());
        self
    }

    /// Gives the chat template a variable, such as `tools` or `enable_thinking`, in JSON.
    #[must_use]
    pub fn template_variable(mut self, name: &str, json: &str) -> Self {
        self.variables.push((name.into(), json.into()));
        self
    }

    /// Lets a token cancel the work, and limits the memory of each call of the model.
    #[must_use]
    pub fn run_options(self, options: &RunOptions) -> Self {
        Self { run: options.clone(), ..self }
    }
}
