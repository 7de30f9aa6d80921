//! Attention and its relatives.
//! Long values are ONNX Runtime's, or else the ONNX reference's.

use tenfuse_ir::{Composite, Op};

use crate::model::{check_each, check_run, graph};

#[test]
fn attention_masks_groups_and_caches() {
    let shared = "q = [0, 0, 0.5, 1, -1, -0.75, 0.75, 1] : f32[1, 2, 2, 2]; k = [0.75, -0.5, -1, \
                  -0.5] : f32[1, 1, 2, 2]; v = [0.75, -1] : f32[1, 1, 2, 1]; p = [0.5, 1] : \
                  f32[1, 1, 1, 2]; u = [0.5] : f32[1, 1, 1, 1]";
    let cases = [
        ("y = Attention(q, k, v)", "[-0.125, 0.137372, -0.606456, 0.254199] : f32[1, 2, 2, 1]"),
        (
            "y = Attention(q, k, v) is_causal=1 scale=2.0",
            "[0.75, 0.490917, 0.75, 0.631793] : f32[1, 2, 2, 1]",
        ),
        (
            "y, y2 = Attention(q, k, v, , p, u) is_causal=1",
            "[0.625, 0.366601, 0.662482, 0.412618] : f32[1, 2, 2, 1]; [0.5, 1, 0.75, -0.5, -1, \
             -0.5] : f32[1, 1, 3, 2]",
        ),
        (
            "y = Attention(q, k, v, , p, u) left_window_size=1 right_window_size=0",
            "[0.625, 0.137372, 0.662482, 0.254199] : f32[1, 2, 2, 1]",
        ),
        (
            "m = [false, false, true, false] : bool[2, 2]; y = Attention(q, k, v, m)",
            "[0, 0.75, 0, 0.75] : f32[1, 2, 2, 1]",
        ),
        (
            "n = [1]; y = Attention(q, k, v, , , , n) is_causal=1",
            "[0, 0.75, 0, 0.75] : f32[1, 2, 2, 1]",
        ),
        (
            "y, a, b, y2 = Attention(q, k, v) softcap=0.5 qk_matmul_output_mode=3",
            "[-0.125, 0.029428, -0.428127, 0.095773] : f32[1, 2, 2, 1]; [0.5, 0.5, 0.588245, \
             0.411755, 0.326785, 0.673215, 0.626156, 0.373844] : f32[1, 2, 2, 2]",
        ),
    ];
    check_each(25, shared, &cases);
}

#[test]
fn rotations_and_cache_updates() {
    let shared = "x = [0, 0, 0, -0.25, 1, -0.25, 0.25, -0.25] : f32[1, 2, 4]; c = [1, 0.25, 0.5] \
                  : f32[3, 1]; s = [0.5, -0.5, -0.5] : f32[3, 1]; p = [2, 0] : i64[1, 2]";
    let cases = [
        (
            "y = RotaryEmbedding(x, c, s, p) num_heads=2",
            "[0, 0, -0.125, -0.125, 1.125, 0.25, 0.375, -0.125] : f32[1, 2, 4]",
        ),
        (
            "y = RotaryEmbedding(x, c, s, p) num_heads=1 rotary_embedding_dim=2 interleaved=1",
            "[0, 0, 0, -0.25, 1.125, 0.25, 0.25, -0.25] : f32[1, 2, 4]",
        ),
        (
            "z = 9 : f32[1, 3, 4]; i = [2]; y = TensorScatter(z, x, i) mode=circular",
            "[1, -0.25, 0.25, -0.25, 9, 9, 9, 9, 0, 0, 0, -0.25] : f32[1, 3, 4]",
        ),
    ];
    check_each(24, shared, &cases);
}

#[test]
fn linear_attention_and_causal_convolution() {
    let shared = "q = [-0.25, 0.75, 1, -0.5] : f32[1, 2, 2]; k = [0.5, 1, -0.5, -0.75] : f32[1, \
                  2, 2]; v = [-0.75, -0.75, 0.75, 0] : f32[1, 2, 2]; g = [0.25, -0.5] : f32[1, \
                  2, 1]; w = [1, 0.75, 0.75, 0.75] : f32[2, 1, 2]";
    let cases = [
        (
            "y, y2 = LinearAttention(q, k, v, , g, g) q_num_heads=1 kv_num_heads=1",
            "[-0.082864, -0.082864, 0.02812, -0.005026] : f32[1, 2, 2]; [0.102207, -0.085293, \
             0.124879, -0.156371] : f32[1, 1, 2, 2]",
        ),
        (
            "y, s = LinearAttention(q, k, v) q_num_heads=2 kv_num_heads=2 update_rule=linear",
            "[0.09375, -0.5625, -0.75, 0.375] : f32[1, 2, 2]",
        ),
        (
            "y, y2 = CausalConvWithState(q, w, , g) activation=silu",
            "[0.032226, 0.180467, 0.22225, 0.22225] : f32[1, 2, 2]; [0.75, -0.5] : f32[1, 2, 1]",
        ),
    ];
    check_each(29, shared, &cases);
}

#[test]
fn attention_is_one_composite_for_every_length() {
    let source = "x: f32[1, n, 1]; y = Attention(x, x, x) q_num_heads=1 kv_num_heads=1 is_causal=1";
    let graph = graph(23, source);
    assert!(graph.nodes().any(|(_, x)| matches!(x.op, Op::Composite(Composite::Attention { .. }))));
    check_run(&graph, &["[4, 0, 0] : f32[1, 3, 1]"], "[4, 2, 1.333333] : f32[1, 3, 1]");
    check_run(&graph, &["nan : f32[1, 1, 1]"], "nan : f32[1, 1, 1]");
}
