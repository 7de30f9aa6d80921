"""Recurrent layers, and their single steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from .._native import layers
from .._native import ops as native
from .._var import Operand, Var
from ._layers import initialize
from ._module import Module

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

_SETTINGS = (
    "input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional",
    "proj_size", "nonlinearity",
)  # fmt: skip


class _Recurrent(Module):
    _kind: ClassVar[str]
    _is_cell: ClassVar[bool] = False
    input_size: int
    hidden_size: int
    num_layers: int = 1
    bias: bool
    batch_first: bool = False
    dropout: float = 0.0
    bidirectional: bool = False
    proj_size: int = 0
    nonlinearity: str = "tanh"

    def _make(self, *settings: object, **named: object) -> None:
        """Takes the first of `_SETTINGS` in order, and any others by name."""
        vars(self).update(zip(_SETTINGS, settings, strict=False), **named)
        members = layers.Recurrent(**self._form())
        self._names = [name for name, _ in members]
        initialize(self, members)

    def _form(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        return {"kind": self._kind, "is_cell": self._is_cell, **settings}

    def _run(
        self, x: Operand, hx: Operand | Sequence[Operand] | None, lengths: Operand | None = None
    ) -> tuple[Var, ...]:
        weights = [getattr(self, name) for name in self._names]
        return native.Recurrent(x, weights, hx, lengths, **self._form())


class LSTM(_Recurrent):
    """Layers of long short-term memory, with parameters such as `weight_ih_l0_reverse`.

    The input is `[length, batch, input_size]`, with the first two swapped for `batch_first`, and a
    state is `[num_layers * directions, batch, width]`. Both may lack the batch. Training mode
    applies `dropout` between layers. A `proj_size` narrows the hidden state, and so the output.
    """

    _kind = "lstm"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        self._make(*sizes, bias, batch_first, dropout, bidirectional, proj_size)

    def forward(
        self,
        input: Operand,
        hx: tuple[Operand, Operand] | None = None,
        *,
        lengths: Operand | None = None,
    ) -> tuple[Var, tuple[Var, Var]]:
        """Gives `output, (h_n, c_n)`. Without `hx` the states start at 0.

        `lengths`, an integer for each sample, takes the place of a packed sequence. A sample's last
        states are those at its own end, its backward direction starts there, and its output beyond
        is 0.
        """
        output, hidden, cell = self._run(input, hx, lengths)
        return output, (hidden, cell)


class _OneState(_Recurrent):
    def forward(
        self, input: Operand, hx: Operand | None = None, *, lengths: Operand | None = None
    ) -> tuple[Var, Var]:
        """Gives `output, h_n`. The arguments are as for an `LSTM`."""
        output, hidden = self._run(input, hx, lengths)
        return output, hidden


class GRU(_OneState):
    """Layers of gated recurrent units, with the shapes and names of an `LSTM`."""

    _kind = "gru"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        self._make(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)


class RNN(_OneState):
    """Elman's recurrent layers, of "tanh" or "relu", with the shapes and names of an `LSTM`."""

    _kind = "rnn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        self._make(*sizes, bias, batch_first, dropout, bidirectional, nonlinearity=nonlinearity)


class LSTMCell(_Recurrent):
    """One step of an `LSTM`, on `[batch, input_size]` or `[input_size]`.

    The parameters are `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`.
    """

    _kind, _is_cell = "lstm", True

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self._make(input_size, hidden_size, bias=bias)

    def forward(self, input: Operand, hx: tuple[Operand, Operand] | None = None) -> tuple[Var, Var]:
        """The next hidden and cell states. Without `hx` they start at 0."""
        hidden, cell = self._run(input, hx)
        return hidden, cell


class _OneStateCell(_Recurrent):
    _is_cell = True

    def forward(self, input: Operand, hx: Operand | None = None) -> Var:
        """The next state. Without `hx` it starts at 0."""
        return self._run(input, hx)[0]


class GRUCell(_OneStateCell):
    """One step of a `GRU`, with the shapes and names of an `LSTMCell`."""

    _kind = "gru"

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self._make(input_size, hidden_size, bias=bias)


class RNNCell(_OneStateCell):
    """One step of an `RNN`, with the shapes and names of an `LSTMCell`."""

    _kind = "rnn"

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh"
    ) -> None:
        self._make(input_size, hidden_size, bias=bias, nonlinearity=nonlinearity)
