"""What a decoding step asks of the driver."""

import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from language import write_llama
from numpy.testing import assert_allclose
from other_library import counted

import tenfuse
from tenfuse import Spec, ops

LAYERS, WIDTH, DEPTH = 2, 320, 32
CACHES = [f"{part}{layer}" for layer in range(LAYERS) for part in "kv"]


def decoder(weights):
    """Layers as Llama has them, with weights that are large enough to be merged."""
    draw = np.random.default_rng(0).standard_normal

    def linear(x):
        matrix = draw((WIDTH, WIDTH)) / WIDTH**0.5
        stored = matrix.astype(ml_dtypes.bfloat16 if weights == "bf16" else np.float32)
        return ops.linear(x, ops.cast(tenfuse.nn.Parameter(stored), "float32"))

    def layers(x, **past):
        outputs = {}
        for layer in range(LAYERS):
            normed, names = ops.rms_norm(x, (WIDTH,)), CACHES[2 * layer :][:2]
            parts = (linear(normed) for _ in "qkv")
            cache = tuple(past[name] for name in names)
            mixed, cache = ops.multi_head_attention(
                *parts, WIDTH // DEPTH, is_causal=True, past=cache, rotary_base=1e4
            )
            outputs |= {f"new_{name}": value for name, value in zip(names, cache, strict=True)}
            x = x + linear(mixed)
            normed = ops.rms_norm(x, (WIDTH,))
            x = x + linear(ops.silu(linear(normed)) * linear(normed))
        return outputs | {"y": x}

    caches = dict.fromkeys(CACHES, Spec(("batch", WIDTH // DEPTH, "past", DEPTH), "float32"))
    graph = tenfuse.trace(layers, x=Spec(("batch", "new", WIDTH), "float32"), **caches)
    return tenfuse.quantize(graph, weights, progress=False) if weights == "int4" else graph


@pytest.mark.parametrize(("weights", "batch"), [("f32", 1), ("bf16", 3), ("int4", 1)])
def test_a_step_is_one_graph_with_few_kernels(weights, batch):
    graph, draw = decoder(weights), np.random.default_rng(1).standard_normal
    pairs = {f"new_{name}": name for name in CACHES}
    gpu, cpu = (tenfuse.compile(graph, target).carry(pairs) for target in ("cuda", "cpu"))
    # The mask's length passes a multiple of every vector's and every block's.
    first = {name: draw((batch, WIDTH // DEPTH, 250, DEPTH), np.float32) for name in CACHES}
    steps = []
    for step in range(10):
        inputs = {"x": draw((batch, 1, WIDTH), np.float32)} | (first if step == 0 else {})
        with counted() as counts:
            y = gpu.run(inputs)["y"]
        steps.append(counts)
        assert_allclose(y, cpu.run(inputs)["y"], atol=0.1 if weights == "int4" else 1e-4)
    for counts in steps[3:]:
        assert (counts["replays"], counts["launches"], counts["graphs"]) == (1, 0, 0)
        assert counts["to_host"] == y.nbytes
        assert counts["kernels"] <= 5 * LAYERS + 1
    # The arena moves once, as the mask outgrows it. The lengths themselves change no node.
    assert sum((counts["updates"], counts["waits"]) != (0, 1) for counts in steps[3:]) <= 1


def test_generating_brings_only_the_token_to_the_host(tmp_path):
    gpu, cpu = (tenfuse.Generator(write_llama(tmp_path), target=x) for x in ("cuda", "cpu"))
    settings = {"max_tokens": 6, "temperature": 0.8, "top_p": 0.9, "seed": 3}
    pieces = gpu.stream("hi", **settings)
    text = "".join(next(pieces) for _ in range(4))
    with counted() as counts:
        text += next(pieces)
    assert (counts["replays"], counts["launches"], counts["waits"]) == (1, 0, 1)
    assert counts["to_host"] == 8
    assert text == cpu.generate("hi", **settings)[:5]


def test_a_chain_reads_nothing_through_the_read_only_cache(tmp_path):
    """That cache could miss what the launch has written, and the simulator has none."""
    decoder("f32").save(tmp_path / "decoder.tfx")
    command = [
        sys.executable,
        "-m",
        "tenfuse",
        "compile",
        tmp_path / "decoder.tfx",
        "--emit",
        "ptx",
    ]
    functions = subprocess.check_output(command, text=True).split(".entry ")[1:]
    chains = [code for code in functions if "_chain" in code.partition("(")[0]]
    assert any("ld.global.nc.v4" in code for code in functions)
    assert len(chains) >= 4
    # The table of sizes, whose words have 64 bits, is the one thing that may be read so.
    assert not any(re.search(r"ld\.global\.nc\.(v\d\.)?(f32|b32)", code) for code in chains)


def test_a_chain_of_many_reductions_fits_a_block():
    weights = tenfuse.nn.Parameter(np.eye(288, dtype=np.float32))

    def pool(x, past):
        cache = ops.concat([past, x], 1)
        for _ in range(3):
            shares = ops.softmax(ops.sum(cache * x, 2), -1)
            x = ops.sum(cache * shares[:, :, None], 1, keepdim=True)
        return {"cache": cache, "y": ops.linear(x, weights)}

    graph = tenfuse.trace(pool, x=Spec(("b", 1, 288)), past=Spec(("b", "p", 288)))
    rows = np.random.default_rng(0).standard_normal((1, 4, 288), np.float32) / 8
    inputs = {"x": rows[:, :1], "past": rows[:, 1:]}
    gpu, cpu = (tenfuse.compile(graph, x).run(inputs)["y"] for x in ("cuda", "cpu"))
    assert_allclose(gpu, cpu, atol=1e-5)
