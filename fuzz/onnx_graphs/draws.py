"""Ways to fill an operand.

Floats are multiples of an eighth. So ties and kinks are common, and sums and products are exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .values import Dim, DType, Size, require


@dataclass(frozen=True)
class Draw:
    #: Takes the generator, the call and the shape.
    make: Callable[[np.random.Generator, int, tuple[int, ...]], Any]
    #: Whether elements that suit one call may not suit another, which rules out a constant.
    varies: bool = False


def integers(low: Size, high: Size) -> Draw:
    """From `low` up to but not including `high`."""
    lows, highs = Dim.of(low), Dim.of(high)

    def make(rng: np.random.Generator, call: int, shape: tuple[int, ...]) -> Any:
        if 0 in shape:
            return np.zeros(shape)
        require(lows.each[call] < highs.each[call])
        return rng.integers(lows.each[call], highs.each[call], shape)

    return Draw(make, not (lows.is_fixed and highs.is_fixed))


def eighths(low: float, high: float) -> Draw:
    return Draw(lambda rng, _, shape: rng.integers(int(low * 8), int(high * 8) + 1, shape) / 8)


def among(*choices: float) -> Draw:
    return Draw(lambda rng, _, shape: rng.choice(np.array(choices), shape))


def given(each: Sequence[Any]) -> Draw:
    """These elements in each call."""
    varies = not all(np.array_equal(x, each[0]) for x in each)
    return Draw(lambda _, call, shape: np.reshape(each[call], shape), varies)


def usual(dtype: DType) -> Draw:
    if dtype.kind == "f":
        return eighths(-3, 3)
    return integers(*{"b": (0, 2), "u": (0, 9), "i": (-6, 7)}[dtype.kind])


def extreme(dtype: DType) -> Draw:
    if dtype.kind == "f":
        return among(np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -1.5, 2.5)
    if dtype.kind == "b":
        return usual(dtype)
    info = np.iinfo(dtype)
    choices = np.array([info.min, info.min + 1, 0, 1, 2, info.max - 1, info.max], dtype)
    return Draw(lambda rng, _, shape: rng.choice(choices, shape))
