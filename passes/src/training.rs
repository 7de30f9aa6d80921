//! Making a graph one that can be trained.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::formula::formula;
use tenfuse_ir::graph::{Control, Input};
use tenfuse_ir::{
    BinaryOp, Builder, Composite, DType, Graph, Op, Real, Result, Size, Tensor, TensorType, Value,
    ensure,
};

use crate::autodiff::lift_weights;
pub use crate::autodiff::{lineages, trainable_weights};
use crate::rewrite::{rewrite, rewrite_into};

/// A weight's name and tensor.
type Weight = (Arc<str>, Tensor);

/// Makes constants of the weights that `keep` does not accept.
pub fn freeze_except(graph: &Graph, keep: &dyn Fn(&str) -> bool) -> Result<Graph> {
    graph.map_functions(|function| {
        rewrite(function, |b, site| match &site.node.op {
            Op::Weight { name, tensor, .. } if !keep(name) => {
                b.add(Op::Constant(tensor.clone()), &[]).map(Some)
            }
            _ => Ok(None),
        })
    })
}

/// Turns inputs into weights, if their defaults are floats of a fixed shape that are `chosen`.
pub fn defaults_to_weights(graph: &Graph, chosen: &dyn Fn(&Input) -> bool) -> Result<Graph> {
    let weights = graph.inputs().iter().filter_map(|input| {
        let (ty, default) = (&graph[input.value].ty, input.default.as_ref()?);
        let fits = ty.dtype.is_float() && *ty == default.ty() && chosen(input);
        let (name, lineage) = (input.name.as_str(), input.lineage.clone());
        fits.then(|| (input.value, Op::weight_with(name, default.clone(), true, lineage)))
    });
    let mut weights: FxHashMap<Value, Op> = weights.collect();
    if weights.is_empty() {
        return Ok(graph.clone());
    }
    graph.require_specialized()?;
    change_inputs(graph, |b, input, ty| match weights.remove(&input.value) {
        Some(weight) => b.add(weight, &[]),
        None => b.input_with(&input.name, ty, input.default, input.lineage),
    })
}

/// Gives inputs defaults, or other ones.
pub fn with_defaults(graph: &Graph, default: &dyn Fn(&str) -> Option<Tensor>) -> Result<Graph> {
    change_inputs(graph, |b, input, ty| {
        b.input_with(&input.name, ty, default(&input.name).or(input.default), input.lineage)
    })
}

/// Each node becomes exactly one node, so values keep their numbers.
fn change_inputs(
    graph: &Graph,
    mut declare: impl FnMut(&mut Builder, Input, TensorType) -> Result<Value>,
) -> Result<Graph> {
    let mut b = Builder::new();
    for (_, node) in graph.nodes() {
        b.set_origin(node.origin.clone());
        match node.op {
            Op::Input(position) => {
                declare(&mut b, graph.inputs()[position].clone(), node.ty.clone())?
            }
            _ => b.copy(node, &node.inputs),
        };
    }
    graph.guards().iter().try_for_each(|guard| b.guard(guard.clone()))?;
    graph.functions().iter().try_for_each(|(name, function)| b.define(name, function.clone()))?;
    graph.outputs().iter().try_for_each(|output| b.output(&output.name, output.value))?;
    b.finish()
}

/// Turns weights into further inputs, in this order, with their names.
pub fn weights_to_inputs(graph: &Graph, weights: &[Weight]) -> Result<Graph> {
    let graph = lift_weights(graph, weights)?;
    let mut b = Builder::like(&graph)?;
    let mut inputs = FxHashMap::default();
    for (name, tensor) in weights {
        b.set_origin(tenfuse_ir::Origin::new(name, "Weight"));
        inputs.insert(name, b.input(name, tensor.ty(), None)?);
    }
    rewrite_into(b, &graph, |_, site| match &site.node.op {
        Op::Weight { name, .. } => Ok(inputs.get(name).copied()),
        _ => Ok(None),
    })
}

