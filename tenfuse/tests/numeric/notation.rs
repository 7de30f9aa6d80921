//! Operations that users write, with their gradients at first and second order.

use tenfuse::ops::{self, ReduceOp, compute, reduce};
use tenfuse::{DType, Size, Spec, Var, shape, trace};

use crate::gradients::matches_differences;

fn doubles<const N: usize>(name: &str, shape: [Size; N]) -> (&str, Spec) {
    (name, Spec::new(shape, DType::F64))
}

#[test]
fn a_matmul() {
    let graph = trace([doubles("a", shape!["m", "k"]), doubles("b", shape!["k", 3])], |[a, b]| {
        compute(shape!["m", 3], |[i, j]| {
            reduce(ReduceOp::Sum, shape!["k"], |[r]| a.at([&i, &r]) * b.at([&r, &j]))
        })
    });
    matches_differences(&graph.unwrap(), ["m", "k"], &[[2, 5], [4, 1]]);
}

#[test]
fn a_convolution() {
    let inputs = [doubles("x", shape![2, 2, "h", "w"]), doubles("k", shape![3, 2, 3, 3])];
    let graph = trace(inputs, |[x, k]| {
        compute([2.into(), 3.into(), x.size(2) - 2, x.size(3) - 2], |[n, f, i, j]| {
            reduce(ReduceOp::Sum, shape![2, 3, 3], |[c, p, q]| {
                x.at([&n, &c, &(&i + &p), &(&j + &q)]) * k.at([&f, &c, &p, &q])
            })
        })
    });
    matches_differences(&graph.unwrap(), ["h", "w"], &[[5, 4], [3, 6]]);
}

#[test]
fn a_softmax() {
    let graph = trace([doubles("x", shape!["m", "n"])], |[x]| {
        compute(x.sizes(), |[i, j]| {
            let top = reduce(ReduceOp::Max, shape!["n"], |[r]| x.at([&i, &r]));
            let weight = |at: &Var| ops::exp(x.at([&i, at]) - &top);
            weight(&j) / reduce(ReduceOp::Sum, shape!["n"], |[r]| weight(&r))
        })
    });
    matches_differences(&graph.unwrap(), ["m", "n"], &[[3, 5], [1, 2]]);
}

#[test]
fn a_five_point_stencil() {
    let graph = trace([doubles("x", shape!["h", "w"])], |[x]| {
        compute(x.sizes().map(|size| size - 2), |[i, j]| {
            let at = |down: i32, right: i32| x.at([&(&i + down), &(&j + right)]);
            at(0, 1) + at(2, 1) + at(1, 0) + at(1, 2) - 4 * at(1, 1)
        })
    });
    matches_differences(&graph.unwrap(), ["h", "w"], &[[5, 6], [3, 3]]);
}

#[test]
fn a_scan_with_a_custom_gradient_in_it() {
    let sine = |x| ops::custom_gradient([x], |[x]| [ops::sin(x)], |[x], _, [g]| [g * ops::cos(x)]);
    let graph = trace([doubles("first", shape![2]), doubles("x", shape!["n", 2])], |[first, x]| {
        let step = |[state]: [Var; 1], [x]: [Var; 1]| (sine(&state * &x), [state + x]);
        let ([last], [all]) = ops::scan(step, [first], [x]);
        [("last", last), ("all", all)]
    });
    matches_differences(&graph.unwrap(), ["n"], &[[3], [0]]);
}
