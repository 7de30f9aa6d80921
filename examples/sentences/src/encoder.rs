//! BERT with mean pooling, named as in its published checkpoints.

use serde::Deserialize;
use tenfuse::nn::{Embedding, Layer, LayerNorm, Linear, Module, ModuleList, enter, module};
use tenfuse::ops::{self, AttentionOptions, HeadOptions};
use tenfuse::{DType, Graph, Result, Spec, Var, shape};

/// What the model needs of its `config.json`.
#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub type_vocab_size: usize,
    pub max_position_embeddings: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: usize,
    pub num_hidden_layers: usize,
    pub layer_norm_eps: f64,
}

impl Config {
    fn norm(&self) -> LayerNorm {
        LayerNorm::new(&[self.hidden_size]).with_eps(self.layer_norm_eps)
    }
}

/// A projection that is added to the residual stream, which is then normalised.
struct Output {
    dense: Linear,
    norm: LayerNorm,
}

module!(Output { dense, norm as "LayerNorm" });

impl Output {
    fn new(inputs: usize, config: &Config) -> Self {
        Self { dense: Linear::new(inputs, config.hidden_size), norm: config.norm() }
    }

    fn forward(&self, x: &Var, residual: &Var) -> Var {
        self.norm.forward(&(self.dense.forward(x) + residual))
    }
}

struct Block {
    query: Linear,
    key: Linear,
    value: Linear,
    attended: Output,
    intermediate: Linear,
    output: Output,
    heads: usize,
}

module!(Block {
    query as "attention.self.query",
    key as "attention.self.key",
    value as "attention.self.value",
    attended as "attention.output",
    intermediate as "intermediate.dense",
    output,
});

impl Block {
    fn new(config: &Config) -> Self {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        Self {
            query: Linear::new(width, width),
            key: Linear::new(width, width),
            value: Linear::new(width, width),
            attended: Output::new(width, config),
            intermediate: Linear::new(width, inner),
            output: Output::new(inner, config),
            heads: config.num_attention_heads,
        }
    }

    fn forward(&self, x: &Var, options: &HeadOptions) -> Var {
        // This puts the block's path into errors and profiles.
        let _running = enter("block", self);
        let [query, key, value] = [&self.query, &self.key, &self.value].map(|to| to.forward(x));
        let (context, _) = ops::multi_head_attention(query, key, value, self.heads, options);
        let x = self.attended.forward(&context, x);
        self.output.forward(&ops::gelu(self.intermediate.forward(&x)), &x)
    }
}

/// Maps each sentence to a vector of length 1.
pub struct Encoder {
    words: Embedding,
    positions: Embedding,
    segments: Embedding,
    norm: LayerNorm,
    blocks: ModuleList<Block>,
}

module!(Encoder {
    words as "embeddings.word_embeddings",
    positions as "embeddings.position_embeddings",
    segments as "embeddings.token_type_embeddings",
    norm as "embeddings.LayerNorm",
    blocks as "encoder.layer",
});

impl Encoder {
    pub fn new(config: &Config) -> Self {
        let table = |rows| Embedding::new(rows, config.hidden_size);
        Self {
            words: table(config.vocab_size),
            positions: table(config.max_position_embeddings),
            segments: table(config.type_vocab_size),
            norm: config.norm(),
            blocks: (0..config.num_hidden_layers).map(|_| Block::new(config)).collect(),
        }
    }

    fn forward(&self, ids: &Var, mask: &Var) -> Var {
        let [batch, length] = ids.sizes();
        let x = self.words.forward(ids) + ops::narrow(&self.segments.weight, 0, 0, 1);
        let x = self.norm.forward(&(x + ops::narrow(&self.positions.weight, 0, 0, &length)));
        let seen = ops::reshape(ops::ne(mask, 0), &shape![batch, 1, 1, length]);
        let options = HeadOptions::new().attention(AttentionOptions::new().mask(seen));
        let x = self.blocks.iter().fold(x, |x, block| block.forward(&x, &options));

        let counted = ops::unsqueeze(mask, -1);
        let mean = ops::sum(x * &counted, 1, false) / ops::sum(counted, 1, false);
        ops::l2_normalize(mean, -1, 1e-24)
    }

    /// The graph, for any number of sentences of any length that the model allows.
    pub fn graph(&self) -> Result<Graph> {
        let tokens = || Spec::new(shape!["batch", "length"], DType::I64);
        self.trace([("ids", tokens()), ("mask", tokens())], |[ids, mask]| self.forward(&ids, &mask))
    }
}
