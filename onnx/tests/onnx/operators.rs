//! Each family of operators against values worked out by hand.

use tenfuse_ir::Op;

use crate::model::{check, check_each, graph};

const MATRIX: &str = "x = [1, 2, 3, 4, 5, 6] : f32[2, 3]";

#[test]
fn activations_saturate_without_overflow() {
    let cases = [
        ("y = Relu(x)", "[0, 0, 2, 200]"),
        ("y = LeakyRelu(x) alpha=0.5", "[-100, -0.5, 2, 200]"),
        ("s = 0.25 : f32[1]; y = PRelu(x, s)", "[-50, -0.25, 2, 200]"),
        ("y = ThresholdedRelu(x) alpha=2.0", "[0, 0, 0, 200]"),
        ("y = Elu(x) alpha=2.0", "[-2, -1.264241, 2, 200]"),
        ("y = Celu(x) alpha=2.0", "[-2, -0.786939, 2, 200]"),
        ("y = Selu(x)", "[-1.758099, -1.111331, 2.101402, 210.1402]"),
        ("y = Softplus(x)", "[0, 0.313262, 2.126928, 200]"),
        ("y = Softsign(x)", "[-0.995025, -0.5, 0.666667, 0.995025]"),
        ("y = Mish(x)", "[0, -0.303401, 1.943959, 200]"),
        ("y = Swish(x)", "[0, -0.268941, 1.761594, 200]"),
        ("y = HardSigmoid(x)", "[0, 0.3, 0.9, 1]"),
        ("y = HardSwish(x)", "[0, -0.333333, 1.666667, 200]"),
        ("y = Gelu(x)", "[0, -0.158655, 1.9545, 200]"),
        ("y = Gelu(x) approximate=tanh", "[0, -0.158808, 1.954598, 200]"),
        ("y = Exp(x)", "[0, 0.367879, 7.389056, inf]"),
        ("y = Sign(x)", "[-1, -1, 1, 1]"),
        ("y = Reciprocal(x)", "[-0.005, -1, 0.5, 0.005]"),
        ("h = 6 : f32[]; y = Clip(x, , h)", "[-200, -1, 2, 6]"),
    ];
    let x = "x = [-200, -1, 2, 200] : f32[4]";
    for (nodes, expected) in cases {
        check_each(24, x, &[(nodes, &format!("{expected} : f32[4]"))]);
    }
    check_each(7, x, &[("y = Clip(x) min=0.0 max=6.0", "[0, 0, 2, 6] : f32[4]")]);
}

#[test]
fn integer_arithmetic_is_exact() {
    let cases = [
        ("y = Div(a, b)", "[-3, -3, 3, -2]"),
        ("y = Mod(a, b)", "[1, -1, -1, 0]"),
        ("y = Mod(a, b) fmod=1", "[-1, 1, -1, 0]"),
        ("y = Sum(a, b, b)", "[-3, 3, -11, 0]"),
        ("y = Min(a, b)", "[-7, -2, -7, -4]"),
        ("y = Greater(a, b)", "[false, true, false, false] : bool[4]"),
        ("y = GreaterOrEqual(a, a)", "true : bool[4]"),
        ("c = [4, 9]; e = 0.5 : f32[]; y = Pow(c, e)", "[2, 3]"),
        ("c = [9007199254740992]; d = [1]; y = Add(c, d)", "[9007199254740993]"),
    ];
    check_each(17, "a = [-7, 7, -7, -4]; b = [2, -2, -2, 2]", &cases);
}

#[test]
fn casts_and_special_values() {
    let cases = [
        ("i = Cast(f) to=6; y = CastLike(i, f)", "[-1, 0] : f32[2]"),
        ("i = Cast(f) to=9; y = Cast(i) to=1", "[1, 1] : f32[2]"),
        ("e = [2]; y = Pow(f, e)", "[2.25, 0.25] : f32[2]"),
        ("y = Mean(f, f, z)", "[-1, 0.333333] : f32[2]"),
        ("y = Tan(f)", "[-14.10142, 0.546302] : f32[2]"),
        ("y = Mul(s, z)", "[NaN, NaN, NaN, 0] : f32[4]"),
        ("n = IsNaN(s); y = Where(n, z, s)", "[-inf, inf, 0, 1] : f32[4]"),
        ("y = IsInf(s) detect_negative=0", "[false, true, false, false] : bool[4]"),
    ];
    check_each(
        17,
        "f = [-1.5, 0.5] : f32[2]; s = [-inf, inf, NaN, 1] : f32[4]; z = 0 : f32[]",
        &cases,
    );
}

