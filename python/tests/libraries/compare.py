"""Runs each library's job on ONNX Runtime and on tenfuse, and compares the results.

Usage: compare.py FOLDER_OF_TENFUSE FOLDER_OF_ONNXRUNTIME [LIBRARY...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from jobs import JOBS

# No library may report its use, look for updates or install anything.
SWITCHES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "YOLO_AUTOINSTALL": "0",
    "YOLO_OFFLINE": "1",
}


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
    assert expected and list(actual) == list(expected), (library, list(actual), list(expected))
    for name, theirs in expected.items():
        ours, label = actual[name], f"{library}, {name}"
        assert theirs.size > 1 and theirs.std() > 0, f"{label}: the reference says nothing"
        assert ours.shape == theirs.shape, f"{label}: {ours.shape}, not {theirs.shape}"
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        print(f"{label} {list(ours.shape)}: relative error {error:.1e}", flush=True)
        assert error <= JOBS[library].tolerance, f"{label} differs from ONNX Runtime's"


if __name__ == "__main__":
    tenfuse, onnxruntime, *names = sys.argv[1:]
    if unknown := set(names) - set(JOBS):
        sys.exit(f"there is no job for {', '.join(unknown)}; choose from {', '.join(JOBS)}")
    for library in names or JOBS:
        compare(library, tenfuse, onnxruntime)
