//! Operations that take functions.

use tenfuse_nn::ops::{self, ReduceOp};
use tenfuse_nn::{Var, shape, trace};

use crate::{floats, run};

#[test]
fn bodies_see_the_values_around_them() {
    let graph = trace([("x", floats(shape!["n"]))], |[x]| {
        let grow = |[all]: [Var; 1]| {
            let is_short = ops::lt(all.size(0), 3);
            let [more] = ops::cond(is_short, || [&x * 10], || ops::checkpoint(|| [-&x]));
            [ops::concat(&[all, more], 0)]
        };
        let [all] = ops::while_loop(|[all]| ops::lt(all.size(0), 5), grow, [x.clone()]);
        all
    });
    assert_eq!(run(&graph.unwrap(), &[2], vec![1.0, 2.0]), [1.0, 2.0, 10.0, 20.0, -1.0, -2.0]);
}

#[test]
fn a_scan_gives_its_last_carry_and_what_it_collects() {
    let graph = trace([("x", floats(shape!["n"]))], |[x]| {
        let step = |[total]: [Var; 1], [x]: [Var; 1]| ([&total + x], [total]);
        let ([last], [before]) = ops::scan(step, [0.0.into()], [x]);
        last * 100 + before
    });
    assert_eq!(run(&graph.unwrap(), &[3], vec![1.0, 2.0, 4.0]), [700.0, 701.0, 703.0]);
}

#[test]
fn a_reduction_uses_the_indices_around_it() {
    let graph = trace([("x", floats(shape!["n"]))], |[x]| {
        ops::compute([x.size(0) - 1], |[i]| {
            ops::reduce(ReduceOp::Max, shape![2], |[r]| x.at([&(&i + r)]))
        })
    });
    assert_eq!(run(&graph.unwrap(), &[4], vec![1.0, 5.0, 2.0, 3.0]), [5.0, 5.0, 3.0]);
}

#[test]
fn an_index_that_is_out_of_range_fails_the_trace() {
    let shifted = |[x]: [Var; 1]| ops::compute(shape![4], |[i]| x.at([&(i + 1)]));
    let error = trace([("x", floats(shape![4]))], shifted).unwrap_err().to_string();
    assert!(error.starts_with(file!()) && error.contains("out of range"), "{error}");
}
