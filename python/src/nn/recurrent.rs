//! The parameters of recurrent layers.

use tenfuse::nn::{Nonlinearity, RecurrentOptions};
use tenfuse_nn::bridge::{Recurrence, RecurrentKind, recurrent_parameters};

use super::arguments::{arguments, word};
use super::table::table;
use super::values::{Members, wrapped};

table! {
    Recurrent(
        kind: RecurrentKind, is_cell: bool, input_size: usize, hidden_size: usize;
        options: RecurrentOptions {
            num_layers: usize, bias: bool, batch_first: bool, dropout: f64, bidirectional: bool,
            proj_size: usize, nonlinearity: Nonlinearity,
        }
    ) -> Members => {
        let form = Recurrence::new(kind, is_cell, [input_size, hidden_size], options)?;
        wrapped(recurrent_parameters(&form).0)
    };
}

arguments! {
    RecurrentKind: "str" = |value| word(value, &[
        ("rnn", RecurrentKind::Plain),
        ("gru", RecurrentKind::Gru),
        ("lstm", RecurrentKind::Lstm),
    ]);
    Nonlinearity: "str" = |value| word(value, &[
        ("tanh", Nonlinearity::Tanh),
        ("relu", Nonlinearity::Relu),
    ]);
}