/// Gives weights other values, of the same types.
pub fn replace_weights(graph: &Graph, values: &FxHashMap<&str, &Tensor>) -> Result<Graph> {
    graph.map_functions(|function| {
        rewrite(function, |b, site| match &site.node.op {
            Op::Weight { name, trainable, lineage, .. }
                if let Some(&tensor) = values.get(&**name) =>
            {
                let weight =
                    Op::weight_with(name.clone(), tensor.clone(), *trainable, lineage.clone());
                b.add(weight, &[]).map(Some)
            }
            _ => Ok(None),
        })
    })
}

/// The weights that are the running means and variances of batch norms.
pub fn running_statistics(graph: &Graph) -> Vec<Weight> {
    let mut seen = FxHashSet::default();
    let graphs = [graph].into_iter().chain(graph.functions().values());
    let pairs = graphs.flat_map(|f| f.nodes().filter_map(|(value, _)| statistics_of(f, value)));
    let distinct = pairs.flatten().filter(|(name, _)| seen.insert(*name));
    distinct.map(|(name, tensor)| (name.clone(), tensor.clone())).collect()
}

/// The weight that an operand of a batch norm stands for.
fn beneath(graph: &Graph, mut value: Value) -> Option<(&Arc<str>, &Tensor)> {
    loop {
        let node = &graph[value];
        value = match &node.op {
            Op::Weight { name, tensor, .. } => return Some((name, tensor)),
            Op::Cast(_) | Op::Reshape(_) => node.inputs[0],
            Op::Slice(_) if node.ty.count() == graph[node.inputs[0]].ty.count() => node.inputs[0],
            // A model that was exported in training mode always prefers the batch's statistic.
            Op::Select if graph.splat(node.inputs[0]).is_some_and(|on| on.bits() != 0) => {
                node.inputs[2]
            }
            _ => return None,
        };
    }
}

/// The running mean and variance, if this is a batch norm and both are weights.
fn statistics_of(graph: &Graph, value: Value) -> Option<[(&Arc<str>, &Tensor); 2]> {
    match (&graph[value].op, &graph[value].inputs[..]) {
        (Op::Composite(Composite::BatchNorm { .. }), &[_, _, _, mean, variance]) => {
            Some([beneath(graph, mean)?, beneath(graph, variance)?])
        }
        _ => None,
    }
}

/// Makes dropout drop, and batch norms use the statistics of the batch.
///
/// The graph takes the input [`Graph::DRAW`], and gives each of the [`running_statistics`] again,
/// updated, as an output that `label` names. Both pass through functions as their first arguments
/// and results, so each call and each iteration draws afresh and adds to the statistics.
///
/// ```text
/// y = dropout x, ratio=0.25   =>   y = select(uniform(draw) < 0.25, 0, x / 0.75)
/// ```
pub fn training_mode(graph: &Graph, label: &dyn Fn(&str) -> String) -> Result<Graph> {
    let nodes = || graph.functions().values().flat_map(Graph::nodes);
    let nested = nodes().any(|(_, node)| {
        matches!(node.op, Op::Composite(Composite::Dropout(_) | Composite::BatchNorm { .. }))
    });
    // The function of a custom gradient is not part of the model, and stays as it is.
    let controls =
        || [graph].into_iter().chain(graph.functions().values()).flat_map(Graph::controls);
    let exempt =
        graph.reached(controls().filter(|control| !runs(control)).flat_map(Control::functions));
    let mut roles = FxHashMap::default();
    for control in controls().filter(|_| nested) {
        for name in control.functions() {
            let is_body = matches!(control, Control::Loop { .. });
            let consistent = *roles.entry(name).or_insert(is_body) == is_body;
            ensure!(consistent, Unsupported, "function '{name}' is both called and a loop's body");
        }
    }
    let mut mode = Mode { statistics: running_statistics(graph), nested, streams: 0 };
    let mut names = graph.functions().keys();
    graph.map_functions(|function| {
        if std::ptr::eq(function, graph) {
            return mode.outermost(graph, label);
        }
        match names.next().filter(|name| !exempt.contains(name)).and_then(|name| roles.get(name)) {
            Some(&is_body) => mode.function(function, is_body),
            None => Ok(function.clone()),
        }
    })
}

