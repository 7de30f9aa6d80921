//! Random numbers.

use tenfuse::{DType, Size, Var};

use crate::nn::table::table;

table! {
    rand(shape: &Vec<Size>, dtype: DType) -> Var;
    randn(shape: &Vec<Size>, dtype: DType) -> Var;
    rand_like(x: Var) -> Var;
    randn_like(x: Var) -> Var;
    bernoulli(p: Var) -> Var;
    multinomial(weights: Var, num_samples: Size, replacement: bool) -> Var;
}
