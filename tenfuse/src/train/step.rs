//! Building the graph of a whole step: forward, backward and update.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tenfuse_ir::spell::formula::formula;
use tenfuse_ir::{
    BinaryOp, Builder, DType, Graph, Op, Origin, ReduceOp, Result, Size, Tensor, TensorType,
    UnaryOp, Value, ensure,
};
use tenfuse_passes::training::{
    defaults_to_weights, freeze_except, running_statistics, trainable_weights, training_mode,
    weights_to_inputs,
};
use tenfuse_passes::{Differentiated, differentiate, no_such};

use super::TrainOptions;
use super::optim::{FACTORS, Optimizer, check_amount};

/// What PyTorch adds to the norm that it clips by.
const NORM_EPSILON: f64 = 1e-6;

/// A step, whose inputs include all that it changes.
pub(super) struct Step {
    pub graph: Graph,
    /// The name and first value of each of those: parameters, running statistics, and then slots.
    pub state: Vec<(String, Tensor)>,
    /// How many are parameters, and how many are weights of either kind.
    pub parameters: usize,
    pub weights: usize,
}

/// The output that a part of the state is after a step.
pub(super) fn next(name: &str) -> String {
    format!("tenfuse.next.{name}")
}

/// The rank-0 f64 input for one of [`Optimizer::factors`].
pub(super) fn factor(position: usize) -> String {
    format!("tenfuse.factor.{position}")
}

pub(super) fn build(
    graph: &Graph,
    loss: &str,
    optimizer: &Optimizer,
    options: &TrainOptions,
) -> Result<Step> {
    optimizer.check()?;
    let mut limits = options.clip_norm.iter().chain(&options.clip_value);
    limits.try_for_each(|&most| check_amount("clipping limit", most))?;
    let (parameters, statistics) = choose(graph, options)?;
    let changing: Vec<_> = parameters.iter().chain(&statistics).cloned().collect();
    let names: FxHashSet<&str> = changing.iter().map(|(name, _)| &**name).collect();
    let mut graph = freeze_except(graph, &|name| names.contains(name))?;
    if !options.inference_mode {
        graph = training_mode(&graph, &next)?;
    }

    let wrt: Vec<&str> = parameters.iter().map(|(name, _)| &**name).collect();
    let Differentiated { builder: mut b, gradients, .. } = differentiate(&graph, loss, &wrt, None)?;
    b.set_origin(Origin::new("optimizer", "Optimizer"));
    let (values, mut gradients): (Vec<Value>, Vec<Value>) = gradients.into_iter().unzip();
    for gradient in &mut gradients {
        // Updates must come after everything else, or they could not be in place.
        let recalled = b.add(Op::Recall, &[*gradient])?;
        *gradient = b.cast(recalled, b.dtype(recalled).computed())?;
    }
    clip(&mut b, &mut gradients, options)?;
    let number = TensorType::new::<Size>(DType::F64, []);
    let factors = (0..FACTORS).map(|position| b.input(&factor(position), number.clone(), None));
    let factors: Vec<Value> = factors.collect::<Result<_>>()?;

    let mut state: Vec<_> =
        changing.iter().map(|(name, x)| (name.to_string(), x.clone())).collect();
    for (((name, tensor), value), gradient) in parameters.iter().zip(values).zip(gradients) {
        b.set_origin(Origin::new(name, "Optimizer"));
        let (ty, first) = (b[gradient].ty.clone(), state.len());
        let mut slots = Vec::new();
        for slot in optimizer.slots() {
            let name = format!("optimizer.{slot}.{name}");
            slots.push(b.input(&name, ty.clone(), None)?);
            state.push((name, Tensor::from_fill(ty.dtype, tensor.shape(), |_| Ok(()))?));
        }
        let mut own = [value; FACTORS];
        for (own, &factor) in own.iter_mut().zip(&factors) {
            *own = b.cast(factor, ty.dtype)?;
        }
        let old = b.cast(value, ty.dtype)?;
        let new = optimizer.update(&mut b, [old, gradient], &mut slots, own)?;
        let new = b.cast(new, tensor.dtype())?;
        b.output(&next(name), new)?;
        state[first..].iter().zip(slots).try_for_each(|((name, _), x)| b.output(&next(name), x))?;
    }
    let graph = weights_to_inputs(&b.finish()?, &changing)?;
    Ok(Step { graph, state, parameters: parameters.len(), weights: changing.len() })
}

