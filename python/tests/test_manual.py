"""Runs the Python, text IR and `tenfuse` commands of the README and the docs.

Each page runs in a folder that has the `model.onnx` that it speaks of, with the names that its
fragments assume. `docs/tests` runs the Rust examples.
"""

import os
import re
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from language import write_llama

import tenfuse
from tenfuse import Spec, nn, ops

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAST, PRESENT = "past_key_values.0.key", "present.0.key"
ROW = np.ones((1, 3), np.float32)


def dense(inputs: int, outputs: int) -> str:
    """The start of a model in ONNX's text syntax, up to the end of its first node."""
    return f"""
        (float[n, {inputs}] x) => (float[n, {outputs}] y)
        <float[{inputs}, {outputs}] "fc.weight" = {{{", ".join(["0.1"] * inputs * outputs)}}}>
        {{ ["/head/MatMul"] y = MatMul(x, "fc.weight")
    """


MODELS = {
    "nn.md": """
        (float[n, 3, 224, 224] x) => (float[n, 1000] logits)
        <int64[1] start = {0}, int64[1] end = {1000}, int64[1] axis = {1}>
        { flat = Flatten(x) logits = Slice(flat, start, end, axis) }
    """,
    "onnx.md": "(float[n, 3] x, int64[1] axes) => (float[?, ?, ?] y) { y = Unsqueeze(x, axes) }",
    "operators.md": "(float[n, 3] x) => (float[n, 3] y) { y = my.domain.Op<alpha = 2.0>(x) }",
    "training.md": dense(784, 10) + "}",
}
CARRYING = f"""
    (float[n, 3] x, float[past, 3] "{PAST}") => (float[n, 3] y, float[?, 3] "{PRESENT}")
    {{ y = Relu(x) "{PRESENT}" = Concat<axis = 0>("{PAST}", x) }}
"""


def model(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]> model ' + text)


def blocks(page: Path, language: str) -> list[Any]:
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language: str) -> Any:
    chosen = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", chosen, ids=[page.name for page in chosen])


@pytest.fixture(autouse=True)
def _folder(page: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    onnx.save(model(MODELS.get(page.name, dense(3, 2) + "}")), "model.onnx")
    if page.name == "generation.md":
        write_llama(Path("my-model"))


def need_models(text: str) -> None:
    """Skips a test whose models this machine cannot download, by any client."""
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    for name in set(re.findall(r"hf:(?!OWNER)([\w.-]+/[\w.-]+)", text)):
        try:
            urllib.request.urlopen(f"{hub}/{name}/resolve/main/config.json", timeout=30).close()
        except OSError as error:
            pytest.skip(f"the hub does not give {name}: {error!r}")


def run_traced(block: str, names: dict[str, Any]) -> None:
    """Runs a fragment of a traced function."""

    def function(x: tenfuse.Var) -> Any:
        inner = {**names, "x": x, "n": 3, "model": ops.relu, "block": ops.tanh}
        exec(block, inner)
        return inner["y"]

    tenfuse.compile(tenfuse.trace(function, x=Spec(("n", 3)))).run({"x": ROW})


@pages_with("python")
def test_python(page: Path) -> None:
    names: dict[str, Any] = {
        "np": np,
        "tenfuse": tenfuse,
        "x": ROW,
        "first_inputs": {"x": ROW, PAST: ROW[:0]},
        "next_inputs": {"x": ROW},
        "batches": [(np.ones((2, 784), np.float32), np.array([1, 7]))],
        "attention": nn.GroupedQueryAttention(512, 8, 2),
    }
    for block in blocks(page, "python"):
        if "torch." in block:  # pytorch/test_docs.py runs these.
            continue
        need_models(block)
        if "module.carry" in block:
            names["module"] = tenfuse.compile(model(CARRYING))
        if "ops.while_loop" in block:
            run_traced(block, names)
        else:
            exec(block, names)


@pages_with(r"\w+ title=\S+")
def test_excerpts(page: Path) -> None:
    """A block with a title quotes that file, which the other tests compile and run."""
    for path, text in blocks(page, r"\w+ title=(\S+)"):
        assert text in (ROOT / path).read_text(), path


def command(*arguments: str) -> None:
    # The folder has changed, and PYTHONPATH may be relative.
    variables = {**os.environ, "PYTHONPATH": str(Path(tenfuse.__file__).parents[1])}
    subprocess.run([sys.executable, "-m", "tenfuse", *arguments], check=True, env=variables)


@pages_with("tfir")
def test_text_ir(page: Path) -> None:
    for block in blocks(page, "tfir"):
        Path("model.tfir").write_text(block)
        command("run", "model.tfir")


def commands(page: Path) -> list[list[str]]:
    """The arguments of each `tenfuse` command that needs neither a download nor CUDA."""
    pattern = r"^(?:tenfuse|cargo run --release --) (?!.*(?:hf:|cuda))(.*)"
    lines = re.findall(pattern, "".join(blocks(page, "sh")), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands(page: Path) -> None:
    for arguments in commands(page):
        command(*arguments)


@pytest.mark.parametrize("page", PAGES[:1], ids=lambda page: page.name)
@pytest.mark.parametrize("subcommand", ["run", "generate"])
def test_commands_that_download(page: Path, subcommand: str) -> None:
    [line] = re.findall(rf"^tenfuse ({subcommand} hf:.*)", page.read_text(), re.MULTILINE)
    need_models(line)
    command(*shlex.split(line))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page: Path) -> None:
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]
            assert anchor in anchors, f"{path}#{anchor}"
