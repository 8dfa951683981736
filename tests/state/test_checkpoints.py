"""Checkpoints through Orbax and through files, in notebooks, on threads, on one host and two."""

import asyncio
import concurrent.futures
import errno
import fcntl
import importlib
import json
import os
import sys
import textwrap
import threading
from pathlib import Path

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from fixtures import samples
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import v1
from support import leftovers
from support.helpers import assert_same, plain_stream, script_env, take
from support.multihost.group import Group
from support.parts import Rows, data_loader

from resilient_loader import (
    ConfigError,
    HostError,
    ResilientLoader,
    StateError,
    checkpoint,
)
from resilient_loader.state import files, merge
from resilient_loader.state.checksum import seal
from resilient_loader.state.parsing import KEY, UnreadState, parse
from resilient_loader.state.records import SavedShards, read_joined

pytestmark = [pytest.mark.xdist_group("checkpoints"), pytest.mark.keeps_sockets]

# An iterator costs seconds, so the tests share them, and leaks are looked for once they are closed.
nothing_is_left = pytest.fixture(scope="module", autouse=True)(leftovers.nothing_is_left)

ONLY_FILE = "process_0-of-1.json"
WEIGHTS = np.arange(6, dtype=np.float32)


def weights():
    everywhere = NamedSharding(Mesh(np.array(jax.devices()), "data"), PartitionSpec())
    return {"w": jax.make_array_from_callback(WEIGHTS.shape, everywhere, lambda _: WEIGHTS)}


class Composite:
    """Orbax's `CheckpointManager`, with the arguments of `module`."""

    def __init__(self, module):
        self.module = module

    def save(self, root, iterator, meanwhile=lambda: None):
        options = ocp.CheckpointManagerOptions(enable_async_checkpointing=True)
        with ocp.CheckpointManager(root, options=options) as manager:
            data = self.module.CheckpointSave(iterator)
            model = ocp.args.StandardSave(weights())
            manager.save(1, args=ocp.args.Composite(model=model, data=data))
            meanwhile()
        return root / "1" / "data"

    def restore(self, root, iterator):
        with ocp.CheckpointManager(root) as manager:
            data = self.module.CheckpointRestore(iterator)
            model = ocp.args.StandardRestore(weights())
            restored = manager.restore(1, args=ocp.args.Composite(model=model, data=data))
        np.testing.assert_array_equal(restored.model["w"], WEIGHTS)
        assert restored.data is iterator


class V1:
    def save(self, root, iterator, meanwhile=lambda: None):
        response = v1.save_checkpointables_async(root / "1", {"model": weights(), "data": iterator})
        meanwhile()
        response.result()
        return root / "1" / "data"

    def restore(self, root, iterator):
        restored = v1.load_checkpointables(root / "1", {"model": weights(), "data": iterator})
        np.testing.assert_array_equal(restored["model"]["w"], WEIGHTS)
        assert restored["data"] is iterator


APIS = {"grain": Composite(grain.checkpoint), "ours": Composite(checkpoint), "v1": V1()}


def loader_shard(shard):
    return data_loader(Rows(96), workers=0, shard=shard, shuffle=True)


PIPELINES = {"bytes": lambda: samples.loader(workers=0), "dict": lambda: samples.shard(0)}


@pytest.fixture(scope="module", params=PIPELINES)
def shared(request):
    pipeline = PIPELINES[request.param]()
    with iter(ResilientLoader(pipeline)) as batches:
        yield pipeline, batches, batches.get_state(), plain_stream(pipeline)[0]


@pytest.fixture
def batches(shared):
    """An iterator that has delivered three batches."""
    _, iterator, start, _ = shared
    iterator.set_state(start)
    take(iterator, 3)
    return iterator


@pytest.fixture
def expected(shared):
    return shared[3]


def written(directory):
    return sorted(set(os.listdir(directory)) - {"commit_success.txt"})  # which is Orbax's


def finish(call):
    """Run both halves of `save` or `load`, each in a loop of its own."""
    asyncio.run(asyncio.run(call))


@pytest.mark.parametrize("api", APIS)
def test_an_asynchronous_save_restores_the_step_of_its_call(batches, expected, api, tmp_path):
    directory = APIS[api].save(tmp_path, batches, meanwhile=lambda: take(batches, 4))
    assert written(directory) == [ONLY_FILE]
    APIS[api].restore(tmp_path, batches)
    assert_same(list(batches), expected[3:])


