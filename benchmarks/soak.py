"""Random faults of every kind over a long run, with each batch checked against plain grain.

A fault counts only once there is proof that it struck. The run stops at the first wrong batch.
The faults are shared among five pipelines, which run at the same time.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import json
import logging
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from tqdm import tqdm

from benchmarks import record, saboteur
from resilient_loader import (
    Event,
    FastForward,
    Fault,
    FaultKind,
    Recovered,
    Recovery,
    ResilientLoader,
)
from resilient_loader.cli import measure
from resilient_loader.cli.arguments import at_least
from resilient_loader.trainer.look_ahead import MOST_EXTRA_BATCHES

_PATIENCE_SECONDS = 120
_RESTART, _NEW_LOADER = "restart from a saved state", "restart in a new loader"
# A lane's deepest look-ahead with a buffer of one, and the batches that the trainer may keep.
_MOST_SEGMENTS = 3 + MOST_EXTRA_BATCHES + 12
_MAP_HANG = "map_worker hang"
_THEN_SUCCESSOR = "worker SIGKILL, then its successor"
_THEN_SUPERVISOR = "worker SIGKILL, then the supervisor"
# How many of each come with a thousand faults, and how the loader must report it. What it need not
# report is not counted as a fault.
_FAULTS = {
    "worker SIGKILL": (260, FaultKind.DIED),
    _THEN_SUCCESSOR: (60, FaultKind.DIED),
    "segfault": (130, FaultKind.DIED),
    "os._exit(0)": (100, FaultKind.DIED),
    "sys.exit": (70, FaultKind.DIED),
    "transient OSError": (140, FaultKind.RAISED),
    "memory leak": (40, FaultKind.MEMORY),
    "hang": (20, FaultKind.STALLED),
    "worker SIGSTOP": (20, FaultKind.STALLED),
    "map_worker SIGKILL": (40, FaultKind.DIED),
    "map_worker SIGSTOP": (10, FaultKind.STALLED),
    _MAP_HANG: (10, FaultKind.STALLED),
    "template SIGKILL": (45, FaultKind.TEMPLATE),
    "template SIGSTOP": (3, FaultKind.TEMPLATE),
    "supervisor SIGKILL": (29, FaultKind.SUPERVISOR),
    _THEN_SUPERVISOR: (10, FaultKind.SUPERVISOR),
    "supervisor SIGSTOP": (3, FaultKind.SUPERVISOR),
    "everything SIGKILL": (10, FaultKind.SUPERVISOR),
    "everything SIGTERM": (20, None),
    _RESTART: (45, None),
    _NEW_LOADER: (5, None),
}
# The pipelines take the faults in these turns. The last is slow to start, so it gets a tenth.
_TURNS = [*list(saboteur.PIPELINES)[:-1] * 3, list(saboteur.PIPELINES)[-1]]
_KEPT_BATCHES = 8


class Usage(NamedTuple):
    """What the trainer and the loader's processes hold. `descriptors` leaves out segments."""

    memory: int
    descriptors: int
    segments_per_worker: float


