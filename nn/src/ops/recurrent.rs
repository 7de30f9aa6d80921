//! PyTorch's recurrent layers, as functions of their weights.

use tenfuse_ir::UnaryOp::{Sigmoid, Tanh};
use tenfuse_ops::activation::relu;
use tenfuse_ops::recurrent::{Activation, Cell, Kind};
use tenfuse_ops::{as_indices, iota, never_from_end};

use super::linear::same_type;
use super::prelude::*;
use super::{cast, concat, dropout, index, squeeze, stack, transpose, unsqueeze, zeros};
use crate::step::var;

pub use tenfuse_ops::recurrent::Kind as RecurrentKind;

/// The activation of an [`RNN`](crate::layers::RNN).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Nonlinearity {
    /// The hyperbolic tangent.
    Tanh,
    /// `max(x, 0)`.
    Relu,
}

options! {
    /// The form of a recurrent layer.
    RecurrentOptions {
        /// How many layers there are, of which each reads the output of the one before.
        num_layers: usize = 1,
        /// Whether there are biases.
        bias: bool = true,
        /// Whether the input and the output, but not the states, have the batch as their first axis.
        batch_first: bool = false,
        /// The share of each layer's output but the last's that training mode drops.
        dropout: f64 = 0.0,
        /// Whether each layer also runs backwards, and joins the two outputs.
        bidirectional: bool = false,
        /// If it is not 0, the width to which an LSTM projects its hidden state.
        proj_size: usize = 0,
        /// The activation of an RNN.
        nonlinearity: Nonlinearity = Nonlinearity::Tanh,
    }
}

/// All of a recurrent layer but its weights.
#[derive(Clone, Debug)]
pub struct Recurrence {
    kind: Kind,
    /// Whether it takes one step, so that tensors have no axis for time or for layers.
    is_cell: bool,
    inputs: usize,
    pub(crate) hidden: usize,
    options: RecurrentOptions,
}

impl Recurrence {
    /// Checks the arguments of a layer, or of a cell, which has one layer and one direction.
    pub fn new(
        kind: Kind,
        is_cell: bool,
        [inputs, hidden]: [usize; 2],
        options: RecurrentOptions,
    ) -> Result<Self> {
        let RecurrentOptions { num_layers, dropout, proj_size, nonlinearity, .. } = options;
        ensure!((1..1 << 32).contains(&hidden), Input, "hidden_size cannot be {hidden}");
        ensure!((1..1 << 16).contains(&num_layers), Input, "num_layers cannot be {num_layers}");
        ensure!((0.0..=1.0).contains(&dropout), Input, "dropout is {dropout}, not from 0 to 1");
        ensure!(proj_size == 0 || kind == Kind::Lstm, Input, "only an LSTM has a proj_size");
        ensure!(proj_size < hidden, Input, "proj_size must be below hidden_size");
        let applies = kind == Kind::Plain || nonlinearity == Nonlinearity::Tanh;
        ensure!(applies, Input, "only an RNN has a nonlinearity");
        Ok(Self { kind, is_cell, inputs, hidden, options })
    }

