"""Opening `.pt2` files without PyTorch. The tests in the folder `pytorch` compare with it.

The fixture is PyTorch 2.14's default export of this, for up to 8 rows, without its stack traces.
The two layers share a weight, which is stored transposed, and `calls` is a buffer.

    y = self.first(x).relu_()
    y[:, 1] += self.calls
    self.calls += 1
    return {"y": self.second(y)}
"""

import io
import json
import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from traced import Array, assert_close, normal

import tenfuse

FIXTURE = Path(__file__).parents[2] / "tenfuse/tests/models/exported.pt2"
PROGRAM, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
W = np.array([[1, 2], [3, 4]])


def expected(x: Array, calls: int = 0) -> Array:
    return ((x @ W.T + [0.5, -20]).clip(0) + [0, calls]) @ W.T


def archive(entries: dict[str, bytes], compression: int = zipfile.ZIP_STORED) -> bytes:
    made = io.BytesIO()
    with zipfile.ZipFile(made, "w", compression) as file:
        for name, contents in entries.items():
            file.writestr(f"any name/{name}", contents)
    return made.getvalue()


def entries() -> dict[str, bytes]:
    with zipfile.ZipFile(FIXTURE) as file:
        return {name.partition("/")[2]: file.read(name) for name in file.namelist()}


def edited(name: str, change: Callable[[Any], object]) -> bytes:
    own = entries()
    parsed = json.loads(own[name])
    change(parsed)
    return archive(own | {name: json.dumps(parsed).encode()})


def nodes(program: Any) -> Any:
    return program["graph_module"]["graph"]["nodes"]


@pytest.mark.parametrize("target", ["cpu", "interp"])
def test_a_program_runs_at_each_size_and_carries_its_buffer(target: str) -> None:
    graph = tenfuse.load(FIXTURE)
    assert [port.name for port in graph.weights] == ["first.weight", "first.bias"]
    state = tenfuse.compile(graph, target).carry({"updated.calls": "calls"})
    for calls, rows in enumerate([3, 1, 8]):
        x = normal(rows, 2) * 9
        assert_close(state.run({"x": x})["y"], expected(x, calls))
    with pytest.raises(tenfuse.InputError, match="outside the range"):
        state.run({"x": normal(9, 2)})


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_was_zipped_again(compression: int) -> None:
    module = tenfuse.compile(archive(entries(), compression), "cpu")
    assert_close(module.run({"x": normal(2, 2)})["y"], expected(normal(2, 2)))


def test_it_trains_and_profiles_under_the_module_s_names() -> None:
    trainer = tenfuse.Trainer(FIXTURE, tenfuse.optim.SGD(lr=1), "y", parameters="second.weight")
    trainer.step({"x": np.ones((1, 2), np.float32)})
    assert_close(trainer.weights()["first.weight"], W - [[3.5 + 4, 4], [3.5, 0]])
    module = tenfuse.compile(FIXTURE, "cpu")
    assert "/second/linear" in module.profile({"x": normal(2, 2)}).to_json()


def test_the_command_line_needs_no_pytorch() -> None:
    program = "import sys; sys.modules['torch'] = None; from tenfuse.__main__ import main; main()"
    run = subprocess.run([sys.executable, "-c", program, "run", FIXTURE], capture_output=True)
    assert b"updated.calls" in run.stdout


def tensor(config: Any) -> Any:
    return config["config"]["first.bias"]


def rename_two(program: Any) -> None:
    nodes(program)[0]["target"] = "torch.ops.mine.fancy.default"
    nodes(program)[1]["target"] = "torch.ops.aten.erfinv_.default"


REFUSED: dict[str, Callable[[], bytes]] = {
    "is empty": lambda: b"",
    "not a .pt2 archive": lambda: b"\x80\x02pickle",
    "damaged or truncated": lambda: FIXTURE.read_bytes()[:900],
    r"`torch\.save`.*torch\.export\.save": lambda: archive({"data.pkl": b""}),
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "does not match its checksum": lambda: archive(entries()).replace(b".relu_.", b".tanh_."),
    "TorchScript": lambda: archive({"data.pkl": b"", "constants.pkl": b""}),
    "big-endian": lambda: archive(entries() | {"byteorder": b"big"}),
    "several programs": lambda: archive(entries() | {"models/other.json": b""}),
    "program is damaged": lambda: archive(entries() | {PROGRAM: b"{"}),
    r"schema 9\.20.*update tenfuse": lambda: edited(
        PROGRAM, lambda x: x["schema_version"].update(major=9)
    ),
    r"aten\.erfinv_ .*mine\.fancy .*run_decompositions": lambda: edited(PROGRAM, rename_two),
    "argument 'novel'": lambda: edited(
        PROGRAM, lambda x: nodes(x)[0]["inputs"].append({"name": "novel", "arg": {"as_int": 1}})
    ),
    "as_novel.*update tenfuse": lambda: edited(
        PROGRAM, lambda x: nodes(x)[0]["inputs"].append({"name": "", "arg": {"as_novel": 1}})
    ),
    "nothing provides": lambda: edited(PROGRAM, lambda x: nodes(x).pop(0)),
    "'first.bias': it is pickled": lambda: edited(
        WEIGHTS, lambda x: tensor(x).update(use_pickle=True)
    ),
    "lacks 'data/weights/gone'": lambda: edited(
        WEIGHTS, lambda x: tensor(x).update(path_name="gone")
    ),
    "too short": lambda: edited(
        WEIGHTS, lambda x: tensor(x)["tensor_meta"].update(storage_offset={"as_int": 1})
    ),
    "over the limit": lambda: edited(
        WEIGHTS,
        lambda x: tensor(x)["tensor_meta"].update(
            sizes=[{"as_int": 2**40}], strides=[{"as_int": 0}]
        ),
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_file_that_is_wrong_says_why(words: str, tmp_path: Path) -> None:
    (tmp_path / "model.pt2").write_bytes(REFUSED[words]())
    with pytest.raises((tenfuse.ModelError, tenfuse.UnsupportedError), match=words):
        tenfuse.load(tmp_path / "model.pt2")
