//! Sharing memory with NumPy.

use std::ffi::c_int;
use std::{mem, slice};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tenfuse::{DType, Error, ErrorKind, Tensor};

use crate::errors::exception;

/// An input as the package prepares it: a name, an element type, a shape and a row-major array.
pub(crate) type Given<'py> = (String, String, Vec<usize>, Bound<'py, PyAny>);

/// The memory of a Python object, which can neither move nor be freed while this lives.
struct Borrowed(Box<ffi::Py_buffer>);

// SAFETY: the memory is only read, and the view is released with the interpreter attached.
unsafe impl Send for Borrowed {}

impl Borrowed {
    fn new(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        // SAFETY: zeros are a valid `Py_buffer`.
        let mut view: Box<ffi::Py_buffer> = Box::new(unsafe { mem::zeroed() });
        // SAFETY: both pointers are valid. A simple request gets contiguous bytes or fails, and
        // asks for no format, which bfloat16 lacks.
        match unsafe { ffi::PyObject_GetBuffer(array.as_ptr(), &raw mut *view, ffi::PyBUF_SIMPLE) }
        {
            0 => Ok(Self(view)),
            _ => Err(PyErr::fetch(array.py())),
        }
    }
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        match self.0.len.unsigned_abs() {
            0 => &[],
            // SAFETY: the view holds that many bytes, and a caller must not write to an input
            // during a call.
            len => unsafe { slice::from_raw_parts(self.0.buf.cast(), len) },
        }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        // SAFETY: the view was filled, and is released once.
        Python::attach(|_| unsafe { ffi::PyBuffer_Release(&raw mut *self.0) });
    }
}

pub(crate) fn named_type(name: &str) -> tenfuse::Result<DType> {
    let unknown = || Error::new(ErrorKind::Input, format!("no element type is named {name}"));
    DType::from_name(name).ok_or_else(unknown)
}

/// Views the inputs of a call as tensors.
pub(crate) fn borrow(given: Vec<Given<'_>>) -> PyResult<Vec<(String, Tensor)>> {
    let view = |(name, dtype, shape, array): Given<'_>| {
        let bytes = Borrowed::new(&array)?;
        let tensor = named_type(&dtype).and_then(|dtype| Tensor::from_owner(dtype, &shape, bytes));
        Ok((name, tensor.map_err(|error| exception(array.py(), &error))?))
    };
    given.into_iter().map(view).collect()
}

/// A copy as a `bytes` object. PyO3's own conversion panics if there is no room for one.
pub(crate) fn python_bytes<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    let made = PyBytes::new_with(py, bytes.len(), |room| {
        room.copy_from_slice(bytes);
        Ok(())
    });
    let refusal = format!("cannot allocate {} bytes of memory", bytes.len());
    made.map_err(|_| exception(py, &Error::new(ErrorKind::Memory, refusal)))
}

/// A result, which lends its memory for writing.
#[pyclass(frozen, module = "tenfuse._native")]
pub(crate) struct Output(Tensor);

impl Output {
    /// # Safety
    ///
    /// The tensor's memory must be writable, and nothing else may read it while this lives.
    pub(crate) unsafe fn new(tensor: Tensor) -> Self {
        Self(tensor)
    }
}

#[pymethods]
impl Output {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.shape().to_vec()
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = this.get().0.bytes();
        let (start, len) = (bytes.as_ptr().cast_mut().cast(), bytes.len().cast_signed());
        // SAFETY: Python gives a valid view, which keeps `this` and so the memory alive. `new`
        // requires that the memory may be written.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
