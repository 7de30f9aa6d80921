"""The operators of ONNX Runtime's own domain, compiled, against NumPy."""

import json
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from traced import Array, assert_close, normal

import tenfuse

RANDOM = np.random.default_rng(0)


def floats(*shape: int) -> Array:
    return RANDOM.standard_normal(shape, np.float32)


def octets(*shape: int) -> Array:
    return RANDOM.integers(0, 256, shape, np.uint8)


def unpacked(packed: Array, bits: int) -> Array:
    digits = packed[..., None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return np.float32(digits.reshape(*packed.shape[:-1], -1))  # type: ignore[return-value]


def sizes(name: str, x: Array) -> list[str | int]:
    """A symbol for the first axis, and for the length of a batch of sequences."""
    return [f"{name}_{at}" if at < 1 + (x.ndim == 3) else size for at, size in enumerate(x.shape)]


def compiled(
    name: str, operands: list[Any], given: int = 1, results: int = 1, **attributes: Any
) -> tuple[tenfuse.Module, dict[str, Array]]:
    """One node and its feeds: the first `given` operands, of `sizes`."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
    arrays = [(name, np.asarray(x)) for name, x in zip(names, operands, strict=True)]
    feeds = {name: x for name, x in arrays[:given] if name}
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), sizes(name, x)
        )
        for name, x in feeds.items()
    ]
    held = [numpy_helper.from_array(x, name) for name, x in arrays[given:] if name]
    outputs = [helper.make_empty_tensor_value_info(f"y{at}") for at in range(results)]
    node = helper.make_node(name, names, [y.name for y in outputs], None, None, "com.microsoft")
    node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "main", inputs, outputs, held)
    return tenfuse.compile(helper.make_model(graph, opset_imports=opsets), "cpu", 1), feeds


def run(name: str, operands: list[Any], given: int = 1, results: int = 1, **attributes: Any) -> Any:
    module, feeds = compiled(name, operands, given, results, **attributes)
    outputs = list(module.run(feeds).values())
    return outputs if results > 1 else outputs[0]


def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def weighed(q: Array, k: Array, visible: Any, bias: Any = 0, sinks: Any = -np.inf) -> Any:
    """The weights of `[batch, length, 2 * 8]` queries on `[batch, keys, 8]` keys, by head."""
    scores = np.einsum("bqhd,bkd->bhqk", q.reshape(*q.shape[:2], 2, 8), k) / 8**0.5
    powers = np.exp(scores + bias) * visible
    return powers / (powers.sum(-1, keepdims=True) + np.exp(np.reshape(sinks, (-1, 1, 1))))


def mixed(weights: Array, v: Array) -> Any:
    return np.einsum("bhqk,bkd->bqhd", weights, v).reshape(len(v), -1, 16)


def grouped(operands: list[Any], results: int = 3, **attributes: Any) -> Any:
    name = "GroupQueryAttention"
    return run(name, operands, 7, results, num_heads=2, kv_num_heads=1, **attributes)


Q, K, V = floats(2, 9, 16), floats(2, 9, 8), floats(2, 9, 8)
PROMPT = [Q, K, V, None, None, np.int32([8, 8]), np.int32(9)]
CAUSAL = np.tri(9)


def test_sinks_take_a_share_of_the_softmax() -> None:
    sinks = np.float32([1.5, -np.inf])
    y, _, _, weights = grouped([*PROMPT, *[None] * 4, sinks], 4, qk_output=2)
    assert_close([y, weights], [mixed(wanted := weighed(Q, K, CAUSAL, 0, sinks), V), wanted])
    assert_close(grouped(PROMPT, smooth_softmax=1)[0], mixed(weighed(Q, K, CAUSAL, 0, 0), V))


@pytest.mark.parametrize("causal", [0, 1])
def test_no_query_sees_the_padding_of_a_prompt(causal: int) -> None:
    last = np.int32([3, 8])
    visible = (np.arange(9) <= last.reshape(2, 1, 1, 1)) * (CAUSAL if causal else 1)
    y = grouped([*PROMPT[:5], last, np.int32(9)], causal=causal)[0]
    assert_close(y, mixed(weighed(Q, K, visible), V))


def test_a_first_prompt_counts_on_from_its_first_position() -> None:
    cos = np.tile(np.arange(20, dtype=np.float32)[:, None], 4)
    positions = RANDOM.integers(0, 10, (2, 9))
    keys = grouped([*PROMPT, cos, cos * 0, positions], do_rotary=1)[1]
    assert_close(keys[:, 0], K * (positions[0, 0] + np.arange(9)[:, None]))


def test_padded_chunks_and_a_shared_cache() -> None:
    wanted, past = mixed(weighed(Q, K, CAUSAL), V), [K[:, None], V[:, None]]
    lengths = [np.int32([5, 5]), np.int32(9)]
    chunk = [x[:, 4:7] for x in (Q, K, V)]
    y = grouped([*chunk, *past, *lengths, *[None] * 9, np.int32([2, 2])])[0]
    assert_close(y[:, :2], wanted[:, 4:6])
    assert_close(grouped([Q[:, 4:6], K[:, :0], V[:, :0], *past, *lengths])[0], wanted[:, 4:6])


@pytest.mark.parametrize(("capacity", "firsts"), [(3, [0, 3, 4, 6]), (4, [0, 2, 4, 6])])
def test_a_sliding_cache_drops_old_keys(capacity: int, firsts: list[int]) -> None:
    bias, cache = floats(1, 2, 9, 9), [np.full((2, 1, capacity, 8), np.nan, np.float32)] * 2
    wanted = mixed(weighed(Q, K, CAUSAL - np.tri(9, k=-3), bias), V)
    for start, end, first in zip([0, 1, 6, 7], [1, 6, 7, 9], firsts, strict=True):
        new, lengths = [x[:, start:end] for x in (Q, K, V)], np.int32([end - 1] * 2)
        operands = [*new, *cache, lengths, np.int32(end), *[None] * 3, bias[:, :, start:end, :end]]
        y, *cache = grouped(operands, sliding_window_cache=1, local_window_size=3)
        assert_close([y, cache[0][:, 0, : end - first]], [wanted[:, start:end], K[:, first:end]])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_cache(bits: int) -> None:
    scale, half = np.linspace(0.2, 0.4, 8, dtype=np.float32), 1 << bits - 1
    k, v = (np.round(x / scale).clip(-half, half - 1) for x in (K, V))
    past = np.zeros((2, 1, 9, bits), np.uint8 if bits == 4 else np.int8)
    y, keys, _ = grouped(
        [Q, K, V, past, past, *PROMPT[5:], *[None] * 5, scale, scale],
        k_quant_type="PER_CHANNEL",
        v_quant_type="PER_CHANNEL",
        kv_cache_bit_width=bits,
    )
    codes = unpacked(keys, 4) - 8 if bits == 4 else keys
    assert_close([y, codes[:, 0]], [mixed(weighed(Q, k * scale, CAUSAL), v * scale), k])


def test_masks_and_caches_of_multi_head_attention() -> None:
    def attend(q: Array, *rest: Any, keys: Any = slice(None), **attributes: Any) -> Any:
        both = [np.tile(x[:, keys], 2) for x in (K, V)]
        return run("MultiHeadAttention", [q, *both, None, *rest], 5, num_heads=2, **attributes)

    at = np.arange(9)
    ends, starts = np.int32([[7, 9], [2, 0]]).reshape(2, 2, 1, 1, 1)
    for mask, visible in [
        ([7, 9, 2, 0], (at < ends) & (at >= starts)),
        ([7, 9, 0, 9, 18, 0, 9, 18], at < ends),
    ]:
        assert_close(attend(Q, np.int32(mask)), mixed(weighed(Q, K, visible), V))
    with pytest.raises(tenfuse.Error, match="the mask does not fit the batch"):
        attend(Q, np.int32([7, 9, 2]))
    visible = np.stack([at < 1, at < 2, at < 9])
    assert_close(attend(Q[:, :3], unidirectional=1), mixed(weighed(Q[:, :3], K, visible), V))
    past = [np.stack([x * (at < 4)[:, None]] * 2, 1) for x in (K, V)]
    y = attend(Q[:, :1], None, None, *past, np.int32([4]), keys=slice(4, 5))
    assert_close(y, mixed(weighed(Q[:, :1], K, at < 5), V))


@pytest.mark.parametrize(
    ("quant_type", "levels"), [(0, [1 / 192, 1, -2 / 3]), (1, [-0.6961928, -0.3949175, 0.2461123])]
)
def test_four_bit_levels(quant_type: int, levels: list[float]) -> None:
    picks, scales = RANDOM.integers(0, 3, 36), floats(3)
    codes = np.uint8([1, 3, 10])[picks]  # type: ignore[index]
    weights = (np.take(levels, picks) * scales.repeat(16)[:36])[:35].reshape(5, 7)
    for flag, x, matrix in [(1, floats(2, 7), weights.T), (0, floats(2, 5), weights)]:
        operands = [x, codes[::2] << 4 | codes[1::2], scales]
        y = run("MatMulBnb4", operands, K=7, N=5, block_size=16, quant_type=quant_type, transB=flag)
        assert_close(y, x @ matrix)


@pytest.mark.parametrize("groups", [np.arange(24) // 16, np.arange(24) % 2])
def test_weights_name_their_groups(groups: Array) -> None:
    x, codes, scales, zeros = floats(3, 24), octets(5, 16), floats(5, 2), octets(5, 1)
    y = run("MatMulNBits", [x, codes, scales, zeros, np.int32(groups)], K=24, N=5, block_size=16)
    weights = (unpacked(codes, 4)[:, :24] - unpacked(zeros, 4)[:, groups]) * scales[:, groups]
    assert_close(y, x @ weights.T, 1e-4)


def test_empty_weights_and_indices_out_of_range_give_zeros() -> None:
    bias, codes, scales = floats(5), octets(3, 8), floats(3, 1)
    operands = [floats(2, 16), octets(0, 1, 8), floats(0), None, None, bias]
    assert_close(run("MatMulNBits", operands, K=16, N=5, block_size=16), [bias, bias])
    y = run("GatherBlockQuantized", [codes, [-1, 3, -4], scales], block_size=16)
    assert_close(y, (unpacked(codes[2], 4) - 8) * scales[2] * [[1], [0], [0]])


def test_a_causal_convolution_in_both_layouts() -> None:
    x, taps, past = floats(2, 4, 5), floats(4, 1, 3), floats(2, 4, 2)
    joined = np.concatenate([past, x], 2)
    y = sum(joined[..., at : at + 5] * taps[..., at] for at in range(3))
    wanted = [y * sigmoid(y), x[..., 3:]]
    name = "CausalConvWithState"
    assert_close(run(name, [x, taps, None, past], 4, 2, activation="silu", ndim=1), wanted)
    x, past, *wanted = (a.swapaxes(1, 2).reshape(2, -1, 2, 2) for a in (x, past, *wanted))
    assert_close(run(name, [x, taps, None, past], 4, 2, activation="silu", channels_last=1), wanted)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("Selu", lambda x: 1.5 * np.where(x > 0, x, 0.5 * np.expm1(x))),
        ("Celu", lambda x: np.where(x > 0, x, 0.5 * np.expm1(x / 0.5))),
        ("ParametricSoftplus", lambda x: 0.5 * np.log1p(np.exp(0.25 * x))),
        ("ScaledTanh", lambda x: 0.5 * np.tanh(0.25 * x)),
        ("ThresholdedRelu", lambda x: x * (x > 0.5)),
        ("Softsign", lambda x: x / (1 + abs(x))),
    ],
)
def test_the_activations_of_a_product(name: str, formula: Callable[[Array], Array]) -> None:
    x, w = floats(3, 4), floats(4, 5)
    given = {"activation_alpha": 0.5, "activation_beta": 0.25, "activation_gamma": 1.5}
    assert_close(run("FusedGemm", [x, w], 1, 1, activation=name, **given), formula(x @ w))


def test_what_the_optimiser_writes() -> None:
    x, one, w = floats(2, 1, 3, 4) * 3, np.ones((1, 1, 1, 1), np.float32), floats(5, 1, 3, 4)
    assert_close(run("FusedConv", [x, one], activation="HardSwish"), x * (x / 6 + 0.5).clip(0, 1))
    y = run("FusedMatMul", [x, w], transBatchA=1, transBatchB=1, transB=1)
    assert_close(y, np.einsum("mabk,nabk->abmn", x, w))
    x, scale = floats(2, 3, 4), floats(4)
    _, mean, factor = run("SkipLayerNormalization", [x, x, scale], 2, 3)
    assert_close([mean[..., 0], factor[..., 0]], [2 * x.mean(2), 0.5 / x.std(2)])
    _, mean, factor = run("SkipSimplifiedLayerNormalization", [x, x, scale], 2, 3)
    assert_close([mean, factor[..., 0]], [np.zeros((2, 3, 1)), 0.5 / np.sqrt((x * x).mean(2))])


def test_what_the_quantiser_writes() -> None:
    x, unit = octets(1, 3, 2) // 4 * 4, [np.float32(1), np.uint8(0)]
    window = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    y = run("QLinearAveragePool", [x, *unit, *unit], 1, 1, channels_last=1, **window)
    assert_close(y[0], [x[0, :2].mean(0), x[0, 2] / 2])
    y = run("QLinearSoftmax", [x * 0, *unit, np.float32(1 / 256), np.uint8(0)], opset=11)
    assert_close(y, np.full(x.shape, 128))


def routed(logits: Array, k: int, normalizes: bool) -> Any:
    """The share of each expert in each token."""
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.put_along_axis(shares, logits.argsort(1, "stable")[:, :-k], 0, 1)
    return shares / shares.sum(1, keepdims=True) if normalizes else shares


def swiglu(x: Array) -> Any:
    gate, value = x[..., ::2].clip(None, 1), x[..., 1::2].clip(-1, 1)
    return gate * sigmoid(1.5 * gate) * (value + 0.5)


SWIGLU: dict[str, Any] = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "activation_alpha": 1.5,
    "activation_beta": 0.5,
    "swiglu_limit": 1.0,
}


@pytest.mark.parametrize(
    ("attributes", "formula", "outputs"),
    [
        ({"k": 1}, lambda x: x.clip(0), 6),
        ({"k": 2, "activation_type": "silu"}, lambda x: x * sigmoid(x), 6),
        ({"k": 3, "normalize_routing_weights": 1, **SWIGLU}, swiglu, 12),
        (
            {"k": 2, **SWIGLU, "swiglu_fusion": 2},
            lambda x: swiglu(x[..., np.arange(12).reshape(2, 6).T.ravel()]),
            12,
        ),
    ],
)
def test_experts(attributes: dict[str, Any], formula: Callable[..., Array], outputs: int) -> None:
    layers = [floats(5, outputs, 4), floats(5, outputs), floats(5, 4, 6), floats(5, 4)]
    module, _ = compiled("MoE", [floats(1, 4), floats(1, 5), *layers], 2, 1, **attributes)
    for tokens in (0, 1, 20):
        # Rounding makes ties, which the later expert wins.
        x, logits = floats(tokens, 4), floats(tokens, 5).round()
        hidden = formula(np.einsum("ti,eoi->teo", x, layers[0]) + layers[1])
        each = np.einsum("tei,eoi->teo", hidden, layers[2]) + layers[3]
        shares = routed(logits, attributes["k"], "normalize_routing_weights" in attributes)
        y = module.run({"x0": x, "x1": logits})["y0"]
        assert_close(y, np.einsum("te,teo->to", shares, each))


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"), [(4, 0, False), (4, 0, True), (2, 16, True), (8, 16, False)]
)
def test_quantised_experts(bits: int, block: int, has_zeros: bool) -> None:
    def layer(rows: int) -> tuple[Array, Array, Array | None, Array]:
        blocks = 64 // (block or 64)
        codes, scales = octets(3, rows, 8 * bits), floats(3, rows, blocks) / (4 << bits)
        zeros = octets(3, rows * blocks * bits // 8)
        middle = unpacked(zeros, bits).reshape(scales.shape) if has_zeros else 1 << bits - 1
        steps = unpacked(codes, bits).reshape(3, rows, blocks, -1) - np.expand_dims(middle, -1)
        weights = (steps * scales[..., None]).reshape(3, rows, 64)
        return codes, scales, zeros if has_zeros else None, weights

    x, logits, up, down = floats(7, 64), floats(7, 3), layer(128), layer(64)
    each = np.einsum("tei,eoi->teo", swiglu(np.einsum("ti,eoi->teo", x, up[3])), down[3])
    operands = [x, logits, *up[:2], None, *down[:2], *[None] * 4, up[2], down[2]]
    given = abs(floats(7, 3))
    for last, shares in [
        (None, routed(logits, 2, True)),
        (given, given * routed(logits, 2, True).astype(bool)),
    ]:
        y = run(
            "QMoE",
            [*operands, None, last],
            2,
            k=2,
            expert_weight_bits=bits,
            block_size=block,
            **SWIGLU,
        )
        assert_close(y, np.einsum("te,teo->to", shares, each), 1e-4)


@pytest.mark.parametrize("name", ["MoE", "QMoE"])
@pytest.mark.parametrize(("experts", "k", "tokens"), [(4, 1, 8), (4, 3, 40), (100, 2, 8)])
def test_only_the_chosen_experts_work(name: str, experts: int, k: int, tokens: int) -> None:
    layer = [normal(experts, 64, 64), None]
    if name == "QMoE":
        layer = [octets(experts, 64, 32), floats(experts, 64), None]
    operands = [floats(tokens, 64), floats(tokens, experts), *layer, *layer]
    module, feeds = compiled(name, operands, 2, k=k)
    flops = sum(row["flops"] for row in json.loads(module.profile(feeds).to_json())["rows"])
    assert 1 <= flops / (tokens * k * 2 * 2 * 64 * 64) < 1.2


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"k": 4}, "cannot choose 4 of 3 experts"),
        ({"activation_type": "swiglu"}, "SwiGLU needs either a third layer"),
        (SWIGLU, "layer fc1: reshaping changes the number of elements"),
    ],
)
def test_experts_that_do_not_fit_are_refused(attributes: dict[str, Any], message: str) -> None:
    operands = [floats(2, 4), floats(2, 3), floats(3, 6, 4), None, floats(3, 4, 6)]
    with pytest.raises(tenfuse.Error, match=message):
        compiled("MoE", operands, 2, 1, **attributes)


def test_beams_read_the_cache_of_their_origins() -> None:
    q, k, v, past = floats(4, 1, 16), floats(4, 1, 8), floats(4, 1, 8), floats(2, 4, 5, 8)
    origins = RANDOM.integers(0, 2, (2, 2, 5), np.int32)
    rows = origins.reshape(4, 5)[:, :3] + [[0], [0], [2], [2]]
    keys, values = (
        np.hstack([x[rows, range(3)], new]) for x, new in zip(past, (k, v), strict=True)
    )
    new, cache = [q, np.tile(k, 2), np.tile(v, 2)], [np.stack([x, x], 1) for x in past]
    for name, operands in [
        ("MultiHeadAttention", [*new, None, None, None, *cache, np.int32([3])]),
        (
            "DecoderMaskedMultiHeadAttention",
            [*new, None, None, *cache, np.int32([3]), np.int32([2])],
        ),
    ]:
        y = run(name, [*operands, origins], 3, num_heads=2)
        assert_close(y, mixed(weighed(q, keys, 1), values))
        with pytest.raises(tenfuse.InputError, match="out of range"):
            run(name, [*operands, origins * 0 - 1], 3, num_heads=2)


@pytest.mark.parametrize(("layout", "streams"), [(0, [0, 0, 1, 2]), (1, [0, 1, 2, 0])])
def test_rotation_by_time_height_and_width(layout: int, streams: list[int]) -> None:
    at, cos, sin = RANDOM.integers(0, 7, (3, 2, 9)), floats(7, 4), floats(7, 4)
    given = {"mrope_section": [2, 1, 1], "mrope_layout": layout, "scale": 0.5}
    y = run("MRotaryEmbedding", [K, at, cos, sin], 1, 1, num_heads=1, **given)
    turn = (cos + 1j * sin)[at[streams].transpose(1, 2, 0), range(4)] / 2
    turned = (K[..., :4] + 1j * K[..., 4:]) * turn
    assert_close(y, np.concatenate([turned.real, turned.imag], -1))


def test_linear_attention_with_fewer_keys_than_values() -> None:
    y = run("LinearAttention", [K, V, Q], 3, q_num_heads=1, kv_num_heads=2, update_rule="linear")
    assert_close(y, K @ V.swapaxes(1, 2) * CAUSAL @ Q / 8**0.5, 1e-4)


def unit(x: Array) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


STREAMS, GATES, ROW = K.reshape(2, 9, 2, 4), floats(2, 9, 2), floats(8)
MIX, SQUARES = floats(2, 9, 2, 2), np.float32([[[0, 2, 1], [1, 0, 0], [3, 1, 4]]] * 2)
CODES, ONE, ZERO = octets(1, 4, 4, 2) // 4, np.float32(1), np.uint8(0)
SMALL: list[tuple[str, list[Any], dict[str, Any], Any]] = [
    (
        "GatedRMSNorm",
        [K, ROW[:4], V],
        {},
        (unit(STREAMS) * ROW[:4]).reshape(K.shape) * V * sigmoid(V),
    ),
    ("GatedRMSNorm", [K, ROW, V], {"activation": "sigmoid"}, unit(K) * ROW * sigmoid(V)),
    ("GatedAdd", [K, V, K[..., :1]], {}, K + V * K[..., :1]),
    ("ScaledSiLU", [K], {"alpha": 0.5}, K / 2 * sigmoid(K / 2)),
    ("ScaledSiLU", [K, ONE], {"alpha": 0.5}, K * sigmoid(K)),
    ("LinearAttentionGate", [K, ROW, -ROW], {}, -ROW * np.log1p(np.exp(K + ROW))),
    ("BranchwiseRMSNorm", [K, ROW], {"num_branches": 2}, unit(STREAMS).reshape(K.shape) * ROW),
    ("HyperConnectionPreMix", [K, V], {"num_branches": 2}, (K * V).reshape(STREAMS.shape).sum(2)),
    (
        "HyperConnectionPostMix",
        [STREAMS, V[..., :4], GATES, MIX],
        {},
        MIX.swapaxes(2, 3) @ STREAMS + GATES[..., None] * V[..., None, :4],
    ),
    ("CDist", [K[0], V[0]], {"metric": "euclidean"}, np.linalg.norm(K[0, :, None] - V[0], axis=2)),
    ("Inverse", [SQUARES], {}, np.linalg.inv(SQUARES)),
    ("ExpandDims", [K, np.int32(-1)], {}, K[..., None]),
    ("Pad", [ROW, [[1, 2]]], {"mode": "edge"}, np.pad(ROW, (1, 2), "edge")),
    ("Range", [np.int32(2), np.int32(5)], {}, [2, 3, 4]),
    ("Unique", [np.float32([2, 1, 2, 3])], {}, [2, 1, 3]),
    ("UnfoldTensor", [ROW], {"size": 2, "step": 3}, ROW[[[0, 1], [3, 4], [6, 7]]]),
    ("MatMulInteger16", [np.int16([[300, 1]]), np.int16([[300], [-1]])], {}, [[89999]]),
    ("ConvTransposeWithDynamicPads", [K[:, :1], [[[ONE]]], [1, 2], [ONE]], {}, K[:, :1, 1:-2] + 1),
    ("NhwcMaxPool", [CODES], {"kernel_shape": [4, 1]}, CODES.max(1, keepdims=True)),
    (
        "QLinearConv",
        [CODES, ONE, ZERO, np.ones((1, 2, 1, 1), np.uint8), ONE, ZERO, ONE, ZERO],
        {"channels_last": 1},
        CODES.sum(3, keepdims=True),
    ),
]


@pytest.mark.parametrize(
    ("name", "operands", "attributes", "wanted"), SMALL, ids=[x[0] for x in SMALL]
)
def test_a_small_operator(name: str, operands: list[Any], attributes: Any, wanted: Any) -> None:
    assert_close(run(name, operands, 1, 1, **attributes), np.array(wanted))
    with pytest.raises(tenfuse.ModelError, match="operand 0 is missing"):
        compiled(name, [None, *operands[1:]], 1, 1, **attributes)


@pytest.mark.parametrize(("block", "shape"), [(16, (3, 2)), (0, (3, 1)), (0, (1, 1))])
def test_a_table_of_eight_bit_floats(block: int, shape: tuple[int, int]) -> None:
    table, scales = floats(3, 32).astype(ml_dtypes.float8_e4m3fn), floats(*shape)
    y = run("GatherBlockQuantized", [table, [2, 0], scales], 0, block_size=block)
    assert_close(y, (table.astype(np.float32) * scales.repeat(32 // shape[1], 1))[[2, 0]])


@pytest.mark.parametrize("at", [(0, 0), (1, 63), (2, 63)])
def test_an_infinite_scale_meets_each_weight_of_its_own_expert(at: tuple[int, int]) -> None:
    # One code of each row stands for 0, so its product with the scale is NaN and no infinity.
    codes, scales = np.full((3, 64, 32), 0x99, np.uint8), np.ones((3, 64), np.float32)
    codes[..., 0], spoilt = 0x98, scales.copy()
    spoilt[at] = np.inf
    operands = [np.ones((3, 64), np.float32), np.eye(3, dtype=np.float32)]
    y = run("QMoE", [*operands, codes, scales, None, codes, spoilt], 2)
    assert np.argwhere(np.isnan(y)).tolist() == [list(at)]
