"""Runs the examples of the README and the docs that use PyTorch."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("page", ["README.md", "docs/pytorch.md"])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (ROOT / page).read_text(), {}
    blocks = [x for x in re.findall(r"^```python\n(.*?)^```", text, re.S | re.M) if "torch." in x]
    assert blocks
    for block in blocks:
        exec(block, names)
