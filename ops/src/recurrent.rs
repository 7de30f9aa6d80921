//! RNN, GRU and LSTM. The inputs of all steps are projected at once, before the loop.

use crate::activation::clip;
use crate::prelude::*;
use crate::steps::{iterate, slice_at};

/// A kind of cell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// One activation.
    Plain,
    /// The gates are update, reset and new. The activations are for the first two, and for the last.
    Gru,
    /// The gates are input, output, forget and new. The activations are for the first three, for the
    /// last, and for the cell.
    Lstm,
}

/// A function of `x` and of two parameters, with those parameters.
#[derive(Clone, Copy)]
pub struct Activation(pub fn(&mut Builder, Value, f64, f64) -> Result, pub f64, pub f64);

impl Activation {
    /// Applies it.
    pub fn apply(self, b: &mut Builder, x: Value) -> Result {
        self.0(b, x, self.1, self.2)
    }
}

/// One direction of a layer.
pub struct Cell<'a> {
    /// Its kind.
    pub kind: Kind,
    /// Where each of the kind's gates lies among the weights. A GRU's new gate is the last.
    pub order: &'a [usize],
    /// The kind's activations.
    pub activations: &'a [Activation],
    /// The bound on what the gates' activations are given.
    pub clip: Option<f64>,
    /// Whether a GRU resets after its recurrent product, or an LSTM forgets as much as it takes in.
    pub variant: bool,
    /// The `[gates * size, width]` weights of the input, and the `[gates * size, size]` of the state.
    pub weights: [Value; 2],
    /// The `[gates * size]` biases of those two products.
    pub biases: Option<[Value; 2]>,
    /// What an LSTM's first three gates see of its cell, as `[3 * size]`.
    pub peepholes: Option<Value>,
    /// The `[narrower, size]` weights by which an LSTM narrows its hidden state, and so the state's weights.
    pub narrowing: Option<Value>,
}