    pub(crate) fn name(&self) -> &'static str {
        match self.kind {
            Kind::Plain => "rnn",
            Kind::Gru => "gru",
            Kind::Lstm => "lstm",
        }
    }

    /// Where PyTorch keeps each gate: its order is `r z n` for a GRU, and `i f g o` for an LSTM.
    fn gates(&self) -> &'static [usize] {
        match self.kind {
            Kind::Plain => &[0],
            Kind::Gru => &[1, 0, 2],
            Kind::Lstm => &[0, 3, 1, 2],
        }
    }

    /// What each direction adds to the names of its parameters.
    fn directions(&self) -> &'static [&'static str] {
        if self.options.bidirectional { &["", "_reverse"] } else { &[""] }
    }

    /// The width of each state.
    fn widths(&self) -> Vec<usize> {
        match (self.kind, self.options.proj_size) {
            (Kind::Lstm, 0) => vec![self.hidden; 2],
            (Kind::Lstm, narrow) => vec![narrow, self.hidden],
            _ => vec![self.hidden],
        }
    }

    /// The name and the shape of each parameter, in PyTorch's order.
    pub(crate) fn layout(&self) -> Vec<(String, Vec<usize>)> {
        let (rows, width, mut all) =
            (self.gates().len() * self.hidden, self.widths()[0], Vec::new());
        for layer in 0..self.options.num_layers {
            let inputs = if layer == 0 { self.inputs } else { width * self.directions().len() };
            let mut own = vec![("weight_ih", vec![rows, inputs]), ("weight_hh", vec![rows, width])];
            if self.options.bias {
                own.extend([("bias_ih", vec![rows]), ("bias_hh", vec![rows])]);
            }
            if self.options.proj_size > 0 {
                own.push(("weight_hr", vec![width, self.hidden]));
            }
            for direction in self.directions() {
                let end =
                    if self.is_cell { String::new() } else { format!("_l{layer}{direction}") };
                all.extend(own.iter().map(|(name, shape)| (format!("{name}{end}"), shape.clone())));
            }
        }
        all
    }

    /// Gives the output and then the last states, or only the states for a cell. The weights are in
    /// PyTorch's order, and states that are not given start at 0.
    #[track_caller]
    pub fn run(
        &self,
        x: &Var,
        weights: &[Var],
        states: Option<&[Var]>,
        lengths: Option<Var>,
    ) -> Result<Vec<Var>> {
        try_step(self.name(), &[x], || {
            let (dtype, widths, layout) = (x.dtype()?, self.widths(), self.layout());
            ensure!(dtype.is_float(), Model, "the input must hold floats");
            same_type(x, weights.iter().chain(states.into_iter().flatten()))?;
            ensure!(weights.len() == layout.len(), Model, "it needs {} weights", layout.len());
            let counts = states.is_none_or(|states| states.len() == widths.len());
            let fits = counts;
            ensure!(fits, Model, "the state must be {}", ["a tensor", "(h, c)"][widths.len() - 1]);

            // Every form is run as a batch of sequences, with time first.
            let least = if self.is_cell { 1 } else { 2 };
            let is_batch = x.rank()? == least + 1;
            let fits = is_batch || x.rank()? == least;
            ensure!(fits, Model, "the input's rank must be {least}, or one more with a batch");
            let raised = |x: Var| {
                let x = if self.is_cell { unsqueeze(x, 0) } else { x };
                cast(if is_batch { x } else { unsqueeze(x, 1) }, dtype.computed())
            };
            let lowered = |x: Var| {
                let x = cast(if is_batch { x } else { squeeze(x, 1) }, dtype);
                if self.is_cell { squeeze(x, 0) } else { x }
            };
            let swaps = is_batch && self.options.batch_first;
            let swapped = |x: Var| if swaps { transpose(x, 0, 1) } else { x };
            let x = swapped(raised(x.clone()));
            let [length, batch, _] = x.sizes();
            let shape = [length.clone(), batch.clone(), self.inputs.into()];
            let x = conformed(&x, &shape, "the input's last size must be input_size")?;

            let count = Size::from(self.options.num_layers * self.directions().len());
            let initial = widths.iter().enumerate().map(|(at, &width)| {
                let shape = [count.clone(), batch.clone(), width.into()];
                let Some(states) = states else { return Ok(zeros(&shape, dtype.computed())) };
                let kept = shape.iter().zip([!self.is_cell, is_batch, true]);
                let own: Vec<Size> = kept.filter(|x| x.1).map(|x| x.0.clone()).collect();
                conformed(&states[at], &own, &format!("the state must be {own:?}")).map(raised)
            });
            let initial: Vec<Var> = initial.collect::<Result<_>>()?;
            let weights = weights.iter().zip(layout).map(|(weight, (name, shape))| {
                let shape: Vec<Size> = shape.into_iter().map(Size::from).collect();
                conformed(&cast(weight, dtype.computed()), &shape, &format!("{name} is misshapen"))
            });
            let weights: Vec<Var> = weights.collect::<Result<_>>()?;
            let lengths = lengths.map(|lengths| {
                let shape = Vec::from_iter(is_batch.then_some(batch));
                let lengths =
                    conformed(&lengths, &shape, "there must be a length for each sample")?;
                build([&lengths], |b, [lengths]| column_of_lengths(b, lengths, &length))
            });

            let (output, last) = self.layers(x, &weights, &initial, &lengths.transpose()?)?;
            let output = (!self.is_cell).then(|| swapped(output));
            Ok(output.into_iter().chain(last).map(lowered).collect())
        })
    }

    /// The output for `[length, batch, inputs]`, and the last states.
    fn layers(
        &self,
        mut x: Var,
        weights: &[Var],
        initial: &[Var],
        lengths: &Option<Var>,
    ) -> Result<(Var, Vec<Var>)> {
        let (&RecurrentOptions { num_layers, bias, proj_size, .. }, kind) =
            (&self.options, self.kind);
        let gate = Activation(|b, x, _, _| b.unary(Sigmoid, x), 0.0, 0.0);
        let tanh = Activation(|b, x, _, _| b.unary(Tanh, x), 0.0, 0.0);
        let activations = match (kind, self.options.nonlinearity) {
            (Kind::Plain, Nonlinearity::Tanh) => vec![tanh],
            (Kind::Plain, Nonlinearity::Relu) => {
                vec![Activation(|b, x, _, _| relu(b, x), 0.0, 0.0)]
            }
            _ => vec![gate, tanh, tanh],
        };
        let (weights, lengths, sides) =
            (values(weights)?, optional(lengths)?, self.directions().len());
        let (mut outputs, mut last) = (Vec::new(), vec![Vec::new(); initial.len()]);
        for (at, own) in weights.chunks(weights.len() / (num_layers * sides)).enumerate() {
            if at % sides == 0 && at > 0 {
                x = concat(&std::mem::take(&mut outputs), 2);
                x = if self.options.dropout > 0.0 { dropout(x, self.options.dropout) } else { x };
            }
            let cell = Cell {
                kind,
                order: self.gates(),
                activations: &activations,
                clip: None,
                variant: kind == Kind::Gru,
                weights: [own[0], own[1]],
                biases: bias.then(|| [own[2], own[3]]),
                peepholes: None,
                narrowing: (proj_size > 0).then(|| own[own.len() - 1]),
            };
            let states: Vec<Var> =
                initial.iter().map(|all| index(all, &[(at as i64).into()])).collect();
            let (input, states) = (values([&x])?[0], values(&states)?);
            let given = builder(|b| cell.run(b, input, &states, lengths, at % sides == 1))?;
            for (all, one) in [&mut outputs].into_iter().chain(&mut last).zip(given) {
                all.push(var(one)?);
            }
        }
        Ok((concat(&outputs, 2), last.iter().map(|states| stack(states, 0)).collect()))
    }
}

fn conformed(x: &Var, shape: &[Size], complaint: &str) -> Result<Var> {
    build([x], |b, [x]| b.conform(x, shape, complaint))
}

/// Lengths as `[batch, 1]`. They are looked up, so that one outside `0..=most` fails the call.
fn column_of_lengths(b: &mut Builder, lengths: Value, most: &Size) -> Result<Value> {
    let (lengths, allowed) = (as_indices(b, lengths)?, iota(b, most + 1)?);
    let lengths = never_from_end(b, lengths)?;
    let lengths = b.take(allowed, lengths, 0)?;
    b.along(lengths, 0, 2)
}
