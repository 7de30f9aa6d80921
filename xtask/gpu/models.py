"""The models that are timed, each as text IR and as PyTorch code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.fx
from torch.nn import functional

from .results import BERT, RESNET

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "i64": torch.int64}


@dataclass(frozen=True)
class Value:
    """A value of a model, by its name in the text IR and its node in the PyTorch graph."""

    name: str
    node: torch.fx.Node


class Model:
    """Builds one model twice over: as text IR, and as straight-line PyTorch code."""

    def __init__(self, dtype: str = "f32") -> None:
        self.dtype = dtype
        self.lines = ["tfir 1"]
        self.graph = torch.fx.Graph()
        self.inputs: dict[str, torch.Tensor] = {}
        self.weights: dict[str, torch.Tensor] = {}
        self.random = torch.Generator().manual_seed(0)

    def define(self, text: str, node: Callable[[str], torch.fx.Node]) -> Value:
        name = f"v{len(self.lines)}"
        self.lines.append(f"%{name} = {text}")
        return Value(name, node(name))

    def normal(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.randn(shape, generator=self.random)

    def input(self, *shape: int) -> Value:
        value = self.define(f"input : {self.dtype}{list(shape)}", self.graph.placeholder)
        self.inputs[value.name] = self.normal(shape).to(DTYPES[self.dtype])
        return value

    def tokens(self, limit: int, *shape: int) -> Value:
        value = self.define(f"input : i64{list(shape)}", self.graph.placeholder)
        self.inputs[value.name] = torch.randint(limit, shape, generator=self.random)
        return value

    def weight(self, *shape: int, mean: float = 0.0, std: float = 0.05) -> Value:
        text = f"weight external : {self.dtype}{list(shape)}"
        value = self.define(text, partial(self.graph.create_node, "get_attr"))
        self.weights[value.name] = (self.normal(shape) * std + mean).to(DTYPES[self.dtype])
        return value

    def call(self, text: str, function: Callable[..., Any], *arguments: Any) -> Value:
        """Applies `function`. The IR is `text`, with one operation between each pair of `;`.

        In it, `{0}` is the first argument, and `{last}` is the result of the previous operation.
        """
        nodes = tuple(x.node if isinstance(x, Value) else x for x in arguments)
        names = [f"%{x.name}" if isinstance(x, Value) else x for x in arguments]
        node = self.graph.call_function(function, nodes)
        value = Value("", node)
        for operation in text.split("; "):
            value = self.define(operation.format(*names, last=f"%{value.name}"), lambda _: node)
        return value

    def add(self, a: Value, b: Value) -> Value:
        return self.call("add {0}, {1}", torch.add, a, b)

    def gelu(self, x: Value) -> Value:
        return self.call("gelu {0}", functional.gelu, x)

    def relu(self, x: Value) -> Value:
        return self.call("relu {0}", torch.relu, x)

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.call("reshape {0}, {1}", torch.reshape, x, list(shape))

    def swap_heads(self, x: Value) -> Value:
        return self.call("permute {0}, {1}", torch.permute, x, [0, 2, 1, 3])

    def linear(self, x: Value, inputs: int, outputs: int) -> Value:
        weight, bias = self.weight(outputs, inputs, std=inputs**-0.5), self.weight(outputs)
        text = "transpose {1}; matmul {0}, {last}; add {last}, {2}"
        return self.call(text, functional.linear, x, weight, bias)

    def layer_norm(self, x: Value, width: int) -> Value:
        scale, bias = self.weight(width, mean=1), self.weight(width)
        text = "layer_norm {0}, {2}, {3}, axes=[-1]"
        return self.call(text, functional.layer_norm, x, [width], scale, bias)

    def conv_norm(self, x: Value, inputs: int, outputs: int, size: int, stride: int = 1) -> Value:
        weight = self.weight(outputs, inputs, size, size, std=(inputs * size * size) ** -0.5)
        text = "conv {0}, {1}, strides={3}, before={4}, after={4}"
        x = self.call(text, torch.conv2d, x, weight, None, [stride] * 2, [size // 2] * 2)
        mean_variance_scale_bias = [self.weight(outputs, mean=mean) for mean in (0, 1, 1, 0)]
        text = "batch_norm {0}, {3}, {4}, {1}, {2}"
        return self.call(text, functional.batch_norm, x, *mean_variance_scale_bias)

    def output(self, value: Value) -> Model:
        self.lines.append(f"output y = %{value.name}")
        self.graph.output(value.node)
        return self


def bias_gelu(rows: int, width: int) -> Model:
    m = Model()
    return m.output(m.gelu(m.add(m.input(rows, width), m.weight(width))))


def layer_norm(rows: int, width: int) -> Model:
    m = Model()
    return m.output(m.layer_norm(m.input(rows, width), width))


def softmax(rows: int, width: int) -> Model:
    m = Model()
    return m.output(m.call("softmax {0}, axes=[{1}]", torch.softmax, m.input(rows, width), -1))


def matmul(dtype: str, size: int) -> Model:
    m = Model(dtype)
    a, b = m.input(size, size), m.input(size, size)
    return m.output(m.call("matmul {0}, {1}", torch.matmul, a, b))


def dense(dtype: str, rows: int, columns: int, depth: int, activates: bool) -> Model:
    m = Model(dtype)
    x = m.input(rows, depth)
    if activates:
        return m.output(m.gelu(m.linear(x, depth, columns)))
    return m.output(m.call("matmul {0}, {1}", torch.matmul, x, m.weight(depth, columns)))


def bert(layers: int, heads: int, length: int, vocabulary: int) -> Model:
    m = Model()
    return m.output(encode(m, layers, heads, length, vocabulary))


def bert_loss(layers: int, heads: int, length: int, vocabulary: int) -> Model:
    m = Model()
    wanted = m.input(1, length, heads * 64)
    y = encode(m, layers, heads, length, vocabulary)
    text = "sub {0}, {1}; mul {last}, {last}; mean {last}, [0, 1, 2]"
    return m.output(m.call(text, functional.mse_loss, y, wanted))


def encode(m: Model, layers: int, heads: int, length: int, vocabulary: int) -> Value:
    width = heads * 64
    tokens, table = m.tokens(vocabulary, 1, length), m.weight(vocabulary, width)
    x = m.call("take {1}, {0}, axis=0", functional.embedding, tokens, table)
    x = m.layer_norm(m.add(x, m.weight(length, width)), width)
    for _ in range(layers):
        flat = [m.linear(x, width, width) for _ in "qkv"]
        qkv = [m.swap_heads(m.reshape(each, 1, length, heads, 64)) for each in flat]
        text = "attention {0}, {1}, {2}, scale=0.125"
        context = m.swap_heads(m.call(text, functional.scaled_dot_product_attention, *qkv))
        mixed = m.linear(m.reshape(context, 1, length, width), width, width)
        x = m.layer_norm(m.add(x, mixed), width)
        hidden = m.gelu(m.linear(x, width, 4 * width))
        x = m.layer_norm(m.add(x, m.linear(hidden, 4 * width, width)), width)
    return x


def resnet(depths: Sequence[int], width: int, side: int) -> Model:
    m = Model()
    x = m.relu(m.conv_norm(m.input(1, 3, side, side), 3, width, 7, stride=2))
    pool = (
        "pad {0}, -inf, before=[0, 0, {3}, {3}], after=[0, 0, {3}, {3}]; "
        "window {last}, 2, {1}, stride={2}; window {last}, 3, {1}, stride={2}; "
        f"reduce {{last}}, max, [4, 5]; reshape {{last}}, {[1, width, side // 4, side // 4]}"
    )
    x, channels = m.call(pool, torch.max_pool2d, x, 3, 2, 1), width
    for stage, depth in enumerate(depths):
        narrow = width << stage
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            y = m.relu(m.conv_norm(x, channels, narrow, 1))
            y = m.relu(m.conv_norm(y, narrow, narrow, 3, stride))
            y = m.conv_norm(y, narrow, 4 * narrow, 1)
            if block == 0:
                x = m.conv_norm(x, channels, 4 * narrow, 1, stride)
            x, channels = m.relu(m.add(x, y)), 4 * narrow
    x = m.call("mean {0}, {1}", torch.mean, x, [2, 3])
    return m.output(m.linear(m.reshape(x, 1, channels), channels, 1000))


def models(tiny: bool) -> dict[str, Callable[[], Model]]:
    # A tensor of 256 MiB is several times any GPU's cache.
    rows, width, size = (8, 96, 48) if tiny else (16384, 4096, 4096)
    return {
        "bias+GELU": partial(bias_gelu, rows, width),
        "layer norm": partial(layer_norm, rows, width),
        "softmax": partial(softmax, rows, width),
        "matmul f32": partial(matmul, "f32", size),
        "matmul f16": partial(matmul, "f16", size),
        BERT: partial(bert, 1, 2, 16, 50) if tiny else partial(bert, 12, 12, 128, 30522),
        RESNET: partial(resnet, [1, 2], 8, 32) if tiny else partial(resnet, [3, 4, 6, 3], 64, 224),
    }
