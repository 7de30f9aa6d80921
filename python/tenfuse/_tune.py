"""How to tune."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from . import _native
from ._arrays import kind
from ._errors import InputError


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    """What `tune=` takes in place of True, to say how long to tune, and for which sizes.

    Args:
        seconds: Timing stops after this long. With 0, only earlier winners are used.
        sizes: The symbolic sizes of a typical call, by name, or a list of them for several calls.
            Any that are left out are guessed.
        cache: Whether to take earlier winners from the cache folder, and keep new ones there.
    """

    seconds: float = 30
    sizes: Mapping[str, int] | Sequence[Mapping[str, int]] = ()
    cache: bool = True


def with_tuning(options: _native.Options, tune: object) -> _native.Options:
    """Check the argument `tune`, and add it to the options."""
    if tune is False:
        return options
    tune = TuneOptions() if tune is True else tune
    if not isinstance(tune, TuneOptions):
        raise InputError(f"tune must be a bool or a TuneOptions, not {kind(tune)}")
    if not isinstance(tune.seconds, Real) or not 0 <= float(tune.seconds) < 1e9:
        raise InputError(f"the seconds to tune for must be from 0 to 1e9, not {tune.seconds!r}")
    calls = [tune.sizes] if isinstance(tune.sizes, Mapping) else tune.sizes
    if not isinstance(calls, Sequence) or not all(map(_are_sizes, calls)):
        raise InputError(
            f"the sizes to tune for must be a dict from names to counts, or a list of those, "
            f"not {tune.sizes!r}"
        )
    sizes = [[(name, int(size)) for name, size in call.items()] for call in calls]
    return options.tune(float(tune.seconds), sizes, bool(tune.cache))


def _are_sizes(call: object) -> bool:
    return isinstance(call, Mapping) and all(
        isinstance(name, str) and isinstance(size, Integral) and 0 <= int(size) <= sys.maxsize
        for name, size in call.items()
    )
