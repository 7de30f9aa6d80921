//! Generating text.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use tenfuse::{Finish, GenerateOptions, GeneratorOptions, Message, Prompt};

use crate::arrays::{Given, borrow};
use crate::errors::detached;
use crate::graph::Graph;
use crate::interrupt::{Terms, interruptible};
use crate::options::Options;

#[derive(FromPyObject)]
enum Asked<'py> {
    Text(String),
    Features(Given<'py>),
    Tokens(Vec<u32>),
    /// Each message is in JSON.
    Chat(Vec<String>),
}

impl Asked<'_> {
    fn prompt(self, py: Python<'_>) -> PyResult<Prompt> {
        match self {
            Self::Text(text) => Ok(text.into()),
            Self::Features(array) => {
                let lent = borrow(vec![array])?;
                detached(py, || lent[0].1.copied().map(Prompt::from))
            }
            Self::Tokens(tokens) => Ok(tokens.into()),
            Self::Chat(messages) => detached(py, || {
                let messages = messages.iter().map(|json| Message::from_json(json));
                messages.collect::<tenfuse::Result<_>>().map(Prompt::Chat)
            }),
        }
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    max_tokens: Option<usize>,
    temperature: Option<f64>,
    seed: Option<u64>,
    top_k: Option<usize>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    repetition_penalty: Option<f64>,
    stop: Vec<String>,
    language: Option<String>,
    task: Option<String>,
    template_variables: Vec<(String, String)>,
}

impl Settings {
    fn options(&self) -> GenerateOptions {
        let options =
            self.max_tokens.into_iter().fold(GenerateOptions::new(), GenerateOptions::max_tokens);
        let options = self.temperature.into_iter().fold(options, GenerateOptions::temperature);
        let options = self.seed.into_iter().fold(options, GenerateOptions::seed);
        let options = self.top_k.into_iter().fold(options, GenerateOptions::top_k);
        let options = self.top_p.into_iter().fold(options, GenerateOptions::top_p);
        let options = self.min_p.into_iter().fold(options, GenerateOptions::min_p);
        let options =
            self.repetition_penalty.into_iter().fold(options, GenerateOptions::repetition_penalty);
        let options = self.stop.iter().fold(options, |all, text| all.stop(text));
        let options = self.language.iter().fold(options, |all, code| all.language(code));
        let options = self.task.iter().fold(options, |all, task| all.task(task));
        self.template_variables
            .iter()
            .fold(options, |all, (name, x)| all.template_variable(name, x))
    }
}

/// The scheme, the revision, whether to widen the weights, and whether to show progress.
type Opening = (Option<String>, Option<String>, bool, bool);

#[pyclass(frozen, module = "tenfuse._native")]
pub(crate) struct Generator(tenfuse::Generator);

#[pymethods]
impl Generator {
    #[new]
    fn new(
        py: Python<'_>,
        model: PathBuf,
        compile: &Options,
        graph: Option<&Graph>,
        opening: Opening,
        terms: Terms,
    ) -> PyResult<Self> {
        let (scheme, revision, f32_weights, progress) = opening;
        let options = GeneratorOptions::new().compile_options(&compile.0).f32_weights(f32_weights);
        let options =
            revision.iter().fold(options.progress(progress), |all, name| all.revision(name));
        let options = graph.into_iter().fold(options, |all, graph| all.graph(&graph.0));
        interruptible(py, terms, |run| {
            let scheme = scheme.as_deref().map(str::parse).transpose()?;
            let options = scheme.into_iter().fold(options.clone(), GeneratorOptions::quantize);
            tenfuse::Generator::with_options(&model, &options.run_options(run)).map(Self)
        })
    }

    #[getter]
    fn device(&self) -> &str {
        self.0.device()
    }

    fn complete(
        &self,
        py: Python<'_>,
        prompts: Vec<Asked<'_>>,
        settings: Settings,
        terms: Terms,
    ) -> PyResult<Vec<(String, Vec<u32>, &'static str)>> {
        let prompts: Vec<_> = prompts.into_iter().map(|x| x.prompt(py)).collect::<PyResult<_>>()?;
        let all = interruptible(py, terms, |run| {
            self.0.complete(prompts.clone(), &settings.options().run_options(run))
        })?;
        let name = |finish| match finish {
            Finish::Stop => "stop",
            Finish::Length => "length",
            _ => "end",
        };
        Ok(all.into_iter().map(|one| (one.text, one.tokens, name(one.finish))).collect())
    }

    fn stream(
        &self,
        py: Python<'_>,
        prompt: Asked<'_>,
        settings: Settings,
        terms: Terms,
    ) -> PyResult<Stream> {
        let prompt = prompt.prompt(py)?;
        interruptible(py, terms, |run| {
            Ok(Stream(self.0.stream(prompt.clone(), &settings.options().run_options(run))?.into()))
        })
    }

    fn encode(&self, py: Python<'_>, prompt: Asked<'_>, settings: Settings) -> PyResult<Vec<u32>> {
        let prompt = prompt.prompt(py)?;
        detached(py, || self.0.encode(prompt, &settings.options()))
    }

    fn decode(&self, py: Python<'_>, tokens: Vec<u32>) -> PyResult<String> {
        detached(py, || self.0.decode(&tokens))
    }

    fn graph(&self, py: Python<'_>) -> PyResult<Graph> {
        detached(py, || self.0.graph().map(Graph))
    }

    fn cached_graph(&self) -> Graph {
        Graph(self.0.cached_graph())
    }

    fn release_memory(&self, py: Python<'_>) {
        py.detach(|| self.0.release_memory());
    }
}

#[pyclass(frozen, module = "tenfuse._native")]
pub(crate) struct Stream(Mutex<tenfuse::Stream>);

#[pymethods]
impl Stream {
    fn next(&self, py: Python<'_>, terms: Terms) -> PyResult<Option<String>> {
        interruptible(py, terms, |run| {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).next_with(run)
        })
    }
}
