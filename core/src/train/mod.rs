//! Training, with each step one call of one compiled program.

mod checkpoint;
mod choose;
mod counters;
mod evaluate;
mod fit;
mod gradients;
mod object;
pub mod optim;
mod options;
mod resume;
mod schedule;
mod step;
mod store;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tenfuse_ir::{DType, Graph, Port, Result, Scalar, Tensor, ensure};
use tenfuse_passes::no_such;
use tenfuse_passes::training::replace_weights;

use self::checkpoint::Checkpoint;
use self::evaluate::Evaluator;
pub use self::fit::{Course, FitOptions};
use self::optim::{Optimizer, check_amount};
pub use self::options::{StepOptions, TrainOptions};
use self::resume::Resumed;
use self::step::{Recipe, Step};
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
/// # let graph = tenfuse::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../tenfuse/tests/models/line.tfir"))?;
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
    /// How far [`Trainer::fit`] has come: its finished epochs, and the batches of the next.
    position: [u64; 2],
    /// What has been compiled from the weights as they are now.
    evaluator: Evaluator,
}

/// What a step is compiled from.
#[derive(Clone)]
struct Model {
    graph: Graph,
    recipe: Recipe,
    /// Weights that the store lacks, but to which a checkpoint gave other values than the graph's.
    restored: Named,
}

impl Model {
    fn compile(&self, graph: &Graph) -> Result<Arc<Step>> {
        reading(graph, || {
            let restored = (!self.restored.is_empty()).then(|| with_weights(graph, &self.restored));
            let graph = restored.transpose()?.unwrap_or_else(|| graph.clone());
            self.recipe.compile(&graph).map(Arc::new)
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
        options.check(&optimizer)?;
        let outputs = graph.output_ports();
        if outputs.iter().all(|port| port.name != loss) {
            return Err(no_such("output", loss, outputs.iter().map(|port| port.name.as_str())));
        }
        let (own, seed) = (options.clone(), options.seed);
        let adopt = Arc::new(move |graph: &Graph| choose::adopt_defaults(graph, &own));
        let graph = reading(graph, || graph.changed(adopt))?;
        let recipe = Recipe { loss: loss.into(), optimizer, options };
        let model = Model { graph, recipe, restored: Vec::new() };
        let (usual, mut store) = (model.usual_step()?, Store::default());
        let device = match &usual {
            Some(step) => store.enter(step).map(|_| step.module.device().into())?,
            None => crate::compile(&model.graph, &model.recipe.compile_options())?.device().into(),
        };
        let (variants, position, evaluator) = Default::default();
        Ok(Self { store, usual, variants, model, device, steps: 0, seed, position, evaluator })
    }

    /// Takes a step on a batch. The outputs are the model's, from before the update. An update whose
    /// gradient is not finite is left out, and counted in [`Trainer::skipped`].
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
        let draw = self.draw();
        let mut run_step = |step: &Arc<Step>| {
            let mut arguments = arguments.clone();
            if step.module.input_position(Graph::DRAW).is_ok() {
                arguments.push((Graph::DRAW.into(), draw.clone()));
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
        self.evaluator = Evaluator::default();
        Ok((outputs, more))
    }

    /// What chooses the random numbers of the next step.
    fn draw(&self) -> Tensor {
        counters::tensor(self.seed.wrapping_mul(SEED_STRIDE).wrapping_add(self.steps))
    }

    fn arguments(
        &self,
        inputs: &[(impl AsRef<str>, Tensor)],
        options: &StepOptions,
    ) -> Result<Named> {
        let (graph, mut arguments) = (&self.model.graph, Vec::new());
        for (name, tensor) in inputs {
            let (name, known) = (name.as_ref(), graph.inputs().iter().map(|x| x.name.as_str()));
            if !known.clone().any(|own| own == name) {
                return Err(no_such("input", name, known));
            }
            ensure!(name != Graph::DRAW, Input, "the trainer's seed chooses the draws");
            arguments.push((name.into(), tensor.clone()));
        }
        if let Some(rate) = options.learning_rate {
            check_amount("learning rate", rate)?;
            arguments.push((step::RATE.into(), Scalar::from_f64(DType::F64, rate).into()));
        }
        Ok(arguments)
    }

    /// How many steps it has taken.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// How many times it has updated the parameters.
    pub fn updates(&self) -> Result<u64> {
        self.store.count(counters::UPDATES).map(|count| count as u64)
    }

    /// How many updates it has left out, since their gradients were not finite.
    pub fn skipped(&self) -> Result<u64> {
        self.store.count(counters::SKIPPED).map(|count| count as u64)
    }

    /// What the next step multiplies its loss by, if the [precision](TrainOptions::precision) is f16.
    pub fn loss_scale(&self) -> Result<Option<f64>> {
        let halvings =
            self.model.recipe.scales_loss().then(|| self.store.count(counters::HALVINGS));
        Ok(halvings.transpose()?.map(|halvings| counters::scale_after(halvings as f64)))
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
        let mut state = self.store.all()?;
        state.retain(|name, x| {
            !counters::ALL.contains(&name.as_str()) || *x != counters::usual(name, self.steps)
        });
        state.extend(self.restored());
        Checkpoint::new(self.steps, self.seed, self.position, state).write(path.as_ref())
    }

    /// Goes on from a checkpoint of the same model, optimiser and parameters. On the CPU the steps
    /// that follow give the very bits that they would have given without the break.
    ///
    /// A damaged file is refused, and a failure changes nothing.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.go_on_from(Checkpoint::read(path.as_ref())?, path.as_ref())
    }

    fn go_on_from(&mut self, checkpoint: Checkpoint, path: &Path) -> Result<()> {
        let Checkpoint { steps, seed, position, .. } = checkpoint;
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
        (self.steps, self.seed, self.position) = (steps, seed, position);
        self.evaluator = Evaluator::default();
        Ok(())
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("device", &self.device())
            .field("optimizer", &self.model.recipe.optimizer)
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}
