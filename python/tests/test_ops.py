"""Each operation against NumPy, with symbolic sizes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from traced import Array, assert_close, evaluate, normal

import tenfuse
from tenfuse import ops

X, Y, IMAGE = normal(3, 5, 4), normal(5, 4), normal(2, 4, 7, 9)
PICKS = np.array([[4, 0, 2, 2], [1, 3, 2, 0]])
erf = np.vectorize(math.erf)


def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def softmax(x: Array, axis: int) -> Any:
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def standard(x: Array, *axes: int) -> Any:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


UNARY: dict[str, Callable[[Array], Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sign", "square", "reciprocal", "exp", "expm1")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tanh", "floor", "ceil", "round")},
    **{name: getattr(np, name) for name in ("tril", "triu", "zeros_like", "ones_like")},
    "erf": erf,
    "sigmoid": sigmoid,
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "silu": lambda x: x * sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "logsigmoid": lambda x: -np.logaddexp(-x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "hardswish": lambda x: x * (x + 3).clip(0, 6) / 6,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "leaky_relu": lambda x: np.where(x > 0, x, x / 100),
    "celu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "selu": lambda x: 1.050701 * np.where(x > 0, x, 1.6732632 * np.expm1(x)),
    "softsign": lambda x: x / (1 + abs(x)),
    "softshrink": lambda x: x - x.clip(-0.5, 0.5),
    "hardshrink": lambda x: x * (abs(x) > 0.5),
    "glu": lambda x: x[..., :2] * sigmoid(x[..., 2:]),
    "hardmax": lambda x: x == x.max(-1, keepdims=True),
    "dropout": lambda x: x,
}


def test_functions_of_each_element() -> None:
    x = X * 4
    got = evaluate(lambda x: [getattr(ops, name)(x) for name in UNARY], x)
    assert_close(got, [formula(x) for formula in UNARY.values()])
    x = abs(x)
    got = evaluate(lambda x: [ops.sqrt(x), ops.rsqrt(x), ops.log(x), ops.log1p(x)], x)
    assert_close(got, [x**0.5, x**-0.5, np.log(x), np.log1p(x)])
    x = np.array([1, np.nan, -np.inf], np.float16)
    got = evaluate(lambda x: [ops.isnan(x), ops.isinf(x), ops.isfinite(x)], x)
    assert_close(got, [np.isnan(x), np.isinf(x), np.isfinite(x)])


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_operators_broadcast_and_round_as_in_numpy(dtype: str) -> None:
    names = ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
    x, y = (X * 5).astype(dtype), np.array([3, -2, 1, -4], dtype)

    def everything(x: Any, y: Any) -> list[Any]:
        pairs = [(x, y), (x, -2), (7, y)]
        logic = [~(x > 0) & (y < 0) | (x < -1) ^ (y > 1), x**2, x**3, -x, abs(x)]
        return [getattr(operator, name)(*pair) for name in names for pair in pairs] + logic

    assert_close(evaluate(everything, x, y), everything(x, y))


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float16", 0.1, "float16"),
        ("int64", 0.5, "float32"),
        ("int8", 1, "int8"),
        ("bool", 1, "int64"),
        ("float16", np.ones(2, np.int64), "float16"),
        ("float16", np.ones((), np.float64), "float16"),
        ("bfloat16", np.ones(2, np.float16), "float32"),
        ("int8", np.ones(2, np.uint8), "int16"),
    ],
)
def test_types_promote_as_in_pytorch(left: str, right: Any, result: str) -> None:
    graph = tenfuse.trace(lambda x: right * x, x=tenfuse.Spec((2,), left))
    assert graph.outputs[0].dtype.name == result


def test_a_number_is_not_rounded_to_a_half_type() -> None:
    x = np.full(70_000, 1000, np.float16)
    small, share, below = evaluate(lambda x: [x * 1e-8, x / x.shape[0], x < 1e9], x)
    assert below.all()
    assert (small[0], share[0]) == (np.float16(1e-5), np.float16(1 / 70))


SUBSCRIPTS: list[Any] = [
    *np.s_[1, -1, 1:, :-1, -2:, 5:, 2:1, -9:9, ::2, ::-1, 1::-2, -9::-1, :0:-1, : 2**63 - 1],
    np.s_[..., None, 1],
    np.s_[None, :, 3, 1:3],
    np.s_[[2, 0, -1]],
    np.s_[[]],
    np.s_[:, PICKS],
    np.s_[:, PICKS, [0, 1, 2, 3]],
    np.s_[[0, 1], :, [[1], [3]]],
    np.s_[0, :, [1, 2]],
    np.s_[:, [1, 2], None, [0, 3]],
    np.s_[X > 0],
    np.s_[1:, Y > 0],
]


def test_subscripts() -> None:
    for fixed in ((), X.shape):
        got = evaluate(lambda x: [x[key] for key in SUBSCRIPTS], X, fixed=fixed)
        assert_close(got, [X[key] for key in SUBSCRIPTS], 0)


def test_views_and_lookups() -> None:
    put, added, scattered = X.copy(), Y.copy(), Y.copy()
    put[1:, ::2] = Y[0]
    np.add.at(added, (PICKS, np.arange(4)), 2)
    np.put_along_axis(scattered, PICKS[:1], Y[:1], 0)
    cases: list[tuple[Callable[..., Any], Any]] = [
        (lambda x, y: x.reshape(-1, x.shape[2]), X.reshape(15, 4)),
        (lambda x, y: x.flatten(1).unflatten(1, (-1, x.shape[1])), X.reshape(3, 4, 5)),
        (lambda x, y: x.permute(2, 0, 1), X.transpose(2, 0, 1)),
        (lambda x, y: x.T.mT.unsqueeze(1).squeeze(), X.transpose(2, 0, 1)),
        (lambda x, y: x[:, :1].expand(-1, 2, -1), X[:, [0, 0]]),
        (lambda x, y: y.tile(2, 1, 3), np.tile(Y, (2, 1, 3))),
        (lambda x, y: ops.repeat_interleave(x, 2, 1), X.repeat(2, 1)),
        (lambda x, y: ops.roll(x.flip((0, 2)), -7, 1), np.roll(X[::-1, :, ::-1], -7, 1)),
        (lambda x, y: ops.cat([x, y[None]]), np.concatenate([X, Y[None]])),
        (lambda x, y: ops.stack([y, x[0]], -1), np.stack([Y, X[0]], -1)),
        (lambda x, y: x.chunk(2, 1)[1], X[:, 3:]),
        (lambda x, y: x.split([1, x.shape[1] - 1], 1)[1].narrow(2, -3, 2), X[:, 1:, 1:3]),
        (lambda x, y: ops.nonzero(x > 0), np.argwhere(X > 0)),
        (lambda x, y: ops.index_put(x, np.s_[1:, ::2], y[0]), put),
        (lambda x, y: ops.index_select(x, 1, PICKS[0]), X[:, PICKS[0]]),
        (lambda x, y: y.gather(0, PICKS), np.take_along_axis(Y, PICKS, 0)),
        (lambda x, y: ops.scatter(y, 0, PICKS[:1], y[:1]), scattered),
        (lambda x, y: ops.scatter_add(y, 0, PICKS, 2), added),
        (lambda x, y: x.masked_fill(y > 0, 9).clip(-1), np.where(Y > 0, 9, X).clip(-1)),
        (lambda x, y: ops.arange(x.shape[1], -2, -2), np.arange(5, -2, -2)),
        (
            lambda x, y: ops.one_hot(PICKS, x.shape[1]) + ops.eye(5)[0],
            np.eye(5)[PICKS] + np.eye(5)[0],
        ),
    ]
    got = evaluate(lambda x, y: [case(x, y) for case, _ in cases], X, Y)
    assert_close(got, [wanted for _, wanted in cases])


def test_shapes_and_bounds_from_data() -> None:
    def made(shape: Any, value: Any) -> list[Any]:
        sliced = ops.arange(9)[shape[0] : shape[1]]
        return [ops.zeros(shape), ops.ones((shape[1], 2), "int8"), ops.full(shape, value), sliced]

    got = evaluate(made, np.array([2, 5]), np.array(1.5), fixed={2})
    assert_close(got, [np.zeros((2, 5)), np.ones((5, 2)), np.full((2, 5), 1.5), np.arange(2, 5)])
    assert [x.dtype.name for x in got] == ["float32", "int8", "float64", "int64"]


def test_reductions_and_sorting() -> None:
    def both(x: Any, keep: dict[str, bool]) -> list[Any]:
        results = [x.sum((0, 2), **keep), x.mean(), x.prod(1), (x > 0).sum(0), x.cumsum(1)]
        return [*results, (x > 1).any(1), (x > -1).all(2), x.argmax(1), x.argmin(), x.argsort(1)]

    assert_close(evaluate(lambda x: both(x, {"keepdim": True}), X), both(X, {"keepdims": True}))
    got = evaluate(lambda x: [x.amax(1), x.amin(), x.var(1), x.std(correction=0), x.norm(dim=0)], X)
    assert_close(got, [X.max(1), X.min(), X.var(1, ddof=1), X.std(), np.linalg.norm(X, axis=0)])
    got = evaluate(lambda x: [ops.logsumexp(x * 99, 1), x.softmax(1), x.log_softmax(0)], X)
    assert_close(got, [np.logaddexp.reduce(X * 99, 1), softmax(X, 1), np.log(softmax(X, 0))])
    got = evaluate(lambda x: [*x.topk(2, 1), x.sort()[0], ops.cumprod(x, 0)], X)
    assert_close(got, [-np.sort(-X, 1)[:, :2], (-X).argsort(1)[:, :2], np.sort(X), X.cumprod(0)])


def test_products() -> None:
    def products(x: Any, y: Any) -> list[Any]:
        return [x @ y[0], ops.linear(x, y, y[:, 0]), ops.einsum("bij,ij->ib", x, y)]

    expected = [X @ Y[0], X @ Y.T + Y[:, 0], np.einsum("bij,ij->ib", X, Y)]
    assert_close(evaluate(products, X, Y), expected)


def test_padding() -> None:
    modes: dict[str, Any] = {"constant": "constant", "reflect": "reflect"}
    modes |= {"replicate": "edge", "circular": "wrap"}
    got = evaluate(lambda x: [ops.pad(x, (1, 2, 3, -1), mode) for mode in modes], X)
    assert_close(got, [np.pad(X[:, :-1], [(0, 0), (3, 0), (1, 2)], m) for m in modes.values()])


def test_interpolation() -> None:
    def linear(positions: Array) -> Any:
        return np.apply_along_axis(lambda row: np.interp(positions, range(4), row), 2, X)

    def resized(x: Any) -> list[Any]:
        nearest = [ops.interpolate(x, scale_factor=2), ops.interpolate(x, 3, mode="nearest-exact")]
        return nearest + [ops.interpolate(x, 7, None, "linear", flag) for flag in (False, True)]

    centres, corners = (np.arange(7) + 0.5) * 4 / 7 - 0.5, np.linspace(0, 3, 7)
    expected = [X.repeat(2, 2), X[..., [0, 2, 3]], linear(centres), linear(corners)]
    assert_close(evaluate(resized, X), expected)


def windows(x: Array, size: tuple[int, int], fill: float) -> Any:
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill)
    return sliding_window_view(padded, size, (2, 3))[:, :, ::2, ::2]


def test_convolution_and_its_transpose() -> None:
    weight, bias = normal(6, 4, 3, 2), normal(6)
    y = np.einsum("nchwij,ocij->nohw", windows(IMAGE, (3, 2), 0), weight)
    got = evaluate(lambda x: ops.conv2d(x, weight, bias, 2, 1), IMAGE)
    assert_close(got, y + bias[:, None, None])
    back = evaluate(lambda y: ops.conv_transpose2d(y, weight, None, 2, 1, (0, 1)), y)
    assert (back * IMAGE).sum() == pytest.approx((y * y).sum(), rel=1e-5)
    same = evaluate(lambda x: ops.conv2d(x, weight, padding="same", dilation=2), IMAGE)
    assert same.shape == (2, 6, 7, 9)


def test_pooling() -> None:
    def pooled(x: Any) -> list[Any]:
        averages = [ops.avg_pool2d(x, 3, 2, 1, count_include_pad=flag) for flag in (True, False)]
        adaptive = [ops.adaptive_avg_pool2d(x, 1), ops.adaptive_avg_pool2d(x, (2, 1))[..., 0]]
        return [ops.max_pool2d(x, 3, 2, 1), *averages, *adaptive]

    all_of, inside = windows(IMAGE, (3, 3), 0), windows(IMAGE, (3, 3), np.nan)
    halves = np.stack([IMAGE[:, :, :4].mean((2, 3)), IMAGE[:, :, 3:].mean((2, 3))], 2)
    expected = [np.nanmax(inside, (4, 5)), all_of.mean((4, 5)), np.nanmean(inside, (4, 5))]
    assert_close(evaluate(pooled, IMAGE), [*expected, IMAGE.mean((2, 3), keepdims=True), halves])


def test_normalisations() -> None:
    a, b = Y[:2]
    scale, shift = a[:, None, None], b[:, None, None]
    grouped = standard(IMAGE.reshape(2, 2, -1), 2).reshape(IMAGE.shape)
    got = evaluate(
        lambda x: [
            ops.group_norm(x, 2, a, b),
            ops.instance_norm(x, weight=a),
            ops.batch_norm(x, b, a * a, bias=a),
        ],
        IMAGE,
    )
    running = (IMAGE - shift) / np.sqrt(scale**2 + 1e-5) + scale
    assert_close(got, [grouped * scale + shift, standard(IMAGE, 2, 3) * scale, running])
    got = evaluate(lambda x: [ops.layer_norm(x, 4, a, b), ops.rms_norm(x, 4, a)], X)
    assert_close(got, [standard(X, 2) * a + b, X / np.sqrt((X * X).mean(2, keepdims=True)) * a])
    got = evaluate(lambda x: ops.l2_normalize(x, (0, 2), 1e-12), X)
    assert_close(got, X / np.sqrt((X * X).sum((0, 2), keepdims=True)))
    assert_close(evaluate(lambda x: ops.l2_normalize(x, 0, 1e-10), np.array([1e-6])), [0.1])


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_with_shared_heads_and_masks(dropout: float) -> None:
    q, k, v, mask = normal(3, 4, 5, 8), normal(3, 2, 7, 8), normal(3, 2, 7, 6), normal(5, 7) > -0.5
    mask[1], mask[0, 0] = False, True
    weights = np.exp(q @ k.repeat(2, 1).mT / 8**0.5) * np.tril(mask)
    expected = weights / weights.sum(3, keepdims=True).clip(1e-30) @ v.repeat(2, 1)

    def attend(q: Any, k: Any, v: Any, mask: Any) -> Any:
        return ops.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=True)

    assert_close(evaluate(attend, q, k, v, mask, fixed={2, 4, 8}), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 3e-3)])
def test_rotary_embedding_at_far_positions(dtype: str, tolerance: float) -> None:
    x, positions = normal(2, 3, 5, 8).astype(dtype), np.arange(10).reshape(2, 5) * 331
    turn = np.exp(1j * positions[:, None, :, None] * 100.0 ** -(np.arange(3) / 3))
    halves = (x[..., :3] + 1j * x[..., 3:6]) * turn
    neighbours = (x[..., :6:2] + 1j * x[..., 1:6:2]) * turn

    def turned(x: Any, at: Any) -> list[Any]:
        return [ops.rotary_embedding(x, at, base=100, dim=6, interleaved=i) for i in (False, True)]

    expected = [[halves.real, halves.imag], [np.ascontiguousarray(neighbours).view(np.float64)]]
    got = evaluate(turned, x, positions, fixed={8})
    assert_close(got, [np.concatenate([*parts, x[..., 6:]], 3) for parts in expected], tolerance)


@pytest.mark.parametrize("t", [np.arange(1000), np.arange(1000, dtype=np.float32) * 0.9993])
@pytest.mark.parametrize(("dim", "flip", "shift"), [(320, True, 0), (33, False, 1)])
def test_timestep_embedding(t: Array, dim: int, flip: bool, shift: int) -> None:
    angles = t[:, None] * 10000.0 ** -(np.arange(dim // 2) / (dim // 2 - shift))
    halves = [np.sin(angles), np.cos(angles)][:: -1 if flip else 1]
    expected = np.concatenate([*halves, np.zeros((1000, dim % 2))], 1)
    for dtype, tolerance in {"float32": 2e-4, "float16": 1e-3, "bfloat16": 5e-3}.items():
        got = evaluate(tenfuse.nn.Timesteps(dim, flip, shift).to(dtype), t)
        assert got.dtype.name == dtype
        assert abs(got.astype(np.float64) - expected).max() < tolerance


def test_pointwise_losses() -> None:
    x, p = X.astype(np.float64) * 100, sigmoid(X[::-1])
    got = evaluate(lambda x, p: [ops.mse_loss(x, p), ops.l1_loss(x, p, reduction="sum")], x, p)
    assert_close(got, [((x - p) ** 2).mean(), abs(x - p).sum()])
    loss = tenfuse.nn.BCEWithLogitsLoss(pos_weight=3, reduction="none")
    assert_close(evaluate(loss, x, p), 3 * p * np.logaddexp(0, -x) + (1 - p) * np.logaddexp(0, x))
    loss = tenfuse.nn.BCELoss(reduction="none")  # type: ignore[assignment]
    got = evaluate(loss, np.array([0, 0, 0.25, 1]), np.array([0, 1, 1, 0.5]))
    assert_close(got, [0, 100, math.log(4), 50])


def test_cross_entropy() -> None:
    x, target, weight = Y * 300, np.array([3, 0, -100, 1, 1]), abs(Y[0])
    surprise = np.logaddexp.reduce(x, 1, keepdims=True) - x
    kept = target >= 0
    picked, shares = surprise[range(5), target.clip(0)] * kept, weight[target.clip(0)] * kept

    def losses(x: Any, target: Any) -> list[Any]:
        options: list[Any] = [{}, {"weight": weight}, {"label_smoothing": 0.5, "reduction": "none"}]
        soft = ops.cross_entropy(x, ops.ones_like(x) / 4)
        return [soft, *(tenfuse.nn.CrossEntropyLoss(**each)(x, target) for each in options)]

    weighted, smoothed = picked @ shares / shares.sum(), (picked + surprise.mean(1) * kept) / 2
    assert_close(
        evaluate(losses, x, target), [surprise.mean(), picked.sum() / 4, weighted, smoothed]
    )
    for wrong in (-1, 4):
        with pytest.raises(tenfuse.InputError, match="out of range"):
            evaluate(ops.cross_entropy, x, np.full(5, wrong))


@pytest.mark.parametrize("seed", range(24))
def test_a_transposed_convolution_adds_up_its_windows(seed):
    rng = np.random.default_rng(seed)
    groups, channels, outputs = rng.integers(1, 3, 3)
    window, stride, padding = rng.integers(1, 6, 2), rng.integers(1, 4, 2), rng.integers(0, 3, 2)
    x = rng.normal(size=(2, groups * channels, 5, 6)).astype(np.float32)
    x[0, 0, 2, 2] = np.inf
    weights = rng.normal(size=(groups * channels, outputs, *window)).astype(np.float32)
    full = np.zeros((2, groups * outputs, *((np.array([5, 6]) - 1) * stride + window)))
    for n, c, i, j in np.ndindex(x.shape):
        top, left, first = i * stride[0], j * stride[1], c // channels * outputs
        place = full[n, first : first + outputs, top : top + window[0], left : left + window[1]]
        place += x[n, c, i, j] * weights[c]
    expected = full[..., padding[0] : -padding[0] or None, padding[1] : -padding[1] or None]
    options = {"stride": stride.tolist(), "padding": padding.tolist(), "groups": int(groups)}
    graph = tenfuse.trace(
        lambda x: ops.conv_transpose2d(x, weights, **options),
        x=tenfuse.Spec(("n", int(groups * channels), "h", "w"), "float32"),
    )
    np.testing.assert_allclose(
        tenfuse.compile(graph, "cpu").run({"x": x})["y"], expected, atol=1e-5
    )


def test_activations_with_settings() -> None:
    layers = [tenfuse.nn.CELU(2), tenfuse.nn.Threshold(0.5, 7), tenfuse.nn.Softshrink(1)]
    x = np.where(X > 1.5, np.nan, X)
    got = evaluate(lambda x: [ops.prelu(x, Y[:, 0]), *(layer(x) for layer in layers)], x)
    below = [x * Y[:, :1], 2 * np.expm1(x / 2)]
    expected = [np.where(x > 0, x, each) for each in below]
    assert_close(got, [*expected, np.where(x <= 0.5, 7, x), x - x.clip(-1, 1)])


def test_norms_of_neighbours() -> None:
    local = tenfuse.nn.LocalResponseNorm(2, 0.5)
    got = evaluate(lambda x: [ops.normalize(x, 1), ops.normalize(x, dim=2, eps=2), local(x)], X)
    means = sliding_window_view(np.pad(X * X, [(0, 0), (1, 0), (0, 0)]), 2, 1).mean(3)
    norms = [abs(X).sum(1, keepdims=True), np.linalg.norm(X, axis=2, keepdims=True).clip(2)]
    assert_close(got, [X / norms[0], X / norms[1], X / (1 + means / 2) ** 0.75])


def test_the_norm_of_zeros_has_a_gradient() -> None:
    graph = tenfuse.trace(lambda x: ops.normalize(x, eps=0.5), x=tenfuse.Spec((1, 2)))
    module = tenfuse.compile(tenfuse.grad(graph, of="y", wrt=["x"]), "cpu")
    assert_close(module.run({"x": np.zeros((1, 2), np.float32)})["dy_dx"], [[2, 2]])


def test_determinants_and_grouped_products() -> None:
    groups, bias = PICKS.T % 3, normal(3, 4)
    got = evaluate(lambda x: [ops.det(x[:, 1:]), ops.grouped_matmul(Y.T, x, groups, bias)], X)
    products = np.einsum("rd,rpdc->rpc", Y.T, X[groups]) + bias[groups]
    assert_close(got, [np.linalg.det(X[:, 1:]), products])


def test_nll_loss() -> None:
    got = evaluate(tenfuse.nn.NLLLoss(ignore_index=2), Y.T, PICKS[0])
    assert_close(got, -(Y[4, 0] + Y[0, 1]) / 2)


@pytest.mark.parametrize("steps", [0, 1, 6])
def test_linspace(steps: int) -> None:
    got = evaluate(lambda end, x: ops.linspace(-1, end, x.size(0)), np.array(0.3), np.ones(steps))
    assert_close(got, np.linspace(-1, 0.3, steps))


@pytest.mark.parametrize("include_self", [True, False])
def test_scatter_reduce(include_self: bool) -> None:
    x, index, src = Y[0], np.array([2, 0, 2, 2, 3]), Y[:, 1]
    ways = ["sum", "prod", "mean", "amax", "amin"]
    got = evaluate(
        lambda x: [
            ops.scatter_reduce(x, 0, index, src, w, include_self=include_self) for w in ways
        ],
        x,
    )
    own = [[x[at]] if include_self or at not in index else [] for at in range(4)]
    terms = [[*own[at], *src[index == at]] for at in range(4)]
    assert_close(got, [[getattr(np, way)(each) for each in terms] for way in ways])


def test_selections_of_a_size_that_depends_on_data() -> None:
    def selected(x: Any) -> list[Any]:
        every = ops.unique(x, True, True, True, return_index=True)
        return [*every, ops.unique(x, False), ops.unique(x, dim=1), ops.masked_select(x, x[0] > 1)]

    values, first, inverse, counts = np.unique(PICKS, True, True, True)
    others = [[4, 0, 2, 1, 3], np.unique(PICKS, axis=1), [4, 2, 2, 1, 2, 0]]
    assert_close(evaluate(selected, PICKS), [values, inverse.reshape(2, 4), counts, first, *others])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.celu(x, 0), "alpha cannot be 0"),
        (lambda x: ops.softshrink(x, -1), "lambd cannot be -1"),
        (lambda x: ops.glu(x, 1), "an odd size"),
        (lambda x: ops.prelu(x, x), "must be a vector"),
        (lambda x: ops.det(x), "not square"),
        (lambda x: ops.normalize(x, math.inf), "positive and finite"),
        (lambda x: ops.local_response_norm(x, 0), "the size cannot be 0"),
        (lambda x: ops.masked_select(x, x), "must hold bools"),
        (lambda x: ops.linspace(0, x, 3), "must have no axes"),
        (lambda x: ops.unique(x, dim=3), "has no axis 3"),
    ],
)
def test_a_bad_setting_is_refused(function: Any, message: str) -> None:
    with pytest.raises(tenfuse.ModelError, match=message):
        tenfuse.trace(function, x=tenfuse.Spec(X.shape))
