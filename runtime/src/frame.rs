//! The registers and memory of one running function, and the instructions that need nothing else.

use std::time::Duration;

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tenfuse_host::HostBuffer;
use tenfuse_ir::program::{
    Action, BufferId, Call, Dense, Function, Routine, SizeReg, Slot, Storage,
};
use tenfuse_ir::{Address, Bindings, DType, Result, Tensor, TensorType, error};

use crate::context::{Context, Site};
use crate::machine::Machine;
use crate::memory::{ALIGNMENT, Region, SMALL};
use crate::routines;

pub(crate) type Shape = SmallVec<[usize; 6]>;

/// The region that holds a value which nothing else needs: a frame's depth, and a buffer there.
pub(crate) type Owner = (usize, BufferId);

/// A dense tensor in device memory.
#[derive(Clone)]
pub(crate) struct Argument {
    pub address: Address,
    pub dtype: DType,
    pub shape: Shape,
    /// Where its memory is, if a callee may adopt that.
    pub owner: Option<Owner>,
}

impl Argument {
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bytes()
    }
}

/// A function's state. Frames are reused, with their memory.
pub(crate) struct Frame {
    /// The function, and the instruction that it is at.
    pub site: Site,
    pub bindings: Bindings,
    /// The position of `bindings` in the call's trace, while they stay the same.
    pub traced: Option<usize>,
    pub addresses: SecondaryMap<BufferId, Address>,
    /// What it has passed to its callee. In a loop, the values that have been collected so far
    /// follow those.
    pub passed: Vec<Argument>,
    /// The buffer of each input that is read, and the owner of its memory in this run.
    pub inputs: Vec<Option<(BufferId, Option<Owner>)>>,
    /// Where to start again if the inputs have the same shapes, unless sizes depend on data too.
    pub restart: Option<usize>,
    /// Whether it is a loop's body that has been started again so.
    pub repeats: bool,
    sizes: SecondaryMap<SizeReg, i64>,
    arenas: Vec<Region>,
    /// The memory of results, returned values, and inputs that were uploaded.
    owned: Vec<Region>,
    region_of: SecondaryMap<BufferId, Option<u32>>,
    /// Host copies of buffers, for a device that does not share the host's memory.
    mirrors: FxHashMap<BufferId, HostBuffer>,
    buffer_arguments: Vec<Address>,
    size_arguments: Vec<i64>,
}

impl Frame {
    pub fn new(machine: &Machine, function: usize) -> Self {
        let mut addresses = SecondaryMap::new();
        let Function { buffers, code, inputs, .. } = &machine.program.functions[function];
        let mut inputs = vec![None; inputs.len()];
        for (id, buffer) in buffers {
            match buffer.storage {
                Storage::Constant(at) => addresses[id] = machine.constants[at].address(),
                Storage::Input(at) => inputs[at] = Some((id, None)),
                _ => {}
            }
        }
        let actions = || code.iter().map(|instr| &instr.action);
        let is_setup = |action: &&Action| {
            use Action::{Allocate, Check, Evaluate, Reserve};
            matches!(action, Check(_) | Evaluate(_) | Reserve(..) | Allocate(..))
        };
        let is_straight = !actions().any(Action::is_barrier);
        Self {
            site: (function, 0),
            bindings: Bindings::default(),
            traced: None,
            addresses,
            passed: Vec::new(),
            inputs,
            restart: is_straight.then(|| actions().take_while(is_setup).count()),
            repeats: false,
            sizes: SecondaryMap::new(),
            arenas: Vec::new(),
            owned: Vec::new(),
            region_of: SecondaryMap::new(),
            mirrors: FxHashMap::default(),
            buffer_arguments: Vec::new(),
            size_arguments: Vec::new(),
        }
    }

    /// Ends its use, keeping its memory for the next.
    pub fn release(&mut self, cx: &mut Context<'_>) {
        self.arenas.iter_mut().chain(&mut self.owned).for_each(|region| region.release(cx));
        (self.site.1, self.traced, self.repeats) = (0, None, false);
    }

