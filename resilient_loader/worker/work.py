"""A worker's life: start up, replay, then make a batch for each grant."""

import contextlib
import faulthandler
import os
import signal
import traceback
from typing import NoReturn

from resilient_loader.core import messages as p
from resilient_loader.core.adapter import CutShort
from resilient_loader.core.feed import END
from resilient_loader.core.outages import Prospect, is_retried, prospect
from resilient_loader.core.positions import STREAMS
from resilient_loader.core.reading import ReaderOptions
from resilient_loader.errors import LoaderError, PicklingError, WorkerFailedError
from resilient_loader.shipping.pipeline_file import UnpicklingFailed
from resilient_loader.system import kernel, processes
from resilient_loader.transport import exceptions
from resilient_loader.worker import cleanup
from resilient_loader.worker.link import Dismissed, Link
from resilient_loader.worker.observer import BadRecordObserver
from resilient_loader.worker.producer import Producer
from resilient_loader.worker.replay import Replay
from resilient_loader.worker.startup import Startup

_CUT_SHORT = (
    "the data ended during a replay, before the last batch that had been delivered. The source was "
    "cut off, or has shrunk since; restore it, and go on from get_state()"
)


def main(fd: int) -> NoReturn:
    status, processes.is_ours = 1, True
    try:
        link = Link(fd)  # open until the exit, which the supervisor learns of by it
        is_replaced = False
        with contextlib.suppress(Dismissed):
            is_replaced = not isinstance(_serve(link), p.Ended)
        cleanup.run(exit_handlers=not is_replaced)
        status = 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status & 0xFF)


def _serve(link: Link) -> object:
    """Send the worker's last message, and return it."""
    _outlive_the_trainers_signals()
    job, (pipeline_fd, stack_fd) = link.receive()
    faulthandler.enable(stack_fd)
    faulthandler.register(processes.STACK_SIGNAL, stack_fd, chain=True)
    startup = Startup(job, pipeline_fd)
    try:
        last = _run(link, job, startup)
    except (SystemExit, Dismissed):
        raise
    except BaseException as error:
        last = _raised(error, job, startup)
    link.send(last)
    return last


def _run(link: Link, job: p.Job, startup: Startup) -> object:
    """Return the worker's last message."""
    inherited_bytes = kernel.anonymous_bytes()
    link.send(p.Running(os.getpid(), inherited_bytes))
    recipe = startup.load()
    recipe.check_data()
    if probed := startup.probe(recipe, link):
        return probed
    job = job._replace(position=startup.position(recipe, link))
    recovery, observer = startup.options.recovery, BadRecordObserver(job, link.send)
    reading = ReaderOptions(
        index=job.assignment.number,
        count=job.assignment.spec.lanes,
        fast=startup.options.fast_path,
        indexed=job.position.source == "indexed",
        observer=observer,
        traced=job.assignment.traced,
        recovery=recovery,
    )
    lane = recipe.open(job.assignment.spec, reading)
    link.send(p.Loaded(job.position.source))
    replay = Replay(lane, recipe, job, recovery, link.send)
    arrived = replay.run()
    if isinstance(arrived, p.Rerouted):
        return arrived
    job = job._replace(position=arrived.position)
    observer.resumed()
    link.send(p.Resumed(arrived.exact, arrived.unchecked))
    if job.suspects:
        made = next(lane, END) is not END
        replay_has_read = bool(job.position.fingerprint) and not job.position.inexact
        return p.Neighbours(readable=made or observer.has_read or replay_has_read)
    return Producer(
        link,
        recipe,
        lane,
        job,
        recovery=recovery,
        observer=observer,
        inherited_bytes=inherited_bytes,
        has_made_all=replay.has_replayed_all,
    ).run()


def _outlive_the_trainers_signals() -> None:
    """Forks of user code outlive the warnings too, but their owner must be able to end them."""
    processes.outlive_signals()

    def restore() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)

    os.register_at_fork(after_in_child=restore)


def _raised(error: BaseException, job: p.Job, startup: Startup) -> p.Raised:
    if isinstance(error, CutShort):
        report = exceptions.pack(WorkerFailedError(_CUT_SHORT))
        return p.Raised(report, retryable=True, final=False, short=True)
    cause, recovery = error.__cause__, startup.options.recovery
    record = startup.recipe.record_of(error) if startup.recipe else ""
    if isinstance(error, UnpicklingFailed) and cause is not None:
        if is_retried(cause, recovery) or processes.limit_advice(cause):
            cause.add_note(f"It was raised while {error} was unpickled.")
            error = cause
        else:
            error = PicklingError(
                f"{error} cannot be unpickled in a worker ({type(cause).__name__}: {cause})"
            )
            error.__cause__ = cause
    keyed = job.position.source not in STREAMS and not job.position.bookmark
    retryable, final = is_retried(error, recovery), isinstance(error, LoaderError)
    outlook = prospect(error)
    is_in_doubt = not (retryable or final or outlook is Prospect.PERMANENT)
    if is_in_doubt and startup.recipe and startup.recipe.is_from_a_source(error):
        names = [kind.__name__ for kind in (*(recovery.retry_on or (OSError,)), type(error))]
        error.add_note(
            "It came from a source, and was not retried. If it is a passing failure of storage, "
            "raise an OSError from it there, or retry only what you list: "
            f"Recovery(retry_on=({', '.join(names)}))."
        )
    report, is_outage = exceptions.pack(error), retryable and outlook is Prospect.OUTAGE
    return p.Raised(report, retryable, final, record if keyed else "", is_outage=is_outage)
