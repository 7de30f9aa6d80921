//! From tokens, one at a time, to pieces of text that will not change.

use tenfuse_ir::Result;

use crate::Tokenizer;

/// What a decoder gives for a character whose last bytes have not come yet.
const UNFINISHED: char = char::REPLACEMENT_CHARACTER;
/// How far back a prompt is searched for a whole character.
const LOOKBACK: usize = 8;

/// The text of a growing sequence.
#[derive(Default)]
pub(crate) struct Transcript {
    text: String,
    /// The bytes of it that have been taken.
    taken: usize,
    /// The last tokens that were added to the text, and then those that wait. A token's text may
    /// depend on the one before, as its leading space does.
    window: Vec<u32>,
    added: usize,
    /// The text of the added ones alone.
    context: String,
}

impl Transcript {
    /// One that carries on from the text of these tokens.
    pub fn after(prompt: &[u32], tokenizer: &Tokenizer) -> Result<Self> {
        for start in (0..prompt.len()).rev().take(LOOKBACK) {
            let (window, context) = (&prompt[start..], tokenizer.decode(&prompt[start..])?);
            if !context.is_empty() && !context.contains(UNFINISHED) {
                let (window, added) = (window.into(), window.len());
                return Ok(Self { window, added, context, ..Self::default() });
            }
        }
        Ok(Self::default())
    }

    /// Adds a token, or at the end none, which lets out whatever waits.
    pub fn push(&mut self, token: Option<u32>, tokenizer: &Tokenizer) -> Result<()> {
        self.window.extend(token);
        let text = tokenizer.decode(&self.window)?;
        if text.len() <= self.context.len() || token.is_some() && text.ends_with(UNFINISHED) {
            return Ok(());
        }
        let fresh = match text.strip_prefix(&self.context) {
            Some(fresh) => fresh.into(),
            // Stray bytes can spoil the character before them, which has been given out already.
            None => tokenizer.decode(&self.window[self.added..])?,
        };
        self.text += &fresh;
        self.window.drain(..self.added);
        (self.added, self.context) = (self.window.len(), tokenizer.decode(&self.window)?);
        Ok(())
    }

    /// Cuts the text off before the first stop string, and tells whether there was one.
    pub fn cut(&mut self, stops: &[String]) -> bool {
        let first = stops.iter().filter_map(|stop| self.text[self.taken..].find(stop)).min();
        first.inspect(|at| self.text.truncate(self.taken + at)).is_some()
    }

    /// The text since the last call, short of anything that could grow into a stop string.
    pub fn take(&mut self, stops: &[String]) -> &str {
        let fresh = &self.text[self.taken..];
        let mut starts = fresh.char_indices().map(|(at, _)| at);
        let held = starts.find(|&at| stops.iter().any(|stop| stop.starts_with(&fresh[at..])));
        let piece = &fresh[..held.unwrap_or(fresh.len())];
        self.taken += piece.len();
        piece
    }

    pub fn text(&self) -> &str {
        &self.text
    }
}
