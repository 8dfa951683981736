"""Workers and threads keep to the cores that the host may use."""

import os
from pathlib import Path

import grain
import numpy as np
import pytest
from support.helpers import take

from resilient_loader import ResilientLoader
from resilient_loader.pipelines.fast.threading_policy import ThreadingPolicy
from resilient_loader.system import kernel, processes


def v1(group, quota):
    return {f"cpu/{group}cpu.cfs_quota_us": quota, f"cpu/{group}cpu.cfs_period_us": "100000"}


@pytest.mark.skipif(not kernel.CAN_FORK, reason="only Linux has control groups")
@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b:c", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "500000 100000"}, 3),
        ("0::/a/b:c", {"a/cpu.max": "max 100000", "a/b:c/cpu.max": "5000 100000"}, 1),
        ("2:cpuset:/b\n1:cpu,cpuacct:/a\n0::/", v1("a/", "400000") | v1("b/", "100000"), 4),
        ("1:cpu:/docker/as-the-host-names-it", v1("", "200000"), 2),
        ("1:cpu:/", v1("", "-1"), 8),
    ],
)
def test_the_smallest_quota_holds(monkeypatch, tmp_path, membership, files, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    (own := tmp_path / "own").write_text(f"{membership}\n")
    monkeypatch.setattr(
        kernel, "Path", lambda path: Path({"/proc/self/cgroup": own}.get(path, path))
    )
    monkeypatch.setattr(kernel, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert kernel.cores() == cores


@pytest.mark.parametrize(("cores", "workers"), [(1, 2), (5, 4)])
def test_auto_divides_the_cores_among_data_shards(monkeypatch, cores, workers):
    def factory(shard):
        return grain.MapDataset.range(10_000)[shard.shard_index :: shard.shard_count].batch(1)

    monkeypatch.setattr(kernel, "cores", lambda: cores)
    with iter(ResilientLoader(factory, data_shards=2, workers="auto")) as iterator:
        assert np.concatenate(take(iterator, 8)).tolist() == [*range(16)]
        assert len(iterator.stats().workers) == workers


def test_the_workers_of_other_shards_leave_no_cores_for_threads():
    def look(_):
        kernel.cores = lambda: 4
        spare = ThreadingPolicy(lanes=1, width=1, depth=1)._has_spare_cores()
        return np.array([processes.running_workers(), spare])

    def factory(shard):
        return grain.MapDataset.range(10**6).map(look).batch(1)

    with iter(ResilientLoader(factory, data_shards=3)) as iterator:
        assert any(batch.tolist() == [[3, False]] * 3 for batch in iterator)
