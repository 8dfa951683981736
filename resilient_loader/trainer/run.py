"""One iterator's use of a pool: its pickled pipelines, and the lanes that run them."""

import collections
import contextlib
import threading
import time

import psutil

from resilient_loader.core import messages as p
from resilient_loader.core.adapter import Adapter
from resilient_loader.core.feed import Position, fast_forwards
from resilient_loader.core.positions import source_stats
from resilient_loader.errors import ClosedError, ConfigError
from resilient_loader.options import HostOptions
from resilient_loader.shipping import packages, script
from resilient_loader.shipping.pipeline_file import PickledPipeline, PipelineFile
from resilient_loader.shipping.settings import Settings
from resilient_loader.shipping.worker_options import WorkerOptions
from resilient_loader.state.records import MAX_WORKERS
from resilient_loader.stats import StageStats, Stats, WorkerStats
from resilient_loader.system import kernel, processes
from resilient_loader.trainer.client import SupervisorClient
from resilient_loader.trainer.lane_buffer import LaneBuffer, RunCounters
from resilient_loader.trainer.launch import Launch
from resilient_loader.trainer.pool import ProcessPool

_ON_DISK = p.Notice(
    "memory files",
    "this system has no anonymous files in memory, or forbids them, so batches go through unlinked "
    "files in $TMPDIR. If that is a disk, point it at a tmpfs.",
)


