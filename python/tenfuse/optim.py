"""Optimisers for `tenfuse.Trainer`, with PyTorch's names, formulas and defaults.

They hold only settings. The trainer chooses the parameters, and keeps the state.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from numbers import Real

from ._errors import InputError

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]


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
