"""Operators that make tensors, or move their elements by a pattern."""

import numpy as np
from onnx import helper, numpy_helper

from .. import draws
from ..node import ANY_RANK, Node, Trait, hint
from ..scope import code
from ..values import F32, I32, I64, Dim, Size, product, require

MOVES = Trait.EXACT | Trait.TOTAL
RANKED = ANY_RANK[1:]


@hint("Shape Size", MOVES)
def measure(n: Node) -> None:
    n.take(0, None)


@hint("Constant", Trait.EXACT)
def constant(n: Node) -> None:
    dtype, shape = n.any_type(n.schema.types["T"]), tuple(size.most for size in n.shape())
    elements = np.array(draws.usual(dtype).make(n.scope.draft.generator, 0, shape), dtype)
    forms = {
        "value": numpy_helper.from_array(elements),
        "value_float": 1.5,
        "value_floats": elements.astype(F32).ravel().tolist(),
        "value_int": -2,
        "value_ints": elements.astype(I64).ravel().tolist(),
    }
    if dtype == F32 and shape:
        places = np.flatnonzero(elements > 1)
        parts = [numpy_helper.from_array(x, "s") for x in (elements.ravel()[places], places)]
        forms["sparse_value"] = helper.make_sparse_tensor(parts[0], parts[1], shape)
    name = n.dice.choice([name for name in forms if name in n.schema.attributes])
    n.attributes[name] = forms[name]
    # ONNX Runtime makes an initializer of it, and cannot give a sparse one as an output.
    n.results = [n.scope.add("Identity", *n.emit())]


@hint("ConstantOfShape", Trait.EXACT)
def constant_of_shape(n: Node) -> None:
    n.integers("input", n.shape())
    if n.dice.chance(0.8):
        dtype = n.any_type(n.schema.types["T2"])
        n.set(
            "value", numpy_helper.from_array(np.array([n.dice.choice([0, 1, 2.5])]).astype(dtype))
        )


@hint("Range", Trait.DYADIC)
def range_(n: Node) -> None:
    n.types["T"] = dtype = n.dtype(0)
    if dtype.kind == "f" and n.dice.chance(0.6):
        n.fit(0, [], draws.eighths(-2, 2))
        n.fit(1, [], draws.eighths(-3, 3))
        n.fit(2, [], draws.among(-0.75, -0.25, 0.5, 1, 1.5))
        return
    step = n.dice.choice([1, 1, 1, 2, 3, -1, -2])
    ends = [n.dice.choice([Dim.of(0), Dim.of(-2), n.dim()]), n.dim() + n.dice.choice([0, 0, 3])]
    n.integers("start", ends[step < 0])
    n.integers("limit", ends[step > 0])
    n.integers("delta", step if n.dice.chance(0.9) else n.dim(1))


@hint("EyeLike", MOVES)
def eye(n: Node) -> None:
    n.take(0, [2])
    if n.dice.chance(0.5):
        n.set("dtype", code(n.any_type(n.schema.types["T2"])))


@hint("Trilu", MOVES)
def triangle(n: Node) -> None:
    n.take(0, ANY_RANK[2:])
    if n.gives(1):
        diagonal = n.dim() * n.dice.choice([1, -1]) + n.dice.choice([0, -1])
        n.integers("k", diagonal if n.dice.chance(0.8) else [diagonal])


