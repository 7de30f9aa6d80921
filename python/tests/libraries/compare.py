"""Runs each library's job on ONNX Runtime and on tenfuse, and compares the results.

Usage: compare.py FOLDER_OF_TENFUSE FOLDER_OF_ONNXRUNTIME [LIBRARY...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from jobs import AGAIN, JOBS

# No library may report its use, look for updates or install anything.
SWITCHES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "YOLO_AUTOINSTALL": "0",
    "YOLO_OFFLINE": "1",
}


# How much further from ONNX Runtime a result may be than ONNX Runtime is from itself. Kokoro is at
# about 1.1, as it is with PyTorch's own phases. With -π for π, or with no phases, it is at 1.6.
LEEWAY = 1.35


def distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def results(library: str, engine: str, site: str, folder: str) -> dict[str, np.ndarray]:
    own = {"PYTHONPATH": os.path.abspath(site), "YOLO_CONFIG_DIR": folder}
    job = [sys.executable, Path(__file__).resolve().with_name("jobs.py"), library, engine]
    subprocess.run(job, check=True, cwd=folder, env=os.environ | SWITCHES | own)
    with np.load(Path(folder, f"{engine}.npz")) as file:
        return dict(file)


def compare(library: str, tenfuse: str, onnxruntime: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        expected = results(library, "onnxruntime", onnxruntime, folder)
        actual = results(library, "tenfuse", tenfuse, folder)
    again = {name: expected.pop(name) for name in list(expected) if name.endswith(AGAIN)}
    assert expected and list(actual) == list(expected), (library, list(actual), list(expected))
    for name, theirs in expected.items():
        ours, label = actual[name], f"{library}, {name}"
        assert theirs.size > 1 and theirs.std() > 0, f"{label}: the reference says nothing"
        assert ours.shape == theirs.shape, f"{label}: {ours.shape}, not {theirs.shape}"
        assert np.isfinite(ours).all(), f"{label} is not finite"
        error, limit = distance(ours, theirs), JOBS[library].tolerance
        if name + AGAIN in again:
            limit = LEEWAY * distance(again[name + AGAIN], theirs)
        print(f"{label} {list(ours.shape)}: relative error {error:.1e} of {limit:.1e}", flush=True)
        assert error <= limit, f"{label} differs from ONNX Runtime's"


if __name__ == "__main__":
    tenfuse, onnxruntime, *names = sys.argv[1:]
    if unknown := set(names) - set(JOBS):
        sys.exit(f"there is no job for {', '.join(unknown)}; choose from {', '.join(JOBS)}")
    for library in names or JOBS:
        compare(library, tenfuse, onnxruntime)
