//! Elementwise functions, losses and statistics.
//! Long values are ONNX Runtime's, or else the ONNX reference's.

use tenfuse_ir::{DType, Scalar, Tensor, interp};

use crate::model::{check_each, graph};

#[test]
fn trigonometry_is_accurate_at_every_magnitude() {
    let names = ["Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"];
    let exact =
        [f64::asin, f64::acos, f64::atan, f64::sinh, f64::cosh, f64::asinh, f64::acosh, f64::atanh];
    let special = [0.0, 0.999_999, 1.0, 1.000_001, 89.3, f32::INFINITY, f32::NAN];
    let magnitudes = (-200..200).map(|k| 1.5f32.powi(k)).chain(special);
    let points: Vec<f32> = magnitudes.flat_map(|x| [x, -x]).collect();
    for (name, exact) in names.into_iter().zip(exact) {
        let graph = graph(22, &format!("x: f32[n]; y = {name}(x)"));
        let input = Tensor::new(&[points.len()], points.clone()).unwrap();
        for (&x, y) in points.iter().zip(interp::run(&graph, &[input]).unwrap()[0].scalars()) {
            let (y, wanted) = (y.to_f64() as f32, exact(x.into()) as f32);
            let close = y.to_bits().abs_diff(wanted.to_bits()) <= 4;
            assert!(close || y.is_nan() && wanted.is_nan(), "{name}({x}) is {wanted}, not {y}");
        }
    }
}

#[test]
fn shifts() {
    let shared = "x = [-5, 5, -128, 127, -1, 1] : i8[6]; k = [1, 1, 7, 7, 8, -1] : i8[6]";
    let cases = [
        ("y = BitShift(x, k) direction=LEFT", "[-10, 10, 0, -128, 0, 0] : i8[6]"),
        ("y = BitShift(x, k) direction=RIGHT", "[-3, 2, -1, 0, -1, 0] : i8[6]"),
    ];
    check_each(28, shared, &cases);
}

#[test]
fn activations_and_statistics() {
    let shared = "x = [-2, 0.25, 3, 3, 1, 3] : f32[2, 3]";
    let cases = [
        ("y = Shrink(x) bias=1.0", "[-1, 0, 2, 2, 0, 2] : f32[2, 3]"),
        (
            "y = SwiGLU(x, x)",
            "[0.476812, 0.035136, 8.573167, 8.573167, 0.731059, 8.573167] : f32[2, 3]",
        ),
        (
            "y = GeGLU(x, x)",
            "[0.091001, 0.037419, 8.98785, 8.98785, 0.841345, 8.98785] : f32[2, 3]",
        ),
        (
            "y = Expm1(x); y2 = Log1p(y)",
            "[-0.864665, 0.284025, 19.08554, 19.08554, 1.718282, 19.08554] : f32[2, 3]; [-2, \
             0.25, 3, 3, 1, 3] : f32[2, 3]",
        ),
        ("y = Hardmax(x)", "[0, 0, 1, 1, 0, 0] : f32[2, 3]"),
        (
            "y = MeanVarianceNormalization(x) axes=[1]",
            "[-1.181952, -0.081514, 1.263466, 0.707107, -1.414214, 0.707107] : f32[2, 3]",
        ),
        (
            "o = 1 : f32[3]; y, y2, y3 = BatchNormalization(x, o, o, o, o) training_mode=1",
            "[1e-06, 3.6e-05, 1, 1.999999, 1.999964, 1] : f32[2, 3]; [0.95, 0.9625, 1.2] : \
             f32[3]; [1.525, 0.914062, 0.9] : f32[3]",
        ),
    ];
    check_each(29, shared, &cases);
}

