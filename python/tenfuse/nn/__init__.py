"""Modules, whose parameters are named, laid out and initialised as in PyTorch.

None has a training switch: training mode is a pass over the traced graph.
"""

# ruff: noqa: F403
from .._var import Parameter as Parameter
from ._attention import *
from ._layers import *
from ._module import *
from ._recurrent import *
from ._stateless import *
