"""Operations on traced tensors, named as in PyTorch.

An operand is a traced tensor, a parameter, an array, a number or a size. A shape holds numbers,
sizes, names of sizes or scalar tensors, or is itself an integer tensor.
"""

# ruff: noqa: F403
from ._control import *
from ._custom import *
from ._elementwise import *
from ._layers import *
from ._quantized import *
from ._random import *
from ._reduce import *
from ._sequence import *
from ._shape import *
from ._signal import *
from ._trigonometry import *
from ._vision import *