class Run:
    """The lanes of one iterator. Any thread may call its methods."""

    def __init__(
        self, pool: ProcessPool, options: HostOptions, *, always_probe: bool = False
    ) -> None:
        if processes.is_ours:
            raise ConfigError(
                "a loader was started inside a worker. Workers import the modules that define the "
                'pipeline\'s stages, so in those, iterate only under `if __name__ == "__main__":`'
            )
        self.options, self.reporter, self.counters = options, pool.reporter, RunCounters()
        if kernel.forbids_memory_files():
            self.reporter.notice(_ON_DISK, None)
        self.launch = Launch.now(options, pool.journal())
        self._pool, self._file = pool, PipelineFile()
        self._worker_options = WorkerOptions(
            recovery=options.recovery,
            fast_path=options.fast_path,
            always_probe=always_probe,
            ray_options=options.ray_options,
            env=options.worker_env,
        )
        self._earlier_restarts = pool.reporter.restarts
        self._lock = threading.RLock()
        self._client: SupervisorClient | None = None
        self._buffers: dict[LaneBuffer, None] = {}
        self._leaving: collections.deque[int | None] = collections.deque(maxlen=MAX_WORKERS)
        self._imports: tuple[str, ...] = ()
        self._closed = False

    @property
    def has_ended(self) -> bool:
        buffers = list(self._buffers)
        return bool(buffers) and all(buffer.position.ended for buffer in buffers)

    def ship(self, adapter: Adapter) -> PickledPipeline:
        """Pickle a pipeline as it is now, in the order in which a worker takes its parts."""
        self.launch.journal.update()  # a factory may have imported more
        main = script.for_workers(self.options.import_main, has_own_workers=adapter.has_own_workers)
        settings = Settings.of_this_process(self.options.preload, main)
        parts = [
            ("the script's settings", settings),
            ("Recovery.retry_on or ray_options", self._worker_options),
            *adapter.parts(),
        ]
        has_init = dict(parts)["worker_init_fn"] is not None
        if self._client is None:
            self.launch = self.launch._replace(has_worker_init_fn=has_init)
        pickled = self._file.pack(parts)
        # The script's functions travel by value, with no more than the modules that they name.
        modules = [name for name in pickled.modules if name != "__main__"]
        modules += ["pyarrow", "pandas"] * adapter.reads_parquet
        # That function may set what a package reads as it is imported.
        self._imports += packages.needed_by(["__main__"] * bool(main) + modules * (not has_init))
        return pickled

    def warm_up(self) -> SupervisorClient:
        with self._lock:
            if self._closed:
                raise ClosedError
            self._client = client = self._pool.acquire(self)
            client.import_ahead(self._imports)
        return client

    def open(self, buffer: LaneBuffer) -> None:
        """Run a lane. Doing so twice does no harm."""
        with self._lock:
            if not buffer.closed:
                self._buffers[buffer] = None  # first, so that the pool does not take us for ended
                self.warm_up().add(buffer)

    def release(self, buffer: LaneBuffer) -> None:
        self._leaving.append(buffer.running.pid)
        self._leaving.extend(running.pid for running, _ in buffer.map_workers.values())
        buffer.closed = True
        buffer.received.clear()
        buffer.wakeup.wake()
        self._buffers.pop(buffer, None)
        self.wake()

    def wake(self) -> None:
        if client := self._client:
            client.wake()

    def rest(self, *, keep_warm: bool = False) -> None:
        """End every lane. The next that is opened starts processes again, if it must."""
        with self._lock:
            for buffer in list(self._buffers):
                self.release(buffer)
            client, self._client = self._client, None
        self._pool.release(self, keep_warm=keep_warm)
        if client and not keep_warm:  # other loaders may keep its supervisor running
            client.wait_for_exits(filter(None, self._leaving.copy()))

    def close(self, *, keep_warm: bool = False) -> None:
        self._closed = True
        self.rest(keep_warm=keep_warm)
        self._file.close()

    def stats(
        self, *, batches: int, position: Position, wait_seconds: float, seconds: float
    ) -> Stats:
        client, buffers = self._client, list(self._buffers)
        workers = tuple(map(_lane_stats, buffers))
        capacity = sum(  # a lane that makes no more batches has no room left
            buffer.window if buffer.wants_batches else worker.buffered
            for buffer, worker in zip(buffers, workers, strict=True)
        )
        stages = self.counters.stage_seconds.most_common()
        timed = sum(s for _, s in stages)
        named = ((one.writer.source_names, one.lanes) for one in position.pipelines)
        sources, packing_efficiency = source_stats(named)
        return Stats(
            batches=batches,
            batches_per_second=batches / seconds if seconds else 0.0,
            wait_seconds=wait_seconds,
            wait_fraction=min(wait_seconds / seconds, 1.0) if seconds else 0.0,
            buffer_fill=min(sum(w.buffered for w in workers) / capacity, 1.0) if capacity else 0.0,
            restarts=self.counters.restarts + self.reporter.restarts - self._earlier_restarts,
            inexact_recoveries=self.counters.inexact_recoveries,
            skipped_records=sum(not skip.is_file for skip in position.skips),
            skipped_files=sum(skip.is_file for skip in position.skips),
            resume_fast_forwards=fast_forwards(position),
            sources=sources,
            packing_efficiency=packing_efficiency,
            shared_bytes=client.shared_bytes(self.reporter) if client else 0,
            supervisor_pid=client.supervisor_pid if client else None,
            workers=workers,
            map_workers=tuple(
                _worker_stats(one.assignment.number, running, since, one.map_restarts[number])
                for one in buffers
                for number, (running, since) in sorted(one.map_workers.items())
                if one.running.pid
            ),
            stages=tuple(StageStats(name=name, share=s / timed) for name, s in stages if s > 0),
        )


def _lane_stats(buffer: LaneBuffer) -> WorkerStats:
    number = buffer.assignment.number
    buffered = max(len(buffer.received) - buffer.position.ended, 0)
    return _worker_stats(number, buffer.running, buffer.running_since, buffer.restarts, buffered)


def _worker_stats(
    index: int, running: p.Running, since: float, restarts: int, buffered: int = 0
) -> WorkerStats:
    pid, inherited_bytes = running
    cpu_seconds, cpu_fraction, private_bytes = 0.0, 0.0, 0
    if pid is not None:
        with contextlib.suppress(OSError, psutil.Error):
            process = psutil.Process(pid)
            times = process.cpu_times()
            cpu_seconds = times.user + times.system
            cpu_fraction = cpu_seconds / max(time.monotonic() - since, 0.01)
            if inherited_bytes:
                private_bytes = max(kernel.anonymous_bytes(pid) - inherited_bytes, 0)
    return WorkerStats(
        index=index,
        pid=pid,
        restarts=restarts,
        cpu_seconds=cpu_seconds,
        cpu_fraction=cpu_fraction,
        private_bytes=private_bytes,
        buffered=buffered,
    )
