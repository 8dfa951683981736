"""Run a contender in trainer processes of its own, so that what is counted is its alone."""

import contextlib
import dataclasses
import gc
import multiprocessing
import time
from multiprocessing.connection import Connection
from typing import Any

import psutil

from benchmarks import contenders
from resilient_loader.cli import measure

_PATIENCE_SECONDS = 300
_ADDED = ("batches", "batches_per_second", "bytes_per_second", "cores", "memory_bytes")


class Contender:
    """Starts at once. The bare loop has no workers, so it is one trainer for each."""

    def __init__(self, name: str, case: str) -> None:
        self.name = name
        self._trainers = []
        context = multiprocessing.get_context("spawn")
        for _ in range(contenders.WORKERS if name == contenders.BARE else 1):
            ours, theirs = context.Pipe()
            process = context.Process(target=_train, args=(theirs, name, case))
            process.start()
            theirs.close()
            self._trainers.append((process, ours))

    def wait_until_ready(self) -> None:
        self._answers()
        self._wait_until_idle()

    def time(self, seconds: float, buffered: int) -> dict[str, float]:
        """Drains `buffered` batches, times one stretch, and waits until all is idle."""
        for _, pipe in self._trainers:
            pipe.send((seconds, buffered))
        result = _combined(self._answers())
        self._wait_until_idle()
        return result

    def dismiss(self) -> None:
        for _, pipe in self._trainers:
            pipe.close()

    def close(self) -> None:
        family = self.family()
        self.dismiss()
        for process, _ in self._trainers:
            process.join(30)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def family(self) -> list[psutil.Process]:
        return [p for t, _ in self._trainers if t.is_alive() for p in measure.family(t.pid)]

    def _answers(self) -> list[Any]:
        if not all(pipe.poll(_PATIENCE_SECONDS) for _, pipe in self._trainers):
            raise TimeoutError(f"{self.name} did not answer")
        try:
            return [pipe.recv() for _, pipe in self._trainers]
        except EOFError:
            raise RuntimeError(f"{self.name} failed; its traceback is above") from None

    def _wait_until_idle(self) -> None:
        """It fills its buffers when it is left alone, which would slow the next contender."""
        family, deadline = self.family(), time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            before = measure.cpu_seconds(family)
            time.sleep(0.1)
            if measure.cpu_seconds(family) - before < 0.005:
                return
        raise TimeoutError(f"{self.name} keeps working while nothing is read from it")


def _train(pipe: Connection, name: str, case: str) -> None:
    batches = contenders.open_batches(name, case)
    measure.discard(batches, 0, 1)
    measure.discard(batches, 1, 2 * contenders.WORKERS)  # Past first reads and first segments.
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send(None)
        while True:
            seconds, buffered = pipe.recv()
            if hasattr(batches, "stats"):
                buffered += sum(worker.buffered for worker in batches.stats().workers)
            measure.discard(batches, seconds / 5, buffered)
            result = measure.measure(batches, seconds, workers=contenders.WORKERS)
            pipe.send(dataclasses.asdict(result))
    del batches
    gc.collect()  # grain's workers end when its iterator is collected.


def _combined(parts: list[dict[str, float]]) -> dict[str, float]:
    sums = {name: sum(part[name] for part in parts) for name in parts[0] if name != "data_ended"}
    return {name: total if name in _ADDED else total / len(parts) for name, total in sums.items()}
