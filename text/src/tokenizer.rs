//! Between text and tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use tenfuse_ir::{Result, error};
use tokenizers::AddedToken;

/// What a `tokenizer.json` describes. Clones share it.
#[derive(Clone)]
pub struct Tokenizer(Arc<tokenizers::Tokenizer>);

impl Tokenizer {
    /// Reads the file's contents, and adds any tokens that only `tokenizer_config.json` lists.
    pub fn new(json: &str, config: &Value) -> Result<Self> {
        let read = || -> tokenizers::Result<_> {
            let mut tokenizer: tokenizers::Tokenizer =
                json.trim_start_matches('\u{feff}').parse()?;
            // A file keeps whatever its last user set, and either would change a prompt silently.
            tokenizer.with_padding(None).with_truncation(None)?;
            let known = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
            let mut listed = listed_tokens(config);
            listed.retain(|id, token| known.get(id) != Some(token));
            if !listed.is_empty() {
                tokenizer.add_tokens(listed.into_values())?;
            }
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

    /// Whether a special token is spelled within a text.
    pub(crate) fn has_special(&self, text: &str) -> bool {
        let mut added = self.0.get_added_vocabulary().get_added_tokens_decoder().values();
        added.any(|token| token.special && text.contains(&token.content))
    }
}

/// The tokens of `added_tokens_decoder`, by number.
fn listed_tokens(config: &Value) -> BTreeMap<u32, AddedToken> {
    let entries = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let tokens = entries.filter_map(|(id, fields)| {
        let [special, single_word, lstrip, rstrip] =
            ["special", "single_word", "lstrip", "rstrip"].map(|name| fields[name] == true);
        let normalized = fields["normalized"].as_bool().unwrap_or(!special);
        let content = fields["content"].as_str()?.into();
        let token = AddedToken { content, single_word, lstrip, rstrip, normalized, special };
        Some((id.parse().ok()?, token))
    });
    tokens.collect()
}
