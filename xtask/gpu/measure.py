"""Checks the models against PyTorch, and times both sides in the same way.

This is a process of its own, so that it can be ended on time: `python -m gpu.measure STAGE ...`.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.fx

import tenfuse

from .jobs import TENFUSE
from .models import DTYPES, Model, models
from .results import WHOLE_CALL, Record

# The largest error allowed, as a share of the largest expected value.
TOLERANCES = {torch.float16: 4e-3, torch.float32: 2e-4}
# How long `tenfuse profile` runs a model before the call that it records.
WARM_UP_SECONDS = 0.04


# Tensor files, without the safetensors and numpy packages


def write_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    names = {dtype: name.upper() for name, dtype in DTYPES.items()}
    header, end = {}, 0
    for name, x in tensors.items():
        start, end = end, end + x.nbytes
        header[name] = {"dtype": names[x.dtype], "shape": x.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for x in tensors.values():
            file.write(ctypes.string_at(x.data_ptr(), x.nbytes))


def read_tensor(path: Path, name: str) -> torch.Tensor:
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, end = entry["data_offsets"]
        file.seek(start, os.SEEK_CUR)
        data = bytearray(file.read(end - start))
    return torch.frombuffer(data, dtype=DTYPES[entry["dtype"].lower()]).reshape(entry["shape"])


def agreement(
    got: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerance: float = 2e-4
) -> Record:
    """The largest error of some tensors, each as a share of its largest expected value."""
    errors = []
    for ours, theirs in zip(got, expected):
        if ours.shape != theirs.shape:
            raise RuntimeError(f"a result has the shape {ours.shape}, and not {theirs.shape}")
        ours, theirs = (x.detach().cpu().float() for x in (ours, theirs))
        errors.append(
            float(((ours - theirs).abs().max() / theirs.abs().max()).nan_to_num(1e30, 1e30))
        )
    return {"error": max(errors), "right": max(errors) <= tolerance}


class Bench:
    """Times one model after another, in microseconds."""

    def __init__(self, rehearsal: bool, folder: Path, findings: Path) -> None:
        self.device = "cpu" if rehearsal else "cuda"
        self.rehearsal = rehearsal
        self.folder = folder
        self.findings = findings
        # The calls that a time on the device is the median of.
        self.samples = 1 if rehearsal else 5
        # How long whole calls are repeated.
        self.seconds = 0 if rehearsal else 1
        # On both sides f32 means f32, and products of f16 are summed in f32.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cudnn.benchmark = True
        torch.set_grad_enabled(False)

    def upload(self, inputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return [x.to(self.device) for x in inputs]

    def found(self, name: str, record: Record) -> None:
        """Appends a finding to the file at once, since the process may be ended."""
        with self.findings.open("a") as file:
            print(json.dumps([name, record]), file=file)

    def module(self, model: Model) -> torch.fx.GraphModule:
        return torch.fx.GraphModule(model.weights, model.graph).to(self.device)

    def write(self, model: Model) -> Path:
        write_tensors(self.folder / "model.safetensors", model.weights)
        path = self.folder / "model.tfir"
        path.write_text("\n".join(model.lines) + "\n")
        return path

    def graph(self, model: Model) -> tenfuse.Graph:
        return tenfuse.load(self.write(model), own_weights=True)

    def tensor(self, array: Any) -> torch.Tensor:
        """An output that is on the GPU, as PyTorch's."""
        if not self.rehearsal:
            return torch.from_dlpack(array)
        memory = bytearray(array.numpy().tobytes())
        return torch.frombuffer(memory, dtype=getattr(torch, array.dtype.name)).reshape(array.shape)

    def on_device(
        self, module: tenfuse.Module, inputs: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, float]:
        """The output and the time of a whole call, whose tensors stay on the GPU."""
        us = self.wall_time(lambda: module.run(inputs, device_outputs=True))
        return self.tensor(module.run(inputs, device_outputs=True)["y"]), us

    def wall_time(self, whole_call: Callable[[], object]) -> float:
        """As `tenfuse bench` does: two calls to warm up, and the median of those that follow."""
        whole_call()
        whole_call()
        times: list[float] = []
        start = time.perf_counter()
        while not times or time.perf_counter() - start < self.seconds:
            before = time.perf_counter()
            whole_call()
            times.append((time.perf_counter() - before) * 1e6)
        return statistics.median(times)

    def launch_time(
        self, function: Callable[..., torch.Tensor], inputs: list[torch.Tensor]
    ) -> float:
        """One whole call, of which the launch on an idle device is timed between two events."""
        resident = self.upload(inputs)
        if self.rehearsal:
            return self.wall_time(lambda: function(*resident))
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # PyTorch creates an event when it is first recorded, which must not be timed.
        start.record()
        end.record()
        torch.cuda.synchronize()
        start.record()
        output = function(*resident)
        end.record()
        torch.cuda.synchronize()
        output.cpu()
        return float(start.elapsed_time(end)) * 1e3

    def device_time(
        self, function: Callable[..., torch.Tensor], inputs: list[torch.Tensor]
    ) -> float:
        """As `tenfuse profile` does: whole calls to warm up, and one more that is recorded."""
        start = time.perf_counter()
        while time.perf_counter() - start < WARM_UP_SECONDS:
            self.launch_time(function, inputs)
        self.launch_time(function, inputs)
        return statistics.median(self.launch_time(function, inputs) for _ in range(self.samples))

    def copy_bandwidth(self) -> Iterator[Record]:
        """Bytes read and written each second, timed as the kernels are."""
        source = torch.ones(1 << (10 if self.rehearsal else 26))
        copy = torch.empty_like(source, device=self.device).copy_
        yield {"bytes_per_second": 2e6 * int(source.nbytes) / self.device_time(copy, [source])}

    def pytorch(self, name: str, model: Model, compiled: bool) -> tuple[float, torch.Tensor]:
        module = self.module(model)
        if compiled:
            torch.compiler.reset()
            backend = "aot_eager" if self.rehearsal else "inductor"
            # Like tenfuse, this mode replays a CUDA graph.
            mode = "reduce-overhead" if name in WHOLE_CALL and not self.rehearsal else None
            module = torch.compile(module, backend=backend, mode=mode, fullgraph=True)

        def whole_call() -> torch.Tensor:
            return module(*self.upload(model.inputs.values())).cpu()

        answer = whole_call()
        if name in WHOLE_CALL:
            return self.wall_time(whole_call), answer
        return self.device_time(module, list(model.inputs.values())), answer

    def command(self, command: str, *options: str | Path) -> str:
        words: list[str | Path] = [*TENFUSE, command, self.folder / "model.tfir"]
        words += ["--target", "cuda", "--inputs", self.folder / "inputs.safetensors", *options]
        ran = subprocess.run(words, capture_output=True, text=True, check=False)
        if ran.returncode != 0:
            raise RuntimeError(f"tenfuse {command}: {ran.stderr.strip()[-2000:]}")
        return ran.stdout

    def against_eager(self, name: str) -> Iterator[Record]:
        model = models(self.rehearsal)[name]()
        eager, expected = self.pytorch(name, model, compiled=False)
        yield {"eager_us": eager}

        self.write(model)
        write_tensors(self.folder / "inputs.safetensors", model.inputs)
        self.command("run", "--output", self.folder / "outputs.safetensors")
        got = read_tensor(self.folder / "outputs.safetensors", "y")
        if got.dtype != expected.dtype:
            raise RuntimeError(f"the output is {got.dtype}")
        yield agreement([got], [expected], TOLERANCES[expected.dtype])

        if name in WHOLE_CALL:
            whole = json.loads(self.command("bench", "--json", "--seconds", str(self.seconds)))
            yield {"tenfuse_us": whole["median_ms"] * 1e3, "bench": whole}
            yield {"kernels": self.kernels()}
        else:
            runs = [self.kernels() for _ in range(self.samples)]
            total = statistics.median(sum(row["total_us"] for row in rows) for rows in runs)
            # The least that must move, however many kernels it took.
            tensors = [*model.inputs.values(), *model.weights.values(), expected]
            yield {"tenfuse_us": total, "bytes": sum(x.nbytes for x in tensors), "kernels": runs[0]}

    def kernels(self) -> list[Record]:
        rows = json.loads(self.command("profile", "--format", "json"))["rows"]
        return [row for row in rows if row["kind"] == "kernel"]

    def compiled(self, name: str) -> Iterator[Record]:
        model = models(self.rehearsal)[name]()
        yield {"compiled_us": self.pytorch(name, model, compiled=True)[0]}

    def run(self, stage: str) -> None:
        measure = self.against_eager if stage == "eager" else self.compiled
        cases = {"copy": self.copy_bandwidth()} if stage == "eager" else {}
        # There may not be time to compile them all, and the goals are about the whole models.
        first = WHOLE_CALL if stage == "compiled" else ()
        cases.update({name: measure(name) for name in (*first, *models(self.rehearsal))})
        for name, records in cases.items():
            try:
                for record in records:
                    self.found(name, record)
            except Exception as error:  # The other models can still be measured.
                self.found(name, {f"{stage}_failure": f"{type(error).__name__}: {error}"[:2000]})


def start(stages: Sequence[str]) -> tuple[str, Bench]:
    """Reads the command line of a process that runs one of these stages."""
    parser = argparse.ArgumentParser()
    parser.add_argument("stage", choices=stages)
    parser.add_argument("folder", type=Path, help="for the models' files")
    parser.add_argument("findings", type=Path, help="the file to append to")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    print(f"PyTorch {torch.__version__}", flush=True)
    return options.stage, Bench(options.rehearse, options.folder, options.findings)


def main() -> None:
    stage, bench = start(["eager", "compiled"])
    bench.run(stage)


if __name__ == "__main__":
    main()