#[test]
fn losses() {
    let shared = "x = [-0.25, -0.5, 0.5, -0.25, 0.75, 0.25] : f32[3, 2]; t = [1, 0, 1]; w = [1, \
                  3] : f32[2]";
    let cases = [
        ("y = NegativeLogLikelihoodLoss(x, t, w)", "[0.035714] : f32[]"),
        ("y = NegativeLogLikelihoodLoss(x, t) reduction=sum", "[-0.25] : f32[]"),
        (
            "u = [1, -9, 0]; y = SoftmaxCrossEntropyLoss(x, u, w) ignore_index=-9",
            "[0.737974] : f32[]",
        ),
        (
            "y, y2 = SoftmaxCrossEntropyLoss(x, t) reduction=none",
            "[0.825939, 0.386871, 0.974077] : f32[3]; [-0.575939, -0.825939, -0.386871, \
             -1.136871, -0.474077, -0.974077] : f32[3, 2]",
        ),
    ];
    check_each(22, shared, &cases);
}

#[test]
fn diagonals_and_picks() {
    let shared = "x = [1, 2, 3, 4] : f32[2, 2]; i = [1, 0, 1, 1] : i64[2, 2]";
    let cases = [
        (
            "y = Einsum(x) equation=ii->i; y2 = Einsum(x) equation=ii",
            "[1, 4] : f32[2]; [5] : f32[]",
        ),
        ("n = [2, 1]; y = ReverseSequence(x, n)", "[3, 2, 1, 4] : f32[2, 2]"),
        ("y = ScatterElements(x, i, x) reduction=mean", "[1, 2, 2.333333, 4] : f32[2, 2]"),
        (
            "k = [-9, 2, 3, 4] : i64[2, 2]; y = ScatterElements(k, i, k) reduction=mean",
            "[-9, 2, -1, 4] : i64[2, 2]",
        ),
        (
            "w = [1, 0, 2, 5] : f32[2, 2, 1]; y = GroupedMatMul(x, w, i)",
            "[12, 1, 26, 26] : f32[2, 2, 1]",
        ),
    ];
    check_each(29, shared, &cases);
}

#[test]
fn inverse_sines_are_accurate_between_the_ends() {
    let points = (-2000..=2000).map(|k| f64::from(k) / 2000.0);
    for (name, exact) in [("Asin", f64::asin as fn(f64) -> f64), ("Acos", f64::acos)] {
        for dtype in [DType::F32, DType::F64] {
            let graph = graph(22, &format!("x: {dtype}[n]; y = {name}(x)"));
            let points = points.clone().map(|x| Scalar::from_f64(dtype, x));
            let input = Tensor::from_scalars(dtype, &[4001], points.clone()).unwrap();
            for (x, y) in points.zip(interp::run(&graph, &[input]).unwrap()[0].scalars()) {
                let wanted = Scalar::from_f64(dtype, exact(x.to_f64()));
                assert!(y.bits().abs_diff(wanted.bits()) <= 4, "{name}({x}) is {wanted}, not {y}");
            }
        }
    }
}

#[test]
fn shifts_by_every_amount() {
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_integer()) {
        let tensor = |values: &[Scalar]| {
            Tensor::from_scalars(dtype, &[values.len()], values.iter().copied()).unwrap()
        };
        let amounts: Vec<_> = (-2..70).map(|k| Scalar::from_int(dtype, k)).collect();
        for (direction, bits) in
            ["LEFT", "RIGHT"].into_iter().flat_map(|it| [(it, !0x4d), (it, 0x6b)])
        {
            let nodes = format!("y = BitShift(x, k) direction={direction}");
            let graph = graph(28, &format!("x: {dtype}[1]; k: {dtype}[72]; {nodes}"));
            let x = Scalar::from_bits(dtype, bits);
            let wanted = amounts.iter().map(|k| {
                let (x, k) = (x.to_int().unwrap(), k.bits().min(64));
                Scalar::from_int(dtype, if direction == "LEFT" { x << k } else { x >> k })
            });
            let got = interp::run(&graph, &[tensor(&[x]), tensor(&amounts)]).unwrap();
            assert!(got[0].scalars().eq(wanted), "{x} of {dtype} to the {direction}");
        }
    }
}
