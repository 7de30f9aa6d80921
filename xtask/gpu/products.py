"""cuBLASLt against tenfuse's own kernels, and a sweep of their tiles."""

from __future__ import annotations

import os
from unittest.mock import patch

import torch

import tenfuse

from .measure import Bench, agreement
from .models import dense
from .results import LARGE_PRODUCT, Found

# The rows, the columns and the depth. The first has so many tiles that only their speed counts. The
# others are BERT's and ResNet's, and show whether the default picks well.
SWEPT = [(4096, 4096, 2048), (128, 768, 768), (128, 768, 3072), (49, 512, 4608), (2048, 3072, 768)]


def library(bench: Bench) -> Found:
    """Each of these is large enough to go to the library by default."""
    rows, columns, depth = (40, 24, 2048) if bench.rehearsal else (4096, 4096, 4096)
    # With one multiprocessor, a product that is quick to simulate counts as large.
    simulated = {"CUDA_SIM_PROCESSORS": "1"}
    for dtype, activates in (("f16", False), ("f16", True), ("bf16", False)):
        model = dense(dtype, rows, columns, depth, activates)
        model.lines[1] = model.lines[1].replace(f"[{rows},", "[rows,")
        graph, inputs = (
            bench.graph(model),
            dict(zip(model.inputs, bench.upload(model.inputs.values()))),
        )
        runs = []
        for variables in ({}, {"TENFUSE_CUBLASLT": "off"}):
            with patch.dict(os.environ, {**simulated, **variables}):
                runs.append(bench.on_device(tenfuse.compile(graph, "cuda"), inputs))
        (got, us), (own, own_us) = runs
        exact = bench.module(model).float()(*(x.float() for x in inputs.values()))
        record = agreement([got, own], [exact] * 2, 4 * torch.finfo(got.dtype).eps)
        name = f"matmul {dtype}" + ", bias and GELU" * activates
        yield name, {**record, "us": us, "own_us": own_us}


def sweep(bench: Bench) -> Found:
    options = tenfuse.TuneOptions(seconds=1e6, cache=False)
    for at, shape in enumerate([(40, 24, 64)] if bench.rehearsal else SWEPT):
        for dtype in ("f32", "f16"):
            graph = bench.graph(dense(dtype, *shape, activates=False))
            [entry] = (tenfuse.compile(graph, "cuda", tune=options).tuning or {})["contractions"]
            times = {each["name"]: each["us"] for each in entry.get("candidates", [])}
            name = f"{dtype} {'x'.join(map(str, shape))}" if at else LARGE_PRODUCT.format(dtype)
            # A candidate that failed or gave another answer has no time.
            record = {"right": bool(times) and None not in times.values(), "candidates": times}
            kept = {key: entry[key] for key in ("chosen", "ratio", "error") if key in entry}
            yield name, {**record, "us": times.get("default"), **kept}