#[test]
fn tensors_are_made_from_attributes_and_positions() {
    let cases = [
        ("y = Constant() value_floats=[0.5,2.0]", "[0.5, 2] : f32[2]"),
        ("y = Constant() value_int=3", "3 : i64[]"),
        ("s = [2, 1]; y = ConstantOfShape(s) value=[7]:i8[1]", "7 : i8[2, 1]"),
        ("a = 9 : i64[]; b = 2 : i64[]; c = -3 : i64[]; y = Range(a, b, c)", "[9, 6, 3]"),
        (
            "a = 1 : f32[]; b = 2 : f32[]; c = 0.4 : f32[]; y = Range(a, b, c)",
            "[1, 1.4, 1.8] : f32[3]",
        ),
        ("y = EyeLike(x) k=1", "[0, 1, 0, 0, 0, 1] : f32[2, 3]"),
        ("y = Trilu(x) upper=0", "[1, 0, 0, 4, 5, 0] : f32[2, 3]"),
        ("k = 1 : i64[]; y = Trilu(x, k)", "[0, 2, 3, 0, 0, 6] : f32[2, 3]"),
        ("i = [-1, 5]; d = [2]; v = [3, 8]; y = OneHot(i, d, v)", "[3, 8, 3, 3] : i64[2, 2]"),
    ];
    check_each(17, MATRIX, &cases);
}

#[test]
fn rearrangements() {
    let cases = [
        ("y = Transpose(x)", "[1, 4, 2, 5, 3, 6] : f32[3, 2]"),
        ("y = Flatten(x) axis=2", "[1, 2, 3, 4, 5, 6] : f32[6, 1]"),
        ("a = [-1, 0]; y = Unsqueeze(x, a)", "[1, 2, 3, 4, 5, 6] : f32[1, 2, 3, 1]"),
        ("o = 7 : f32[1, 2, 1]; y = Squeeze(o)", "7 : f32[2]"),
        ("r = [1, 2]; y = Tile(x, r)", "[1, 2, 3, 1, 2, 3, 4, 5, 6, 4, 5, 6] : f32[2, 6]"),
        ("y, y2 = Split(x) axis=1 num_outputs=2", "[1, 2, 4, 5] : f32[2, 2]; [3, 6] : f32[2, 1]"),
        ("s = [0, 2]; y, y2 = Split(x, s)", "[] : f32[0, 3]; [1, 2, 3, 4, 5, 6] : f32[2, 3]"),
        ("y = DepthToSpace(d) blocksize=2", "[0, 2, 4, 6, 1, 3, 5, 7] : i8[1, 2, 2, 2]"),
        ("y = DepthToSpace(d) blocksize=2 mode=CRD", "[0, 1, 2, 3, 4, 5, 6, 7] : i8[1, 2, 2, 2]"),
        (
            "e = DepthToSpace(d) blocksize=2; y = SpaceToDepth(e) blocksize=2",
            "[0, 1, 2, 3, 4, 5, 6, 7] : i8[1, 8, 1, 1]",
        ),
    ];
    check_each(18, &format!("{MATRIX}; d = [0, 1, 2, 3, 4, 5, 6, 7] : i8[1, 8, 1, 1]"), &cases);
}

#[test]
fn padding_modes() {
    let cases = [
        ("y = Pad(x, p)", "[0, 0, 1, 2, 3, 0]"),
        ("y = Pad(x, p) mode=edge", "[1, 1, 1, 2, 3, 3]"),
        ("y = Pad(x, p) mode=reflect", "[3, 2, 1, 2, 3, 2]"),
        ("y = Pad(x, p) mode=wrap", "[2, 3, 1, 2, 3, 1]"),
        ("q = [-1, 2]; f = [9]; a = [-1]; y = Pad(x, q, f, a)", "[2, 3, 9, 9]"),
    ];
    check_each(19, "x = [1, 2, 3]; p = [2, 1]", &cases);
    check(10, "x = 1 : f32[1]; y = Pad(x) pads=[1,0] value=5.0", "[5, 1] : f32[2]");
}

