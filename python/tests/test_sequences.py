"""The operations along time, and attention's cap and window, against NumPy."""

from typing import Any

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from traced import assert_close, evaluate, normal

import tenfuse
from tenfuse import Spec, ops

X = normal(2, 5, 6)


def test_reversing_and_running_totals() -> None:
    got = evaluate(
        lambda x, lengths: [ops.reverse_sequence(x, lengths, 1, 0), ops.logcumsumexp(x * 99, 1)],
        X,
        np.array([3, 5]),
    )
    turned = np.stack([X[0, [2, 1, 0, 3, 4]], X[1, ::-1]])
    assert_close(got, [turned, np.logaddexp.accumulate(X * 99, 1)])


def test_a_causal_convolution_goes_on_from_its_past() -> None:
    weight, bias = normal(5, 3), normal(5)

    def in_two(x: Any) -> list[Any]:
        first, past = ops.causal_conv1d(x[..., :2], weight, bias, dilation=2)
        second, past = ops.causal_conv1d(x[..., 2:], weight, bias, past=past, dilation=2)
        return [ops.cat([first, second], 2), past]

    windows = sliding_window_view(np.pad(X, [(0, 0), (0, 0), (4, 0)]), 5, 2)[..., ::2]
    expected = np.einsum("bctk,ck->bct", windows, weight) + bias[:, None]
    assert_close(evaluate(in_two, X), [expected, X[..., 2:]])


def test_linear_attention() -> None:
    q, k, v = normal(3, 1, 5, 2, 3)
    decay, beta = -abs(normal(1, 5, 2)), abs(normal(1, 5, 2)) / 4
    state = past = normal(1, 2, 3, 3)
    results, states = [], []
    for t in range(5):
        state = state * np.exp(decay[:, t, :, None, None])
        value = beta[:, t, :, None] * (v[:, t] - np.einsum("bhd,bhdw->bhw", k[:, t], state))
        state = state + k[:, t, :, :, None] * value[:, :, None]
        results.append(np.einsum("bhd,bhdw->bhw", q[:, t], state).reshape(1, 6) / 3**0.5)
        states.append(state)

    def attend(q: Any, k: Any, v: Any) -> list[Any]:
        options: Any = {"decay": decay, "beta": beta, "past": past}
        every = ops.linear_attention(q, k, v, 2, every_state=True, **options)[1]
        return [*ops.linear_attention(q, k, v, 2, **options), every]

    got = evaluate(attend, *(x.reshape(1, 5, 6) for x in (q, k, v)), fixed={1, 6})
    assert_close(got, [np.stack(results, 1), state, np.stack(states, 1)])


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_soft_cap_and_a_window(is_causal: bool) -> None:
    options: Any = {"softcap": 1.5, "window_size": (2, 1), "is_causal": is_causal}

    def attend(x: Any) -> list[Any]:
        new, past = x[:, 3:], (x[:, None, :3],) * 2
        later, _ = ops.multi_head_attention(new, new, new, 1, past=past, **options)
        return [ops.scaled_dot_product_attention(x, x, x, **options), later]

    ahead = np.arange(5) - np.arange(5)[:, None]
    weights = np.exp(1.5 * np.tanh(X @ X.swapaxes(1, 2) / 6**0.5 / 1.5))
    weights *= (ahead >= -2) & (ahead <= 1 - is_causal)
    expected = weights / weights.sum(2, keepdims=True) @ X
    assert_close(evaluate(attend, X, fixed={6}), [expected, expected[:, 3:]])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.reverse_sequence(x, np.array([1, 1]), 0, -3), "along one axis"),
        (lambda x: ops.causal_conv1d(x, normal(5, 0)), "the filter is empty"),
        (lambda x: ops.causal_conv1d(x, normal(5, 2), dilation=0), "the dilation cannot be 0"),
        (lambda x: ops.linear_attention(x, x, x, 0), "at least one head"),
        (lambda x: ops.linear_attention(x, x, x, 4), "do not divide the width"),
        (lambda x: ops.scaled_dot_product_attention(x, x, x, softcap=0), "must be positive"),
    ],
)
def test_a_bad_argument_is_refused(function: Any, message: str) -> None:
    with pytest.raises(tenfuse.ModelError, match=message):
        tenfuse.trace(function, x=Spec(X.shape))
