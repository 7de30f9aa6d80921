//! Training, with each step one call of one compiled program.

mod checkpoint;
mod choose;
pub mod optim;
mod options;
mod resume;
mod step;

use std::fmt;
use std::path::Path;

use tenfuse_ir::{DType, Graph, Port, Result, Scalar, Tensor, ensure};
use tenfuse_passes::training::replace_weights;

use self::checkpoint::Checkpoint;
use self::optim::{Optimizer, check_amount};
pub use self::options::{StepOptions, TrainOptions};
use self::resume::Resumed;
use crate::load::reading;
use crate::{Module, Outputs, Profile, ProfileOptions, State};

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
    state: State,
    module: Module,
    graph: Graph,
    loss: String,
    optimizer: Optimizer,
    options: TrainOptions,
    /// Weights that are not trained, but to which a checkpoint gave other values than the graph's.
    restored: Named,
    /// What the state holds: parameters, running statistics, and then the optimiser's slots.
    held: Vec<Port>,
    /// How many of those are parameters, and how many are weights of either kind.
    parameters: usize,
    weights: usize,
    steps: u64,
    seed: u64,
}

impl Trainer {
    /// Compiles a step that makes the output `loss`, or its sum, smaller.
    pub fn new(
        graph: &Graph,
        loss: &str,
        optimizer: impl Into<Optimizer>,
        options: &TrainOptions,
    ) -> Result<Self> {
        reading(graph, || Self::compile(graph, loss, optimizer.into(), options))
    }

    fn compile(
        graph: &Graph,
        loss: &str,
        optimizer: Optimizer,
        options: &TrainOptions,
    ) -> Result<Self> {
        let graph = choose::adopt_defaults(graph, options)?;
        let step = step::build(&graph, loss, &optimizer, options)?;
        let pairs: Vec<_> =
            step.state.iter().map(|(name, _)| (step::next(name), name.clone())).collect();
        // The weights are copied out of their files, since a step that had read a changed file
        // could not be undone.
        let mut compile = options.compile.clone().outlive_files();
        compile.updates.clone_from(&pairs);
        let module = crate::compile(&step.graph, &compile)?;
        let mut state = module.carry(&pairs)?;
        state.set(&step.state)?;
        Ok(Self {
            state,
            module,
            graph,
            loss: loss.into(),
            optimizer,
            options: options.clone(),
            restored: Vec::new(),
            held: step.state.iter().map(|(name, tensor)| Port::new(name, tensor.ty())).collect(),
            parameters: step.parameters,
            weights: step.weights,
            steps: 0,
            seed: options.seed,
        })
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
        let outputs = self.state.run_with(&self.arguments(inputs, options)?, &options.run)?;
        self.steps += 1;
        Ok(outputs)
    }

    /// Takes a step, and shows where its time went.
    pub fn profile(&mut self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<(Outputs, Profile)> {
        let arguments = self.arguments(inputs, &StepOptions::new())?;
        let profiled = self.state.profile(&arguments, ProfileOptions::new())?;
        self.steps += 1;
        Ok(profiled)
    }

    fn arguments(
        &self,
        inputs: &[(impl AsRef<str>, Tensor)],
        options: &StepOptions,
    ) -> Result<Vec<(String, Tensor)>> {
        let rate = options.learning_rate.unwrap_or(self.optimizer.learning_rate());
        check_amount("learning rate", rate)?;
        let mut arguments = Vec::new();
        for (name, tensor) in inputs {
            let (name, known) =
                (name.as_ref(), self.graph.inputs().iter().map(|x| x.name.as_str()));
            if !known.clone().any(|own| own == name) {
                return Err(tenfuse_passes::no_such("input", name, known));
            }
            ensure!(name != Graph::DRAW, Input, "the trainer's seed chooses the draws");
            arguments.push((name.into(), tensor.clone()));
        }
        for (position, factor) in self.optimizer.factors(self.steps + 1, rate).iter().enumerate() {
            arguments.push((step::factor(position), Scalar::from_f64(DType::F64, *factor).into()));
        }
        if self.module.input_position(Graph::DRAW).is_ok() {
            let draw = self.seed.wrapping_mul(SEED_STRIDE).wrapping_add(self.steps);
            arguments.push((Graph::DRAW.into(), Scalar::from_bits(DType::I64, draw).into()));
        }
        Ok(arguments)
    }

    /// How many steps it has taken.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The device that it runs on, such as `cpu` or `cuda:0`.
    pub fn device(&self) -> &str {
        self.module.device()
    }

    /// The names and types of the weights that the optimiser changes.
    pub fn parameters(&self) -> &[Port] {
        &self.held[..self.parameters]
    }

    /// Copies of the parameters, the running statistics and any other weights that a checkpoint
    /// changed, as they are now.
    pub fn weights(&self) -> Result<Vec<(String, Tensor)>> {
        self.values(self.weights)
    }

    fn values(&self, count: usize) -> Result<Named> {
        let value = |port: &Port| Ok((port.name.clone(), self.state.get(&port.name)?));
        self.held[..count].iter().map(value).chain(self.restored.iter().cloned().map(Ok)).collect()
    }

    /// The model, with its weights as they are now.
    pub fn graph(&self) -> Result<Graph> {
        with_weights(&self.graph, &self.weights()?)
    }

    /// Writes a `.safetensors` file from which the run can go on. If that fails, an existing file
    /// is untouched.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        let state = self.values(self.held.len())?;
        Checkpoint::new(self.steps, self.seed, state.into_iter().collect()).write(path.as_ref())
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
        if restored == self.restored {
            self.state.set(&state)?;
        } else {
            // Weights that are not trained are compiled into the step.
            let model = with_weights(&self.graph, &restored)?;
            let mut fresh = Self::new(&model, &self.loss, self.optimizer.clone(), &self.options)?;
            fresh.state.set(&state)?;
            *self = Self { graph: self.graph.clone(), restored, ..fresh };
        }
        (self.steps, self.seed) = (steps, seed);
        Ok(())
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("device", &self.device())
            .field("optimizer", &self.optimizer)
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}
