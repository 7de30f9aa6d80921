//! The state of one running call, and the loop that executes instructions.

use std::time::{Duration, Instant};

use cranelift_entity::SecondaryMap;
use smallvec::SmallVec;
use tenfuse_ir::kernel::Expr;
use tenfuse_ir::program::{
    Action, BufferId, Call, Instr, Program, Routine, SizeReg, Slot, Storage,
};
use tenfuse_ir::{
    Address, Bindings, Error, Fault, HostBuffer, Launch, Queue, Result, Tensor, TensorType, error,
    index_out_of_range,
};

use crate::machine::Machine;
use crate::memory::{ALIGNMENT, Lease, Recycler, Region};
use crate::routines;

/// Registers and memory for one call at a time. It is reused, so a call allocates only its outputs.
pub(crate) struct Frame {
    queue: Box<dyn Queue>,
    bindings: Bindings,
    sizes: SecondaryMap<SizeReg, i64>,
    addresses: SecondaryMap<BufferId, Address>,
    arena: Region,
    /// The input and result buffers.
    ports: Vec<PortMemory>,
    port_of: SecondaryMap<BufferId, usize>,
    buffer_arguments: Vec<Address>,
    size_arguments: Vec<i64>,
}

/// The memory of an input or a result.
struct PortMemory {
    buffer: BufferId,
    /// Its copy on a device that does not share the host's memory.
    staging: Region,
    recycler: Recycler,
    /// A result's host memory, from its allocation until the call returns it.
    lease: Option<Lease>,
    /// The first output that a result was returned as in this call.
    returned_as: usize,
}

impl Frame {
    pub fn new(
        program: &Program,
        constants: &SecondaryMap<BufferId, Address>,
        queue: Box<dyn Queue>,
    ) -> Self {
        let (mut ports, mut port_of) = (Vec::new(), SecondaryMap::new());
        for (id, buffer) in &program.buffers {
            if matches!(buffer.storage, Storage::Input(_) | Storage::Result) {
                port_of[id] = ports.len();
                let (staging, recycler) = Default::default();
                ports.push(PortMemory {
                    buffer: id,
                    staging,
                    recycler,
                    lease: None,
                    returned_as: 0,
                });
            }
        }
        Self {
            queue,
            bindings: Bindings::default(),
            sizes: SecondaryMap::new(),
            addresses: constants.clone(),
            arena: Region::default(),
            ports,
            port_of,
            buffer_arguments: Vec::new(),
            size_arguments: Vec::new(),
        }
    }

    pub fn call(
        &mut self,
        machine: &Machine,
        inputs: &[Tensor],
        times: Option<&mut Vec<Duration>>,
    ) -> Result<Vec<Tensor>> {
        let executed = self.execute(machine, inputs, times);
        // Even after an error, queued work must end before its memory is reused.
        let fault = self.queue.finish();
        let outputs = match (executed, fault) {
            (_, Ok(Some(fault))) => Err(self.explain(&machine.program, fault)),
            (Err(error), _) | (_, Err(error)) => Err(error),
            (Ok(()), Ok(None)) => self.collect(machine),
        };
        self.ports.iter_mut().for_each(|port| port.lease = None);
        outputs
    }

    fn execute(
        &mut self,
        machine: &Machine,
        inputs: &[Tensor],
        mut times: Option<&mut Vec<Duration>>,
    ) -> Result<()> {
        self.bindings.bind(&machine.program.inputs, inputs)?;
        self.place_inputs(machine, inputs)?;
        for (instr, tag) in machine.program.code.iter().zip(0..) {
            let start = times.is_some().then(Instant::now);
            self.step(machine, instr, tag)?;
            if let Some((times, start)) = times.as_mut().zip(start) {
                times.push(start.elapsed());
            }
        }
        Ok(())
    }

    fn place_inputs(&mut self, machine: &Machine, inputs: &[Tensor]) -> Result<()> {
        for port in &mut self.ports {
            let Storage::Input(position) = machine.program.buffers[port.buffer].storage else {
                continue;
            };
            let bytes = inputs[position].bytes();
            self.addresses[port.buffer] = if machine.device.is_host() {
                bytes.as_ptr() as Address
            } else {
                let name = &machine.program.inputs[position].name;
                let address = port.staging.reserve(&*machine.device, bytes.len());
                let address = address.map_err(|error| error.at(format_args!("input '{name}'")))?;
                // SAFETY: that many bytes were just reserved there.
                unsafe { self.queue.write(address, bytes) }?;
                address
            };
        }
        Ok(())
    }

    fn step(&mut self, machine: &Machine, instr: &Instr, tag: u32) -> Result<()> {
        let program = &machine.program;
        let done = match &instr.action {
            Action::Check(guards) => {
                return guards.iter().try_for_each(|g| self.bindings.check(g, &program.inputs));
            }
            Action::Evaluate(regs) => regs.iter().try_for_each(|&reg| {
                self.sizes[reg] = self.bindings.evaluate(&program.sizes[reg])?;
                Ok(())
            }),
            Action::Reserve(slots) => self.reserve(machine, slots),
            Action::Allocate(buffer, bytes) => self.allocate(machine, *buffer, *bytes),
            Action::Launch(call) => self.launch(call, tag),
            Action::Host { routine, input, output } => {
                self.host(program, *routine, *input, *output)
            }
        };
        done.map_err(|error| error.at(&instr.origin))
    }

