"""Integer products, int8 models and 4-bit decoding."""

from __future__ import annotations

import json
import time
from pathlib import Path

import torch

import tenfuse

from .measure import Bench, write_tensors
from .models import models
from .results import BERT, RESNET, Found

# Two sound ways of rounding pick another token only at a near tie.
LEAST_AGREEMENT = 0.75


def integer_product(bench: Bench) -> Found:
    size, random = 48 if bench.rehearsal else 4096, torch.Generator().manual_seed(0)
    a = torch.randint(256, (size, size), generator=random, dtype=torch.uint8).to(bench.device)
    b = torch.randint(-128, 128, (size, size), generator=random, dtype=torch.int8)
    weight = tenfuse.nn.Parameter(b.numpy())
    graph = tenfuse.trace(
        lambda a: tenfuse.ops.matmul_integer(a, weight), a=tenfuse.Spec((size, size), "uint8")
    )
    y, us = bench.on_device(tenfuse.compile(graph, "cuda"), {"a": a})
    # No sum comes near 2^53, so those in f64 are exact.
    is_exact = torch.equal(y.double(), a.double() @ b.to(bench.device).double())
    yield "matmul int8", {"right": is_exact, "us": us, "tera_ops": 2e-6 * size**3 / us}


def int8_models(bench: Bench) -> Found:
    """A value that rounds the other way spreads, so the GPU must lose about as much as the CPU."""
    for name in (BERT, RESNET):
        model = models(bench.rehearsal)[name]()
        inputs, calibration = model.inputs, [model.inputs] if name == RESNET else None
        graph = tenfuse.quantize(bench.graph(model), "int8", calibration, progress=False)
        gpu, cpu = tenfuse.compile(graph, "cuda"), tenfuse.compile(graph, "cpu")
        exact = bench.module(model)(*bench.upload(inputs.values())).cpu()
        error, allowed = (
            float((torch.from_numpy(module.run(inputs)["y"]) - exact).norm() / exact.norm())
            for module in (gpu, cpu)
        )
        us = bench.wall_time(lambda: gpu.run(inputs))  # noqa: B023
        yield f"{name} int8", {"right": error <= 2 * allowed + 1e-4, "error": error, "us": us}


def write_llama(folder: Path, tiny: bool) -> None:
    """Seeded weights in the shape of SmolLM2-135M. The head is not tied, or it would only echo."""
    layers, heads, shared, hidden, tokens = (1, 2, 1, 128, 96) if tiny else (30, 9, 3, 1536, 49152)
    width, random = 64 * heads, torch.Generator().manual_seed(0)
    config = {
        "model_type": "llama",
        "vocab_size": tokens,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    }
    vocabulary = {f"t{token}": token for token in range(tokens)}
    tokenizer = {"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
    folder.mkdir()
    for name, contents in (("config", config), ("tokenizer", tokenizer)):
        (folder / f"{name}.json").write_text(json.dumps(contents))

    matrices = {"model.embed_tokens": (tokens, width), "lm_head": (tokens, width)}
    norms = ["model.norm"]
    for layer in (f"model.layers.{number}" for number in range(layers)):
        for part in "qkvo":
            matrices[f"{layer}.self_attn.{part}_proj"] = (
                64 * shared if part in "kv" else width,
                width,
            )
        for part in ("gate", "up", "down"):
            matrices[f"{layer}.mlp.{part}_proj"] = (
                (width, hidden) if part == "down" else (hidden, width)
            )
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    weights = {name: torch.ones(width) for name in norms}
    for name, shape in matrices.items():
        # As in a trained model, each layer only adds a little to the embedding.
        scale = 1 if "embed" in name else 0.5 * shape[1] ** -0.5
        weights[name] = torch.randn(shape, generator=random) * scale
    stored = {f"{name}.weight": x.bfloat16() for name, x in weights.items()}
    write_tensors(folder / "model.safetensors", stored)


def decoding(bench: Bench) -> Found:
    folder, prompt = bench.folder / "llama", list(range(3, 11))
    count, compared = (8, 8) if bench.rehearsal else (256, 32)
    write_llama(folder, bench.rehearsal)
    gpu, cpu = (tenfuse.Generator(folder, "int4", x, progress=False) for x in ("cuda", "cpu"))
    tokens = gpu.complete(prompt, count, 0)[0].tokens
    # The CPU follows the GPU's text, so that one other choice does not change all the rest.
    choices = (cpu.complete(prompt + tokens[:at], 1, 0)[0].tokens[0] for at in range(compared))
    share = sum(choice == token for choice, token in zip(choices, tokens)) / compared
    start = time.perf_counter()
    again = gpu.complete(prompt, count, 0)[0].tokens
    rate = len(again) / (time.perf_counter() - start)
    right = share >= LEAST_AGREEMENT and len(again) == count
    yield "4-bit decoding", {"right": right, "share_as_on_cpu": share, "tokens_per_second": rate}
