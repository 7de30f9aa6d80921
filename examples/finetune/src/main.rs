//! Fine-tunes an encoder that PyTorch has exported, such as all-MiniLM-L6-v2, with no Python.
//!
//! ```text
//! cargo run --release -p finetune -- model.pt2 batch.safetensors tuned.safetensors
//! ```
//!
//! The batch holds the model's inputs and a `target` for each sample. The model learns to give that as
//! the mean of its token vectors. `model.load_state_dict(load_file(path), strict=False)` takes the
//! result back into PyTorch.

#![forbid(unsafe_code)]

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use tenfuse::{Spec, TrainOptions, Trainer, files, ops, optim};

#[derive(Parser)]
struct Args {
    /// The exported model, which takes input_ids and attention_mask
    model: PathBuf,
    /// Those inputs, and target
    batch: PathBuf,
    /// Where to write the trained weights
    tuned: PathBuf,
    #[arg(long, default_value_t = 20)]
    steps: usize,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (model, batch) = (tenfuse::load(&args.model)?, files::read_tensors(&args.batch)?);
    let [ids, mask, target] = ["input_ids", "attention_mask", "target"].map(|name| {
        let found = batch.iter().find(|(own, _)| own == name);
        found
            .map(|(_, x)| (name, Spec::from(x.ty())))
            .with_context(|| format!("the batch has no {name}"))
    });
    let graph = tenfuse::trace([ids?, mask?, target?], |[ids, mask, target]| {
        let outputs = ops::call(&model, &[("input_ids", ids), ("attention_mask", mask)])?;
        let vectors = ops::mean(&outputs[0].1, 1, false);
        Ok([("loss", ops::mse_loss(vectors, target, ops::Reduction::Mean))])
    })?;

    let mut trainer = Trainer::new(&graph, "loss", optim::Adam::new(1e-4), &TrainOptions::new())?;
    for step in 0..args.steps {
        let loss = trainer.step(&batch)?.get("loss")?.values::<f32>()?[0];
        println!("step {step}: loss {loss:.6}");
    }
    let weights = trainer.weights()?;
    Ok(files::write_tensors(&args.tuned, weights.iter().map(|(name, x)| (name.as_str(), x)))?)
}
