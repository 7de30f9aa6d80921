//! The operators of ONNX Runtime's own domain, against its values.

use crate::model::{check_each, check_refused, model};

#[test]
fn activations_and_norms() {
    let shared = "x = [0, -0.75, 0.75, -1] : f32[1, 1, 4]; g = [0.75, 0, 0, -0.5] : f32[4]";
    let cases = [
        (
            "y = com.microsoft.BiasGelu(x, g)",
            "[0.580029, -0.169971, 0.580029, -0.100211] : f32[1, 1, 4]",
        ),
        (
            "y = com.microsoft.FastGelu(x, g)",
            "[0.579961, -0.170039, 0.579961, -0.100428] : f32[1, 1, 4]",
        ),
        ("y = com.microsoft.QuickGelu(x)", "[0, -0.16361, 0.58639, -0.154204] : f32[1, 1, 4]"),
        (
            "y, , , y2 = com.microsoft.SkipLayerNormalization(x, x, g, g, g)",
            "[1.298483, 0, 0, 0.135085] : f32[1, 1, 4]; [0.75, -1.5, 1.5, -2.5] : f32[1, 1, 4]",
        ),
        (
            "y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, g)",
            "[0, 0, 0, 0.685994] : f32[1, 1, 4]",
        ),
        ("y = SimplifiedLayerNormalization(x, g)", "[0, 0, 0, 0.685988] : f32[1, 1, 4]"),
    ];
    check_each(17, shared, &cases);
}

#[test]
fn attention() {
    let shared = "x = [-1, 0.5, -0.75, -0.5] : f32[1, 2, 2]; w = [0.25, 0.75, -0.75, 0.75, 0.75, \
                  0.5, 0.5, -1, -0.75, -1, 0.75, -0.5] : f32[2, 6]; b = [1, -1, 0.25, 0, -0.5, \
                  0] : f32[6]; c = [-1, -0.5, 0.5] : f32[3, 1]; m = [1, 0] : i32[1, 2]";
    let cases = [
        (
            "y = com.microsoft.Attention(x, w, b) num_heads=2 unidirectional=1",
            "[-0.875, -0.75, -1.200377, -0.612076] : f32[1, 2, 2]",
        ),
        (
            "y = com.microsoft.MultiHeadAttention(x, x, x, b, m) num_heads=1",
            "[-1.5, 0.5, -1.5, 0.5] : f32[1, 2, 2]",
        ),
        (
            "p = [1]; y = com.microsoft.RotaryEmbedding(x, p, c, c)",
            "[0.75, 0.25, -0.125, -0.625] : f32[1, 2, 2]",
        ),
    ];
    check_each(17, shared, &cases);
}

#[test]
fn a_cache_with_spare_room() {
    let shared = "q = [0, 1, 0, -1, 0.25, 0.5, -1, 0, -0.25, 0.5, 0.5, -1, -0.75, -1, 0.5, \
                  -0.75] : f32[1, 1, 16]; k = [0.75, -0.75, 0.75, 0.25, -0.25, -0.25, -0.5, \
                  -0.5] : f32[1, 1, 8]; p = 0.5 : f32[1, 1, 3, 8]; l = [1] : i32[1]; t = 2 : \
                  i32[]";
    let cases = [(
        "y, a, b = com.microsoft.GroupQueryAttention(q, k, k, p, p, l, t) num_heads=2 \
             kv_num_heads=1",
        "[0.612611, -0.063056, 0.612611, 0.387389, 0.162166, 0.162166, 0.049555, 0.049555, \
             0.65218, -0.260902, 0.65218, 0.34782, 0.043459, 0.043459, -0.108722, -0.108722] : \
             f32[1, 1, 16]",
    )];
    check_each(17, shared, &cases);
}

#[test]
fn packed_weights() {
    let shared = "x = [0.75, -0.25, -0.25, 0.25, 0.75, 1, -0.5, -0.5, 0, 0.25, -0.5, -0.25, 1, \
                  0.5, 0.75, 0, -0.25, -0.75, 0.5, 0] : f32[1, 20]; w = 75 : u8[1, 2, 8]; s = \
                  [1, 2] : f32[2]; z = [33] : u8[1]";
    let cases = [
        (
            "y = com.microsoft.MatMulNBits(x, w, s) K=20 N=1 bits=4 block_size=16",
            "[9.5] : f32[1, 1]",
        ),
        (
            "y = com.microsoft.MatMulNBits(x, w, s, z) K=20 N=1 bits=4 block_size=16",
            "[24.5] : f32[1, 1]",
        ),
        (
            "y = com.microsoft.MatMulNBits(x, w, s) K=20 N=1 bits=4 block_size=16 accuracy_level=4",
            "[9.476379] : f32[1, 1]",
        ),
    ];
    check_each(17, shared, &cases);
}

#[test]
fn a_feature_that_is_lacking_is_named() {
    let source = "x: f32[1, 1, 2]; y = com.microsoft.Attention(x, x) num_heads=1 do_rotary=1";
    check_refused(&model(17, source), "do_rotary = 1 is not supported");
}
