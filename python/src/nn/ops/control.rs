//! Branches, loops and checkpoints. The package flattens what a body gives to a list of tensors.

use tenfuse::Var;
use tenfuse_nn::bridge::{checkpoint_any, cond_any, while_loop_any};

use crate::nn::callback::Callback;
use crate::nn::table::table;

type Body = Callback<(), Vec<Var>>;
/// A function of the values that a loop carries.
type Carried<R> = Callback<(Vec<Var>,), R>;

table! {
    cond(pred: Var, true_fn: Body, false_fn: Body) -> Vec<Var>
        => cond_any(&pred, &mut || true_fn.call(()), &mut || false_fn.call(()))?;
    while_loop(cond_fn: Carried<Var>, body_fn: Carried<Vec<Var>>, carried: &Vec<Var>) -> Vec<Var>
        => while_loop_any(&mut |x| cond_fn.call((x,)), &mut |x| body_fn.call((x,)), carried)?;
    checkpoint(function: Body) -> Vec<Var> => checkpoint_any(&mut || function.call(()))?;
}