    pub fn region(&mut self, buffer: BufferId) -> &mut Region {
        let position = *self.region_of[buffer].get_or_insert_with(|| {
            self.owned.push(Region::default());
            self.owned.len() as u32 - 1
        });
        &mut self.owned[position as usize]
    }

    /// The owner of a buffer's memory, if the VM may give that away. The frame is at `depth`.
    pub fn owner(&self, function: &Function, depth: usize, buffer: BufferId) -> Option<Owner> {
        match function.buffers[buffer].storage {
            Storage::Input(position) => self.inputs[position]?.1,
            Storage::Returned => Some((depth, buffer)),
            _ => None,
        }
    }

    pub fn shape(&self, ty: &TensorType) -> Result<Shape> {
        let shape: Shape =
            ty.shape.iter().map(|size| self.bindings.count(size)).collect::<Result<_>>()?;
        Tensor::bytes_needed(ty.dtype, &shape).map(|_| shape)
    }

    pub fn argument(&self, buffer: BufferId, ty: &TensorType) -> Result<Argument> {
        let (address, shape) = (self.addresses[buffer], self.shape(ty)?);
        Ok(Argument { address, dtype: ty.dtype, shape, owner: None })
    }

    pub fn evaluate(&mut self, function: &Function, regs: &[SizeReg]) -> Result<()> {
        regs.iter().try_for_each(|&reg| {
            self.sizes[reg] = self.bindings.evaluate(&function.sizes[reg])?;
            Ok(())
        })
    }

    pub fn bytes(&self, reg: SizeReg) -> Result<usize> {
        let bytes = self.sizes[reg];
        bytes.try_into().map_err(|_| error!(Internal, "a buffer has {bytes} bytes"))
    }

    pub fn reserve(&mut self, cx: &mut Context<'_>, arena: usize, slots: &[Slot]) -> Result<()> {
        if cx.device.isolates_buffers() {
            let mut buffers = slots.iter().flatten();
            return buffers
                .try_for_each(|&(id, size)| self.allocate(cx, id, self.bytes(size)?).map(drop));
        }
        let mut total: usize = 0;
        for slot in slots {
            let mut largest = 0;
            for &(buffer, bytes) in slot {
                self.addresses[buffer] = total as Address;
                largest = largest.max(self.bytes(bytes)?);
            }
            // A slot that grows with a decoder's length then seldom moves those after it.
            if !cx.device.is_host() && largest < SMALL {
                largest = largest.next_power_of_two();
            }
            total = total.saturating_add(largest.next_multiple_of(ALIGNMENT));
        }
        self.arenas.resize_with(self.arenas.len().max(arena + 1), Region::default);
        let start = self.arenas[arena].reserve(cx, total)?;
        slots.iter().flatten().for_each(|&(buffer, _)| self.addresses[buffer] += start);
        Ok(())
    }

    pub fn allocate(
        &mut self,
        cx: &mut Context<'_>,
        buffer: BufferId,
        bytes: usize,
    ) -> Result<Address> {
        self.addresses[buffer] = self.region(buffer).reserve(cx, bytes)?;
        Ok(self.addresses[buffer])
    }

    /// Whether a launch would only copy a buffer onto itself.
    pub fn is_in_place(&self, call: &Call) -> bool {
        call.moves
            && call.buffers.iter().all(|&b| self.addresses[b] == self.addresses[call.buffers[0]])
    }

    /// Launches a kernel. If `timed`, waits for it and gives the device's own measure of its time.
    pub fn launch(
        &mut self,
        cx: &mut Context<'_>,
        call: &Call,
        timed: bool,
    ) -> Result<Option<Duration>> {
        self.buffer_arguments.clear();
        self.buffer_arguments.extend(call.buffers.iter().map(|&buffer| self.addresses[buffer]));
        self.size_arguments.clear();
        self.size_arguments.extend(call.sizes.iter().map(|&reg| self.sizes[reg]));
        let launch = cx.tagged(self.site, call, &self.buffer_arguments, &self.size_arguments);
        // SAFETY: the verified program gave each buffer the size of its type, the guards hold, and
        // lowering indexes within those types. Memory is freed only after the queue has settled.
        let mut work = |queue: &mut dyn tenfuse_ir::Queue| unsafe { queue.launch(launch) };
        if timed { cx.queue.time(&mut work).map(Some) } else { work(cx.queue).map(|()| None) }
    }

