"""Makes ONNX exports with Optimum, once, in `target/exports` or where `TENFUSE_EXPORTS` says.

Optimum needs an older transformers, so it gets an environment that borrows the rest of this one.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

HOME = Path(os.environ.get("TENFUSE_EXPORTS", Path(__file__).parents[3] / "target/exports"))
ONLINE = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
REQUIRED = ["optimum-onnx==0.1.0", "transformers==4.57.6", "onnxruntime==1.32.0"]
EXPORT = """
import functools, sys, torch
sys.modules.update(diffusers=None, kernels=None, peft=None)  # These want a newer hub client.
torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
from optimum.exporters.onnx import main_export
main_export(sys.argv[1], sys.argv[2], task=sys.argv[3], dtype="fp32", do_validation=False)
"""


def snapshot(name: str) -> Path:
    """A model's folder, with its safetensors, in the hub's cache."""
    script = f"""
import huggingface_hub
print(huggingface_hub.snapshot_download({name!r}, allow_patterns=["*.json", "*.safetensors"]))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=ONLINE, text=True)
    return Path(printed.strip())


def export(name: str, task: str) -> Path:
    """A folder with a model's export."""
    folder, python = HOME / name.split("/")[1], HOME / "venv/bin/python"
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", HOME / "venv"], check=True)
        own = Path(sysconfig.get_path("purelib", "venv", {"base": HOME / "venv"}))
        (own / "base.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIRED], check=True)
        draft = folder.with_suffix(".draft")
        subprocess.run([python, "-c", EXPORT, name, draft, task], check=True, env=ONLINE)
        draft.rename(folder)
    return folder
