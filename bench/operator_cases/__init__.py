"""Two or three realistic uses of each operator, with a module for each family."""

from __future__ import annotations

from cases import Case

from . import control, elementwise, microsoft, movement, networks, quantized, reductions


def every() -> list[Case]:
    families = (control, elementwise, microsoft, movement, networks, quantized, reductions)
    return [case for family in families for case in family.cases()]
