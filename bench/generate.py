"""Time what generating adds to each token of SmolLM2, and measure the memory of a long prompt.

The cost of sampling and detokenising is far below the noise in a token's time. So it is timed
alone, on a stand-in decoder that only looks up logits which the real one gave.
"""

from __future__ import annotations

import argparse
import math
import resource
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np
import tenfuse
from tenfuse import Generator, Spec, Var, ops

PROMPT = "Once upon a time, in a small village by the sea, there lived a fisherman who"
STEPS, ROWS, LONG = 128, 64, 4096
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-k 50, top-p 0.9, penalty": {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1},
    "all tokens": {"temperature": 1.0, "top_k": 0},
    "all tokens, top-p 0.9": {"temperature": 1.0, "top_k": 0, "top_p": 0.9},
}


def per_token(generator: Generator, **options: Any) -> float:
    """Microseconds. After the first call, the prompt is in the cache."""
    times = []
    for seed in range(6):
        start = time.perf_counter()
        [done] = generator.complete(PROMPT, STEPS, seed=seed, stop="never said", **options)
        times.append((time.perf_counter() - start) / len(done.tokens))
    return statistics.median(times[1:]) * 1e6


def stand_in(model: str, real: Generator) -> Generator:
    tokens = (real.encode(PROMPT) + real.complete(PROMPT, ROWS, 0.8, 0)[0].tokens)[-ROWS:]
    table = tenfuse.compile(real.graph).run({"input_ids": np.array([tokens])})["logits"][0]

    def step(input_ids: Var, past: Var) -> dict[str, Var]:
        logits = ops.embedding((input_ids[:, -1:] + past.shape[1]) % len(table), table)
        return {"logits": logits, "present": ops.concat([past, input_ids], 1)}

    rows = {"input_ids": Spec(("b", "n"), "int64"), "past": Spec(("b", "p"), "int64")}
    return Generator(model, graph=tenfuse.trace(step, **rows))


def long_prompt(model: str) -> None:
    generator = Generator(model)
    start = time.perf_counter()
    generator.generate((generator.encode(PROMPT) * LONG)[:LONG], 16)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    graph = generator.cached_graph
    weights = sum(math.prod(map(int, x.shape)) * x.dtype.itemsize for x in graph.weights) / 2**20
    pasts = [x for x in graph.inputs if x.name.startswith("past")]
    cache = sum(int(x.shape[1]) * int(x.shape[3]) * x.dtype.itemsize for x in pasts) * LONG / 2**20
    ratio = peak / (weights + cache)
    print(
        f"{LONG} tokens in {seconds:.1f} s: a peak of {peak:.0f} MiB, {ratio:.2f} "
        f"times the weights ({weights:.0f} MiB) and cache ({cache:.0f} MiB)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory", action="store_true", help="measure only the long prompt")
    arguments = parser.parse_args()
    if arguments.memory:
        return long_prompt(arguments.model)
    subprocess.run([sys.executable, __file__, arguments.model, "--memory"], check=True)
    real = Generator(arguments.model)
    whole = {"f32": per_token(real), "int4": per_token(Generator(arguments.model, "int4"))}
    print("a token takes", ", ".join(f"{x / 1000:.2f} ms in {name}" for name, x in whole.items()))
    lookup = stand_in(arguments.model, real)
    for name, options in SAMPLING.items():
        cost = per_token(lookup, **options)
        shares = ", ".join(f"{cost / x:.1%} of {kind}" for kind, x in whole.items())
        print(f"{name}: {cost:.0f} us, {shares}")


if __name__ == "__main__":
    main()
