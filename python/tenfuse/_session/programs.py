"""The modules that a session runs: one for the whole model, and others for some of its outputs."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from .. import _native
from .._errors import FileError, InputError, OutOfMemoryError
from .._graph import Graph
from .._module import Module, compile_options

# Each packs the weights for itself, so few are made.
_MOST_PARTS = 8


def standalone(
    graph: Graph, target: str, threads: int | None, level: int | None, tune: bool
) -> Module:
    """Compile a module whose calls do not depend on the model's files."""
    options = compile_options(target, threads, level, tune=tune).outlive_files()
    return Module(graph._native.compile(options), graph, (target, threads))


class Programs:
    """A whole module, and the parts of it that calls have asked for."""

    def __init__(self, whole: Module, level: int | None, tune: bool = False) -> None:
        self.whole, self.tune = whole, tune
        self._level = level
        # Replaced and never changed, so that calls read it without the lock.
        self._modules = {frozenset(port.name for port in whole.outputs): whole._native}
        self._compiling = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Programs, (self.whole, self._level)

    def on(self, target: str, tune: bool) -> Programs:
        """The same model on another target."""
        graph, threads = Graph(self.whole._native.graph()), self.whole._place[1]
        return Programs(standalone(graph, target, threads, self._level, tune), self._level, tune)

    def giving(self, names: Iterable[str]) -> _native.Module:
        """A module with these outputs, and if possible no others."""
        wanted = frozenset(names)
        if wanted not in self._modules and len(self._modules) <= _MOST_PARTS:
            with self._compiling:
                if wanted not in self._modules and len(self._modules) <= _MOST_PARTS:
                    self._modules = {**self._modules, wanted: self._compile(wanted)}
        modules = self._modules
        if wanted not in modules:
            wanted = min((outputs for outputs in modules if outputs > wanted), key=len)
        return modules[wanted]

    def release_memory(self) -> None:
        for module in self._modules.values():
            module.release_memory()

    def _compile(self, names: frozenset[str]) -> _native.Module:
        try:
            part = Graph(self.whole._native.graph().with_outputs(list(names)))
            threads = self.whole._place[1]
            return standalone(part, self.whole.device, threads, self._level, self.tune)._native
        except (FileError, InputError, OutOfMemoryError):
            # The whole module still works if the files have changed, if saved options name a node
            # that the part lacks, or if there is no room for more weights.
            return self.whole._native
