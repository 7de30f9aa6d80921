//! Ranks and axes that come from a call.

use tenfuse_ir::graph::Given;
use tenfuse_ir::{ErrorKind, Graph, interp};
use tenfuse_onnx::proto;

use crate::model::{check_run, graph, model, output_types, tensor};

/// Imports a model whose outputs are declared as f32 of any shape.
fn deferred(statements: &str) -> Graph {
    let mut model = model(18, statements);
    let tensor_type = Some(proto::TensorType { elem_type: 1, shape: None });
    for output in &mut model.graph.as_mut().unwrap().output {
        output.ty = Some(proto::Type { tensor_type: tensor_type.clone(), optional_type: None });
    }
    let graph = tenfuse_onnx::from_bytes(prost::Message::encode_to_vec(&model)).unwrap();
    assert!(graph.is_deferred());
    graph
}

fn fix(graph: &Graph, name: &str, value: &str) -> Graph {
    graph.specialize(&[(name, tensor(value))]).unwrap()
}

#[test]
fn an_axis_may_be_computed_from_inputs() {
    let graph = deferred("x: f32[2, n]; a: i64[1]; b: i64[1]; c = Add(a, b); y = ReduceSum(x, c)");
    let refusal = interp::run(&graph, &[]).unwrap_err().to_string();
    assert!(
        refusal.contains("input 'a', input 'b'") && refusal.contains("specialise"),
        "{refusal}"
    );
    assert_eq!(graph.to_string().trim(), refusal);
    let half = fix(&graph, "b", "[-1]");
    assert!(half.is_deferred());
    check_run(&fix(&half, "a", "[1]"), &["[1, 2, 3, 4] : f32[2, 2]"], "[4, 6] : f32[1, 2]");
    assert_eq!(output_types(&fix(&half, "a", "[2]")), "f32[2, 1]");
    assert!(
        half.specialize(&[("a", tensor("[7]"))]).unwrap_err().to_string().contains("no axis 6")
    );
}

#[test]
fn one_key_may_reveal_another() {
    let graph = deferred("x: f32[3]; a: i64[k]; b: i64[1]; u = Unsqueeze(x, a); y = Squeeze(u, b)");
    for [(first, one), (second, other)] in
        [[("a", "[0, 2]"), ("b", "[0]")], [("b", "[0]"), ("a", "[0, 2]")]]
    {
        let whole = fix(&fix(&graph, first, one), second, other);
        whole.verify().unwrap();
        assert_eq!((whole.inputs().len(), output_types(&whole)), (1, "f32[3, 1]".into()));
    }
}

#[test]
fn a_shape_of_any_length_is_keyed_by_its_length_alone() {
    let graph = deferred("x: f32[6]; s: i64[r]; y = Reshape(x, s)");
    let shape = tensor("[2, 3]");
    let given = Given { tensors: vec![("s", &shape)], ..Given::default() };
    let matrix = graph.settle(&given).unwrap();
    check_run(&matrix, &["1 : f32[6]", "[3, 2]"], "1 : f32[3, 2]");
}

#[test]
fn large_inputs_are_not_keys() {
    let graph = graph(18, "x: f32[n]; a = ArgMax(x); y = Unsqueeze(x, a)");
    check_run(&graph, &["[1, 2] : f32[2]"], "[1, 2] : f32[2, 1]");
    check_run(&graph, &["[2, 1] : f32[2]"], "[2, 1] : f32[1, 2]");
}

#[test]
fn any_graph_can_be_specialised() {
    let graph = graph(18, "x: f32[n]; w: f32[n]; y = Add(x, w)");
    let fixed = fix(&graph, "w", "[1, 2] : f32[2]");
    assert_eq!(output_types(&fixed), "f32[2]");
    check_run(&fixed, &["[3, 4] : f32[2]"], "[4, 6] : f32[2]");
    for (name, value) in [("v", "[1] : f32[1]"), ("w", "[1]")] {
        let error = graph.specialize(&[(name, tensor(value))]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
    }
}