#[test]
fn gathers_and_scatters() {
    let cases = [
        ("i = -1 : i32[]; y = Gather(x, i) axis=1", "[3, 6] : f32[2]"),
        ("i = [-1, 0] : i64[1, 2]; y = Gather(x, i) axis=-1", "[3, 1, 6, 4] : f32[2, 1, 2]"),
        ("i = [1, 0] : i64[1, 2]; y = GatherElements(x, i)", "[4, 2] : f32[1, 2]"),
        ("i = [1, -1, 0, 1] : i64[2, 2]; y = GatherND(x, i)", "[6, 2] : f32[2]"),
        ("i = [1]; y = GatherND(x, i)", "[4, 5, 6] : f32[3]"),
        ("i = [2, 0] : i64[2, 1]; y = GatherND(x, i) batch_dims=1", "[3, 4] : f32[2]"),
        ("i = [0]; u = 9 : f32[3]; y = ScatterND(x, i, u)", "[9, 9, 9, 4, 5, 6] : f32[2, 3]"),
        (
            "i = 2 : i64[1, 2]; u = 10 : f32[1, 2]
             y = ScatterElements(x, i, u) axis=1 reduction=add",
            "[1, 2, 23, 4, 5, 6] : f32[2, 3]",
        ),
    ];
    check_each(18, MATRIX, &cases);
}

#[test]
fn reductions() {
    let cases = [
        ("y = ReduceSum(x)", "21 : f32[1, 1]"),
        ("y = ReduceSum(x) noop_with_empty_axes=1", "[1, 2, 3, 4, 5, 6] : f32[2, 3]"),
        ("y = ReduceMean(x, a) keepdims=0", "[2, 5] : f32[2]"),
        ("y = ReduceProd(x, a); y2 = ReduceMin(x, a)", "[6, 120] : f32[2, 1]; [1, 4] : f32[2, 1]"),
        ("n = Neg(x); y = ReduceL1(n); y2 = ReduceL2(n)", "21 : f32[1, 1]; 9.539392 : f32[1, 1]"),
        ("y = ReduceSumSquare(x); y2 = ReduceLogSum(x)", "91 : f32[1, 1]; 3.044522 : f32[1, 1]"),
        (
            "b = [500, 500, -inf, -inf] : f32[2, 2]; y = ReduceLogSumExp(b, a)",
            "[500.69315, -inf] : f32[2, 1]",
        ),
        ("h = 100 : f16[4000]; y = ReduceMean(h)", "100 : f16[1]"),
        ("y = CumSum(x, a) exclusive=1 reverse=1", "[5, 3, 0, 11, 6, 0] : f32[2, 3]"),
    ];
    check_each(18, &format!("{MATRIX}; a = [-1]"), &cases);
    check_each(13, MATRIX, &[("y = ReduceMax(x) axes=[0]", "[4, 5, 6] : f32[1, 3]")]);
}

#[test]
fn ties_go_to_the_lower_index() {
    let cases = [
        ("y = ArgMax(x); y2 = ArgMin(x) keepdims=0", "[1]; 0 : i64[]"),
        ("y = ArgMax(x) select_last_index=1", "[2]"),
        ("y, y2 = TopK(x, k)", "[3, 3, 1] : f32[3]; [1, 2, 0]"),
        ("y, y2 = TopK(x, k) largest=0", "[1, 1, 3] : f32[3]; [0, 3, 1]"),
        ("n = [1, NaN, 2] : f32[3]; y = ArgMax(n)", "[1]"),
    ];
    check_each(13, "x = [1, 3, 3, 1] : f32[4]; k = [3]", &cases);
}

#[test]
fn softmax_flattens_before_opset_13() {
    let model = "x = 1 : f32[1, 2, 2]; y = Softmax(x); y2 = LogSoftmax(x) axis=1";
    check(11, model, "0.25 : f32[1, 2, 2]; -1.386294 : f32[1, 2, 2]");
    check(13, model, "0.5 : f32[1, 2, 2]; -0.693147 : f32[1, 2, 2]");
}

