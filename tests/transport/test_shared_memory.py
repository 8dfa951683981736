"""Segments are anonymous and reused, and a batch that is kept never changes."""

import itertools
import os
import resource
import shutil
import subprocess
from pathlib import Path

import grain
import jax
import numpy as np
import psutil
import pytest
from support.helpers import loader_warnings, run, script_command, take, wait_for, worker_pid
from support.parts import Rows, data_loader

from resilient_loader import ResilientLoader
from resilient_loader.trainer.look_ahead import LookAhead


def mapped_from(array):
    """The line of /proc/self/maps that holds an array's memory."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if start <= array.ctypes.data < end:
                return line


def check_rows(batches, first=0):
    for step, batch in enumerate(batches, first):
        assert (batch == np.arange(4 * step, 4 * step + 4)[:, None]).all(), step


@pytest.mark.cold
def test_batches_are_views_of_a_few_reused_segments_and_outlive_close():
    segments = set()
    with iter(ResilientLoader(data_loader(Rows(4000, width=5000), workers=1))) as iterator:
        kept = next(iterator)
        for step, batch in enumerate(iterator, 1):
            check_rows([batch], step)
            assert batch.flags.writeable
            assert batch.ctypes.data % 64 == 0
            segments.add(mapped_from(batch))
    assert len(segments) <= 20  # sixteen ahead, and those that this loop holds
    assert all("memfd:resilient-loader" in line for line in segments)
    check_rows([kept])
    del kept, batch
    with open("/proc/self/maps") as maps:
        assert not segments & set(maps)


def test_batches_that_wait_are_not_copied_when_the_look_ahead_shrinks(monkeypatch):
    arrivals = []

    def arrived(look_ahead, nbytes, **_):
        arrivals.append(nbytes)
        look_ahead.depth = 16 if len(arrivals) < 12 else 2

    monkeypatch.setattr(LookAhead, "arrived", arrived)
    with iter(ResilientLoader(data_loader(Rows(4 * 30, width=5000), workers=1))) as iterator:
        next(iterator)
        wait_for(lambda: len(arrivals) >= 16)
        shared = ["resilient-loader-segment" in mapped_from(batch) for batch in iterator]
    assert shared == [True] * 29


def test_thousands_of_kept_batches_need_few_descriptors_and_never_change():
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        import jax, numpy as np
        from support.parts import Rows, data_loader
        from resilient_loader import ResilientLoader

        forms = [lambda b: b, lambda b: b[:, 1:3], jax.device_put, lambda b: memoryview(b)]
        with iter(ResilientLoader(data_loader(Rows(4 * 3000, width=1024), workers=1))) as it:
            kept, peak = [], 0
            for step, batch in enumerate(it):
                kept.append(forms[step % 4](batch))
                peak = max(peak, it.stats().shared_bytes)
        for step, batch in enumerate(kept):
            assert (np.asarray(batch) == np.arange(4 * step, 4 * step + 4)[:, None]).all(), step
        assert len(kept) == 3000 and 0 < peak <= 40 << 16, peak
    """
    assert run(script_command(code)).stderr == ""


def test_jax_arrays_that_alias_a_segment_keep_it_from_reuse():
    window = []
    with iter(ResilientLoader(data_loader(Rows(2000, width=4096), workers=1))) as iterator:
        for step, batch in enumerate(iterator):
            window = [*window[-3:], jax.device_put(batch)]
            assert window[-1].unsafe_buffer_pointer() == batch.ctypes.data
            assert "resilient-loader-segment" in mapped_from(batch)
            check_rows(map(np.asarray, window), step + 1 - len(window))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_batch_never_changes_under_a_forked_child():
    go, say_go = os.pipe()
    with iter(ResilientLoader(data_loader(Rows(400), workers=1))) as iterator:
        batch = next(iterator)
        if (child := os.fork()) == 0:
            os.read(go, 1)
            os._exit(int(batch[:, 0].tolist() != [0, 1, 2, 3]))
        del batch
        for step, batch in enumerate(iterator, 1):
            check_rows([batch], step)
    os.write(say_go, b"!")
    assert os.waitpid(child, 0)[1] == 0


def test_segments_shrink_again_after_one_outsize_batch():
    dataset = grain.MapDataset.range(400).map(lambda i: np.zeros(1 << 24 if i == 3 else 8, "u1"))
    with iter(ResilientLoader(dataset)) as iterator:
        sizes = [iterator.stats().shared_bytes for _ in itertools.islice(iterator, 200)]
    assert max(sizes) > 1 << 24
    assert sizes[-1] < 1 << 21