fn runs(control: &Control) -> bool {
    !matches!(control, Control::CustomGradient(_))
}

struct Mode {
    statistics: Vec<Weight>,
    /// Whether the state has to pass through functions.
    nested: bool,
    /// How many streams of random numbers are taken.
    streams: u64,
}

impl Mode {
    fn outermost(&mut self, graph: &Graph, label: &dyn Fn(&str) -> String) -> Result<Graph> {
        let mut b = Builder::like(graph)?;
        let mut state = vec![b.draw()?];
        for (name, tensor) in &self.statistics {
            state.push(b.add(Op::weight(name.clone(), tensor.clone(), false), &[])?);
        }
        let outputs = self.copy(&mut b, graph, 0, &mut state)?;
        for (output, value) in graph.outputs().iter().zip(outputs) {
            b.output(&output.name, value)?;
        }
        for ((name, _), &value) in self.statistics.iter().zip(&state[1..]) {
            b.output(&label(name), value)?;
        }
        b.finish_function()
    }

    fn function(&mut self, function: &Graph, is_body: bool) -> Result<Graph> {
        let mut b = Builder::inheriting(function.inherited().iter().cloned());
        let mut state = Vec::new();
        for (position, ty) in self.types().into_iter().enumerate() {
            state.push(b.input(&format!("training state {position}"), ty, None)?);
        }
        for input in function.inputs() {
            b.input(&input.name, function[input.value].ty.clone(), None)?;
        }
        let mut outputs = self.copy(&mut b, function, state.len(), &mut state)?;
        function.guards().iter().try_for_each(|guard| b.guard(guard.clone()))?;
        let one = b.number(state[0], 1.0);
        state[0] = b.subdraw(state[0], one)?;
        let after_condition = usize::from(is_body);
        outputs.splice(after_condition..after_condition, state);
        for (position, output) in outputs.into_iter().enumerate() {
            b.output(&format!("y{position}"), output)?;
        }
        b.finish_function()
    }

    /// The types of the state: the draw, and then the statistics.
    fn types(&self) -> Vec<TensorType> {
        let draw = TensorType::new::<Size>(DType::I64, []);
        [draw].into_iter().chain(self.statistics.iter().map(|(_, tensor)| tensor.ty())).collect()
    }

    /// Copies a function whose inputs start at position `first`, and gives its outputs.
    fn copy(
        &mut self,
        b: &mut Builder,
        function: &Graph,
        first: usize,
        state: &mut [Value],
    ) -> Result<Vec<Value>> {
        let mut copies: Vec<Value> = Vec::new();
        let nested = self.nested;
        let takes_state =
            |op: &Op| nested && matches!(op, Op::Control(control, _) if runs(control));
        let copy_of = |copies: &[Value], value: Value| copies[value.as_u32() as usize];
        for (value, node) in function.nodes() {
            let mut inputs: Vec<Value> = node.inputs.iter().map(|&x| copy_of(&copies, x)).collect();
            b.set_origin(node.origin.clone());
            let copy = match (&node.op, statistics_of(function, value)) {
                (Op::Input(position), _) => Ok(b.inputs()[first + position].value),
                (Op::Result(position), _) if takes_state(&function[node.inputs[0]].op) => {
                    b.add(Op::Result(position + state.len()), &inputs)
                }
                (Op::Control(control, results), _) if takes_state(&node.op) => {
                    inputs.splice(control.conditions()..control.conditions(), state.to_vec());
                    self.control(b, control, results, &inputs, state)
                }
                (&Op::Composite(Composite::Dropout(Real(ratio))), _) if ratio > 0.0 => {
                    self.streams += 1;
                    dropout(b, inputs[0], ratio, state[0], self.streams)
                }
                (Op::Composite(layer), Some(weights)) => {
                    self.check_apart(function, &node.inputs[1..3])?;
                    let slots = weights.map(|(name, _)| {
                        1 + self.statistics.iter().take_while(|(own, _)| own != name).count()
                    });
                    batch_norm(b, layer, &inputs, state, slots)
                }
                _ => Ok(b.copy(node, &inputs)),
            };
            copies.push(copy.map_err(|error| error.at(&node.origin))?);
        }
        Ok(function.outputs().iter().map(|output| copy_of(&copies, output.value)).collect())
    }

