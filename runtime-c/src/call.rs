//! The inputs and outputs of one run at a time.

use std::ffi::CStr;

use tenfuse_ir::{Port, Tensor};
use tenfuse_runtime::Carried;

use crate::model::Handle;
use crate::pointer;
use crate::status::{Failure, Result, failure, require};
use crate::types::{TensorView, dtype_code, dtype_of};

/// `tenfuse_call`.
pub struct Call {
    /// These view the caller's memory, and so are kept for one run only.
    inputs: Vec<Option<Tensor>>,
    /// There are none unless the last run succeeded, and one that is carried is missing.
    outputs: Vec<Option<Viewed>>,
    /// The positions of each output that is carried, and of the input that it feeds.
    pairs: Vec<(usize, usize)>,
    /// The copies of carried values that have been asked for since the last run, by input.
    copies: Vec<Option<Viewed>>,
    /// It is made by the first run that needs it, and must go before the model.
    carried: Option<Carried>,
    model: Handle,
}

/// A tensor, with its shape as C reads it.
struct Viewed(Tensor, Vec<i64>);

impl Viewed {
    fn new(tensor: Tensor) -> Self {
        let shape = tensor.shape().iter().map(|&size| size as i64).collect();
        Self(tensor, shape)
    }

    fn view(&self) -> Result<TensorView> {
        let Self(tensor, shape) = self;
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

impl Call {
    pub fn new(model: Handle) -> Self {
        let (outputs, pairs, copies, carried) = Default::default();
        Self { inputs: vec![None; model.inputs.count()], outputs, pairs, copies, carried, model }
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
        let _previous = [&mut self.outputs, &mut self.copies].map(std::mem::take);
        let inputs: Vec<_> = self.inputs.iter_mut().map(Option::take).collect();
        if self.carried.is_none() && !self.pairs.is_empty() {
            self.carried = Some(Carried::new(self.model.machine(), &self.pairs));
        }
        let outputs = self.model.run(&inputs, self.carried.as_mut())?;
        self.outputs = outputs.into_iter().map(|output| output.map(Viewed::new)).collect();
        Ok(())
    }

    pub fn output(&self, name: &CStr) -> Result<TensorView> {
        let output = self.outputs.get(self.model.outputs.position(name)?).ok_or_else(|| {
            failure!(Argument, "the call has no outputs: it has not run, or its last run failed")
        })?;
        let advice = "read the input that it feeds with tenfuse_call_carried";
        output
            .as_ref()
            .ok_or_else(|| failure!(Input, "output {name:?} is carried; {advice}"))?
            .view()
    }

    pub fn carry(&mut self, output: &CStr, input: &CStr) -> Result<()> {
        require!(
            self.carried.is_none(),
            Argument,
            "the call has carried values already; reset it first"
        );
        let pair = (self.model.outputs.position(output)?, self.model.inputs.position(input)?);
        let is_new = self.pairs.iter().all(|own| own.0 != pair.0 && own.1 != pair.1);
        require!(is_new, Input, "output {output:?} or input {input:?} is carried twice");
        let main = self.model.machine().program().main();
        let (from, to) = (&main.outputs[pair.0].ty, &main.inputs[pair.1].ty);
        require!(
            Carried::fits(from, to),
            Input,
            "output {output:?} is {from}, but input {input:?} is {to}"
        );
        self.pairs.push(pair);
        Ok(())
    }

    pub fn carried(&mut self, input: &CStr) -> Result<TensorView> {
        let position = self.model.inputs.position(input)?;
        self.copies.resize_with(self.inputs.len(), || None);
        if let (None, Some(carried)) = (&self.copies[position], &self.carried) {
            // SAFETY: the values were made by this model's machine.
            let value = unsafe { carried.download(self.model.machine(), position) }?;
            self.copies[position] = value.map(Viewed::new);
        }
        let copy = self.copies[position].as_ref().filter(|_| self.carried.is_some());
        copy.ok_or_else(|| failure!(Input, "no value is being carried for input {input:?}"))?.view()
    }

    pub fn reset(&mut self) {
        self.carried = None;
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
