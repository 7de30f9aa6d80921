"""Compare a `tenfuse` command with ONNX Runtime on all-MiniLM-L6-v2. The arguments start it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

TOLERANCE = 1e-4


def main(tenfuse: list[str]) -> None:
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.array([[101, 7592, 1010, 2088, 999, 102, 0]], dtype=np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    (expected,) = session.run(["last_hidden_state"], inputs)
    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "inputs.npz"), Path(folder, "outputs.npz")
        np.savez(given, allow_pickle=False, **inputs)
        subprocess.run([*tenfuse, "run", model, "--inputs", given, "--output", made], check=True)
        actual = np.load(made)["last_hidden_state"]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, strict=True)
    print(f"MiniLM is within {np.abs(actual - expected).max():.1e} of ONNX Runtime")


if __name__ == "__main__":
    main(sys.argv[1:])