#[test]
fn normalisations() {
    let shared = "x = [1, 3, 5, 7] : f32[1, 2, 2]; s = [2, 3] : f32[2]; b = [10, 20] : f32[2]";
    let cases = [
        ("v = 3 : f32[2]; y = BatchNormalization(x, s, b, s, v) epsilon=1.0", "[9, 11, 23, 26]"),
        ("y = InstanceNormalization(x, s, b) epsilon=3.0", "[9, 11, 18.5, 21.5]"),
        ("y = LayerNormalization(x, s, b) epsilon=3.0", "[9, 21.5, 9, 21.5]"),
        ("y = LayerNormalization(x, s) axis=1 epsilon=4.0 stash_type=11", "[-2, -1, 0.666667, 3]"),
        ("y = GroupNormalization(x, s, b) num_groups=1 epsilon=4.0", "[8, 9.333333, 21, 23]"),
        ("y = RMSNormalization(x, s) axis=0 epsilon=4.0", "[0.4, 1.8, 2, 4.2]"),
        ("y = LpNormalization(x) p=1", "[0.25, 0.75, 0.416667, 0.583333]"),
        ("y = LRN(x) size=2 alpha=2.0 beta=1.0 bias=0.0", "[0.038462, 0.051724, 0.2, 0.142857]"),
    ];
    for (nodes, expected) in cases {
        check_each(23, shared, &[(nodes, &format!("{expected} : f32[1, 2, 2]"))]);
    }
    let cases = [
        (
            "z, y, y2 = LayerNormalization(x, s) epsilon=3.0",
            "[2, 6] : f32[1, 2, 1]; 0.5 : f32[1, 2, 1]",
        ),
        (
            "g = 3 : f32[1]; y = GroupNormalization(x, g, g) num_groups=1 epsilon=4.0",
            "[0, 2, 4, 6] : f32[1, 2, 2]",
        ),
        ("z = [0, 1e-6] : f32[2, 1]; y = LpNormalization(z)", "[0, 1] : f32[2, 1]"),
        ("y, y2 = Dropout(s)", "[2, 3] : f32[2]; true : bool[2]"),
    ];
    check_each(18, shared, &cases);
}

#[test]
fn products() {
    let cases = [
        ("y = MatMul(x, v)", "[321, 654] : f32[2]"),
        (
            "c = [1, 2] : f32[2]; y = Gemm(x, x, c) transB=1 alpha=2.0 beta=3.0",
            "[31, 70, 67, 160] : f32[2, 2]",
        ),
        ("o = 1 : f32[2, 1]; y = Gemm(x, o) transA=1", "[5, 7, 9] : f32[3, 1]"),
        ("y = Einsum(x, x) equation=ik,jk->ij", "[14, 32, 32, 77] : f32[2, 2]"),
        ("y = Einsum(x, v, v) equation=...k,k,k", "[30201, 60504] : f32[2]"),
        ("y = Einsum(x) equation=ji", "[1, 4, 2, 5, 3, 6] : f32[3, 2]"),
        ("y = Einsum(x, v) equation=ij,k->ki", "[6, 15, 60, 150, 600, 1500] : f32[3, 2]"),
    ];
    check_each(13, &format!("{MATRIX}; v = [1, 10, 100] : f32[3]"), &cases);
}

#[test]
fn a_plain_gemm_is_a_product_with_a_view_of_its_weight() {
    let graph = graph(13, "x: f32[n, 3]; w = 1 : f32[2, 3]; y = Gemm(x, w) transB=1 alpha=1.0");
    let ops: Vec<&Op> = graph.nodes().map(|(_, node)| &node.op).collect();
    assert!(matches!(ops[..], [Op::Input(0), Op::Weight { .. }, Op::Permute(_), Op::Dot]));
    assert_eq!(graph[graph.outputs()[0].value].origin.to_string(), "node 'y' (Gemm)");
}

#[test]
fn padding_from_within_on_both_axes() {
    let cases = [
        ("y = Pad(x, p) mode=reflect", "[4, 5, 6, 5, 4, 1, 2, 3, 2, 1, 4, 5, 6, 5, 4] : i64[3, 5]"),
        ("y = Pad(x, p) mode=edge", "[1, 2, 3, 3, 3, 1, 2, 3, 3, 3, 4, 5, 6, 6, 6] : i64[3, 5]"),
        ("q = [-1, 3, 0, 0]; y = Pad(x, q) mode=wrap", "[4, 5, 6, 4, 5, 6] : i64[1, 6]"),
        ("q = [-1, 3, 0, 0]; y = Pad(x, q) mode=reflect", "[5, 6, 5, 4, 5, 6] : i64[1, 6]"),
    ];
    check_each(19, "x = [1, 2, 3, 4, 5, 6] : i64[2, 3]; p = [1, 0, 0, 2]", &cases);
}
