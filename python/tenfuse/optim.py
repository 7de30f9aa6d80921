"""Optimisers for `tenfuse.Trainer`, with PyTorch's names, formulas and defaults.

They hold only settings. The trainer chooses the parameters, and keeps the state.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real

from ._arguments import as_count, as_number
from ._errors import InputError

__all__ = ["SGD", "Adam", "AdamW", "Constant", "Cosine", "Group", "Linear", "Optimizer", "Schedule"]


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """What the optimisers have in common."""

    lr: float = 1e-3
    """The learning rate, for each step that is not given its own."""
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not _is_like(value, field.default):
                raise InputError(f"{field.name} must be like {field.default!r}, not {value!r}")


def _is_like(value: object, example: object) -> bool:
    if isinstance(example, tuple):
        is_pair = isinstance(value, (tuple, list)) and len(value) == len(example)
        return is_pair and all(map(_is_like, value, example))  # type: ignore[call-overload]
    return isinstance(value, bool if isinstance(example, bool) else Real)


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with or without momentum."""

    momentum: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam. Its weight decay is added to the gradient, unless it is decoupled."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    decoupled_weight_decay: bool = False


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam with a weight decay that shrinks the parameters directly."""

    weight_decay: float = 1e-2
    decoupled_weight_decay: bool = True


@dataclass(frozen=True)
class Group:
    """Parameters with settings of their own. What is left out is the optimiser's."""

    parameters: str | Sequence[str]
    """Their names, in which "*" stands for any text."""
    _: KW_ONLY
    lr: float | None = None
    weight_decay: float | None = None


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A factor on every learning rate, with the formulas of Transformers."""

    warmup: int = 0
    """The first updates, over which the rate rises in a straight line from 0."""

    def _native(self) -> tuple[str, int, int, float]:
        return "constant", 0, as_count("warmup", self.warmup), 0.0


@dataclass(frozen=True, kw_only=True)
class Constant(Schedule):
    """The whole rate, once any warm-up is over."""


@dataclass(frozen=True)
class _Decay(Schedule):
    updates: int
    """After how many updates, those of the warm-up among them, the rate reaches its floor."""
    _: KW_ONLY
    floor: float = 0.0
    """The share of the rate at which it then stays."""

    def _settings(self) -> tuple[int, int, float]:
        floor = as_number("floor", self.floor) or 0.0
        return as_count("updates", self.updates), as_count("warmup", self.warmup), floor


@dataclass(frozen=True)
class Linear(_Decay):
    """A straight line down to the floor."""

    def _native(self) -> tuple[str, int, int, float]:
        return "linear", *self._settings()


@dataclass(frozen=True)
class Cosine(_Decay):
    """Half a wave of a cosine, down to the floor."""

    def _native(self) -> tuple[str, int, int, float]:
        return "cosine", *self._settings()
