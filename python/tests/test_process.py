"""Threads, signals, forks and the command."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, product
from types import FrameType
from typing import Any

import numpy as np
import pytest
from models import COUNT, DOUBLE, Build, Write

import tenfuse

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import tenfuse

module = tenfuse.compile(sys.argv[1], sys.argv[2], threads=2)

def when_running(action):
    # Only a call that releases the GIL lets this thread see that it is under way.
    def watch():
        main = threading.main_thread().ident
        while sys._current_frames()[main].f_code.co_name != "run":
            time.sleep(0.001)
        action()
    threading.Thread(target=watch, daemon=True).start()

def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
"""


def python(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_threads_share_a_module(build: Build) -> None:
    module = build(DOUBLE)

    def is_right(n: int) -> bool:
        x = np.full((n, 50), n, np.float32)
        return np.array_equal(module.run({"x": x})["y"], 2 * x)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(100)))


@pytest.mark.parametrize("target", ["cpu", "interp"])
def test_ctrl_c_stops_an_endless_call(tfir: Write, target: str) -> None:
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
for _ in range(2):
    try:
        when_running(interrupt)
        module.run({"limit": np.int64(2**62)})
    except KeyboardInterrupt:
        print("stopped")
print(module.run({"limit": np.int64(5)})["y"])
"""
    done = python("-c", PRELUDE + script, tfir(COUNT), target)
    assert done.stdout.split() == ["stopped", "stopped", "5"], done.stderr


def interrupted(call: Callable[[], object], moment: int) -> BaseException | None:
    """Make a call with SIGINT at one of the moments when Python acts on signals, if it has so many.

    Those are where it enters a function, and where it returns from one that is not in Python.
    """
    moments = count()

    def watch(frame: FrameType, event: str, _: object) -> None:
        is_inside = frame.f_code is not interrupted.__code__
        if is_inside and event in ("call", "c_return") and next(moments) == moment:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)
    try:
        call()
    except (KeyboardInterrupt, TimeoutError) as error:
        return error
    finally:
        sys.setprofile(None)
    return None


def time_out(*_: object) -> None:
    raise TimeoutError("too slow")


@pytest.fixture(params=[signal.default_int_handler, time_out])
def handler(request: pytest.FixtureRequest) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, request.param)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("handler")
@pytest.mark.parametrize(
    ("method", "target"), [*product(["run", "step"], ["cpu", "interp"]), ("profile", "cpu")]
)
def test_an_interrupted_call_changed_nothing_or_says_that_it_did(
    tfir: Write, target: str, method: str
) -> None:
    # Either way a call gives the number as y, and then takes 1 from it.
    inputs = {"x": np.ones(1, np.float32)}
    if method == "run":
        model = tfir(
            "%x = input : f32[1]\n%w = input : f32[1]\n%y = mul %w, %x\n%next = sub %w, %x\n"
            "output %y\noutput %next"
        )
        state = tenfuse.compile(model, target).carry({"next": "w"})
        state.run({"w": inputs["x"], **inputs})
        call: Callable[[], object] = partial(state.run, inputs)
    else:
        model = tfir("%x = input : f32[1]\n%w = weight 0 : f32[1]\n%y = mul %w, %x\noutput %y")
        trainer = tenfuse.Trainer(model, tenfuse.optim.SGD(lr=1), target=target)
        call = partial(getattr(trainer, method), inputs)

    def number() -> float:
        return float((state.get("w") if method == "run" else trainer.weights()["w"])[0])

    seen = set()
    for moment in count():
        before = number()
        error: Any = interrupted(call, moment)
        if error is None:
            break
        applied = getattr(error, "applied", False)
        seen.add(applied)
        assert number() == before - applied, moment
        said = " ".join([str(error), *getattr(error, "__notes__", [])])
        assert ("has been applied" in said) == applied
        if applied and method == "profile":
            assert isinstance(error.result, tenfuse.Profile)
        elif applied:
            assert error.result["y"].tolist() == [before]
    assert seen == {False, True}


def test_ctrl_c_within_a_carried_call_changes_nothing(tfir: Write) -> None:
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
state = module.carry({"y": "limit"})
state.run({"limit": np.int64(5)})
try:
    when_running(interrupt)
    state.run({"limit": np.int64(2**62)})
except KeyboardInterrupt as error:
    print(getattr(error, "applied", False), state.get("limit"))
"""
    done = python("-c", PRELUDE + script, tfir(COUNT), "cpu")
    assert done.stdout.split() == ["False", "5"], done.stderr


def test_a_handler_that_does_not_raise_lets_the_call_go_on(tfir: Write) -> None:
    script = """
def second(*_):
    sys.exit(7)

def first(*_):
    signal.signal(signal.SIGINT, second)
    when_running(interrupt)

signal.signal(signal.SIGINT, first)
when_running(interrupt)
module.run({"limit": np.int64(2**62)})
"""
    done = python("-c", PRELUDE + script, tfir(COUNT), "cpu")
    assert done.returncode == 7, done.stderr


def test_the_default_action_still_ends_the_process(tfir: Write) -> None:
    script = """
signal.signal(signal.SIGINT, signal.SIG_DFL)
when_running(interrupt)
module.run({"limit": np.int64(2**62)})
"""
    assert python("-c", PRELUDE + script, tfir(COUNT), "cpu").returncode == -signal.SIGINT


def test_a_forked_child_runs_and_compiles(tfir: Write) -> None:
    script = """
x = np.ones((1024, 1024), np.float32)
module.run({"x": x})
if os.fork() == 0:
    inherited = module.run({"x": x})["y"].mean()
    module = tenfuse.compile(sys.argv[1], "cpu", threads=2)
    print(inherited, module.run({"x": x})["y"].mean())
else:
    print(os.wait()[1])
"""
    done = python("-c", PRELUDE + script, tfir(DOUBLE), "cpu")
    assert done.stdout.split() == ["2.0", "2.0", "0"], done.stderr


def test_the_command_runs_a_model(tfir: Write) -> None:
    done = python("-m", "tenfuse", "run", tfir(DOUBLE), "--dim", "m=2", "--dim", "n=3")
    assert (done.returncode, done.stdout[:12]) == (0, "y: f32[2, 3]"), done.stderr


def test_the_command_has_the_usual_statuses() -> None:
    assert python("-m", "tenfuse", "run", os.devnull).returncode == 1
    assert python("-m", "tenfuse", "frolic").returncode == 2
    assert python("-m", "tenfuse", "--version").stdout.split() == ["tenfuse", tenfuse.__version__]
