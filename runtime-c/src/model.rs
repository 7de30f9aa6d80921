//! A loaded model, and the description of its inputs and outputs.

use std::ffi::{CStr, CString, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use tenfuse_ir::{DType, Graph, Port, RunOptions, Scalar, Tensor, list};
use tenfuse_runtime::{Carried, Machine, Request};

use crate::status::{Result, c_string, failure, require};
use crate::types::{PortView, dtype_code};

/// `tenfuse_options`.
#[derive(Default)]
pub struct Options {
    /// 0 means every core.
    pub threads: usize,
    pub shared_weights: bool,
    pub limits: RunOptions,
}

/// `tenfuse_model`, which its calls share.
pub type Handle = Arc<Model>;

pub struct Model {
    machine: Machine,
    defaults: Vec<Option<Tensor>>,
    limits: RunOptions,
    pub inputs: Ports,
    pub outputs: Ports,
    /// How many runs have left out the input [`Graph::DRAW`].
    draws: AtomicI64,
}

impl Model {
    pub fn new(machine: Machine, defaults: Vec<Option<Tensor>>, limits: RunOptions) -> Self {
        let main = machine.program().main();
        let (inputs, outputs) =
            (Ports::new("input", &main.inputs), Ports::new("output", &main.outputs));
        Self { machine, defaults, limits, inputs, outputs, draws: AtomicI64::new(0) }
    }

    pub fn input_ports(&self) -> &[Port] {
        &self.machine.program().main().inputs
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Runs on the inputs, in the model's order. Those that are neither given nor carried have their
    /// defaults. An output is missing if it is carried.
    pub fn run(
        &self,
        given: &[Option<Tensor>],
        carried: Option<&mut Carried>,
    ) -> Result<Vec<Option<Tensor>>> {
        let ports = self.input_ports();
        let is_held = |input: usize| carried.as_ref().is_some_and(|it| it.holds(input));
        // A draw that is carried starts from its default.
        let is_drawn = |input: usize| {
            ports[input].name == Graph::DRAW && !carried.as_ref().is_some_and(|it| it.feeds(input))
        };
        let draws = (0..ports.len()).any(|input| is_drawn(input) && given[input].is_none());
        let draw = draws.then(|| {
            let count = self.draws.fetch_add(1, Ordering::Relaxed);
            Tensor::from(Scalar::from_int(DType::I64, count.into()))
        });
        let inputs = (0..ports.len()).map(|input| {
            let usual = if is_drawn(input) { &draw } else { &self.defaults[input] };
            given[input].as_ref().or(usual.as_ref().filter(|_| !is_held(input)))
        });
        let inputs: Vec<_> = inputs.collect();
        let request = Request { inputs: &inputs, options: &self.limits, carried, trace: None };
        Ok(self.machine.run(request)?)
    }
}

/// The inputs or the outputs, in the forms that C reads.
pub struct Ports {
    kind: &'static str,
    ports: Vec<Described>,
}

struct Described {
    name: CString,
    dtype: DType,
    optional: bool,
    shape: Vec<i64>,
    /// The addresses of `_texts`, as integers so that threads can share them.
    sizes: Vec<usize>,
    _texts: Vec<CString>,
}

impl Ports {
    fn new(kind: &'static str, ports: &[Port]) -> Self {
        let describe = |Port { name, ty, optional, .. }: &Port| {
            let texts: Vec<_> = ty.shape.iter().map(|size| c_string(&size.to_string())).collect();
            Described {
                name: c_string(name),
                dtype: ty.dtype,
                optional: *optional,
                shape: ty.shape.iter().map(|size| size.as_const().unwrap_or(-1)).collect(),
                sizes: texts.iter().map(|text| text.as_ptr().expose_provenance()).collect(),
                _texts: texts,
            }
        };
        Self { kind, ports: ports.iter().map(describe).collect() }
    }

    pub fn count(&self) -> usize {
        self.ports.len()
    }

    pub fn position(&self, name: &CStr) -> Result<usize> {
        self.ports.iter().position(|port| *port.name == *name).ok_or_else(|| {
            let quoted = |name: &CStr| format!("'{}'", name.to_string_lossy());
            let names = list(self.ports.iter().map(|port| quoted(&port.name)));
            let names = if names.is_empty() { "none" } else { &names };
            failure!(Input, "the model has no {} {}; it has {names}", self.kind, quoted(name))
        })
    }

    pub fn view(&self, index: usize) -> Result<PortView> {
        let (kind, count) = (self.kind, self.count());
        require!(index < count, Argument, "there is no {kind} {index}; the model has {count}");
        let port = &self.ports[index];
        Ok(PortView {
            struct_size: size_of::<PortView>(),
            name: port.name.as_ptr(),
            dtype: dtype_code(port.dtype)?,
            optional: port.optional.into(),
            rank: port.shape.len(),
            shape: port.shape.as_ptr(),
            sizes: port.sizes.as_ptr().cast::<*const c_char>(),
        })
    }
}
