"""Running other programs against a deadline."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent.parent
TENFUSE, NUMERIC = (sys.executable, "-m", "tenfuse"), BUNDLE / "numeric"
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Ended:
    """How a program went. It has no status if time ran out."""

    status: int | None
    log: str


class Job:
    """A running program, which is in a process group of its own with all that it starts."""

    def __init__(self, words: Sequence[str | Path], variables: Mapping[str, str]) -> None:
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.child = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            env={**os.environ, **variables},
            start_new_session=True,
        )

    def end(self) -> Ended:
        status = self.child.poll()
        if status is None:
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()
        with self.log:
            self.log.seek(0)
            return Ended(status, self.log.read())


def run_all(
    commands: Mapping[str, Sequence[str | Path]],
    deadline: float,
    at_once: int,
    ended: Callable[[str, Ended], None],
    variables: Mapping[str, str],
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """Runs the commands, and tells of each as it ends. None outlives the deadline or an error."""
    waiting = list(commands)
    running: dict[str, Job] = {}
    try:
        while waiting or running:
            is_late = time.monotonic() >= deadline
            for name in [
                n for n, job in running.items() if is_late or job.child.poll() is not None
            ]:
                ended(name, running.pop(name).end())
            while waiting and len(running) < at_once:
                name = waiting.pop(0)
                if is_late:
                    ended(name, Ended(None, ""))
                else:
                    running[name] = Job(commands[name], variables)
            meanwhile()
            time.sleep(POLL_SECONDS if running else 0)
    finally:
        for job in running.values():
            job.end()


def run(
    words: Sequence[str | Path],
    deadline: float,
    variables: Mapping[str, str] | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> Ended:
    ended: dict[str, Ended] = {}
    run_all({"": words}, deadline, 1, ended.__setitem__, variables or {}, meanwhile)
    return ended[""]
