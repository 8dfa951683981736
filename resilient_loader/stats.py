"""What `stats()` returns."""

import dataclasses

OVERHEAD = "loader overhead"
MAP_WORKERS = "waiting for map workers"
NO_CORE = "waiting for a core"


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageStats:
    """One stage of the pipeline.

    Attributes:
        name: That of the user's function or class, "source (ItsClass)", "loader overhead",
            "waiting for map workers" or "waiting for a core".
        share: Its part of the time that the workers spent making batches.
    """

    name: str
    share: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class SourceStats:
    """One source of the pipeline.

    Attributes:
        name: Its key in a named mixture, or else its class. An interleave is one source.
        records: Those read for the batches delivered since the run began, across restarts. They
            include skipped ones, and may include a few that a thread has read ahead. Those of a
            `MapDataset.mix` are estimated over a long `skip`.
        delivered: Those that were in the delivered batches. None beneath a stage of your own, a
            zip, a rebatch or a legacy operation. A record counts with its first piece after a flat
            map, and with its last tokens after a packer. A flat map of a `MapDataset` counts each
            piece. After a state of format 3, this and `tokens` begin at zero.
        tokens: The positions of packed rows that they filled. None without a packer. Records that
            are joined before they are packed give theirs to the first one's source.
        epochs: Passes over this host's share of it, by the records read. That of an interleave is
            an estimate, which may be off by a cycle of files. A stream that tells no length has
            None until each lane has gone on to more files, or a `RepeatIterDataset` to a new pass.
    """

    name: str
    records: int
    delivered: int | None = None
    tokens: int | None = None
    epochs: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerStats:
    """One worker, or one map worker.

    Attributes:
        index: Its number, as in log lines. A map worker has that of the worker that it serves.
        pid: Its process, or None while it has none: before it starts, and after its data ends.
            A map worker on Ray has none, and no figures of CPU or memory.
        restarts: How often its process was replaced.
        cpu_seconds: CPU time of the current process.
        cpu_fraction: The same as a share of that process's life; 1.0 is one busy core.
        private_bytes: Memory that the process has taken since it started.
        buffered: Its batches that are ready and waiting for the trainer.
    """

    index: int
    pid: int | None
    restarts: int
    cpu_seconds: float
    cpu_fraction: float
    private_bytes: int
    buffered: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """One iterator, on this host. Rates and shares count from its first `next`.

    Attributes:
        batches: Batches that it has delivered.
        batches_per_second: The same as a rate.
        wait_seconds: Time spent inside `next`, a call in progress included.
        wait_fraction: The same as a share of all time. Near zero, loading is no bottleneck.
        buffer_fill: The share of the workers' buffers that holds ready batches.
        restarts: Workers, map workers, templates and supervisors that were replaced.
        inexact_recoveries: Replays that could not reproduce the last batch.
        skipped_records: Distinct records dropped up to the last batch delivered.
        skipped_files: Distinct files whose rest was dropped, likewise.
        resume_fast_forwards: Whether a resume is known to read a source, or all, from the start.
        shared_bytes: Shared memory that holds batches, or is kept for reuse.
        supervisor_pid: The supervisor's process, or None while there is none.
        workers: Each worker's own figures.
        map_workers: The same for each map worker that is running.
        packing_efficiency: The share of packed positions that are not padding, in the longest
            feature. None without a packer.
        stages: Where the workers' time goes, largest first, from a sample of their batches.
        sources: Each source's figures, in the order of the numbers in `record_keys()`.
    """

    batches: int
    batches_per_second: float
    wait_seconds: float
    wait_fraction: float
    buffer_fill: float
    restarts: int
    inexact_recoveries: int
    skipped_records: int
    shared_bytes: int
    supervisor_pid: int | None
    workers: tuple[WorkerStats, ...]
    stages: tuple[StageStats, ...] = ()
    sources: tuple[SourceStats, ...] = ()
    skipped_files: int = 0
    resume_fast_forwards: bool = False
    map_workers: tuple[WorkerStats, ...] = ()
    packing_efficiency: float | None = None

    def as_dict(self) -> dict[str, float]:
        """Flat numbers, such as "worker_0/restarts", without process ids or what is None."""
        left_out = ("supervisor_pid", "workers", "map_workers", "stages", "sources")
        flat = {name: value for name, value in vars(self).items() if name not in left_out}
        flat["resume_fast_forwards"] = int(self.resume_fast_forwards)
        flat |= {f"stage_{stage.name}/share": stage.share for stage in self.stages}
        for source in self.sources:
            own = vars(source).items()
            flat |= {f"source_{source.name}/{name}": n for name, n in own if name != "name"}
        for kind, workers in (("worker", self.workers), ("map_worker", self.map_workers)):
            for number, worker in enumerate(workers):
                for name, value in vars(worker).items():
                    if name not in ("index", "pid"):
                        flat[f"{kind}_{number}/{name}"] = value
        return {name: value for name, value in flat.items() if value is not None}
