//! Compares sentences with a BERT encoder such as sentence-transformers/all-MiniLM-L6-v2.
//!
//! ```text
//! cargo run --release -p sentences -- FOLDER "A cat sleeps" "A kitten naps" "Stocks fell"
//! ```

#![forbid(unsafe_code)]

mod encoder;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use tenfuse::nn::Module as _;
use tenfuse::{CompileOptions, Module, Tensor};
use tokenizers::Tokenizer;

use crate::encoder::Encoder;

/// Prints how alike each sentence is to the first, from -1 to 1.
#[derive(Parser)]
struct Args {
    /// A folder with config.json, model.safetensors and tokenizer.json
    folder: PathBuf,
    /// The sentences
    #[arg(required = true)]
    sentences: Vec<String>,
    /// Print each sentence's vector instead
    #[arg(long)]
    vectors: bool,
}

/// The vector of each sequence of tokens.
fn embed(module: &Module, sentences: &[Vec<u32>]) -> Result<Vec<Vec<f32>>> {
    let length = sentences.iter().map(Vec::len).max().unwrap_or(0);
    let padded = |element: fn(&u32) -> i64| {
        let row =
            |ids: &Vec<u32>| Vec::from_iter((0..length).map(|at| ids.get(at).map_or(0, element)));
        Tensor::new(&[sentences.len(), length], sentences.iter().flat_map(row).collect())
    };
    let outputs = module.run(&[("ids", padded(|&id| id.into())?), ("mask", padded(|_| 1)?)])?;
    let vectors = outputs.get("y")?;
    Ok(vectors.values::<f32>()?.chunks(vectors.shape()[1]).map(Vec::from).collect())
}

fn similarity(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn main() -> Result<()> {
    let Args { folder, sentences, vectors } = Args::parse();
    let config = std::fs::read(folder.join("config.json")).context("config.json")?;
    let encoder = Encoder::new(&serde_json::from_slice(&config).context("config.json")?);
    let index = Some(folder.join("model.safetensors.index.json")).filter(|path| path.exists());
    let weights = index.unwrap_or_else(|| folder.join("model.safetensors"));
    let mut state = tenfuse::files::read_tensors(weights)?;
    // Mean pooling takes the place of BERT's pooler, and positions are counted, not stored.
    state.retain(|(name, _)| !name.starts_with("pooler.") && name != "embeddings.position_ids");
    encoder.load_state_dict(&state)?;
    let module = tenfuse::compile(&encoder.graph()?, &CompileOptions::new())?;

    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json"));
    let mut tokenizer = tokenizer.map_err(|error| anyhow!("tokenizer.json: {error}"))?;
    let encodings = tokenizer.with_padding(None).encode_batch(sentences.clone(), true);
    let encodings = encodings.map_err(|error| anyhow!(error))?;
    let embedded = embed(&module, &Vec::from_iter(encodings.iter().map(|x| x.get_ids().into())))?;
    for (sentence, vector) in sentences.iter().zip(&embedded) {
        match vectors {
            true => println!("{vector:?}"),
            false => println!("{:6.3}  {sentence}", similarity(vector, &embedded[0])),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encoder::Config;

    const SMALL: Config = Config {
        vocab_size: 10,
        type_vocab_size: 2,
        max_position_embeddings: 6,
        hidden_size: 16,
        intermediate_size: 24,
        num_attention_heads: 2,
        num_hidden_layers: 2,
        layer_norm_eps: 1e-12,
    };

    #[test]
    fn a_vector_has_length_1_and_depends_on_the_words_but_not_on_padding() {
        let graph = Encoder::new(&SMALL).graph().unwrap();
        let module = tenfuse::compile(&graph, &CompileOptions::new().target("cpu")).unwrap();
        let alone = embed(&module, &[vec![3, 1]]).unwrap().remove(0);
        let batch = embed(&module, &[vec![3, 1], vec![4, 1, 5, 9, 2]]).unwrap();
        assert!((similarity(&alone, &alone) - 1.0).abs() < 1e-5);
        assert!(alone.iter().zip(&batch[0]).all(|(a, b)| (a - b).abs() < 1e-5));
        assert!(similarity(&alone, &batch[1]) < 0.99);
        assert!(embed(&module, &[vec![1; 7]]).is_err(), "there are only 6 positions");
    }

    #[test]
    fn the_weights_have_the_names_of_the_checkpoint() {
        let parameters = Encoder::new(&SMALL).named_parameters();
        let names: Vec<&str> = parameters.iter().map(|(name, _)| name.as_str()).collect();
        assert_eq!(names.len(), 5 + 2 * 16);
        assert!(names.contains(&"embeddings.word_embeddings.weight"));
        assert!(names.contains(&"encoder.layer.1.attention.output.LayerNorm.bias"));
    }
}
