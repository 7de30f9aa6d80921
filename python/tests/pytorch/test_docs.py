"""Runs the examples of docs/pytorch.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (ROOT / "docs/pytorch.md").read_text(), {}
    blocks = [x for x in re.findall(r"^```python\n(.*?)^```", text, re.S | re.M) if "torch." in x]
    assert blocks
    for block in blocks:
        exec(block, names)
