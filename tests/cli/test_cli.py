"""The command line: its errors, the demo, and `bench` with the measuring behind it."""

import dataclasses
import functools
import json
import os
import re
import subprocess
import sys

import grain
import numpy as np
import psutil
import pytest

from resilient_loader.cli import COMMANDS, main, measure
from resilient_loader.cli.arguments import load_pipeline
from resilient_loader.pipelines.plan.workers import with_workers, worker_count

PIPELINES = """
import grain
import numpy as np

def rows():
    return grain.MapDataset.range(64).map(lambda i: np.full(8, i, np.int32)).batch(4).repeat()

def from_shard(shard):
    return grain.MapDataset.range(10)[shard.shard_index :: shard.shard_count]

def not_a_pipeline():
    return [1, 2]

def broken():
    raise KeyError("no such split")

value = 3
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A current directory that holds a user's modules."""
    (tmp_path / "my_pipelines.py").write_text(PIPELINES)
    (tmp_path / "my_bad_import.py").write_text("import a_module_that_is_missing\n")
    (tmp_path / "clash").mkdir()
    (tmp_path / "clash" / "json.py").write_text("def rows(): ...\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_pipelines", None)


def command(*arguments, **options):
    line = [sys.executable, "-m", "resilient_loader", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=240, **options)


