//! Calling compiled models.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use tenfuse::{Outputs, ProfileOptions, Result};

use crate::arrays::{Given, Output, borrow, named_type, python_bytes};
use crate::errors::detached;
use crate::graph::Graph;
use crate::interrupt::{Terms, deliver, interruptible};
use crate::resident::{self, Handed, Placed, Resident};

fn hand_over(module: &tenfuse::Module, outputs: Outputs) -> Result<Vec<(String, Output)>> {
    let named = outputs.iter().map(|(name, tensor)| {
        let tensor = if module.aliases_outputs() { tensor.copied()? } else { tensor.clone() };
        // SAFETY: the memory is a copy, or was allocated for this output, and `outputs` holds the
        // only other handle to it and is dropped here.
        Ok((name.to_owned(), unsafe { Output::new(tensor) }))
    });
    named.collect()
}

#[pyclass(frozen, module = "tenfuse._native")]
pub(crate) struct Module(pub tenfuse::Module);

#[pymethods]
impl Module {
    #[getter]
    fn device(&self) -> &str {
        self.0.device()
    }

    #[getter]
    fn runs_on_host(&self) -> bool {
        self.0.runs_on_host()
    }

    pub(crate) fn run(
        &self,
        py: Python<'_>,
        inputs: Vec<Given<'_>>,
        terms: Terms,
    ) -> PyResult<Vec<(String, Output)>> {
        let inputs = borrow(inputs)?;
        interruptible(py, terms, |options| hand_over(&self.0, self.0.run_with(&inputs, options)?))
    }

    fn run_on_device(
        &self,
        py: Python<'_>,
        call: Placed<'_>,
        terms: Terms,
    ) -> PyResult<Vec<(String, Handed)>> {
        let (inputs, options) = call.prepare()?;
        interruptible(py, terms, |limits| {
            self.0.run_on_device(&inputs, &options(limits)).map(resident::hand_over)
        })
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.synchronize())
    }

    fn upload(&self, py: Python<'_>, given: Given<'_>) -> PyResult<Resident> {
        let given = borrow(vec![given])?;
        detached(py, || self.0.upload(&given[0].1).map(Resident))
    }

    fn borrow(
        &self,
        py: Python<'_>,
        memory: (u64, String, Vec<usize>),
        stream: Option<usize>,
        owner: Py<PyAny>,
    ) -> PyResult<Resident> {
        let ((address, dtype, shape), stream) = (memory, resident::stream(stream));
        // SAFETY: the package has this from the owner, or from a user who vouches for it.
        detached(py, || unsafe {
            self.0.borrow(address, named_type(&dtype)?, &shape, stream, owner)
        })
        .map(Resident)
    }

    fn run_profiled(
        &self,
        py: Python<'_>,
        inputs: Vec<Given<'_>>,
        terms: Terms,
    ) -> PyResult<(Vec<(String, Output)>, Profile)> {
        let inputs = borrow(inputs)?;
        interruptible(py, terms, |options| {
            let (outputs, profile) = self.0.run_profiled(&inputs, options)?;
            Ok((hand_over(&self.0, outputs)?, Profile(profile)))
        })
    }

    fn tuning(&self) -> Option<String> {
        self.0.tuning().map(tenfuse::Tuning::to_json)
    }

    fn graph(&self) -> Graph {
        Graph(self.0.graph().clone())
    }

    fn profile(&self, py: Python<'_>, inputs: Vec<Given<'_>>, terms: Terms) -> PyResult<Profile> {
        let inputs = borrow(inputs)?;
        interruptible(py, terms, |options| {
            self.0.profile_with(&inputs, ProfileOptions::new().run_options(options)).map(Profile)
        })
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        detached(py, || self.0.save(path))
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        python_bytes(py, &detached(py, || self.0.save_to_bytes())?)
    }

    fn release_memory(&self, py: Python<'_>) {
        py.detach(|| self.0.release_memory());
    }

    fn carry(&self, py: Python<'_>, pairs: Vec<(String, String)>) -> PyResult<State> {
        let state = detached(py, || self.0.carry(&pairs))?;
        Ok(State { state: Mutex::new(state), module: self.0.clone() })
    }
}

#[pyclass(frozen, module = "tenfuse._native")]
pub(crate) struct State {
    /// Locked only without the GIL, so that a thread that waits blocks no other.
    state: Mutex<tenfuse::State>,
    module: tenfuse::Module,
}

impl State {
    fn lock(&self) -> MutexGuard<'_, tenfuse::State> {
        // A call changes the state only once it has succeeded.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl State {
    fn run(
        &self,
        py: Python<'_>,
        inputs: Vec<Given<'_>>,
        terms: Terms,
        receipt: &Bound<'_, PyList>,
    ) -> PyResult<()> {
        let mut inputs = borrow(inputs)?;
        if self.module.aliases_outputs() {
            // The state could otherwise keep an array that its owner goes on to change.
            for (_, tensor) in &mut inputs {
                *tensor = detached(py, || tensor.copied())?;
            }
        }
        let outputs = interruptible(py, terms, |options| {
            Ok(hand_over(&self.module, self.lock().run_with(&inputs, options)?))
        });
        deliver(receipt, outputs?)
    }

    fn run_on_device(
        &self,
        py: Python<'_>,
        call: Placed<'_>,
        terms: Terms,
        receipt: &Bound<'_, PyList>,
    ) -> PyResult<()> {
        let (inputs, options) = call.prepare()?;
        let outputs = interruptible(py, terms, |limits| {
            self.lock().run_on_device(&inputs, &options(limits)).map(resident::hand_over)
        });
        deliver(receipt, Ok(outputs?))
    }

    #[getter]
    fn module(&self) -> Module {
        Module(self.module.clone())
    }

    fn get(&self, py: Python<'_>, input: &str) -> PyResult<Output> {
        let tensor = detached(py, || self.lock().get(input)?.copied())?;
        // SAFETY: the tensor is a fresh copy.
        Ok(unsafe { Output::new(tensor) })
    }

    fn fork(&self, py: Python<'_>) -> PyResult<Self> {
        let state = detached(py, || self.lock().fork())?;
        Ok(Self { state: Mutex::new(state), module: self.module.clone() })
    }

    fn truncate(&self, py: Python<'_>, length: usize) -> PyResult<()> {
        detached(py, || self.lock().truncate(length))
    }

    fn reset(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || {
            self.lock().reset();
            Ok(())
        })
    }
}

#[pyclass(frozen, module = "tenfuse._native")]
pub(crate) struct Profile(pub tenfuse::Profile);

#[pymethods]
impl Profile {
    fn group_by(&self, py: Python<'_>, by: &str) -> PyResult<Self> {
        detached(py, || Ok(Self(self.0.group_by(by.parse()?))))
    }

    fn to_table(&self, py: Python<'_>) -> PyResult<String> {
        detached(py, || Ok(self.0.to_string()))
    }

    fn to_csv(&self, py: Python<'_>) -> PyResult<String> {
        detached(py, || Ok(self.0.to_csv()))
    }

    fn to_json(&self, py: Python<'_>) -> PyResult<String> {
        detached(py, || Ok(self.0.to_json()))
    }

    fn to_trace(&self, py: Python<'_>) -> PyResult<String> {
        detached(py, || Ok(self.0.to_trace()))
    }
}
