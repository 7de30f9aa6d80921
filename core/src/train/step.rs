//! Compiling a whole step: forward, backward and update.

use rustc_hash::FxHashSet;
use tenfuse_ir::formula::formula;
use tenfuse_ir::{Builder, DType, Graph, Op, Origin, Port, Result, Size, TensorType, Value};
use tenfuse_passes::training::{freeze_except, training_mode, weights_to_inputs};
use tenfuse_passes::{Differentiated, differentiate};

use super::choose::{choose, groups_of};
use super::optim::{FACTORS, Optimizer};
use super::{Named, TrainOptions, counters, gradients};
use crate::{CompileOptions, Module};

/// The rank-0 f64 input with a learning rate for one step, or NaN for the usual one.
pub(super) const RATE: &str = "tenfuse.learning_rate";
/// The output that is differentiated in place of the loss, if that is scaled.
const SCALED: &str = "tenfuse.scaled_loss";
/// The slot with the sum of the gradients that wait for an update.
const GRADIENT: &str = "gradient";
/// The slot with what rounding to a half type took from a parameter. Their sum is the f32 master.
const REMAINDER: &str = "remainder";

/// A compiled step, whose inputs include all that it changes.
pub(super) struct Step {
    pub module: Module,
    pub state: Carried,
}

/// What a step changes, besides the counters.
pub(super) struct Carried {
    /// Each with its first value.
    pub parameters: Named,
    pub statistics: Named,
    /// The optimiser's state, which starts as zeros.
    pub slots: Vec<Port>,
    /// For each of those and each counter, the output that has its next value, and its own name.
    pub pairs: Vec<(String, String)>,
}

/// The output that a part of the state is after a step.
pub(super) fn next(name: &str) -> String {
    format!("tenfuse.next.{name}")
}

/// The name of one of the tensors that are kept for a parameter.
fn slot(slot: &str, parameter: &str) -> String {
    format!("optimizer.{slot}.{parameter}")
}

/// Whether a slot may be missing from a checkpoint, which then had another accumulation or precision.
pub(super) fn may_start_late(name: &str) -> bool {
    [GRADIENT, REMAINDER].iter().any(|kind| name.starts_with(&slot(kind, "")))
}

/// What a step does.
#[derive(Clone)]
pub(super) struct Recipe {
    pub loss: String,
    pub optimizer: Optimizer,
    pub options: TrainOptions,
}

impl Recipe {
    /// The names of the tensors that are kept for a parameter of a type.
    pub fn slots(&self, parameter: &str, dtype: DType) -> impl Iterator<Item = String> {
        let further =
            [(GRADIENT, self.options.accumulate > 1), (REMAINDER, self.has_master(dtype))];
        let further = further.into_iter().filter_map(|(name, is_kept)| is_kept.then_some(name));
        self.optimizer.slots().iter().copied().chain(further).map(|name| slot(name, parameter))
    }

    fn has_master(&self, dtype: DType) -> bool {
        self.options.precision.is_some() && dtype.is_half()
    }

    pub fn scales_loss(&self) -> bool {
        self.options.precision == Some(DType::F16)
    }

    pub fn compile_options(&self) -> CompileOptions {
        let TrainOptions { compile, precision, .. } = &self.options;
        precision.iter().copied().fold(compile.clone(), CompileOptions::precision)
    }

    pub fn compile(&self, graph: &Graph) -> Result<Step> {
        let (graph, state) = self.build(graph)?;
        // The weights are copied out of their files, since a step that had read a changed file could
        // not be undone.
        let mut options = self.compile_options().outlive_files();
        options.updates.clone_from(&state.pairs);
        Ok(Step { module: crate::compile(&graph, &options)?, state })
    }

