#!/usr/bin/env python3
"""Test and time tenfuse on this machine's GPU, in under 8 minutes.

Needs PyTorch, and the `tenfuse` and `numeric` programs beside this file. Exits with 0 if every
answer is right, whatever the speed.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.fx
from torch.nn import functional

HERE = Path(__file__).resolve().parent
BANDWIDTH_GOAL = 0.85
DTYPES = {"f16": torch.float16, "f32": torch.float32, "i64": torch.int64}
# The largest error allowed, as a share of the largest expected value.
TOLERANCES = {torch.float16: 4e-3, torch.float32: 2e-4}

Record = dict[str, Any]


# Models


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


def bert(layers: int, heads: int, length: int, vocabulary: int) -> Model:
    m, width = Model(), heads * 64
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
    return m.output(x)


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


MEMORY_BOUND = ("bias+GELU", "layer norm", "softmax")
BERT, RESNET = WHOLE_CALL = ("BERT-base", "ResNet-50")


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


# Measuring. This runs in a child process, so that the parent can end it on time.


class Bench:
    """Times one model after another, in microseconds."""

    def __init__(self, rehearsal: bool, folder: Path) -> None:
        self.device = "cpu" if rehearsal else "cuda"
        self.rehearsal = rehearsal
        self.folder = folder
        # f32 means f32 on both sides.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        torch.set_grad_enabled(False)

    def wall_time(self, function: Callable[[], object]) -> float:
        times = []
        for _ in range(2 if self.rehearsal else 100):
            start = time.perf_counter()
            function()
            times.append((time.perf_counter() - start) * 1e6)
        return statistics.median(times)

    def device_time(self, function: Callable[[], object]) -> float:
        if self.rehearsal:
            return self.wall_time(function)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(40)]
        for event in events:
            function()
            event.record()
        torch.cuda.synchronize()
        milliseconds = [a.elapsed_time(b) for a, b in zip(events, events[1:])]
        return float(statistics.median(milliseconds)) * 1e3

    def copy_bandwidth(self) -> float:
        """Bytes read and written each second."""
        source = torch.ones(1 << (10 if self.rehearsal else 26), device=self.device)
        copy = partial(torch.empty_like(source).copy_, source)
        return 2e6 * int(source.nbytes) / self.device_time(copy)

    def pytorch(self, name: str, model: Model, compiled: bool) -> tuple[float, torch.Tensor]:
        module = torch.fx.GraphModule(model.weights, model.graph).to(self.device)
        if compiled:
            torch.compiler.reset()
            backend = "aot_eager" if self.rehearsal else "inductor"
            # Like tenfuse, this mode replays a CUDA graph.
            mode = "reduce-overhead" if name in WHOLE_CALL and not self.rehearsal else None
            module = torch.compile(module, backend=backend, mode=mode, fullgraph=True)

        def whole_call() -> torch.Tensor:
            return module(*(x.to(self.device) for x in model.inputs.values())).cpu()

        answer = whole_call()
        if name in WHOLE_CALL:
            return self.wall_time(whole_call), answer
        resident = [x.to(self.device) for x in model.inputs.values()]
        return self.device_time(lambda: module(*resident)), answer

    def tenfuse(self, command: str, *options: str | Path) -> str:
        words: list[str | Path] = [HERE / "tenfuse", command, self.folder / "model.tfir"]
        words += ["--target", "cuda", "--inputs", self.folder / "inputs.safetensors", *options]
        ran = subprocess.run(words, capture_output=True, text=True, check=False)
        if ran.returncode != 0:
            raise RuntimeError(f"tenfuse {command}: {ran.stderr.strip()[-2000:]}")
        return ran.stdout

    def against_eager(self, name: str, model: Model) -> Iterator[Record]:
        eager, expected = self.pytorch(name, model, compiled=False)
        yield {"eager_us": eager}

        (self.folder / "model.tfir").write_text("\n".join(model.lines) + "\n")
        write_tensors(self.folder / "model.safetensors", model.weights)
        write_tensors(self.folder / "inputs.safetensors", model.inputs)
        self.tenfuse("run", "--output", self.folder / "outputs.safetensors")
        got = read_tensor(self.folder / "outputs.safetensors", "y")
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            raise RuntimeError(f"the output is {got.dtype} {got.shape}")
        difference = (got.float() - expected.float()).abs().max()
        error = float((difference / expected.float().abs().max()).nan_to_num(1e30, 1e30))
        yield {"error": error, "right": error <= TOLERANCES[expected.dtype]}

        if name in WHOLE_CALL:
            seconds = "0" if self.rehearsal else "1"
            whole = json.loads(self.tenfuse("bench", "--json", "--seconds", seconds))
            yield {"tenfuse_us": whole["median_ms"] * 1e3, "bench": whole}
            yield {"kernels": self.kernels()}
        else:
            runs = [self.kernels() for _ in range(3)]
            total = statistics.median(sum(row["total_us"] for row in rows) for rows in runs)
            # The least that must move, however many kernels it took.
            tensors = [*model.inputs.values(), *model.weights.values(), expected]
            yield {"tenfuse_us": total, "bytes": sum(x.nbytes for x in tensors), "kernels": runs[0]}

    def kernels(self) -> list[Record]:
        rows = json.loads(self.tenfuse("profile", "--format", "json"))["rows"]
        return [row for row in rows if row["kind"] == "kernel"]

    def run(self, stage: str) -> None:
        """Appends each finding to a file at once, since the process may be ended."""

        def found(name: str, record: Record) -> None:
            with (self.folder / "findings").open("a") as file:
                print(json.dumps([name, record]), file=file)

        if stage == "eager":
            found("copy", {"bytes_per_second": self.copy_bandwidth()})
        for name, build in models(self.rehearsal).items():
            try:
                if stage == "eager":
                    for record in self.against_eager(name, build()):
                        found(name, record)
                else:
                    found(name, {"compiled_us": self.pytorch(name, build(), compiled=True)[0]})
            except Exception as error:  # The other models can still be measured.
                found(name, {f"{stage}_failure": f"{type(error).__name__}: {error}"[:2000]})


# The stages


def run_for(seconds: float, *words: str | Path) -> tuple[int | None, str]:
    """The status and output of a command. If time runs out, it is ended and has no status."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
        status = None
        try:
            status = child.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            pass
        finally:
            if status is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        log.seek(0)
        return status, log.read()


