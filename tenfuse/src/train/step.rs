//! Compiling a whole step: forward, backward and update.

use rustc_hash::FxHashSet;
use tenfuse_ir::formula::formula;
use tenfuse_ir::{
    BinaryOp, Builder, DType, Graph, Op, Origin, Port, ReduceOp, Result, Size, TensorType, UnaryOp,
    Value,
};
use tenfuse_passes::training::{freeze_except, training_mode, weights_to_inputs};
use tenfuse_passes::{Differentiated, differentiate};

use super::choose::choose;
use super::optim::{FACTORS, Optimizer};
use super::{Named, TrainOptions};
use crate::Module;

/// What PyTorch adds to the norm that it clips by.
const NORM_EPSILON: f64 = 1e-6;

/// A compiled step, whose inputs include all that it changes.
pub(super) struct Step {
    pub module: Module,
    /// Each with its first value.
    pub parameters: Named,
    pub statistics: Named,
    /// The optimiser's state, which starts as zeros.
    pub slots: Vec<Port>,
    /// For each of those, the output that has its next value, and its own name.
    pub pairs: Vec<(String, String)>,
}

/// The output that a part of the state is after a step.
fn next(name: &str) -> String {
    format!("tenfuse.next.{name}")
}

/// The name of one of the tensors that the optimiser keeps for a parameter.
pub(super) fn slot(slot: &str, parameter: &str) -> String {
    format!("optimizer.{slot}.{parameter}")
}

/// The rank-0 f64 input for one of [`Optimizer::factors`].
pub(super) fn factor(position: usize) -> String {
    format!("tenfuse.factor.{position}")
}

pub(super) fn compile(
    graph: &Graph,
    loss: &str,
    optimizer: &Optimizer,
    options: &TrainOptions,
) -> Result<Step> {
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
        // An update can be in place only if it comes after everything else. `recall` keeps it from
        // fusing into the kernel that computes the gradient.
        let recalled = b.add(Op::Recall, &[*gradient])?;
        *gradient = b.cast(recalled, b.dtype(recalled).computed())?;
    }
    clip(&mut b, &mut gradients, options)?;
    let number = TensorType::new::<Size>(DType::F64, []);
    let factors = (0..FACTORS).map(|position| b.input(&factor(position), number.clone(), None));
    let factors: Vec<Value> = factors.collect::<Result<_>>()?;

    let mut state = Vec::new();
    for (((name, tensor), value), gradient) in parameters.iter().zip(values).zip(gradients) {
        b.set_origin(Origin::new(name, "Optimizer"));
        let (ty, first) = (b[gradient].ty.clone(), state.len());
        let mut slots = Vec::new();
        for slot in optimizer.slots() {
            let name = self::slot(slot, name);
            slots.push(b.input(&name, ty.clone(), None)?);
            state.push(Port::new(name, TensorType::new(ty.dtype, tensor.shape().iter().copied())));
        }
        let mut own = [value; FACTORS];
        for (own, &factor) in own.iter_mut().zip(&factors) {
            *own = b.cast(factor, ty.dtype)?;
        }
        let old = b.cast(value, ty.dtype)?;
        let new = optimizer.update(&mut b, [old, gradient], &mut slots, own)?;
        let new = b.cast(new, tensor.dtype())?;
        b.output(&next(name), new)?;
        state[first..]
            .iter()
            .zip(slots)
            .try_for_each(|(port, x)| b.output(&next(&port.name), x))?;
    }
    let graph = weights_to_inputs(&b.finish()?, &changing)?;
    let names = changing.iter().map(|(name, _)| &**name).chain(state.iter().map(|x| &*x.name));
    let pairs = Vec::from_iter(names.map(|name| (next(name), name.to_owned())));
    // The weights are copied out of their files, since a step that had read a changed file could not
    // be undone.
    let mut compile = options.compile.clone().outlive_files();
    compile.updates.clone_from(&pairs);
    let [parameters, statistics] = [parameters, statistics]
        .map(|weights| weights.into_iter().map(|(name, x)| (name.to_string(), x)).collect());
    let module = crate::compile(&graph, &compile)?;
    Ok(Step { module, parameters, statistics, slots: state, pairs })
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
