"""The functions that the tables in `python/src/nn` declare, and their stubs.

`cargo xtask stubs` runs this file to rewrite the stubs.
"""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import tenfuse
from tenfuse import Size, Spec, Var, _native, nn, ops

STUBS = Path(__file__).parents[1] / "tenfuse" / "_native"
MODULES = ["layers", "ops", "sizes"]
HEADER = """\
# Generated from the tables in python/src/nn by `cargo xtask stubs`. Do not edit.
# ruff: noqa
# fmt: off
from collections.abc import Callable, Sequence

from .._var import Dims, DTypeLike, Extent, Operand, PerAxis, Shape, Size, Var
from . import _Members

"""


def stub(name: str) -> str:
    module = getattr(_native, name)
    # `__all__` has a name for each entry, so mypy refuses two entries of one name.
    lines = (f"def {x}{getattr(module, x).signature}: ...\n" for x in sorted(module.__all__))
    return HEADER + "".join(lines)


def trace(function: Callable[[Var], Any]) -> None:
    tenfuse.trace(function, x=Spec(("n", 2, 4)))


@pytest.mark.parametrize("name", MODULES)
def test_the_stub_is_that_of_the_table(name: str) -> None:
    assert stub(name) == (STUBS / f"{name}.pyi").read_text(), "run `cargo xtask stubs`"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + "1", "add: argument 'b': expected a tensor, an array or a 64-bit number"),
        (lambda x: x.sum(x), "sum: argument 'dim': expected an integer, not f32[n, 2, 4]"),
        (lambda x: x.sum(0, 1), "sum: argument 'keepdim': expected True or False, not 1"),
        (lambda x: x.reshape(2, 0.5), "reshape: argument 'shape': expected a size, not 0.5"),
        (lambda x: ops.conv(x, x, stride=-1), "conv: argument 'stride': expected a count, not -1"),
        (lambda x: ops.conv(x, x, padding="full"), "conv: argument 'padding': 'full' is not one"),
        (lambda x: ops.interpolate(x), "interpolate: it takes one of size and scale_factor"),
        (
            lambda x: ops.multi_head_attention(x, x, x, 2, past=(x,)),
            "multi_head_attention: argument 'past': expected 2 values, not 1",
        ),
        (lambda x: ops.checkpoint(lambda: "x"), "checkpoint(): the function's result: expected a"),
        (lambda x: nn.Linear(2, 1.5), "Linear: argument 'out_features': expected a count"),
        (lambda x: Size("n") // 0, "floor_divide: n and 0: a size's divisor must be positive"),
    ],
)
def test_a_bad_argument_is_named_with_its_line(function: Any, message: str) -> None:
    with pytest.raises(tenfuse.InputError) as raised:
        trace(function)
    assert str(raised.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: {message}")


def test_the_trace_goes_on_after_an_argument_that_cannot_be_converted() -> None:
    def function(x: Var) -> Var:
        with pytest.raises(tenfuse.InputError, match="holds complex64, which is not supported"):
            x + np.ones(4, np.complex64)
        return -x

    trace(function)


@pytest.mark.parametrize(
    "call",
    [
        lambda add: add(1),
        lambda add: add(1, 2, 3),
        lambda add: add(1, a=2),
        lambda add: add(1, 2, c=3),
    ],
)
def test_a_call_must_fit_the_entry(call: Callable[[Any], Any]) -> None:
    assert _native.sizes.sub(b=1, a=3) == 2
    with pytest.raises(tenfuse.InternalError, match=r"does not fit \(a: Extent, b: Extent\)"):
        call(_native.sizes.add)


def test_the_methods_of_a_tensor_name_functions_that_exist() -> None:
    """They look their functions up when they are called, where mypy cannot follow."""
    docs = " ".join(x.__doc__ or "" for _, x in inspect.getmembers(Var, inspect.isfunction))
    names = set(re.findall(r"`tenfuse\.ops\.(\w+)` of this tensor", docs))
    assert "sum" in names
    assert names <= set(vars(ops))


if __name__ == "__main__":
    for each in MODULES:
        (STUBS / f"{each}.pyi").write_text(stub(each))
