//! One sequence, as it is written.

use tenfuse_ir::{Result, SplitMix, ensure};

use crate::Rules;
use crate::sample::{Sampling, stream};
use crate::scores::{Edit, Edits, Scoring};
use crate::transcript::Transcript;

/// Why a text ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it.
    End,
    /// It reached a stop string.
    Stop,
    /// It reached the limit on tokens, or filled the model's context.
    Length,
}

/// What was generated for one prompt.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The text, without the prompt, special tokens or a stop string.
    pub text: String,
    /// Every token that was chosen, with the one that ended the text.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish: Finish,
}

/// All that decides a step's token besides its logits, for a sampler that runs where those are.
#[derive(Clone, Debug)]
pub struct Question {
    /// What makes scores of the logits.
    pub edits: Edits,
    /// Which tokens are kept, and their weights.
    pub sampling: Sampling,
    /// In `0..1`, which the kept tokens share by their weights, in the order of the vocabulary.
    pub draw: f64,
}

impl Default for Question {
    /// The cheapest, for a step whose answer is not wanted.
    fn default() -> Self {
        let edits = Edits { listed: Vec::new(), rest: Edit::KEEP };
        Self { edits, sampling: Sampling::GREEDY, draw: 0.0 }
    }
}

/// Turns each step's logits into a token, and the tokens into text.
pub struct Writer {
    rules: Rules,
    random: SplitMix,
    history: Vec<u32>,
    /// Where the result starts in the history, and where it must end.
    start: usize,
    end: usize,
    transcript: Transcript,
    finish: Option<Finish>,
    scores: Vec<f32>,
}

impl Writer {
    /// One that adds up to `limit` tokens to a prompt. Each `row` of a batch makes draws of its own.
    pub fn new(rules: &Rules, prompt: Vec<u32>, limit: usize, row: usize) -> Self {
        let start = prompt.len() + rules.opening.len();
        Self {
            rules: rules.clone(),
            random: stream(rules.seed, row),
            history: prompt,
            start,
            end: start.saturating_add(limit),
            transcript: Transcript::default(),
            finish: (limit == 0).then_some(Finish::Length),
            scores: Vec::new(),
        }
    }

    /// Makes the text carry on from the prompt's, so that its first word keeps any leading space.
    pub fn continuing(self) -> Result<Self> {
        Ok(Self { transcript: Transcript::after(&self.history, &self.rules.tokenizer)?, ..self })
    }

    /// The prompt and all that has been chosen since.
    pub fn history(&self) -> &[u32] {
        &self.history
    }

    /// Whether it wants no more logits.
    pub fn is_finished(&self) -> bool {
        self.finish.is_some()
    }

    /// Chooses the next token, unless it is finished.
    pub fn write(&mut self, logits: &[f32]) -> Result<()> {
        if self.is_finished() {
            return Ok(());
        }
        let mut scores = std::mem::take(&mut self.scores);
        let (scoring, sampling, draw) = self.next();
        scoring.score(logits, &mut scores);
        let (token, best) = sampling.choose(&mut scores, draw);
        self.scores = scores;
        // Unlike `any`, a fold is vectorised.
        let has_nan = logits.iter().fold(false, |found, x| found | x.is_nan());
        self.answer(token, if has_nan { f32::NAN } else { best })
    }

    /// How the next token is to be chosen. It stays the same until [`Self::answer`].
    pub fn question(&self) -> Question {
        if self.is_finished() {
            return Question::default();
        }
        let (scoring, sampling, draw) = self.next();
        Question { edits: scoring.edits(), sampling, draw }
    }

    fn next(&self) -> (Scoring<'_>, Sampling, f64) {
        let (rules, length, mut random) = (&self.rules, self.history.len(), self.random);
        let Some(written) = length.checked_sub(self.start) else {
            let allowed = &rules.opening[rules.opening.len() - (self.start - length)];
            // Where there is no choice, the logit does not matter, even if it is -inf.
            let edit = if allowed.len() == 1 { Edit::Set(0.0) } else { Edit::KEEP };
            return (Scoring::Only(allowed, edit), Sampling::GREEDY, 0.0);
        };
        let scoring = rules.scoring(&self.history, written, length + 1 == self.end);
        (scoring, rules.sampling, random.unit())
    }

    /// Adds the token that [`Self::question`] leads to, unless it is finished. `best` is the best
    /// score, or NaN if any logit is.
    pub fn answer(&mut self, token: u32, best: f32) -> Result<()> {
        let Self { rules, history, transcript, finish: None, .. } = self else { return Ok(()) };
        ensure!(
            !best.is_nan(),
            Model,
            "a logit is NaN; check the weights, or use a wider precision"
        );
        if history.len() < self.start {
            ensure!(best.is_finite(), Model, "a forced token has no logit");
            history.push(token);
            return Ok(());
        }
        ensure!(best.is_finite(), Model, "the logits are not finite, or every token is ruled out");
        // This step's draw is spent.
        self.random.bits();
        history.push(token);
        let is_last = history.len() == self.end;
        if rules.ends.contains(&token) {
            let is_forced = is_last && !rules.forced_last.is_empty();
            self.finish = Some(if is_forced { Finish::Length } else { Finish::End });
        } else {
            transcript.push(Some(token), &rules.tokenizer)?;
            self.finish = is_last.then_some(Finish::Length);
        }
        if self.finish.is_some() {
            transcript.push(None, &rules.tokenizer)?;
        }
        if transcript.cut(&rules.stops) {
            self.finish = Some(Finish::Stop);
        }
        Ok(())
    }

