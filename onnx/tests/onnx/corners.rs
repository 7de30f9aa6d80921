//! Types, values and attributes that the standard's own tests leave out.

use crate::model::{check, check_each, check_refused, check_run, graph, model, run};

#[test]
fn old_opsets() {
    let x = "x = [-inf, 1, inf] : f32[3]";
    check(7, &format!("{x}; y = Clip(x) min=0.0"), "[0, 1, 3.4028235e38] : f32[3]");
    check(13, &format!("{x}; low = 0 : f32[]; y = Clip(x, low)"), "[0, 1, inf] : f32[3]");
    check(9, "x = [-9, -1, 0, 9]; y = Erf(x)", "[-1, 0, 0, 1]");
    check(
        7,
        "x = [1, 2, 3, 4] : f32[2, 1, 2]; s = [1, 2] : f32[1, 2]; v = [4, 1] : f32[1, 2]
         y = BatchNormalization(x, s, v, s, v) spatial=0 epsilon=0.0",
        "[4, 1, 5, 5] : f32[2, 1, 2]",
    );
}

#[test]
fn large_integers_stay_exact() {
    let cases = [
        (
            "x = [9007199254740993, -9007199254740995, 0]; y = Shrink(x) bias=2.0",
            "[9007199254740991, -9007199254740993, 0]",
        ),
        ("x = [2147483647, 2147483645] : i32[2]; y = ReduceMean(x)", "[2147483646] : i32[1]"),
        (
            "x = [9223372036854775807, 9223372036854775804]; y = ReduceMean(x)",
            "[9223372036854775805]",
        ),
        (
            "x = [4, -1, -4, 1, -1, -2] : i64[3, 2]; y = ReduceMean(x) axes=[1] keepdims=0",
            "[1, -1, -1]",
        ),
        ("x = -1 : f32[2]; e = [16777217, 16777218]; y = Pow(x, e)", "[-1, 1] : f32[2]"),
        (
            "x = 1000000001 : i32[2]; n = [3]; y = Resize(x, , , n) mode=linear",
            "1000000001 : i32[3]",
        ),
    ];
    check_each(13, "", &cases);
}

#[test]
fn interpolated_integers_are_rounded() {
    let resize = "y = Resize(x, , , n) mode=cubic";
    check(13, &format!("x = 255 : u8[3]; n = [17]; {resize}"), "255 : u8[17]");
    check(
        13,
        "x = [0, 1] : u8[2]; n = [4]; y = Resize(x, , , n) mode=linear",
        "[0, 0, 1, 1] : u8[4]",
    );
}

#[test]
fn a_product_in_a_half_type_is_scaled_before_it_is_rounded() {
    check(
        13,
        "x = 1024 : f16[1, 2]; y = Gemm(x, x) transB=1 alpha=0.0009765625",
        "2048 : f16[1, 1]",
    );
    let fused =
        "x = 1024 : f16[1, 2]; y = com.microsoft.FusedMatMul(x, x) transB=1 alpha=0.0009765625";
    check(13, fused, "2048 : f16[1, 1]");
    check_refused(&model(13, "x: u32[1, 1]; y = Gemm(x, x) alpha=-1.0"), "cannot be scaled");
}

#[test]
fn a_remainder_of_zero_has_the_sign_of_the_divisor() {
    let graph =
        graph(28, "x = [-4, 4, -0.0, 0] : f32[4]; d = [2, -2, 2, -2] : f32[4]; y = Mod(x, d)");
    let zeros = run(&graph, &[]).unwrap().remove(0);
    assert!(zeros.scalars().map(|zero| zero.bits()).eq([0, 1 << 31, 0, 1 << 31]));
}

#[test]
fn bools_are_scattered_by_or_and_by_and() {
    let shared = "x = [false, true] : bool[2]; i = [0, 1]; u = [true, false] : bool[2]";
    let cases = [
        ("y = ScatterElements(x, i, u) reduction=add", "true : bool[2]"),
        ("y = ScatterElements(x, i, u) reduction=mul", "false : bool[2]"),
    ];
    check_each(18, shared, &cases);
}

#[test]
fn the_first_of_equal_maxima_is_the_same_in_either_storage_order() {
    check(
        12,
        "x = [0, 7, 0, 7, 0, 0, 0, 0, 0, 0, 0, 9] : f32[1, 2, 2, 3]
         y, y2 = MaxPool(x) kernel_shape=[2,3] storage_order=1",
        "[7, 9] : f32[1, 2, 1, 1]; [2, 11] : i64[1, 2, 1, 1]",
    );
}

#[test]
fn four_axes_are_padded_from_within_by_amounts_from_data() {
    for mode in ["edge", "reflect", "wrap"] {
        let text = format!("x: i32[1, 3, 4, 5]; p: i64[8]; y = Pad(x, p) mode={mode}");
        let inputs = ["7 : i32[1, 3, 4, 5]", "[0, -1, 1, 1, 0, 0, 1, 1]"];
        check_run(&graph(19, &text), &inputs, "7 : i32[1, 2, 6, 7]");
    }
}
