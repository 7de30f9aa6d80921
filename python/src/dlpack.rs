//! DLPack's capsules, for the tensors that NumPy cannot pass on: those on a GPU, and bfloat16.
//!
//! These are the capsules without a version, which every producer and consumer has.

use std::ffi::{CStr, c_void};
use std::{ptr, slice};

use pyo3::ffi;
use pyo3::prelude::*;
use tenfuse::DeviceTensor;

/// A capsule has this name until a consumer takes over its tensor.
const UNUSED: &CStr = c"dltensor";

/// `DLDataType`: the kind of number, its bits and its lanes.
type Type = (u8, u8, u16);

/// `DLManagedTensor`.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
}

fn open(capsule: &Bound<'_, PyAny>) -> PyResult<ptr::NonNull<Managed>> {
    // SAFETY: this checks the object's type and name.
    let managed = unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), UNUSED.as_ptr()) };
    ptr::NonNull::new(managed.cast()).ok_or_else(|| PyErr::fetch(capsule.py()))
}

/// Marks a capsule of bfloat16, which NumPy refuses, as one of uint16. Says whether it was.
#[pyfunction]
pub(crate) fn relabel_bfloat16(capsule: &Bound<'_, PyAny>) -> PyResult<bool> {
    const UNSIGNED: u8 = 1;
    const BFLOAT: u8 = 4;
    // SAFETY: a capsule of that name holds a tensor that was made for its one consumer.
    let tensor = unsafe { open(capsule)?.as_mut() };
    let is_bfloat16 = (tensor.code, tensor.bits) == (BFLOAT, 16);
    if is_bfloat16 {
        tensor.code = UNSIGNED;
    }
    Ok(is_bfloat16)
}

/// The address, the type, the shape and any strides.
type Description = (u64, Type, Vec<i64>, Option<Vec<i64>>);

/// Describes a capsule's tensor. The capsule keeps it, and frees it when it is dropped.
#[pyfunction]
pub(crate) fn describe_capsule(capsule: &Bound<'_, PyAny>) -> PyResult<Description> {
    // SAFETY: as above.
    let tensor = unsafe { open(capsule)?.as_ref() };
    let rank = usize::try_from(tensor.rank).unwrap_or(0);
    // SAFETY: each list that is there has an entry for every axis.
    let list =
        |at: *const i64| (!at.is_null()).then(|| unsafe { slice::from_raw_parts(at, rank) }.into());
    let address = (tensor.data as u64).wrapping_add(tensor.byte_offset);
    let ty = (tensor.code, tensor.bits, tensor.lanes);
    Ok((address, ty, list(tensor.shape).unwrap_or_default(), list(tensor.strides)))
}

/// How a consumer is to see a tensor: its device, its type, its shape and its strides.
pub(crate) type View = ([i32; 2], Type, Vec<i64>, Vec<i64>);

/// What a capsule of ours holds. The consumer sees only the first field.
#[repr(C)]
struct Export {
    managed: Managed,
    _kept: (DeviceTensor, Vec<i64>, Vec<i64>),
}

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: it is the start of an `Export` that `capsule` leaked, and is deleted once.
    drop(unsafe { Box::from_raw(managed.cast::<Export>()) });
}

unsafe extern "C" fn destroy(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule, which still owns its tensor if it has its first name.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}

/// A capsule that keeps `tensor`, which is at `address`, until its consumer is done.
pub(crate) fn capsule(
    py: Python<'_>,
    tensor: DeviceTensor,
    address: u64,
    (device, (code, bits, lanes), shape, strides): View,
) -> PyResult<Bound<'_, PyAny>> {
    let managed = Managed {
        data: address as *mut c_void,
        device,
        rank: shape.len().min(strides.len()) as i32,
        code,
        bits,
        lanes,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
        context: ptr::null_mut(),
        deleter: Some(delete),
    };
    let export = Box::into_raw(Box::new(Export { managed, _kept: (tensor, shape, strides) }));
    // SAFETY: the name is static. The capsule owns the export, unless it could not be made.
    unsafe {
        let made = ffi::PyCapsule_New(export.cast(), UNUSED.as_ptr(), Some(destroy));
        Bound::from_owned_ptr_or_err(py, made).inspect_err(|_| delete(export.cast()))
    }
}
