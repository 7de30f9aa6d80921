//! Training.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyList;
use tenfuse::optim::{self, Adam, Optimizer, Sgd};
use tenfuse::{DType, FitOptions, ObjectOptions, StepOptions, TrainOptions};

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
    accumulate: u64,
    groups: Vec<Group>,
    schedule: Schedule,
    precision: Option<String>,
}

#[derive(FromPyObject)]
struct Group(Vec<String>, Option<f64>, Option<f64>);

/// Its kind, its updates, its warm-up and its floor.
#[derive(FromPyObject)]
struct Schedule(String, u64, u64, f64);

impl From<Settings> for TrainOptions {
    fn from(settings: Settings) -> Self {
        let Schedule(kind, updates, warmup, floor) = settings.schedule;
        let schedule = match kind.as_str() {
            "linear" => optim::Schedule::linear(updates),
            "cosine" => optim::Schedule::cosine(updates),
            _ => optim::Schedule::constant(),
        };
        let groups = settings.groups.into_iter().map(|Group(names, rate, decay)| {
            let group =
                rate.into_iter().fold(optim::Group::new(&names), optim::Group::learning_rate);
            decay.into_iter().fold(group, optim::Group::weight_decay)
        });
        let options = Self::new()
            .frozen(&settings.frozen)
            .training_mode(settings.training)
            .seed(settings.seed)
            .accumulate(settings.accumulate)
            .schedule(schedule.warmup(warmup).floor(floor));
        let options = groups.fold(options, Self::group);
        let options = settings.parameters.iter().fold(options, |all, names| all.parameters(names));
        let options = settings.clip_norm.into_iter().fold(options, Self::clip_norm);
        let options = settings.clip_value.into_iter().fold(options, Self::clip_value);
        settings
            .precision
            .and_then(|name| DType::from_name(&name))
            .into_iter()
            .fold(options, Self::precision)
    }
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
        let options = TrainOptions::from(settings).compile_options(&compile.0);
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

    fn updates(&self, py: Python<'_>) -> PyResult<u64> {
        detached(py, || self.lock().updates())
    }

    fn skipped(&self, py: Python<'_>) -> PyResult<u64> {
        detached(py, || self.lock().skipped())
    }

    fn loss_scale(&self, py: Python<'_>) -> PyResult<Option<f64>> {
        detached(py, || self.lock().loss_scale())
    }

    fn infer(
        &self,
        py: Python<'_>,
        inputs: Vec<Given<'_>>,
        is_part: bool,
        terms: Terms,
    ) -> PyResult<Named> {
        let inputs = borrow(inputs)?;
        interruptible(py, terms, |run| {
            copies(self.lock().infer_with(&inputs, is_part, run)?.iter())
        })
    }

    fn write_object(
        &self,
        py: Python<'_>,
        path: PathBuf,
        name: Option<&str>,
        cpu: Option<&str>,
    ) -> PyResult<()> {
        let options = name.into_iter().fold(ObjectOptions::new(), ObjectOptions::name);
        let options = cpu.into_iter().fold(options, ObjectOptions::cpu);
        detached(py, || self.lock().write_object(path, &options))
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

/// A run of `fit`, whose loop is in Python.
#[pyclass(module = "tenfuse._native")]
pub(crate) struct Course(tenfuse::Course, Py<Trainer>);

#[pymethods]
impl Course {
    #[new]
    fn new(
        py: Python<'_>,
        trainer: Py<Trainer>,
        epochs: u64,
        checkpoint: Option<PathBuf>,
        save_every: Option<u64>,
    ) -> PyResult<Self> {
        let options =
            checkpoint.iter().fold(FitOptions::new().epochs(epochs), FitOptions::checkpoint);
        let options = save_every.into_iter().fold(options, FitOptions::save_every);
        let course = detached(py, || tenfuse::Course::begin(&mut trainer.get().lock(), &options))?;
        Ok(Self(course, trainer))
    }

    fn next_epoch(&self, py: Python<'_>) -> PyResult<Option<[u64; 2]>> {
        detached(py, || Ok(self.0.next_epoch(&self.1.get().lock())))
    }

    fn after_step(&mut self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.after_step(&mut self.1.get().lock()))
    }

    fn after_epoch(&mut self, py: Python<'_>, batches: u64) -> PyResult<()> {
        detached(py, || self.0.after_epoch(&mut self.1.get().lock(), batches))
    }

    fn save(&mut self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.save(&mut self.1.get().lock()))
    }
}
