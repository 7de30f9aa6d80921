//! Greedy text generation from an ordinary past/present export of a decoder.
//!
//! ```text
//! cargo run --release -p generate -- model.onnx tokenizer.json "Once upon a time"
//! ```

#![forbid(unsafe_code)]

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use tenfuse::{CompileOptions, DType, Module, State, Tensor};
use tokenizers::Tokenizer;

/// Continues a prompt with the likeliest token, again and again.
#[derive(Parser)]
struct Args {
    /// A decoder with `past_key_values.*` inputs and `present.*` outputs
    model: PathBuf,
    /// Its tokenizer.json
    tokenizer: PathBuf,
    /// The text to continue
    prompt: String,
    /// How many tokens to add
    #[arg(long, default_value_t = 128)]
    tokens: usize,
    /// auto, cpu or cuda
    #[arg(long, default_value = "auto")]
    target: String,
    /// Print the tokens' numbers, and not their text
    #[arg(long)]
    ids: bool,
}

struct Decoder {
    module: Module,
    state: State,
    /// The empty caches, until the first call has taken them.
    caches: Vec<(String, Tensor)>,
    /// How many tokens the caches hold.
    seen: usize,
}

impl Decoder {
    fn new(module: Module) -> Result<Self> {
        let (mut pairs, mut caches) = (Vec::new(), Vec::new());
        for port in module.inputs() {
            let Some(slot) = port.name.strip_prefix("past_key_values.") else { continue };
            pairs.push((format!("present.{slot}"), &port.name));
            // Of the variable sizes, the first is the batch and the other is the length.
            let sizes = port.ty.shape.iter().enumerate();
            let shape = sizes.map(|(axis, size)| size.as_usize().unwrap_or((axis == 0).into()));
            let empty = Tensor::from_scalars(port.ty.dtype, &shape.collect::<Vec<_>>(), [])?;
            caches.push((port.name.clone(), empty));
        }
        ensure!(!pairs.is_empty(), "the model has no past_key_values inputs");
        Ok(Self { state: module.carry(&pairs)?, module, caches, seen: 0 })
    }

    /// Reads more tokens, and gives the likeliest next one.
    fn next(&mut self, tokens: &[u32]) -> Result<u32> {
        let end = self.seen + tokens.len();
        let mut inputs = std::mem::take(&mut self.caches);
        for port in self.module.inputs().iter().filter(|port| port.ty.dtype == DType::I64) {
            let row: Vec<i64> = match port.name.as_str() {
                "input_ids" => tokens.iter().map(|&token| token.into()).collect(),
                "position_ids" => (self.seen as i64..end as i64).collect(),
                "attention_mask" => vec![1; end],
                _ => continue,
            };
            inputs.push((port.name.clone(), Tensor::new(&[1, row.len()], row)?));
        }
        let outputs = self.state.run(&inputs)?;
        self.seen = end;
        let logits = outputs.get("logits")?;
        let vocabulary = logits.shape().last().copied().unwrap_or(1);
        let last =
            logits.scalars().skip(logits.len().saturating_sub(vocabulary)).map(|x| x.to_f64());
        let best = last.zip(0..).reduce(|best, next| if next.0 > best.0 { next } else { best });
        Ok(best.context("the logits are empty")?.1)
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let tokenizer = Tokenizer::from_file(&args.tokenizer);
    let tokenizer = tokenizer.map_err(|cause| anyhow!("{}: {cause}", args.tokenizer.display()))?;
    let mut tokens =
        tokenizer.encode(args.prompt, true).map_err(|e| anyhow!(e))?.get_ids().to_vec();
    ensure!(!tokens.is_empty(), "the prompt is empty");

    let options = CompileOptions::new().target(&args.target);
    let mut decoder = Decoder::new(tenfuse::compile(&tenfuse::load(&args.model)?, &options)?)?;
    let (mut text, mut out) = (tokenizer.decode_stream(true), std::io::stdout());
    for _ in 0..args.tokens {
        let token = decoder.next(&tokens)?;
        tokens = vec![token];
        match args.ids {
            true => write!(out, "{token} ")?,
            false => {
                write!(out, "{}", text.step(token).map_err(|e| anyhow!(e))?.unwrap_or_default())?
            }
        }
        out.flush()?;
    }
    Ok(writeln!(out)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Its likeliest token is the sum of all the tokens so far and the last position, modulo 10.
    const SUMS: &str = "tfir 1
        %input_ids = input : i64[batch, new]
        %position_ids = input : i64[batch, new]
        %past_key_values.0 = input : i64[batch, past]
        %present.0 = concat %past_key_values.0, %input_ids, 1
        %sum = reduce %present.0, sum, [1]
        %shifted = add %sum, %position_ids
        %digit = rem %shifted, 10
        %column = reshape %digit, [batch, new, 1]
        %digits = iota 10
        %logits = eq %column, %digits
        output %logits
        output %present.0";

    #[test]
    fn each_step_sees_every_earlier_token() {
        let file = tempfile::Builder::new().suffix(".tfir").tempfile().unwrap();
        std::fs::write(&file, SUMS).unwrap();
        let module =
            tenfuse::compile(&tenfuse::load(&file).unwrap(), &CompileOptions::new().target("cpu"));
        let mut decoder = Decoder::new(module.unwrap()).unwrap();
        assert_eq!(
            [&[1, 2][..], &[4], &[9]].map(|tokens| decoder.next(tokens).unwrap()),
            [4, 9, 9]
        );
    }
}
