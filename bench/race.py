"""Time tenfuse beside its peers on zoo models, and check every engine's answer.

Each engine has its own process and the same inputs and thread count, in float32. The engines
take short turns while the others are paused, so a drift in the machine's speed falls on all
alike. A ratio is the median over turns of (best peer / tenfuse): above 1, tenfuse is ahead.
Every engine is called through its Python package.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import geometric_mean, median

from common import MODEL_TOLERANCE, ZOO, Tensors, read_npz, relative_error, zoo_cases

Run = Callable[[Tensors], Tensors]
Load = Callable[[str, int], Run]
Figures = dict[str, float]


def onnxruntime() -> Load:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    def load(path: str, threads: int) -> Run:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))

    return load


def openvino() -> Load:
    # Without the converter's telemetry module, importing OpenVINO reports nothing to anyone.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino as ov

    def load(path: str, threads: int) -> Run:
        config = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": "f32",
        }
        model = ov.Core().compile_model(path, "CPU", config)
        request = model.create_infer_request()
        ports = [(name, port) for port in model.outputs for name in port.get_names()]

        def run(inputs: Tensors) -> Tensors:
            outputs = request.infer(inputs, share_inputs=True, share_outputs=True)
            return {name: outputs[port] for name, port in ports}

        return run

    return load


def tenfuse() -> Load:
    import tenfuse as package

    return lambda path, threads: package.compile(path, target="cpu", threads=threads).run


ENGINES = {"tenfuse": tenfuse, "onnxruntime": onnxruntime, "openvino": openvino}


TURN_SECONDS = 0.08
FIGURES = ("median_ms", "first_result_ms", "peak_rss_mib")
Turns = Generator[Figures, None, None]


def serve(engine: str, folder: Path, case: str, threads: int) -> None:
    """Be one engine's process: time a turn for each line of standard input."""
    load = ENGINES[engine]()
    inputs = read_npz(folder / f"{case}.inputs.npz")
    start = time.perf_counter()
    run = load(str(folder / "model.onnx"), threads)
    run(inputs)
    first_result = time.perf_counter() - start
    outputs = run(inputs)
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    figures = {
        "first_result_ms": first_result * 1e3,
        "peak_rss_mib": int(peak_kib) / 1024,
        "error": relative_error(outputs, read_npz(folder / f"{case}.expected.npz")),
    }
    for _ in sys.stdin:
        times: list[float] = []
        while sum(times) < TURN_SECONDS:
            start = time.perf_counter()
            run(inputs)
            times.append(time.perf_counter() - start)
        print(json.dumps({**figures, "median_ms": median(times) * 1e3}), flush=True)


def last_line(text: str) -> str:
    return (text.strip().splitlines() or ["no message"])[-1][:160]


def turns(engine: str, folder: Path, case: str, threads: int) -> Turns:
    command = [sys.executable, __file__, f"{folder.name}:{case}", "--worker", engine]
    command += ["--zoo", str(folder.parent), "--threads", str(threads)]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True) as worker,
    ):
        assert worker.stdin and worker.stdout
        try:
            while True:
                print(file=worker.stdin, flush=True)
                if not (reply := worker.stdout.readline()):
                    log.seek(0)
                    raise RuntimeError(last_line(log.read()))
                worker.send_signal(signal.SIGSTOP)  # or its idle threads would spin
                yield json.loads(reply)
                worker.send_signal(signal.SIGCONT)
        finally:
            worker.kill()


def race(folder: Path, case: str, args: argparse.Namespace) -> dict[str, list[Figures]]:
    """Every turn's figures by engine. An engine that fails is reported and dropped."""
    label = f"{folder.name}:{case}"
    for file in folder.glob("model.onnx*"):
        file.read_bytes()  # so that the first engine does not pay for the disk
    results: dict[str, list[Figures]] = {engine: [] for engine in args.engines.split(",")}
    with ExitStack() as stack:
        sources = {
            engine: stack.enter_context(closing(turns(engine, folder, case, args.threads)))
            for engine in results
        }
        for _ in range(args.turns):
            for engine in list(results):
                try:
                    figures = next(sources[engine])
                    if not figures["error"] <= args.tolerance:
                        raise RuntimeError(f"wrong result, relative error {figures['error']:.1e}")
                    results[engine].append(figures)
                except (RuntimeError, OSError) as failure:
                    print(f"{label:22} {engine:12} failed: {failure}")
                    del results[engine]
    for engine, taken in results.items():
        ms, first, peak, error = (median(t[key] for t in taken) for key in (*FIGURES, "error"))
        print(
            f"{label:22} {engine:12} {ms:9.2f} ms   first result {first:6.0f} ms   "
            f"peak {peak:5.0f} MiB   error {error:.0e}",
            flush=True,
        )
    return results


def lead(results: dict[str, list[Figures]], figure: str) -> float:
    """Our ratio to the peer that is hardest to beat; 0 where either side has no result."""
    ratios = [
        median(theirs[figure] / ours[figure] for theirs, ours in zip(taken, mine, strict=True))
        for engine, taken in results.items()
        if engine != "tenfuse" and (mine := results.get("tenfuse"))
    ]
    return min(ratios, default=0.0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="MODEL[:CASE]")
    parser.add_argument("--zoo", type=Path, default=ZOO)
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=21)
    parser.add_argument("--tolerance", type=float, default=MODEL_TOLERANCE)
    parser.add_argument("--out", type=Path, help="a JSON file for report.py")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ["TENFUSE_CACHE"] = "off"
    cases = zoo_cases(args.zoo, args.cases)
    if args.worker:
        serve(args.worker, *cases[0], args.threads)
        return 0

    rows: dict[str, dict[str, Figures]] = {}
    for folder, case in cases:
        results = race(folder, case, args)
        row = {
            engine: {key: median(turn[key] for turn in taken) for key in FIGURES}
            for engine, taken in results.items()
        }
        rows[f"{folder.name}:{case}"] = {**row, "lead": {x: lead(results, x) for x in FIGURES}}
    if args.out:
        args.out.write_text(json.dumps(rows, indent=1))
    if not all(row["lead"]["median_ms"] for row in rows.values()):
        print("tenfuse or every peer failed on a case")
        return 1
    for figure in FIGURES:
        leads = {name: row["lead"][figure] for name, row in rows.items()}
        mean, worst = geometric_mean(leads.values()), min(leads, key=leads.__getitem__)
        print(f"{figure}, best peer / tenfuse: mean {mean:.2f}, worst {leads[worst]:.2f} ({worst})")
    return 0


if __name__ == "__main__":
    sys.exit(main())
