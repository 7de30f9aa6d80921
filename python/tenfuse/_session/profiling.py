"""Recording a session's calls, in the file that ONNX Runtime's tools read."""

from __future__ import annotations

import json
import os
import threading
import time
from datetime import datetime
from typing import Any

from .. import _native
from .._errors import FileError

# ONNX Runtime's own limit, which keeps a session that is never asked for its profile bounded.
_MOST_EVENTS = 1_000_000


class Recorder:
    """The events of a session, with times in microseconds from its start."""

    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._origin = time.perf_counter_ns()
        stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")
        self._path = f"{prefix}_{stamp}.json"
        self._events: list[dict[str, Any]] = []

    def now(self) -> int:
        return (time.perf_counter_ns() - self._origin) // 1000

    def add_span(self, name: str, start: int) -> None:
        """Record something that the session has been doing from `start` until now."""
        self._add("Session", name, start, self.now() - start, {})

    def add_call(self, start: int, profile: _native.Profile, provider: str) -> None:
        """Record a call that has just ended, and each kernel in it."""
        self.add_span("model_run", start)
        for event in json.loads(profile.to_trace())["traceEvents"]:
            if event.get("cat") == "kernel":
                name, about = event["name"], event["args"]
                label = f"{next(iter(about['nodes']), name)}_kernel_time"
                about |= {"op_name": name, "provider": provider}
                self._add("Node", label, start + int(event["ts"]), int(event["dur"]), about)

    def write(self) -> str:
        """Write the file, and return its name."""
        try:
            with open(self._path, "w", encoding="utf-8") as file:
                json.dump(self._events, file)
        except OSError as error:
            raise FileError(f"the profile cannot be written: {error}") from error
        return self._path

    def _add(self, kind: str, name: str, start: int, length: int, about: object) -> None:
        if len(self._events) < _MOST_EVENTS:
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            span = {"ph": "X", "ts": start, "dur": length}
            self._events.append({"cat": kind, "name": name, **place, **span, "args": about})