impl Cell<'_> {
    /// Runs over `[length, batch, width]` from `[batch, size]` states: the hidden one, and an LSTM's
    /// cell. Gives the hidden state of each step, and then the last states.
    ///
    /// Beyond its entry in the `[batch, 1]` `lengths`, a sample's states stand still and it gives zeros.
    pub fn run(
        &self,
        b: &mut Builder,
        x: Value,
        initial: &[Value],
        lengths: Option<Value>,
        backward: bool,
    ) -> Result<Vec<Value>> {
        let ([length, _, _], [_, size]) =
            (dimensions(b, x)?, dimensions(b, initial[initial.len() - 1])?);
        let (projection, weights) = (b.transpose(self.weights[0])?, b.transpose(self.weights[1])?);
        let (mut inputs, mut extra) = (b.matmul(x, projection)?, self.peepholes);
        if let Some([mut outer, inner]) = self.biases {
            // The last gate's recurrent bias is subject to the reset, so all stay in the loop.
            match self.kind == Kind::Gru && self.variant {
                true => extra = Some(inner),
                false => outer = b.binary(Add, outer, inner)?,
            }
            inputs = b.binary(Add, inputs, outer)?;
        }
        let narrowing = self.narrowing.map(|weights| b.transpose(weights)).transpose()?;
        let optional = [extra, narrowing, lengths];
        let fixed: Vec<Value> =
            [inputs, weights].into_iter().chain(optional.into_iter().flatten()).collect();
        let step = |b: &mut Builder, mut time: Value, old: &[Value], fixed: &[Value]| {
            if backward {
                time = formula(b, [time], |[time]| -time + &(&length - 1))?;
            }
            let (operands, mut rest) = ([time, fixed[0], fixed[1]], fixed[2..].iter().copied());
            let [extra, narrowing, lengths] = optional.map(|outer| outer.and_then(|_| rest.next()));
            let mut new = match self.kind {
                Kind::Gru => vec![self.gru(b, &size, old[0], operands, extra)?],
                _ => self.step(b, &size, old, operands, extra)?,
            };
            if let Some(narrowing) = narrowing {
                new[0] = b.matmul(new[0], narrowing)?;
            }
            new.push(new[0]);
            if let Some(lengths) = lengths {
                let zero = b.number(fixed[0], 0.0);
                let over = formula(b, [time], |[time]| time.at_least(lengths))?;
                for (new, &old) in new.iter_mut().zip(old.iter().chain([&zero])) {
                    *new = b.select(over, old, *new)?;
                }
            }
            Ok(new)
        };
        // One step needs no loop, which nothing could fuse across.
        if length == 1 {
            let first = zeros(b, DType::I64, &[])?;
            let mut given = step(b, first, initial, &fixed)?;
            given.rotate_right(1);
            given[0] = stack(b, &given[..1], 0)?;
            return Ok(given);
        }
        let mut given = iterate(b, &length, initial, &fixed, &step)?;
        given.rotate_right(1);
        if backward {
            given[0] = reversed(b, given[0], 0)?;
        }
        Ok(given)
    }

    fn gate<'f>(&self, activation: usize, x: Term<'f>) -> Term<'f> {
        x.with(|b, x| {
            let bounds = [-1.0, 1.0].map(|sign| self.clip.map(|bound| b.number(x, sign * bound)));
            let x = if self.clip.is_some() { clip(b, x, bounds)? } else { x };
            self.activations[activation].apply(b, x)
        })
    }

    /// The parts of the last axis for the first `N` gates.
    fn gates<const N: usize>(&self, b: &mut Builder, size: &Size, x: Value) -> Result<[Value; N]> {
        let mut parts = [x; N];
        for (part, &at) in parts.iter_mut().zip(self.order) {
            *part = b.slice(x, rank(b, x) - 1, Span::new(size * at, size))?;
        }
        Ok(parts)
    }

    /// The states after step `time`, whose input is that row of `inputs`.
    fn step(
        &self,
        b: &mut Builder,
        size: &Size,
        states: &[Value],
        [time, inputs, weights]: [Value; 3],
        peepholes: Option<Value>,
    ) -> Result<Vec<Value>> {
        let (input, sums) = (slice_at(b, inputs, time, 0)?, b.matmul(states[0], weights)?);
        let sums = b.binary(Add, sums, input)?;
        if self.kind == Kind::Plain {
            return Ok(vec![formula(b, [sums], |[sums]| self.gate(0, sums))?]);
        }
        let [enter, leave, keep, new] = self.gates(b, size, sums)?;
        let peepholes = peepholes.map(|all| self.gates::<3>(b, size, all)).transpose()?;
        let peep = |b: &mut Builder, gate, at: usize, cell| match peepholes {
            Some(all) => formula(b, [gate, all[at]], |[gate, hole]| gate + hole * cell),
            None => Ok(gate),
        };
        let (enter, keep) = (peep(b, enter, 0, states[1])?, peep(b, keep, 2, states[1])?);
        let cell = formula(b, [enter, keep, new], |[enter, keep, new]| {
            let enter = self.gate(0, enter);
            let keep = if self.variant { -enter + 1.0 } else { self.gate(0, keep) };
            keep * states[1] + enter * self.gate(1, new)
        })?;
        let leave = peep(b, leave, 1, cell)?;
        let hidden = formula(b, [leave, cell], |[leave, cell]| {
            self.gate(0, leave) * cell.with(|b, cell| self.activations[2].apply(b, cell))
        })?;
        Ok(vec![hidden, cell])
    }

    fn gru(
        &self,
        b: &mut Builder,
        size: &Size,
        hidden: Value,
        [time, inputs, weights]: [Value; 3],
        bias: Option<Value>,
    ) -> Result {
        // A row that is picked for each gate is read once, and so needs no kernel of its own.
        let [update, reset, new] =
            self.gates(b, size, inputs)?.map(|all| slice_at(b, all, time, 0));
        let first = b.slice(weights, 1, Span::new(0, size * if self.variant { 3 } else { 2 }))?;
        let sums = b.matmul(hidden, first)?;
        let sums = plus(b, sums, bias)?;
        let [own_update, own_reset] = self.gates(b, size, sums)?;
        let reset = formula(b, [reset?], |[x]| self.gate(0, x + own_reset))?;
        let recalled = if self.variant {
            let [_, _, own] = self.gates(b, size, sums)?;
            b.binary(Mul, reset, own)?
        } else {
            let ([_, _, last], kept) =
                (self.gates(b, size, weights)?, b.binary(Mul, reset, hidden)?);
            b.matmul(kept, last)?
        };
        formula(b, [update?, new?], |[x, new]| {
            let update = self.gate(0, x + own_update);
            (-update + 1.0) * self.gate(1, new + recalled) + update * hidden
        })
    }
}
