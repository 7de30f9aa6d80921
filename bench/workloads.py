"""Time what is more than one call of a float model: int8, generation, training, own operators.

Each side does the same work on the same threads, they take turns, and their answers must agree.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
import tenfuse
import torch
import transformers
from huggingface_hub import hf_hub_download
from tenfuse import Spec, Var, nn, ops

import indexed
from common import ZOO, Tensors, read_npz, relative_error

THREADS = len(os.sched_getaffinity(0))
# Long enough for the other side's idle threads to stop spinning.
PAUSE_SECONDS = 0.15
TURN_SECONDS = 0.1

Work = Callable[[], object]
Contest = tuple[str, str, Work, Work]
"""The workload, the peer, and what tenfuse and the peer do."""


def session(path: object) -> Any:
    """Open a model in ONNX Runtime."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    return ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def require(holds: bool, complaint: str) -> None:
    """Stop, since the time of a wrong answer means nothing."""
    if not holds:
        raise SystemExit(complaint)


def int8() -> Iterator[Contest]:
    """MiniLM as published with dynamic quantisation."""
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    ours, theirs = tenfuse.compile(path, "cpu", THREADS), session(path)
    for case, label in [("b1s16", "16"), ("b1s128", "128"), ("b8s128", "8 × 128")]:
        inputs = read_npz(ZOO / "minilm" / f"{case}.inputs.npz")
        exact = read_npz(ZOO / "minilm" / f"{case}.expected.npz")
        allowed = relative_error(dict(zip(exact, theirs.run(None, inputs), strict=True)), exact)
        require(relative_error(ours.run(inputs), exact) <= 1.1 * allowed, "int8 is too far off")
        calls = partial(ours.run, inputs), partial(theirs.run, None, inputs)
        yield f"MiniLM-L6 in int8, {label} tokens", "ONNX Runtime", *calls


