//! Training, with each step one call of one compiled program.

mod checkpoint;
mod choose;
pub mod optim;
mod options;
mod resume;
mod step;
mod store;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tenfuse_ir::{DType, Graph, Port, Result, Scalar, Tensor, ensure};
use tenfuse_passes::no_such;
use tenfuse_passes::training::replace_weights;

use self::checkpoint::Checkpoint;
use self::optim::{Optimizer, check_amount};
pub use self::options::{StepOptions, TrainOptions};
use self::resume::Resumed;
use self::step::Step;
use self::store::Store;
use crate::load::reading;
use crate::variants::{Variants, call};
use crate::{Outputs, Profile, ProfileOptions, State};

/// Spreads seeds out, so that no two runs pass through the same draws.
const SEED_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

type Named = Vec<(String, Tensor)>;

fn with_weights(graph: &Graph, weights: &Named) -> Result<Graph> {
    replace_weights(graph, &weights.iter().map(|(name, x)| (name.as_str(), x)).collect())
}

/// A model that is being trained. Its parameters and the optimiser's state stay on the device, and
/// are updated in place. A step that fails changes nothing.
///
/// ```
/// use tenfuse::{Tensor, TrainOptions, Trainer, optim};
///
/// # fn main() -> tenfuse::Result<()> {
/// # let graph = tenfuse::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/models/line.tfir"))?;
/// let mut trainer = Trainer::new(&graph, "loss", optim::Sgd::new(0.1), &TrainOptions::new())?;
/// let x = Tensor::new(&[2], vec![1.0f32, 2.0])?;
/// let batch = [("x", x), ("target", Tensor::new(&[2], vec![3.0f32, 6.0])?)];
/// for _ in 0..30 {
///     trainer.step(&batch)?;
/// }
/// assert!(trainer.step(&batch)?.get("loss")?.values::<f32>()?[0] < 1e-6);
/// let trained = trainer.graph()?;
/// # Ok(())
/// # }
/// ```
pub struct Trainer {
    store: Store,
    /// The step for the graph itself, unless that is deferred, and those for its variants.
    usual: Option<Arc<Step>>,
    variants: Variants<Arc<Step>>,
    model: Model,
    device: String,
    steps: u64,
    seed: u64,
}

/// What a step is compiled from.
#[derive(Clone)]
struct Model {
    graph: Graph,
    loss: String,
    optimizer: Optimizer,
    options: TrainOptions,
    /// Weights that the store lacks, but to which a checkpoint gave other values than the graph's.
    restored: Named,
}

impl Model {
    fn compile(&self, graph: &Graph) -> Result<Arc<Step>> {
        reading(graph, || {
            let restored = (!self.restored.is_empty()).then(|| with_weights(graph, &self.restored));
            let graph = restored.transpose()?.unwrap_or_else(|| graph.clone());
            step::compile(&graph, &self.loss, &self.optimizer, &self.options).map(Arc::new)
        })
    }

    fn usual_step(&self) -> Result<Option<Arc<Step>>> {
        (!self.graph.is_deferred()).then(|| self.compile(&self.graph)).transpose()
    }
}

impl Trainer {
    /// Compiles a step that makes the output `loss`, or its sum, smaller.
    pub fn new(
        graph: &Graph,
        loss: &str,
        optimizer: impl Into<Optimizer>,
        options: &TrainOptions,
    ) -> Result<Self> {
        let (optimizer, options) = (optimizer.into(), options.clone());
        optimizer.check()?;
        let mut limits = options.clip_norm.iter().chain(&options.clip_value);
        limits.try_for_each(|&most| check_amount("clipping limit", most))?;
        let outputs = graph.output_ports();
        if outputs.iter().all(|port| port.name != loss) {
            return Err(no_such("output", loss, outputs.iter().map(|port| port.name.as_str())));
        }
        let (own, seed) = (options.clone(), options.seed);
        let adopt = Arc::new(move |graph: &Graph| choose::adopt_defaults(graph, &own));
        let graph = reading(graph, || graph.changed(adopt))?;
        let model = Model { graph, loss: loss.into(), optimizer, options, restored: Vec::new() };
        let (usual, mut store) = (model.usual_step()?, Store::default());
        let device = match &usual {
            Some(step) => store.enter(step).map(|_| step.module.device().into())?,
            None => crate::compile(&model.graph, &model.options.compile)?.device().into(),
        };
        Ok(Self { store, usual, variants: Variants::default(), model, device, steps: 0, seed })
    }