def test_large_arrays_are_stored_once_for_all_shards_and_mapped_files_never(tmp_path):
    table = np.arange(1 << 20).reshape(-1, 4)
    np.save(tmp_path / "table.npy", -table)
    on_disk = np.load(tmp_path / "table.npy", mmap_mode="r")[::-1, 1:]
    scratch = [np.zeros(1024), np.zeros(1024)]

    def look_up(i):
        scratch[0][0] = 1
        return np.array([table[i, 0], on_disk[i, 0], scratch[1][0]], int)

    def factory(shard):
        return grain.MapDataset.range(99)[shard.shard_index :: 4].map(look_up).batch(1)

    with iter(ResilientLoader(factory, data_shards=4)) as iterator:
        assert next(iterator).tolist() == [[table[i, 0], on_disk[i, 0], 0] for i in range(4)]
        (stored,) = (
            os.stat(fd).st_size
            for fd in Path("/proc/self/fd").iterdir()
            if fd.exists() and "resilient-loader-pipeline" in os.readlink(fd)
        )
    assert table.nbytes < stored < 1.1 * table.nbytes


IN_A_PRIVATE_DEV_SHM = """
    import os, signal, subprocess, threading
    import numpy as np
    from support.parts import Rows, data_loader
    from support.helpers import strike, take, worker_pid
    from resilient_loader import ResilientLoader

    # Proof that this is the private mount, before anything is deleted from it.
    assert os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize == 1 << 20
    assert os.stat("/dev/shm").st_dev != int(os.environ["REAL_DEV_SHM"])
    done, emptied = threading.Event(), []

    def empty():
        while not done.wait(0.001):
            for name in os.listdir("/dev/shm"):
                os.unlink(f"/dev/shm/{name}")
                emptied.append(name)

    open("/dev/shm/canary", "w").close()
    (cleaner := threading.Thread(target=empty)).start()
    pipeline = data_loader(Rows(4 * 14, width=25_000_000 // 4), workers=1)
    with iter(ResilientLoader(pipeline)) as it:
        for step, batch in enumerate(it):
            assert batch.nbytes == 10**8
            assert (batch[:, ::997] == np.arange(4 * step, 4 * step + 4)[:, None]).all()
            if step == 1:
                strike(it, worker_pid(it), signal.SIGKILL)
            if step == 6:
                done.set()
                cleaner.join()
                subprocess.run(["mount", "-o", "remount,ro", "/dev/shm"], check=True)
                it.set_state(it.get_state())
        assert step == 13 and it.stats().restarts == 1
    assert emptied == ["canary"]
"""


def test_dev_shm_may_be_tiny_emptied_or_read_only(monkeypatch):
    unshare = ["unshare", "--mount", "--propagation", "private"]
    unshare += [] if os.geteuid() == 0 else ["--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("no private mount namespace can be made here")
    monkeypatch.setenv("REAL_DEV_SHM", str(os.stat("/dev/shm").st_dev))
    mount = ["sh", "-c", 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"', "sh"]
    done = run([*unshare, *mount, *script_command(IN_A_PRIVATE_DEV_SHM)])
    assert "socket" not in done.stderr


@pytest.mark.cold
def test_batches_go_through_the_socket_while_no_segment_can_be_created(caplog):
    with iter(ResilientLoader(data_loader(Rows(400, width=100_000), workers=1))) as iterator:
        supervisor = psutil.Process(wait_for(lambda: iterator.stats().supervisor_pid))
        wait_for(supervisor.children)  # or the template would inherit the limit
        supervisor.rlimit(psutil.RLIMIT_FSIZE, (4096, psutil.RLIM_INFINITY))
        batches = take(iterator, 10)
        assert iterator.stats().shared_bytes == 0
        supervisor.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
        batches += take(iterator, 10)
        assert iterator.stats().shared_bytes > 0
    check_rows(batches)
    (warning,) = loader_warnings(caplog)
    assert "could not be created" in warning


@pytest.mark.parametrize("whose", ["worker", "trainer"])
def test_a_segment_that_cannot_be_received_costs_no_batch(whose, caplog):
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with iter(ResilientLoader(data_loader(Rows(400), workers=1))) as iterator:
        batches = take(iterator, 1)
        pid = worker_pid(iterator) if whose == "worker" else os.getpid()
        # Holding batches calls for new segments, whose descriptors can then no longer arrive.
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limit[1]))
        try:
            while not loader_warnings(caplog):
                batches.append(next(iterator))
        finally:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limit)
        batches += take(iterator)
    assert len(batches) == 100
    check_rows(batches)
    (warning,) = loader_warnings(caplog)
    assert f"{whose} could not map a segment" in warning
