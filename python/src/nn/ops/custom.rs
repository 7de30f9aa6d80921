//! Operations that users make from functions. The package flattens what those give to lists of tensors.

use tenfuse::ops::ReduceOp;
use tenfuse::{Size, Var};
use tenfuse_nn::bridge::{custom_gradient_any, over_any, scan_any};

use crate::nn::arguments::{arguments, word};
use crate::nn::callback::Callback;
use crate::nn::table::table;

type Element = Callback<(Vec<Var>,), Var>;
type Forward = Callback<(Vec<Var>,), Vec<Var>>;
type Backward = Callback<(Vec<Var>, Vec<Var>, Vec<Var>), Vec<Var>>;
type Step = Callback<(Vec<Var>, Vec<Var>), Vec<Var>>;

arguments! {
    ReduceOp: "str" = |value| word(value, &[
        ("sum", ReduceOp::Sum), ("prod", ReduceOp::Prod), ("max", ReduceOp::Max), ("min", ReduceOp::Min),
    ]);
}

table! {
    compute(shape: &Vec<Size>, element: Element) -> Var
        => over_any(None, shape, |at| element.call((at,)))?;
    reduce(op: ReduceOp, sizes: &Vec<Size>, element: Element) -> Var
        => over_any(Some(op), sizes, |at| element.call((at,)))?;
    custom_gradient(inputs: &Vec<Var>, forward: Forward, backward: Backward) -> Vec<Var>
        => custom_gradient_any(inputs, &mut |x| forward.call((x,)), &mut |all| backward.call(all.into()))?;
    scan(body: Step, first: &Vec<Var>, xs: &Vec<Var>, length: Option<Size>) -> Vec<Var>
        => scan_any(&mut |carry, x| body.call((carry, x)), first, xs, length)?;
}
