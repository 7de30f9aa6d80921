"""The public API is what `api.txt` lists. Run this file to rewrite that.

A release may add lines, and optional parameters after the others. Any other change breaks users.
"""

import enum
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import tenfuse

LISTING = Path(__file__).with_name("api.txt")
# What a class's own line shows, and what Python writes for dataclasses and named tuples.
IMPLIED = (
    "init|new|post_init|repr|reduce|replace|annotate_func|[gs]etstate|getnewargs|(set|del)attr"
)


def parameters(function: Any) -> str:
    given = inspect.signature(function).parameters.values()
    bare = [it.replace(annotation=it.empty) for it in given if it.name != "self"]
    return re.sub(r"<([\w.]+): \d+>", r"\1", str(inspect.Signature(bare)))


def members(name: str, kind: type) -> Iterator[str]:
    """What the class itself declares. Its line names the classes that it inherits from."""
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{it.name} = {it.value}" for it in kind)
        return
    found = set(getattr(kind, "__dataclass_fields__", ()))
    for base in reversed(kind.__mro__):
        if base is kind or base.__name__.startswith("_"):
            found |= set(vars(base))
    for member in sorted(found):
        function = getattr(kind, member, None)
        if inspect.isfunction(function) and re.fullmatch(r"[^_].*|__.*__", member):
            if not re.fullmatch(f"__({IMPLIED})__", member):
                yield f"{name}.{member}{parameters(function)}"
        elif not member.startswith("_"):
            yield f"{name}.{member}"


def describe(name: str, item: Any) -> Iterator[str]:
    if isinstance(item, ModuleType):
        public = getattr(item, "__all__", [it for it in vars(item) if not it.startswith("_")])
        for member in sorted(public):
            yield from describe(f"{name}.{member}", getattr(item, member))
    elif isinstance(item, type):
        bases = [it.__name__ for it in item.__mro__[1:-1] if not it.__name__.startswith("_")]
        start = getattr(item, "__init__", None)
        is_own = inspect.isfunction(start) and not issubclass(item, enum.Enum)
        # A class that wraps a native object is made only by the package.
        shown = parameters(start) if is_own and "native" not in parameters(start) else ""
        yield f"class {name}{shown}" + (f": {', '.join(bases)}" if bases else "")
        yield from members(name, item)
    else:
        yield name + (parameters(item) if callable(item) else "")


def listing() -> str:
    return "".join(f"{line}\n" for line in describe("tenfuse", tenfuse)).replace("tenfuse.", "")


def test_the_api_is_the_listed_one() -> None:
    assert listing() == LISTING.read_text()


if __name__ == "__main__":
    LISTING.write_text(listing())
