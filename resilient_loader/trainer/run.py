"""One iterator's share of the machine: its supervisor, and the lanes that run under it."""

import contextlib
import os
import threading
import time

import psutil

from resilient_loader.core import messages as p
from resilient_loader.errors import ClosedError, ConfigError
from resilient_loader.options import HostOptions
from resilient_loader.shipping.pipeline_file import PipelineFile
from resilient_loader.stats import Stats, WorkerStats
from resilient_loader.system import processes
from resilient_loader.trainer import launch
from resilient_loader.trainer.client import SupervisorClient
from resilient_loader.trainer.lane_buffer import LaneBuffer
from resilient_loader.trainer.reporter import Reporter


class Session:
    """Its methods may be called from any thread."""

    def __init__(self, options: HostOptions) -> None:
        if processes.is_ours:
            raise ConfigError(
                "a loader was started inside a worker. Workers import the modules that define the "
                'pipeline\'s stages, so in those, iterate only under `if __name__ == "__main__":`'
            )
        recovery = options.recovery
        limits = p.SupervisorOptions(
            max_attempts=int(recovery.max_attempts),
            stall_timeout=float(recovery.stall_timeout),
            startup_timeout=float(recovery.startup_timeout),
            retry_for=float(recovery.retry_for),
            skipping=bool(recovery.max_skipped_records),
        )
        self.options = options
        self.reporter = Reporter(options.on_event)
        self.file = PipelineFile()
        self._config = p.Configure(limits, options.preload)
        self._env = launch.environment(options.worker_env)
        self._directory: str | None = None
        with contextlib.suppress(FileNotFoundError):
            self._directory = os.getcwd()
        self._lock = threading.RLock()
        self._client: SupervisorClient | None = None
        self._buffers: dict[LaneBuffer, None] = {}
        self._closed = False

    def warm_up(self) -> SupervisorClient:
        """Start the supervisor and its template, unless they are running."""
        with self._lock:
            if self._closed:
                raise ClosedError
            if self._client is None:
                client = SupervisorClient(self._config, self._env, self._directory, self.reporter)
                try:
                    client.start()
                    self._client = client
                except BaseException:
                    client.stop()
                    raise
            return self._client

    def open(self, buffer: LaneBuffer) -> None:
        """Run a lane. Doing so twice does no harm."""
        with self._lock:
            if not buffer.closed:
                client = self.warm_up()
                self._buffers[buffer] = None
                client.add(buffer)

    def release(self, buffer: LaneBuffer) -> None:
        buffer.closed = True
        buffer.received.clear()
        buffer.wakeup.wake()
        self._buffers.pop(buffer, None)
        self.wake()

    def wake(self) -> None:
        if client := self._client:
            client.wake()

    def rest(self) -> None:
        """End every lane and process. The next lane that is opened starts them again."""
        with self._lock:
            for buffer in list(self._buffers):
                self.release(buffer)
            client, self._client = self._client, None
        if client is not None:
            client.stop()

    def close(self) -> None:
        self._closed = True
        self.rest()
        self.file.close()

    def stats(self, *, batches: int, skipped: int, wait_seconds: float, seconds: float) -> Stats:
        client, buffers = self._client, list(self._buffers)
        workers = tuple(map(_worker_stats, buffers))
        capacity = sum(
            buffer.window for buffer in buffers if buffer.wants_batches or buffer.received
        )
        return Stats(
            batches=batches,
            batches_per_second=batches / seconds if seconds else 0.0,
            wait_seconds=wait_seconds,
            wait_fraction=min(wait_seconds / seconds, 1.0) if seconds else 0.0,
            buffer_fill=min(sum(w.buffered for w in workers) / capacity, 1.0) if capacity else 0.0,
            restarts=self.reporter.restarts,
            inexact_recoveries=self.reporter.inexact_recoveries,
            skipped_records=skipped,
            shared_bytes=client.shared_bytes if client else 0,
            supervisor_pid=client.supervisor_pid if client else None,
            workers=workers,
        )


def _worker_stats(buffer: LaneBuffer) -> WorkerStats:
    pid, inherited_bytes = buffer.running
    cpu_seconds, cpu_fraction, private_bytes = 0.0, 0.0, 0
    if pid is not None:
        with contextlib.suppress(OSError, psutil.Error):
            process = psutil.Process(pid)
            times = process.cpu_times()
            cpu_seconds = times.user + times.system
            cpu_fraction = cpu_seconds / max(time.monotonic() - buffer.running_since, 0.01)
            private_bytes = max(processes.anonymous_bytes(process) - inherited_bytes, 0)
    return WorkerStats(
        index=buffer.assignment.number,
        pid=pid,
        restarts=buffer.restarts,
        cpu_seconds=cpu_seconds,
        cpu_fraction=cpu_fraction,
        private_bytes=private_bytes,
        buffered=max(len(buffer.received) - buffer.position.ended, 0),
    )