@hint("Reshape", MOVES)
def reshape(n: Node) -> None:
    dice, x = n.dice, n.take(0, None)
    if x.rank is None:
        n.integers("shape", dice.choice([[-1], [1, -1]]))
        return
    factors: list[Dim] = []
    for size in x.shape:
        part = dice.choice([k for k in [1, 2, 3] if all(each % k == 0 for each in size.each)])
        factors += [size] if part == 1 else [size // part, Dim.of(part)]
    factors += [Dim.of(1)] * dice.choice([0, 0, 1])
    if dice.chance(0.3):
        dice.shuffle(factors)
    sizes: list[Dim] = []
    for factor in factors:
        sizes.append(sizes.pop() * factor if sizes and dice.chance(0.4) else factor)
    if not n.set("allowzero", int(dice.chance(0.3)), 0):
        for axis, old in enumerate(x.shape[: len(sizes)]):
            sizes[axis] = Dim.of(0) if sizes[axis] == old and dice.chance(0.4) else sizes[axis]
    if sizes and dice.chance(0.4):
        sizes[dice.randrange(len(sizes))] = Dim.of(-1)
        # Beside a size of 0, a -1 could be any size.
        require(not n.get("allowzero") or 0 not in product(sizes).each)
    n.integers("shape", sizes)


@hint("Flatten", MOVES)
def flatten(n: Node) -> None:
    rank = len(n.take(0).shape)
    n.set("axis", n.signed(n.dice.randint(0, rank), rank), 1)


@hint("Squeeze", MOVES)
def squeeze(n: Node) -> None:
    shape = [Dim.of(1) if n.dice.chance(0.4) else size for size in n.shape()]
    x = n.take(0, where=lambda x: n.dice.chance(0.3) or Dim.of(1) in x.shape, otherwise=shape)
    if n.dice.chance(0.75):
        ones = [axis for axis, size in enumerate(x.shape) if size == Dim.of(1)]
        axes = n.dice.some(ones, least=n.dice.chance(0.9))
        axes += axes[:1] * n.dice.chance(0.05)
        n.integers("axes", [n.signed(axis, len(x.shape)) for axis in axes], is_axes=True)


@hint("Unsqueeze", MOVES)
def unsqueeze(n: Node) -> None:
    count = n.dice.choice([0, 1, 1, 1, 1, 2, 2])
    rank = len(n.take(0, range(5)).shape) + count
    axes = [n.signed(axis, rank) for axis in n.dice.sample(range(rank), count)]
    is_scalar = count == 1 and n.version >= 13 and n.dice.chance(0.1)
    n.integers("axes", axes[0] if is_scalar else axes, is_axes=True)


@hint("Transpose", MOVES)
def transpose(n: Node) -> None:
    rank = n.take(0, None).rank
    if rank and n.dice.chance(0.8):
        n.set("perm", n.dice.sample(range(rank), rank))


@hint("Expand", MOVES)
def expand(n: Node) -> None:
    n.integers("shape", n.beside(n.take(0).shape, grows=True))


@hint("Tile", MOVES)
def tile(n: Node) -> None:
    n.integers("repeats", [n.dice.choice([Dim.of(1), Dim.of(2), n.dim()]) for _ in n.take(0).shape])


@hint("Concat", MOVES)
def concat(n: Node) -> None:
    count = n.dice.randint(1, 4)
    first = n.dice.randrange(count)
    shape = n.take(first, RANKED).shape
    axis = n.axis(len(shape))
    for index in [index for index in range(count) if index != first]:
        size = shape[axis] if n.dice.chance(0.3) else n.dim()
        n.fit(index, [*shape[:axis], size, *shape[axis + 1 :]])


def parts(n: Node, size: Dim, count: int) -> list[Dim]:
    """Sizes that add up to this one, of which one at most varies."""
    cuts = sorted(n.dice.randint(0, size.least) for _ in range(count - 1))
    lengths = [Dim.of(end - start) for start, end in zip([0, *cuts], cuts, strict=False)]
    lengths.insert(n.dice.randrange(count), size - max(cuts, default=0))
    return lengths


@hint("Split", MOVES)
def split(n: Node) -> None:
    count = n.dice.randint(1, 3)
    shape = n.take(0, RANKED, otherwise=[size * count for size in n.shape(range(1, 4))]).shape
    size = shape[n.axis(len(shape), 0)]
    if n.dice.chance(0.5):
        n.integers("split", parts(n, size, count))
    else:
        n.set("num_outputs", count)
    n.emit([True] * count)


@hint("DynamicSlice Slice", MOVES)
def slice_(n: Node) -> None:
    dice, shape = n.dice, n.take(0, RANKED).shape
    has_axes = dice.chance(0.7)
    axes = dice.some(range(len(shape)), 1) if has_axes else range(dice.randint(1, len(shape)))
    is_old = "starts" in n.schema.attributes
    n.types["Tind"] = dtype = I64 if is_old else n.dtype(1)
    far = int(np.iinfo(dice.choice([dtype, I32])).max)

    def bound(name: str, size: Dim, is_low: bool) -> Size:
        is_low ^= dice.chance(0.1)
        if dice.chance(0.25):
            return dice.choice([0, 0, -far - 1, -far]) if is_low else far
        if dice.chance(0.35):
            return n.size(name, dice.choice([size, size - 1, size // 2, size * -1, n.dim()]))
        return dice.choice([0, 1, 1, 2, -2, -3, -7] if is_low else [-1, -1, 1, 2, 3, 4, 7])

    has_steps = n.gives(4)
    steps = [dice.choice([1, 1, 2, 3, -1, -1, -2, far]) if has_steps else 1 for _ in axes]
    for name, is_start in [("starts", True), ("ends", False)]:
        pairs = zip(axes, steps, strict=True)
        n.integers(name, [bound(name, shape[at], is_start == (step > 0)) for at, step in pairs])
    if has_axes:
        n.integers("axes", [n.signed(axis, len(shape)) for axis in axes], is_axes=True)
    if has_steps:
        n.integers("steps", [n.dim(1) if x == 2 and dice.chance(0.3) else x for x in steps])


@hint("Pad", MOVES)
def pad(n: Node) -> None:
    dice, x = n.dice, n.take(0, RANKED)
    n.set("mode", dice.choice(["constant", "constant", "reflect", "edge", "wrap"]), "constant")
    axes = list(range(len(x.shape)))
    if n.gives(3):
        axes = dice.some(axes, 1)
        n.integers("axes", [n.signed(axis, len(x.shape)) for axis in axes], is_axes=True)
    amounts: list[Size] = [0, 0, 0, 1, 1, 2, 3, -1, n.size("pads", n.dim())]
    pads = [Dim.of(dice.choice(amounts)) for _ in axes * 2]
    for at, axis in enumerate(axes):
        # Nothing says what it is to crop more than there is.
        cropped = pads[at].map(min, 0) + pads[at + len(axes)].map(min, 0)
        require((x.shape[axis] + cropped).least >= 0)
    n.integers("pads", pads)
    n.set("value", dice.choice([0.0, 1.5]), 0.0)
    n.maybe(2, dice.choice([[], [], [1]]))


@hint("CenterCropPad", MOVES)
def center(n: Node) -> None:
    axes = list(range(rank := len(n.take(0, RANKED).shape)))
    if n.dice.chance(0.5):
        axes = n.set("axes", [n.signed(axis, rank) for axis in n.dice.some(axes, 1)])
    n.integers("shape", [n.dim() for _ in axes])


@hint("Crop", MOVES)
def crop(n: Node) -> None:
    n.take(0, [4], otherwise=[n.dim(), n.dim(), n.dim(3), n.dim(3)])
    n.set("border", [n.dice.randrange(2) for _ in range(4)])
    if n.dice.chance(0.5):
        n.set("scale", [n.dice.randint(1, 2) for _ in range(2)])
    else:
        n.attributes.pop("scale", None)


@hint("DepthToSpace SpaceToDepth", MOVES)
def blocks(n: Node) -> None:
    side = n.get("blocksize")
    factors = [1, side * side, 1, 1] if n.name == "DepthToSpace" else [1, 1, side, side]
    n.take(
        0,
        [4],
        lambda x: (
            product(x.shape) == product(s // k * k for s, k in zip(x.shape, factors, strict=True))
        ),
        [n.dim() * factor for factor in factors],
    )
