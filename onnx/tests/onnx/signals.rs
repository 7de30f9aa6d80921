//! Fourier transforms, windows and filters.
//! Long values are ONNX Runtime's, or else the ONNX reference's.

use crate::model::check_each;

#[test]
fn transforms() {
    let shared = "x = [1, 2, 0, -1, 3] : f32[1, 5, 1]; n = 4 : i64[]";
    let cases = [
        (
            "y = DFT(x, n); y2 = DFT(y) inverse=1",
            "[2, 0, 1, -3, 0, 0, 1, 3] : f32[1, 4, 2]; [1, 0, 2, 0, 0, 0, -1, 0] : f32[1, 4, 2]",
        ),
        (
            "y = DFT(x, n) onesided=1; y2 = DFT(y) onesided=1 inverse=1",
            "[2, 0, 1, -3, 0, 0] : f32[1, 3, 2]; [1, 2, 0, -1] : f32[1, 4, 1]",
        ),
        (
            "s = 1 : i64[]; w = HannWindow(n); y = STFT(x, s, w)",
            "[0.5, 0, 0, -1.5, -0.5, 0, 0.5, 0, 1, 1.5, -2.5, 0] : f32[1, 2, 3, 2]",
        ),
    ];
    check_each(20, shared, &cases);
}

#[test]
fn windows_and_filters() {
    let shared = "n = 5 : i64[]";
    let cases = [
        ("y = HannWindow(n) periodic=0", "[0, 0.5, 1, 0.5, 0] : f32[5]"),
        ("y = HammingWindow(n)", "[0.086957, 0.402405, 0.912812, 0.912812, 0.402405] : f32[5]"),
        ("y = BlackmanWindow(n)", "[0, 0.20077, 0.84923, 0.84923, 0.20077] : f32[5]"),
        (
            "m = 2 : i64[]; d = 12 : i64[]; r = 800 : i64[]; l = 0 : f32[]; u = 400 : f32[]; y = \
             MelWeightMatrix(m, d, r, l, u)",
            "[0, 0, 1, 0, 0, 1, 0, 0.5, 0, 0, 0, 0, 0, 0] : f32[7, 2]",
        ),
    ];
    check_each(17, shared, &cases);
}