def outcome(status: int | None, log: str) -> Record:
    """How a run of the numeric suite went."""
    passed = len(re.findall(r"^test \S+ \.\.\. ok$", log, re.MULTILINE))
    if status is None and not re.search(r"FAILED|^=+ (Invalid|Error)", log, re.MULTILINE):
        result = "out of time"
    else:
        result = "passed" if status == 0 and passed > 0 else "failed"
    return {"result": result, "detail": f"{passed} tests passed", "log": log[-20000:]}


def sanitize(tool: str, seconds: float, *tests: str) -> Record:
    places = [os.environ.get("PATH", ""), "/usr/local/cuda/bin", "/opt/cuda/bin"]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(places))
    if program is None:
        return {"result": "skipped", "detail": "compute-sanitizer is not installed"}
    sanitizer = [program, "--tool", tool, "--error-exitcode", "1"]
    # If it objects to a program that only opens the device, the fault is not tenfuse's.
    probe = (
        "import ctypes as c; d = c.CDLL('libcuda.so.1'); d.cuInit(0);"
        "raise SystemExit(d.cuDevicePrimaryCtxRetain(c.byref(c.c_void_p()), 0) != 0)"
    )
    start = time.monotonic()
    status, log = run_for(seconds, *sanitizer, sys.executable, "-c", probe)
    if status != 0:
        return {"result": "skipped", "detail": "compute-sanitizer does not work here", "log": log}
    seconds -= time.monotonic() - start
    return outcome(*run_for(seconds, *sanitizer, HERE / "numeric", *tests))


def measure(stage: str, seconds: float, rehearsal: bool, findings: dict[str, Record]) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, __file__, "--child", stage, folder] + ["--rehearse"] * rehearsal
        path = Path(folder, "findings")
        path.touch()
        status, log = run_for(seconds, *words)
        # What follows the last line break is empty, or was cut short.
        for line in path.read_text().split("\n")[:-1]:
            name, record = json.loads(line)
            findings.setdefault(name, {}).update(record)
    if stage == "eager":
        done = [findings[name].get("right") and "kernels" in findings[name] for name in NAMES]
    else:
        done = ["compiled_us" in findings[name] for name in NAMES]
    result = "passed" if all(done) else "out of time" if status is None else "failed"
    detail = f"{sum(map(bool, done))} of {len(done)} models"
    return {"result": result, "detail": detail, "log": log[-20000:]}


NAMES = list(models(tiny=True))


def share_of_copy(findings: dict[str, Record], name: str) -> float | None:
    case = findings[name]
    if name not in MEMORY_BOUND or not case.get("tenfuse_us"):
        return None
    return float(case["bytes"] * 1e6 / case["tenfuse_us"] / findings["copy"]["bytes_per_second"])


def goals(findings: dict[str, Record]) -> dict[str, bool | None]:
    """Whether each goal is met, or None where there is no right answer with a time."""

    def timed(*names: str) -> bool:
        return all(
            findings[name].get("right") and findings[name].get("tenfuse_us") for name in names
        )

    bandwidth = faster = None
    if timed(*MEMORY_BOUND):
        shares = [share_of_copy(findings, name) or 0 for name in MEMORY_BOUND]
        bandwidth = min(shares) >= BANDWIDTH_GOAL
    if timed(BERT):
        faster = findings[BERT]["tenfuse_us"] < findings[BERT]["eager_us"]
    return {
        f"fused memory-bound kernels reach {BANDWIDTH_GOAL:.0%} of copy bandwidth": bandwidth,
        "BERT-base at batch 1 beats PyTorch eager": faster,
    }


