"""A worker's life: start up, replay, then make a batch for each grant."""

import faulthandler
import os
import pickle
import signal
import traceback
from typing import Any, NoReturn

import psutil

from resilient_loader.core import messages as p
from resilient_loader.core.reading import ReaderOptions
from resilient_loader.errors import ConfigError, LoaderError, WorkerFailedError
from resilient_loader.pipelines import blame
from resilient_loader.pipelines.blueprint import Blueprint, LaneIterator
from resilient_loader.shipping.pipeline_file import UnpicklingFailed
from resilient_loader.state.shapes import is_past
from resilient_loader.system import processes
from resilient_loader.transport import exceptions
from resilient_loader.transport.classes import dumps_reply
from resilient_loader.transport.encoding import EncodedBatch
from resilient_loader.transport.fingerprint import fingerprint
from resilient_loader.worker.forks import reseed
from resilient_loader.worker.link import Link
from resilient_loader.worker.observer import RecordObserver
from resilient_loader.worker.replay import CutShort, Replay, Reroute, is_milestone
from resilient_loader.worker.startup import Startup


def main(fd: int) -> NoReturn:
    """Never returns, and runs no exit handlers: they would be the template's."""
    status, processes.is_ours = 1, True
    try:
        _serve(Link(fd))
        status = 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status & 0xFF)


def _serve(link: Link) -> None:
    _outlive_the_trainers_signals()
    reseed()
    job, (pipeline_fd, stack_fd) = link.receive()
    faulthandler.enable(stack_fd)
    faulthandler.register(processes.STACK_SIGNAL, stack_fd, chain=True)
    retry_on: tuple[type[BaseException], ...] = ()
    startup = None
    try:
        startup = Startup(job, pipeline_fd)
        retry_on = startup.orders.recovery.retry_on
        link.send(_run(link, job, startup))
    except Reroute as reroute:
        link.send(reroute.message)
    except SystemExit:
        raise
    except BaseException as error:
        link.send(_raised(error, retry_on, keyed=startup is not None and startup.reads_by_key))


def _outlive_the_trainers_signals() -> None:
    """With a handler, not by ignoring them: programs that user code starts would inherit that."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    for number in numbers:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)

    def restore() -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    os.register_at_fork(after_in_child=restore)


def _raised(
    error: BaseException, retry_on: tuple[type[BaseException], ...], *, keyed: bool
) -> p.Raised:
    cause, record = error.__cause__, blame.record_of(error)
    if isinstance(error, CutShort):
        report = exceptions.pack(WorkerFailedError(*error.args))
        return p.Raised(report, retryable=True, final=False, short=True)
    if isinstance(error, UnpicklingFailed) and cause is not None:
        if isinstance(cause, retry_on) or processes.limit_advice(cause):
            cause.add_note(f"It was raised while {error} was unpickled.")
            error = cause
        else:
            error = ConfigError(
                f"{error} cannot be unpickled in a worker ({type(cause).__name__}: {cause})"
            )
            error.__cause__ = cause
    final = isinstance(error, LoaderError)
    return p.Raised(exceptions.pack(error), isinstance(error, retry_on), final, record * keyed)


def _run(link: Link, job: p.Job, startup: Startup) -> object:
    """Return the worker's last message."""
    inherited_bytes = processes.anonymous_bytes(psutil.Process())
    blueprint, position = startup.load()
    spec, number, _ = job.assignment
    recovery, observer = startup.orders.recovery, RecordObserver(job, link.send)
    tuning = ReaderOptions(
        index=number,
        count=spec.lanes,
        fast=startup.orders.fast_path,
        indexed=position.source == "indexed",
        watch=observer.watch,
    )
    lane = blueprint.open(spec, tuning)
    link.send(p.Loaded(position.source))
    hidden_state = position.source == "streams" or blueprint.may_hold_records_back
    job = job._replace(position=position)
    replay = Replay(lane, job, recovery, hidden_state=hidden_state, send=link.send)
    position, exact = replay.run()
    if exact and position.fingerprint:  # a state that has been through JSON may have lost detail
        position = position._replace(state=_pickled(lane.get_state()))
    observer.resumed()
    link.send(p.Resumed(exact and not replay.unchecked, replay.unchecked))
    if job.suspects:
        made = next(lane, _END) is not _END
        replay_has_read = bool(position.fingerprint) and not position.inexact
        return p.Neighbours(readable=made or observer.has_read or replay_has_read)
    # Replacing a lane that fast-forwards would cost more and more as the run goes on.
    exempt = position.forward or recovery.replay == "from_start"
    limit = None if exempt else recovery.worker_memory_limit
    gauge = _MemoryGauge(limit, inherited_bytes)
    return _work(link, blueprint, lane, position, observer, gauge, recovery.retry_on)


_END = object()


class _MemoryGauge:
    def __init__(self, limit: int | None, inherited_bytes: int) -> None:
        self._limit = limit
        self._inherited_bytes = inherited_bytes
        self._process = psutil.Process()

    def excess(self) -> p.OverMemory | None:
        if self._limit is None:
            return None
        private_bytes = processes.anonymous_bytes(self._process) - self._inherited_bytes
        return p.OverMemory(private_bytes) if private_bytes > self._limit else None


def _work(
    link: Link,
    blueprint: Blueprint,
    lane: LaneIterator,
    position: p.LanePosition,
    observer: RecordObserver,
    gauge: _MemoryGauge,
    retry_on: tuple[type[BaseException], ...],
) -> p.Ended | p.OverMemory:
    encoded = None
    while True:
        link.wait_for_grant()
        try:
            batch = next(lane)
        except StopIteration:
            if (
                encoded is None
                and position.state
                and is_past(pickle.loads(position.state), lane.get_state())
            ):
                raise CutShort from None  # within the last batch of the replay
            return p.Ended(position._replace(ended=True))
        if encoded is None or not encoded.refill(batch):
            encoded = _encode(blueprint.as_delivered(batch), retry_on)
        segment, inline = link.store(encoded)
        # Only now, when rows that were still to be stacked have been.
        position = _after(position, fingerprint(batch), lane.get_state())
        link.send(p.BatchReady(position, encoded.skeleton, encoded.nbytes, segment, inline))
        if position.skipped:
            position = position._replace(skipped=())
        del batch
        observer.batch_made()
        if bloated := gauge.excess():
            return bloated


def _encode(batch: Any, retry_on: tuple[type[BaseException], ...]) -> EncodedBatch:
    try:
        return EncodedBatch(batch)
    except Exception as error:
        # Some objects read their data only when they are pickled.
        if isinstance(error, (*retry_on, OSError, MemoryError)):
            raise
        raise ConfigError(
            f"a batch cannot be pickled ({type(error).__name__}: {error}), so it cannot leave "
            "its worker; have the last stage return arrays and plain Python values"
        ) from error


def _pickled(state: Any) -> bytes:
    try:
        return pickle.dumps(state, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):  # it holds a class of the main script
        return dumps_reply(state)


def _after(position: p.LanePosition, made: str, state: Any) -> p.LanePosition:
    batches = position.batches + 1
    return position._replace(
        batches=batches,
        state=_pickled(state),
        before=position.state,
        fingerprint=made,
        milestones=(*position.milestones, made) if is_milestone(batches) else position.milestones,
    )