def generate(step: Callable[[Tensors], Tensors], prompt: Tensors, count: int) -> list[int]:
    """Continue a prompt greedily. `step` keeps the cache."""
    tokens: list[int] = []
    inputs, length = prompt, prompt["input_ids"].shape[1]
    while len(tokens) < count:
        tokens.append(int(step(inputs)["logits"][0, -1].argmax()))
        total = length + len(tokens)
        inputs = {
            "input_ids": np.array([tokens[-1:]]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.array([[total - 1]]),
        }
    return tokens


def generation() -> Iterator[Contest]:
    """A decoder, whose cache tenfuse carries and ONNX Runtime is handed back."""
    path = ZOO / "smollm" / "model.onnx"
    module, peer = tenfuse.compile(path, "cpu", THREADS), session(path)
    prompt = read_npz(ZOO / "smollm" / "prefill64.inputs.npz")
    names = [port.name for port in module.outputs]
    pairs = {name: name.replace("present", "past_key_values") for name in names[1:]}
    cache: Tensors = {}

    def step(inputs: Tensors) -> Tensors:
        outputs = dict(zip(names, peer.run(names, {**cache, **inputs}), strict=True))
        cache.update({past: outputs[present] for present, past in pairs.items()})
        return outputs

    def ours() -> list[int]:
        return generate(module.carry(pairs).run, prompt, 256)

    theirs = partial(generate, step, prompt, 256)
    require(ours() == theirs(), "the tokens differ")
    yield "SmolLM2-135M, 256 tokens after a prompt of 64", "ONNX Runtime", ours, theirs


def training() -> Iterator[Contest]:
    """AdamW on all of MiniLM, without dropout."""
    rng = np.random.default_rng(0)
    ids = rng.integers(1000, 20000, (8, 64))
    batch: Tensors = {"ids": ids, "target": rng.normal(0, 0.3, (8, 384)).astype(np.float32)}
    encoder = tenfuse.load(ZOO / "minilm" / "model.onnx")

    def loss(ids: Var, target: Var) -> Var:
        mask, types = ops.ones_like(ids), ops.zeros_like(ids)
        outputs = encoder(input_ids=ids, attention_mask=mask, token_type_ids=types)
        return ops.mse_loss(outputs["last_hidden_state"].mean(1), target)

    graph = tenfuse.trace(loss, ids=Spec(("b", "s"), "int64"), target=Spec(("b", 384), "float32"))
    trainer = tenfuse.Trainer(graph, tenfuse.optim.AdamW(lr=1e-4), target="cpu", threads=THREADS)
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(repository, add_pooling_layer=False).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def ours() -> float:
        return float(trainer.step(batch)["y"])

    def theirs() -> float:
        optimizer.zero_grad()
        hidden = model(torch.from_numpy(ids)).last_hidden_state
        error = torch.nn.functional.mse_loss(hidden.mean(1), torch.from_numpy(batch["target"]))
        error.backward()
        optimizer.step()
        return float(error.item())

    require(all(abs(ours() / theirs() - 1) < 1e-3 for _ in range(20)), "the losses differ")
    yield "A training step of MiniLM-L6, 8 × 64 tokens", "PyTorch", ours, theirs


def gelu() -> Iterator[Contest]:
    """An activation and its gradients, which fusion makes one pass over memory."""
    rng = np.random.default_rng(0)
    shapes = {"x": (4096, 3072), "b": (3072,), "v": (4096, 3072)}
    inputs = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    specs = {"x": Spec(("n", 3072), "float32"), "b": Spec((3072,), "float32")}
    graph = tenfuse.trace(lambda x, b: ops.gelu(x + b), **specs)
    module = tenfuse.compile(tenfuse.grad(graph, "y", ["x", "b"], cotangent="v"), "cpu", THREADS)
    x, b, v = (torch.tensor(inputs[name], requires_grad=name != "v") for name in shapes)

    def theirs() -> Tensors:
        dx, db = torch.autograd.grad(torch.nn.functional.gelu(x + b), (x, b), v)
        return {"dy_dx": dx.numpy(), "dy_db": db.numpy()}

    require(relative_error(module.run(inputs), theirs()) < 1e-4, "the gradients differ")
    ours = partial(module.run, inputs)
    yield "Bias and GELU, forward and backward, 4096 × 3072", "PyTorch", ours, theirs


def notation() -> Iterator[Contest]:
    """Operators written by index notation, beside the built-in ones and PyTorch."""
    rng = np.random.default_rng(0)

    def prepared(function: Callable[..., Var], x: Any, *weights: Any) -> Callable[[], Tensors]:
        spec = Spec(("n", *x.shape[1:]))
        graph = tenfuse.trace(lambda x: function(x, *map(nn.Parameter, weights)), x=spec)
        return partial(tenfuse.compile(graph, "cpu", THREADS).run, {"x": x})

    operators: list[tuple[str, Callable[..., Var], Callable[..., Var], list[Sequence[int]]]] = [
        ("A matmul, 512 × 1024 × 1024", indexed.matmul, ops.matmul, [(512, 1024), (1024, 1024)]),
        (
            "A 3 × 3 convolution, 8 × 64 × 56²",
            indexed.conv,
            ops.conv2d,
            [(8, 64, 56, 56), (64, 64, 3, 3)],
        ),
        ("A softmax, 4096 × 1024", indexed.softmax, lambda x: ops.softmax(x, -1), [(4096, 1024)]),
    ]
    for label, own, built_in, shapes in operators:
        operands = [rng.standard_normal(shape, np.float32) for shape in shapes]
        ours, theirs = prepared(own, *operands), prepared(built_in, *operands)
        require(relative_error(ours(), theirs()) < 1e-5, f"{label}: the answers differ")
        yield f"{label}, by index notation", "The built-in", ours, theirs

    grid = rng.standard_normal((2048, 2048), np.float32)
    ours, x = prepared(indexed.stencil, grid), torch.from_numpy(grid)

    def sliced() -> Tensors:
        y = x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]
        return {"y": y.numpy()}

    require(relative_error(ours(), sliced()) < 1e-6, "the stencils differ")
    yield "A five-point stencil, 2048², by index notation", "PyTorch", ours, sliced


def turn(work: Work) -> float:
    """The median milliseconds of as many runs as fill a turn."""
    time.sleep(PAUSE_SECONDS)
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times) * 1e3


def main() -> None:
    """Print a table."""
    turns = {int8: 15, generation: 3, training: 11, gelu: 11, notation: 11}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(each.__name__ for each in turns))
    names = parser.parse_args().names
    torch.set_num_threads(THREADS)
    print("| Workload | tenfuse, ms | Peer | Its ms | Ratio |\n|---|--:|---|--:|--:|")
    for contests in (each for each in turns if not names or each.__name__ in names):
        for label, peer, ours, theirs in contests():
            pairs = [(turn(ours), turn(theirs)) for _ in range(turns[contests])]
            own, other = (median(side) for side in zip(*pairs, strict=True))
            ratio = median(other / own for own, other in pairs)
            print(f"| {label} | {own:.1f} | {peer} | {other:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
