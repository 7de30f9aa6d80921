//! RNN, GRU and LSTM. The inputs of all steps are projected at once, before the loop.

use tenfuse_ir::BinaryOp::Add;
use tenfuse_ir::UnaryOp::{Abs, Exp, Expm1, Log1p, Sigmoid, Tanh};
use tenfuse_ir::graph::Span;
use tenfuse_ir::{Builder, Condition, Result, Size, Value, bail, ensure};

use super::formula::{Term, formula};
use super::index::as_indices;
use super::shape::without_axes;
use super::steps::{iterate, slice_at};
use super::{dimensions, reversed, stack};
use crate::call::{Call, required};
use crate::item::zeros;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Plain,
    Gru,
    Lstm,
}

/// A function of an element, `alpha` and `beta`.
type Function = fn(Term, f64, f64) -> Term;

#[derive(Clone, Copy)]
struct Activation(Function, f64, f64);

impl Activation {
    /// Reads `count` of them. Each takes as many of the listed parameters as it has.
    fn read(n: &mut Call, defaults: &[&str], count: usize) -> Result<Vec<Self>> {
        let defaults = || defaults.iter().copied().cycle().take(count).collect();
        let names: Vec<&str> = n.strings("activations")?.unwrap_or_else(defaults);
        ensure!(names.len() >= count, Model, "there must be {count} activations");
        let lists = [n.floats("activation_alpha")?, n.floats("activation_beta")?];
        let mut lists = lists.map(|list| list.into_iter().flatten().map(f64::from));
        let each = names[..count].iter().map(|name| {
            let (function, defaults): (Function, &[Option<f64>]) = match &*name.to_lowercase() {
                "relu" => (|x, _, _| x.max(0.0), &[]),
                "tanh" => (|x, _, _| x.map(Tanh), &[]),
                "sigmoid" => (|x, _, _| x.map(Sigmoid), &[]),
                "softsign" => (|x, _, _| x / (x.map(Abs) + 1.0), &[]),
                "softplus" => (|x, _, _| x.max(0.0) + (-x.map(Abs)).map(Exp).map(Log1p), &[]),
                "affine" => (|x, a, b| x * a + b, &[Some(1.0), Some(0.0)]),
                "leakyrelu" => (|x, a, _| x.unless(x.below(0.0), x * a), &[Some(0.01)]),
                "thresholdedrelu" => (|x, a, _| x.unless(x.at_most(a), 0.0), &[Some(1.0)]),
                "elu" => (|x, a, _| x.unless(x.below(0.0), x.map(Expm1) * a), &[Some(1.0)]),
                "scaledtanh" => (|x, a, b| (x * b).map(Tanh) * a, &[None, None]),
                "hardsigmoid" => (|x, a, b| (x * a + b).max(0.0).min(1.0), &[Some(0.2), Some(0.5)]),
                _ => bail!(Unsupported, "the activation '{name}' is not supported"),
            };
            let mut parameters = [0.0; 2];
            for (at, &default) in defaults.iter().enumerate() {
                let name = ["activation_alpha", "activation_beta"][at];
                parameters[at] = required(name, lists[at].next().or(default))?;
            }
            Ok(Self(function, parameters[0], parameters[1]))
        });
        each.collect()
    }

    fn apply(self, x: Term) -> Term {
        self.0(x, self.1, self.2)
    }
}

/// The step of one direction.
struct Cell<'a> {
    kind: Kind,
    size: &'a Size,
    activations: &'a [Activation],
    clip: Option<f64>,
    /// A GRU's `linear_before_reset`, or an LSTM's `input_forget`.
    variant: bool,
}