def report(results: Record, rehearsal: bool) -> None:
    """Prints the table and the goals. A rehearsal works them out, but hides what they come to."""

    def figure(value: float | None, style: str) -> str:
        text = "-" if value is None else format(value, style)
        return "*" if rehearsal and value is not None else text

    findings = results["findings"]
    row = "{:12}{:>14}{:>12}{:>12}{:>12}{:>9}  {}".format
    print("\n" + row("", "timed", "tenfuse us", "eager us", "compiled us", "of copy", "answer"))
    for name in NAMES:
        case = findings[name]
        times = [figure(case.get(f"{who}_us"), ".1f") for who in ("tenfuse", "eager", "compiled")]
        answer = "-"
        if "right" in case:
            answer = f"{'right' if case['right'] else 'WRONG'} (error {case['error']:.1e})"
        timed = "host to host" if name in WHOLE_CALL else "on the device"
        print(row(name, timed, *times, figure(share_of_copy(findings, name), ".0%"), answer))
    bandwidth = findings.get("copy", {}).get("bytes_per_second")
    print(f"\ncopy bandwidth: {figure(bandwidth and bandwidth / 1e9, '.0f')} GB/s")
    for goal, met in results["goals"].items():
        print(f"{goal}: {'not measured' if met is None or rehearsal else 'yes' if met else 'NO'}")
    for name in NAMES:
        for key in sorted(findings[name].keys() & {"eager_failure", "compiled_failure"}):
            print(f"{name}: {key.replace('_', ' ')}: {findings[name][key]}")


def use_pytorchs_nvrtc() -> None:
    site = Path(torch.__file__).parent.parent
    for pattern in ("cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12"):
        if (site / "nvidia" / pattern).exists():
            os.environ.setdefault("TENFUSE_NVRTC", str(site / "nvidia" / pattern))


def check(deadline: float, rehearsal: bool, output: Path) -> bool:
    use_pytorchs_nvrtc()
    _, targets = run_for(30, HERE / "tenfuse", "targets")
    device = re.search(r"^cuda\s+available\s+(.*)", targets, re.MULTILINE)
    if device is None:
        sys.exit(f"tenfuse cannot use a GPU here:\n{targets}")
    if not rehearsal and ("Simulated" in device[1] or not torch.cuda.is_available()):
        sys.exit("PyTorch has no real GPU here. With the simulator, pass --rehearse.")
    print(f"{device[1]}; PyTorch {torch.__version__}")

    os.environ["TENFUSE_TEST_TARGETS"] = "cuda"
    os.environ.setdefault("TENFUSE_TEST_SEEDS", "0..2" if rehearsal else "0..30")
    findings: dict[str, Record] = {name: {} for name in NAMES}
    subset = ["movement::"] if rehearsal else []
    # Each stage may use this share of the time that is left.
    stages: list[tuple[str, float, Callable[[float], Record]]] = [
        ("numeric suite", 0.35, lambda s: outcome(*run_for(s, HERE / "numeric", *subset))),
        ("against eager", 0.55, lambda s: measure("eager", s, rehearsal, findings)),
        ("memcheck", 0.2, lambda s: sanitize("memcheck", s, "movement::", "contractions::")),
        ("racecheck", 0.15, lambda s: sanitize("racecheck", s, "reductions::")),
        ("torch.compile", 1.0, lambda s: measure("compiled", s, rehearsal, findings)),
    ]
    records: dict[str, Record] = {}
    results = {"device": device[1], "torch": torch.__version__, "stages": records}
    for name, share, stage in stages:
        records[name] = record = stage(share * (deadline - time.monotonic()))
        print(f"{name}: {record['result']} ({record['detail']})", flush=True)
        if record["result"] == "failed":
            print(record["log"][-3000:], flush=True)
        results.update(findings=findings, goals=goals(findings))
        text = json.dumps(results, indent=1)
        if not rehearsal:
            output.write_text(text + "\n")
    report(results, rehearsal)
    return all(
        records[name]["result"] == "passed" for name in ("numeric suite", "against eager")
    ) and all(records[name]["result"] != "failed" for name in ("memcheck", "racecheck"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="results.json", help="where the JSON goes")
    parser.add_argument("--seconds", type=float, default=450, help="the time budget")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="for the simulator: tiny sizes, PyTorch on the CPU, and no figures",
    )
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        stage, folder = options.child
        Bench(options.rehearse, Path(folder)).run(stage)
        return
    passed = check(time.monotonic() + options.seconds, options.rehearse, options.output)
    print("PASSED" if passed else "FAILED")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
