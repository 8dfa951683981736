"""Run a contender in trainer processes of its own, so that what is counted is its alone."""

import contextlib
import dataclasses
import gc
import multiprocessing
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from benchmarks import contenders
from resilient_loader.cli import measure

_PATIENCE_SECONDS = 300
_ADDED = ("batches", "batches_per_second", "bytes_per_second", "cores", "memory_bytes")


class Contender:
    """Starts at once. The bare loop has no workers, so it is one trainer for each."""

    def __init__(self, name: str, case: str, folder: Path) -> None:
        self.name = name
        self._trainers = []
        context = multiprocessing.get_context("spawn")
        for _ in range(contenders.WORKERS if name == contenders.BARE else 1):
            ours, theirs = context.Pipe()
            process = context.Process(target=_train, args=(theirs, name, case, folder))
            process.start()
            theirs.close()
            self._trainers.append((process, ours))

    def wait_until_ready(self) -> None:
        self._answers()
        self._wait_until_idle()

    def time(self, seconds: float, rounds: int, buffered: int) -> list[dict[str, float]]:
        """Drains `buffered` batches, times `rounds` stretches, and waits until all is idle."""
        for _, pipe in self._trainers:
            pipe.send((seconds, rounds, 1 if self.name == contenders.BARE else buffered))
        results = [_combined(parts) for parts in zip(*self._answers(), strict=True)]
        self._wait_until_idle()
        return results

    def dismiss(self) -> None:
        for _, pipe in self._trainers:
            pipe.close()

    def close(self) -> None:
        family = self._family()
        self.dismiss()
        for process, _ in self._trainers:
            process.join(30)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _family(self) -> list[psutil.Process]:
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
        family, deadline = self._family(), time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            before = measure.cpu_seconds(family)
            time.sleep(0.15)
            if measure.cpu_seconds(family) - before < 0.005:
                return
        raise TimeoutError(f"{self.name} keeps working while nothing is read from it")


def _train(pipe: Connection, name: str, case: str, folder: Path) -> None:
    batches = contenders.open_batches(name, case, folder)
    measure.discard(batches, 0, 2 * contenders.WORKERS)
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send(None)
        while True:
            seconds, rounds, buffered = pipe.recv()
            measure.discard(batches, seconds / 5, buffered)
            results = []
            for _ in range(rounds):
                results.append(measure.measure(batches, seconds, workers=contenders.WORKERS))
                measure.discard(batches, 0, 8 if len(results) < rounds else 1)
            pipe.send([dataclasses.asdict(result) for result in results])
    del batches
    gc.collect()  # grain's workers end when its iterator is collected.


def _combined(parts: tuple[dict[str, float], ...]) -> dict[str, float]:
    sums = {name: sum(part[name] for part in parts) for name in parts[0] if name != "data_ended"}
    return {name: total if name in _ADDED else total / len(parts) for name, total in sums.items()}
