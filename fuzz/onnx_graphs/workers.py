"""Checking seeds in other processes, so that a crash or a hang of either engine ends only one."""

import contextlib
import gc
import multiprocessing
import os
import time
import traceback
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

from .check import Engine, Failure, Outcome, check, on_tenfuse

#: The seconds after which ONNX Runtime counts as hanging, and those after which tenfuse does.
PATIENCE = (15.0, 120.0)


def _serve(pipe: Connection, in_tenfuse: Any, engine: Engine) -> None:
    # The onnx inside ONNX Runtime warns of each experimental operator, whatever the log level.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    # Nothing that was imported is garbage, and passing over it would take much of the time.
    gc.freeze()
    while True:
        seed = pipe.recv()
        try:
            pipe.send(check(seed, engine, lambda: setattr(in_tenfuse, "value", True)))
        except Exception as error:
            # A fault of the fuzzer must not pass for a crash of ONNX Runtime.
            failure = Failure(f"unexpected {error!r}", traceback.format_exc())
            pipe.send(Outcome(seed, failure=failure))


class _Worker:
    def __init__(self, engine: Engine) -> None:
        context = multiprocessing.get_context("forkserver")
        # ONNX Runtime crashes on about one graph in a hundred, so a new worker must be cheap.
        context.set_forkserver_preload([__name__])
        self.pipe, other = context.Pipe()
        self.in_tenfuse = context.RawValue("b")
        self.process = context.Process(target=_serve, args=(other, self.in_tenfuse, engine))
        self.process.start()
        other.close()
        self.seed, self.since, self.served = 0, 0.0, 0

    def start(self, seed: int) -> None:
        self.seed, self.since, self.served = seed, time.monotonic(), self.served + 1
        self.in_tenfuse.value = False
        self.pipe.send(seed)

    def hangs(self) -> bool:
        return time.monotonic() - self.since > PATIENCE[bool(self.in_tenfuse.value)]

    def outcome(self) -> Outcome | None:
        """None if it has crashed or is still busy."""
        with contextlib.suppress(EOFError, ConnectionError):
            if self.pipe.poll():
                outcome: Outcome = self.pipe.recv()
                return outcome
        return None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def check_all(seeds: Iterable[int], jobs: int, engine: Engine = on_tenfuse) -> Iterator[Outcome]:
    waiting = list(seeds)[::-1]
    busy: list[_Worker] = []

    def employ(worker: _Worker | None) -> None:
        if waiting:
            busy.append(worker or _Worker(engine))
            busy[-1].start(waiting.pop())
        elif worker:
            worker.stop()

    try:
        for _ in range(jobs):
            employ(None)
        while busy:
            ready = wait([worker.pipe for worker in busy], timeout=1)
            for worker in [x for x in busy if x.pipe in ready or x.hangs()]:
                busy.remove(worker)
                if outcome := worker.outcome():
                    employ(worker)
                    yield outcome
                    continue
                worker.stop()
                if not worker.in_tenfuse.value:
                    yield Outcome(worker.seed, crashes_reference=True)
                elif worker.served > 1:
                    # ONNX Runtime may have spoiled the heap for an earlier seed.
                    waiting.append(worker.seed)
                else:
                    kind = "a crash" if worker.pipe in ready else "a hang"
                    yield Outcome(worker.seed, True, failure=Failure(kind, "No model came back."))
                employ(None)
    finally:
        for worker in busy:
            worker.stop()
