"""A worker's life: start up, replay, then make a batch for each grant."""

import contextlib
import dataclasses
import faulthandler
import functools
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from resilient_loader.core import messages as p
from resilient_loader.core.feed import END
from resilient_loader.core.map_workers import AUTO, KEEPS_STATE
from resilient_loader.core.positions import LanePosition
from resilient_loader.core.reading import ReaderOptions, location_of
from resilient_loader.replay.hidden_state import watch_global_generators
from resilient_loader.state.delivered import contents_of_files
from resilient_loader.system import kernel, processes
from resilient_loader.worker import cleanup, failures, identity, map_worker, ray_workers, scaling
from resilient_loader.worker.link import Dismissed, Link
from resilient_loader.worker.map_pool import MapPool, MapWorker
from resilient_loader.worker.observer import BadRecordObserver, NothingLeft
from resilient_loader.worker.producer import Producer
from resilient_loader.worker.replay import Replay
from resilient_loader.worker.startup import Startup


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
    watch_global_generators()
    identity.become_child(job.assignment.number + 1)
    if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = failures.refuse_breakpoint
    faulthandler.enable(stack_fd)
    faulthandler.register(processes.STACK_SIGNAL, stack_fd, chain=True)
    startup, observer = Startup(job, pipeline_fd), BadRecordObserver(job, link.send)
    try:
        last = _run(link, job, startup, observer)
    except (SystemExit, Dismissed):
        raise
    except BaseException as error:
        location = location_of(error)
        observer.failed(location)
        last = failures.report(error, location, job, startup.options.recovery)
        if isinstance(error, NothingLeft) and job.suspects:
            last = p.Neighbours(readable=False)
    link.send(last)
    return last


def _run(link: Link, job: p.Job, startup: Startup, observer: BadRecordObserver) -> object:
    """Return the worker's last message."""
    inherited_bytes = kernel.anonymous_bytes()
    link.send(p.Running(os.getpid(), inherited_bytes))
    if job.is_map_worker:
        map_worker.serve(link, job, startup)
    recipe = startup.load(link.send)
    if spoilt := startup.probe(recipe, link) or startup.check_sources(recipe):
        return spoilt
    job = job._replace(position=startup.position(recipe, link))
    recovery, position = startup.options.recovery, job.position
    is_checked = recovery.replay != "state"
    reading = ReaderOptions(
        index=job.assignment.number,
        count=job.assignment.spec.lanes,
        fast=startup.options.fast_path,
        indexed=job.position.source == "indexed",
        observer=observer,
        lookup_bytes=math.inf if job.assignment.names_keys else ReaderOptions.lookup_bytes,
        source_kinds=position.source_kinds or {},
        source=position.source or ("unknown" if position.state else ""),
        trial=position.trial or "",
        recovery=recovery,
        counts=position.counts if position.state else None,
        start=position.start,
        goes_on=position.start.is_ours and not position.made,
        trails=position.trails if is_checked else {},
        samples=position.samples if is_checked else {},
        contents=contents_of_files(position) if is_checked else {},
        notify=lambda topic, text: link.send(p.Notice(topic, text)),
    )
    pool = _map_workers(link, job, startup, reading, inherited_bytes)
    lane = recipe.open(job.assignment.spec, dataclasses.replace(reading, map_workers=pool))
    link.send(p.Loaded(job.position.source))
    replay = Replay(lane, recipe, job, recovery, link.send)
    arrived = replay.run()
    if isinstance(arrived, p.Rerouted):
        return arrived
    job = job._replace(position=arrived.position)
    observer.resumed()
    link.send(p.Resumed(arrived.exact, arrived.unchecked))
    if job.assignment.names_keys:
        keys = lane.keys() if replay.has_remade_the_batch else b""
        labels = lane.delivered((), keys, lane.take()[0])
        return p.Ended(job.position._replace(keys=keys, delivered=labels, ended=True))
    if job.suspects:
        made = next(lane, END) is not END
        replay_has_read = bool(job.position.fingerprint) and not job.position.inexact
        return p.Neighbours(observer.vouches_for_storage(has_made_a_batch=made or replay_has_read))
    return Producer(
        link,
        recipe,
        lane,
        job,
        recovery=recovery,
        observer=observer,
        inherited_bytes=inherited_bytes,
        has_made_all=replay.has_replayed_all,
        pool=pool,
    ).run()


def _map_workers(
    link: Link, job: p.Job, startup: Startup, reading: ReaderOptions, inherited_bytes: int
) -> MapPool | None:
    count, unsaved, options = job.assignment.map_workers, job.position.unsaved, startup.options
    if not count or job.suspects:
        return None
    if unsaved and not unsaved.is_unseeded:
        reading.notify("map workers", f"{KEEPS_STATE} {unsaved.reason}")
        return None
    # Enough for them to build the same nodes.
    known = LanePosition(source=reading.source, source_kinds=job.position.source_kinds)
    is_watched = reading.observer.alone or reading.observer.is_active
    theirs = job._replace(position=known, careful=is_watched, waypoint=None, is_map_worker=True)
    start: Callable[[], MapWorker] = functools.partial(
        map_worker.LocalMapWorker, link, theirs, startup.pipeline_fd
    )
    if options.ray_options is not None:
        start = ray_workers.connect(theirs, startup.pipeline_fd, options.ray_options, options.env)
    pool = MapPool(start, link.send, options.recovery, is_local=options.ray_options is None)
    if count == AUTO:
        scaling.follow_demand(pool, lanes=reading.count, inherited_bytes=inherited_bytes)
    else:
        pool.resize(count)
    if not pool.is_local:
        pool.wait_for_one(min(job.options.startup_timeout / 2, 60))
    return pool


def _outlive_the_trainers_signals() -> None:
    """Forks of user code outlive the warnings too, but their owner must be able to end them."""
    processes.outlive_signals()

    def restore() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)

    os.register_at_fork(after_in_child=restore)
