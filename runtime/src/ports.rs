//! A call's inputs and outputs: between the caller, the carried values and the first function.

use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use tenfuse_ir::program::{BufferId, Function, Storage};
use tenfuse_ir::{Address, Bindings, DeviceStream, Result, Tensor, ensure};

use crate::carry::Link;
use crate::context::Context;
use crate::frame::Frame;
use crate::memory::{Lease, Recycler};
use crate::resident::{Block, DeviceRecycler};
use crate::{DeviceTensor, Home, Resident};

/// A call's inputs: those on the host, and those on the device.
type Given<'a, 'r> = (&'a [Option<&'a Tensor>], &'a Resident<'r>);

/// What kernels may assume of a buffer's address. A view in another library may lack it.
const LEAST_ALIGNMENT: Address = 64;

/// A carried value that has to move gets room for at least this many more positions.
const LEAST_GROWTH: usize = 32;

/// What a worker keeps for the first function's inputs and outputs.
pub(crate) struct Ports {
    /// The buffer of each input that is read.
    input_buffers: Vec<(usize, BufferId)>,
    /// The output that each result buffer is.
    output_of: SecondaryMap<BufferId, usize>,
    /// For each output, where its host memory comes from, and that of the running call.
    host: Vec<(Recycler, Option<Lease>)>,
    /// The same for an output that stays on the device.
    device: Vec<(DeviceRecycler, Option<Block>)>,
    /// In the running call, the link that each input takes its value from, and that each output
    /// leaves its value with.
    sources: Vec<Option<usize>>,
    sinks: Vec<Option<usize>>,
}

impl Ports {
    pub fn new(main: &Function) -> Self {
        let inputs = main.buffers.iter().filter_map(|(id, buffer)| match buffer.storage {
            Storage::Input(position) => Some((position, id)),
            _ => None,
        });
        let mut output_of = SecondaryMap::new();
        main.results.iter().zip(0..).for_each(|(&buffer, output)| output_of[buffer] = output);
        Self {
            input_buffers: inputs.collect(),
            output_of,
            host: main.outputs.iter().map(|_| Default::default()).collect(),
            device: main.outputs.iter().map(|_| Default::default()).collect(),
            sources: vec![None; main.inputs.len()],
            sinks: vec![None; main.outputs.len()],
        }
    }

    pub fn bind(
        &mut self,
        main: &Function,
        frame: &mut Frame,
        (inputs, resident): Given<'_, '_>,
        links: &mut [Link],
    ) -> Result<()> {
        ensure!(
            inputs.len() == main.inputs.len(),
            Input,
            "the model takes {} inputs",
            main.inputs.len()
        );
        self.sources.fill(None);
        self.sinks.fill(None);
        let is_given = |input: usize| inputs[input].is_some() || resident.input(input).is_some();
        for (position, link) in links.iter_mut().enumerate() {
            self.sources[link.input] =
                (!is_given(link.input) && link.held.is_some()).then_some(position);
            self.sinks[link.output] = Some(position);
            link.in_place = link.overwrites && self.sources[link.input].is_some();
        }
        for (input, (port, source)) in main.inputs.iter().zip(&self.sources).enumerate() {
            ensure!(is_given(input) || source.is_some(), Input, "missing input '{}'", port.name);
        }
        let held = |input: usize| self.sources[input].and_then(|link| links[link].held.as_ref());
        let arguments = inputs.iter().enumerate().map(|(input, given)| match given {
            Some(tensor) => (tensor.dtype(), tensor.shape()),
            None if let Some(tensor) = resident.input(input) => (tensor.dtype(), tensor.shape()),
            None => (main.inputs[input].ty.dtype, held(input).map_or(&[][..], |held| &held.shape)),
        });
        frame.bindings.inherit(&Bindings::default(), &[])?;
        frame.bindings.bind(&main.inputs, arguments)?;
        frame.traced = None;
        self.choose_capacities(main, &mut frame.bindings, links)
    }

    /// A value has its length as its capacity, unless it is carried round an append.
    fn choose_capacities(
        &self,
        main: &Function,
        bindings: &mut Bindings,
        links: &mut [Link],
    ) -> Result<()> {
        for append in &main.appends {
            let length = |port: &tenfuse_ir::Port| bindings.count(&port.ty.shape[append.axis]);
            let mut capacities =
                [length(&main.inputs[append.input])?, length(&main.outputs[append.output])?];
            let link = self.sinks[append.output].map(|link| &mut links[link]);
            if let Some(link) = link.filter(|link| link.input == append.input) {
                let held = link.held.as_ref().filter(|_| self.sources[append.input].is_some());
                let [length, needed] = capacities;
                let room = held.map_or(length, |held| held.capacity);
                link.in_place = held.is_some() && needed <= room;
                link.next.capacity = match link.in_place {
                    true => room,
                    false if (1..=link.expected).contains(&needed) => link.expected,
                    false => needed + needed.max(LEAST_GROWTH),
                };
                capacities = [room, link.next.capacity];
            }
            for (symbol, capacity) in append.capacities.iter().zip(capacities) {
                bindings.set(symbol, i64::try_from(capacity).unwrap_or(i64::MAX));
            }
        }
        Ok(())
    }

