//! Values, and the errors that they pass on.

use tenfuse_ir::DType;
use tenfuse_nn::ops::{self, Index};
use tenfuse_nn::{Var, shape, trace};

use crate::{floats, run};

#[test]
fn operators_and_subscripts_work_for_any_size() {
    let graph = trace([("x", floats(shape!["n", 2]))], |[x]| {
        let last = ops::index(&x, &[(1..).into(), (-1).into(), Index::NewAxis]);
        (1.0 - last * 2) / x.size(0)
    });
    let graph = graph.unwrap();
    assert_eq!(run(&graph, &[2, 2], vec![0.0, 1.0, 2.0, 3.0]), [-2.5]);
    assert_eq!(run(&graph, &[4, 2], (0..8).map(|x| x as f32).collect()), [-1.25, -2.25, -3.25]);
}

#[test]
fn the_first_error_names_its_line_and_both_shapes() {
    let mut line = 0;
    let traced = trace([("a", floats(shape!["n", 3])), ("b", floats(shape![4]))], |[a, b]| {
        let unused;
        (unused, line) = (&a + &b, line!());
        let [_, _, _] = unused.sizes();
        let [_, _] = ops::topk(ops::chunk(unused, 2, 5).remove(1), 1, 0, true);
        a
    });
    let message = traced.unwrap_err().to_string();
    assert!(
        message.starts_with(&format!("{}:{line}: add(f32[n, 3], f32[4])", file!())),
        "{message}"
    );
}

#[test]
fn a_value_is_of_no_use_outside_its_trace() {
    let mut escaped = ops::zeros(&shape![1], DType::F32);
    assert!(escaped.ty().unwrap_err().to_string().contains("only within a traced function"));
    let keep = |[x]: [Var; 1]| {
        escaped = x.clone();
        x
    };
    trace([("x", floats(shape![1]))], keep).unwrap();
    let error = trace([("x", floats(shape![1]))], |[x]| x + escaped).unwrap_err();
    assert!(error.to_string().contains("belongs to another trace"), "{error}");
}

#[test]
fn shifts_and_structs_of_options_reach_their_operations() {
    let graph = trace([("x", floats(shape!["n"]))], |[x]| {
        let options = ops::QuantizeOptions::new().dtype(DType::I8);
        let codes = ops::quantize_linear(x, 0.5, Some(1.into()), &options);
        ops::dequantize_linear(codes >> 1 << 1, 0.5, None, &ops::QuantizeOptions::new())
    });
    assert_eq!(run(&graph.unwrap(), &[3], vec![-1.0, 1.0, 100.0]), [-1.0, 1.0, 63.0]);
}
