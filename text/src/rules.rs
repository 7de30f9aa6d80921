//! What one request may choose, and the rules that follow from that and the model's defaults.

use std::hash::{BuildHasher, RandomState};

use tenfuse_ir::{Result, ensure};

use crate::sample::Sampling;
use crate::scores::{Edit, Scoring};
use crate::{GenerationConfig, Tokenizer};

/// What a caller has set. The model's defaults fill in the rest.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs, reason = "`tenfuse::GenerateOptions` documents each")]
pub struct Choices {
    pub max_tokens: Option<usize>,
    pub temperature: Option<f64>,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub stop: Vec<String>,
    pub seed: Option<u64>,
    pub language: Option<String>,
    pub task: Option<String>,
}

/// How the sequences of one request choose their tokens, and when they end.
#[derive(Clone)]
pub struct Rules {
    /// The most new tokens, if the context has room for them.
    pub max_tokens: usize,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) sampling: Sampling,
    pub(crate) seed: u64,
    /// For each of the first steps, the tokens to choose among. They are no part of the result.
    pub(crate) opening: Vec<Vec<u32>>,
    pub(crate) ends: Vec<u32>,
    pub(crate) stops: Vec<String>,
    /// What must follow a prompt of one token, and what the last token that has room must be among.
    forced_first: Option<u32>,
    pub(crate) forced_last: Vec<u32>,
    /// What is added to the logit of the token that would complete each run.
    biases: Vec<(Vec<u32>, f32)>,
    penalty: f32,
    /// Runs of tokens that may not occur, and tokens that may not come first.
    banned: Vec<Vec<u32>>,
    banned_first: Vec<u32>,
    /// No run of this many tokens may occur twice, unless it is 0.
    unique_run: usize,
    /// The fewest tokens before an end: in all, and after the prompt.
    fewest: [usize; 2],
}

impl Rules {
    /// Checks the choices.
    pub fn new(
        choices: &Choices,
        config: &GenerationConfig,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let &Choices { temperature, top_k, top_p, min_p, .. } = choices;
        let samples = config.do_sample || top_k.is_some() || top_p.is_some() || min_p.is_some();
        let usual = if samples { config.temperature.unwrap_or(1.0) } else { 0.0 };
        let temperature = temperature.unwrap_or(usual);
        let top_p = top_p.or(config.top_p).unwrap_or(1.0);
        let min_p = min_p.or(config.min_p).unwrap_or(0.0);
        let penalty = choices.repetition_penalty.or(config.repetition_penalty).unwrap_or(1.0);
        let is_valid = (0.0..f64::from(f32::MAX)).contains(&temperature);
        ensure!(
            is_valid,
            Input,
            "the temperature must be 0 or more, and finite, not {temperature}"
        );
        for (name, share) in [("top-p", top_p), ("min-p", min_p)] {
            ensure!((0.0..=1.0).contains(&share), Input, "{name} must be from 0 to 1, not {share}");
        }
        let is_valid = penalty > 0.0 && (penalty as f32).is_normal();
        ensure!(
            is_valid,
            Input,
            "the repetition penalty must be positive and finite, not {penalty}"
        );
        let stops = [&config.stop_strings[..], &choices.stop].concat();
        ensure!(stops.iter().all(|stop| !stop.is_empty()), Input, "a stop string is empty");
        // A special token has no text for a stop string to match.
        for stop in &choices.stop {
            ensure!(
                tokenizer.special(stop).is_some() || !tokenizer.has_special(stop),
                Input,
                "the stop string {stop:?} mixes a special token with more; give the token alone"
            );
        }
        let ends = stops.iter().filter_map(|stop| tokenizer.special(stop));
        let suppressed = config.suppress_tokens.iter().map(|&token| vec![token]);
        let (temperature, min_p) = (temperature as f32, min_p as f32);
        let top_k = top_k.or(config.top_k).unwrap_or(50);
        Ok(Self {
            max_tokens: choices.max_tokens.or(config.max_new_tokens).unwrap_or(256),
            tokenizer: tokenizer.clone(),
            sampling: Sampling { temperature, top_k, top_p, min_p },
            seed: choices.seed.unwrap_or_else(|| RandomState::new().hash_one(())),
            opening: config.opening(choices.language.as_deref(), choices.task.as_deref())?,
            ends: ends.chain(config.eos_token_id.iter().copied()).collect(),
            stops,
            forced_first: config.forced_bos_token_id,
            forced_last: config.forced_eos_token_id.clone(),
            biases: config.sequence_bias.clone(),
            penalty: penalty as f32,
            banned: suppressed.chain(config.bad_words_ids.iter().cloned()).collect(),
            banned_first: config.begin_suppress_tokens.clone(),
            unique_run: config.no_repeat_ngram_size,
            fewest: [config.min_length, config.min_new_tokens],
        })
    }

    /// How many tokens come between the prompt and the result.
    pub fn opening_length(&self) -> usize {
        self.opening.len()
    }

    /// How to score the tokens that could follow `history`, whose last `written` tokens are the
    /// result so far. With `is_last`, there is room for only this token.
    pub(crate) fn scoring<'a>(
        &'a self,
        history: &'a [u32],
        written: usize,
        is_last: bool,
    ) -> Scoring<'a> {
        let forced = match history.len() {
            _ if is_last && !self.forced_last.is_empty() => &self.forced_last,
            1 => self.forced_first.as_slice(),
            _ => &[],
        };
        if !forced.is_empty() {
            return Scoring::Only(forced, Edit::Set(0.0));
        }
        let completing =
            |run: &[u32]| run.split_last().filter(|x| history.ends_with(x.1)).map(|x| *x.0);
        let biases = self.biases.iter().filter_map(|(run, bias)| Some((completing(run)?, *bias)));
        let repeats = (self.unique_run > 0).then(|| history.windows(self.unique_run));
        let runs = self.banned.iter().map(Vec::as_slice).chain(repeats.into_iter().flatten());
        let is_early = history.len() < self.fewest[0] || written < self.fewest[1];
        let follows_forced = self.forced_first.is_some() && history.len() == 2 && written == 1;
        let first = self.banned_first.iter().filter(|_| written == 0 || follows_forced);
        let ends = self.ends.iter().filter(|_| is_early);
        Scoring::Adjusted {
            biases: biases.collect(),
            penalized: if self.penalty == 1.0 { &[] } else { history },
            penalty: self.penalty,
            banned: runs.filter_map(completing).chain(first.chain(ends).copied()).collect(),
        }
    }
}
