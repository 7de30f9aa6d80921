//! What one request may choose, and the rules that follow from that and the model's defaults.

use std::hash::{BuildHasher, RandomState};

use tenfuse_ir::{Result, ensure};

use crate::sample::Sampling;
use crate::{GenerationConfig, Tokenizer};

/// What a caller has set. The model's defaults fill in the rest.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs, reason = "`tenfuse::GenerateOptions` documents each")]
pub struct Choices {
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
    pub(crate) tokenizer: Tokenizer,
    pub(crate) sampling: Sampling,
    pub(crate) seed: u64,
    /// For each of the first steps, the tokens to choose among. They are no part of the result.
    pub(crate) opening: Vec<Vec<u32>>,
    pub(crate) ends: Vec<u32>,
    pub(crate) stops: Vec<String>,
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
        let ends = stops.iter().filter_map(|stop| tokenizer.special(stop));
        let suppressed = config.suppress_tokens.iter().map(|&token| vec![token]);
        let (temperature, min_p) = (temperature as f32, min_p as f32);
        let top_k = top_k.or(config.top_k).unwrap_or(50);
        Ok(Self {
            tokenizer: tokenizer.clone(),
            sampling: Sampling { temperature, top_k, top_p, min_p },
            seed: choices.seed.unwrap_or_else(|| RandomState::new().hash_one(())),
            opening: config.opening(choices.language.as_deref(), choices.task.as_deref())?,
            ends: ends.chain(config.eos_token_id.iter().copied()).collect(),
            stops,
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

    /// Sets `scores` to the logits with penalties and bans, after `history`, whose last `written`
    /// tokens are the result so far.
    pub(crate) fn score(
        &self,
        logits: &[f32],
        history: &[u32],
        written: usize,
        scores: &mut Vec<f32>,
    ) {
        logits.clone_into(scores);
        if self.penalty != 1.0 {
            for at in history.iter().map(|&token| token as usize).filter(|&at| at < logits.len()) {
                let logit = logits[at];
                scores[at] = if logit < 0.0 { logit * self.penalty } else { logit / self.penalty };
            }
        }
        let repeats = (self.unique_run > 0).then(|| history.windows(self.unique_run));
        let runs = self.banned.iter().map(Vec::as_slice).chain(repeats.into_iter().flatten());
        let completing = runs.filter_map(<[u32]>::split_last).filter(|x| history.ends_with(x.1));
        let is_early = history.len() < self.fewest[0] || written < self.fewest[1];
        let first = self.banned_first.iter().filter(|_| written == 0);
        let ends = self.ends.iter().filter(|_| is_early);
        for &token in completing.map(|(last, _)| last).chain(first).chain(ends) {
            if let Some(score) = scores.get_mut(token as usize) {
                *score = f32::NEG_INFINITY;
            }
        }
    }
}