impl Cell<'_> {
    fn gate<'f>(&self, activation: usize, x: Term<'f>) -> Term<'f> {
        self.activations[activation].apply(self.clip.map_or(x, |clip| x.max(-clip).min(clip)))
    }

    /// The parts of the last axis, one for each gate.
    fn gates<const N: usize>(&self, b: &mut Builder, x: Value) -> Result<[Value; N]> {
        let (mut parts, last) = ([x; N], b.shape(x).len() - 1);
        for (at, part) in parts.iter_mut().enumerate() {
            *part = b.slice(x, last, Span::new(self.size * at, self.size))?;
        }
        Ok(parts)
    }

    /// The states after step `time`, whose input is that row of `inputs`. `extra` is an LSTM's
    /// peepholes, or the recurrent bias of a GRU.
    fn step(
        &self,
        b: &mut Builder,
        states: &[Value],
        [time, inputs, weights]: [Value; 3],
        extra: Option<Value>,
    ) -> Result<Vec<Value>> {
        if self.kind == Kind::Gru {
            return Ok(vec![self.gru(b, states[0], [time, inputs, weights], extra)?]);
        }
        let input = slice_at(b, inputs, time, 0)?;
        let sums = b.matmul(states[0], weights)?;
        let sums = b.binary(Add, sums, input)?;
        if self.kind == Kind::Plain {
            return Ok(vec![formula(b, [sums], |[sums]| self.gate(0, sums))?]);
        }
        let [enter, leave, keep, new] = self.gates(b, sums)?;
        let peepholes = extra.map(|all| self.gates::<3>(b, all)).transpose()?;
        let peep = |b: &mut Builder, gate, at: usize, cell| match peepholes {
            Some(all) => formula(b, [gate, all[at], cell], |[gate, hole, cell]| gate + hole * cell),
            None => Ok(gate),
        };
        let (enter, keep) = (peep(b, enter, 0, states[1])?, peep(b, keep, 2, states[1])?);
        let cell = formula(b, [enter, keep, new, states[1]], |[enter, keep, new, cell]| {
            let enter = self.gate(0, enter);
            let keep = if self.variant { -enter + 1.0 } else { self.gate(0, keep) };
            keep * cell + enter * self.gate(1, new)
        })?;
        let leave = peep(b, leave, 1, cell)?;
        let hidden = formula(b, [leave, cell], |[leave, cell]| {
            self.gate(0, leave) * self.activations[2].apply(cell)
        })?;
        Ok(vec![hidden, cell])
    }

    fn gru(
        &self,
        b: &mut Builder,
        hidden: Value,
        [time, inputs, weights]: [Value; 3],
        bias: Option<Value>,
    ) -> Result<Value> {
        // A row that is picked for each gate is read once, and so needs no kernel of its own.
        let [update, reset, new] = self.gates(b, inputs)?.map(|all| slice_at(b, all, time, 0));
        let (update, reset, new) = (update?, reset?, new?);
        let at_once = self.size * if self.variant { 3 } else { 2 };
        let first = b.slice(weights, 1, Span::new(0, at_once))?;
        let sums = b.matmul(hidden, first)?;
        let sums = bias.map_or(Ok(sums), |bias| b.binary(Add, sums, bias))?;
        let [own_update, own_reset] = self.gates(b, sums)?;
        let reset = formula(b, [reset, own_reset], |[x, own]| self.gate(0, x + own))?;
        let recalled = if self.variant {
            let [_, _, own] = self.gates(b, sums)?;
            formula(b, [reset, own], |[reset, own]| reset * own)?
        } else {
            let [_, _, last] = self.gates(b, weights)?;
            let kept = formula(b, [reset, hidden], |[reset, hidden]| reset * hidden)?;
            b.matmul(kept, last)?
        };
        formula(b, [update, own_update, new, recalled, hidden], |[x, own, new, recalled, old]| {
            let update = self.gate(0, x + own);
            (-update + 1.0) * self.gate(1, new + recalled) + update * old
        })
    }
}

