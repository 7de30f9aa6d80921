//! Models that are wrong, or that use what tenfuse lacks.

use prost::Message;
use tenfuse_ir::graph::Given;
use tenfuse_ir::{ErrorKind, interp};

use crate::model::{import, model, tensor};

#[track_caller]
fn refused(kind: ErrorKind, cases: &[(&str, &str)]) {
    for (statements, message) in cases {
        let error = import(&model(17, &format!("x: f32[2, 3]; {statements}"))).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(message), "{error:?}");
    }
}

#[test]
fn broken_graphs() {
    let cases = [
        ("a = Add(x, y); y = Relu(a)", "cycle through 'a'"),
        ("y = Add(x, y)", "cycle through 'y'"),
        ("y = Relu(hidden)", "node 'y' (Relu): no input, initializer or node provides 'hidden'"),
        ("y = Relu(x); y = Neg(x)", "'y' is defined twice"),
        ("x = Relu(x); y = Neg(x)", "'x' is defined twice"),
        ("a = Relu(x)", "no outputs"),
        ("w = [1]; w = 2 : f32[]; y = Neg(w)", "two initializers of different types are 'w'"),
        ("x = [1]; y = Neg(x)", "its initializer is i64[1]"),
    ];
    refused(ErrorKind::Model, &cases);
}

#[test]
fn broken_nodes() {
    let cases = [
        ("y = Add(x)", "node 'y' (Add): operand 1 is missing"),
        ("y = Relu(x, x)", "takes no operand 1"),
        ("k = [1]; y = Add(x, k)", "does not apply to (f32[2, 3], i64[2, 3])"),
        ("y = Softmax(x) axis=2", "rank 2 has no axis 2"),
        ("y = Softmax(x) axis=1.0", "'axis' has the wrong type"),
        ("y = Transpose(x) perm=[0,0]", "listed twice"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ("y = MatMul(x, x)", "inner sizes"),
        ("s = [4, -1]; y = Reshape(x, s)", "changes the number of elements"),
        ("s = [-1, -1]; y = Reshape(x, s)", "more than one -1"),
        ("a = [0]; y = Squeeze(x, a)", "axis to squeeze"),
        ("z = [0]; y = Slice(x, z, z, z, z)", "a step is 0"),
        ("y, y2 = Split(x) axis=1", "do not add up"),
        ("k = [4]; y = TopK(x, k)", "k is more than"),
        ("i: f32[1, 1, 2]; y = MaxPool(i) kernel_shape=[4]", "window is larger"),
        ("i: f32[1, 1, 2]; y = MaxPool(i) kernel_shape=[1] strides=[0]", "strides cannot be 0"),
    ];
    refused(ErrorKind::Model, &cases);
}

#[test]
fn nothing_unsupported_is_ignored() {
    let cases = [
        (
            "a = Fancy(x); b = Fancy(a); y = com.example.Relu(b)",
            "operators: Fancy (node 'a' and 1 more), com.example.Relu (node 'y')",
        ),
        ("y = Relu(x) slope=0.5", "attribute 'slope'"),
        ("y = ReduceSum(x) axes=[0]", "attribute 'axes' is not supported in opset 17"),
        ("y, y2 = Relu(x)", "result 1 ('y2')"),
        ("y = Gelu(x) approximate=fast", "'fast' is not supported, only none, tanh"),
        ("y = Cast(x) to=8", "string elements"),
        ("v: i64[64]; y = ReduceSum(x, v)", "'v' must be constant"),
    ];
    refused(ErrorKind::Unsupported, &cases);
}

#[test]
fn short_data_names_its_initializer() {
    let mut model = model(17, "w = 0 : f32[4]; y = Neg(w)");
    for (len, message) in [(8, "needs 16 bytes but has 8"), (0, "needs 4 elements but has 0")] {
        model.graph.as_mut().unwrap().initializer[0].raw_data.truncate(len);
        assert_eq!(
            import(&model).unwrap_err().to_string(),
            format!("initializer 'w': f32[4] {message}")
        );
    }
}

#[test]
fn files_that_are_not_models_say_what_they_are() {
    for (bytes, message) in [
        (&b""[..], "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"PK\x03\x04\x00\x00", "zip archive"),
        (b"\x80\x02}q", "pickle"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (b"\xff\xff\xff", "not an ONNX model"),
    ] {
        let error = tenfuse_onnx::from_bytes(bytes).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}

fn sample() -> Vec<u8> {
    let statements = "x: f32[1, 1, n]; w = 1 : f32[2, 1, 2]; k = [0, -1]; a = [1]; e = [9]
         c = Conv(x, w) pads=[1,0] strides=[2]; p = MaxPool(c) kernel_shape=[2] ceil_mode=1
         r = Reshape(p, k); s = Slice(r, a, e, a); y = Softmax(s) axis=1";
    model(17, statements).encode_to_vec()
}

#[test]
fn a_file_cut_anywhere_is_called_incomplete() {
    let bytes = sample();
    for len in 1..bytes.len() {
        let error = tenfuse_onnx::from_bytes(bytes[..len].to_vec()).unwrap_err().to_string();
        assert!(error.contains("truncated") || error.contains("incomplete"), "{len}: {error}");
    }
}

#[test]
fn a_damaged_byte_gives_an_error_or_a_sound_graph() {
    let (bytes, inputs) = (sample(), [tensor("1 : f32[1, 1, 8]")]);
    for (at, mask) in (0..bytes.len()).flat_map(|at| [1, 2, 0x40].map(|mask| (at, mask))) {
        let mut damaged = bytes.clone();
        damaged[at] ^= mask;
        let outputs = tenfuse_onnx::from_bytes(damaged).and_then(|graph| {
            let graph =
                graph.settle(&Given { tensors: vec![("x", &inputs[0])], ..Given::default() })?;
            graph.require_specialized()?;
            graph.verify().unwrap();
            interp::run(&graph, &inputs)
        });
        assert!(!outputs.is_err_and(|error| error.kind() == ErrorKind::Internal));
    }
}
