//! Sharing memory with NumPy.
//!
//! It goes by NumPy's `__array_struct__`, since the stable ABI of Python 3.10 has no buffer protocol.

use std::ffi::{c_char, c_int, c_void};
use std::{ptr, slice};

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use pyo3::{ffi, intern};
use tenfuse::{DType, Error, ErrorKind, Tensor};

use crate::errors::exception;

/// An input as the package prepares it: a name, an element type, a shape and a row-major array.
pub(crate) type Given<'py> = (String, String, Vec<usize>, Bound<'py, PyAny>);

/// NumPy's `PyArrayInterface`.
#[repr(C)]
struct Interface {
    /// Always 2.
    two: c_int,
    rank: c_int,
    kind: c_char,
    element_bytes: c_int,
    flags: c_int,
    shape: *const isize,
    strides: *const isize,
    data: *mut u8,
    description: *mut c_void,
}

const ROW_MAJOR: c_int = 0x1;
/// It is also aligned, in the machine's byte order, and writable.
const PLAIN: c_int = ROW_MAJOR | 0x100 | 0x200 | 0x400;

/// The memory of an array, which is not freed while this lives.
struct Borrowed {
    start: *const u8,
    len: usize,
    capsule: Option<Py<PyAny>>,
}

// SAFETY: the memory is only read.
unsafe impl Send for Borrowed {}

impl Borrowed {
    fn new(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let capsule = array.getattr(intern!(array.py(), "__array_struct__"))?;
        // SAFETY: this checks that it is a capsule, which by NumPy's protocol holds an interface.
        let about = unsafe {
            ffi::PyCapsule_GetPointer(capsule.as_ptr(), ptr::null()).cast::<Interface>().as_ref()
        };
        let about = about.ok_or_else(|| PyErr::fetch(array.py()))?;
        if about.two != 2 || about.flags & ROW_MAJOR == 0 {
            return Err(PyBufferError::new_err("the array is not row-major"));
        }
        // SAFETY: the shape has a size for each axis.
        let sizes = (0..about.rank as usize).map(|axis| unsafe { about.shape.add(axis).read() });
        let len = sizes.product::<isize>() as usize * about.element_bytes as usize;
        Ok(Self { start: about.data, len, capsule: Some(capsule.unbind()) })
    }
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        match self.len {
            0 => &[],
            // SAFETY: the capsule keeps an array of that many bytes, and a caller must not write
            // to an input during a call.
            len => unsafe { slice::from_raw_parts(self.start, len) },
        }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        // Without the interpreter, the array would be kept until the next call into this module.
        Python::attach(|_| self.capsule = None);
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

    /// The bytes, as one axis. An array that NumPy makes of them keeps this object.
    #[getter]
    fn __array_struct__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        /// The interface, and the length that it points to.
        #[repr(C)]
        struct Export(Interface, isize);
        unsafe extern "C" fn destroy(capsule: *mut ffi::PyObject) {
            // SAFETY: the capsule owns the export that it was made with.
            drop(unsafe {
                Box::from_raw(ffi::PyCapsule_GetPointer(capsule, ptr::null()).cast::<Export>())
            });
        }
        let bytes = self.0.bytes();
        let interface = Interface {
            two: 2,
            rank: 1,
            kind: b'u' as c_char,
            element_bytes: 1,
            flags: PLAIN,
            shape: ptr::null(),
            strides: ptr::null(),
            // `new` requires that the memory may be written.
            data: bytes.as_ptr().cast_mut(),
            description: ptr::null_mut(),
        };
        let export = Box::into_raw(Box::new(Export(interface, bytes.len().cast_signed())));
        // SAFETY: the export does not move, and the capsule owns it unless it could not be made.
        unsafe {
            (*export).0.shape = &raw const (*export).1;
            let made = ffi::PyCapsule_New(export.cast(), ptr::null(), Some(destroy));
            Bound::from_owned_ptr_or_err(py, made).inspect_err(|_| drop(Box::from_raw(export)))
        }
    }
}
