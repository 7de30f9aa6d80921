"""Fine-tune SmolLM2-135M with low-rank adapters, here and in PEFT, from the same first values.

Each side runs in a process of its own, so that its peak memory is its own, and they take turns.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE, TOLERANCE = 2e-4, 1e-3
Step = Callable[[Any], float]


def pretrained() -> Any:
    import torch
    import transformers

    kind: Any = transformers.AutoModelForCausalLM
    return kind.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)


def prepare(folder: Path, args: argparse.Namespace) -> None:
    """Write the exported model, the first adapters, and batches of this project's manual."""
    import peft
    import torch
    import transformers

    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer("".join(page.read_text() for page in pages), verbose=False).input_ids
    batches = np.resize(tokens, (args.steps, args.batch, args.length))
    np.save(folder / "batches.npy", batches)
    model, ids = pretrained(), torch.from_numpy(batches[0])
    program = torch.export.export(model, (), {"input_ids": ids, "labels": ids.clone()})
    torch.export.save(program, folder / "model.pt2")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=args.targets)
    peft.get_peft_model(model, config).save_pretrained(str(folder / "adapter"))


def with_peft(folder: Path) -> Step:
    import peft
    import torch

    model = peft.PeftModel.from_pretrained(pretrained(), folder / "adapter", is_trainable=True)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=RATE)

    def step(ids: Any) -> float:
        loss = model(input_ids=torch.from_numpy(ids), labels=torch.from_numpy(ids)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return step


def with_tenfuse(folder: Path) -> Step:
    import tenfuse

    model = tenfuse.load_lora(folder / "model.pt2", folder / "adapter")
    specs = {port.name: tenfuse.Spec(port.shape, "int64") for port in model.inputs}
    graph = tenfuse.trace(lambda **inputs: model(**inputs)["loss"], **specs)
    trainer = tenfuse.Trainer(graph, tenfuse.optim.AdamW(lr=RATE), target="cpu")
    return lambda ids: float(trainer.step({"input_ids": ids, "labels": ids})["y"])


def serve(make: Callable[[Path], Step], folder: Path, pipe: Connection) -> None:
    """Answer each batch with its loss, its seconds and the peak MiB so far."""
    step = make(folder)
    while (ids := pipe.recv()) is not None:
        start = time.perf_counter()
        loss = step(ids)
        seconds = time.perf_counter() - start
        peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        pipe.send((loss, seconds, int(peak) / 1024))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("steps", 20), ("batch", 1), ("length", 256)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--targets", nargs="+", default=["q_proj", "v_proj"])
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        folder, pipes = Path(name), []
        prepare(folder, args)
        for make in (with_tenfuse, with_peft):
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(make, folder, theirs), daemon=True).start()
            theirs.close()
            pipes.append(ours)
        results: list[list[tuple[float, float, float]]] = [[], []]
        for ids in np.load(folder / "batches.npy"):
            for pipe, own in zip(pipes, results, strict=True):
                time.sleep(0.15)  # for the other side's idle threads to stop spinning
                pipe.send(ids)
                own.append(pipe.recv())
        for pipe in pipes:
            pipe.send(None)
    for side, own in zip(("tenfuse", "peft"), results, strict=True):
        seconds = median(step[1] for step in own)
        print(
            f"{side:8} {seconds:6.3f} s a step, {own[-1][2]:5.0f} MiB, last loss {own[-1][0]:.5f}"
        )
    pairs = list(zip(*results, strict=True))
    apart = max(abs(ours[0] - theirs[0]) for ours, theirs in pairs)
    lead = median(theirs[1] / ours[1] for ours, theirs in pairs)
    print(f"peft / tenfuse: {lead:.2f}; the losses are at most {apart:.1e} apart")
    return int(not apart <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