    /// The text that has become certain since the last call.
    pub fn take(&mut self) -> &str {
        self.transcript.take(if self.finish.is_some() { &[] } else { &self.rules.stops })
    }

    /// The result, once it is finished.
    pub fn completion(&self) -> Option<Completion> {
        let (finish, text) = (self.finish?, self.transcript.text().into());
        Some(Completion {
            text,
            tokens: self.history.get(self.start..).unwrap_or(&[]).into(),
            finish,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{Choices, GenerationConfig, Tokenizer};

    const WORDS: [&str; 8] = ["</s>", "▁a", "▁b", "c", "<0xF0>", "<0x9F>", "<0xA6>", "<0x80>"];

    /// It decodes as Llama 2's does.
    fn tokenizer() -> Tokenizer {
        let vocabulary: serde_json::Map<_, _> =
            WORDS.iter().zip(0..).map(|(&word, at)| (word.into(), at.into())).collect();
        let description = json!({
            "added_tokens": [{"id": 0, "content": "</s>", "special": true, "single_word": false,
                "lstrip": false, "rstrip": false, "normalized": false}],
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true},
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ]},
        });
        Tokenizer::new(&description.to_string(), &Value::Null).unwrap()
    }

    /// The pieces after the prompt "a", when each step prefers a token, and else the higher ones.
    fn pieces(config: Value, choices: Choices, wanted: &[usize]) -> (Vec<String>, Completion) {
        let config = GenerationConfig::new(&config, &json!({"eos_token_id": 0})).unwrap();
        let rules = Rules::new(&choices, &config, &tokenizer()).unwrap();
        let limit = wanted.len() - rules.opening_length();
        let mut writer = Writer::new(&rules, vec![1], limit, 0).continuing().unwrap();
        let step = |&token: &usize| {
            let mut logits = [1.0, 2.0, 3.0, 4.0, 0.0, 0.0, 0.0, 0.0];
            logits[token] = 5.0;
            writer.write(&logits).unwrap();
            writer.take().into()
        };
        (wanted.iter().map(step).collect(), writer.completion().unwrap())
    }

    #[test]
    fn pieces_are_whole_characters_and_keep_their_spaces() {
        let (all, done) = pieces(json!({}), Choices::default(), &[2, 4, 5, 6, 7, 1, 4]);
        assert_eq!(all, [" b", "", "", "", "🦀", " a", "\u{fffd}"]);
        assert_eq!((done.text, done.finish), (all.concat(), Finish::Length));
    }

    #[test]
    fn the_start_of_a_stop_string_is_held_back() {
        let choices = || Choices { stop: vec!["bc a".into()], ..Choices::default() };
        let (all, done) = pieces(json!({}), choices(), &[2, 3, 2, 3, 1, 2]);
        assert_eq!(all, [" ", "", "bc ", "", "", ""]);
        assert_eq!((&*done.text, done.tokens.len(), done.finish), (" bc ", 5, Finish::Stop));
        let (all, done) = pieces(json!({}), choices(), &[2, 3, 0]);
        assert_eq!((&*all[2], done.finish), ("bc", Finish::End));
    }

    #[test]
    fn the_config_rules_tokens_out_and_in() {
        let whisper = json!({"lang_to_id": {"<|x|>": 4, "<|y|>": 5},
            "task_to_id": {"transcribe": 6}, "no_timestamps_token_id": 7});
        for (config, wanted, tokens) in [
            (
                json!({"suppress_tokens": [3], "begin_suppress_tokens": [1]}),
                [1, 1, 3, 0],
                &[2, 1, 2, 0][..],
            ),
            (json!({"repetition_penalty": 2}), [1, 1, 1, 1], &[3, 2, 1, 1]),
            (json!({"no_repeat_ngram_size": 2}), [1, 1, 1, 1], &[1, 3, 1, 2]),
            (json!({"bad_words_ids": [[1, 2]], "min_new_tokens": 2}), [2, 0, 2, 0], &[3, 3, 2, 0]),
            (json!({"eos_token_id": [2, 3], "top_k": null}), [0, 1, 3, 1], &[0, 1, 3]),
            (json!({"forced_bos_token_id": 2}), [0, 1, 0, 1], &[2, 1, 0]),
            (
                json!({"forced_bos_token_id": 2, "begin_suppress_tokens": [1]}),
                [1; 4],
                &[2, 3, 1, 1],
            ),
            (json!({"forced_eos_token_id": 0}), [1; 4], &[1, 1, 1, 0]),
            (json!({"sequence_bias": [[[1, 2], 9.0], [[3], 1.5]]}), [1; 4], &[2, 3, 3, 3]),
            (json!({"bos_token_id": -1, "eos_token_id": [-1, 2]}), [0, 2, 1, 1], &[0, 2]),
            (whisper, [0, 0, 0, 2], &[2]),
        ] {
            assert_eq!(
                pieces(config.clone(), Choices::default(), &wanted).1.tokens,
                tokens,
                "{config}"
            );
        }
    }
}