    /// The bytes of a buffer's type in this call.
    fn length(&self, function: &Function, buffer: BufferId) -> Result<usize> {
        self.bindings.count(&function.buffers[buffer].ty.bytes())
    }

    fn mirror(&mut self, buffer: BufferId, len: usize) -> Result<&mut [u8]> {
        if self.mirrors.get(&buffer).is_none_or(|mirror| mirror.len() < len) {
            self.mirrors.insert(buffer, HostBuffer::zeroed(len)?);
        }
        Ok(self.mirrors.get_mut(&buffer).map_or(&mut [], |mirror| &mut mirror.as_mut()[..len]))
    }

    pub fn fetch(
        &mut self,
        cx: &mut Context<'_>,
        function: &Function,
        buffer: BufferId,
    ) -> Result<()> {
        if cx.device.is_host() {
            return cx.settle();
        }
        let (address, len) = (self.addresses[buffer], self.length(function, buffer)?);
        // SAFETY: a buffer has the size of its type.
        unsafe { cx.read(self.mirror(buffer, len)?, address) }
    }

    pub fn send(
        &mut self,
        cx: &mut Context<'_>,
        function: &Function,
        buffer: BufferId,
    ) -> Result<()> {
        if cx.device.is_host() {
            return Ok(());
        }
        let (address, len) = (self.addresses[buffer], self.length(function, buffer)?);
        // SAFETY: a buffer has the size of its type.
        unsafe { cx.write(address, self.mirror(buffer, len)?) }
    }

    /// The first `len` bytes of a buffer as the host sees them: in place, or in its mirror.
    fn on_host(&mut self, cx: &Context<'_>, buffer: BufferId, len: usize) -> Result<*mut [u8]> {
        Ok(match cx.device.is_host() && len > 0 {
            true => std::ptr::slice_from_raw_parts_mut(self.addresses[buffer] as *mut u8, len),
            false => self.mirror(buffer, len)?,
        })
    }

    pub fn measure(
        &mut self,
        cx: &Context<'_>,
        vector: BufferId,
        symbols: &[std::sync::Arc<str>],
    ) -> Result<()> {
        let bytes = self.on_host(cx, vector, symbols.len() * DType::I64.bytes())?;
        self.traced = None;
        // SAFETY: the vector has been fetched, and has an element for each symbol.
        self.bindings.measure(symbols, unsafe { &*bytes })
    }

    pub fn host(
        &mut self,
        cx: &Context<'_>,
        routine: Routine,
        inputs: &[Dense],
        output: &Dense,
    ) -> Result<()> {
        let mut view = |dense: &Dense| {
            let len = self.argument(dense.buffer, &dense.ty)?.bytes();
            self.on_host(cx, dense.buffer, len)
        };
        // SAFETY: the operands have been fetched, and nothing writes them or moves their mirrors
        // while the routine runs.
        let operands = inputs.iter().map(|input| Ok(unsafe { &*view(input)? }));
        let operands: SmallVec<[&[u8]; 5]> = operands.collect::<Result<_>>()?;
        // SAFETY: the verifier has seen that the result's memory is no operand's.
        let result = unsafe { &mut *view(output)? };
        let (dtype, shape) = (inputs[0].ty.dtype, self.shape(&inputs[0].ty)?);
        let first = routines::Operand { dtype, shape: &shape, bytes: operands[0] };
        let result = (&self.shape(&output.ty)?[..], result);
        routines::run(cx.device, routine, (first, &operands[1..]), result);
        Ok(())
    }
}
