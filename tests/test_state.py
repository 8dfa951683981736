"""What `get_state` and `set_state` promise on one host."""

import json
import os
import signal
import sys
import threading

import jax
import pytest
from parts import Rows, data_loader
from support import assert_same, plain_stream, take, wait_for, worker_pid

from resilient_loader import LoaderError, ResilientLoader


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
    assert sorted(reread) == list(range(80_048 * 4, 80_050 * 4))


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