pub(super) fn recurrent(b: &mut Builder, n: &mut Call, kind: Kind) -> Result<Value> {
    let (gates, states, defaults, variant): (usize, usize, &[&str], _) = match kind {
        Kind::Plain => (1, 1, &["Tanh"], false),
        Kind::Gru => (3, 1, &["Sigmoid", "Tanh"], n.flag("linear_before_reset", false)?),
        Kind::Lstm => (4, 2, &["Sigmoid", "Tanh", "Tanh"], n.flag("input_forget", false)?),
    };
    let directions: [(&str, &[bool]); 3] =
        [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let directions = n.choice("direction", &directions)?;
    let activations = Activation::read(n, defaults, defaults.len() * directions.len())?;
    let (clip, batch_first) = (n.optional_float("clip")?.map(f64::from), n.flag("layout", false)?);
    let order = if batch_first { [1, 0, 2] } else { [0, 1, 2] };
    let [x, _, weights] = n.operands()?;
    let dtype = b.dtype(x);
    ensure!(dtype.is_float(), Model, "it does not apply to {dtype}");
    let (x, wide) = (b.permute(x, &order)?, dtype.computed());
    let x = b.cast(x, wide)?;
    let ([length, batch, width], [_, _, size]) = (dimensions(b, x)?, dimensions(b, weights)?);
    if let Some(declared) = n.count("hidden_size")? {
        b.require(Condition::equal(&size, declared), "hidden_size is not that of the weights")?;
    }
    let lengths = n.optional(4).map(|lengths| {
        let lengths = as_indices(b, lengths)?;
        let lengths =
            b.conform(lengths, std::slice::from_ref(&batch), "there is not one length per sample")?;
        b.along(lengths, 0, 2)
    });
    let (lengths, all) = (lengths.transpose()?, &size * gates);

    let mut results = vec![Vec::new(); 1 + states];
    for (direction, &backward) in directions.iter().enumerate() {
        // This direction's share of an operand.
        let mut share = |b: &mut Builder, index: usize, shape: &[&Size]| {
            let Some(mut x) = n.optional(index) else { return Ok(None) };
            if matches!(index, 5 | 6) {
                x = b.permute(x, &order)?;
            }
            let shape = shape.iter().map(|&size| size.clone());
            let shape: Vec<Size> = [directions.len().into()].into_iter().chain(shape).collect();
            let x = b.conform(x, &shape, &format!("operand {index} has the wrong shape"))?;
            let x = b.slice(x, 0, Span::new(direction, 1))?;
            let x = without_axes(b, x, &[0])?;
            b.cast(x, wide).map(Some)
        };
        let projection = required("W", share(b, 1, &[&all, &width])?)?;
        let weights = required("R", share(b, 2, &[&all, &size])?)?;
        let (projection, weights) = (b.transpose(projection)?, b.transpose(weights)?);
        let mut inputs = b.matmul(x, projection)?;
        let mut extra = if kind == Kind::Lstm { share(b, 7, &[&(&size * 3)])? } else { None };
        if let Some(biases) = share(b, 3, &[&(&all * 2)])? {
            let outer = b.slice(biases, 0, Span::new(0, &all))?;
            let inner = b.slice(biases, 0, Span::new(&all, &all))?;
            // The last gate's recurrent bias is subject to the reset, so all stay in the loop.
            let stays = kind == Kind::Gru && variant;
            let bias = if stays { outer } else { b.binary(Add, outer, inner)? };
            extra = extra.or(stays.then_some(inner));
            inputs = b.binary(Add, inputs, bias)?;
        }
        let mut initial = Vec::new();
        for index in 5..5 + states {
            let given = share(b, index, &[&batch, &size])?;
            initial.push(given.map_or_else(|| zeros(b, wide, &[batch.clone(), size.clone()]), Ok)?);
        }

        let activations = &activations[direction * defaults.len()..];
        let cell = Cell { kind, size: &size, activations, clip, variant };
        let fixed: Vec<Value> = [inputs, weights].into_iter().chain(extra).chain(lengths).collect();
        let mut given = iterate(b, n, &length, &initial, &fixed, &|b, mut time, old, fixed| {
            if backward {
                time = formula(b, [time], |[time]| -time + &(&length - 1))?;
            }
            let mut new = cell.step(b, old, [time, fixed[0], fixed[1]], extra.map(|_| fixed[2]))?;
            new.push(new[0]);
            if lengths.is_some() {
                // Beyond a sample's length its states stand still, and its outputs are zeros.
                let zero = b.number(fixed[0], 0.0);
                let over = formula(b, [time, fixed[fixed.len() - 1]], |[t, end]| t.at_least(end))?;
                for (new, &old) in new.iter_mut().zip(old.iter().chain([&zero])) {
                    *new = b.select(over, old, *new)?;
                }
            }
            Ok(new)
        })?;
        given.rotate_right(1);
        if backward {
            given[0] = reversed(b, given[0], 0)?;
        }
        results.iter_mut().zip(given).for_each(|(all, one)| all.push(one));
    }
    for (index, last) in results.iter().enumerate().skip(1) {
        let last = stack(b, last, usize::from(batch_first))?;
        n.give(index, b.cast(last, dtype)?);
    }
    let outputs = stack(b, &results[0], 1)?;
    let outputs = if batch_first { b.permute(outputs, &[2, 0, 1, 3])? } else { outputs };
    b.cast(outputs, dtype)
}
