"""Models' files: where they come from, and writing over one that is in use."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import parse

import tenfuse

IDS = {"ids": np.array([4095, 0, 2000]), "axes": np.array([1])}
LOOKUP = "(int64[n] ids, int64[1] axes) => (float[n, 64] y) { y = Gather(table, ids) }"
DEFERRED = """(int64[n] ids, int64[1] axes) => (float[n, 1, 64] y) {
    rows = Gather(table, ids)  y = Unsqueeze(rows, axes) }"""
DEFAULT = LOOKUP.replace("axes)", "axes, float[4096, 64] table)")


def write(path: Path, text: str, value: float, external: bool) -> Path:
    """Saves a model whose table is filled with a value, and gives the file that holds the table."""
    model, data = parse(text), path.with_suffix(".data")
    table = onnx.numpy_helper.from_array(np.full((4096, 64), value, np.float32), "table")
    if external:
        data.write_bytes(table.raw_data)
        onnx.external_data_helper.set_external_data(table, data.name)
        table.ClearField("raw_data")
    model.graph.initializer.append(table)
    path.write_bytes(model.SerializeToString())
    return data if external else path


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("text", [LOOKUP, DEFERRED, DEFAULT], ids=["plain", "deferred", "default"])
def test_saving_over_a_model_changes_no_answer(tmp_path: Path, text: str, external: bool) -> None:
    path = tmp_path / "m.onnx"
    holder = write(path, text, 1, external)
    session = tenfuse.InferenceSession(path, providers=["CPUExecutionProvider"])
    owned = tenfuse.load(path, own_weights=True)
    module = tenfuse.compile(path, "cpu")
    write(path, text, 2, external)

    assert (session.run(None, IDS)[0] == 1).all()
    assert (tenfuse.compile(owned, "cpu").run(IDS)["y"] == 1).all()
    with pytest.raises(tenfuse.FileError, match=f"{holder.name}: the file has changed"):
        module.run(IDS)
    assert (tenfuse.compile(path, "cpu").run(IDS)["y"] == 2).all()


@pytest.mark.parametrize("text", [LOOKUP, DEFERRED], ids=["plain", "deferred"])
def test_a_changed_file_is_not_pickled(tmp_path: Path, text: str) -> None:
    path = write(tmp_path / "m.onnx", text, 1, external=False)
    graph = tenfuse.load(path)
    path.write_bytes(b"")
    with pytest.raises(tenfuse.FileError, match=r"m\.onnx: the file has changed"):
        pickle.dumps(graph)


def test_control_characters_in_a_name_are_shown_escaped() -> None:
    model = parse("(float[1] x) => (float[1] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "a\x1b[2J\nb"
    for item in (tenfuse.load(model), tenfuse.compile(model, "cpu")):
        assert r"(a\x1b[2J\nb: float32[1])" in repr(item)
    with pytest.raises(tenfuse.InputError, match=r"'a\\x1b\[2J\\nb' must be"):
        tenfuse.compile(model, "cpu").run({"a\x1b[2J\nb": "text"})


def test_a_model_in_the_cache_of_the_hub_opens_offline(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    repository = tmp_path / "models--o--r"
    (repository / "refs").mkdir(parents=True)
    for revision, value in (("main", 1), ("v2", 2)):
        (repository / "refs" / revision).write_text(str(value) * 40)
        snapshot = repository / "snapshots" / (str(value) * 40)
        snapshot.mkdir(parents=True)
        write(snapshot / "m.onnx", LOOKUP, value, external=True)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (tenfuse.InferenceSession("hf:o/r/m.onnx").run(None, IDS)[0] == 1).all()
    assert (tenfuse.compile(tenfuse.load("hf:o/r/m.onnx", revision="v2")).run(IDS)["y"] == 2).all()
    with pytest.raises(tenfuse.FileError, match="HF_HUB_OFFLINE"):
        tenfuse.load("hf:o/r/absent.onnx")