@pytest.mark.parametrize(("ours", "theirs"), [("ours", "grain"), ("v1", "v1")])
def test_a_run_can_drop_the_library_and_adopt_it_again(shared, batches, ours, theirs, tmp_path):
    pipeline, _, _, expected = shared
    APIS[ours].save(tmp_path / "dropped", batches)
    plain = iter(pipeline)
    APIS[theirs].restore(tmp_path / "dropped", plain)
    assert_same(take(plain, 2), expected[3:5])
    APIS[theirs].save(tmp_path / "adopted", plain)
    APIS[ours].restore(tmp_path / "adopted", batches)
    assert_same(list(batches), expected[5:])


def test_save_takes_the_state_before_the_directory_exists(batches, expected, tmp_path):
    class Pending:
        async def await_creation(self):
            take(batches, 2)
            return tmp_path

    finish(batches.save(Pending()))
    finish(batches.load(tmp_path))
    assert_same(list(batches), expected[3:])


def test_a_relative_path_means_the_directory_of_the_call(batches, expected, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    for method, path in ((batches.save, "run/7"), (batches.load, Path("run/7"))):
        monkeypatch.chdir(tmp_path)
        rest = asyncio.run(method(path))
        next(batches)
        monkeypatch.chdir("elsewhere")
        asyncio.run(rest)
    assert os.listdir(tmp_path / "run" / "7") == [ONLY_FILE]
    assert_same(list(batches), expected[3:])


def test_each_call_may_come_from_another_thread_and_loop(batches, expected, tmp_path):
    async def step():
        return next(batches)

    def on_a_new_thread(function, argument):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(function, argument).result()

    on_a_new_thread(finish, batches.save(tmp_path))
    assert_same([on_a_new_thread(asyncio.run, step())], expected[3:4])
    on_a_new_thread(finish, batches.load(tmp_path))
    on_a_new_thread(lambda _: batches.start_prefetch(), None)
    assert_same([on_a_new_thread(asyncio.run, step()) for _ in range(3)], expected[3:6])


def test_no_file_lock_is_needed(batches, expected, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    for module, name in ((fcntl, "flock"), (fcntl, "lockf"), (os, "lockf"), (os, "link")):
        monkeypatch.setattr(module, name, unsupported)
    finish(batches.save(tmp_path))
    next(batches)
    finish(batches.load(tmp_path))
    assert_same(list(batches), expected[3:])


def test_a_save_that_fails_leaves_the_earlier_file_and_no_other(batches, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    finish(batches.save(tmp_path))
    earlier = (tmp_path / ONLY_FILE).read_bytes()
    next(batches)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        finish(batches.save(tmp_path))
    with pytest.raises(OSError, match="No space"):
        checkpoint.CheckpointHandler().save(tmp_path, checkpoint.CheckpointSave(batches))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {ONLY_FILE: earlier}


def test_a_reader_never_sees_half_a_file(tmp_path):
    texts = ["a" * 200_000, "b" * 300_000]
    files.write_state(tmp_path, texts[0], 0, 1)
    writer = threading.Thread(
        target=lambda: [files.write_state(tmp_path, text, 0, 1) for text in texts * 20]
    )
    writer.start()
    lengths = {len((tmp_path / ONLY_FILE).read_text())}
    while writer.is_alive():
        lengths.add(len((tmp_path / ONLY_FILE).read_text()))
    assert lengths <= {200_000, 300_000}


def test_a_bad_directory_is_refused_and_the_iterator_goes_on(batches, expected, tmp_path):
    def refuses(pattern, directory=tmp_path):
        with pytest.raises(StateError, match=pattern):
            finish(batches.load(directory))
        with pytest.raises(StateError, match=pattern):
            checkpoint.CheckpointHandler().restore(directory, checkpoint.CheckpointRestore(batches))

    def write(index, total):
        files.write_state(tmp_path, json.dumps(parse(batches.get_state())), index, total)

    refuses("is not a directory", tmp_path / "absent")
    refuses("holds no state file")
    write(0, 2)
    refuses("is missing process_1-of-2.json: it has the files of 1 of 2 hosts")
    assert_same([next(batches)], expected[3:4])
    write(1, 2)
    refuses("different steps: 3 in state 0, and 4 in state 1")
    os.truncate(tmp_path / "process_1-of-2.json", 100)
    refuses("process_1-of-2.json: .* cut short")
    with pytest.raises(StateError, match="save to a new directory"):
        write(0, 1)
    (tmp_path / "process_0-of-1.json").write_text("{}")
    refuses("mixes the files of runs on 1 and 2 hosts")
    assert_same(list(batches), expected[4:])


def test_our_arguments_refuse_what_is_not_our_iterator():
    with pytest.raises(ConfigError, match=r"iter\(loader\).*got a ResilientLoader"):
        checkpoint.CheckpointSave(ResilientLoader(samples.shard(0)))


def test_without_orbax_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    monkeypatch.delitem(sys.modules, checkpoint.__name__)
    with pytest.raises(ImportError, match=r"pip install 'resilient-loader\[orbax\]'"):
        importlib.import_module(checkpoint.__name__)


# Many hosts, as files alone.

MANY = 40


def state_of_host(index, *, factory, step=7):
    state = json.loads(samples.read("merged"))[KEY]["hosts"][0]
    state[KEY]["pipeline"]["shard"], state[KEY]["step"] = f"{index} of {MANY}", step
    seal(state)
    return SavedShards(step, MANY, 0, {index: state}).write() if factory else state


@pytest.fixture(params=[False, True], ids=["ready", "factory"])
def many(request, tmp_path):
    states = [state_of_host(index, factory=request.param) for index in range(MANY)]
    for index, state in enumerate(states):
        (tmp_path / files.file_name(index, MANY)).write_text(json.dumps(state))
    return states


def test_each_of_many_hosts_reads_two_files(many, tmp_path, monkeypatch):
    opened, read_state = [], files.read_state
    monkeypatch.setattr(files, "read_state", lambda path: opened.append(path) or read_state(path))
    for index, state in enumerate(many):
        assert files.read_checkpoint(tmp_path, state, index, MANY) == state
    assert len(opened) == 2 * MANY


def test_a_host_that_now_runs_another_shard_reads_all_files(many, tmp_path):
    assert files.read_checkpoint(tmp_path, many[9], 0, MANY) == merge.merge_states(many)
    assert files.read_checkpoint(tmp_path, many[0], 0, MANY * 2) == merge.merge_states(many)


def test_among_many_hosts_one_at_another_step_or_missing_is_refused(many, tmp_path):
    late = state_of_host(5, factory=bool(read_joined(many[0])), step=8)
    (tmp_path / files.file_name(5, MANY)).write_text(json.dumps(late))
    results = [files.read_checkpoint(tmp_path, many[i], i, MANY) for i in range(MANY)]
    assert [i for i, result in enumerate(results) if isinstance(result, UnreadState)] == [4, 5]
    with pytest.raises(StateError, match=r"different steps: 7 in .*process_4.*8 in process_5"):
        parse(results[4])
    (tmp_path / files.file_name(5, MANY)).unlink()
    with pytest.raises(StateError, match=r"is missing process_5-of-40\.json"):
        parse(files.read_checkpoint(tmp_path, many[20], 20, MANY))


# Two real hosts. Both run these functions.


def global_batches(factory):
    shards = [plain_stream(factory(grain.sharding.ShardOptions(i, 2)))[0] for i in range(2)]
    return [np.concatenate(step) for step in zip(*shards, strict=True)]


def save_and_restore(host, name, pipeline, expected):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "data"), PartitionSpec("data"))

    def goes_on(batches, steps):
        for whole in expected[steps]:
            (part,) = next(batches).addressable_shards
            np.testing.assert_array_equal(part.data, whole[part.index])

    with iter(ResilientLoader(pipeline, sharding=sharding)) as batches:
        goes_on(batches, slice(3))
        for api_name, api in APIS.items():
            root = host.directory / f"{name}_{api_name}"
            directory = api.save(root, batches, meanwhile=lambda: goes_on(batches, slice(3, 5)))
            assert written(directory) == ["process_0-of-2.json", "process_1-of-2.json"]
            api.restore(root, batches)
        goes_on(batches, slice(3, None))
        # What only one host could not read stops the other too, which would otherwise wait.
        broken = host.directory / f"{name}_broken_{host.index}"
        (broken / files.file_name(0, 1)).mkdir(parents=True)
        handler, arguments = checkpoint.CheckpointHandler(), checkpoint.CheckpointRestore(batches)
        for load, bad, kind, text in (
            (lambda path: finish(batches.load(path)), broken / "absent", StateError, "not a dir"),
            (lambda path: handler.restore(path, arguments), broken, OSError, "Is a directory"),
        ):
            with pytest.raises(kind if host.index else HostError, match=text):
                load(bad if host.index else directory)
                next(batches)
            load(directory)
            goes_on(batches, slice(3, 4))
            host.gather(f"{name}_{kind.__name__}")


def with_bytes(host):
    pipeline = loader_shard(grain.sharding.ShardOptions(host.index, host.count))
    save_and_restore(host, "bytes", pipeline, global_batches(loader_shard))


def with_dicts(host):
    files._FEW_HOSTS = 1  # so that the hosts read as a thousand would
    save_and_restore(host, "dict", samples.factory, global_batches(samples.factory))


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return Group(
        tmp_path_factory.mktemp("two"), "state.test_checkpoints", 2, 1, ["with_bytes", "with_dicts"]
    ).finish()


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["with_bytes", "with_dicts"])
def test_every_api_saves_and_restores_on_two_hosts(two, scenario):
    two.check(scenario)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "factory"), [("bytes", loader_shard), ("dict", samples.factory)])
