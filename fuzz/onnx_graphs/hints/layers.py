"""Products, normalisations, losses, attention and recurrent layers."""

import numpy as np

from .. import draws
from ..node import ANY_RANK, Node, Trait, hint
from ..values import BOOL, F64, Dim, Size, Value
from .shapes import RANKED

SUMS, PRODUCT = Trait.SUMS, Trait.DYADIC | Trait.SUMS
CHANNELLED = ANY_RANK[2:]


def right_factor(n: Node, left: Value) -> list[Dim]:
    *outer, depth = left.shape
    return [depth] if n.dice.chance(0.1) else [*n.beside(outer[:-1], grows=True), depth, n.dim()]


@hint("MatMul", PRODUCT)
def matmul(n: Node) -> None:
    n.fit(1, right_factor(n, n.take(0, RANKED)))


@hint("Gemm", PRODUCT)
def gemm(n: Node) -> None:
    (rows, depth), columns = n.take(0, [2]).shape[:: -1 if n.get("transA") else 1], n.dim()
    n.fit(1, [columns, depth] if n.get("transB") else [depth, columns])
    n.maybe(2, n.beside([rows, columns]))


@hint("Einsum", SUMS)
def einsum(n: Node) -> None:
    dice, shape = n.dice, n.take(0, range(5)).shape
    batch = shape[: dice.randint(0, len(shape))] if dice.chance(0.3) else []
    dots = "..." if batch or dice.chance(0.05) else ""
    sizes: dict[str, Dim] = {}
    term = ""
    for letter, size in zip(dice.sample("abcdE", 5), shape[len(batch) :], strict=False):
        equal = [known for known in sizes if sizes[known] == size]
        term += equal[0] if equal and dice.chance(0.3) else letter
        sizes[term[-1]] = size
    terms = [dots + term]
    for index in range(1, dice.choice([1, 2, 2, 2, 3])):
        sizes[dice.choice("xyZ") if index == 1 else "w"] = n.dim()
        letters = dice.some(sizes)[:3]
        own = [Dim.of(1) if dice.chance(0.05) else sizes[letter] for letter in letters]
        n.fit(index, [size if dice.chance(0.8) else Dim.of(1) for size in batch] + own)
        terms.append(dots + "".join(letters))
    equation = dice.choice([",", ", "]).join(terms)
    if dice.chance(0.8):
        equation += "->" + dots + "".join(dice.some(x for x in sizes if x in equation))
    n.set("equation", equation)


@hint("Det", SUMS)
def determinant(n: Node) -> None:
    side = n.dim().map(min, 4)
    n.fit(0, [*n.shape(range(3)), side, side])
    n.roundings = 64


@hint("LogSoftmax Softmax LpNormalization", SUMS)
@hint("Hardmax", Trait.EXACT | Trait.JUMPS)
def along_axis(n: Node) -> None:
    is_old = n.version < 13 and n.name != "LpNormalization"
    n.axis(len(n.take(0, RANKED).shape), 1 if is_old else -1)


@hint("LRN", SUMS)
def local_response(n: Node) -> None:
    n.take(0, [3, 4, 4, 4, 5])


@hint("MeanVarianceNormalization", SUMS)
def mean_variance(n: Node) -> None:
    rank = len(n.take(0, [4] if n.version < 9 else RANKED).shape)
    if rank != 4 or n.dice.chance(0.5):
        n.set("axes", [n.signed(axis, rank) for axis in n.dice.some(range(rank), 1)])


@hint("BatchNormalization", SUMS)
def batch_norm(n: Node) -> None:
    x = n.take(0, RANKED)
    shape = x.shape
    is_spatial = n.set("spatial", int(n.dice.chance(0.7)), 1)
    sizes: list[Size] = [*(shape[1:2] if is_spatial else shape[1:])] or [1]
    # In training, ONNX Runtime overwrites the statistics, so nothing else may read them.
    for index, draw in enumerate([None, None, draws.eighths(-3, 3), draws.eighths(0.25, 3)], 1):
        n.fit(index, sizes, draw)
    trains = bool(n.set("training_mode", int(n.dice.chance(0.3)), 0))
    if trains:
        # It becomes `x * k + (bias - mean * k)`, whose terms are large where the variance is small.
        others = (0, *range(2, len(shape)))
        variance = min(
            np.var(each, others, F64).min(initial=1) if each.size else 1 for each in x.data
        )
        n.roundings += x.scale * n.operands[1].scale / np.sqrt(variance + n.get("epsilon", 1e-5))
    n.emit([True, trains, trains])


@hint("InstanceNormalization", SUMS)
def instance_norm(n: Node) -> None:
    channels = n.take(0, ANY_RANK[3:]).shape[1]
    n.fit(1, [channels])
    n.fit(2, [channels])


