//! The loop: feeding the decoder the tokens that it has not seen, and choosing the next ones.

use std::sync::Arc;

use tenfuse_ir::ensure;
use tenfuse_text::{Question, Rules, Writer};

use super::layout::Row;
use super::model::Model;
use super::network::{Decoder, Encoder, LOGITS};
use super::prompt::Encoded;
use super::{GenerateOptions, Prompt, sampler};
use crate::{Result, RunOptions, State, Tensor};

/// The tokens of one call, over all rows. This many keep the products bound by arithmetic, and
/// their intermediate values are still small beside the weights.
const CHUNK: usize = 256;
/// The cache starts with room for at most this many new tokens, since most texts end early.
const HEADROOM: usize = 512;

/// A decoder's state after one row of tokens.
pub(super) struct Cache {
    state: State,
    tokens: Vec<u32>,
}

impl Cache {
    /// The state after as much of the prompt as it has seen, and how much that is. The last token
    /// is always left over, for its logits.
    fn rewind(self, prompt: &[u32]) -> Option<(State, usize)> {
        let Self { mut state, tokens } = self;
        let pairs = tokens.iter().zip(&prompt[..prompt.len() - 1]);
        let shared = pairs.take_while(|(old, new)| old == new).count();
        // The first cut fails for a cache that drops its oldest tokens, where the second might not.
        let mut cut = || state.truncate(tokens.len()).and_then(|()| state.truncate(shared));
        (shared > 0 && (shared == tokens.len() || cut().is_ok())).then_some((state, shared))
    }
}

/// Sequences that advance together, with their last tokens in one column.
pub(super) struct Batch {
    model: Arc<Model>,
    /// It is taken only when the batch is dropped.
    state: Option<State>,
    pub writers: Vec<Writer>,
    paddings: Vec<usize>,
    /// The inputs from the encoder.
    encoded: Vec<(String, Tensor)>,
    /// The columns that the state has seen, and all that there are.
    seen: usize,
    columns: usize,
}

impl Batch {
    /// Whether the model can take these prompts in one batch.
    pub fn fits(model: &Model, prompts: &[Encoded], rules: &Rules) -> bool {
        let (layout, lengths) = (&model.decoder.layout, prompts.iter().map(|x| x.tokens.len()));
        let longest = lengths.clone().max().unwrap_or(0);
        // Padding takes up context, so a short prompt would be cut off where the longest is.
        let room = model.context.saturating_sub(longest + rules.opening_length());
        let pads = layout.takes_padding && rules.max_tokens <= room;
        let pads = model.encoder.as_ref().map_or(pads, Encoder::takes_padding);
        layout.takes_batches && (pads || lengths.min() == Some(longest))
    }

    /// Runs any encoder. `first_row` is the place of the first prompt in its request.
    pub fn new(
        model: &Arc<Model>,
        prompts: &[Encoded],
        (rules, first_row): (&Rules, usize),
        options: &GenerateOptions,
    ) -> Result<Self> {
        let (starts, encoded) = match &model.encoder {
            Some(encoder) => {
                let (batch, mask) = Encoded::stack(prompts)?;
                let encoded = encoder.run(&batch, mask.as_ref(), &options.run)?;
                (vec![vec![model.config.decoder_start()?]; prompts.len()], encoded)
            }
            None => (prompts.iter().map(|prompt| prompt.tokens.clone()).collect(), Vec::new()),
        };
        let columns = starts.iter().map(Vec::len).max().unwrap_or(0);
        let opened = columns + rules.opening_length();
        let limit = rules.max_tokens.min(model.context.saturating_sub(opened));
        let kept = match (&starts[..], &model.encoder) {
            ([only], None) => model.cache().take().and_then(|cache| cache.rewind(only)),
            _ => None,
        };
        let fresh =
            || model.decoder.module.carry(&model.decoder.layout.pairs).map(|state| (state, 0));
        let (mut state, seen) = kept.map_or_else(fresh, Ok)?;
        state.expect(opened + limit.min(HEADROOM));
        let paddings = starts.iter().map(|start| columns - start.len()).collect();
        let writers =
            starts.into_iter().zip(prompts).zip(first_row..).map(|((start, prompt), row)| {
                let writer = Writer::new(rules, start, limit, row);
                match prompt.prompt {
                    Prompt::Text(_) | Prompt::Tokens(_) => writer.continuing(),
                    Prompt::Chat(_) | Prompt::Features(_) => Ok(writer),
                }
            });
        let writers = writers.collect::<Result<_>>()?;
        Ok(Self {
            model: model.clone(),
            state: Some(state),
            writers,
            paddings,
            encoded,
            seen,
            columns,
        })
    }

    pub fn is_finished(&self) -> bool {
        self.writers.iter().all(Writer::is_finished)
    }

    /// Adds a token to each sequence that is not finished. If it is cancelled, it can be made again.
    pub fn step(&mut self, options: &RunOptions) -> Result<()> {
        let Some(state) = &mut self.state else { return Ok(()) };
        let Decoder { layout, samples, .. } = &self.model.decoder;
        let rows = self.writers.iter().zip(&self.paddings);
        let rows = Vec::from_iter(rows.map(|(x, &padding)| Row { padding, tokens: x.history() }));
        let chunk = if layout.takes_chunks { CHUNK.div_ceil(rows.len()) } else { 1 };
        let outputs = loop {
            let end = self.columns.min(self.seen + chunk);
            let mut inputs = layout.inputs(&rows, self.seen..end)?;
            inputs.extend_from_slice(&self.encoded);
            if *samples {
                let ask = |x: &Writer| {
                    if end == self.columns { x.question() } else { Question::default() }
                };
                inputs.extend(sampler::inputs(&Vec::from_iter(self.writers.iter().map(ask)))?);
            }
            let outputs = state.run_with(&inputs, options)?;
            self.seen = end;
            if end == self.columns {
                break outputs;
            }
        };
        self.columns += 1;
        if *samples {
            let answers = outputs.get(sampler::ANSWERS)?.values::<f32>()?;
            let mut rows = self.writers.iter_mut().zip(answers.as_chunks().0);
            return rows.try_for_each(|(writer, &[token, best])| writer.answer(token as u32, best));
        }
        let logits = outputs.get(LOGITS)?;
        let fits = logits.shape()[0] == rows.len() && !logits.is_empty();
        ensure!(fits, Model, "logits of shape {:?} do not fit {} rows", logits.shape(), rows.len());
        let (width, logits) = (logits.len() / rows.len(), logits.values::<f32>()?);
        self.writers
            .iter_mut()
            .zip(logits.chunks(width))
            .try_for_each(|(writer, row)| writer.write(row))
    }
}

impl Drop for Batch {
    /// The next prompt may start as this one did, as the next turn of a chat does.
    fn drop(&mut self) {
        if let ([only], None, Some(state)) =
            (&self.writers[..], &self.model.encoder, self.state.take())
        {
            *self.model.cache() = Some(Cache { state, tokens: only.history()[..self.seen].into() });
        }
    }
}
