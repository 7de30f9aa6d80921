//! Training.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyList;
use tenfuse::optim::{Adam, Optimizer, Sgd};
use tenfuse::{StepOptions, TrainOptions};

use crate::arrays::{Given, Output, borrow};
use crate::errors::detached;
use crate::graph::{Described, Graph, describe};
use crate::interrupt::{Terms, deliver, interruptible};
use crate::module::Profile;
use crate::options::Options;

/// The classes of `tenfuse.optim`, told apart by their attributes.
#[derive(FromPyObject)]
pub(crate) enum Method {
    Sgd { lr: f64, momentum: f64, weight_decay: f64, nesterov: bool },
    Adam { lr: f64, betas: [f64; 2], eps: f64, weight_decay: f64, decoupled_weight_decay: bool },
}

impl From<Method> for Optimizer {
    fn from(method: Method) -> Self {
        match method {
            Method::Sgd { lr, momentum, weight_decay, nesterov } => {
                Sgd::new(lr).momentum(momentum).nesterov(nesterov).weight_decay(weight_decay).into()
            }
            Method::Adam {
                lr,
                betas: [first, second],
                eps,
                weight_decay,
                decoupled_weight_decay,
            } => {
                let adam = if decoupled_weight_decay { Adam::adamw(lr) } else { Adam::new(lr) };
                adam.betas(first, second).epsilon(eps).weight_decay(weight_decay).into()
            }
        }
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Settings {
    parameters: Option<Vec<String>>,
    frozen: Vec<String>,
    clip_norm: Option<f64>,
    clip_value: Option<f64>,
    training: bool,
    seed: u64,
}

/// It is locked only without the GIL, so that a thread that waits blocks no other.
#[pyclass(frozen, module = "tenfuse._native")]
pub(crate) struct Trainer(Mutex<tenfuse::Trainer>);

type Named = Vec<(String, Output)>;

fn copies<'a>(
    tensors: impl Iterator<Item = (&'a str, &'a tenfuse::Tensor)>,
) -> tenfuse::Result<Named> {
    // SAFETY: each tensor is a fresh copy.
    tensors.map(|(name, x)| Ok((name.into(), unsafe { Output::new(x.copied()?) }))).collect()
}

impl Trainer {
    fn lock(&self) -> MutexGuard<'_, tenfuse::Trainer> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Trainer {
    #[new]
    fn new(
        py: Python<'_>,
        graph: &Graph,
        loss: &str,
        method: Method,
        settings: Settings,
        compile: &Options,
    ) -> PyResult<Self> {
        let Settings { parameters, frozen, clip_norm, clip_value, training, seed } = settings;
        let options = TrainOptions::new().frozen(&frozen).training_mode(training).seed(seed);
        let options = parameters.iter().fold(options, |options, names| options.parameters(names));
        let options = clip_norm.into_iter().fold(options, TrainOptions::clip_norm);
        let options = clip_value.into_iter().fold(options, TrainOptions::clip_value);
        let options = options.compile_options(&compile.0);
        let trainer = detached(py, || tenfuse::Trainer::new(&graph.0, loss, method, &options))?;
        Ok(Self(trainer.into()))
    }

    fn step(
        &self,
        py: Python<'_>,
        inputs: Vec<Given<'_>>,
        lr: Option<f64>,
        terms: Terms,
        receipt: &Bound<'_, PyList>,
    ) -> PyResult<()> {
        let inputs = borrow(inputs)?;
        let options = lr.into_iter().fold(StepOptions::new(), StepOptions::learning_rate);
        let outputs = interruptible(py, terms, |run| {
            let outputs = self.lock().step_with(&inputs, &options.clone().run_options(run))?;
            Ok(copies(outputs.iter()))
        });
        deliver(receipt, outputs?)
    }

    fn profile(
        &self,
        py: Python<'_>,
        inputs: Vec<Given<'_>>,
        receipt: &Bound<'_, PyList>,
    ) -> PyResult<()> {
        let inputs = borrow(inputs)?;
        let profile = detached(py, || Ok(self.lock().profile(&inputs)?.1))?;
        deliver(receipt, Ok(Profile(profile)))
    }

    fn steps(&self, py: Python<'_>) -> PyResult<u64> {
        detached(py, || Ok(self.lock().steps()))
    }

    fn device(&self, py: Python<'_>) -> PyResult<String> {
        detached(py, || Ok(self.lock().device().into()))
    }

    fn parameters(&self, py: Python<'_>) -> PyResult<Vec<Described>> {
        detached(py, || Ok(describe(self.lock().parameters().into())))
    }

    fn weights(&self, py: Python<'_>) -> PyResult<Named> {
        detached(py, || copies(self.lock().weights()?.iter().map(|(name, x)| (&name[..], x))))
    }

    fn graph(&self, py: Python<'_>) -> PyResult<Graph> {
        detached(py, || self.lock().graph()).map(Graph)
    }

    fn save_checkpoint(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        detached(py, || self.lock().save_checkpoint(path))
    }

    fn load_checkpoint(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        detached(py, || self.lock().load_checkpoint(path))
    }
}
