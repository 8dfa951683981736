"""Random faults of every kind over a long run, with each batch checked against plain grain.

A fault counts only once there is proof that it struck. The run stops at the first wrong batch.
"""

import collections
import contextlib
import logging
import multiprocessing
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from benchmarks import record, saboteur
from resilient_loader import Event, Fault, FaultKind, Recovery, ResilientLoader
from resilient_loader.cli import measure
from resilient_loader.cli.arguments import at_least

_PATIENCE_SECONDS = 120
# Each fault's share of a thousand, and how the loader must report it. A new template takes seconds,
# so the faults that need one are rare.
_FAULTS = {
    "worker SIGKILL": (290, FaultKind.DIED),
    "segfault": (150, FaultKind.DIED),
    "os._exit(0)": (120, FaultKind.DIED),
    "sys.exit": (80, FaultKind.DIED),
    "transient OSError": (150, FaultKind.RAISED),
    "memory leak": (75, FaultKind.MEMORY),
    "hang": (30, FaultKind.STALLED),
    "worker SIGSTOP": (30, FaultKind.STALLED),
    "everything SIGTERM": (60, None),
    "template SIGKILL": (4, FaultKind.TEMPLATE),
    "template SIGSTOP": (2, FaultKind.TEMPLATE),
    "supervisor SIGKILL": (4, FaultKind.SUPERVISOR),
    "supervisor SIGSTOP": (2, FaultKind.SUPERVISOR),
    "everything SIGKILL": (3, FaultKind.SUPERVISOR),
}


class Soak:
    def __init__(self, order: Path, reference: Iterator[int], rng: random.Random) -> None:
        self._order, self._reference, self._rng = order, reference, rng
        self._reported: list[FaultKind] = []
        recovery = Recovery(
            stall_timeout=0.5, startup_timeout=15, worker_memory_limit=saboteur.MEMORY_LIMIT
        )
        loader = ResilientLoader(saboteur.build(order), recovery=recovery, on_event=self._on_event)
        self.batches = iter(loader)
        self.checked = 0

    def read(self, count: int) -> None:
        for _ in range(count):
            if saboteur.digest(next(self.batches)) != next(self._reference):
                raise RuntimeError(f"batch {self.checked} differs from plain grain's")
            self.checked += 1

    def strike(self, name: str) -> None:
        """Causes the fault, and reads on until it is proven to have struck."""
        kind = _FAULTS[name][1]
        self._read_until("every worker runs", lambda: len(self._workers()) == saboteur.WORKERS)
        self._reported.clear()
        victims = self._order_fault(name) if name in saboteur.FAULTS else self._signal(name)
        if kind is None:
            self.read(30)
            self.batches.get_state()
            if any(map(_is_gone, victims)):
                raise RuntimeError(f"{name} ended a process")
            return
        self._read_until(f"{name} is reported", lambda: kind in self._reported)
        if kind is not FaultKind.RAISED:
            self._read_until(f"{name} ends its victims", lambda: all(map(_is_gone, victims)))

    def usage(self) -> tuple[int, int]:
        """The memory and the open descriptors of the trainer and the loader's processes."""
        processes = [psutil.Process(), *measure.family(self.batches.stats().supervisor_pid)]
        descriptors = 0
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                descriptors += process.num_fds()
        return measure.memory_bytes(processes), descriptors

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Fault):
            self._reported.append(event.kind)

    def _workers(self) -> list[psutil.Process]:
        found = []
        for worker in self.batches.stats().workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [psutil.Process(worker.pid)] if worker.pid else []
        return found

    def _order_fault(self, name: str) -> list[psutil.Process]:
        workers = self._workers()
        for receipt in self._order.parent.glob(f"{self._order.name}.*"):
            receipt.unlink()
        draft = self._order.with_name("draft")
        draft.write_text(name)
        draft.rename(self._order)
        self._read_until(f"a worker takes the order for {name}", lambda: not self._order.exists())
        [receipt] = self._order.parent.glob(f"{self._order.name}.*")
        return [worker for worker in workers if receipt.suffix == f".{worker.pid}"]

    def _signal(self, name: str) -> list[psutil.Process]:
        who, number = name.split()
        worker = self._rng.choice(self._workers())
        supervisor = psutil.Process(self.batches.stats().supervisor_pid)
        victims = {
            "worker": [worker],
            "template": [worker.parent()],
            "supervisor": [supervisor],
            "everything": measure.family(supervisor.pid),
        }[who]
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.send_signal(signal.Signals[number])
        if who == "template":  # It is missed only when a worker has to be forked.
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        return victims

    def _read_until(self, what: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"at batch {self.checked}, waited in vain until {what}")
            self.read(saboteur.WORKERS)


def _is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def _plain_grain(folder: Path) -> Iterator[Iterator[int]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=saboteur.send_reference, args=(theirs, folder / "never"))
    process.start()
    theirs.close()
    try:
        yield (digest for run in iter(ours.recv, None) for digest in run)
    finally:
        ours.close()
        process.join()


def _plan(count: int, rng: random.Random) -> list[str]:
    """At least `count` faults, and at least one of each kind, in a random order."""
    plan = [name for name, (share, _) in _FAULTS.items() for _ in range(-(-share * count // 1000))]
    rng.shuffle(plan)
    return plan


def main() -> int:
    parser = record.parser(__doc__)
    parser.add_argument("--faults", type=at_least(1), default=1000, help="at least so many")
    parser.add_argument("--batches", type=at_least(1), default=100_000, help="at least so many")
    parser.add_argument("--seed", type=int, default=0, help="chooses the faults and their order")
    args = parser.parse_args()
    logging.getLogger("resilient_loader").setLevel(logging.ERROR)
    rng = random.Random(args.seed)
    plan = _plan(args.faults, rng)
    struck, usage = collections.defaultdict(list), []
    with tempfile.TemporaryDirectory() as folder, _plain_grain(Path(folder)) as reference:
        soak = Soak(Path(folder) / "order", reference, rng)
        with soak.batches:
            for done, name in enumerate(tqdm(plan, unit="fault", disable=None), 1):
                soak.read(rng.randrange(30, 60))
                if done % max(len(plan) // 100, 1) == 0:
                    usage.append(soak.usage())
                start = time.monotonic()
                soak.strike(name)
                struck[name].append(time.monotonic() - start)
                soak.read(args.batches * done // len(plan) - soak.checked)
            inexact = soak.batches.stats().inexact_recoveries
    figures = {
        "faults": [[name, len(struck[name]), statistics.median(struck[name])] for name in _FAULTS],
        "memory_bytes_and_descriptors": usage,
    }
    print(tables(figures))
    targets = [
        record.target("faults that struck", sum(map(len, struck.values())), "at least", 1000),
        record.target("batches in a row equal to plain grain's", soak.checked, "at least", 100_000),
        record.target("inexact recoveries", inexact, "at most", 0),
        *_flatness(usage),
    ]
    return record.finish("soak", args.output, figures, targets)


def _flatness(usage: list[tuple[int, int]]) -> Iterator[dict[str, Any]]:
    """The worst stretch counts, not the last: a new supervisor would hide the old one's leak."""
    for name, series in zip(("memory", "descriptors"), zip(*usage, strict=True), strict=True):
        levels = [statistics.median(series[i : i + 5]) for i in range(0, len(series), 5)]
        growth = max(levels) / levels[0]
        yield record.target(f"{name}, highest stretch against first", growth, "at most", 1.1, "x")


def tables(result: dict[str, Any]) -> str:
    return record.table(["fault", "struck", "median seconds to the proof"], result["faults"])


if __name__ == "__main__":
    sys.exit(main())