    fn bytes(&self, reg: SizeReg) -> Result<usize> {
        let bytes = self.sizes[reg];
        bytes.try_into().map_err(|_| error!(Internal, "a buffer has {bytes} bytes"))
    }

    fn reserve(&mut self, machine: &Machine, slots: &[Slot]) -> Result<()> {
        let mut total: usize = 0;
        for slot in slots {
            let mut largest = 0;
            for &(buffer, bytes) in slot {
                self.addresses[buffer] = total as Address;
                largest = largest.max(self.bytes(bytes)?);
            }
            total = total.saturating_add(largest.next_multiple_of(ALIGNMENT));
        }
        let start = self.arena.reserve(&*machine.device, total)?;
        slots.iter().flatten().for_each(|&(buffer, _)| self.addresses[buffer] += start);
        Ok(())
    }

    fn allocate(&mut self, machine: &Machine, buffer: BufferId, bytes: SizeReg) -> Result<()> {
        let bytes = self.bytes(bytes)?;
        let port = &mut self.ports[self.port_of[buffer]];
        let on_host = port.lease.insert(port.recycler.lease(bytes)?).address();
        let device = &*machine.device;
        self.addresses[buffer] =
            if device.is_host() { on_host } else { port.staging.reserve(device, bytes)? };
        Ok(())
    }

    fn launch(&mut self, call: &Call, tag: u32) -> Result<()> {
        self.buffer_arguments.clear();
        self.buffer_arguments.extend(call.buffers.iter().map(|&buffer| self.addresses[buffer]));
        self.size_arguments.clear();
        self.size_arguments.extend(call.sizes.iter().map(|&reg| self.sizes[reg]));
        let launch = Launch::new(call.kernel, &self.buffer_arguments, &self.size_arguments, tag);
        // SAFETY: the verified program gave each buffer the size of its type, the guards hold, and
        // lowering indexes within those types. `call` finishes the queue before any memory goes.
        unsafe { self.queue.launch(launch) }
    }

    fn host(
        &mut self,
        program: &Program,
        routine: Routine,
        input: BufferId,
        output: BufferId,
    ) -> Result<()> {
        let (dtype, result) = (program.buffers[input].ty.dtype, &program.buffers[output].ty);
        let shape = self.shape(result)?;
        let mut operand = HostBuffer::zeroed(Tensor::bytes_needed(dtype, &shape)?)?;
        let mut written = HostBuffer::zeroed(Tensor::bytes_needed(result.dtype, &shape)?)?;
        // SAFETY: the input has as many elements as the result, and its buffer holds them.
        unsafe { self.queue.read(operand.as_mut(), self.addresses[input]) }?;
        routines::run(routine, dtype, &shape, operand.as_ref(), written.as_mut());
        // SAFETY: the output's buffer has the size of its type.
        unsafe { self.queue.write(self.addresses[output], written.as_ref()) }
    }

    fn shape(&self, ty: &TensorType) -> Result<SmallVec<[usize; 6]>> {
        ty.shape.iter().map(|size| self.bindings.count(size)).collect()
    }

    fn collect(&mut self, machine: &Machine) -> Result<Vec<Tensor>> {
        let program = &machine.program;
        let mut outputs: Vec<Tensor> = Vec::with_capacity(program.outputs.len());
        for (output, &buffer) in program.outputs.iter().zip(&program.results) {
            let shape = self.shape(&output.ty)?;
            let port = &mut self.ports[self.port_of[buffer]];
            let Some(mut lease) = port.lease.take() else {
                outputs.push(outputs[port.returned_as].reshape(&shape)?);
                continue;
            };
            if !machine.device.is_host() {
                // SAFETY: the lease and the staging memory were given the same size.
                unsafe { self.queue.read(lease.bytes_mut(), self.addresses[buffer]) }?;
            }
            port.returned_as = outputs.len();
            outputs.push(Tensor::from_owner(output.ty.dtype, &shape, lease)?);
        }
        Ok(outputs)
    }

    fn explain(&self, program: &Program, fault: Fault) -> Error {
        let explained = || {
            let Action::Launch(call) = &program.code.get(fault.tag as usize)?.action else {
                return None;
            };
            let (_, origin) = call.checks.iter().find(|(reg, _)| *reg == fault.check)?;
            let Expr::Check { extent, .. } = &program.kernels[call.kernel].body[fault.check].expr
            else {
                return None;
            };
            let sizes: Vec<i64> = call.sizes.iter().map(|&reg| self.sizes[reg]).collect();
            Some(index_out_of_range(origin, fault.index, extent.evaluate_params(&sizes)?))
        };
        explained().unwrap_or_else(|| error!(Internal, "the device reported {fault:?}"))
    }
}
