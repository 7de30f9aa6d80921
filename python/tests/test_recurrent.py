"""Recurrent layers, against PyTorch's formulas in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from traced import Array, assert_close, evaluate, normal

import tenfuse
from tenfuse import Spec, Var, nn, ops


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def stepped(layer: Any, end: str, x: Array, h: Array, c: Any = None) -> list[Array]:
    """The next states, by the parameters whose names end so."""
    own = {name.removesuffix(end): value for name, value in layer.state_dict().items()}
    outer = x @ own["weight_ih"].T + own.get("bias_ih", 0)
    inner = h @ own["weight_hh"].T + own.get("bias_hh", 0)
    if isinstance(layer, (nn.LSTM, nn.LSTMCell)):
        i, f, g, o = np.split(outer + inner, 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        return [h @ own["weight_hr"].T if layer.proj_size else h, c]
    if isinstance(layer, (nn.GRU, nn.GRUCell)):
        r, z, _ = np.split(sigmoid(outer + inner), 3, -1)
        new = np.tanh(np.split(outer, 3, -1)[2] + r * np.split(inner, 3, -1)[2])
        return [(1 - z) * new + z * h]
    return [(outer + inner).clip(0) if layer.nonlinearity == "relu" else np.tanh(outer + inner)]


def one_sample(layer: Any, x: Array, *initial: Array) -> list[Array]:
    """The output and the last states."""
    last: list[list[Array]] = []
    for depth in range(layer.num_layers):
        outputs = []
        for end, way in [("", 1), ("_reverse", -1)][: 1 + layer.bidirectional]:
            states, rows = [state[len(last)] for state in initial], []
            for row in x[::way]:
                states = stepped(layer, f"_l{depth}{end}", row, *states)
                rows.append(states[0])
            last.append(states)
            outputs.append(rows[::way])
        x = np.concatenate(outputs, 1)
    return [x, *map(np.stack, zip(*last, strict=True))]


def flat(layer: Any, x: Var, *states: Var, **lengths: Var) -> list[Var]:
    output, last = layer(x, states if states[1:] else next(iter(states), None), **lengths)
    return [output, *(last if isinstance(last, tuple) else [last])]


def states_for(layer: Any, *batch: int) -> list[Array]:
    widths = [layer.proj_size or 5, 5][: 1 + isinstance(layer, nn.LSTM)]
    count = layer.num_layers * (1 + layer.bidirectional)
    return [normal(count, *batch, width) + at for at, width in enumerate(widths)]


LAYERS = [
    lambda: nn.LSTM(3, 5),
    lambda: nn.LSTM(3, 5, 2, batch_first=True, dropout=0.5, bidirectional=True, proj_size=2),
    lambda: nn.GRU(3, 5, 2, bidirectional=True),
    lambda: nn.GRU(3, 5, bias=False, batch_first=True),
    lambda: nn.RNN(3, 5, 2),
    lambda: nn.RNN(3, 5, 1, "relu", bidirectional=True),
]


@pytest.mark.parametrize("make", LAYERS)
def test_each_sample_runs_to_its_own_length(make: Callable[[], Any]) -> None:
    layer, x, lengths = make(), normal(6, 4, 3), np.array([2, 6, 1, 5], np.int32)
    initial, order = states_for(layer, 4), (0, int(layer.batch_first))
    output, *last = evaluate(
        lambda lengths, *rest: flat(layer, *rest, lengths=lengths),
        *(lengths, x.swapaxes(*order), *initial),
    )
    for at, length in enumerate(lengths):
        wanted = one_sample(layer, x[:length, at], *(state[:, at] for state in initial))
        wanted[0] = np.pad(wanted[0], [(0, 6 - length), (0, 0)])
        assert_close([each[:, at] for each in (output.swapaxes(*order), *last)], wanted)


@pytest.mark.parametrize("length", [1, 6])
@pytest.mark.parametrize("make", LAYERS[1:3])
def test_without_a_batch_or_a_state(make: Callable[[], Any], length: int) -> None:
    layer, x = make(), normal(length, 3)
    wanted = one_sample(layer, x, *map(np.zeros_like, states_for(layer)))
    assert_close(evaluate(lambda x: flat(layer, x), x, fixed=[1]), wanted)


@pytest.mark.parametrize("batch", [(), (4,)])
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind: Any, batch: tuple[int, ...]) -> None:
    cell, x = kind(3, 5), normal(*batch, 3)
    states = list(normal(1 + (kind is nn.LSTMCell), *batch, 5))
    got = evaluate(lambda x, *all: cell(x, all) if all[1:] else [cell(x, *all)], x, *states)
    assert_close(got, stepped(cell, "", x, *states))


def test_parameters_are_named_ordered_and_drawn_as_in_pytorch() -> None:
    state = nn.LSTM(3, 100, 2, bidirectional=True, proj_size=7).state_dict()
    names = ["weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"]
    ends = ["_l0", "_l0_reverse", "_l1", "_l1_reverse"]
    assert list(state) == [name + end for end in ends for name in names]
    shapes = [state[f"{name}_l1"].shape for name in names]
    assert shapes == [(400, 14), (400, 7), (400,), (400,), (7, 100)]
    assert all(0.09 < np.abs(value).max() <= 0.1 for value in state.values())


def test_gradients_match_differences() -> None:
    layer, x = LAYERS[1]().to("float64"), normal(2, 4, 3).astype(np.float64)
    graph = tenfuse.trace(
        lambda x: sum(ops.sin(each).sum() for each in flat(layer, x)),
        x=Spec(("n", "length", 3), "float64"),
    )
    start = layer.state_dict()
    got = tenfuse.compile(tenfuse.grad(graph, "y", list(start)), "cpu").run({"x": x})
    way = {name: normal(*value.shape).astype(np.float64) for name, value in start.items()}

    def total(step: float) -> float:
        layer.load_state_dict({name: start[name] + step * way[name] for name in start})
        initial = [np.zeros(state.shape) for state in states_for(layer)]
        return sum(np.sin(each).sum() for row in x for each in one_sample(layer, row, *initial))

    slope = sum((got[f"dy_d{name}"] * way[name]).sum() for name in start)
    assert slope == pytest.approx((total(1e-6) - total(-1e-6)) / 2e-6, 1e-6)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_layer_learns_to_remember(kind: Any) -> None:
    layer, head = kind(1, 16, 2, dropout=0.05), nn.Linear(16, 1)
    graph = tenfuse.trace(
        lambda x: ops.mse_loss(head(layer(x)[0][-1]), x[0]), x=Spec(("length", "n", 1))
    )
    trainer = tenfuse.Trainer(graph, tenfuse.optim.AdamW(lr=0.02), target="cpu")
    assert len(trainer.parameters) == 10
    losses = [trainer.step({"x": normal(4, 32, 1)})["y"] for _ in range(80)]
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("depth", [1, 2])
def test_training_drops_only_between_layers(depth: int) -> None:
    layer, inputs = nn.GRU(3, 5, depth, dropout=0.5), {"x": normal(4, 2, 3)}
    graph = tenfuse.trace(lambda x: layer(x)[0].sum(), x=Spec((4, 2, 3)))
    trained = tenfuse.Trainer(graph, tenfuse.optim.SGD(), target="cpu").step(inputs)["y"]
    assert np.isclose(trained, tenfuse.compile(graph, "cpu").run(inputs)["y"]) == (depth == 1)


@pytest.mark.parametrize("length", [-1, 7])
def test_a_length_must_be_within_the_input(length: int) -> None:
    layer = nn.RNN(3, 5)
    with pytest.raises(tenfuse.InputError, match=f"index {length} "):
        evaluate(lambda x, n: layer(x, lengths=n), normal(6, 2, 3), np.array([6, length]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: nn.LSTM(3, 0), "hidden_size cannot be 0"),
        (lambda x: nn.LSTM(3, 5, 0), "num_layers cannot be 0"),
        (lambda x: nn.GRU(3, 5, dropout=2), "dropout is 2, not from 0 to 1"),
        (lambda x: nn.LSTM(3, 5, proj_size=5), "proj_size must be below hidden_size"),
        (lambda x: nn.RNN(3, 5, 1, "gelu"), "'gelu' is not one of tanh, relu"),
        (lambda x: nn.GRU(4, 5)(x), "last size must be input_size"),
        (lambda x: nn.GRU(3, 5)(x[0, 0]), "rank must be 2, or one more"),
        (lambda x: nn.GRUCell(3, 5)(x), "rank must be 1, or one more"),
        (lambda x: nn.GRU(3, 5)(x.to("int32")), "must hold floats"),
        (lambda x: nn.GRU(3, 5)(x.to("float64")), "differ in type"),
        (lambda x: nn.GRU(3, 5)(x, x), r"the state must be \[1, 2, 5\]"),
        (lambda x: nn.LSTM(3, 5)(x, x), r"the state must be \(h, c\)"),
        (lambda x: nn.GRU(3, 5)(x, lengths=np.ones(3, int)), "a length for each sample"),
        (lambda x: nn.GRU(3, 5)(x, lengths=x[0, :, 0]), "must be integers"),
    ],
)
def test_bad_arguments(function: Callable[[Var], Any], message: str) -> None:
    with pytest.raises(tenfuse.Error, match=message):
        tenfuse.trace(function, x=Spec((6, 2, 3)))
