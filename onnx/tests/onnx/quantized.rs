//! Quantisation and packing.
//! Long values are ONNX Runtime's, or else the ONNX reference's.

use tenfuse_ir::{DType, Scalar, Tensor, interp};

use crate::model::{check_each, check_refused, check_run, graph, import, model, run};

#[test]
fn rounding_saturation_and_blocks() {
    let shared = "x = [-300, 1, 3, 5, 7, 600] : f32[2, 3]; s = 2 : f32[]; z = -1 : i8[]";
    let cases = [
        ("y = QuantizeLinear(x, s)", "[0, 0, 2, 2, 4, 255] : u8[2, 3]"),
        (
            "y = QuantizeLinear(x, s, z); y2 = DequantizeLinear(y, s, z)",
            "[-128, -1, 1, 1, 3, 127] : i8[2, 3]; [-254, 0, 4, 4, 8, 256] : f32[2, 3]",
        ),
        ("t = [1, 2] : f32[2]; y = QuantizeLinear(x, t) axis=0", "[0, 1, 3, 2, 4, 255] : u8[2, 3]"),
        (
            "t = [1, 2, 3, 4] : f32[2, 2]; y = QuantizeLinear(x, t) block_size=2",
            "[0, 1, 2, 2, 2, 150] : u8[2, 3]",
        ),
        (
            "y, y2, y3 = DynamicQuantizeLinear(x)",
            "[0, 85, 86, 86, 87, 255] : u8[2, 3]; [3.529412] : f32[]; [85] : u8[]",
        ),
    ];
    check_each(21, shared, &cases);
}

#[test]
fn integer_products() {
    let shared = "a = [255, 0, 7, 9] : u8[1, 1, 2, 2]; z = 7 : u8[]; s = 0.5 : f32[]; t = 99 : \
                  f32[]";
    let cases = [
        ("y = MatMulInteger(a, a, z)", "[63191, -63, 14, 18] : i32[1, 1, 2, 2]"),
        ("y = ConvInteger(a, a, z) pads=[1,0,0,0]", "[1673, 63258] : i32[1, 1, 2, 1]"),
        ("y = QLinearMatMul(a, s, z, a, s, z, t, z)", "[162, 3, 7, 7] : u8[1, 1, 2, 2]"),
        (
            "b = [900] : i32[1]; y = QLinearConv(a, s, z, a, s, z, t, z, b)",
            "[165] : u8[1, 1, 1, 1]",
        ),
    ];
    check_each(21, shared, &cases);
}

#[test]
fn packing() {
    let shared = "x = [0, 1, 2, 0, 1, 2, 2] : u8[7]; n = 7 : i64[]";
    let cases = [
        (
            "y = Pack(x) bits=3; y2 = Unpack(y, n) bits=3",
            "[136, 16, 9] : u8[3]; [0, 1, 2, 0, 1, 2, 2] : u8[7]",
        ),
        (
            "y = Pack(x) radix=3 group_size=5 output_type=12; y2 = Unpack(y, n) radix=3 \
             group_size=5",
            "[2150] : u32[1]; [0, 1, 2, 0, 1, 2, 2] : u8[7]",
        ),
    ];
    check_each(29, shared, &cases);
}

#[test]
fn four_bit_integers_keep_their_range() {
    let narrow = |nodes: &str| {
        let mut model = model(21, &format!("w = [248, 7] : u8[2]; s = 2 : f32[]; {nodes}"));
        let weights = &mut model.graph.as_mut().unwrap().initializer[0];
        (weights.data_type, weights.dims) = (22, vec![3]);
        model
    };
    check_run(
        &import(&narrow("y = DequantizeLinear(w, s)")).unwrap(),
        &[],
        "[-16, -2, 14] : f32[3]",
    );
    let nodes = "x = [-99, 2, 99] : f32[3]; q = QuantizeLinear(x, s) output_dtype=22
        y = DequantizeLinear(q, s)";
    check_run(&import(&narrow(nodes)).unwrap(), &[], "[-16, 2, 14] : f32[3]");
    check_refused(&narrow("y = Add(w, w)"), "can only be moved, cast or dequantised");
}

#[test]
fn bits_cross_between_floats_and_integers() {
    let graph = graph(26, "x: f32[n]; y = BitCast(x) to=6; y2 = BitCast(y) to=1");
    let floats = "[1, -0.0, 1e-45, -inf, 1.9999999] : f32[5]";
    let bits = "[1065353216, -2147483648, 1, -8388608, 1073741823] : i32[5]";
    check_run(&graph, &[floats], &format!("{bits}; {floats}"));
    assert!(run(&graph, &["nan : f32[1]"]).unwrap_err().to_string().contains("bits of a NaN"));
}

#[test]
fn bits_are_read_at_every_exponent() {
    for (dtype, to) in [(DType::F16, 4), (DType::BF16, 4), (DType::F32, 12), (DType::F64, 13)] {
        let graph = graph(26, &format!("x: {dtype}[n]; y = BitCast(x) to={to}"));
        let unused = 8 * dtype.bytes() - 12;
        let patterns = (0..1u64 << 12).flat_map(|high| [high << unused, !(high << unused)]);
        let mut floats: Vec<_> = patterns.map(|bits| Scalar::from_bits(dtype, bits)).collect();
        floats.retain(|x| !x.to_f64().is_nan());
        let x = Tensor::from_scalars(dtype, &[floats.len()], floats).unwrap();
        assert!(
            interp::run(&graph, std::slice::from_ref(&x)).unwrap()[0].bytes() == x.bytes(),
            "{dtype}"
        );
    }
    check_run(&graph(26, "x: f32[n]; y = BitCast(x) to=6"), &["[] : f32[0]"], "[] : i32[0]");
}

#[test]
fn codes_that_divide_a_word_keep_to_their_bits() {
    let cases = [
        (
            "y = Pack(x) bits=4; y2 = Unpack(y, n) bits=4",
            "[33, 19, 2] : u8[3]; [1, 2, 3, 1, 2] : u8[5]",
        ),
        ("y = Pack(x) bits=2 output_type=12", "[633] : u32[1]"),
        (
            "y = Pack(x) bits=6; y2 = Unpack(y, n) bits=6",
            "[129, 48, 5, 2] : u8[4]; [1, 2, 19, 1, 2] : u8[5]",
        ),
    ];
    check_each(29, "x = [1, 2, 19, 1, 2] : u8[5]; n = 5 : i64[]", &cases);
}