    /// Refuses a scale or bias that the updates of a running statistic would overwrite.
    fn check_apart(&self, function: &Graph, affine: &[Value]) -> Result<()> {
        for (name, _) in affine.iter().filter_map(|&value| beneath(function, value)) {
            ensure!(
                self.statistics.iter().all(|(own, _)| own != name),
                Model,
                "weight '{name}' is both a running statistic and a batch norm's scale or bias; \
                 exporters merge equal weights, so export the model in training mode"
            );
        }
        Ok(())
    }

    fn control(
        &self,
        b: &mut Builder,
        control: &Control,
        results: &[TensorType],
        operands: &[Value],
        state: &mut [Value],
    ) -> Result<Value> {
        let mut control = control.clone();
        if let Control::Loop { carried, .. } = &mut control {
            *carried += state.len();
        }
        let node = b.add(Op::Control(control, [&self.types(), results].concat()), operands)?;
        for (position, value) in state.iter_mut().enumerate() {
            *value = b.add(Op::Result(position), &[node])?;
        }
        Ok(node)
    }
}

fn dropout(b: &mut Builder, x: Value, ratio: f64, draw: Value, stream: u64) -> Result<Value> {
    let shape = b.shape(x).to_vec();
    // The model's own random operators number their streams from 0 or by a seed.
    let chance = b.uniform(draw, !stream, &shape, DType::F32)?;
    let scale = if ratio < 1.0 { (1.0 - ratio).recip() } else { 0.0 };
    formula(b, [x, chance], |[x, chance]| (x * scale).unless(chance.below(ratio), 0.0))
}

/// Normalises by the batch's statistics, and moves those at these slots of the state towards them.
fn batch_norm(
    b: &mut Builder,
    layer: &Composite,
    inputs: &[Value],
    state: &mut [Value],
    slots: [usize; 2],
) -> Result<Value> {
    let &Composite::BatchNorm { epsilon, momentum: Real(momentum) } = layer else {
        return b.composite(layer.clone(), inputs);
    };
    let (dtype, shape) = (b.dtype(inputs[0]), b.shape(inputs[0]).to_vec());
    let axes: Vec<usize> = (0..shape.len()).filter(|&axis| axis != 1).collect();
    let count: Size = axes.iter().map(|&axis| &shape[axis]).product();
    let complaint = "batch norm needs more than one value for each channel in order to train";
    b.require(tenfuse_ir::Condition::at_most(2, &count), complaint)?;
    let x = b.cast(inputs[0], dtype.computed())?;

    // These are the nodes of the normalisation, so they merge with it.
    let mean = b.mean(x, &axes)?;
    let centred = b.binary(BinaryOp::Sub, x, mean)?;
    let square = b.binary(BinaryOp::Mul, centred, centred)?;
    let variance = b.mean(square, &axes)?;
    let unbiased = formula(b, [variance], |[v]| v * (v.like(&count) / &(&count - 1)))?;
    for (slot, moment) in slots.into_iter().zip([mean, unbiased]) {
        let ty = b[state[slot]].ty.clone();
        let moment = b.composite(Composite::StopGradient, &[moment])?;
        let operands = [state[slot], b.reshape(moment, &ty.shape)?];
        state[slot] = formula(b, operands, |[old, new]| {
            (old.cast(dtype.computed()) * (1.0 - momentum) + new * momentum).cast(ty.dtype)
        })?;
    }

    let normal = b.composite(Composite::Standardize(axes, epsilon), &[x])?;
    let [scale, bias] = [1, 2].map(|position| b.along(inputs[position], 1, shape.len()));
    formula(b, [normal, scale?, bias?], |[x, scale, bias]| {
        (x * scale.cast(dtype.computed()) + bias.cast(dtype.computed())).cast(dtype)
    })
}