type Weights = Vec<(Arc<str>, Tensor)>;

fn matches(pattern: &str, name: &str) -> bool {
    pattern == name || pattern.strip_suffix('*').is_some_and(|start| name.starts_with(start))
}

/// Makes weights of the inputs whose defaults are to be trained, as when an ONNX file lists its
/// initializers as inputs.
pub(super) fn adopt_defaults(graph: &Graph, options: &TrainOptions) -> Result<Graph> {
    defaults_to_weights(graph, &|name, default| {
        let is_among = |patterns: &[String]| patterns.iter().any(|pattern| matches(pattern, name));
        let wanted = options.parameters.as_deref().map_or(!default.shape().is_empty(), is_among);
        wanted && !is_among(&options.frozen)
    })
}

/// The parameters, and the running statistics that will be updated.
fn choose(graph: &Graph, options: &TrainOptions) -> Result<(Weights, Weights)> {
    let mut all = graph.weights()?;
    let optional = graph.inputs().iter().filter(|input| input.default.is_some());
    let stays = |pattern: &String| {
        options.frozen.contains(pattern) && optional.clone().any(|x| matches(pattern, &x.name))
    };
    for pattern in options.parameters.iter().flatten().chain(&options.frozen) {
        if !all.iter().any(|(name, _)| matches(pattern, name)) && !stays(pattern) {
            return Err(no_such("weight", pattern, all.iter().map(|(name, _)| &**name)));
        }
    }
    let is_frozen = |name: &str| options.frozen.iter().any(|pattern| matches(pattern, name));
    let kept: FxHashSet<_> = running_statistics(graph).into_iter().map(|(name, _)| name).collect();
    let trainable = trainable_weights(graph);
    // A file may hold weights that no node reads, or that only decided a shape.
    let read = freeze_except(graph, &|_| true)?.weights()?;
    let read: FxHashSet<_> = read.into_iter().map(|(name, _)| name).collect();
    all.retain(|(name, _)| read.contains(name));
    all.retain(|(name, tensor)| {
        let wanted = options.parameters.as_ref().map_or(trainable.contains(name), |patterns| {
            patterns.iter().any(|pattern| matches(pattern, name))
        });
        wanted && tensor.dtype().is_float() && !is_frozen(name) && !kept.contains(name)
    });
    ensure!(!all.is_empty(), Input, "the model has no weight to train");
    if options.inference_mode {
        return Ok((all, Vec::new()));
    }
    Ok((all, running_statistics(&freeze_except(graph, &|name| !is_frozen(name))?)))
}

fn clip(b: &mut Builder, gradients: &mut [Value], options: &TrainOptions) -> Result<()> {
    if let Some(most) = options.clip_value {
        for g in &mut *gradients {
            *g = formula(b, [*g], |[g]| g.max(-most).min(most))?;
        }
    }
    let Some(most) = options.clip_norm else { return Ok(()) };
    let mut total = b.scalar(tenfuse_ir::Scalar::from_f64(DType::F64, 0.0));
    for &g in &*gradients {
        // Rows are summed first, since threads share out rows.
        let axes: Vec<usize> = (0..b[g].ty.rank()).collect();
        let (first, rest) = axes.split_at(axes.len().min(1));
        let sum = formula(b, [g], |[g]| {
            (g * g).reduce(ReduceOp::Sum, rest).cast(DType::F64).reduce(ReduceOp::Sum, first)
        })?;
        let sum = b.reshape(sum, &[])?;
        total = b.binary(BinaryOp::Add, total, sum)?;
    }
    let scale = formula(b, [total], |[total]| {
        (total.like(most) / (total.map(UnaryOp::Sqrt) + NORM_EPSILON)).min(1.0)
    })?;
    for g in gradients {
        let dtype = b.dtype(*g);
        *g = formula(b, [*g, scale], |[g, scale]| g * scale.cast(dtype))?;
    }
    Ok(())
}
