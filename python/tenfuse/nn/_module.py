"""Trees of parameters."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from .. import _native
from .._arrays import Array, kind, lend
from .._errors import InputError
from .._var import DTypeLike, Parameter, type_name

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Module", "ModuleList", "Sequential", "Unmatched", "manual_seed"]


def manual_seed(seed: int) -> None:
    """Restart the initial values of the parameters that this thread makes. It starts at seed 0."""
    _native.manual_seed(seed % 2**64)


class Unmatched(NamedTuple):
    """The names that a module and a state dict do not share."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A function with parameters. A subclass sets attributes and defines `forward`.

    Attributes that are parameters or modules, or lists, tuples or dicts of them, belong to it and
    are named by their dotted paths.
    """

    forward: Callable[..., Any]
    """What a call computes, within a traced function."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "forward"):
            raise InputError(f"{kind(self)} has no forward method")
        label = re.sub(
            r"(?<=[A-Z]{2})(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z][a-z])", "_", kind(self)
        ).lower()
        return _native.within(label, members(self), lambda: self.forward(*args, **kwargs))

    def register_buffer(self, name: str, data: object, persistent: bool = True) -> None:
        """Set an attribute to state without a gradient. If it is not persistent it is not saved."""
        buffer = Parameter(data)
        buffer._parameter.role = "buffer" if persistent else "transient"
        setattr(self, name, buffer)

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module, named "", and all those within it."""
        return ((path, x) for path, x in _distinct(self) if isinstance(x, Module))

    def modules(self) -> Iterator[Module]:
        """This module and all those within it."""
        return (module for _, module in self.named_modules())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """The parameters, without the buffers. One that is tied comes under its first name only."""
        return ((p, x) for p, x in _distinct(self) if isinstance(x, Parameter) and not x.is_buffer)

    def parameters(self) -> Iterator[Parameter]:
        """The parameters, without the buffers."""
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Parameter]]:
        """The buffers."""
        return ((p, x) for p, x in _distinct(self) if isinstance(x, Parameter) and x.is_buffer)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Say whether training changes the parameters."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def state_dict(self) -> dict[str, Array]:
        """Copies of the values to save, under each of their names."""
        saved = ((path, x) for path, x in members(self) if x.role != "transient")
        return {path: Parameter._of(x).numpy() for path, x in saved}

    def load_state_dict(
        self, state: Mapping[str, object] | str | os.PathLike[str], strict: bool = True
    ) -> Unmatched:
        """Copy in a dict of arrays, or a `.safetensors`, `.safetensors.index.json` or `.npz` file.

        Values are converted to the parameters' own types, and a tied parameter needs only one of
        its names. If any is misshapen, or with `strict` missing or unexpected, the error lists them
        all and nothing changes.
        """
        source = os.fsdecode(state) if isinstance(state, (str, os.PathLike)) else lend(state)
        return Unmatched(*_native.load_state(members(self), source, bool(strict)))

    def to(self, dtype: DTypeLike) -> Self:
        """Convert the floating-point parameters and buffers, in place."""
        _native.convert(members(self), type_name(dtype))
        return self

    def _children(self) -> Iterable[tuple[object, object]]:
        return vars(self).items()

    def __repr__(self) -> str:
        count = sum(math.prod(map(int, x.shape)) for x in self.parameters())
        return f"<{kind(self)} with {count} parameters>"


def _walk(value: object, path: str, within: tuple[int, ...]) -> Iterator[tuple[str, object]]:
    """The modules and parameters in a value, under all their paths but those that go in circles."""
    if id(value) in within:
        return
    children: Iterable[tuple[object, object]] = ()
    if isinstance(value, (Module, Parameter)):
        yield path, value
    if isinstance(value, Module):
        children = value._children()
    elif isinstance(value, (list, tuple, dict)):
        children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        if isinstance(child, (Module, Parameter, list, tuple, dict)):
            yield from _walk(child, f"{path}.{key}" if path else str(key), (*within, id(value)))


def _distinct(module: Module) -> Iterable[tuple[str, object]]:
    first: dict[int, tuple[str, object]] = {}
    for path, value in _walk(module, "", ()):
        first.setdefault(id(value), (path, value))
    return first.values()


def members(root: object) -> _native._Members:
    """Every parameter and buffer, under each of its names."""
    return [(path, x._parameter) for path, x in _walk(root, "", ()) if isinstance(x, Parameter)]


class ModuleList(Module):
    """Modules that are named by their positions."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self._modules: dict[str, Module] = {}
        self.extend(modules)

    def append(self, module: Module) -> Self:
        """Add a module at the end."""
        self._put(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add modules at the end."""
        for module in list(modules):
            self.append(module)
        return self

    def _put(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise InputError(f"{kind(self)} holds modules, not {kind(module)}")
        self._modules[name] = module

    def _children(self) -> Iterable[tuple[object, object]]:
        others = (item for item in vars(self).items() if item[0] != "_modules")
        return [*self._modules.items(), *others]

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._modules.values())

    @overload
    def __getitem__(self, index: int) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> ModuleList: ...
    def __getitem__(self, index: int | slice) -> Module:
        if isinstance(index, int):
            return list(self)[index]
        return (Sequential() if isinstance(self, Sequential) else ModuleList()).extend(
            list(self)[index]
        )

    def __setitem__(self, index: int, module: Module) -> None:
        self._put(list(self._modules)[index], module)


class Sequential(ModuleList):
    """Modules that are applied in turn. They are named by their positions, or by a dict's keys."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        for entry in modules:
            named = entry if isinstance(entry, Mapping) else {str(len(self)): entry}
            for name, module in named.items():
                self._put(name, module)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