    /// The graph of a step.
    pub fn build(&self, graph: &Graph) -> Result<(Graph, Carried)> {
        let (parameters, statistics) = choose(graph, &self.options)?;
        let groups = groups_of(graph, &parameters, &self.options)?;
        let changing: Vec<_> = parameters.iter().chain(&statistics).cloned().collect();
        let names: FxHashSet<&str> = changing.iter().map(|(name, _)| &**name).collect();
        let mut graph = freeze_except(graph, &|name| names.contains(name))?;
        if !self.options.inference_mode {
            graph = training_mode(&graph, &next)?;
        }
        let wrt: Vec<&str> = parameters.iter().map(|(name, _)| &**name).collect();
        let (mut b, values, mut gradients) = self.differentiate(graph, &wrt)?;

        let (mut slots, mut held) = (Vec::new(), Vec::new());
        for ((name, tensor), gradient) in parameters.iter().zip(&mut gradients) {
            b.set_origin(Origin::new(name, "Optimizer"));
            let ty = TensorType::new(tensor.dtype().computed(), tensor.shape().iter().copied());
            let own = Vec::from_iter(self.slots(name, tensor.dtype()));
            let inputs = own.iter().map(|name| b.input(name, ty.clone(), None));
            let inputs: Vec<Value> = inputs.collect::<Result<_>>()?;
            if self.options.accumulate > 1 {
                let sum = inputs[self.optimizer.slots().len()];
                *gradient = formula(&mut b, [sum, *gradient], |[sum, gradient]| sum + gradient)?;
            }
            slots.extend(own.into_iter().map(|name| Port::new(name, ty.clone())));
            held.push(inputs);
        }
        b.set_origin(Origin::new("optimizer", "Optimizer"));
        let is_finite = gradients::are_finite(&mut b, &gradients)?;
        let (batches, scales) = (self.options.accumulate, self.scales_loss());
        let [is_last, is_made] = counters::advance(&mut b, is_finite, batches, scales)?;
        let clipped = gradients::clip(&mut b, gradients.clone(), &self.options)?;
        let settings = self.groups(&mut b)?;

        // A batch that gives no gradient must not spoil the running statistics either.
        for mut output in b.take_outputs() {
            if let Some((name, tensor)) = statistics.iter().find(|(x, _)| next(x) == output.name) {
                let old = b.add(Op::weight(name.clone(), tensor.clone(), false), &[])?;
                output.value = b.select(is_finite, output.value, old)?;
            }
            b.output(&output.name, output.value)?;
        }
        for (at, (name, tensor)) in parameters.iter().enumerate() {
            b.set_origin(Origin::new(name, "Optimizer"));
            let (optimizer, factors) = &settings[groups[at].map_or(0, |group| group + 1)];
            let (dtype, own, kept) = (tensor.dtype(), optimizer.slots().len(), &held[at]);
            let remainder = kept.last().copied().filter(|_| self.has_master(dtype));
            let mut old = b.cast(values[at], dtype.computed())?;
            if let Some(remainder) = remainder {
                old = formula(&mut b, [old], |[old]| old + remainder)?;
            }
            let mut after = kept[..own].to_vec();
            let master = optimizer.update(&mut b, [old, clipped[at]], &mut after, *factors)?;
            for (new, &old) in after.iter_mut().zip(kept) {
                *new = b.select(is_made, *new, old)?;
            }
            if batches > 1 {
                after.push(formula(&mut b, [gradients[at]], |[sum]| sum.unless(is_last, 0.0))?);
            }
            let new = b.cast(master, dtype)?;
            if let Some(remainder) = remainder {
                let left = formula(&mut b, [master, new], |[all, new]| all - new.cast(DType::F32))?;
                after.push(b.select(is_made, left, remainder)?);
            }
            let new = b.select(is_made, new, values[at])?;
            b.output(&next(name), new)?;
            self.slots(name, dtype).zip(after).try_for_each(|(x, new)| b.output(&next(&x), new))?;
        }

        let graph = weights_to_inputs(&b.finish()?, &changing)?;
        let names = changing.iter().map(|(name, _)| &**name).chain(slots.iter().map(|x| &*x.name));
        let pairs = names.chain(counters::ALL).map(|name| (next(name), name.to_owned())).collect();
        let [parameters, statistics] = [parameters, statistics]
            .map(|weights| weights.into_iter().map(|(name, x)| (name.to_string(), x)).collect());
        Ok((graph, Carried { parameters, statistics, slots, pairs }))
    }

