//! Functions that a model defines, and operators that apply a graph to each of many values.

use tenfuse_onnx::proto::{Attribute, Function, Model, ValueInfo};

use crate::model::{check_refused, check_run, import, model};

/// A function from `a` and `b` to `y`, with the attribute `slope`.
fn function(name: &str, opset: i64, nodes: &str) -> Function {
    let Model { graph, opset_import, .. } = model(opset, nodes);
    Function {
        name: name.into(),
        domain: "own".into(),
        input: vec!["a".into(), "b".into()],
        output: vec!["y".into()],
        attribute: vec!["slope".into()],
        node: graph.unwrap().node,
        opset_import,
        ..Default::default()
    }
}

fn using(functions: Vec<Function>, nodes: &str) -> Model {
    Model { functions, ..model(17, &format!("x = [-100, 9] : f32[2]; {nodes}")) }
}

#[test]
fn attributes_and_absent_operands_pass_through() {
    let inner = function("Inner", 17, "x = LeakyRelu(a) alpha=$slope; y = Clip(x, , b)");
    let mut outer = function("Outer", 17, "y = own.Inner(a, b) slope=$slope");
    let default =
        Attribute { name: "slope".into(), kind: Attribute::FLOAT, f: 0.25, ..Default::default() };
    outer.attribute_proto.push(default);
    let nodes =
        "h = 6 : f32[]; y = own.Outer(x, h) slope=0.5; y2 = own.Outer(x); y3 = own.Inner(x)";
    let graph = import(&using(vec![inner, outer], nodes)).unwrap();
    check_run(&graph, &[], "[-50, 6] : f32[2]; [-25, 9] : f32[2]; [-1, 9] : f32[2]");
}

#[test]
fn a_function_has_its_own_opset_and_scope() {
    let old = function("Old", 7, "y = Clip(a) min=0.0");
    check_run(&import(&using(vec![old], "y = own.Old(x)")).unwrap(), &[], "[0, 9] : f32[2]");
    for (body, call, message) in [
        ("y = Neg(x)", "y = own.F(x)", "provides 'x'"),
        ("y = Fancy(a)", "y = own.F(x)", "unsupported operators: Fancy"),
        ("y = Neg(a)", "y = own.F(x) tilt=1", "no attribute 'tilt'"),
        ("y = own.F(a)", "y = own.F(x)", "'F' is recursive"),
    ] {
        check_refused(&using(vec![function("F", 17, body)], call), message);
    }
}

#[test]
fn expansion_is_limited() {
    for (count, body, message) in [
        (40, "c = NEXT(a); y = NEXT(c)", "over the limit of 16777216 nodes"),
        (100, "y = NEXT(a)", "deeper than the limit of 64"),
    ] {
        let link =
            |k| function(&format!("F{k}"), 17, &body.replace("NEXT", &format!("own.F{}", k + 1)));
        check_refused(&using((0..count).map(link).collect(), "y = own.F0(x)"), message);
    }
}

/// A model whose node with the result `mapped` has a body that takes `a` and `b`.
fn with_body(opset: i64, nodes: &str, mapped: &str, body: &str) -> Model {
    let (mut outer, mut body) = (model(opset, nodes), model(opset, body).graph.unwrap());
    body.input =
        ["a", "b"].map(|name| ValueInfo { name: name.into(), ..Default::default() }).into();
    let g = Some(body.into());
    let body = Attribute { name: "body".into(), kind: Attribute::GRAPH, g, ..Default::default() };
    let mut nodes = outer.graph.as_mut().unwrap().node.iter_mut();
    nodes.find(|node| node.output[0] == mapped).unwrap().attribute.push(body);
    outer
}

#[test]
fn the_first_scan_runs_over_a_batch() {
    let nodes = "s: f32[n]; x: f32[n, t]; y, y2 = Scan(, s, x) num_scan_inputs=1 directions=[1]";
    let graph = import(&with_body(8, nodes, "y", "y3 = Add(a, b); y4 = Neg(y3)")).unwrap();
    let inputs = ["[0, 10] : f32[2]", "[1, 2, 3, 4] : f32[2, 2]"];
    check_run(&graph, &inputs, "[3, 17] : f32[2]; [-2, -3, -14, -17] : f32[2, 2]");
}

#[test]
fn a_sequence_is_mapped() {
    let nodes = "u = [1, 2]; v = [3]; s = SequenceConstruct(u, v); m = SequenceMap(s, v)
        y = ConcatFromSequence(m) axis=0";
    check_run(&import(&with_body(17, nodes, "m", "y2 = Mul(a, b)")).unwrap(), &[], "[3, 6, 9]");
}
