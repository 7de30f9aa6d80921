//! Between text and tokens.

use std::sync::Arc;

use tenfuse_ir::{Result, error};

/// What a `tokenizer.json` describes. Clones share it.
#[derive(Clone)]
pub struct Tokenizer(Arc<tokenizers::Tokenizer>);

impl Tokenizer {
    /// Reads the file's contents.
    pub fn new(json: &str) -> Result<Self> {
        let read = || -> tokenizers::Result<_> {
            let mut tokenizer: tokenizers::Tokenizer = json.parse()?;
            // A file keeps whatever its last user set, and either would change a prompt silently.
            tokenizer.with_padding(None).with_truncation(None)?;
            Ok(tokenizer)
        };
        // The library panics on some damaged files.
        let read = std::panic::catch_unwind(read).unwrap_or_else(|_| Err("it is damaged".into()));
        Ok(Self(Arc::new(read.map_err(|cause| error!(Model, "not a valid tokenizer: {cause}"))?)))
    }

    /// The tokens of a text. With `is_framed`, they include any that the model expects around it.
    pub fn encode(&self, text: &str, is_framed: bool) -> Result<Vec<u32>> {
        let encoding = self.0.encode_fast(text, is_framed);
        Ok(encoding.map_err(|cause| error!(Input, "cannot tokenize: {cause}"))?.get_ids().into())
    }

    /// The text of tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.0.decode(tokens, true).map_err(|cause| error!(Model, "cannot decode tokens: {cause}"))
    }

    /// The special token that is spelled so.
    pub(crate) fn special(&self, text: &str) -> Option<u32> {
        let is_special = self.0.get_added_vocabulary().is_special_token(text);
        self.0.token_to_id(text).filter(|_| is_special)
    }
}