    /// Takes a step on a batch. The outputs are the model's, from before the update.
    pub fn step(&mut self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Outputs> {
        self.step_with(inputs, &StepOptions::new())
    }

    /// As [`Trainer::step`], with a learning rate of its own or limits.
    pub fn step_with(
        &mut self,
        inputs: &[(impl AsRef<str>, Tensor)],
        options: &StepOptions,
    ) -> Result<Outputs> {
        let run =
            |state: &mut State, inputs: &Named| Ok((state.run_with(inputs, &options.run)?, ()));
        self.take_step(inputs, options, run).map(|(outputs, ())| outputs)
    }

    /// Takes a step, and shows where its time went.
    pub fn profile(&mut self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<(Outputs, Profile)> {
        let run = |state: &mut State, inputs: &Named| state.profile(inputs, ProfileOptions::new());
        self.take_step(inputs, &StepOptions::new(), run)
    }

    fn take_step<T>(
        &mut self,
        inputs: &[(impl AsRef<str>, Tensor)],
        options: &StepOptions,
        run: impl Fn(&mut State, &Named) -> Result<(Outputs, T)>,
    ) -> Result<(Outputs, T)> {
        let (arguments, model) = (self.arguments(inputs, options)?, &self.model);
        let draw = self.seed.wrapping_mul(SEED_STRIDE).wrapping_add(self.steps);
        let mut run_step = |step: &Arc<Step>| {
            let mut arguments = arguments.clone();
            if step.module.input_position(Graph::DRAW).is_ok() {
                arguments.push((Graph::DRAW.into(), Scalar::from_bits(DType::I64, draw).into()));
            }
            run(self.store.enter(step)?, &arguments)
        };
        let given = call(inputs);
        let usual = self.usual.as_ref().filter(|_| model.graph.serves(&given));
        let (outputs, more) = match usual.map(&mut run_step).transpose() {
            Ok(Some(done)) => done,
            other => {
                let (tried, compile) = ((&model.graph, other.err()), |x: &Graph| model.compile(x));
                let (outputs, more) = self.variants.serve(tried, given, compile, run_step)?;
                (outputs.with_real_shapes()?, more)
            }
        };
        self.steps += 1;
        Ok((outputs, more))
    }

    fn arguments(
        &self,
        inputs: &[(impl AsRef<str>, Tensor)],
        options: &StepOptions,
    ) -> Result<Named> {
        let Model { graph, optimizer, .. } = &self.model;
        let rate = options.learning_rate.unwrap_or(optimizer.learning_rate());
        check_amount("learning rate", rate)?;
        let mut arguments = Vec::new();
        for (name, tensor) in inputs {
            let (name, known) = (name.as_ref(), graph.inputs().iter().map(|x| x.name.as_str()));
            if !known.clone().any(|own| own == name) {
                return Err(no_such("input", name, known));
            }
            ensure!(name != Graph::DRAW, Input, "the trainer's seed chooses the draws");
            arguments.push((name.into(), tensor.clone()));
        }
        for (position, factor) in optimizer.factors(self.steps + 1, rate).iter().enumerate() {
            arguments.push((step::factor(position), Scalar::from_f64(DType::F64, *factor).into()));
        }
        Ok(arguments)
    }

    /// How many steps it has taken.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The device that it runs on, such as `cpu` or `cuda:0`.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The names and types of the weights that the optimiser changes. For a
    /// [deferred](Graph::is_deferred) graph, these are the ones that the steps so far have used.
    pub fn parameters(&self) -> &[Port] {
        &self.store.parameters
    }

    /// Copies of the parameters, the running statistics and any other weights that a checkpoint
    /// changed, as they are now.
    pub fn weights(&self) -> Result<Vec<(String, Tensor)>> {
        let held = self.store.parameters.iter().chain(&self.store.statistics);
        let held = held.map(|port| Ok((port.name.clone(), self.store.get(&port.name)?)));
        held.chain(self.restored().map(Ok)).collect()
    }

    /// The weights from a checkpoint that no step has changed since.
    fn restored(&self) -> impl Iterator<Item = (String, Tensor)> {
        let is_held = |name: &str| self.store.ports().any(|port| port.name == name);
        self.model.restored.iter().filter(move |(name, _)| !is_held(name)).cloned()
    }

    /// The model, with its weights as they are now.
    pub fn graph(&self) -> Result<Graph> {
        let weights = self.weights()?;
        self.model.graph.changed(Arc::new(move |graph: &Graph| with_weights(graph, &weights)))
    }

    /// Writes a `.safetensors` file from which the run can go on. If that fails, an existing file
    /// is untouched.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        let state = self.store.all()?.into_iter().chain(self.restored()).collect();
        Checkpoint::new(self.steps, self.seed, state).write(path.as_ref())
    }

    /// Goes on from a checkpoint of the same model, optimiser and parameters. On the CPU the steps
    /// that follow give the very bits that they would have given without the break.
    ///
    /// A damaged file is refused, and a failure changes nothing.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let checkpoint @ Checkpoint { steps, seed, .. } = Checkpoint::read(path)?;
        let Resumed { state, restored } =
            self.resume(checkpoint).map_err(|error| error.at(path.display()))?;
        let mut store = self.store.with_values(state);
        // Weights that are not trained are compiled into the steps.
        let is_stale = restored != self.model.restored;
        let model = Model { restored, ..self.model.clone() };
        let usual = if is_stale { model.usual_step()? } else { self.usual.clone() };
        usual.iter().try_for_each(|step| store.enter(step).map(drop))?;
        if is_stale {
            self.variants = Variants::default();
        }
        (self.store, self.usual, self.model) = (store, usual, model);
        (self.steps, self.seed) = (steps, seed);
        Ok(())
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("device", &self.device())
            .field("optimizer", &self.model.optimizer)
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}
