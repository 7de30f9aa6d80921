//! A call's inputs and outputs: between the caller, the carried values and the first function.

use cranelift_entity::SecondaryMap;
use tenfuse_ir::program::{BufferId, Function, Storage};
use tenfuse_ir::{Address, Bindings, Result, Tensor, ensure};

use crate::carry::Link;
use crate::context::Context;
use crate::frame::Frame;
use crate::memory::{Lease, Recycler};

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
            sources: vec![None; main.inputs.len()],
            sinks: vec![None; main.outputs.len()],
        }
    }

    pub fn bind(
        &mut self,
        main: &Function,
        frame: &mut Frame,
        inputs: &[Option<&Tensor>],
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
        for (position, link) in links.iter_mut().enumerate() {
            self.sources[link.input] =
                (inputs[link.input].is_none() && link.held.is_some()).then_some(position);
            self.sinks[link.output] = Some(position);
            link.in_place = link.overwrites && self.sources[link.input].is_some();
        }
        for ((port, given), source) in main.inputs.iter().zip(inputs).zip(&self.sources) {
            ensure!(given.is_some() || source.is_some(), Input, "missing input '{}'", port.name);
        }
        let held = |input: usize| self.sources[input].and_then(|link| links[link].held.as_ref());
        let arguments = inputs.iter().enumerate().map(|(input, given)| match given {
            Some(tensor) => (tensor.dtype(), tensor.shape()),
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
        inputs: &[Option<&Tensor>],
        links: &[Link],
    ) -> Result<()> {
        for &(input, buffer) in &self.input_buffers {
            frame.addresses[buffer] = match inputs[input].map(Tensor::bytes) {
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

    pub fn allocate(
        &mut self,
        cx: &mut Context<'_>,
        frame: &mut Frame,
        buffer: BufferId,
        bytes: usize,
        links: &mut [Link],
    ) -> Result<()> {
        let output = self.output_of[buffer];
        frame.addresses[buffer] = match self.sinks[output].map(|link| &mut links[link]) {
            Some(link) if link.in_place => link.current.address(),
            Some(link) => link.spare.reserve(cx, bytes)?,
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
        links: &mut [Link],
    ) -> Result<Vec<Option<Tensor>>> {
        cx.settle()?;
        let mut outputs = Vec::with_capacity(main.outputs.len());
        for (output, (port, &buffer)) in main.outputs.iter().zip(&main.results).enumerate() {
            let shape = frame.shape(&port.ty)?;
            let Some(mut lease) = self.host[output].1.take() else {
                self.sinks[output]
                    .into_iter()
                    .for_each(|link| links[link].next.shape = shape.clone());
                outputs.push(None);
                continue;
            };
            if !cx.device.is_host() {
                // SAFETY: the lease and the buffer were given the same size.
                unsafe { cx.read(lease.bytes_mut(), frame.addresses[buffer]) }?;
            }
            outputs.push(Some(Tensor::from_owner(port.ty.dtype, &shape, lease)?));
        }
        Ok(outputs)
    }

    /// Lets go of the outputs of a call that failed.
    pub fn abandon(&mut self) {
        self.host.iter_mut().for_each(|(_, lease)| *lease = None);
    }
}
