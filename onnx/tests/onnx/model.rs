//! A short notation for ONNX models. Statements end at a line break or `;`:
//!
//! - `x: f32[n, 4]` is an input;
//! - `k = [1, 2] : i64[2]` is an initializer, in the notation of text IR, and `k = [1, 2]` is short
//!   for that;
//! - `y, z = Op(x, , k) axis=1 pads=[0,1] alpha=0.5 mode=edge` is a node. `names=a|b|` is a list of
//!   strings, and `axis=$outer` refers to an attribute of the enclosing function.
//!
//! The outputs are the results whose names start with `y`.

use std::hash::BuildHasher;
use std::path::Path;

use prost::Message;
use rustc_hash::FxBuildHasher;
use tenfuse_ir::{DType, Graph, Result, Tensor, interp, list, text};
use tenfuse_onnx::proto::{self, Attribute};

/// A tensor such as `[1, 2] : f32[2]`. Without a type it is an i64 vector.
pub fn tensor(written: &str) -> Tensor {
    let ty = format!(": i64[{}]", written.split(',').count());
    let ty = if written.contains(':') { "" } else { &ty };
    let source = format!("tfir 1\n%t = constant {written} {ty}\noutput %t");
    interp::run(&text::parse(&source, "tensor", &mut |_| None).unwrap(), &[]).unwrap().remove(0)
}

fn type_code(dtype: DType) -> i32 {
    let names = "f32 u8 i8 u16 i16 i32 i64 - bool f16 f64 u32 u64 - - bf16";
    names.split(' ').position(|name| name == dtype.name()).unwrap() as i32 + 1
}

pub fn initializer(name: &str, tensor: &Tensor) -> proto::Tensor {
    proto::Tensor {
        name: name.into(),
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        data_type: type_code(tensor.dtype()),
        raw_data: tensor.bytes().to_vec().into(),
        ..Default::default()
    }
}

fn items(text: &str) -> Vec<String> {
    let items = text.split(',').map(|item| item.trim().into());
    if text.is_empty() { Vec::new() } else { items.collect() }
}

fn input(name: &str, ty: &str) -> proto::ValueInfo {
    let (dtype, shape) = ty.trim_end_matches(']').split_once('[').unwrap();
    let dim = items(shape).into_iter().map(|size| match size.parse() {
        Ok(size) => proto::Dimension { dim_value: Some(size), ..Default::default() },
        Err(_) => proto::Dimension { dim_value: None, dim_param: size },
    });
    let (elem_type, dim) = (type_code(DType::from_name(dtype).unwrap()), dim.collect());
    let tensor_type = Some(proto::TensorType { elem_type, shape: Some(proto::Shape { dim }) });
    proto::ValueInfo {
        name: name.into(),
        ty: Some(proto::Type { tensor_type, optional_type: None }),
        ..Default::default()
    }
}

fn attribute(written: &str) -> Attribute {
    let (name, value) = written.split_once('=').unwrap();
    let named = Attribute { name: name.into(), ..Default::default() };
    if let Some(reference) = value.strip_prefix('$') {
        Attribute { ref_attr_name: reference.into(), ..named }
    } else if value.contains('|') {
        let strings = value.split_terminator('|').map(|text| text.to_owned().into()).collect();
        Attribute { kind: Attribute::STRINGS, strings, ..named }
    } else if let Some(inner) = value.strip_prefix('[') {
        let inner = items(inner.trim_end_matches(']'));
        match inner.iter().map(|item| item.parse()).collect() {
            _ if value.contains(':') => {
                let t = Some(initializer("", &tensor(value)).into());
                Attribute { kind: Attribute::TENSOR, t, ..named }
            }
            Ok(ints) => Attribute { kind: Attribute::INTS, ints, ..named },
            Err(_) => {
                let floats = inner.iter().map(|item| item.parse().unwrap()).collect();
                Attribute { kind: Attribute::FLOATS, floats, ..named }
            }
        }
    } else if let Ok(i) = value.parse() {
        Attribute { kind: Attribute::INT, i, ..named }
    } else if let Ok(f) = value.parse() {
        Attribute { kind: Attribute::FLOAT, f, ..named }
    } else {
        Attribute { kind: Attribute::STRING, s: value.to_owned().into(), ..named }
    }
}

