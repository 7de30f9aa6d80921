//! Tensors in a GPU's memory, and the calls that take them.

use pyo3::prelude::*;
use tenfuse::{DeviceOptions, DeviceStream, DeviceTensor, Outputs, RunOptions};

use crate::arrays::{Given, Output, borrow};
use crate::dlpack::{self, View};
use crate::errors::detached;

/// A stream that the package was given. Its documentation asks for one that stays valid.
pub(crate) fn stream(handle: Option<usize>) -> Option<DeviceStream> {
    // SAFETY: by that promise.
    handle.map(|handle| unsafe { DeviceStream::new(handle) })
}

#[pyclass(frozen, module = "tenfuse._native")]
pub(crate) struct Resident(pub DeviceTensor);

#[pymethods]
impl Resident {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.shape().to_vec()
    }

    #[getter]
    fn device(&self) -> &str {
        self.0.device()
    }

    fn to_host(&self, py: Python<'_>) -> PyResult<Output> {
        // SAFETY: the tensor is on a GPU, so this is a fresh copy.
        detached(py, || self.0.to_host()).map(|copy| unsafe { Output::new(copy) })
    }

    fn share(&self, py: Python<'_>, on: Option<usize>) -> PyResult<u64> {
        detached(py, || self.0.share(stream(on)))
    }

    fn capsule<'py>(
        &self,
        py: Python<'py>,
        on: Option<usize>,
        view: View,
    ) -> PyResult<Bound<'py, PyAny>> {
        dlpack::capsule(py, self.0.clone(), self.share(py, on)?, view)
    }

    fn copy_from(&self, py: Python<'_>, source: Source<'_>) -> PyResult<()> {
        let source = match source {
            Source::Device(tensor) => tensor.get().0.clone(),
            Source::Host(given) => borrow(vec![given])?.remove(0).1.into(),
        };
        // SAFETY: the caller has asked for this memory to be overwritten, as with any array.
        detached(py, || unsafe { self.0.copy_from(&source) })
    }
}

#[derive(FromPyObject)]
enum Source<'py> {
    Device(Bound<'py, Resident>),
    Host(Given<'py>),
}

/// The inputs on the host and those on the GPU, any stream, and whether outputs stay on the GPU.
#[derive(FromPyObject)]
pub(crate) struct Placed<'py>(Vec<Given<'py>>, Vec<(String, Py<Resident>)>, Option<usize>, bool);

type Inputs = Vec<(String, DeviceTensor)>;

impl Placed<'_> {
    /// The inputs, and what makes the call's options.
    pub(crate) fn prepare(
        self,
    ) -> PyResult<(Inputs, impl Fn(&RunOptions) -> DeviceOptions + use<>)> {
        let Self(on_host, on_device, on, keeps_outputs) = self;
        let on_host = borrow(on_host)?.into_iter().map(|(name, tensor)| (name, tensor.into()));
        let on_device = on_device.into_iter().map(|(name, tensor)| (name, tensor.get().0.clone()));
        let options = DeviceOptions::new().host_outputs(!keeps_outputs);
        let options = stream(on).into_iter().fold(options, DeviceOptions::stream);
        let with_limits = move |limits: &RunOptions| options.clone().run_options(limits);
        Ok((on_host.chain(on_device).collect(), with_limits))
    }
}

/// An output, wherever it is.
#[derive(IntoPyObject)]
pub(crate) enum Handed {
    Host(Output),
    Device(Resident),
}

/// The outputs of a module on a GPU.
pub(crate) fn hand_over(outputs: Outputs<DeviceTensor>) -> Vec<(String, Handed)> {
    let hand = |tensor: &DeviceTensor| match tensor.as_host() {
        // SAFETY: the memory was allocated for this output, and the only other handle is dropped here.
        Some(copy) => Handed::Host(unsafe { Output::new(copy.clone()) }),
        None => Handed::Device(Resident(tensor.clone())),
    };
    outputs.iter().map(|(name, tensor)| (name.to_owned(), hand(tensor))).collect()
}
