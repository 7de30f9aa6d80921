//! A compiled model, and calling it.

use std::cell::OnceCell;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use tenfuse_host::{Sources, StandardFloats};
use tenfuse_ir::{
    DType, Error, Graph, Port, Result, RunOptions, Scalar, Tensor, bail, ensure, interp, list,
};
use tenfuse_runtime::{Home, Machine, Request};

use crate::options::Choice;
use crate::outputs::{Outputs, Ports};
use crate::targets::DeviceInfo;
use crate::variants::{Variants, call};
use crate::{CompileOptions, Profile, ProfileOptions, State, Tuning, weights};

/// A compiled model. Any number of threads may call it at once.
///
/// Clones share it, and its code is freed when the last of them, and of its states, is dropped.
#[derive(Clone)]
pub struct Module(Arc<Compiled>);

struct Compiled {
    engine: Engine,
    variants: Variants<Module>,
    device: DeviceInfo,
    /// What to save. Weights that are mapped from a file take no memory here.
    graph: Graph,
    options: CompileOptions,
    inputs: Ports,
    outputs: Arc<Ports>,
    defaults: Vec<Option<Tensor>>,
    /// The files that a call reads, besides those that a machine watches itself.
    sources: Sources,
    compile_times: Vec<(&'static str, Duration)>,
    /// How many calls have left out the input [`Graph::DRAW`].
    draws: AtomicI64,
}

pub(crate) enum Engine {
    Interpreter(Graph),
    Machine(Machine),
    /// It has the device, unless the interpreter runs its variants.
    Deferred(Option<Arc<Home>>),
}

impl Module {
    pub(crate) fn new(
        graph: &Graph,
        options: &CompileOptions,
        engine: Engine,
        device: DeviceInfo,
        compile_times: Vec<(&'static str, Duration)>,
    ) -> Result<Self> {
        let mut defaults: Vec<_> = graph.inputs().iter().map(|x| x.default.clone()).collect();
        if options.outlives_files {
            defaults.iter_mut().flatten().try_for_each(weights::detach)?;
        }
        let sources = match &engine {
            Engine::Interpreter(graph) => Sources::of_graph(graph),
            Engine::Machine(_) | Engine::Deferred(_) => {
                Sources::of(defaults.iter().flatten().map(Tensor::bytes))
            }
        };
        Ok(Self(Arc::new(Compiled {
            engine,
            variants: Variants::default(),
            device,
            sources,
            graph: graph.clone(),
            options: options.clone(),
            inputs: Ports::new("input", graph.input_ports()),
            outputs: Ports::new("output", graph.output_ports()).into(),
            defaults,
            compile_times,
            draws: AtomicI64::new(0),
        })))
    }

    /// The inputs.
    pub fn inputs(&self) -> &[Port] {
        &self.0.inputs.all
    }

    /// The outputs.
    pub fn outputs(&self) -> &[Port] {
        &self.0.outputs.all
    }

    /// The device that it runs on, such as `cpu` or `cuda:0`.
    pub fn device(&self) -> &str {
        &self.0.device.name
    }

    /// The graph that it was compiled from.
    #[doc(hidden)]
    pub fn graph(&self) -> &Graph {
        &self.0.graph
    }

    /// Whether it computes in the host's memory.
    #[doc(hidden)]
    pub fn runs_on_host(&self) -> bool {
        self.0.device.is_host
    }

    /// Whether an output may share its memory with an input, a weight or another output, as the
    /// interpreter's do. A compiled program gives each output memory of its own.
    #[doc(hidden)]
    pub fn aliases_outputs(&self) -> bool {
        self.0.device.aliases_outputs
    }

    /// How many distinct kernels have been compiled for it.
    pub fn kernel_count(&self) -> usize {
        let own = self.machine().map_or(0, |machine| machine.program().kernels.len());
        own + self.0.variants.all().iter().map(Self::kernel_count).sum::<usize>()
    }

    /// The name and duration of each step of compiling it, in order.
    pub fn compile_times(&self) -> impl Iterator<Item = (&str, Duration)> {
        self.0.compile_times.iter().copied()
    }

    /// What was timed and chosen, if it was compiled with [`CompileOptions::tune`]. A deferred graph
    /// and the interpreter have no report.
    pub fn tuning(&self) -> Option<&Tuning> {
        self.0.options.tuning.as_deref()
    }

    pub(crate) fn options(&self) -> &CompileOptions {
        &self.0.options
    }

    /// Runs the model on named inputs. Those that are optional may be left out.
    pub fn run(&self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Outputs> {
        self.run_with(inputs, &RunOptions::new())
    }

    /// As [`Module::run`], with a way to cancel the call or a limit on its memory.
    pub fn run_with(
        &self,
        inputs: &[(impl AsRef<str>, Tensor)],
        options: &RunOptions,
    ) -> Result<Outputs> {
        let draw = OnceCell::new();
        let inputs = self.arrange(inputs, &draw, |_| false)?;
        let run = |module: &Self, inputs: &[Option<&Tensor>]| {
            Ok((module.call(Request { inputs, options, carried: None, trace: None })?, ()))
        };
        self.route(&inputs, run).map(|(outputs, ())| outputs)
    }

    /// Runs the model once to warm up, and again to see where the time goes.
    pub fn profile(&self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Profile> {
        self.profile_with(inputs, ProfileOptions::new())
    }

    /// As [`Module::profile`], with further counters or limits.
    pub fn profile_with(
        &self,
        inputs: &[(impl AsRef<str>, Tensor)],
        options: ProfileOptions<'_>,
    ) -> Result<Profile> {
        let (draw, mut options) = (OnceCell::new(), options);
        let inputs = self.arrange(inputs, &draw, |_| false)?;
        let profiled = self.route(&inputs, |module, inputs| {
            Profile::take(
                module,
                inputs,
                None,
                &mut ProfileOptions::new().run_options(&options.run),
            )?;
            Profile::take(module, inputs, None, &mut options)
        });
        profiled.map(|(_, profile)| profile)
    }

    /// Runs the model just once, and gives both its outputs and where the time went.
    #[doc(hidden)]
    pub fn run_profiled(
        &self,
        inputs: &[(impl AsRef<str>, Tensor)],
        options: &RunOptions,
    ) -> Result<(Outputs, Profile)> {
        let draw = OnceCell::new();
        let inputs = self.arrange(inputs, &draw, |_| false)?;
        let mut options = ProfileOptions::new().run_options(options);
        self.route(&inputs, |module, inputs| Profile::take(module, inputs, None, &mut options))
    }

    /// Starts a sequence of calls in which outputs feed the next call's inputs, and stay on the
    /// device. Each pair is the name of an output and that of the input that it feeds.
    pub fn carry(&self, pairs: &[(impl AsRef<str>, impl AsRef<str>)]) -> Result<State> {
        let pairs = pairs.iter().map(|(output, input)| {
            Ok((self.0.outputs.position(output.as_ref())?, self.input_position(input.as_ref())?))
        });
        State::new(self.clone(), pairs.collect::<Result<_>>()?)
    }

    /// Frees the working memory that is kept from call to call. The next call allocates it again.
    pub fn release_memory(&self) {
        self.machine().into_iter().for_each(Machine::release_memory);
        self.0.variants.all().iter().for_each(Self::release_memory);
    }

    /// Writes a `.tfx` file, as [`save_with`](crate::save_with) does with the module's graph and
    /// options. The kernels of a module on a GPU go in it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        crate::save_with(&self.0.graph, path, &self.saved_options())
    }

    /// What [`Module::save`] writes, for [`load_bytes`](crate::load_bytes) to open.
    pub fn save_to_bytes(&self) -> Result<Vec<u8>> {
        crate::save::to_bytes(&self.0.graph, &self.saved_options())
    }

    fn saved_options(&self) -> CompileOptions {
        match self.0.options.target {
            Choice::Named(_) => self.0.options.clone().target(self.device()),
            Choice::Custom(_) => self.0.options.clone(),
        }
    }

    pub(crate) fn machine(&self) -> Option<&Machine> {
        match &self.0.engine {
            Engine::Interpreter(_) | Engine::Deferred(_) => None,
            Engine::Machine(machine) => Some(machine),
        }
    }

    /// Makes a call on this module, or on the variant that serves it.
    pub(crate) fn route<T>(
        &self,
        inputs: &[Option<&Tensor>],
        mut run: impl FnMut(&Self, &[Option<&Tensor>]) -> Result<(Outputs, T)>,
    ) -> Result<(Outputs, T)> {
        match (!self.is_deferred()).then(|| run(self, inputs)).transpose() {
            Ok(Some(done)) => Ok(done),
            other => self.reroute(other.err(), inputs, run),
        }
    }

    /// As [`Module::route`], once this module has failed or turned out to be deferred.
    pub(crate) fn reroute<T>(
        &self,
        failure: Option<Error>,
        inputs: &[Option<&Tensor>],
        mut run: impl FnMut(&Self, &[Option<&Tensor>]) -> Result<(Outputs, T)>,
    ) -> Result<(Outputs, T)> {
        let named = self.inputs().iter().zip(inputs);
        let named = Vec::from_iter(named.filter_map(|(port, x)| Some((&port.name, (*x)?.clone()))));
        let compile = |variant: &Graph| crate::compile(variant, &self.0.options);
        self.0.variants.serve((&self.0.graph, failure), call(&named), compile, |variant| {
            let is_taken = |name: &str| name != Graph::DRAW || variant.input_position(name).is_ok();
            let own = Vec::from_iter(named.iter().filter(|(name, _)| is_taken(name)).cloned());
            let draw = OnceCell::new();
            let (outputs, more) = run(variant, &variant.arrange(&own, &draw, |_| false)?)?;
            Ok((outputs.with_real_shapes()?, more))
        })
    }

    pub(crate) fn is_deferred(&self) -> bool {
        matches!(self.0.engine, Engine::Deferred(_))
    }

    pub(crate) fn call(&self, request: Request<'_, '_>) -> Result<Outputs> {
        self.guard(|| self.call_engine(request))
    }

    /// Runs work that reads the inputs' defaults, and fails if their files change.
    pub(crate) fn guard<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _floats = StandardFloats::enter();
        self.0.sources.guard(work)
    }

    pub(crate) fn named<T>(&self, tensors: Vec<Option<T>>) -> Outputs<T> {
        Outputs { ports: self.0.outputs.clone(), tensors }
    }

    /// The device, unless it is the host.
    pub(crate) fn home(&self) -> Option<&Arc<Home>> {
        match &self.0.engine {
            _ if self.runs_on_host() => None,
            Engine::Machine(machine) => Some(machine.home()),
            Engine::Deferred(home) => home.as_ref(),
            Engine::Interpreter(_) => None,
        }
    }

    fn call_engine(&self, request: Request<'_, '_>) -> Result<Outputs> {
        let tensors = match &self.0.engine {
            Engine::Deferred(_) => bail!(Internal, "a deferred module was called directly"),
            Engine::Machine(machine) => machine.run(request)?,
            Engine::Interpreter(graph) => {
                let inputs: Vec<Tensor> =
                    request.inputs.iter().filter_map(|x| x.cloned()).collect();
                interp::run_with(graph, &inputs, request.options)?.into_iter().map(Some).collect()
            }
        };
        Ok(self.named(tensors))
    }

    pub(crate) fn input_position(&self, name: &str) -> Result<usize> {
        self.0.inputs.position(name)
    }

    /// The inputs in the model's order. Those not given have their defaults, unless they are held.
    /// The module's next draw, if it needs one, goes in `draw`.
    pub(crate) fn arrange<'a>(
        &'a self,
        given: &'a [(impl AsRef<str>, Tensor)],
        draw: &'a OnceCell<Tensor>,
        is_held: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<&'a Tensor>>> {
        let mut slots: Vec<Option<&Tensor>> = vec![None; self.inputs().len()];
        for (name, tensor) in given {
            let earlier = slots[self.input_position(name.as_ref())?].replace(tensor);
            ensure!(earlier.is_none(), Input, "input '{}' is given twice", name.as_ref());
        }
        let mut missing = Vec::new();
        for (position, (slot, port)) in slots.iter_mut().zip(self.inputs()).enumerate() {
            if slot.is_none() && !is_held(position) {
                *slot = match port.name == Graph::DRAW {
                    true => Some(draw.get_or_init(|| self.next_draw())),
                    false => self.0.defaults[position].as_ref(),
                };
                let is_missing = slot.is_none() && !port.optional;
                missing.extend(is_missing.then(|| format!("'{}' ({})", port.name, port.ty)));
            }
        }
        ensure!(missing.is_empty(), Input, "missing input {}", list(missing));
        Ok(slots)
    }

    fn next_draw(&self) -> Tensor {
        Scalar::from_int(DType::I64, self.0.draws.fetch_add(1, Ordering::Relaxed).into()).into()
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module")
            .field("device", &self.device())
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}
