"""What `get_state` and `set_state` promise on one host."""

import json
import os
import signal
import sys
import threading

import grain
import jax
import numpy as np
import pytest
from support.helpers import assert_same, plain_stream, take, wait_for, worker_pid
from support.parts import Rows, data_loader

from resilient_loader import LoaderError, ResilientLoader, StateError, merge_states
from resilient_loader.pipelines.kinds import adapt
from resilient_loader.state import files
from resilient_loader.state.merge import own_state
from resilient_loader.state.records import SavedShards, Shard


def keys_read(log):
    return [int(line) for line in log.read_text().split()]


def test_a_fresh_iterator_at_step_80050_rereads_one_batch_a_lane(tmp_path):
    log = tmp_path / "reads"
    pipeline = data_loader(Rows(10**6, log=log))
    with iter(ResilientLoader(pipeline)) as iterator:
        state = json.loads(iterator.get_state())
        del state["resilient_loader"]
        state["last_seen_indices"] = {"0": 80_048 * 4 - 2, "1": 80_048 * 4 - 1}
        iterator.set_state(state)
        take(iterator, 2)
        state = iterator.get_state()
        expected = take(iterator, 6)
    assert expected[0][0, 0] == 80_050 * 4
    log.write_text("")
    with iter(ResilientLoader(pipeline)) as iterator:
        iterator.set_state(state)
        assert_same(take(iterator, 6), expected)
    reread = [key for key in keys_read(log) if key < 80_050 * 4]
    assert set(reread) == set(range(80_048 * 4, 80_050 * 4))
    assert len(reread) == 2 * (4 + 3)  # and three samples


def test_the_state_is_that_of_the_last_batch_and_never_waits():
    expected, _ = plain_stream(data_loader(Rows(100), workers=0))
    with iter(ResilientLoader(data_loader(Rows(100), workers=0))) as iterator:
        structure = jax.tree.structure(json.loads(iterator.get_state()))
        take(iterator, 3)
        state = iterator.get_state()
        wait_for(lambda: iterator.stats().buffer_fill == 1)
        assert iterator.get_state() == state
        assert jax.tree.structure(json.loads(state)) == structure

        os.kill(worker_pid(iterator), signal.SIGSTOP)
        take(iterator, 3)
        errors = []

        def blocked():
            with pytest.raises(LoaderError, match="closed") as caught:
                next(iterator)
            errors.append(caught.value)

        waiting = threading.Thread(target=blocked)
        waiting.start()
        wait_for(lambda: "wait" in str(sys._current_frames()[waiting.ident]))
        last = iterator.get_state()
    waiting.join()
    assert errors
    assert iterator.get_state() == last
    assert_same(plain_stream(data_loader(Rows(100), workers=0), state=last)[0], expected[6:])


def test_threads_that_share_an_iterator_get_each_batch_once():
    with iter(ResilientLoader(data_loader(Rows(2000), batch=1))) as iterator:
        starter = threading.Thread(target=iterator.start_prefetch)
        starter.start()
        starter.join()  # the workers must outlive the thread that started them
        shares = [[] for _ in range(4)]
        threads = [threading.Thread(target=share.extend, args=(iterator,)) for share in shares]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(int(b[0, 0]) for share in shares for b in share) == list(range(2000))
        assert iterator.stats().restarts == 0


def start_of(pipeline, workers=None):
    return adapt(pipeline, workers).start()


def test_the_shard_of_an_interleaves_files_is_checked():
    def shard(index):
        files = grain.MapDataset.range(8).shuffle(seed=1)[index::2].map(grain.MapDataset.range)
        return start_of(grain.experimental.InterleaveIterDataset(files, cycle_length=2))

    with pytest.raises(StateError, match="shard is 0 of 2, and here it is 1 of 2"):
        shard(1).writer.read(shard(0).state())


def test_a_state_that_is_one_index_keeps_its_lanes_and_their_fingerprints():
    with iter(ResilientLoader(grain.MapDataset.range(9), workers=3)) as iterator:
        take(iterator, 4)
        state = iterator.get_state()
    cursor = adapt(grain.MapDataset.range(9), 3).read(state)
    assert [bool(lane.fingerprint) for lane in cursor.lanes] == [True] * 3


def test_a_folder_that_an_object_store_does_not_list_yet_is_empty(tmp_path):
    class Prefix(type(tmp_path)):
        def iterdir(self):
            raise FileNotFoundError(self)

    files.write_state(Prefix(tmp_path), "{}", 0, 1)
    assert (tmp_path / "process_0-of-1.json").read_text() == "{}"


def test_a_missing_shard_is_explained_by_the_host_count(tmp_path):
    half = start_of(grain.MapDataset.range(99)[0::2]).state()
    files.write_state(tmp_path, json.dumps(half), 0, 1)
    error = files.read_checkpoint(tmp_path, half, 0, 2).error
    assert "saved by 1 hosts, and this run has 2" in str(error)
    assert "shard 1 is missing" in str(error)


def test_each_host_gets_its_own_copy_of_a_shard_that_all_hold(tmp_path):
    states = [SavedShards(0, 1, 0, {0: {"next_index": index}}).write() for index in range(2)]
    for index, state in enumerate(states):
        files.write_state(tmp_path, json.dumps(state), index, 2)
    assert [files.read_checkpoint(tmp_path, states[i], i, 2) for i in range(2)] == states


def test_copies_of_a_shard_that_have_read_other_records_do_not_merge():
    def state_after(pipeline):
        with iter(ResilientLoader(lambda _: pipeline)) as iterator:
            take(iterator, 3)
            return iterator.get_state()

    rows = grain.MapDataset.range(20)
    states = [state_after(rows.filter(keep).to_iter_dataset()) for keep in (bool, np.isfinite)]
    with pytest.raises(StateError, match=r"both hold shard 0, and differ in .*: 4 and 3"):
        merge_states(states)


def test_few_hosts_all_refuse_a_factorys_checkpoint_that_lacks_a_shard(tmp_path):
    states = [SavedShards(0, 3, 0, {index: {"next_index": 0}}).write() for index in range(2)]
    for index, state in enumerate(states):
        files.write_state(tmp_path, json.dumps(state), index, 2)
    for index, state in enumerate(states):
        assert "shard 2 is missing" in str(files.read_checkpoint(tmp_path, state, index, 2).error)


def test_a_checkpoint_is_for_its_own_host_count_even_if_hosts_cover_only_some_shards(tmp_path):
    states = [start_of(grain.MapDataset.range(99)[i::10]).state() for i in range(2)]
    for index, state in enumerate(states):
        files.write_state(tmp_path / "two", json.dumps(state), index, 2)
    assert files.read_checkpoint(tmp_path / "two", states[1], 1, 2) == states[1]
    with pytest.raises(StateError, match="save to a new directory"):
        files.write_state(tmp_path / "two", "{}", 0, 1)

    files.write_state(tmp_path / "one", '{"next_index": 3}', 0, 1)
    lone = files.read_checkpoint(tmp_path / "one", states[1], 1, 2)
    with pytest.raises(StateError, match="of 1 hosts, and this run has 2"):
        own_state(lone, lambda: (1, 2), Shard(1, 10))


def test_a_state_can_be_saved_although_an_option_was_a_numpy_scalar(warm):
    rows = grain.MapDataset.range(20).to_iter_dataset()
    options = grain.MultiprocessingOptions(num_workers=2)
    with warm(rows.mp_prefetch(options, sequential_slice=np.bool_(True))) as iterator:
        next(iterator)
        iterator.set_state(iterator.get_state())
        assert next(iterator) == 10
