//! Calls whose inputs and outputs stay on the device.

use std::any::Any;
use std::cell::OnceCell;

use tenfuse_ir::{
    Address, DType, DeviceStream, ErrorKind, Result, RunOptions, Tensor, bail, ensure,
};
use tenfuse_runtime::{Carried, DeviceTensor, Request, Resident};

use crate::{Module, Outputs};

/// How to make a call on [`DeviceTensor`]s. By default it waits for its work, and leaves its outputs
/// on the module's device.
#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    pub(crate) run: RunOptions,
    stream: Option<DeviceStream>,
    host_outputs: bool,
}

impl DeviceOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the call a way to be cancelled, or limits.
    #[must_use]
    pub fn run_options(self, run: &RunOptions) -> Self {
        Self { run: run.clone(), ..self }
    }

    /// Puts the work on another library's stream, after what that has been given. The call then
    /// returns without waiting, unless it must check indices or read a value. The memory of a
    /// [borrowed](Module::borrow) input must stay as it is until the stream has passed the call.
    #[must_use]
    pub fn stream(self, stream: DeviceStream) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// Copies the outputs to the host.
    #[must_use]
    pub fn host_outputs(self, host_outputs: bool) -> Self {
        Self { host_outputs, ..self }
    }
}

impl Module {
    /// As [`Module::run`], for tensors that may be in the device's memory. Those on the host are
    /// copied there, and one on any other device is an error.
    pub fn run_on_device(
        &self,
        inputs: &[(impl AsRef<str>, DeviceTensor)],
        options: &DeviceOptions,
    ) -> Result<Outputs<DeviceTensor>> {
        match self.run_resident(inputs, options, None)? {
            Some(outputs) => Ok(outputs),
            None => self.by_way_of_host(inputs, options, |x| self.run_with(x, &options.run)),
        }
    }

    /// Copies a tensor to the module's device, unless that is the host.
    pub fn upload(&self, tensor: &Tensor) -> Result<DeviceTensor> {
        self.home().map_or_else(|| Ok(tensor.clone().into()), |home| home.upload(tensor))
    }

    /// Waits for all the work on the module's GPU, other libraries' included.
    #[doc(hidden)]
    pub fn synchronize(&self) -> Result<()> {
        self.home().map_or(Ok(()), |home| home.device().synchronize())
    }

    /// Views memory that another library has on the module's GPU. Calls that read it wait for what
    /// `stream` has been given by then. Memory on any other device is an error.
    ///
    /// # Safety
    /// The elements must be at `address`, in row-major order, until `owner` is dropped. A call that
    /// was given a [stream](DeviceOptions::stream) may read them later still, until that stream has
    /// passed it.
    pub unsafe fn borrow(
        &self,
        address: Address,
        dtype: DType,
        shape: &[usize],
        stream: Option<DeviceStream>,
        owner: impl Any + Send + Sync,
    ) -> Result<DeviceTensor> {
        let Some(home) = self.home() else {
            bail!(Input, "the tensor is on a GPU, but the module runs on {}", self.device());
        };
        // SAFETY: the contracts are the same.
        unsafe { home.borrow(address, (dtype, shape), stream, Box::new(owner)) }
    }

    fn check_place(&self, name: &str, tensor: &DeviceTensor) -> Result<()> {
        let (theirs, own) = (tensor.device(), self.device());
        let fits = tensor.as_host().is_some() || theirs == own;
        ensure!(fits, Input, "input '{name}' is on {theirs}, but the module runs on {own}");
        Ok(())
    }

    /// Makes the call on this module's own program, unless it is the host's or a variant may have to
    /// serve the call.
    pub(crate) fn run_resident(
        &self,
        inputs: &[(impl AsRef<str>, DeviceTensor)],
        options: &DeviceOptions,
        carried: Option<&mut Carried>,
    ) -> Result<Option<Outputs<DeviceTensor>>> {
        let (mut on_host, mut on_device) = (Vec::new(), vec![None; self.inputs().len()]);
        let mut given = vec![false; self.inputs().len()];
        for (name, tensor) in inputs {
            let (name, position) = (name.as_ref(), self.input_position(name.as_ref())?);
            let is_repeated = std::mem::replace(&mut given[position], true);
            ensure!(!is_repeated, Input, "input '{name}' is given twice");
            self.check_place(name, tensor)?;
            match tensor.as_host() {
                Some(tensor) => on_host.push((name, tensor.clone())),
                None => on_device[position] = Some(tensor),
            }
        }
        let Some(machine) = self.machine().filter(|_| !self.runs_on_host()) else {
            return Ok(None);
        };
        let draw = OnceCell::new();
        let is_held = |at: usize| given[at] || carried.as_ref().is_some_and(|x| x.holds(at));
        let on_host = self.arrange(&on_host, &draw, is_held)?;
        let request = Request { inputs: &on_host, options: &options.run, carried, trace: None };
        let (keeps_outputs, stream) = (!options.host_outputs, options.stream);
        let mut resident = Resident { inputs: &on_device, keeps_outputs, stream, outputs: vec![] };
        match self.guard(|| machine.run_resident(request, &mut resident)) {
            Ok(_) if keeps_outputs => Ok(Some(self.named(resident.outputs))),
            Ok(copied) => self.named(copied).try_map(|tensor| Ok(tensor.into())).map(Some),
            Err(error) if error.kind() == ErrorKind::Input && self.graph().source().is_some() => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Makes a call on copies in the host's memory, where variants are chosen by the inputs' values.
    pub(crate) fn by_way_of_host<'a>(
        &self,
        inputs: &'a [(impl AsRef<str>, DeviceTensor)],
        options: &DeviceOptions,
        run: impl FnOnce(&[(&'a str, Tensor)]) -> Result<Outputs>,
    ) -> Result<Outputs<DeviceTensor>> {
        if let Some(home) = self.home().filter(|_| options.stream.is_some()) {
            home.wait_for(options.stream)?;
        }
        let copies = inputs.iter().map(|(name, tensor)| {
            self.check_place(name.as_ref(), tensor)?;
            Ok((name.as_ref(), tensor.to_host()?))
        });
        let place = |x: Tensor| if options.host_outputs { Ok(x.into()) } else { self.upload(&x) };
        run(&copies.collect::<Result<Vec<_>>>()?)?.try_map(place)
    }
}
