"""Opening models."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from . import _native
from ._arrays import DTYPES, kind, lend
from ._errors import Error, InputError
from ._operators import Operators

if TYPE_CHECKING:
    import onnx

    from ._var import Operand, Parameter, Var

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"


@dataclass(frozen=True, kw_only=True)
class Port:
    """An input or an output of a model."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    """Each size is a number, or a symbol or an expression such as "batch" or "2*n"."""
    optional: bool
    """Whether it is an input with a default, which a call may leave out."""


class Graph:
    """A model that has not been compiled, made by `load` or `trace`."""

    def __init__(self, native: _native.Graph, /) -> None:
        if not isinstance(native, _native.Graph):
            raise InputError("open a model with tenfuse.load")
        self._native = native
        self._parameters: dict[str, Parameter] = {}
        self._inputs, self._outputs = map(ports, native.ports())

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The inputs, in the model's order."""
        return self._inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The outputs, in the model's order."""
        return self._outputs

    @property
    def weights(self) -> tuple[Port, ...]:
        """The named weights, which can be differentiated by and trained."""
        return ports(self._native.weights())

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The parameters and buffers that a trace used, by the names of their weights."""
        return dict(self._parameters)

    def __call__(self, *args: Operand | Mapping[str, Operand], **kwargs: Operand) -> dict[str, Var]:
        """Apply the model within a traced function, and give its outputs by name.

        Inputs go by position, by keyword, or in one dict. The weights keep their names.
        """
        from ._trace import call  # It imports this module.

        return call(self, args, kwargs)

    @property
    def is_deferred(self) -> bool:
        """Whether the model takes a rank or an axis from its inputs.

        Its module then compiles for each value of those, and its outputs are only as declared.
        """
        return self._native.is_deferred()

    def specialize(self, inputs: Mapping[str, object], /) -> Graph:
        """Make a graph in which copies of these arrays replace the inputs that they are for."""
        return Graph(self._native.specialize(lend(inputs)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as `.tfx` or `.onnx`, or as `.tfir` with a `.safetensors` file beside it.

        If this fails, an existing file is left as it was. A `.tfir` never replaces the weights of
        something else, and `.onnx` warns if it leaves out what an import presumed.
        """
        if warning := self._native.save(as_path(path)):
            warnings.warn(warning, RuntimeWarning, stacklevel=2)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self._native.to_bytes(),)

    def __repr__(self) -> str:
        return f"<tenfuse.Graph {signature(self.inputs, self.outputs)}>"


def _unpickle(tfx: bytes) -> Graph:
    """Pickles name this function, so its place and its arguments cannot change."""
    return load(tfx)


def load(
    source: Source,
    revision: str | None = None,
    *,
    own_weights: bool = False,
    operators: Mapping[str, Callable[..., Any]] | None = None,
) -> Graph:
    """Open an `.onnx`, `.pt2` or `.tfx` file or its bytes, a `.tfir` file, or an `onnx.ModelProto`.

    Only a path can bring external data with it. A `.tfx` file may hold native code: trust it as
    you would a program.

    Args:
        source: The model. "hf:OWNER/REPO/PATH" names a file on the Hugging Face Hub.
        revision: The branch, tag or commit of such a file.
        own_weights: Read the weights into memory. Otherwise they are mapped, and once their file
            has been written over, whatever still needs it raises `FileError`.
        operators: A function for each ONNX operator that is named, such as "my.domain::Op". It is
            traced for each node, on the inputs by position and the attributes by keyword, and
            returns a tensor or a tuple of them. An input that is left out is None.
    """
    given = normalize(source)
    if revision is not None and not (isinstance(revision, str) and isinstance(given, str)):
        raise InputError(f"a revision must be a str, for a model on the hub, not {revision!r}")
    custom = Operators(operators)
    try:
        return Graph(_native.Graph(given, revision, bool(own_weights), custom.native))
    except Error as error:
        if custom.raised is None:
            raise
        if not isinstance(custom.raised, Exception):
            raise custom.raised from None
        raise error from custom.raised


def normalize(source: Source) -> str | bytes:
    """Reduce a source to one of the two forms that the extension module takes."""
    if isinstance(source, (str, os.PathLike)):
        return os.fsdecode(source)
    if isinstance(source, (bytes, bytearray, memoryview)):
        return bytes(source)
    if any(cls.__module__.partition(".")[0] == "torch" for cls in type(source).__mro__):
        raise InputError(
            f"a model must be a path or bytes, not PyTorch's {kind(source)}; pass the module to "
            "`tenfuse.from_torch`, or save its exported program with `torch.export.save`"
        )
    # Whoever has a ModelProto has imported onnx, which is not a dependency.
    if not isinstance(source, getattr(sys.modules.get("onnx"), "ModelProto", ())):
        raise InputError(f"a model must be a path, bytes or an onnx.ModelProto, not {kind(source)}")
    try:
        return bytes(source.SerializeToString())
    except Exception as error:  # The class depends on the version of protobuf.
        raise InputError(
            f"the model cannot be serialised ({error}); "
            "if it is over 2 GB, save it with external data and give its path"
        ) from error


def as_path(path: object) -> str:
    """Check that an argument is a path."""
    if not isinstance(path, (str, os.PathLike)):
        raise InputError(f"a path must be a str or a path object, not {kind(path)}")
    return os.fsdecode(path)


def ports(described: list[_native._Described]) -> tuple[Port, ...]:
    """Convert the extension module's description of some ports."""
    return tuple(
        Port(name=name, dtype=DTYPES[dtype], shape=tuple(shape), optional=optional)
        for name, dtype, shape, optional in described
    )


def signature(inputs: tuple[Port, ...], outputs: tuple[Port, ...]) -> str:
    """Spell the ports of a model on one line."""
    return " -> ".join("(" + ", ".join(map(_spelled, side)) + ")" for side in (inputs, outputs))


def _spelled(port: Port) -> str:
    name = "".join(it if it.isprintable() else repr(it)[1:-1] for it in port.name)
    return f"{name}: {port.dtype}{list(port.shape)}"