def test_help_lists_every_command_without_importing_grain_or_jax():
    result = command("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert all(name in result.stdout for name in COMMANDS)
    assert "resilient_loader.cli" in imported
    assert not imported & {"grain", "jax"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: COMMAND"),
        (["bench", "my_pipelines"], "expected MODULE:FUNCTION"),
        (["bench", "nowhere.inner:rows"], "no module 'nowhere.inner'"),
        (["bench", "nowhere.py:rows"], "there is no file nowhere.py"),
        (["bench", "clash/json.py:rows"], "rename the file"),
        (["bench", "my_bad_import:rows"], "No module named 'a_module_that_is_missing'"),
        (["bench", "my_pipelines:absent"], "has no function 'absent'"),
        (["bench", "my_pipelines:value"], "name a function"),
        (["bench", "my_pipelines:not_a_pipeline"], "returned a list"),
        (["bench", "my_pipelines:broken"], "KeyError: 'no such split'"),
        (["bench", "--workers", "2,0"], "at least 1: '0'"),
        (["bench", "--seconds", "nan"], "above zero"),
        (["demo", "--steps", "3"], "at least 80"),
        (["demo", "absent.txt"], "cannot read absent.txt: No such file"),
        (["demo", "."], "cannot read .: Is a directory"),
        (["demo", "my_pipelines.py", "/dev/null"], "/dev/null is empty"),
        (["demo", "my_pipelines.py"], "too short"),
    ],
)
def test_bad_input_gets_a_clear_error_and_status_2(project, capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_a_pipeline_loads_from_a_file_elsewhere_and_a_factory_gets_the_one_shard(project):
    os.chdir("/")
    assert list(load_pipeline(f"{project}/my_pipelines.py:from_shard")) == list(range(10))


@pytest.mark.slow
def test_the_demo_learns_and_ends_with_identical_weights_after_every_fault(tmp_path):
    result = command("demo", "--steps", "80", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    first, quiet, rough = map(float, re.findall(r"loss.*: +([\d.]+)", result.stdout))
    assert quiet == rough < 0.6 * first
    assert result.stdout.count("SIGKILL to") == 3
    assert "a worker hangs" in result.stdout
    assert result.stdout.count("recovered in") == 4
    assert "bit-identical" in result.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("nudge", "missed", "message"),
    [(1e-7, [], "different weights"), (0, ["a worker hangs"], "did not strike: a worker hangs")],
)
def test_the_demo_fails_on_other_weights_or_a_missed_fault(capsys, nudge, missed, message):
    from resilient_loader.cli.demo import model, training

    one = model.create()
    other = one._replace(weights=one.weights | {"output": one.weights["output"] + nudge})
    assert training.conclusion(one, other, missed) == 1
    assert message in capsys.readouterr().out


@pytest.mark.slow
def test_bench_measures_both_loaders_on_the_workers_asked_for(project):
    result = command(
        "bench",
        "my_pipelines:rows",
        "--workers",
        "2",
        "--map-workers",
        "2",
        "--seconds",
        "0.3",
        "--json",
    )
    assert result.returncode == 0, result.stderr
    runs = (report := json.loads(result.stdout))["runs"]
    assert [(r["workers"], r["map_workers"]) for r in report["map_worker_runs"]] == [(2, 2)]
    assert report["recommended_map_workers"] in (0, 2)
    assert [(r["loader"], r["workers"]) for r in runs] == [("resilient_loader", 2), ("grain", 2)]
    for run in runs:
        assert run["seconds"] >= 0.3
        assert run["bytes_per_second"] == pytest.approx(4 * 8 * 4 * run["batches_per_second"])
        assert 0 < run["median_wait_seconds"] <= run["p99_wait_seconds"]
        assert 0 < run["trainer_cpu_seconds_per_batch"] < run["cpu_seconds_per_batch"]
        assert run["first_batch_seconds"] > 0


def test_batches_that_were_made_before_the_clock_started_are_not_counted(monkeypatch):
    """On a clock of its own: a worker makes a batch each second, whenever it has room for one."""
    from resilient_loader.cli import bench

    now, made = [0.0], [0.0]

    def batches():
        while True:
            made[0] = max(made[0], now[0] - 8) + 1
            now[0] = max(now[0], made[0]) + 1e-6
            yield b""

    def slow_reading(*_):
        now[0] += 30
        return 0

    monkeypatch.setattr(measure.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(measure, "memory_bytes", slow_reading)
    row = bench._time(batches(), 0.0, 20, 1, lambda _: None)
    assert row["batches_per_second"] == pytest.approx(1, rel=1e-3)
    assert row["spread"] < 0.01


def test_bench_recommends_the_fewest_workers_that_reach_the_best_rate():
    from resilient_loader.cli import bench

    rates = {1: 100, 2: 196, 4: 200}
    row = {"spread": 0.01, "data_ended": False, "stages": [{"name": "decode", "share": 1.0}]}
    rows = [
        {**row, "workers": n, "batches_per_second": rate} for n, rate in rates.items() for _ in "12"
    ]
    assert "Recommended: workers=2," in bench._summary(rows, [])
    helped = [{**rows[0], "map_workers": n - 1, "batches_per_second": r} for n, r in rates.items()]
    assert "workers=1, as a checkpoint may fix it: map_workers=1." in bench._summary(rows, helped)
    assert "100% of the workers' time goes on decode" in bench._summary(rows, [])


def test_cpu_and_memory_of_a_grandchild_are_counted():
    work = (
        "import os, sys, time\n"
        "if os.fork(): os.wait(); sys.exit()\n"
        "held = b'x' * 100_000_000\n"
        "while time.process_time() < 0.3: pass\n"
        "print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", work], **pipes) as child:
        child.stdout.readline()
        family = measure.family(child.pid)
        assert measure.cpu_seconds(family) >= 0.25
        assert measure.memory_bytes(family) > 100e6 > measure.memory_bytes(family[:1])
    assert not any(map(psutil.Process.is_running, family))
    assert measure.memory_bytes(family) == 0


def test_a_memfd_counts_once_and_in_full_whether_it_is_mapped_or_not():
    work = (
        "import mmap, os, sys\n"
        "def pause(): print(flush=True); sys.stdin.readline()\n"
        "pause(); fd = os.memfd_create('held'); os.dup(fd); os.posix_fallocate(fd, 0, 50 << 20)\n"
        "pause(); mapped = mmap.mmap(fd, 0); mapped[::4096]\n"
        "pause(); other = mmap.mmap(-1, 50 << 20); other[::4096]\n"
        "pause()"
    )
    pipes, sizes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, []
    with subprocess.Popen([sys.executable, "-c", work], bufsize=0, **pipes) as child:
        while child.stdout.readline():
            sizes.append(measure.memory_bytes(measure.family(child.pid)))
            child.stdin.write(b"\n")
    assert [(size - sizes[0]) / 2**20 for size in sizes] == pytest.approx([0, 50, 50, 100], abs=5)


def test_every_kind_of_leaf_is_sized_and_the_end_of_the_data_is_reported():
    pair = dataclasses.make_dataclass("Pair", ["left", "right"])
    batch = {
        "strided": np.zeros((4, 6), np.int32)[:, ::2],
        "nested": [pair(np.float64(1), None), (b"abc", np.zeros(0), np.array(1, np.int16))],
        "objects": np.array(["de", b"f"], object),
    }
    assert measure.touch(batch) == 48 + 8 + 3 + 2 + 3
    result = measure.measure(iter([batch] * 3), 60)
    assert (result.batches, result.data_ended) == (3, True)
    assert measure.measure(iter([]), 60) is None


def prefetch(count, **options):
    rows = grain.MapDataset.range(8).to_iter_dataset()
    return rows.mp_prefetch(grain.multiprocessing.MultiprocessingOptions(count), **options)


def data_loader(count):
    sampler = grain.samplers.IndexSampler(8, num_epochs=1)
    return grain.DataLoader(data_source=list(range(8)), sampler=sampler, worker_count=count)


def elastic(count):
    return grain.experimental.ElasticIterator(
        grain.MapDataset.range(8),
        2,
        grain.sharding.NoSharding(),
        multiprocessing_options=grain.multiprocessing.MultiprocessingOptions(count),
    )


@pytest.mark.parametrize("build", [data_loader, elastic, prefetch, lambda n: prefetch(n).map(str)])
@pytest.mark.parametrize("count", [0, 1, 2])
def test_resizing_changes_the_copy_and_not_the_original(build, count):
    pipeline = build(count)
    assert worker_count(with_workers(pipeline, 3)) == 3
    assert worker_count(pipeline) == count


@pytest.mark.slow
def test_resizing_keeps_later_stages_the_slicing_and_the_init_function(tmp_path):
    def note(folder, index, count):
        (folder / f"{index} of {count}").touch()

    init = functools.partial(note, tmp_path)
    pipeline = prefetch(3, worker_init_fn=init, sequential_slice=True).map(str)
    assert "".join(with_workers(pipeline, 2)) == "04152637"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0 of 2", "1 of 2"]
