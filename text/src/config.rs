//! A model's defaults for generating.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use tenfuse_ir::{Result, bail, ensure, error, list};

/// The fields of `generation_config.json` that are obeyed.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct GenerationConfig {
    pub(crate) do_sample: bool,
    pub(crate) temperature: Option<f64>,
    pub(crate) top_k: Option<usize>,
    pub(crate) top_p: Option<f64>,
    pub(crate) min_p: Option<f64>,
    pub(crate) repetition_penalty: Option<f64>,
    pub(crate) no_repeat_ngram_size: usize,
    pub(crate) min_length: usize,
    pub(crate) min_new_tokens: usize,
    pub(crate) max_new_tokens: Option<usize>,
    pub(crate) sequence_bias: Vec<(Vec<u32>, f32)>,
    pub(crate) forced_bos_token_id: Option<u32>,
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) forced_eos_token_id: Vec<u32>,
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) eos_token_id: Vec<u32>,
    #[serde(deserialize_with = "one_or_many")]
    pub(crate) stop_strings: Vec<String>,
    pub(crate) suppress_tokens: Vec<u32>,
    pub(crate) begin_suppress_tokens: Vec<u32>,
    pub(crate) bad_words_ids: Vec<Vec<u32>>,
    decoder_start_token_id: Option<u32>,
    bos_token_id: Option<u32>,
    forced_decoder_ids: Vec<(usize, Option<u32>)>,
    lang_to_id: BTreeMap<String, u32>,
    task_to_id: BTreeMap<String, u32>,
    no_timestamps_token_id: Option<u32>,
    language: Option<String>,
    task: Option<String>,
}

fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a value or a list of values")]
    enum Either<T> {
        One(T),
        Many(Vec<T>),
    }
    Ok(match Either::deserialize(from)? {
        Either::One(one) => vec![one],
        Either::Many(many) => many,
    })
}

impl GenerationConfig {
    /// Reads the settings. The model's own configuration gives the special tokens that they lack.
    pub fn new(settings: &Value, model: &Value) -> Result<Self> {
        let inherited = ["eos_token_id", "bos_token_id", "decoder_start_token_id"];
        let inherited = inherited.iter().map(|&name| (name, &model[name]));
        let own = settings.as_object().into_iter().flatten().map(|(name, x)| (name.as_str(), x));
        let given = inherited.chain(own).filter(|(_, value)| !value.is_null());
        let mut fields: Map<_, _> = given.map(|(name, x)| (name.into(), x.clone())).collect();
        // A negative token stands for none.
        let is_negative = |value: &Value| value.as_i64().is_some_and(i64::is_negative);
        fields.retain(|name, value| !(name.ends_with("_token_id") && is_negative(value)));
        for tokens in fields.values_mut().filter_map(Value::as_array_mut) {
            tokens.retain(|token| !is_negative(token));
        }
        let config = serde_json::from_value(fields.into());
        config.map_err(|cause| error!(Model, "the generation config is not valid: {cause}"))
    }

    /// The token that the decoder of an encoder-decoder model starts from.
    pub fn decoder_start(&self) -> Result<u32> {
        let start = self.decoder_start_token_id.or(self.bos_token_id);
        start.ok_or_else(|| error!(Model, "add decoder_start_token_id to generation_config.json"))
    }

    /// For each of the first steps after that, the tokens that it must choose among.
    pub(crate) fn opening(
        &self,
        language: Option<&str>,
        task: Option<&str>,
    ) -> Result<Vec<Vec<u32>>> {
        let forced = |step| self.forced_decoder_ids.iter().find(|x| x.0 == step).and_then(|x| x.1);
        if self.lang_to_id.is_empty() {
            let is_plain = language.is_none() && task.is_none();
            ensure!(is_plain, Input, "only a multilingual Whisper takes a language or a task");
            let listed = Vec::from_iter((1..).map_while(forced));
            let single = self.no_timestamps_token_id;
            let tokens = listed.iter().chain(single.as_ref().filter(|_| listed.is_empty()));
            return Ok(tokens.map(|&token| vec![token]).collect());
        }
        let languages = match (language.or(self.language.as_deref()), forced(1)) {
            (Some(name), _) => vec![named("language", name, &self.lang_to_id)?],
            (None, Some(token)) => vec![token],
            (None, None) => self.lang_to_id.values().copied().collect(),
        };
        let task = match (task.or(self.task.as_deref()), forced(2)) {
            (None, Some(token)) => token,
            (name, _) => named("task", name.unwrap_or("transcribe"), &self.task_to_id)?,
        };
        let rest = [task].into_iter().chain(self.no_timestamps_token_id).map(|token| vec![token]);
        Ok([languages].into_iter().chain(rest).collect())
    }
}

fn named(kind: &str, name: &str, tokens: &BTreeMap<String, u32>) -> Result<u32> {
    fn bare(name: &str) -> &str {
        name.trim_matches(['<', '|', '>'])
    }
    match tokens.iter().find(|(own, _)| bare(own) == bare(name)) {
        Some((_, &token)) => Ok(token),
        None => {
            let known = list(tokens.keys().map(|own| bare(own)));
            bail!(Input, "the model has no {kind} '{name}'; it has {known}")
        }
    }
}
