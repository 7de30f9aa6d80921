"""Operators on images: convolution, pooling, resizing and sampling."""

import numpy as np

from .. import draws
from ..node import Node, Trait, hint
from ..scope import code
from ..spelling import spell
from ..values import CALLS, F32, I64, Dim, Size, Value, product, require
from .shapes import RANKED

IMAGES = [3, 4, 5]


def image(n: Node, ranks: list[int] = IMAGES, groups: int = 1) -> Value:
    sizes = [n.dim() + n.dice.choice([0, 0, 2, 3]) for _ in n.shape(ranks)[2:]]
    divides = None if groups == 1 else lambda x: x.shape[1] // groups * groups == x.shape[1]
    return n.take(0, ranks, divides, [n.dim(), n.dim() * groups, *sizes])


def geometry(n: Node, sizes: list[Dim], is_pool: bool = False) -> tuple[list[int], list[Dim]]:
    """Chooses the window, and returns it with the size of the result under explicit padding."""
    dice, count = n.dice, len(sizes)
    window = [dice.choice([1, 2, 2, 3, 3, 4]) for _ in sizes]
    strides, dilations = (
        n.set(
            name,
            [dice.choice(choices) for _ in sizes] if dice.chance(odds) else [1] * count,
            [1] * count,
        )
        for name, choices, odds in [("strides", [1, 2, 2, 3], 0.5), ("dilations", [1, 2, 3], 0.3)]
    )
    modes = ["NOTSET"] * 5 + ["VALID", "SAME_UPPER", "SAME_LOWER"]
    pads = [0] * 2 * count
    if n.set("auto_pad", dice.choice(modes), "NOTSET") == "NOTSET" and dice.chance(0.7):
        pads = n.set("pads", [dice.randrange(x if is_pool else x + 1) for x in window * 2], pads)
    if is_pool or dice.chance(0.5):
        n.set("kernel_shape", window)
    reaches = [
        (window[at] - 1) * dilations[at] + 1 - pads[at] - pads[count + at] for at in range(count)
    ]
    return window, [(sizes[at] - reaches[at]) // strides[at] + 1 for at in range(count)]


def filters(n: Node) -> tuple[Value, list[Size], list[Dim]]:
    """The image of a convolution, the shape of its weights, and the size of its result."""
    groups = n.set("group", n.dice.choice([1, 1, 1, 2, 3]), 1)
    x = image(n, [4] if n.name == "DeformConv" else IMAGES, groups)
    window, sizes = geometry(n, x.shape[2:])
    outputs = n.dim() if n.dice.chance(0.2) else n.dice.choice([1, 1, 2, 3, 9])
    return x, [Dim.of(outputs) * groups, x.shape[1] // groups, *window], sizes


@hint("Conv", Trait.SUMS)
def conv(n: Node) -> None:
    _, weights, _ = filters(n)
    n.fit(1, weights)
    n.maybe(2, weights[:1])


@hint("ConvTranspose", Trait.SUMS)
def conv_transpose(n: Node) -> None:
    x, (outputs, _, *window), _ = filters(n)
    n.fit(1, [x.shape[1], Dim.of(outputs) // n.get("group", 1), *window])
    n.maybe(2, [outputs])
    strides, dilations = (n.get(name, [1] * len(window)) for name in ["strides", "dilations"])
    if n.dice.chance(0.4):
        n.set("output_padding", [n.dice.randrange(stride) for stride in strides])
    if n.dice.chance(0.25):
        axes = zip(x.shape[2:], window, strides, dilations, strict=True)
        full = [(size - 1) * s + (Dim.of(k) - 1) * d + 1 for size, k, s, d in axes]
        sizes = [max(size.least + n.dice.randint(-3, 1), 1) for size in full]
        n.set(
            "output_shape",
            sizes if n.dice.chance(0.8) else [x.shape[0].least, Dim.of(outputs).least, *sizes],
        )


@hint("DeformConv", Trait.SUMS)
def deform_conv(n: Node) -> None:
    x, weights, sizes = filters(n)
    n.fit(1, weights)
    groups = n.set("offset_group", n.dice.choice([1, n.get("group", 1)]), 1)
    taps = product(weights[2:]) * groups
    n.fit(2, [x.shape[0], taps * 2, *sizes], draws.eighths(-2, 2))
    n.maybe(3, weights[:1])
    n.maybe(4, [x.shape[0], taps, *sizes])


@hint("CausalConvWithState", Trait.SUMS)
def causal_conv(n: Node) -> None:
    (batch, channels, _), window = n.take(0, [3]).shape, n.dice.randint(1, 4)
    n.fit(1, [channels, 1, window])
    n.maybe(2, [channels])
    n.maybe(3, [batch, channels, window - 1])


@hint("AveragePool LpPool", Trait.SUMS)
def pool(n: Node) -> None:
    geometry(n, image(n).shape[2:], is_pool=True)


@hint("MaxPool", Trait.EXACT)
def max_pool(n: Node) -> None:
    has_indices = n.version >= 8 and n.dice.chance(0.4)
    n.traits |= Trait.JUMPS if has_indices else Trait.NONE
    pool(n)
    n.emit([True, has_indices])


@hint("GlobalAveragePool GlobalLpPool", Trait.SUMS)
@hint("GlobalMaxPool", Trait.EXACT)
def global_pool(n: Node) -> None:
    image(n)


@hint("MaxUnpool", Trait.EXACT)
def max_unpool(n: Node) -> None:
    shape = image(n).shape
    window, _ = geometry(n, shape[2:], is_pool=True)
    strides, pads = n.get("strides", [1] * len(window)), n.get("pads", [0] * 2 * len(window))
    full = shape[:2] + [
        (size - 1) * strides[at] + window[at] - pads[at] - pads[len(window) + at]
        for at, size in enumerate(shape[2:])
    ]
    if n.gives(2):
        full[2:] = [size + n.dice.randrange(2) for size in full[2:]]
        n.integers("output_shape", full)
    counts, room = product(shape), product(full)
    require((room - counts).least >= 0 and all(size.least >= 0 for size in full))
    each = [n.dice.sample(range(room.each[call]), counts.each[call]) for call in CALLS]
    n.fit(
        1, shape, draws.given(each[:1] * len(CALLS) if room.is_fixed and counts.is_fixed else each)
    )


@hint("Col2Im", Trait.DYADIC | Trait.SUMS)
def col_to_im(n: Node) -> None:
    sizes = [n.dim() + 2 for _ in range(n.dice.randint(1, 3))]
    window, counts = geometry(n, sizes)
    require(all(count.least > 0 for count in counts))
    n.fit(0, [n.dim(), product(window) * n.dim(), product(counts)])
    n.integers("image_shape", sizes)
    n.integers("block_shape", window)


@hint("ImageScaler")
def image_scaler(n: Node) -> None:
    channels = image(n, [4]).shape[1]
    n.set("bias", [n.dice.randint(-4, 4) / 2 for _ in range(channels.least)])


def _scales(n: Node, index: int, sizes: list[Dim], kept: int) -> None:
    dice = n.dice
    choices = [1, 1.5, 2, 2, 3, 1.3, 2.5] + (
        [] if n.name == "Upsample" else [0.5, 0.75, 0.6, 1 / 3]
    )
    each = [[1.0] * kept + [float(dice.choice(choices)) for _ in sizes[kept:]] for _ in CALLS]
    if "scales" in n.schema.attributes:
        n.set("scales", each[0])
    elif dice.chance(0.15) and all(size.least for size in sizes):
        wanted = sizes[:kept] + [
            size * dice.choice([1, 2]) + dice.choice([0, 0, 1]) for size in sizes[kept:]
        ]
        ends = [spell(n.scope, x, I64) for x in (wanted, sizes)]
        name = n.scope.add("Div", *(n.scope.add("Cast", x.name, to=code(F32)) for x in ends))
        data = [x.astype(F32) / y.astype(F32) for x, y in zip(*(x.data for x in ends), strict=True)]
        n.put(index, Value(name, F32, data))
    else:
        n.fit(index, [len(sizes)], draws.given(each if dice.chance(0.1) else each[:1] * len(CALLS)))


@hint("Resize Upsample", Trait.SUMS | Trait.SINGLE)
def resize(n: Node) -> None:
    dice, modes = n.dice, ["nearest", "linear", *(["cubic"] if n.version >= 11 else [])]
    mode = n.set("mode", dice.choice(modes), "nearest")
    shape = n.take(0, RANKED if mode == "nearest" else [2, 3, 4, 4, 5]).shape
    kept = dice.randint(0, len(shape)) if mode == "nearest" else 2 * (len(shape) > 3)
    n.roundings = 16
    if n.version < 11:
        _scales(n, 1, shape, kept)
        return
    if n.version >= 18 and dice.chance(0.4):
        axes = dice.some(range(kept, len(shape)), 1)
        n.set("axes", [n.signed(axis, len(shape)) for axis in axes])
        shape, kept = [shape[axis] for axis in axes], 0
    if mode == "nearest" or dice.chance(0.5):
        n.attributes.pop("antialias", None)
    if mode != "cubic" and not n.get("antialias"):
        n.attributes.pop("exclude_outside", None)
    if n.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        starts, ends = (
            [whole] * kept + [dice.choice(choices) for _ in shape[kept:]]
            for whole, choices in [(0.0, [0, 0.25, -0.25]), (1.0, [1, 0.75, 1.25])]
        )
        n.fit(1, [2 * len(shape)], draws.given([starts + ends] * len(CALLS)))
    elif n.version < 13:
        n.fit(1, [0], draws.among(0))
    if dice.chance(0.5):
        n.attributes.pop("keep_aspect_ratio_policy", None)
        _scales(n, 2, shape, kept)
        return
    # An empty axis has no scale for the others to follow.
    require(n.get("keep_aspect_ratio_policy", "stretch") == "stretch" or product(shape).least)
    if n.version < 13 or dice.chance(0.2):
        n.fit(2, [0], draws.among(0))
    n.integers(
        "sizes",
        shape[:kept] + [dice.choice([x * 2, x + 1, n.dim(1), n.dim(1)]) for x in shape[kept:]],
    )


@hint("GridSample", Trait.SUMS)
def grid_sample(n: Node) -> None:
    names = ["bilinear", "nearest", "bicubic"] if n.version < 20 else ["linear", "nearest", "cubic"]
    n.set("mode", n.dice.choice(names), names[0])
    shape = image(n, [4] if n.version < 20 else [4, 5]).shape
    n.types["T2"], n.roundings = n.types["T1"], 16
    n.fit(1, [shape[0], *(n.dim() for _ in shape[2:]), len(shape) - 2], draws.eighths(-2.5, 2.5))


@hint("AffineGrid", Trait.SUMS)
def affine_grid(n: Node) -> None:
    count = n.dice.choice([2, 3])
    theta = n.fit(0, [n.dim(), count, count + 1])
    n.integers("size", [theta.shape[0], *(n.dim() for _ in range(count + 1))])


@hint("RoiAlign", Trait.SUMS)
def roi_align(n: Node) -> None:
    (batch, _, *sizes), count, n.roundings = image(n, [4]).shape, n.dim(), 16
    # An empty image has no edge to sample, and ONNX Runtime reads beyond it.
    require(product(sizes).least)
    n.fit(1, [count, 4], draws.Draw(lambda rng, _, shape: np.sort(rng.integers(-8, 48, shape)) / 8))
    n.fit(2, [count], draws.integers(0, batch))


@hint("MaxRoiPool", Trait.EXACT)
def max_roi_pool(n: Node) -> None:
    batch = image(n, [4]).shape[0]
    require(batch.least)

    def regions(generator: np.random.Generator, _: int, shape: tuple[int, ...]) -> object:
        corners = np.sort(generator.integers(-8, 48, shape)) / 8
        corners[:, 0] = generator.integers(0, batch.least, shape[0])
        return corners

    n.fit(1, [n.dim(), 5], draws.Draw(regions))
