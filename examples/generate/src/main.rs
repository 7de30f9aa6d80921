//! Streams a language model's answer to a question.
//!
//! ```text
//! cargo run --release -p generate -- hf:HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
//! ```

#![forbid(unsafe_code)]

use std::io::Write;

use anyhow::{Result, bail};
use tenfuse::{GenerateOptions, Generator, GeneratorOptions, Message, Scheme};

fn main() -> Result<()> {
    let [_, model, question] = &Vec::from_iter(std::env::args())[..] else {
        bail!("usage: generate MODEL QUESTION");
    };
    let generator =
        Generator::with_options(model, &GeneratorOptions::new().quantize(Scheme::Int8))?;
    let (options, mut out) = (GenerateOptions::new().temperature(0.3).seed(1), std::io::stdout());
    for piece in generator.stream(vec![Message::new("user", question)], &options)? {
        write!(out, "{}", piece?)?;
        out.flush()?;
    }
    Ok(writeln!(out)?)
}
