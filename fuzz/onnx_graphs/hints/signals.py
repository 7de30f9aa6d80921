"""The Fourier operators, and the windows and filters that go with them."""

from .. import draws
from ..node import Node, Trait, hint
from ..scope import code
from ..values import F32, F64


def _output_type(n: Node) -> None:
    if n.dice.chance(0.4):
        n.set("output_datatype", code(n.any_type([F32, F64])))


@hint("BlackmanWindow HammingWindow HannWindow", Trait.SINGLE)
def window(n: Node) -> None:
    n.integers("size", n.dim() + n.dice.choice([0, 2, 8]))
    _output_type(n)
    n.roundings = 16


@hint("MelWeightMatrix", Trait.SINGLE)
def mel_weights(n: Node) -> None:
    n.integers("num_mel_bins", n.dim())
    n.integers("dft_length", n.dim() * 2 + n.dice.choice([8, 15, 32]))
    n.integers("sample_rate", n.dice.choice([8000, 16000]))
    n.fit(3, [], draws.among(0, 20, 310))
    n.fit(4, [], draws.among(2100, 3900))
    _output_type(n)


@hint("DFT", Trait.SUMS | Trait.SINGLE)
def dft(n: Node) -> None:
    dice = n.dice
    is_real = not n.get("inverse") if n.get("onesided") else dice.chance(0.5)
    shape = [*n.shape(range(2, 4)), 1 if is_real else 2]
    rank = len(n.take(0, range(3, 6), lambda x: x.shape[-1].each == (shape[-1],) * 3, shape).shape)
    if n.gives(1):
        n.integers("dft_length", n.dim(1))
    if dice.chance(0.7):
        n.integers("axis", n.signed(dice.randrange(rank - 1), rank), is_axes=True)
    # For most lengths, ONNX Runtime takes three transforms of twice the length or more.
    n.roundings = 128


@hint("STFT", Trait.SUMS | Trait.SINGLE)
def stft(n: Node) -> None:
    dice, frame = n.dice, n.dim(1) + n.dice.choice([0, 3])
    parts = dice.choice([[1], [1], []] if n.get("onesided", 1) else [[1], [2]])
    n.fit(0, [n.dim(), frame + n.dim() * 2, *parts])
    n.integers("frame_step", dice.randint(1, 3) if dice.chance(0.8) else n.dim(1))
    if not n.maybe(2, [frame]) or dice.chance(0.5):
        n.integers("frame_length", frame)
    n.roundings = 128