fn node(results: &str, call: &str) -> proto::Node {
    let (op, rest) = call.split_once('(').unwrap();
    let (operands, attributes) = rest.split_once(')').unwrap();
    let (domain, op_type) = op.rsplit_once('.').unwrap_or(("", op));
    proto::Node {
        input: items(operands),
        output: items(results),
        name: String::new(),
        op_type: op_type.into(),
        attribute: attributes.split_whitespace().map(attribute).collect(),
        domain: domain.into(),
        overload: String::new(),
    }
}

pub fn model(opset: i64, statements: &str) -> proto::Model {
    let mut graph = proto::Graph::default();
    for statement in statements.split(['\n', ';']).map(str::trim).filter(|s| !s.is_empty()) {
        match (statement.split_once(" = "), statement.split_once(": ")) {
            (Some((results, call)), _) if call.contains('(') => {
                graph.node.push(node(results, call))
            }
            (Some((name, data)), _) => graph.initializer.push(initializer(name, &tensor(data))),
            (None, Some((name, ty))) => graph.input.push(input(name, ty)),
            (None, None) => panic!("cannot read `{statement}`"),
        }
    }
    let outputs = graph.node.iter().flat_map(|node| &node.output).filter(|y| y.starts_with('y'));
    graph.output =
        outputs.map(|name| proto::ValueInfo { name: name.clone(), ..Default::default() }).collect();
    let opset_import = vec![proto::OperatorSet { domain: String::new(), version: opset }];
    proto::Model { ir_version: 8, graph: Some(graph), opset_import, functions: Vec::new() }
}

pub fn import(model: &proto::Model) -> Result<Graph> {
    let bytes = model.encode_to_vec();
    // `cargo xtask fuzz-parsers` starts from these models.
    if let Some(folder) = std::env::var_os("TENFUSE_TEST_KEEP_MODELS") {
        let name = format!("{:x}.onnx", FxBuildHasher.hash_one(&bytes));
        std::fs::write(Path::new(&folder).join(name), &bytes).unwrap();
    }
    let graph = tenfuse_onnx::from_bytes(bytes)?;
    if !graph.is_deferred() {
        graph.verify().unwrap();
    }
    Ok(graph)
}

#[track_caller]
pub fn graph(opset: i64, statements: &str) -> Graph {
    import(&model(opset, statements)).unwrap()
}

pub fn run(graph: &Graph, inputs: &[&str]) -> Result<Vec<Tensor>> {
    interp::run(graph, &inputs.iter().map(|input| tensor(input)).collect::<Vec<_>>())
}

/// Checks a run's outputs, which `;` separates. Floats agree to five digits.
#[track_caller]
pub fn check_run(graph: &Graph, inputs: &[&str], expected: &str) {
    let (outputs, expected) = (run(graph, inputs).unwrap(), expected.split(';').map(tensor));
    assert_eq!(outputs.len(), expected.clone().count());
    for (output, wanted) in outputs.iter().zip(expected) {
        let close = output.scalars().zip(wanted.scalars()).all(|(a, b)| {
            let (x, y) = (a.to_f64(), b.to_f64());
            let near = (x - y).abs() <= 1e-5 * x.abs().min(y.abs()).max(1.0);
            a == b || a.dtype().is_float() && (near || x.is_nan() && y.is_nan())
        });
        let (shown, ty) = (list(output.scalars()), output.ty());
        assert!(close && ty == wanted.ty(), "[{shown}] : {ty} is not {wanted:?}");
    }
}

/// Checks that a model is refused with this in the message.
#[track_caller]
pub fn check_refused(model: &proto::Model, message: &str) {
    let error = import(model).unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
}

/// Checks the outputs of a model that has no inputs.
#[track_caller]
pub fn check(opset: i64, statements: &str, expected: &str) {
    check_run(&graph(opset, statements), &[], expected);
}

/// Checks the outputs of nodes that follow some shared statements.
#[track_caller]
pub fn check_each(opset: i64, shared: &str, cases: &[(&str, &str)]) {
    for (nodes, expected) in cases {
        println!("{nodes}");
        check(opset, &format!("{shared}\n{nodes}"), expected);
    }
}

pub fn output_types(graph: &Graph) -> String {
    list(graph.output_ports().iter().map(|port| &port.ty))
}
