"""Small valid models of kinds that compilers have got wrong or refused, each against NumPy."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest
from models import Check, written
from numpy.lib.stride_tricks import sliding_window_view as windows
from traced import Array, normal

F = np.float32


def f32(*values: Any) -> Array:
    return np.array(values, F)


def softmax(x: Array, axis: Any = -1) -> Array:
    raised = np.exp(x - x.max(axis, keepdims=True))
    return raised / raised.sum(axis, keepdims=True)


def test_activations_at_large_arguments(check: Check) -> None:
    check(
        """(float[n] x) => (float[n] s, float[n] t, float[n] p, float[n] g, float[n] e)
        { s = Sigmoid(x) t = Tanh(x) p = Softplus(x) g = Gelu(x) e = Exp(x) }""",
        lambda x: (x > 0, np.sign(x), x.clip(0), x.clip(0), np.exp(x)),
        f32(-3e38, -500, -88, 88, 89, 500, 3e38),
    )


def test_attention_fully_masked_row(check: Check) -> None:
    def expected(x: Array, mask: Array) -> Array:
        return np.nan_to_num(softmax(x @ x.T + mask)) @ x

    masks = [np.where(np.arange(3)[:, None] == 1, low, 0).astype(F) for low in (-np.inf, -3.4e38)]
    check(
        """(float[n, 4] x, float[n, 1] mask) => (float[n, 4] y) <float zero = {0}>
        { k = Transpose(x) s = MatMul(x, k) m = Add(s, mask) p = Softmax(m) bad = IsNaN(p)
          c = Where(bad, zero, p) y = MatMul(c, x) }""",
        expected,
        *[(normal(3, 4), mask) for mask in masks],
    )


def test_attention_unusual_scale(check: Check) -> None:
    check(
        """(float[2, m, 8] q, float[2, 8, n] k, float[2, n, 3] v) => (float y) <float d = {1.75}>
        { s = MatMul(q, k) t = Div(s, d) p = Softmax(t) y = MatMul(p, v) }""",
        lambda q, k, v: softmax(q @ k / 1.75) @ v,
        (normal(2, 3, 8), normal(2, 8, 5), normal(2, 5, 3)),
    )


def test_attention_with_sink(check: Check) -> None:
    def expected(x: Array) -> Array:
        raised = np.tril(np.exp(x[0] @ x[0].T / np.sqrt(8)))
        return raised / (raised.sum(-1, keepdims=True) + np.exp(1.5)) @ x

    check(
        """(float[1, 3, 8] x) => (float y)
        <int32[1] last = {2}, int32 total = {3}, float[1] sink = {1.5}>
        { y, k, v = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1>
              (x, x, x, , , last, total, , , , , sink) }""",
        expected,
        normal(1, 3, 8),
    )


def test_avgpool_ceil_mode_divisor(check: Check) -> None:
    pool = "AveragePool <kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1"
    check(
        f"(float[1, 1, n] x) => (float y, float z) {{ y = {pool}> (x)"
        f" z = {pool}, count_include_pad = 1> (x) }}",
        lambda _: ([[[4.5, 9, 12]]], [[[3, 9, 6]]]),
        f32([[3, 6, 9, 12]]),
    )


def test_cast_chain_through_integer(check: Check) -> None:
    check(
        """(float[n] x) => (float y, float z)
        { i = Cast <to = 6> (x) y = Cast <to = 1> (i)
          b = Cast <to = 9> (x) z = Cast <to = 1> (b) }""",
        lambda x: (np.trunc(x), x != 0),
        f32(-2.75, 0, 0.5, 7.25),
    )


def test_conditional_squeeze_inside_loop(check: Check) -> None:
    def expected(x: Array, state: Array) -> Array:
        for row in x.swapaxes(0, 1):
            state = np.tanh(state + row)
        return state

    check(
        """(float[b, t, 3] x, float[b, 3] first) => (float[b, 3] y) <int64[1] one = {1}> {
            steps = Shape <start = 1, end = 2> (x)
            y = Loop(steps, , first) <body = step (int64[1] i, bool go, float[] old) => (on, new) {
                on = Identity(go) end = Add(i, one) cut = Slice(x, i, end, one)
                len = Shape <start = 1, end = 2> (cut) thin = Equal(len, one)
                row = If(thin) <then_branch = a () => (p) { p = Squeeze(cut, one) },
                                else_branch = b () => (q) { q = Identity(cut) }>
                sum = Add(old, row) new = Tanh(sum)
            }>
        }""",
        expected,
        (normal(2, 4, 3), normal(2, 3)),
        (normal(1, 1, 3), normal(1, 3)),
    )


def test_conv_batchnorm_shared_grouped_weights(check: Check) -> None:
    w, (a, b) = normal(2, 1, 1), abs(normal(2, 2)) + 1
    norm = "BatchNormalization <epsilon = 0.0>"
    text = f"""(float[n, 2, 5] x) => (float c, float y, float z) {{
        c = Conv <group = 2> (x, w, a) y = {norm} (c, a, a, a, a)
        d = Conv <group = 2> (x, w, a) z = {norm} (d, b, b, b, b) }}"""

    def expected(x: Array) -> Any:
        c = x * w[:, 0] + a[:, None]
        return c, *((c - k) * np.sqrt(k) + k for k in (a[:, None], b[:, None]))

    check(written(text, w=w, a=a, b=b), expected, normal(3, 2, 5))


def test_conv_same_and_asymmetric_padding(check: Check) -> None:
    def expected(x: Array) -> Any:
        odd = x.shape[2] % 2
        pads = [(odd, 1), (1, odd), (2, 0)]
        return tuple(windows(np.pad(x, [(0, 0), (0, 0), p]), 3, 2)[:, :, ::2] @ w for p in pads)

    w = f32(1, 10, 100)
    text = """(float[1, 1, n] x) => (float u, float l, float e) {
        u = Conv <auto_pad = "SAME_UPPER", strides = [2]> (x, w)
        l = Conv <auto_pad = "SAME_LOWER", strides = [2]> (x, w)
        e = Conv <pads = [2, 0], strides = [2]> (x, w) }"""
    check(written(text, w=w[None, None]), expected, normal(1, 1, 6), normal(1, 1, 7))


def test_div_by_constant_then_floor(check: Check) -> None:
    check(
        """(float[n] x, int64[n] i) => (float y, int64 j) <float d = {41}, int64 k = {8}>
        { q = Div(x, d) y = Floor(q) p = Div(i, k) j = Mul(p, k) }""",
        lambda _, i: (i, i // 8 * 8),
        (np.arange(500, dtype=F) * 41, np.arange(500)),
    )


def test_dynamic_dim_is_one_broadcasts(check: Check) -> None:
    check(
        """(float[m] a, float[n] b) => (float y, float z)
        { y = Sub(a, b) s = Shape(b) z = Expand(a, s) }""",
        lambda a, b: (a - b, a + 0 * b),
        *[(normal(m), 2 * normal(n)) for m, n in [(4, 4), (1, 4), (4, 1)]],
    )


def test_early_experimental_operators(check: Check) -> None:
    text = "(float[n, 2, 1, 3] x) => (y) { y = ImageScaler <scale = 0.5, bias = [1.0, 2.0]> (x) }"
    check(written(text, 8), lambda x: x / 2 + f32([[1]], [[2]]), normal(2, 2, 1, 3))


def test_eight_bit_float_codes(check: Check) -> None:
    text = """(float[n] x) => (y) <float s = {0.5}>
        { q = QuantizeLinear(x, s, zero) y = DequantizeLinear(q, s, zero) }"""
    model = written(text, zero=np.zeros((), ml_dtypes.float8_e4m3fn))
    check(model, lambda _: f32(-224, 0.5, 0.5625, 224), f32(-1e4, 0.52, 0.55, 230))


def test_empty_cache_concat(check: Check) -> None:
    check(
        """(float[2, p] past, float[2, n] new) => (float all, float none)
        { all = Concat <axis = 1> (past, new) none = Neg(past) }""",
        lambda past, new: (np.hstack([past, new]), -past),
        (normal(2, 0), normal(2, 3)),
        (normal(2, 3), normal(2, 1)),
    )


def test_four_bit_codes_moved(check: Check) -> None:
    codes = np.array([[-8, 7, 1], [0, -3, 5]])
    text = "(float s) => (y) { t = Transpose(codes) y = DequantizeLinear(t, s) }"
    check(written(text, codes=codes.astype(ml_dtypes.int4)), lambda s: codes.T * s, F(0.25))


def test_fp16_mean_whose_sum_overflows(check: Check) -> None:
    check(
        "(float16[2, n] x) => (y) <int64[1] last = {1}> { y = ReduceMean(x, last) }",
        lambda _: [[100], [1]],
        np.repeat([[100], [1]], 5000, 1).astype(np.float16),
    )


def test_fused_intermediate_is_output(check: Check) -> None:
    check(
        """(float[n, 4] x, float[4, 4] w) => (float p, float s, float y) <float b = {3}>
        { p = MatMul(x, w) s = Add(p, b) g = Sigmoid(s) y = Mul(s, g) }""",
        lambda x, w: (x @ w, x @ w + 3, (x @ w + 3) / (1 + np.exp(-3 - x @ w))),
        (normal(3, 4), normal(4, 4)),
    )


def test_gather_negative_indices(check: Check) -> None:
    check(
        """(float[n, 2] x, int64[k] at) => (float y, float z) <int64 last = {-1}>
        { y = Gather(x, at) z = Gather(x, last) }""",
        lambda x, at: (x[at], x[-1]),
        (normal(5, 2), [-5, 0, -1]),
    )


def test_if_captures_outer_values(check: Check) -> None:
    check(
        """(float[n] x, bool c) => (y) <float w = {3}> { same = Cast <to = 1> (x) also = Identity(x)
        y = If(c) <then_branch = a () => (p) { p = Mul(same, w) },
                   else_branch = b () => (q) { q = Add(also, w) }> }""",
        lambda x, c: x * 3 if c else x + 3,
        (normal(3), True),
        (normal(2), False),
    )


def test_if_rank_follows_selected_count(check: Check) -> None:
    check(
        """(float[n, 2] x, bool[n] keep) => (float y) <int64[1] zero = {0}, int64[1] one = {1}> {
            rows = Compress <axis = 0> (x, keep) n = Shape <end = 1> (rows) lone = Equal(n, one)
            s = If(lone) <then_branch = a () => (p) { p = Squeeze(rows, zero) },
                          else_branch = b () => (q) { q = Identity(rows) }>
            e = Exp(s) y = ReduceSum <keepdims = 0> (e)
        }""",
        lambda x, keep: np.exp(x[keep]).sum(),
        *[(normal(3, 2), np.arange(3) < count) for count in (2, 1, 0)],
    )


def test_initializer_overridden_by_input(check: Check) -> None:
    text = "(float[n] x, float gain = {2}) => (y) { y = Mul(x, gain) }"
    check(text, lambda x, gain=2: x * gain, normal(3), (normal(3), F(5)), normal(3))


def test_initializer_stored_twice(check: Check) -> None:
    w = normal(3, 3)
    model = written("(float[n, 3] x) => (y) { h = MatMul(x, w) y = MatMul(h, w) }", w=w)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    check(model, lambda x: x @ w @ w, normal(2, 3))


def test_input_of_undeclared_rank(check: Check) -> None:
    text = "(float[] x) => (float[] y) { y = Softmax(x) }"
    check(text, softmax, normal(4), normal(2, 3), normal(2, 3, 4), normal(1, 5))


def test_int64_beyond_double_precision(check: Check) -> None:
    big = 2**60 + 1
    text = """(int64[n] x) => (e, y, m) <int64 one = {1}>
        { e = Equal(x, big) k = Add(big, one) y = Sub(k, x) m = ReduceMax <keepdims = 0> (x) }"""
    check(written(text, big=big), lambda x: (x == big, big + 1 - x, x.max()), [big - 1, big])


def test_integer_div_mod_of_negatives(check: Check) -> None:
    check(
        """(int32[n] x) => (q, m, r) <int32 d = {4}>
        { q = Div(x, d) m = Mod(x, d) r = Mod <fmod = 1> (x, d) }""",
        lambda x: (np.trunc(x / 4), x % 4, np.fmod(x, 4)),
        np.arange(-9, 10, dtype=np.int32),
    )


def test_layernorm_large_mean(check: Check) -> None:
    text = "(float[n, 4] x) => (y) { y = LayerNormalization(x, one, bias) }"
    check(
        written(text, one=f32(1, 1, 1, 1), bias=f32(0, 1, 2, 3)),
        lambda _: [[-1, 2, 1, 4], [0, 1, 2, 3]],
        f32([8999, 9001, 8999, 9001], [700] * 4),
        tolerance=1e-4,
    )


def test_layernorm_pattern_other_axis(check: Check) -> None:
    text = """(float[n, 4, 4] x) => (y) <int64[1] a = {1}, float eps = {0.001}>
        { m = ReduceMean(x, a) d = Sub(x, m) s = Mul(d, d) v = ReduceMean(s, a) e = Add(v, eps)
          r = Sqrt(e) u = Div(d, r) t = Mul(u, w) y = Add(t, w) }"""

    def expected(x: Array) -> Array:
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.001) * w + w

    w = normal(4)
    check(written(text, w=w), expected, normal(2, 4, 4))


def test_length_scaled_in_floats(check: Check) -> None:
    text = """(float[n] x) => (y) <int64[1] zero = {0}> { n = Shape(x) f = Cast <to = 11> (n)
        p = Mul(f, scale) r = Floor(p) end = Cast <to = 7> (r) y = Slice(x, zero, end) }"""
    check(written(text, scale=0.7), lambda x: x[: int(len(x) * 0.7)], *map(normal, (10, 90, 170)))


def test_loop_of_no_iterations_then_concat(check: Check) -> None:
    check(
        """(float[r, 5] x, int64 n, int64[1] width) => (y)
        <int64[1] zero = {0}, int64[1] one = {1}> {
            rows = Loop(n, "") <body = step (int64 i, bool go) => (on, part) {
                on = Identity(go) row = Gather(x, i) part = Slice(row, zero, width)
            }>
            rest = Slice(x, zero, width, one) y = Concat <axis = 0> (rows, rest)
        }""",
        lambda x, n, width: np.vstack([x[:n], x])[:, : width[0]],
        *[(normal(3, 5), n, [2]) for n in (2, 0, 1)],
    )


def test_loop_state_gains_rank(check: Check) -> None:
    check(
        """(float[t, 3] x) => (float[] y) <float zero = {0}> { n = Shape <end = 1> (x)
            y = Loop(n, , zero) <body = step (int64 i, bool go, float[] old) => (on, new) {
                on = Identity(go) row = Gather(x, i) new = Add(old, row)
            }> }""",
        sum,
        *[normal(rows, 3) for rows in (4, 0, 1)],
    )


def test_loosely_written_auto_pad(check: Check) -> None:
    check(
        """(float[1, 1, n] x) => (y)
        { y = MaxPool <auto_pad = "", kernel_shape = [2], pads = [1, 0]> (x) }""",
        lambda _: [[[-4, -2, -2]]],
        f32([[-4, -2, -3]]),
    )


def test_mul_by_zero_keeps_nan(check: Check) -> None:
    check(
        "(float[n] x) => (a, b, c) <float z = {0}> { a = Mul(x, z) b = Sub(x, x) c = Div(x, x) }",
        lambda x: (x * 0, x - x, x / x),
        f32(np.nan, np.inf, 0, 2),
    )


def test_network_of_opset_six(check: Check) -> None:
    text = """(float[n, 1, 3] x) => (y) <float[1, 1, 1] w = {2}, int64[2] flat = {0, -1}>
        { c = Conv(x, w) r = Relu(c) j = Concat <axis = 1> (r, x) f = Reshape(j, flat)
          y = Sigmoid(f) }"""
    check(
        written(text, 6),
        lambda x: 1 / (1 + np.exp(-np.hstack([2 * x[:, 0].clip(0), x[:, 0]]))),
        normal(2, 1, 3),
    )


def test_nonzero_may_select_nothing(check: Check) -> None:
    check(
        """(float[2, n] x) => (at, y)
        { at = NonZero(x) t = Transpose(at) v = GatherND(x, t) y = ReduceSum(v) }""",
        lambda x: (np.array(x.nonzero()), [x.sum()]),
        *[f32([0, 2], [3, 0]), f32([0, 0], [0, 0]), f32([1], [2])],
    )


def test_optional_input(check: Check) -> None:
    check(
        """(float[n] x, optional(float[n]) mask) => (float[n] y) { has = OptionalHasElement(mask)
        y = If(has) <then_branch = a () => (p) { m = OptionalGetElement(mask) p = Mul(x, m) },
                     else_branch = b () => (q) { q = Identity(x) }> }""",
        lambda x, mask=1: x * mask,
        *[(normal(3), f32(1, 0, 2)), normal(3), (normal(1), f32(4))],
    )


def test_output_is_input_or_repeated(check: Check) -> None:
    check(
        """(float[n] x, float unread) => (x, c, y, y, z) <float c = {4}>
        { y = Neg(x) z = Identity(y) }""",
        lambda x, _: (x, 4, -x, -x),
        (normal(3), F(0)),
    )


def test_placeholder_name_for_different_sizes(check: Check) -> None:
    check("(float[None, None, 2] x) => (y) { y = Transpose(x) }", np.transpose, normal(1, 5, 2))


def test_pool_with_no_windows(check: Check) -> None:
    check(
        "(float[1, 2, n] x) => (y) { y = MaxPool <kernel_shape = [2], dilations = [3]> (x) }",
        lambda x: np.maximum(x[..., :-3], x[..., 3:]),
        normal(1, 2, 6),
        normal(1, 2, 3),
    )


def test_reshaped_value_still_needed(check: Check) -> None:
    text = """(float[4, 4] x) => (y, z) <int64[1] flat = {16}>
        { a = MatMul(x, x) v = Reshape(a, flat) b = MatMul(a, x) c = MatMul(b, x)
          w = Reshape(c, flat) y = Add(v, w) t = Transpose(a) z = Add(a, t) }"""
    check(
        text,
        lambda x: ((x @ x + x @ x @ x @ x).ravel(), x @ x + (x @ x).T),
        normal(4, 4),
        tolerance=1e-4,
    )


def test_resize_modes_fractional_scale(check: Check) -> None:
    def expected(x: Array) -> Any:
        at, last = np.arange(int(len(x) * 1.5)), len(x) - 1
        centres = (at + 0.5) / 1.5 - 0.5
        nearest = np.ceil(centres - 0.5).astype(int).clip(0, last)
        return np.interp(centres, np.arange(len(x)), x), x[(at / 1.5).astype(int)], x[nearest]

    check(
        """(float[n] x) => (l, f, r) <float[1] s = {1.5}> { l = Resize <mode = "linear"> (x, , s)
        f = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x, , s)
        r = Resize(x, , s) }""",
        expected,
        normal(5),
    )


def test_resize_scale_just_short(check: Check) -> None:
    text = "(float[n] x) => (n) <float[1] s = {1.3}> { y = Resize(x, , s) n = Shape(y) }"
    check(text, lambda x: [{90: 116, 7: 9}[len(x)]], normal(90), normal(7))


@pytest.mark.parametrize(("power", "eps"), [(4, 1e-5), (2, 0.5)])
def test_rmsnorm_pattern_other_exponent(check: Check, power: int, eps: float) -> None:
    text = """(float[n, 8] x) => (y) <int64[1] last = {-1}>
        { p = Pow(x, k) m = ReduceMean(p, last) e = Add(eps, m) r = Sqrt(e) y = Div(x, r) }"""
    check(
        written(text, k=F(power), eps=F(eps)),
        lambda x: x / np.sqrt((x**power).mean(1, keepdims=True) + eps),
        normal(3, 8),
    )


def test_scalar_inputs_and_rank_growth(check: Check) -> None:
    check(
        """(float s, float[n] x) => (t, y, z) <float[1, 1] zero = {0}, float[2, 1] ones = {1, 1}>
        { t = Neg(s) y = Add(x, zero) z = Mul(x, ones) }""",
        lambda s, x: (-s, x[None], [x, x]),
        (F(2), normal(3)),
    )


def test_shared_and_unnamed_dims(check: Check) -> None:
    check(
        """(float[n] a, float[n] b, float[?] u, float[?] v) => (y)
        { d = Sub(a, b) y = Concat <axis = 0> (u, v, d) }""",
        lambda a, b, u, v: np.hstack([u, v, a - b]),
        *[(normal(n), 3 * normal(n), normal(2), normal(k)) for n, k in [(2, 2), (4, 7)]],
    )


def test_slice_negative_step(check: Check) -> None:
    check(
        """(float[n] x, int64[1] start, int64[1] end) => (y) <int64[1] a = {0}, int64[1] s = {-2}>
        { y = Slice(x, start, end, a, s) }""",
        lambda x, start, end: x[start[0] : end[0] : -2],
        *[(normal(7), [start], [end]) for start, end in [(5, 1), (99, -99), (1, 4), (-1, 0)]],
    )


def test_softmax_opset11_flattens(check: Check) -> None:
    model = written("(float[n, 2, 3] x) => (y, z) { y = Softmax(x) z = LogSoftmax(x) }", 11)
    check(model, lambda x: (softmax(x, (1, 2)), np.log(softmax(x, (1, 2)))), normal(2, 2, 3))


def test_sparse_weights(check: Check) -> None:
    model = written("(float[n, 2] x) => (y) { y = MatMul(x, w) }")
    values, at = onnx.numpy_helper.from_array(f32(2, 3), "w"), np.array([1, 3])
    sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(at), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    check(model, lambda x: x @ [[0, 2, 0], [3, 0, 0]], normal(4, 2))


def test_squeeze_without_axes_batch_of_one(check: Check) -> None:
    check(
        "(float[b, 1, t] x) => (s, y) { s = Squeeze(x) y = Mul(x, s) }",
        lambda x: (x.squeeze(), x * x.squeeze()),
        *[normal(b, 1, t) for b, t in [(2, 3), (1, 3), (1, 1), (3, 1), (4, 2)]],
    )


def test_standard_domain_imported_twice(check: Check) -> None:
    model = written("(float[n, 2, 3] x) => (y) { y = Softmax <axis = 1> (x) }", 11)
    model.opset_import.add(domain="ai.onnx", version=13)
    check(model, lambda x: softmax(x, 1), normal(2, 2, 3))


def test_table_coded_four_bit_product(check: Check) -> None:
    text = """(float[n, 16] x) => (y) <float[1] largest = {3}>
        { y = com.microsoft.MatMulBnb4 <K = 16, N = 1, block_size = 16, quant_type = 1>
              (x, codes, largest) }"""
    # The codes 0, 7 and 15 stand for -1, 0 and 1.
    codes = np.array([0x0F, 0xF7] + [0x77] * 6, np.uint8)
    check(written(text, codes=codes), lambda x: x[:, :3] @ [[-3], [3], [3]], normal(2, 16))


def test_topk_and_argmax_ties(check: Check) -> None:
    check(
        """(float[n] x) => (at, first, last) <int64[1] k = {3}> { v, at = TopK(x, k)
        first = ArgMax(x) last = ArgMax <select_last_index = 1> (x) }""",
        lambda _: ([1, 3, 0], [1], [3]),
        f32(2, 5, 2, 5, 2),
    )


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2], [2, 1, 0]])
def test_transpose_before_matmul_not_a_swap(check: Check, order: list[int]) -> None:
    text = f"(float[3, 3, 3] x) => (y) {{ t = Transpose <perm = {order}> (x) y = MatMul(x, t) }}"
    check(text, lambda x: x @ x.transpose(order), normal(3, 3, 3))


def test_zero_pad_before_pooling(check: Check) -> None:
    check(
        """(float[1, 1, 2] x) => (m, a, own) <int64[6] pads = {0, 0, 1, 0, 0, 0}> { p = Pad(x, pads)
        m = MaxPool <kernel_shape = [2]> (p) a = AveragePool <kernel_shape = [2]> (p)
        own = MaxPool <kernel_shape = [2], pads = [1, 0]> (x) }""",
        lambda _: ([[[0, -2]]], [[[-1, -3]]], [[[-2, -2]]]),
        f32([[-2, -4]]),
    )
