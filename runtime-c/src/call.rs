//! The inputs and outputs of one run at a time.

use std::ffi::CStr;

use tenfuse_ir::{Port, Tensor};

use crate::model::Handle;
use crate::pointer;
use crate::status::{Failure, Result, failure, require};
use crate::types::{TensorView, dtype_code, dtype_of};

/// `tenfuse_call`.
pub struct Call {
    /// These view the caller's memory, and so are kept for one run only.
    inputs: Vec<Option<Tensor>>,
    /// Each with its shape as C reads it. There are none unless the last run succeeded.
    outputs: Vec<(Tensor, Vec<i64>)>,
    model: Handle,
}

impl Call {
    pub fn new(model: Handle) -> Self {
        Self { inputs: vec![None; model.inputs.count()], outputs: Vec::new(), model }
    }

    /// # Safety
    /// The view's pointers must be valid, and its data must not change until the next run returns.
    pub unsafe fn set_input(&mut self, name: &CStr, view: &TensorView) -> Result<()> {
        let position = self.model.inputs.position(name)?;
        let port = &self.model.input_ports()[position];
        // A caller who ignores a refusal must not get results for an earlier value.
        self.inputs[position] = None;
        // SAFETY: the contracts are the same.
        let tensor = unsafe { borrow(view, port) }.map_err(|Failure { status, message }| Failure {
            status,
            message: format!("input '{}': {message}", port.name),
        });
        self.inputs[position] = Some(tensor?);
        Ok(())
    }

    pub fn run(&mut self) -> Result<()> {
        // An input may view one of these, so they last until the run is over.
        let _previous = std::mem::take(&mut self.outputs);
        let inputs: Vec<_> = self.inputs.iter_mut().map(Option::take).collect();
        let with_shape = |tensor: Tensor| {
            let shape = tensor.shape().iter().map(|&size| size as i64).collect();
            (tensor, shape)
        };
        self.outputs = self.model.run(&inputs)?.into_iter().map(with_shape).collect();
        Ok(())
    }

    pub fn output(&self, name: &CStr) -> Result<TensorView> {
        let (tensor, shape) =
            self.outputs.get(self.model.outputs.position(name)?).ok_or_else(|| {
                failure!(
                    Argument,
                    "the call has no outputs: it has not run, or its last run failed"
                )
            })?;
        Ok(TensorView {
            struct_size: size_of::<TensorView>(),
            dtype: dtype_code(tensor.dtype())?,
            rank: shape.len(),
            shape: shape.as_ptr(),
            data: tensor.bytes().as_ptr().cast(),
            bytes: tensor.bytes().len(),
        })
    }
}

/// Checks a view, and makes a tensor of its data. The sizes are checked together by the run.
///
/// # Safety
/// The view's pointers must be valid for as long as the tensor is read.
unsafe fn borrow(view: &TensorView, Port { ty, .. }: &Port) -> Result<Tensor> {
    let (dtype, rank, bytes) = (dtype_of(view.dtype)?, view.rank, view.bytes);
    // The rank comes first, since it says how much of the caller's memory to read.
    let fits = dtype == ty.dtype && rank == ty.rank();
    require!(fits, Input, "it must be {ty}, not {dtype} of rank {rank}");
    // SAFETY: the caller's promise.
    let sizes = unsafe { pointer::slice(view.shape, rank, "shape") }?;
    let shape: Option<Vec<usize>> = sizes.iter().map(|&size| size.try_into().ok()).collect();
    let shape = shape.ok_or_else(|| failure!(Input, "the shape {sizes:?} has a negative size"))?;
    let needed = Tensor::bytes_needed(dtype, &shape).map_err(|error| failure!(Input, "{error}"))?;
    require!(bytes == needed, Input, "{dtype}{shape:?} needs {needed} bytes, not {bytes}");
    let aligned = bytes == 0 || view.data.addr().is_multiple_of(dtype.bytes());
    require!(aligned, Argument, "data is not aligned to {} bytes", dtype.bytes());
    // SAFETY: the caller's promise.
    let data: &'static [u8] = unsafe { pointer::slice(view.data.cast(), bytes, "data") }?;
    Ok(Tensor::from_owner(dtype, &shape, data)?)
}
