//! Recurrent layers, and their single steps.

use tenfuse_ir::Result;
use tenfuse_ops::recurrent::Kind;

use super::{Module, Parameter, RecurrentOptions, Visitor, by_fan_in, enter};
use crate::Var;
use crate::bridge::Members;
use crate::ops::recurrent::{Nonlinearity, Recurrence};
use crate::step::several;

/// The parameters of a new layer.
pub fn recurrent_parameters(form: &Recurrence) -> Members {
    let (init, layout) = (by_fan_in(form.hidden as f64), form.layout().into_iter());
    Members(layout.map(|(name, shape)| (name, Parameter::initialized(&shape, init))).collect())
}

#[derive(Debug)]
struct Recurrent {
    form: Recurrence,
    parameters: Members,
}

impl Recurrent {
    fn new(
        kind: Kind,
        is_cell: bool,
        sizes: [usize; 2],
        options: RecurrentOptions,
    ) -> Result<Self> {
        let form = Recurrence::new(kind, is_cell, sizes, options)?;
        Ok(Self { parameters: recurrent_parameters(&form), form })
    }

    #[track_caller]
    fn run<const N: usize, const STATES: usize>(
        &self,
        x: &Var,
        states: Option<[Var; STATES]>,
        lengths: Option<Var>,
    ) -> [Var; N] {
        let _running = enter(self.form.name(), &self.parameters);
        let weights: Vec<Var> = self.parameters.0.iter().map(|(_, weight)| weight.into()).collect();
        several(self.form.run(x, &weights, states.as_ref().map(|states| &states[..]), lengths))
    }
}

macro_rules! modules {
    ($($(#[$doc:meta])+ $name:ident;)+) => {$(
        $(#[$doc])+
        #[derive(Debug)]
        pub struct $name(Recurrent);

        impl Module for $name {
            fn visit(&self, visitor: &mut Visitor) {
                self.0.parameters.visit(visitor);
            }
        }
    )+};
}

modules! {
    /// Layers of long short-term memory. The parameters are `weight_ih_l0`, `bias_hh_l1_reverse` and so on.
    ///
    /// The input is `[length, batch, inputs]`, and a state is `[layers * directions, batch, width]`. Both may
    /// lack the batch. States that are not given start at 0.
    ///
    /// `lengths`, an integer for each sample, takes the place of a packed sequence. A sample's last states
    /// are those at its own end, its backward direction starts there, and its output beyond is 0.
    LSTM;
    /// Layers of gated recurrent units, with the shapes and names of an [`LSTM`].
    GRU;
    /// Elman's recurrent layers, with the shapes and names of an [`LSTM`].
    RNN;
    /// One step of an [`LSTM`], on `[batch, inputs]` or `[inputs]`. The parameters are `weight_ih`,
    /// `weight_hh`, `bias_ih` and `bias_hh`.
    LSTMCell;
    /// One step of a [`GRU`], with the shapes and names of an [`LSTMCell`].
    GRUCell;
    /// One step of an [`RNN`], with the shapes and names of an [`LSTMCell`].
    RNNCell;
}

impl LSTM {
    /// Makes one.
    pub fn new(inputs: usize, hidden: usize, options: RecurrentOptions) -> Result<Self> {
        Recurrent::new(Kind::Lstm, false, [inputs, hidden], options).map(Self)
    }

    /// The last layer's output at each step, and the last hidden and cell states of all layers.
    #[track_caller]
    pub fn forward(
        &self,
        x: &Var,
        states: Option<[Var; 2]>,
        lengths: Option<Var>,
    ) -> (Var, [Var; 2]) {
        let [output, hidden, cell] = self.0.run(x, states, lengths);
        (output, [hidden, cell])
    }
}

impl GRU {
    /// Makes one.
    pub fn new(inputs: usize, hidden: usize, options: RecurrentOptions) -> Result<Self> {
        Recurrent::new(Kind::Gru, false, [inputs, hidden], options).map(Self)
    }

    /// The last layer's output at each step, and the last state of all layers.
    #[track_caller]
    pub fn forward(&self, x: &Var, state: Option<Var>, lengths: Option<Var>) -> (Var, Var) {
        self.0.run::<2, 1>(x, state.map(|state| [state]), lengths).into()
    }
}

impl RNN {
    /// Makes one.
    pub fn new(inputs: usize, hidden: usize, options: RecurrentOptions) -> Result<Self> {
        Recurrent::new(Kind::Plain, false, [inputs, hidden], options).map(Self)
    }

    /// The last layer's output at each step, and the last state of all layers.
    #[track_caller]
    pub fn forward(&self, x: &Var, state: Option<Var>, lengths: Option<Var>) -> (Var, Var) {
        self.0.run::<2, 1>(x, state.map(|state| [state]), lengths).into()
    }
}

impl LSTMCell {
    /// Makes one.
    pub fn new(inputs: usize, hidden: usize, bias: bool) -> Result<Self> {
        Recurrent::new(Kind::Lstm, true, [inputs, hidden], RecurrentOptions::new().bias(bias))
            .map(Self)
    }

    /// The next hidden and cell states.
    #[track_caller]
    pub fn forward(&self, x: &Var, states: Option<[Var; 2]>) -> [Var; 2] {
        self.0.run(x, states, None)
    }
}

impl GRUCell {
    /// Makes one.
    pub fn new(inputs: usize, hidden: usize, bias: bool) -> Result<Self> {
        Recurrent::new(Kind::Gru, true, [inputs, hidden], RecurrentOptions::new().bias(bias))
            .map(Self)
    }

    /// The next state.
    #[track_caller]
    pub fn forward(&self, x: &Var, state: Option<Var>) -> Var {
        let [next] = self.0.run(x, state.map(|state| [state]), None);
        next
    }
}

impl RNNCell {
    /// Makes one.
    pub fn new(
        inputs: usize,
        hidden: usize,
        bias: bool,
        nonlinearity: Nonlinearity,
    ) -> Result<Self> {
        let options = RecurrentOptions::new().bias(bias).nonlinearity(nonlinearity);
        Recurrent::new(Kind::Plain, true, [inputs, hidden], options).map(Self)
    }

    /// The next state.
    #[track_caller]
    pub fn forward(&self, x: &Var, state: Option<Var>) -> Var {
        let [next] = self.0.run(x, state.map(|state| [state]), None);
        next
    }
}