    /// The graph with the counters, the parameters, and this batch's share of each one's gradient.
    fn differentiate(
        &self,
        graph: Graph,
        wrt: &[&str],
    ) -> Result<(Builder, Vec<Value>, Vec<Value>)> {
        let (mut b, origin) = (Builder::from(graph), Origin::new("optimizer", "Optimizer"));
        b.set_origin(origin.clone());
        counters::declare(&mut b)?;
        let loss = b.outputs().iter().find(|output| output.name == self.loss).map(|x| x.value);
        let scaled = loss.filter(|&loss| self.scales_loss() && b.dtype(loss).is_float());
        if let Some(loss) = scaled {
            let (wide, scale) = (b.dtype(loss).computed(), counters::loss_scale(&mut b)?);
            let loss = formula(&mut b, [loss, scale], |[x, by]| x.cast(wide) * by.cast(wide))?;
            b.output(SCALED, loss)?;
        }
        let of = if scaled.is_some() { SCALED } else { &self.loss };
        let Differentiated { builder: mut b, gradients, .. } =
            differentiate(&b.finish()?, of, wrt, None)?;
        b.set_origin(origin);
        for output in b.take_outputs().into_iter().filter(|output| output.name != SCALED) {
            b.output(&output.name, output.value)?;
        }

        let batches = self.options.accumulate;
        let mut share = b.scalar(tenfuse_ir::Scalar::from_f64(DType::F64, 1.0 / batches as f64));
        if scaled.is_some() {
            let scale = counters::loss_scale(&mut b)?;
            share = formula(&mut b, [share, scale], |[share, scale]| share / scale)?;
        }
        let (values, mut gradients): (Vec<Value>, Vec<Value>) = gradients.into_iter().unzip();
        for gradient in &mut gradients {
            // An update can be in place only if it comes after everything else. `recall` keeps it from
            // fusing into the kernel that computes the gradient.
            let (recalled, wide) =
                (b.add(Op::Recall, &[*gradient])?, b.dtype(*gradient).computed());
            *gradient = b.cast(recalled, wide)?;
            if batches > 1 || scaled.is_some() {
                *gradient = formula(&mut b, [*gradient, share], |[g, by]| g * by.cast(wide))?;
            }
        }
        Ok((b, values, gradients))
    }

    /// The optimiser and this step's factors: for the parameters of no group, and then for each group.
    fn groups(&self, b: &mut Builder) -> Result<Vec<(Optimizer, [Value; FACTORS])>> {
        let unset = tenfuse_ir::Scalar::from_f64(DType::F64, f64::NAN).into();
        let given = b.input(RATE, TensorType::new::<Size>(DType::F64, []), Some(unset))?;
        let made = b.cast(counters::get(b, counters::UPDATES), DType::F64)?;
        let usual = self.optimizer.learning_rate();
        let groups = self.options.groups.iter().map(|group| self.optimizer.within(group));
        let each = [self.optimizer.clone()].into_iter().chain(groups).map(|optimizer| {
            let own = optimizer.learning_rate();
            let rate = formula(b, [given, made], |[given, made]| {
                let scheduled = self.options.schedule.factor(made) * own;
                let in_proportion = match usual {
                    _ if own == usual => given,
                    0.0 => given.like(own).unless(given.equals(0.0), 0.0),
                    _ => given * (own / usual),
                };
                in_proportion.unless(given.differs(given), scheduled)
            })?;
            let factors = optimizer.factors(b, made, rate)?;
            Ok((optimizer, factors))
        });
        each.collect()
    }
}
