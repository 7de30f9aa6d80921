//! A loaded program, which any number of threads may call at once.

use std::sync::{Arc, Mutex, PoisonError};

use tenfuse_host::{Sources, StandardFloats};
use tenfuse_ir::program::{Program, Storage};
use tenfuse_ir::{Address, Device, Memory, Result, RunOptions, Tensor, ensure};

use crate::worker::Worker;
use crate::{Carried, Home, Resident, Trace};

/// A program with its kernels compiled and its constants on the device.
pub struct Machine {
    pub(crate) program: Program,
    /// The workers that no call is using. They go first, since their queues may still have work.
    idle: Mutex<Vec<Worker>>,
    pub(crate) constants: Vec<Constant>,
    /// The files that constants lie in.
    pub(crate) sources: Sources,
    /// Last, since workers and memory must go before it.
    pub(crate) home: Arc<Home>,
}

/// A constant where kernels can read it.
pub(crate) enum Constant {
    Shared(Tensor),
    Uploaded(Box<dyn Memory>, usize),
}

impl Constant {
    pub fn address(&self) -> Address {
        match self {
            Self::Shared(tensor) => tensor.bytes().as_ptr() as Address,
            Self::Uploaded(memory, _) => memory.address(),
        }
    }
}

/// One call.
pub struct Request<'a, 'c> {
    /// The inputs, in the program's order. Only one that is carried may be missing.
    pub inputs: &'a [Option<&'a Tensor>],
    /// Its limits.
    pub options: &'a RunOptions,
    /// The values that it takes from the last call and leaves for the next.
    pub carried: Option<&'a mut Carried>,
    /// Where to record what it does.
    pub trace: Option<&'a mut Trace<'c>>,
}

impl Machine {
    /// Loads a program. `device` must have been given its kernels, and `constants` be packed as it
    /// expects.
    ///
    /// # Safety
    /// Kernels index memory unchecked, so the program must be what lowering made of a graph.
    pub unsafe fn new(
        program: Program,
        device: Box<dyn Device>,
        constants: &[Tensor],
    ) -> Result<Self> {
        program.verify()?;
        let mut buffers = program.functions.iter().flat_map(|function| function.buffers.values());
        let missing =
            buffers.any(|b| matches!(b.storage, Storage::Constant(n) if n >= constants.len()));
        ensure!(!missing, Internal, "a constant is missing");
        let mut queue = device.queue()?;
        let resident = constants.iter().map(|tensor| {
            if device.is_host() {
                return Ok(Constant::Shared(tensor.clone()));
            }
            let memory = device.allocate(tensor.bytes().len()).map_err(|e| e.at("the weights"))?;
            // SAFETY: the memory was just allocated with this length.
            unsafe { queue.write(memory.address(), tensor.bytes()) }?;
            Ok(Constant::Uploaded(memory, tensor.bytes().len()))
        });
        let shared = constants.iter().filter(|_| device.is_host());
        let sources = Sources::of(shared.map(Tensor::bytes));
        let constants = resident.collect::<Result<_>>()?;
        queue.finish()?;
        // A queue keeps the memory that it staged copies in, of which weights need far more than calls.
        let queue = if device.is_host() { queue } else { device.queue()? };
        Ok(Self {
            idle: Mutex::new(vec![Worker::new(&program, queue)]),
            program,
            constants,
            sources,
            home: Home::new(device),
        })
    }

    /// The program.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The device.
    pub fn device(&self) -> &dyn Device {
        self.home.device()
    }

    /// The same, for tensors that stay on it.
    pub fn home(&self) -> &Arc<Home> {
        &self.home
    }

    /// The bytes that a constant takes on the device, after any packing.
    pub fn constant_bytes(&self, position: usize) -> usize {
        match &self.constants[position] {
            Constant::Shared(tensor) => tensor.bytes().len(),
            Constant::Uploaded(_, bytes) => *bytes,
        }
    }

    /// The bytes that all constants take on the device.
    pub fn weight_bytes(&self) -> usize {
        (0..self.constants.len()).map(|position| self.constant_bytes(position)).sum()
    }

    /// Runs the program. An output is missing if it is carried.
    pub fn run(&self, request: Request<'_, '_>) -> Result<Vec<Option<Tensor>>> {
        self.run_resident(request, &mut Resident::default())
    }

    /// As [`Machine::run`], for a device that is not the host. The inputs in `resident`, which must be
    /// on this device, are missing from the request, and the outputs there from the result.
    pub fn run_resident(
        &self,
        request: Request<'_, '_>,
        resident: &mut Resident<'_>,
    ) -> Result<Vec<Option<Tensor>>> {
        let _floats = StandardFloats::enter();
        self.with_worker(|worker| worker.call(self, request, resident))
    }

    /// Frees the memory of the workers that no call is using.
    pub fn release_memory(&self) {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }

    pub(crate) fn with_worker<T>(&self, work: impl FnOnce(&mut Worker) -> Result<T>) -> Result<T> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let reused = idle().pop();
        let mut worker = match reused {
            Some(worker) => worker,
            None => Worker::new(&self.program, self.device().queue()?),
        };
        let result = work(&mut worker);
        idle().push(worker);
        result
    }
}