class Soak:
    def __init__(
        self, pipeline: str, order: Path, reference: Iterator[int], rng: random.Random
    ) -> None:
        self._order, self._reference, self._rng = order, reference, rng
        self._reported: list[FaultKind] = []
        self._kept: list[tuple[Any, int]] = []
        self._timed_out = False
        # Many attempts, since a lane that is far ahead meets several faults at one position.
        recovery = Recovery(
            max_attempts=20,
            stall_timeout=0.5,
            startup_timeout=60,
            worker_memory_limit=saboteur.MEMORY_LIMIT,
            max_skipped_records=int(is_mixture := pipeline == "mixture"),
            max_skipped_files=int(is_mixture),
        )
        self._new_loader = lambda: ResilientLoader(
            saboteur.PIPELINES[pipeline](order),
            recovery=recovery,
            map_workers=saboteur.WORKERS * (pipeline == "with_map_workers"),
            on_event=self._on_event,
        )
        self._loader = self._new_loader()
        self.batches = iter(self._loader)
        self.checked = self.inexact = self.fast_forwards = 0

    def read(self, count: int) -> None:
        for _ in range(count):
            batch, expected = next(self.batches), next(self._reference)
            if saboteur.digest(batch) != expected:
                raise RuntimeError(f"batch {self.checked} differs from plain grain's")
            self.checked += 1
            if self._rng.random() < 0.05:
                self._keep(batch, expected)

    def _keep(self, batch: Any, digest: int) -> None:
        """Some batches are held through the next faults, and must not change meanwhile."""
        self._kept.append((batch, digest))
        if len(self._kept) > _KEPT_BATCHES:
            batch, digest = self._kept.pop(0)
            if saboteur.digest(batch) != digest:
                raise RuntimeError(f"a kept batch had changed by batch {self.checked}")

    def strike(self, name: str) -> bool:
        """Causes the fault, and reads on until it is proven to have struck.

        Returns False if a timeout or its lane's end came first, as can happen on a busy machine.
        """
        kind = _FAULTS[name][1]
        lanes = len(self.batches.stats().workers)
        self._read_until("every worker runs", lambda: len(self._workers()) == lanes)
        self._reported.clear()
        self._timed_out = False
        if name in (_RESTART, _NEW_LOADER):
            self._restart(in_new_loader=name == _NEW_LOADER)
            return True
        if name in (_THEN_SUCCESSOR, _THEN_SUPERVISOR):
            return self._strike_twice(name)
        victims = (
            self._order_fault(name) if name in (*saboteur.FAULTS, _MAP_HANG) else self._signal(name)
        )
        if name == _MAP_HANG and not victims:
            return False
        if kind is None:
            self.read(30)
            self.batches.get_state()
            if not any(map(_is_gone, victims)):
                return True
            self._read_until(f"a timeout explains a death after {name}", lambda: self._timed_out)
            return False
        # On a prefetching thread, sys.exit ends that thread alone, and so the worker hangs.
        kinds = {kind, FaultKind.STALLED} if name == "sys.exit" else {kind}

        def is_settled() -> bool:
            overtaken = self._timed_out and all(map(_is_gone, victims))
            return overtaken or not kinds.isdisjoint(self._reported)

        self._read_until(f"{name} is reported", is_settled)
        if kind is not FaultKind.RAISED:
            self._read_until(f"{name} ends its victims", lambda: all(map(_is_gone, victims)))
        return not kinds.isdisjoint(self._reported)

    def _strike_twice(self, name: str) -> bool:
        """The second kill comes as soon as the new worker exists, with no batch read between."""
        if not (first := self._workers()):
            return False
        with contextlib.suppress(psutil.NoSuchProcess):
            self._rng.choice(first).kill()
        new = self._wait_until(
            "a killed worker is replaced", lambda: [w for w in self._workers() if w not in first]
        )
        self._reported.clear()
        supervisor = self._supervisor()
        victim, kind = (new[0] if name == _THEN_SUCCESSOR else supervisor), _FAULTS[name][1]
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
        self._read_until(
            f"{name} is reported",
            lambda: _is_gone(victim) and (kind in self._reported or self._timed_out),
        )
        return kind in self._reported

    def _restart(self, *, in_new_loader: bool) -> None:
        """A new iterator, with new workers, goes on from the state as a file would hold it."""
        state, old = self.batches.get_state(), self._workers()
        if in_new_loader:
            old = measure.family(self._supervisor().pid)
            self.batches.close()  # or the new loader would share its processes
            self._loader.close()
            self._loader = self._new_loader()
        self.batches = iter(self._loader)
        self.batches.set_state(state if isinstance(state, bytes) else json.dumps(state))
        self.read(saboteur.WORKERS)
        self._read_until("the old processes are gone", lambda: all(map(_is_gone, old)))

    def usage(self) -> Usage:
        processes = [psutil.Process(), *measure.family(self._supervisor().pid)]
        descriptors, segments = 0, set()
        for process in processes:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                for link in Path(f"/proc/{process.pid}/fd").iterdir():
                    with contextlib.suppress(FileNotFoundError):
                        if "resilient-loader-segment" in os.readlink(link):
                            segments.add(link.stat().st_ino)
                        else:
                            descriptors += 1
        return Usage(
            measure.memory_bytes(processes),
            descriptors,
            len(segments) / len(self.batches.stats().workers),
        )

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Fault):
            self._reported.append(event.kind)
            self._timed_out |= "stalled" in event.message or "stopped answering" in event.message
        self.inexact += isinstance(event, Recovered) and not event.exact
        self.fast_forwards += isinstance(event, FastForward)

    def _workers(self, kind: str = "workers") -> list[psutil.Process]:
        found = []
        for worker in getattr(self.batches.stats(), kind):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [psutil.Process(worker.pid)] if worker.pid else []
        return found

    def _supervisor(self) -> psutil.Process:
        def find() -> psutil.Process | None:
            with contextlib.suppress(psutil.NoSuchProcess):
                if pid := self.batches.stats().supervisor_pid:  # psutil takes None for this process
                    return psutil.Process(pid)
            return None

        return self._wait_until("a supervisor runs", find)

    def _template(self) -> list[psutil.Process]:
        """Workers that outlive a template are the supervisor's children too, but lead groups."""
        for child in self._supervisor().children():
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(child.pid) != child.pid and not _is_gone(child):
                    return [child]
        return []

    def _order_fault(self, name: str) -> list[psutil.Process]:
        workers = self._workers("map_workers" if name == _MAP_HANG else "workers")
        order = Path(f"{self._order}{'-of-maps' * (name == _MAP_HANG)}")
        for receipt in order.parent.glob(f"{order.name}.*"):
            receipt.unlink()
        draft = order.with_name("draft")
        draft.write_text(name)
        draft.rename(order)
        self._read_until(f"a worker takes the order for {name}", lambda: not order.exists())
        [receipt] = order.parent.glob(f"{order.name}.*")
        victims = [worker for worker in workers if receipt.suffix == f".{worker.pid}"]
        if name == _MAP_HANG and not victims:
            # A killed lane's map worker may take it in its last run, and is ended with no report.
            with contextlib.suppress(psutil.NoSuchProcess):
                taker = psutil.Process(int(receipt.suffix[1:]))
                self._read_until("a dismissed map worker is ended", lambda: _is_gone(taker))
        return victims

    def _signal(self, name: str) -> list[psutil.Process]:
        who, number = name.split()
        if who == "template":
            self._read_until("a template runs", lambda: bool(self._template()))
        kind = "map_workers" if who == "map_worker" else "workers"
        worker = self._rng.choice(self._read_until("a worker runs", lambda: self._workers(kind)))
        supervisor = self._supervisor()
        victims = {
            "worker": [worker],
            "map_worker": [worker],
            "template": self._template(),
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

    def _read_until(self, what: str, condition: Callable[[], Any]) -> Any:
        return self._wait_until(what, condition, lambda: self.read(saboteur.WORKERS))

    def _wait_until(
        self,
        what: str,
        condition: Callable[[], Any],
        meanwhile: Callable[[], None] = lambda: time.sleep(0.001),
    ) -> Any:
        """Returns the first true value of `condition`."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := condition()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"at batch {self.checked}, waited in vain until {what}")
            meanwhile()
        return found


def _is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def _plain_grain(pipeline: str, folder: Path) -> Iterator[Iterator[int]]:
    saboteur.write_files(folder)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(
        target=saboteur.send_reference, args=(theirs, pipeline, folder / saboteur.NEVER)
    )
    process.start()
    theirs.close()
    try:
        yield (digest for run in iter(ours.recv, None) for digest in run)
    finally:
        ours.close()
        process.join()


def _plan(count: int, rng: random.Random) -> list[str]:
    """At least `count` faults, and at least one of each kind, in a random order.

    The last quarter spares the supervisor, so that one lives long enough for a leak to show.
    """
    plan = [name for name, (share, _) in _FAULTS.items() for _ in range(-(-share * count // 1000))]
    early = {_NEW_LOADER, *(n for n, (_, kind) in _FAULTS.items() if kind is FaultKind.SUPERVISOR)}
    return sorted(plan, key=lambda name: rng.uniform(0, 0.75 if name in early else 1))


def _soak(pipeline: str, plan: list[str], batches: int, seed: int) -> dict[str, Any]:
    logging.getLogger("resilient_loader").setLevel(logging.ERROR)
    rng, struck, usage = random.Random(seed), collections.defaultdict(list), []
    with tempfile.TemporaryDirectory() as folder, _plain_grain(pipeline, Path(folder)) as reference:
        soak = Soak(pipeline, Path(folder) / "order", reference, rng)
        try:
            # First, since a worker that the bad record kills would take a fault's proof with it.
            while pipeline == "mixture" and not soak.batches.stats().skipped_records:
                soak.read(10)
            for done, name in enumerate(tqdm(plan, pipeline, unit="fault", mininterval=10), 1):
                soak.read(rng.randrange(15, 30))
                if done % max(len(plan) // 100, 1) == 0:
                    usage.append(soak.usage())
                start = time.monotonic()
                if not any(soak.strike(name) for _ in range(20)):
                    raise TimeoutError(f"the machine is too busy for {name} to be proven")
                struck[name].append(time.monotonic() - start)
                soak.read(batches * done // len(plan) - soak.checked)
            stats = soak.batches.stats()
        except Exception:
            traceback.print_exc()  # now, since the other pipelines may run on for long
            raise
        finally:
            soak.batches.close()
    counts = {"checked": soak.checked, "inexact": soak.inexact, "forwards": soak.fast_forwards}
    skips = stats.skipped_records + stats.skipped_files
    return {"struck": struck, "usage": usage, "skips": skips, **counts}


def main() -> int:
    parser = record.parser(__doc__)
    parser.add_argument("--faults", type=at_least(100), default=10_000, help="at least so many")
    parser.add_argument("--batches", type=at_least(1), default=100_000, help="at least so many")
    parser.add_argument("--seed", type=int, default=0, help="chooses the faults and their order")
    args = parser.parse_args()
    plans = collections.defaultdict(list)
    for pipeline, name in zip(
        itertools.cycle(_TURNS), _plan(args.faults, random.Random(args.seed))
    ):
        plans["with_map_workers" if name.startswith("map_worker") else pipeline].append(name)
    count = len(plans)
    with concurrent.futures.ProcessPoolExecutor(
        count, multiprocessing.get_context("spawn")
    ) as pool:
        futures = {
            name: pool.submit(_soak, name, plans[name], args.batches // count + 1, args.seed + n)
            for n, name in enumerate(saboteur.PIPELINES)
        }
        runs = {name: future.result() for name, future in futures.items()}
    struck = {name: [s for run in runs.values() for s in run["struck"][name]] for name in _FAULTS}
    figures = {
        "faults": [[name, len(times), statistics.median(times)] for name, times in struck.items()]
    }
    print(tables(figures))
    above = (FaultKind.TEMPLATE, FaultKind.SUPERVISOR)
    of_those = sum(len(times) for name, times in struck.items() if _FAULTS[name][1] in above)
    of_map_workers = sum(len(times) for name, times in struck.items() if "map_worker" in name)
    faults = sum(len(times) for name, times in struck.items() if _FAULTS[name][1])
    checked, inexact, forwards = (
        sum(run[key] for run in runs.values()) for key in ("checked", "inexact", "forwards")
    )
    targets = [
        record.target("faults that struck", faults, "at least", 10_000),
        record.target(
            "those that struck the supervisor or the template", of_those, "at least", 1000
        ),
        record.target("those that struck a map worker", of_map_workers, "at least", 600),
        record.target("batches, all equal to plain grain's", checked, "at least", 100_000),
        record.target("inexact recoveries", inexact, "at most", 0),
        record.target("fast-forwards", forwards, "at most", 0),
        record.target("bad records and files, skipped", runs["mixture"]["skips"], "at least", 2),
        *_flatness([run["usage"] for run in runs.values()]),
    ]
    return record.finish("soak", args.output, figures, targets)


def _flatness(runs: list[list[Usage]]) -> Iterator[dict[str, Any]]:
    """A stretch's level is its lowest reading, which a leak raises.

    Other readings swing, because workers that outlive a template keep its pages until they end.
    """
    for field, name in (("memory", "memory"), ("descriptors", "descriptors other than segments")):
        growths = []
        for series in ([getattr(reading, field) for reading in usage] for usage in runs):
            levels = [min(series[i : i + 10]) for i in range(0, len(series) - 9, 10)]
            growths.append(max(levels) / levels[0])
        yield record.target(
            f"{name}, highest stretch against first", max(growths), "at most", 1.1, "x"
        )
    most = max(reading.segments_per_worker for usage in runs for reading in usage)
    yield record.target("segments for each worker, at the most", most, "at most", _MOST_SEGMENTS)


def tables(result: dict[str, Any]) -> str:
    return record.table(["fault", "struck", "median seconds to the proof"], result["faults"])


if __name__ == "__main__":
    sys.exit(main())
