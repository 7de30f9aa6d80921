//! Generating text. What knows nothing of graphs is in `tenfuse_text`.

mod batch;
mod folder;
mod layout;
mod llama;
mod model;
mod network;
mod options;
mod prompt;
mod rope;
mod sampler;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub use tenfuse_text::{Completion, Finish, Message};
use tenfuse_text::{Rules, Writer};

use self::batch::Batch;
use self::folder::Folder;
use self::model::Model;
pub use self::options::{GenerateOptions, GeneratorOptions};
use self::prompt::Encoded;
pub use self::prompt::Prompt;
use crate::{ErrorKind, Graph, Result, RunOptions};

/// A language model with its tokenizer, chat template and defaults. Clones share it, and any number
/// of threads may generate at once.
///
/// It keeps the cache of its last single prompt, and reads only the part of the next one that is
/// new. So a chat, which is given whole at each turn, costs only that turn.
///
/// ```no_run
/// use tenfuse::{GenerateOptions, Generator, Message};
///
/// # fn main() -> tenfuse::Result<()> {
/// let generator = Generator::new("hf:HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// let chat = vec![Message::new("user", "Why is the sky blue?")];
/// for piece in generator.stream(chat, &GenerateOptions::new())? {
///     print!("{}", piece?);
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Generator(Arc<Model>);

impl Generator {
    /// Opens and compiles a folder or `hf:OWNER/REPO`, which holds an ONNX export with a cache, or
    /// safetensors of the Llama family. To choose one export of several, name its file.
    pub fn new(model: impl AsRef<Path>) -> Result<Self> {
        Self::with_options(model, &GeneratorOptions::new())
    }

    /// As [`Generator::new`], with options.
    pub fn with_options(model: impl AsRef<Path>, options: &GeneratorOptions) -> Result<Self> {
        let path = model.as_ref();
        let model = Folder::new(path, options).and_then(|folder| Model::open(folder, options));
        // The allocator would keep the tens of megabytes that parsing and compiling have freed, and
        // the cache, which is mapped, could not use them.
        tenfuse_host::trim_heap();
        Ok(Self(Arc::new(model.map_err(|error| error.at(path.display()))?)))
    }

    /// The text that follows a prompt.
    pub fn generate(&self, prompt: impl Into<Prompt>, options: &GenerateOptions) -> Result<String> {
        self.stream(prompt, options)?.collect()
    }

    /// The same text, in pieces of whole characters as they are made.
    pub fn stream(&self, prompt: impl Into<Prompt>, options: &GenerateOptions) -> Result<Stream> {
        let (rules, prompt) =
            (self.rules(options)?, Encoded::new(prompt.into(), &self.0, options)?);
        let batch = Batch::new(&self.0, &[prompt], (&rules, 0), options)?;
        Ok(Stream { batch: Some(batch), run: options.run.clone(), completion: None })
    }

    /// The text and tokens that follow each prompt. The prompts run as one batch if the model can
    /// take them so, and otherwise in turn.
    pub fn complete(
        &self,
        prompts: impl IntoIterator<Item = impl Into<Prompt>>,
        options: &GenerateOptions,
    ) -> Result<Vec<Completion>> {
        let (rules, prompts) = (self.rules(options)?, Vec::from_iter(prompts));
        let is_single = prompts.len() == 1;
        let prompts = prompts.into_iter().enumerate().map(|(at, prompt)| {
            let encoded = Encoded::new(prompt.into(), &self.0, options);
            encoded.map_err(|x| if is_single { x } else { x.at(format_args!("prompt {at}")) })
        });
        let (prompts, mut done): (Vec<_>, _) = (prompts.collect::<Result<_>>()?, Vec::new());
        let rows = if Batch::fits(&self.0, &prompts, &rules) { usize::MAX } else { 1 };
        for prompts in prompts.chunks(rows) {
            let mut batch = Batch::new(&self.0, prompts, (&rules, done.len()), options)?;
            while !batch.is_finished() {
                batch.step(&options.run)?;
            }
            done.extend(batch.writers.iter().filter_map(Writer::completion));
        }
        Ok(done)
    }

    pub(crate) fn rules(&self, options: &GenerateOptions) -> Result<Rules> {
        Rules::new(&options.choices, &self.0.config, &self.0.tokenizer)
    }

    /// The tokens that the model would be given. A chat that ends with the assistant's message
    /// gets no opening for a reply, and so is an example to train on.
    pub fn encode(&self, prompt: impl Into<Prompt>, options: &GenerateOptions) -> Result<Vec<u32>> {
        prompt.into().tokens(&self.0, options)
    }

    /// The text of tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.0.tokenizer.decode(tokens)
    }

    /// The decoder to train, before any quantising. Give the result to [`GeneratorOptions::graph`].
    ///
    /// From safetensors, it maps `input_ids` to the `logits` of every position, with no cache, and
    /// its weights have transformers' names. Pad its rows at the end. An export is as it was loaded.
    pub fn graph(&self) -> Result<Graph> {
        self.0.llama.as_ref().map_or_else(|| Ok(self.cached_graph()), |llama| llama.graph(false))
    }

    /// The decoder with its cache, before any quantising. From safetensors, it has the inputs and
    /// outputs of an Optimum export.
    pub fn cached_graph(&self) -> Graph {
        self.0.graph.clone()
    }

    /// Frees the cache of the last prompt, and the working memory that is kept between calls.
    pub fn release_memory(&self) {
        *self.0.cache() = None;
        self.0.decoder.module.release_memory();
    }

    /// The device that it runs on, such as `cpu` or `cuda:0`.
    pub fn device(&self) -> &str {
        self.0.decoder.module.device()
    }
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator").field("device", &self.device()).finish_non_exhaustive()
    }
}

/// The pieces of a text, made by [`Generator::stream`]. None is empty, and nothing follows an error.
pub struct Stream {
    /// It is dropped at the end, which hands its cache back for the next prompt.
    batch: Option<Batch>,
    run: RunOptions,
    completion: Option<Completion>,
}

impl Stream {
    /// The whole result, once the pieces have run out.
    pub fn completion(&self) -> Option<&Completion> {
        self.completion.as_ref()
    }

    /// The next piece, under other options. If this is cancelled, it can be called again. Any other
    /// error ends the stream.
    #[doc(hidden)]
    pub fn next_with(&mut self, options: &RunOptions) -> Result<Option<String>> {
        let mut piece = String::new();
        while let Some(batch) = self.batch.as_mut().filter(|_| piece.is_empty()) {
            if !batch.is_finished()
                && let Err(error) = batch.step(options)
            {
                self.batch.take_if(|_| error.kind() != ErrorKind::Cancelled);
                return Err(error);
            }
            piece += batch.writers[0].take();
            if batch.is_finished() {
                (self.completion, self.batch) = (batch.writers[0].completion(), None);
            }
        }
        Ok(Some(piece).filter(|piece| !piece.is_empty()))
    }
}

impl Iterator for Stream {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_with(&self.run.clone()).inspect_err(|_| self.batch = None).transpose()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("completion", &self.completion).finish_non_exhaustive()
    }
}