    pub fn upload(
        &self,
        cx: &mut Context<'_>,
        frame: &mut Frame,
        (inputs, resident): Given<'_, '_>,
        links: &[Link],
    ) -> Result<()> {
        for &(input, buffer) in &self.input_buffers {
            frame.addresses[buffer] = match inputs[input].map(Tensor::bytes) {
                None if let Some(tensor) = resident.input(input) => {
                    let from = tensor.remote().map_or(0, |remote| remote.block.address);
                    if from.is_multiple_of(LEAST_ALIGNMENT) {
                        from
                    } else {
                        let address = frame.allocate(cx, buffer, tensor.bytes())?;
                        // SAFETY: the tensor has that many bytes, and as many were just allocated.
                        unsafe { cx.copy(address, from, tensor.bytes()) }.map(|()| address)?
                    }
                }
                None => self.sources[input].map_or(0, |link| links[link].current.address()),
                Some(bytes) if cx.device.is_host() => bytes.as_ptr() as Address,
                Some(bytes) => {
                    let address = frame.allocate(cx, buffer, bytes.len())?;
                    // SAFETY: that many bytes were just allocated there.
                    unsafe { cx.write(address, bytes) }.map(|()| address)?
                }
            };
        }
        Ok(())
    }

    /// Gives a result its memory: on the device that is given, if it is to stay there.
    pub fn allocate(
        &mut self,
        cx: &mut Context<'_>,
        frame: &mut Frame,
        (buffer, bytes): (BufferId, usize),
        kept: Option<(&Arc<Home>, Option<DeviceStream>)>,
        links: &mut [Link],
    ) -> Result<()> {
        let output = self.output_of[buffer];
        frame.addresses[buffer] = match self.sinks[output].map(|link| &mut links[link]) {
            Some(link) if link.in_place => link.current.address(),
            Some(link) => link.spare.reserve(cx, bytes)?,
            None if let Some((home, stream)) = kept => {
                cx.charge(bytes)?;
                let (recycler, block) = &mut self.device[output];
                block.insert(recycler.lease(home, bytes, stream)?).address
            }
            None => {
                let (recycler, lease) = &mut self.host[output];
                let on_device = match cx.device.is_host() {
                    true => cx.charge(bytes).map(|()| None)?,
                    false => Some(frame.allocate(cx, buffer, bytes)?),
                };
                on_device.unwrap_or(lease.insert(recycler.lease(bytes)?).address())
            }
        };
        Ok(())
    }

    pub fn download(
        &mut self,
        cx: &mut Context<'_>,
        main: &Function,
        frame: &Frame,
        resident: &mut Resident<'_>,
        links: &mut [Link],
    ) -> Result<Vec<Option<Tensor>>> {
        if !cx.device.is_host() {
            let leases = self.host.iter_mut().zip(&main.results);
            let mut reads = Vec::from_iter(leases.filter_map(|((_, lease), &buffer)| {
                Some((lease.as_mut()?.bytes_mut(), frame.addresses[buffer]))
            }));
            // SAFETY: each lease and its buffer were given the same size.
            unsafe { cx.read_all(&mut reads) }?;
        }
        // The caller must learn of a bad index, and carried values must not outlive a failure.
        let may_return = resident.keeps_outputs && cx.checked.is_empty() && links.is_empty();
        let pending = resident.stream.filter(|_| may_return);
        match pending {
            Some(_) => resident.remotes().for_each(|remote| remote.block.note_user(pending)),
            None => cx.settle()?,
        }
        let mut outputs = Vec::with_capacity(main.outputs.len());
        for (output, port) in main.outputs.iter().enumerate() {
            let (dtype, shape) = (port.ty.dtype, frame.shape(&port.ty)?);
            if resident.keeps_outputs {
                resident.outputs.push(self.device[output].1.take().map(|block| {
                    pending.inspect(|_| block.note_user(pending));
                    DeviceTensor::on_device(dtype, &shape, block, pending)
                }));
            }
            let lease = self.host[output].1.take();
            outputs.push(lease.map(|lease| Tensor::from_owner(dtype, &shape, lease)).transpose()?);
            if let Some(link) = self.sinks[output] {
                links[link].next.shape = shape;
            }
        }
        Ok(outputs)
    }

    /// Lets go of the outputs of a call that failed.
    pub fn abandon(&mut self) {
        self.host.iter_mut().for_each(|(_, lease)| *lease = None);
        self.device.iter_mut().for_each(|(_, block)| *block = None);
    }
}
