//! Prompts, and their checks.

use tenfuse_ir::{bail, ensure};

use super::model::Model;
use super::network::Encoder;
use super::{GenerateOptions, Message};
use crate::{DType, Result, Tensor};

/// What a model generates from. Strings, messages, tokens and a tensor each convert to one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// Text to continue, or for an encoder to read.
    Text(String),
    /// Messages for the chat template.
    Chat(Vec<Message>),
    /// Tokens, which are taken as they are.
    Tokens(Vec<u32>),
    /// The `[mels, frames]` features of a sound, for a model such as Whisper.
    Features(Tensor),
}

macro_rules! conversions {
    ($($variant:ident: $($from:ty),+;)+) => {$($(
        impl From<$from> for Prompt {
            fn from(value: $from) -> Self {
                Self::$variant(value.into())
            }
        }
    )+)+};
}

conversions! {
    Text: &str, &String, String;
    Chat: &[Message], Vec<Message>;
    Tokens: &[u32], Vec<u32>;
    Features: Tensor;
}

impl Prompt {
    pub(super) fn tokens(&self, model: &Model, options: &GenerateOptions) -> Result<Vec<u32>> {
        match (self, &model.template) {
            (Self::Text(text), _) => model.tokenizer.encode(text, true),
            // The template writes the special tokens itself.
            (Self::Chat(messages), Some(template)) => {
                model.tokenizer.encode(&template.render(messages, &options.variables)?, false)
            }
            (Self::Chat(_), None) => {
                bail!(
                    Input,
                    "the model has no chat template; give it plain text, or choose an instruct model"
                )
            }
            (Self::Tokens(tokens), _) => Ok(tokens.clone()),
            (Self::Features(_), _) => bail!(Input, "features have no tokens"),
        }
    }
}

/// A prompt that the model can take, with its tokens unless it is features.
pub(super) struct Encoded {
    pub prompt: Prompt,
    pub tokens: Vec<u32>,
}

impl Encoded {
    pub fn new(prompt: Prompt, model: &Model, options: &GenerateOptions) -> Result<Self> {
        const EMPTY: &str = "the prompt is empty; give some text, or a message";
        match (&prompt, model.encoder.as_ref().is_some_and(Encoder::takes_features)) {
            (Prompt::Features(features), true) => {
                let fits = features.dtype().is_float() && features.shape().len() == 2;
                ensure!(
                    fits,
                    Input,
                    "features must be floats of [mels, frames], not {}",
                    features.ty()
                );
                return Ok(Self { prompt, tokens: Vec::new() });
            }
            (Prompt::Features(_), false) => bail!(Input, "the model takes text, not features"),
            (_, true) => bail!(Input, "the model takes the features of a sound, not text"),
            (Prompt::Text(text), _) if text.is_empty() => bail!(Input, "{EMPTY}"),
            (Prompt::Chat(messages), _) if messages.is_empty() => bail!(Input, "{EMPTY}"),
            _ => {}
        }
        let tokens = prompt.tokens(model, options)?;
        let (length, most) = (tokens.len(), model.longest_prompt);
        ensure!(length > 0, Input, "{EMPTY}");
        ensure!(
            length <= most,
            Input,
            "the prompt has {length} tokens, but the model's context has room for {most}; shorten it"
        );
        Ok(Self { prompt, tokens })
    }

    /// The prompts as an encoder's input: features, or tokens that are padded at the end and their mask.
    pub fn stack(all: &[Self]) -> Result<(Tensor, Option<Tensor>)> {
        let features = Vec::from_iter(all.iter().filter_map(|one| match &one.prompt {
            Prompt::Features(features) => Some(features),
            _ => None,
        }));
        if let [first, ..] = features[..] {
            let mut values = Vec::<f32>::new();
            for one in features {
                ensure!(
                    one.shape() == first.shape(),
                    Input,
                    "the features of a batch differ in shape"
                );
                values.extend_from_slice(&one.cast(DType::F32)?.values()?);
            }
            return Ok((Tensor::new(&[&[all.len()], first.shape()].concat(), values)?, None));
        }
        let width = all.iter().map(|one| one.tokens.len()).max().unwrap_or(0);
        let cells = all.iter().flat_map(|one| (0..width).map(|at| one.tokens.get(at)));
        let (tokens, mask): (Vec<i64>, Vec<i64>) =
            cells.map(|token| token.map_or((0, 0), |&token| (i64::from(token), 1_i64))).unzip();
        let shape = [all.len(), width];
        Ok((Tensor::new(&shape, tokens)?, Some(Tensor::new(&shape, mask)?)))
    }
}
