"""Passing tensors to and from PyTorch on the GPU. In a rehearsal PyTorch's stay on the host."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tenfuse._torch.backend import backend as tenfuse_backend
from torch import nn

import tenfuse

from .measure import Bench, agreement
from .models import layer_norm
from .results import Found

# About 50 ms, which is far longer than it takes to queue the work that follows.
DELAY_CYCLES = 100_000_000
SHAPE = (64, 96)


@contextmanager
def side_stream(bench: Bench) -> Iterator[Any]:
    if bench.rehearsal:
        yield None
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        yield stream
    torch.cuda.synchronize()


def late(bench: Bench, values: torch.Tensor) -> torch.Tensor:
    """A copy that holds NaN for a while, so that a reader that does not wait for it is wrong."""
    ready = values.to(bench.device)
    copied = torch.full_like(ready, torch.nan)
    if not bench.rehearsal:
        torch.cuda._sleep(DELAY_CYCLES)
    return copied.copy_(ready)


def dlpack(bench: Bench) -> Found:
    model = layer_norm(*SHAPE)
    module, eager = tenfuse.compile(bench.graph(model), "cuda"), bench.module(model)
    [name] = model.inputs
    for case in ("its own stream", "PyTorch's stream"):
        got, expected = [], []
        with side_stream(bench) as stream:
            chosen = stream if case == "PyTorch's stream" else None
            # Later calls reuse memory, and neither allocate nor wait.
            for _ in range(4):
                x = y = late(bench, torch.randn(SHAPE))
                for _ in range(2):
                    y = module.run({name: y}, device_outputs=True, stream=chosen)["y"]
                got.append(bench.tensor(y).clone())
                expected.append(eager(eager(x)))
        yield f"DLPack, on {case}", agreement(got, expected)
    with side_stream(bench):
        x = late(bench, torch.randn(SHAPE))
        on_host = torch.from_numpy(module.run({name: x})["y"])
        yield "DLPack, to the host", agreement([on_host], [eager(x)])


def io_binding(bench: Bench) -> Found:
    model, path = layer_norm(*SHAPE), bench.folder / "model.onnx"
    bench.graph(model).save(path)
    session = tenfuse.InferenceSession(path, providers=["CUDAExecutionProvider"])
    [name], eager, got, expected = model.inputs, bench.module(model), [], []
    with side_stream(bench):
        for _ in range(3):
            x, binding = late(bench, torch.randn(SHAPE)), session.io_binding()
            y = torch.full_like(x, torch.nan)
            binding.bind_input(name, bench.device, 0, np.float32, SHAPE, x.data_ptr())
            binding.bind_output("y", bench.device, 0, np.float32, SHAPE, y.data_ptr())
            session.run_with_iobinding(binding)
            got.append(y.clone())
            expected.append(eager(x))
    yield "I/O binding", agreement(got, expected)


def backend(bench: Bench) -> Found:
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.GELU(), nn.AvgPool2d(2)]
    convolutional = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 7 * 7, 10))
    transformer = nn.TransformerEncoderLayer(64, 2, 128, 0.0, "gelu", batch_first=True)
    # PyTorch keeps its own attention on a GPU, so the transformer passes back and forth.
    cases = [
        ("convolutions", convolutional, (4, 3, 16, 16), {"fallback": False}),
        ("a transformer", transformer, (2, 24, 64), {}),
        ("frozen weights", copy.deepcopy(convolutional).eval(), (4, 3, 16, 16), {"freeze": True}),
    ]
    for name, eager, shape, options in cases:
        own = copy.deepcopy(eager.to(bench.device))
        compiled = torch.compile(own, backend=tenfuse_backend, options=options, fullgraph=True)
        got: list[torch.Tensor] = []
        expected: list[torch.Tensor] = []
        with side_stream(bench), torch.set_grad_enabled(eager.training):
            # The third call replays a graph.
            for _ in range(3):
                x = torch.randn(shape)
                for results, model, call in ((got, own, compiled), (expected, eager, eager)):
                    results.append(y := call(late(bench, x)))
                    if eager.training:
                        gradients = torch.autograd.grad(y.sin().sum(), list(model.parameters()))
                        results.append(torch.cat([each.flatten() for each in gradients]))
        yield f"torch.compile, {name}", agreement(got, expected, 1e-3)
