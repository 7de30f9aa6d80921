//! `tenfuse generate`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::RangedU64ValueParser;

use super::tune::Tune;
use super::{args, note};
use crate::{
    CompileOptions, DType, ErrorKind, Finish, GenerateOptions, Generator, GeneratorOptions,
    Message, Prompt, Scheme, Stream, files,
};

/// A model, a prompt, and how to go on from it.
#[derive(Args)]
pub struct Request {
    /// A folder or hf:OWNER/REPO, with an ONNX export or Llama-family safetensors; or an .onnx file in one
    model: PathBuf,
    /// The text to continue, or with --chat the user's message
    #[arg(required_unless_present_any = ["chat", "features"])]
    prompt: Option<String>,
    /// Use the model's chat template; with no prompt, converse, with a message on each line of input
    #[arg(long)]
    chat: bool,
    /// With --chat: a system message to start with
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    /// For Whisper, in place of a prompt: an .npy file of [mels, frames] features
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "chat"])]
    features: Option<PathBuf>,
    /// For Whisper: the spoken language's code [default: detected]
    #[arg(long, value_name = "CODE", requires = "features")]
    language: Option<String>,
    /// For Whisper: transcribe, or translate into English [default: transcribe]
    #[arg(long, value_name = "TASK", requires = "features")]
    task: Option<String>,
    /// The most new tokens [default: the model's, or 256]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Sample at this temperature, or at 0 take the likeliest token [default: the model's]
    #[arg(long, value_name = "T", value_parser = within(0.0, f32::MAX.into()))]
    temperature: Option<f64>,
    /// Sample among the K likeliest tokens, or at 0 among all [default: the model's, or 50]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample among the fewest tokens whose probabilities add up to P
    #[arg(long, value_name = "P", value_parser = within(0.0, 1.0))]
    top_p: Option<f64>,
    /// Sample among the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P", value_parser = within(0.0, 1.0))]
    min_p: Option<f64>,
    /// Above 1, make the tokens that have occurred less likely
    #[arg(long, value_name = "R", value_parser = within(f32::MIN_POSITIVE.into(), f32::MAX.into()))]
    repetition_penalty: Option<f64>,
    /// End the text before this string; may be repeated
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Make sampling repeatable
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// Store weights as 8-bit or 4-bit integers
    #[arg(long, value_name = "SCHEME", value_parser = args::scheme())]
    quantize: Option<Scheme>,
    /// Mixed precision: f16 or bf16, or f32 for none
    #[arg(long, value_name = "P", value_parser = args::precision)]
    precision: Option<DType>,
    /// auto, cpu, cuda, cuda:N or interp
    #[arg(long, value_name = "T", default_value = "auto", value_parser = args::target)]
    target: String,
    /// CPU threads [default: OMP_NUM_THREADS, or the cores that the process may use]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    threads: Option<usize>,
    /// The branch, tag or commit of an hf: model [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    #[command(flatten)]
    tune: Tune,
}

fn within(least: f64, most: f64) -> impl Fn(&str) -> Result<f64, &'static str> + Clone {
    let wanted = match (least > 0.0, most > 1.0) {
        (true, _) => "expected a positive number",
        (_, true) => "expected a number that is not negative",
        _ => "expected a number from 0 to 1",
    };
    move |text| text.parse().ok().filter(|number| (least..=most).contains(number)).ok_or(wanted)
}

impl Request {
    fn open(&self) -> crate::Result<Generator> {
        let compile = CompileOptions::new().target(&self.target);
        let compile = self.threads.into_iter().fold(compile, CompileOptions::threads);
        let compile = self.precision.into_iter().fold(compile, CompileOptions::precision);
        let compile = self.tune.add_to(compile, |guessing| guessing);
        let options = GeneratorOptions::new().compile_options(&compile).progress(true);
        let options = self.quantize.into_iter().fold(options, GeneratorOptions::quantize);
        let options = self.revision.iter().fold(options, |all, name| all.revision(name));
        Generator::with_options(&self.model, &options)
    }

    fn options(&self) -> GenerateOptions {
        let options =
            self.max_tokens.into_iter().fold(GenerateOptions::new(), GenerateOptions::max_tokens);
        let options = self.temperature.into_iter().fold(options, GenerateOptions::temperature);
        let options = self.top_k.into_iter().fold(options, GenerateOptions::top_k);
        let options = self.top_p.into_iter().fold(options, GenerateOptions::top_p);
        let options = self.min_p.into_iter().fold(options, GenerateOptions::min_p);
        let options =
            self.repetition_penalty.into_iter().fold(options, GenerateOptions::repetition_penalty);
        let options = self.seed.into_iter().fold(options, GenerateOptions::seed);
        let options = self.language.iter().fold(options, |all, code| all.language(code));
        let options = self.task.iter().fold(options, |all, task| all.task(task));
        self.stop.iter().fold(options, |all, text| all.stop(text))
    }
}

pub fn generate(request: &Request, out: &mut dyn Write) -> Result<()> {
    let features = request.features.as_ref().map(files::read_tensor).transpose()?;
    let (generator, options) = (request.open()?, request.options());
    let max_tokens = generator.rules(&options)?.max_tokens;
    let start = |prompt: Prompt| generator.stream(prompt, &options);
    let mut answer = |mut stream: Stream| -> Result<String> {
        for piece in &mut stream {
            out.write_all(piece?.as_bytes())?;
            out.flush()?;
        }
        writeln!(out).and_then(|()| out.flush())?;
        let done = stream.completion().context("the text is unfinished")?;
        if done.finish == Finish::Length {
            let is_asked = done.tokens.len() == max_tokens;
            note(if is_asked { "stopped at --max-tokens" } else { "the model's context is full" });
        }
        Ok(done.text.clone())
    };
    let mut chat = Vec::from_iter(request.system.iter().map(|text| Message::new("system", text)));
    match (features, &request.prompt) {
        // A feature extractor gives a batch of one.
        (Some(features), _) => match features.shape() {
            [1, rest @ ..] if rest.len() == 2 => {
                answer(start(features.reshape(rest)?.into())?).map(drop)
            }
            _ => answer(start(features.into())?).map(drop),
        },
        (None, Some(text)) if request.chat && !text.is_empty() => {
            chat.push(Message::new("user", text));
            answer(start(chat.into())?).map(drop)
        }
        (None, Some(text)) => answer(start(text.into())?).map(drop),
        (None, None) => {
            while let Some(line) = ask()? {
                chat.push(Message::new("user", &line));
                // A fault of the template would only recur, so it ends the conversation.
                match start(Prompt::Chat(chat.clone())) {
                    Err(error)
                        if error.kind() == ErrorKind::Input
                            && generator.encode(&chat[..], &options).is_ok() =>
                    {
                        note(format_args!("error: {error}"));
                        chat.pop();
                    }
                    stream => chat.push(Message::new("assistant", &answer(stream?)?)),
                }
            }
            Ok(())
        }
    }
}

/// The next line of input that is not blank.
fn ask() -> Result<Option<String>> {
    loop {
        if io::stdin().is_terminal() {
            let _ = write!(io::stderr(), "> ");
        }
        match io::stdin().lines().next().transpose().context("reading standard input")? {
            Some(line) if line.trim().is_empty() => {}
            line => return Ok(line),
        }
    }
}
