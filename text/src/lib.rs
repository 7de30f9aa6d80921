//! The part of text generation that knows nothing of graphs: from a prompt to tokens, and from
//! logits to tokens and text. It follows transformers.
//!
//! This crate is internal: use `tenfuse`, which re-exports what is stable.

#![forbid(unsafe_code)]

mod config;
mod python;
mod rules;
mod sample;
mod scores;
mod template;
mod tokenizer;
mod transcript;
mod writer;

pub use config::GenerationConfig;
pub use rules::{Choices, Rules};
pub use sample::Sampling;
pub use scores::{Edit, Edits};
pub use template::{ChatTemplate, Message};
pub use tokenizer::Tokenizer;
pub use writer::{Completion, Finish, Question, Writer};