def test_checkpoints_of_two_hosts_restore_on_one(two, name, factory, tmp_path):
    expected = global_batches(factory)[3:]
    with iter(ResilientLoader(factory)) as batches:
        for saved, restoring in (("grain", "ours"), ("ours", "ours"), ("v1", "v1")):
            APIS[restoring].restore(two.directory / f"{name}_{saved}", batches)
            assert_same(take(batches, 2), expected[:2])
        APIS["ours"].save(tmp_path, batches)
        next(batches)
        APIS["grain"].restore(tmp_path, batches)
        assert_same(list(batches), expected[2:])


CELLS = [
    """
    import asyncio, pathlib, grain, numpy as np, orbax.checkpoint as ocp
    from orbax.checkpoint import v1
    from resilient_loader import ResilientLoader
    from resilient_loader import checkpoint

    class Squares:
        def __len__(self):
            return 40

        def __getitem__(self, key):
            return np.int64(key * key)

    assert asyncio.get_running_loop()
    pipeline = grain.MapDataset.source(Squares()).shuffle(seed=1).batch(4)
    expected = [batch.tolist() for batch in pipeline]
    batches = iter(ResilientLoader(pipeline, workers=2))
    assert next(batches).tolist() == expected[0]
    await (await batches.save("relative"))
    """,
    """
    assert next(batches).tolist() == expected[1]
    manager = ocp.CheckpointManager(pathlib.Path("managed").resolve())
    manager.save(2, args=ocp.args.Composite(data=checkpoint.CheckpointSave(batches)))
    assert next(batches).tolist() == expected[2]
    manager.wait_until_finished()
    """,
    """
    manager.restore(2, args=ocp.args.Composite(data=checkpoint.CheckpointRestore(batches)))
    assert next(batches).tolist() == expected[2]
    response = v1.save_checkpointables_async(pathlib.Path("v1").resolve(), {"data": batches})
    assert next(batches).tolist() == expected[3]
    response.result()
    v1.load_checkpointables(pathlib.Path("v1").resolve(), {"data": batches})
    assert next(batches).tolist() == expected[3]
    await (await batches.load("relative"))
    assert [batch.tolist() for batch in batches] == expected[1:]
    batches.close()
    """,
]


@pytest.mark.slow
def test_a_notebook_iterates_saves_and_restores(tmp_path):
    from jupyter_client import KernelManager

    kernel = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    kernel.start_kernel(cwd=tmp_path, env={**script_env(), "IPYTHONDIR": str(tmp_path / "ipython")})
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        for cell in CELLS:
            reply = client.execute_interactive(textwrap.dedent(cell), timeout=200)["content"]
            assert reply["status"] == "ok", "\n".join(reply.get("traceback", []))
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert os.listdir(tmp_path / "relative") == [ONLY_FILE]
