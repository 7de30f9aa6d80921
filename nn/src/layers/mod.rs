//! Modules, whose parameters are named, laid out and initialised as in PyTorch.
//!
//! A module is made with `new`, and its public fields and its `with_` methods set the rest. None has a
//! training switch: training mode is a pass over the traced graph.

mod attention;
mod dense;
mod loss;
mod normalize;
pub(crate) mod recurrent;
mod stateless;
mod timestep;
mod window;

pub use self::attention::*;
pub use self::dense::*;
pub use self::loss::*;
pub use self::normalize::*;
pub use self::recurrent::{GRU, GRUCell, LSTM, LSTMCell, RNN, RNNCell};
pub use self::stateless::*;
pub use self::timestep::*;
pub use self::window::*;
pub use crate::module;
pub use crate::module::{Layer, Module, Running, Unmatched, Visitor, enter};
pub use crate::ops::recurrent::{Nonlinearity, RecurrentOptions};
pub use crate::parameter::{Init, Parameter, Role, manual_seed};
use crate::var::Var;

fn optional(parameter: &Option<Parameter>) -> Option<Var> {
    parameter.as_ref().map(Var::from)
}

/// PyTorch's initial values for a layer in which each output sums this many inputs.
fn by_fan_in(inputs: f64) -> Init {
    Init::Uniform(inputs.max(1.0).sqrt().recip())
}
