"""Embeds a data set with Ray Data actors, and checks the result against one process.

    pip install . 'ray[data]'
    python examples/ray_embed.py [--model MODEL] [--workers N] [--address CLUSTER]

The model is a text encoder whose first output is [batch, length, width]. The module travels to
each actor as a pickle, so the other machines need tenfuse but none of the model's files.
"""

from __future__ import annotations

import argparse
import os
import site
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import tenfuse

Batch = dict[str, np.ndarray[Any, Any]]

ROWS, BATCH, LENGTH = 256, 8, 12


class Embedder:
    """What each actor does: averages the encoder's output over the tokens."""

    def __init__(self, module: tenfuse.Module) -> None:
        self.module = module

    def __call__(self, batch: Batch) -> Batch:
        ids = batch["tokens"]
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        outputs = self.module.run({port.name: known[port.name] for port in self.module.inputs})
        return {
            "row": batch["row"],
            "embedding": outputs[self.module.outputs[0].name].mean(axis=1),
            "worker": np.full(len(ids), os.getpid()),
        }


def start_private_ray(cpus: int, home: str) -> None:
    """Start an instance that listens on loopback and talks to nobody."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name, this keeps Ray on loopback everywhere. Ray reads it when it is imported.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    # Even with reporting off, Ray asks the clouds' metadata servers unless this file is there.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    with patch.dict(os.environ, PYTHONUSERBASE=site.getuserbase(), HOME=home):
        ray.init("local", num_cpus=cpus, include_dashboard=False, object_store_memory=1 << 30)


def embed(module: tenfuse.Module, batches: list[Batch], workers: int) -> list[dict[str, Any]]:
    import ray

    ray.data.DataContext.get_current().wait_for_min_actors_s = 300
    data = ray.data.from_items(
        [{"row": r, "tokens": t} for x in batches for r, t in zip(x["row"], x["tokens"])],
        override_num_blocks=len(batches),
    )
    embedded = data.map_batches(
        Embedder,
        fn_constructor_args=(module,),
        batch_size=BATCH,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=1,
    )
    return sorted(embedded.take_all(), key=lambda row: row["row"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=Path(__file__).with_name("encoder.tfir"))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--address", help="a running cluster; the default is a private instance")
    arguments = parser.parse_args()

    module = tenfuse.compile(arguments.model, "cpu", threads=1)
    tokens = np.random.default_rng(0).integers(1000, size=(ROWS, LENGTH))
    batches = [{"row": rows, "tokens": tokens[rows]} for rows in np.arange(ROWS).reshape(-1, BATCH)]
    with tempfile.TemporaryDirectory() as home:
        if arguments.address is None:
            start_private_ray(arguments.workers + 1, home)
        import ray

        if arguments.address is not None:
            ray.init(arguments.address)
        try:
            rows = embed(module, batches, arguments.workers)
        finally:
            ray.shutdown()

    alone = np.concatenate([Embedder(module)(batch)["embedding"] for batch in batches])
    np.testing.assert_array_equal([row["embedding"] for row in rows], alone)
    workers = len({row["worker"] for row in rows})
    print(f"{workers} workers gave the same {len(rows)} embeddings as one process")


if __name__ == "__main__":
    main()
