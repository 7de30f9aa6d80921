"""The ways to ask for tuning. With no time to spend, nothing here depends on a clock."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest
from models import affine

import tenfuse
from tenfuse import TuneOptions


def product() -> tenfuse.Graph:
    spec = tenfuse.Spec
    return tenfuse.trace(
        lambda a, b: a @ b, a=spec(("n", 8), "float32"), b=spec((8, 24), "float32")
    )


@pytest.fixture(autouse=True)
def own_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TENFUSE_CACHE", str(tmp_path))


def test_the_report_has_each_call_that_was_asked_for() -> None:
    assert tenfuse.compile(product(), "cpu").tuning is None
    how = TuneOptions(seconds=0, sizes=[{"n": 3}, {"n": 40}])
    report = tenfuse.compile(product(), "cpu", tune=how).tuning
    assert report is not None
    assert report["sizes"] == [{"n": 3}, {"n": 40}]
    found = [(x["extents"], x["outcome"]) for x in report["contractions"]]
    assert found == [([40, 24], "out of time"), ([3, 24], "out of time")]


def test_winners_are_remembered_unless_the_cache_is_declined() -> None:
    def outcome(tune: bool | TuneOptions) -> Any:
        report = tenfuse.compile(product(), "cpu", tune=tune).tuning
        return report and report["contractions"][0]["outcome"]

    assert outcome(TuneOptions(seconds=1e6)) == "timed"
    assert outcome(True) == "remembered"
    assert outcome(TuneOptions(seconds=0, cache=False)) == "out of time"


@pytest.mark.parametrize(
    ("tune", "words"),
    [
        ("yes", "a bool or a TuneOptions"),
        (TuneOptions(seconds=float("nan")), "seconds"),
        (TuneOptions(sizes={"n": -1}), "names to counts"),
        (TuneOptions(sizes={"m": 1}), "no size 'm' to tune for; it has n"),
    ],
)
def test_bad_options_are_refused(tune: Any, words: str) -> None:
    with pytest.raises(tenfuse.InputError, match=words):
        tenfuse.compile(product(), "cpu", tune=tune)


def test_a_trainer_passes_its_options_on() -> None:
    layer, how = tenfuse.nn.Linear(2, 3), TuneOptions(sizes={"absent": 1})
    graph = tenfuse.trace(layer, x=tenfuse.Spec(("n", 2), "float32"))
    with pytest.raises(tenfuse.InputError, match="no size 'absent' to tune for"):
        tenfuse.Trainer(graph, tenfuse.optim.SGD(lr=0.1), tune=how)


def test_a_session_tunes_if_its_provider_says_so() -> None:
    model, cpu = affine().SerializeToString(), "CPUExecutionProvider"
    for value, is_tuned in [("1", True), (True, True), ("0", False)]:
        session = tenfuse.InferenceSession(model, providers=[(cpu, {"tune": value})])
        assert (session._programs.whole.tuning is not None) == is_tuned
    session.set_providers([(cpu, {"tune": "1"})])
    assert session._programs.whole.tuning is not None
    assert len(session.run(["y"], {"x": np.ones((1, 2), np.float32)})) == 1
    with pytest.raises(tenfuse.InputError, match="'tune' must be"):
        tenfuse.InferenceSession(model, providers=[(cpu, {"tune": "often"})])