@hint("GroupNormalization", SUMS | Trait.SINGLE)
def group_norm(n: Node) -> None:
    groups = n.set("num_groups", n.dice.randint(1, 3))
    shape = [n.dim(), n.dim() * groups, *n.shape(range(3))]
    x = n.take(0, CHANNELLED, lambda x: x.shape[1] // groups * groups == x.shape[1], shape)
    for index in [1, 2]:
        n.fit(index, [groups if n.version < 21 else x.shape[1]])
    # The operator's function takes the variance as a difference of two means, which cancel.
    rows = [each.reshape(len(each) * groups, -1) for each in x.data if each.size]
    variance = min((np.var(each, 1, F64).min() for each in rows), default=1)
    n.roundings += x.scale**2 / (variance + n.get("epsilon", 1e-5))


@hint("LayerNormalization RMSNormalization SimplifiedLayerNormalization", SUMS | Trait.SINGLE)
def layer_norm(n: Node) -> None:
    x = n.take(0, RANKED)
    axis = n.axis(len(x.shape), -1)
    if n.dice.chance(0.8):
        n.types["V"] = x.dtype
    for index in [1, 2]:
        n.maybe(index, x.shape[axis:] if n.dice.chance(0.7) else n.beside(x.shape))


@hint("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", SUMS)
def loss(n: Node) -> None:
    batch, classes, *rest = n.take(0, CHANNELLED).shape
    ignored = n.set("ignore_index", n.dice.choice([-1, 0, 1])) if n.dice.chance(0.5) else 0
    n.fit(1, [batch, *rest], draws.integers(min(ignored, 0), classes))
    n.maybe(2, [classes], draws.eighths(0.25, 2))


@hint("RotaryEmbedding", SUMS)
def rotary(n: Node) -> None:
    dice, batch, length = n.dice, n.dim(), n.dim()
    heads, half = dice.randint(1, 3), dice.randint(1, 4)
    is_flat = dice.chance(0.5)
    n.fit(0, [batch, length, heads * half * 2] if is_flat else [batch, heads, length, half * 2])
    if is_flat or dice.chance(0.3):
        n.set("num_heads", heads)
    half = n.set("rotary_embedding_dim", 2 * dice.randint(0, half), 0) // 2 or half
    rows = length + n.dim(1)
    has_positions = n.maybe(3, [batch, length], draws.integers(0, rows))
    for index in [1, 2]:
        n.fit(index, [rows, half] if has_positions else [batch, length, half])


@hint("Attention", SUMS | Trait.SINGLE)
def attention(n: Node) -> None:
    dice, batch, queries, keys = n.dice, n.dim(), n.dim(), n.dim()
    shared, depth, width = dice.randint(1, 2), n.dim(1), n.dim(1)
    heads, is_flat = shared * dice.randint(1, 2), dice.chance(0.5)
    n.types["T1"] = n.types["T2"] = dtype = n.dtype(0)
    layouts = [(heads, queries, depth), (shared, keys, depth), (shared, keys, width)]
    for index, (count, length, size) in enumerate(layouts):
        n.fit(index, [batch, length, size * count] if is_flat else [batch, count, length, size])
    if is_flat:
        n.set("q_num_heads", heads)
        n.set("kv_num_heads", shared)
    has_past = dice.chance(0.4)
    if has_past:
        past = n.dim()
        n.fit(4, [batch, shared, past, depth])
        n.fit(5, [batch, shared, past, width])
        keys += past
    elif dice.chance(0.5):
        n.maybe(6, [batch], draws.integers(0, keys + 1))
    n.types["U"] = dice.choice([dtype, BOOL])
    outer = [size if dice.chance(0.5) else Dim.of(1) for size in (batch, Dim.of(heads))]
    n.maybe(3, [*outer[dice.randint(0, 2) :], queries, keys])
    has_present = has_past or dice.chance(0.2)
    n.emit([True, has_present, has_present, dice.chance(0.3)])


@hint("LinearAttention", SUMS)
def linear_attention(n: Node) -> None:
    dice, batch, length = n.dice, n.dim(), n.dim().map(min, 5)
    shared, depth, width = n.set("kv_num_heads", dice.randint(1, 2)), n.dim(1), n.dim(1)
    heads, rule = (
        n.set("q_num_heads", shared * dice.randint(1, 2)),
        n.get("update_rule", "gated_delta"),
    )
    n.fit(0, [batch, length, depth * heads])
    n.fit(1, [batch, length, depth * shared], draws.eighths(-0.5, 0.5))
    n.fit(2, [batch, length, width * shared])
    n.maybe(3, [batch, shared, depth, width])
    if "gated" in rule:
        n.fit(4, [batch, length, dice.choice([depth, Dim.of(1)]) * shared], draws.eighths(-2, 0))
    if "delta" in rule:
        n.fit(5, [batch, length, dice.choice([1, shared])], draws.eighths(0, 1))


#: The activations of recurrent layers, and how many parameters each has.
ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["LeakyRelu", "Elu"], 1),
    **dict.fromkeys(["Affine", "ScaledTanh", "HardSigmoid"], 2),
}


@hint("GRU LSTM RNN", SUMS | Trait.COMPOUNDS)
def recurrent(n: Node) -> None:
    dice, (length, batch, width) = n.dice, n.take(0, [3]).shape
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[n.name]
    ways, size = (
        1 + (n.get("direction") == "bidirectional"),
        n.set("hidden_size", dice.randint(1, 4)),
    )
    state: list[Size] = [ways, batch, size]
    if n.set("layout", int(dice.chance(0.1)), 0):
        length, batch, state = batch, length, [length, ways, size]
    small, n.roundings = draws.eighths(-0.75, 0.75), 16
    n.fit(1, [ways, gates * size, width], small)
    n.fit(2, [ways, gates * size, size], small)
    n.maybe(3, [ways, 2 * gates * size], small)
    n.maybe(4, [batch], draws.integers(0, length + 1))
    n.maybe(5, state)
    n.maybe(6, state)
    n.maybe(7, [ways, 3 * size], small)
    if dice.chance(0.4):
        names = n.set("activations", dice.choices(list(ACTIVATIONS), k=functions * ways))
        for at, name in enumerate(["activation_alpha", "activation_beta"]):
            if values := [dice.choice([0.25, 0.5]) for x in names if ACTIVATIONS[x] > at]:
                n.set(name, values)
