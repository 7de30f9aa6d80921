//! Reductions, running sums and sorting.

use tenfuse::ops::Axes;
use tenfuse::{Size, Var};

use crate::nn::table::table;

table! {
    sum(x: Var, dim: Axes, keepdim: bool) -> Var;
    prod(x: Var, dim: Axes, keepdim: bool) -> Var;
    mean(x: Var, dim: Axes, keepdim: bool) -> Var;
    amax(x: Var, dim: Axes, keepdim: bool) -> Var;
    amin(x: Var, dim: Axes, keepdim: bool) -> Var;
    any(x: Var, dim: Axes, keepdim: bool) -> Var;
    all(x: Var, dim: Axes, keepdim: bool) -> Var;
    logsumexp(x: Var, dim: Axes, keepdim: bool) -> Var;
    norm(x: Var, dim: Axes, keepdim: bool) -> Var;
    var(x: Var, dim: Axes, correction: i64, keepdim: bool) -> Var;
    std(x: Var, dim: Axes, correction: i64, keepdim: bool) -> Var;
    argmax(x: Var, dim: i64, keepdim: bool) -> Var;
    argmin(x: Var, dim: i64, keepdim: bool) -> Var;

    cumsum(x: Var, dim: i64) -> Var;
    cumprod(x: Var, dim: i64) -> Var;
    logcumsumexp(x: Var, dim: i64) -> Var;

    argsort(x: Var, dim: i64, descending: bool) -> Var;
    sort(x: Var, dim: i64, descending: bool) -> [Var; 2];
    topk(x: Var, k: Size, dim: i64, largest: bool) -> [Var; 2];
    unique(x: Var, dim: Option<i64>, sorted: bool) -> [Var; 4];
}
