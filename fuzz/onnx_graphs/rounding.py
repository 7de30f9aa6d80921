"""Estimating how far two right implementations of a node may be apart.

Each value carries its *noise*. A node's is its own rounding, plus how far its result moves when its
operands are shaken by theirs. A node that magnifies noise too much is dropped, so no comparison
needs a wide tolerance.
"""

from typing import Any

import numpy as np

from .node import Node, Trait
from .reference import Reference
from .values import CALLS, F16, F32, F64, Value, magnitude, require

#: The most noise that a result may have for its size, unless f16 had a part in it, and if it had.
MOST, MOST_IN_HALF = 1e-4, 1e-2


def rounding(x: Value) -> float:
    return float(np.finfo(x.dtype).eps) / 2 * x.scale if x.dtype.kind == "f" else 0.0


def _is_dyadic(x: Value) -> bool:
    """Whether it has so few digits that sums of its products have room for all of theirs."""
    if x.dtype.kind != "f":
        return True
    if x.noise or x.drifts or x.dtype == F16 or x.scale > 16:
        return False
    return np.array_equal(np.round(x.flat * 16), x.flat * 16, equal_nan=True)


def _shaken(x: Value, call: int, by: float, way: int, generator: np.random.Generator) -> Any:
    def shake(array: Any) -> Any:
        signs = way or np.sign(generator.random(array.shape) - 0.5)
        return np.asarray(array + signs * np.float64(by), x.dtype)

    data = x.data[call]
    if not by:
        return data
    return [shake(array) for array in data] if x.kind == "sequence" else shake(data)


def _distance(given: Any, usual: Any) -> float:
    if isinstance(usual, list):
        require(len(given) == len(usual))
        return max(map(_distance, given, usual), default=0.0)
    require(given.shape == usual.shape)
    if (given == usual).all():
        return 0.0
    is_real = np.isfinite(usual) & np.isfinite(given) & (usual.dtype.kind == "f")
    require(np.array_equal(given[~is_real], usual[~is_real], equal_nan=True))
    return magnitude(given[is_real].astype(F64) - usual[is_real])


def estimate(node: Node, session: Reference, inputs: list[Value], results: list[Value]) -> None:
    """Sets the noise of the results."""
    if Trait.RANDOM in node.traits:
        for result in results:
            result.noise = np.inf
        return
    is_exact = Trait.EXACT in node.traits or (
        Trait.DYADIC in node.traits and all(map(_is_dyadic, inputs))
    )
    sums = Trait.SUMS in node.traits and not is_exact
    # A shake of less than a whole step would be rounded away.
    amounts = [
        max(x.noise, 2 * rounding(x)) if x.noise or (sums and not x.is_setting) else 0.0
        for x in inputs
    ]
    moved = [0.0] * len(results)
    draft = node.scope.draft
    for call in CALLS if any(amounts) else []:
        for way in (1, -1, 0, 0):
            pairs = [
                (x, by) for x, by in zip(inputs, amounts, strict=True) if x.data[call] is not None
            ]
            feeds = {x.name: _shaken(x, call, by, way, draft.generator) for x, by in pairs}
            for at, given in enumerate(session.run(feeds)):
                if call in draft.undisputed(results[at]):
                    moved[at] = max(moved[at], _distance(given, results[at].data[call]))
    is_coarse = any(x.dtype == F16 or x.noise > MOST * x.scale for x in inputs + results)
    is_coarse |= node.inner_noise > MOST
    for result, distance in zip(results, moved, strict=True):
        if result.dtype.kind != "f":
            continue
        sound = result.in_calls(draft.undisputed(result))
        # ONNX Runtime rounds an f16 result once, from f32.
        roundings = 2 if result.dtype == F16 else node.roundings
        own = 0.0 if is_exact else roundings * rounding(sound)
        if not is_exact and Trait.SINGLE in node.traits and result.dtype == F64:
            own *= float(np.finfo(F32).eps / np.finfo(F64).eps)
        # An operand's noise may have been hidden by a kink, or by the signs of the shakes.
        floor = rounding(sound) if any(x.noise for x in inputs) else 0.0
        result.noise = distance + own + floor + node.inner_noise * sound.scale
        require(result.noise <= (MOST_IN_HALF if is_coarse else MOST) * min(sound.scale, 256))
