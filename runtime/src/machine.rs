//! A loaded program, which any number of threads may call at once.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use cranelift_entity::SecondaryMap;
use tenfuse_ir::program::{BufferId, Program, Storage};
use tenfuse_ir::{Address, Device, Memory, Result, Tensor, ensure};

use crate::frame::Frame;

/// A program with its kernels compiled and its constants on the device.
pub struct Machine {
    pub(crate) program: Program,
    /// The address of each constant buffer; 0 for the others.
    pub(crate) constants: SecondaryMap<BufferId, Address>,
    /// The frames that no call is using.
    idle: Mutex<Vec<Frame>>,
    _resident: Resident,
    /// Last, since frames and memory must go before it.
    pub(crate) device: Box<dyn Device>,
}

/// What keeps the constants' addresses valid.
#[derive(Default)]
struct Resident {
    shared: Vec<Tensor>,
    uploaded: Vec<Box<dyn Memory>>,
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
        let (mut addresses, mut resident) = (SecondaryMap::new(), Resident::default());
        let mut queue = device.queue()?;
        for (id, buffer) in &program.buffers {
            let Storage::Constant(position) = buffer.storage else { continue };
            ensure!(position < constants.len(), Internal, "constant {position} is missing");
            let bytes = constants[position].bytes();
            if device.is_host() {
                addresses[id] = bytes.as_ptr() as Address;
                resident.shared.push(constants[position].clone());
            } else {
                let memory =
                    device.allocate(bytes.len()).map_err(|error| error.at("the weights"))?;
                addresses[id] = memory.address();
                resident.uploaded.push(memory);
                // SAFETY: the memory was just allocated with this length.
                unsafe { queue.write(addresses[id], bytes) }?;
            }
        }
        queue.finish()?;
        let idle = Mutex::new(vec![Frame::new(&program, &addresses, queue)]);
        Ok(Self { program, constants: addresses, idle, _resident: resident, device })
    }

    /// The program.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The name of the device.
    pub fn device_name(&self) -> &str {
        self.device.name()
    }

    /// Runs the program on inputs in the order of [`Program::inputs`].
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.with_frame(|frame| frame.call(self, inputs, None))
    }

    /// Runs the program, and gives the time of each instruction.
    pub fn time(&self, inputs: &[Tensor]) -> Result<Vec<Duration>> {
        let mut times = Vec::new();
        self.with_frame(|frame| frame.call(self, inputs, Some(&mut times)))?;
        Ok(times)
    }

    fn with_frame<T>(&self, call: impl FnOnce(&mut Frame) -> Result<T>) -> Result<T> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let reused = idle().pop();
        let mut frame = match reused {
            Some(frame) => frame,
            None => Frame::new(&self.program, &self.constants, self.device.queue()?),
        };
        let result = call(&mut frame);
        idle().push(frame);
        result
    }
}
