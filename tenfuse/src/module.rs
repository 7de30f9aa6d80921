//! A compiled model, and calling it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tenfuse_ir::{Graph, Port, Result, Tensor, bail, ensure, error, interp, list};
use tenfuse_runtime::Machine;

use crate::Profile;

/// A compiled model. Any number of threads may call it at once; dropping it frees its code.
pub struct Module {
    engine: Engine,
    inputs: Vec<Port>,
    outputs: Arc<[Port]>,
    defaults: Vec<Option<Tensor>>,
    positions: FxHashMap<String, usize>,
    compile_times: Vec<(&'static str, Duration)>,
}

pub(crate) enum Engine {
    Interpreter(Graph),
    Machine(Box<Machine>),
}

impl Module {
    pub(crate) fn new(
        graph: &Graph,
        engine: Engine,
        compile_times: Vec<(&'static str, Duration)>,
    ) -> Self {
        let inputs = graph.inputs();
        Self {
            engine,
            inputs: graph.input_ports(),
            outputs: graph.output_ports().into(),
            defaults: inputs.iter().map(|input| input.default.clone()).collect(),
            positions: inputs.iter().map(|input| input.name.clone()).zip(0..).collect(),
            compile_times,
        }
    }

    /// The inputs.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The outputs.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// The device that it runs on, such as `cpu` or `cuda:0`.
    pub fn device(&self) -> &str {
        match &self.engine {
            Engine::Interpreter(_) => "interp",
            Engine::Machine(machine) => machine.device_name(),
        }
    }

    /// How many distinct kernels have been compiled for it.
    pub fn kernel_count(&self) -> usize {
        match &self.engine {
            Engine::Interpreter(_) => 0,
            Engine::Machine(machine) => machine.program().kernels.len(),
        }
    }

    /// The name and duration of each step of compiling it, in order.
    pub fn compile_times(&self) -> impl Iterator<Item = (&str, Duration)> {
        self.compile_times.iter().copied()
    }

    /// Runs the model on named inputs. Those that have defaults may be left out.
    pub fn run(&self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Outputs> {
        let inputs = self.arrange(inputs)?;
        let tensors = match &self.engine {
            Engine::Interpreter(graph) => interp::run(graph, &inputs),
            Engine::Machine(machine) => machine.run(&inputs),
        }?;
        Ok(Outputs { ports: self.outputs.clone(), tensors })
    }

    /// Runs the model once to warm up, and again to see where the time goes.
    pub fn profile(&self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Profile> {
        let Engine::Machine(machine) = &self.engine else {
            bail!(Input, "the interpreter cannot be profiled; choose another target");
        };
        Profile::take(machine, &self.arrange(inputs)?)
    }

    /// The inputs in the model's order, with defaults filled in.
    fn arrange(&self, given: &[(impl AsRef<str>, Tensor)]) -> Result<Vec<Tensor>> {
        let mut slots: Vec<Option<&Tensor>> = vec![None; self.inputs.len()];
        for (name, tensor) in given {
            let name = name.as_ref();
            let Some(&position) = self.positions.get(name) else {
                bail!(Input, "the model has no input '{name}'; it has {}", names(&self.inputs));
            };
            ensure!(
                slots[position].replace(tensor).is_none(),
                Input,
                "input '{name}' is given twice"
            );
        }
        for (slot, default) in slots.iter_mut().zip(&self.defaults) {
            *slot = slot.or(default.as_ref());
        }
        if slots.contains(&None) {
            let missing = self.inputs.iter().zip(&slots).filter(|(_, slot)| slot.is_none());
            let missing = missing.map(|(port, _)| format!("'{}' ({})", port.name, port.ty));
            bail!(Input, "missing input {}", list(missing));
        }
        Ok(slots.into_iter().filter_map(Option::<&Tensor>::cloned).collect())
    }
}

fn names(ports: &[Port]) -> String {
    if ports.is_empty() {
        "none".into()
    } else {
        list(ports.iter().map(|p| format!("'{}'", p.name)))
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module")
            .field("device", &self.device())
            .field("inputs", &self.inputs)
            .field("outputs", &self.outputs)
            .finish_non_exhaustive()
    }
}

/// The results of one call.
#[derive(Clone)]
pub struct Outputs {
    ports: Arc<[Port]>,
    tensors: Vec<Tensor>,
}

impl Outputs {
    /// The output with this name.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        let found = self.iter().find_map(|(own, tensor)| (own == name).then_some(tensor));
        found.ok_or_else(|| {
            error!(Input, "there is no output '{name}', only {}", names(&self.ports))
        })
    }

    /// Each output with its name, in the model's order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.ports.iter().map(|port| port.name.as_str()).zip(&self.tensors)
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
