"""Faults around the workers, and in the user's callbacks, do not end the run."""

import math
import resource
import signal

import grain
import pytest
from support.helpers import (
    assert_same,
    plain_stream,
    run_script,
    strike,
    take,
    template_pid,
    wait_for,
    worker_pid,
)
from support.parts import INLINE, FailsAt, Rows, Trap
from support.shapes import rows

from resilient_loader import (
    Fault,
    LoaderError,
    Recovery,
    ResilientLoader,
    Skipped,
    WorkerFailedError,
)
from resilient_loader.core.messages import SupervisorOptions
from resilient_loader.supervisor.policy import Policy
from resilient_loader.trainer import client


def test_a_supervisor_that_cannot_be_started_for_a_while_is_waited_for(monkeypatch):
    events, start = [], client.SupervisorProcess

    def start_later(launch):
        if len(events) < 7:
            raise BlockingIOError("no process is to be had")
        return start(launch)

    with iter(ResilientLoader(rows(99), on_event=events.append)) as iterator:
        batches = take(iterator, 2)
        monkeypatch.setattr(client, "SupervisorProcess", start_later)
        strike(iterator, iterator.stats().supervisor_pid, signal.SIGKILL)
        assert_same(batches + take(iterator), plain_stream(rows(99))[0])
    assert "could not be started" in events[6].message


@pytest.mark.slow
def test_each_full_recovery_refills_the_tries_though_the_trainer_has_paused():
    events = []
    loader = ResilientLoader(rows(99), recovery=Recovery(max_attempts=2), on_event=events.append)
    with iter(loader) as iterator:
        batches = take(iterator, 2)
        wait_for(lambda: iterator.stats().buffer_fill == 1)
        for victim in (template_pid, template_pid, template_pid):
            strike(iterator, victim(iterator), signal.SIGKILL)
            events.clear()
            strike(iterator, worker_pid(iterator), signal.SIGKILL)
            wait_for(lambda: any(hasattr(event, "exact") for event in events))
        for _ in range(3):
            events.clear()
            strike(iterator, iterator.stats().supervisor_pid, signal.SIGKILL)
            wait_for(lambda: any(hasattr(event, "exact") for event in events))
        assert_same(batches + take(iterator), plain_stream(rows(99))[0])


def test_no_start_up_timeout_means_none_for_the_template_too():
    assert (
        Policy(SupervisorOptions(4, 300.0, math.inf, 120.0, skipping=False), 0.0).deadline
        == math.inf
    )


class ReadsWhenPickled:
    def __init__(self, trap, value):
        self.trap, self.value = trap, value

    def __reduce__(self):
        self.trap.pass_by("pickling")
        return int, (self.value,)


def test_a_read_error_while_a_batch_is_pickled_is_retried(warm, tmp_path):
    trap = Trap(tmp_path)
    iterator = warm(grain.MapDataset.range(30).map(lambda i: ReadsWhenPickled(trap, i)))
    batches = take(iterator, 2)
    trap.arm("pickling", "os_error")
    assert batches + take(iterator) == list(range(30))
    assert ["the disk is away" in fault.message for fault in warm.seen(Fault)] == [True]


def test_a_callback_that_would_wait_for_itself_is_refused():
    errors = []

    def rewind(_):
        with pytest.raises(LoaderError, match="cannot be called from on_event") as caught:
            iterator.set_state(start)
        errors.append(caught.value)

    with iter(ResilientLoader(rows(30), on_event=rewind)) as iterator:
        start, batches = iterator.get_state(), take(iterator, 2)
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        assert_same(batches + take(iterator), plain_stream(rows(30))[0])
    assert errors


def test_a_base_exception_of_a_worker_is_logged_and_ends_the_processes(caplog):
    def interrupt(_):
        raise KeyboardInterrupt("in a stage")

    with iter(ResilientLoader(rows().map(interrupt))) as iterator:
        with pytest.raises(KeyboardInterrupt, match="in a stage"):
            next(iterator)
        assert iterator.stats().supervisor_pid is None
    assert "the loader has stopped: KeyboardInterrupt" in caplog.text


def test_limits_are_kept_named_and_no_obstacle_to_stats(tmp_path):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    script = f"""
        import resource, grain, numpy as np
        from resilient_loader import ConfigError, ResilientLoader

        resource.setrlimit(resource.RLIMIT_NOFILE, ({hard}, {hard}))
        numbers = grain.MapDataset.range(99)
        limits = numbers.map(lambda _: resource.getrlimit(resource.RLIMIT_NOFILE))
        with iter(ResilientLoader(limits)) as batches:
            assert next(batches)[0] == {hard}
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, {hard}))
            assert batches.stats().batches == 1
            resource.setrlimit(resource.RLIMIT_NOFILE, ({hard}, {hard}))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            iter(ResilientLoader(grain.MapDataset.source(np.zeros(1 << 20))))
        except ConfigError as error:
            print(error)
    """
    assert "ulimit -f" in run_script(tmp_path, script).stdout


def test_the_skip_limit_is_for_all_data_shards_together(warm):
    def factory(shard):
        bad = FailsAt({4: "value_error", 5: "value_error"})
        return rows(40).map(bad)[shard.shard_index :: 2].to_iter_dataset(INLINE).batch(2)

    with pytest.raises(
        WorkerFailedError, match="2 records always fail, and max_skipped_records is 1"
    ):
        list(warm(factory, data_shards=2, recovery=Recovery(max_skipped_records=1)))


def test_a_skipped_record_is_never_tried_again_and_the_state_does_not_grow(warm):
    pipeline = (
        grain.MapDataset.source(Rows(10)).shuffle(seed=0).map(FailsAt({3: "os_exit"})).repeat(30)
    )
    iterator = warm(pipeline.to_iter_dataset().batch(9), recovery=Recovery(max_skipped_records=1))
    take(iterator, 2)
    faults, skipped = (
        len(warm.events),
        iterator.get_state()["resilient_loader"]["lanes"][0]["skipped"],
    )
    assert [sorted(batch[:, 0]) for batch in iterator] == [[0, 1, 2, 4, 5, 6, 7, 8, 9]] * 28
    assert iterator.get_state()["resilient_loader"]["lanes"][0]["skipped"] == skipped
    assert (len(warm.events), len(warm.seen(Skipped))) == (faults, 1)


def test_a_failure_that_depends_on_the_index_drops_the_record_only_there(warm):
    def window(index, document):
        return 1 // (index - 10) * 0 + index + document

    pipeline = grain.MapDataset.source([0]).repeat(40).map_with_index(window)
    assert list(warm(pipeline, recovery=Recovery(max_skipped_records=1))) == [
        *range(10),
        *range(11, 40),
    ]


def test_a_corrupt_record_beneath_a_random_map_is_dropped_for_good(warm):
    pipeline = (
        rows(4).map(FailsAt({3: "value_error"})).repeat(9).random_map(lambda row, _: row, seed=0)
    )
    assert len(list(warm(pipeline, recovery=Recovery(max_skipped_records=1)))) == 27
    assert len(warm.seen(Skipped)) == 1
