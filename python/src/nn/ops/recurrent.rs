//! What recurrent layers compute.

use tenfuse::Var;
use tenfuse::nn::{Nonlinearity, RecurrentOptions};
use tenfuse_nn::bridge::{Recurrence, RecurrentKind};

use crate::nn::table::table;

table! {
    Recurrent(
        input: &Var, weights: &Vec<Var>, hx: Option<Vec<Var>>, lengths: Option<Var>,
        kind: RecurrentKind, is_cell: bool, input_size: usize, hidden_size: usize;
        options: RecurrentOptions {
            num_layers: usize, bias: bool, batch_first: bool, dropout: f64, bidirectional: bool,
            proj_size: usize, nonlinearity: Nonlinearity,
        }
    ) -> Vec<Var> => {
        let form = Recurrence::new(kind, is_cell, [input_size, hidden_size], options)?;
        form.run(input, weights, hx.as_deref(), lengths)?
    };
}
