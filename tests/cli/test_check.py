"""`resilient-loader check`, on pipelines whose faults are known.

The pipelines are functions of this module, so workers import it.
"""

import itertools
import json
import threading

import grain
import numpy as np
import pytest
from support.helpers import wait_for
from support.parts import (
    INLINE,
    ONE_THREAD,
    Apply,
    FailsAt,
    Jitter,
    Keep,
    Rows,
    Streaming,
    data_loader,
    prefetched,
    unseeded,
)

from resilient_loader import Recovery
from resilient_loader.cli import main
from resilient_loader.cli.check import rig

pytestmark = pytest.mark.shares(recovery=Recovery(retry_for=0), preload=["test_check"])
QUESTIONS = ("pickle", "determinism", "state", "kill", "rows")


def command(function):
    return ["check", f"test_check:{function.__name__}", "--preload=test_check"]


def check(capfd, function, *options):
    """The exit status, and each question's answer."""
    status = main([*command(function), "--json", "--batches=40", *options])
    output, errors = capfd.readouterr()
    assert status in (0, 1), errors
    report = json.loads(output)
    assert tuple(report["checks"]) == QUESTIONS
    assert "[1/5] Can it be sent to workers?" in errors
    assert report["sound"] == (status == 0)
    return status, report["checks"]


def not_ok(checks):
    return {name: check["status"] for name, check in checks.items() if check["status"] != "ok"}


def ragged(row):
    return {"tokens": np.arange(1 + int(row[0]) * 7 % 11, dtype=np.int32) + row[0]}


class Files(grain.IterDataset):
    """A source that is not read by key. With `honest` off, every worker takes the first share."""

    def __init__(self, length, honest):
        super().__init__()
        self.rows, self.honest = range(length), honest

    def set_slice(self, share, sequential_slice=False):
        self.rows = self.rows[share if self.honest else slice(0, None, share.step)]

    def __iter__(self):
        rows = self.rows
        return iter(
            grain.MapDataset.range(rows.start, rows.stop, rows.step).to_iter_dataset(INLINE)
        )


class Shardable:
    """As much of a Hugging Face dataset as `HFIterDataset` uses, without that library's import."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)

    def shard(self, num_shards, index):
        return Shardable(self.rows[index::num_shards])


class Numbering(grain.transforms.Map):
    seen = 0

    def map(self, element):
        self.seen += 1
        return element + 1000 * self.seen


# Sound pipelines


def augmented_with_short_last_batches():
    print("user code may print")
    chatty = Apply(lambda row: print("also in a worker", flush=True) or row if row[0] == 3 else row)
    keep = Keep(lambda row: row[0] % 7)
    return data_loader(Rows(131), chatty, keep, Jitter(), workers=3, shuffle=True)


def packed_for_ever():
    rows = grain.MapDataset.source(Rows(50)).seed(1).shuffle().repeat().map(ragged)
    rows = rows.filter(lambda row: len(row["tokens"]) != 3).to_iter_dataset(INLINE)
    rows = rows.random_map(lambda row, rng: {"tokens": row["tokens"] + rng.integers(9)}, seed=2)
    packed = grain.experimental.FirstFitPackIterDataset(
        rows, length_struct={"tokens": 16}, num_packing_bins=4
    )
    return prefetched(packed.batch(2))


def every_record_twice_mixed_and_batched_in_the_trainer():
    pairs = grain.MapDataset.range(10**12).map(lambda i: i // 2).to_iter_dataset(INLINE)
    return prefetched(grain.IterDataset.mix([pairs, Files(600, honest=True)])).batch(3)


@pytest.mark.sample("packed_for_ever")
@pytest.mark.parametrize(
    "function",
    [
        augmented_with_short_last_batches,
        packed_for_ever,
        every_record_twice_mixed_and_batched_in_the_trainer,
    ],
)
def test_a_sound_pipeline_passes_every_check(capfd, function):
    status, checks = check(capfd, function, "--records=700")
    assert (status, not_ok(checks)) == (0, {}), checks
    assert checks["kill"]["figures"]["workers_killed"] >= 1


def tiny_and_endless_in_another_order():
    return prefetched(
        grain.MapDataset.range(4).repeat().to_iter_dataset(INLINE), sequential_slice=True
    )


def test_what_a_sample_cannot_show_is_said_and_is_no_finding(capfd):
    assert main([*command(tiny_and_endless_in_another_order), "--batches=1", "--records=50"]) == 0
    text = " ".join(capfd.readouterr().out.split())
    assert "unknown Do killed workers" in text
    assert "To find out: raise --batches" in text
    assert "lost rows would show only at the end of the data" in text
    assert text.endswith("no findings; 3 of 5 questions could not be settled.")


# Findings


def holds_a_lock():
    source = Rows(100)
    source.lock = threading.Lock()
    return data_loader(source)


def test_an_unpicklable_stage_is_named(capfd):
    status, checks = check(capfd, holds_a_lock)
    assert status == 1
    assert not_ok(checks) == dict.fromkeys(QUESTIONS, "unknown") | {"pickle": "finding"}
    assert "the data source (Rows) cannot be pickled" in checks["pickle"]["message"]


def noisy():
    return prefetched(grain.MapDataset.source(Rows(200)).map(unseeded).to_iter_dataset().batch(4))


def test_unseeded_randomness_is_found_and_not_taken_for_lost_rows(capfd):
    status, checks = check(capfd, noisy)
    assert status == 1
    unsettled = dict.fromkeys(("state", "kill", "rows"), "unknown")
    assert not_ok(checks) == {"determinism": "finding", **unsettled}
    assert "at step 0, in batch['noise']." in checks["determinism"]["message"]


_seeds = itertools.count()


def seeded_anew_and_counting():
    return data_loader(Rows(400), Numbering(), workers=1, shuffle=True, seed=next(_seeds))


def test_a_seed_that_changes_between_builds_and_a_stages_hidden_state_are_found(capfd):
    status, checks = check(capfd, seeded_anew_and_counting)
    assert (status, not_ok(checks)) == (1, {"determinism": "finding", "state": "finding"})
    assert "two builds of it differ" in checks["determinism"]["message"]
    assert "keeps more than its state says" in checks["state"]["message"]


def streaming():
    return data_loader(Streaming(delay=0.002), workers=1, read=ONE_THREAD)


def test_a_streaming_source_needs_a_fast_forward_whose_time_is_estimated(capfd):
    status, checks = check(capfd, streaming, "--step=1000000")
    assert "state_dict(self)" in checks["state"]["fix"]
    assert (status, not_ok(checks)) == (1, {"state": "finding"})
    assert "starts again at record 0" in checks["state"]["message"]
    assert "at step 1,000,000" in checks["state"]["message"]
    # Four sleeps a batch are a floor; half of it, as the clock starts when an event is handled.
    assert checks["state"]["figures"]["fast_forward_seconds"] > 1_000_000 * 4 * 0.002 / 2


def rebatched_stream():
    rows = grain.MapDataset.source(Positioned()).to_iter_dataset(ONE_THREAD)
    return grain.experimental.RebatchIterDataset(rows.batch(2), 4)


@pytest.mark.slow
def test_the_advice_never_asks_for_a_change_to_one_of_grains_stages(capfd):
    _, checks = check(capfd, rebatched_stream)
    assert checks["state"]["fix"] == "leave out RebatchIterDataset, which no bookmark gets through."


def test_a_long_sample_shows_its_progress(capfd, monkeypatch):
    monkeypatch.setattr(rig, "_PROGRESS_SECONDS", 0.01)
    seen = []
    with rig._progress(rig.Sample(items=[0] * 3), 200, 60):
        wait_for(lambda: seen.append(capfd.readouterr().err) or "read 3 of 200 in" in "".join(seen))


def racing_through_a_buffer_of_one():
    return data_loader(Streaming(), workers=1, read=grain.ReadOptions(2, prefetch_buffer_size=1))


def test_threads_that_race_for_a_stream_are_found_however_small_the_buffer(capfd):
    status, checks = check(capfd, racing_through_a_buffer_of_one)
    assert status == 1
    assert "2 threads read a streaming source" in checks["determinism"]["message"]


class OwnPacker(grain.experimental.PackAndBatchOperation):
    """A subclass may hold anything, so it gets no bookmarks."""


def legacy_packing():
    pack = OwnPacker({"tokens": 16}, batch_size=2)
    return data_loader(Rows(1000), Apply(ragged), pack, batch=None)


def test_legacy_packing_loses_records_on_a_plain_restore_but_not_on_a_kill(capfd):
    status, checks = check(capfd, legacy_packing)
    assert (status, not_ok(checks)) == (1, {"state": "finding"})
    assert "PackAndBatchOperation" in checks["state"]["message"]
    assert "Restored at step 13, the stream differs" in checks["state"]["message"]


class Positioned(Streaming):
    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = state


def bookmarked():
    return data_loader(Positioned(), workers=1, read=ONE_THREAD, batch=40)


@pytest.mark.slow
def test_a_stream_with_bookmarks_is_sound(capfd):
    status, checks = check(capfd, bookmarked, "--batches=60")
    assert status == 0
    assert "has bookmarks" in checks["state"]["message"]


def batched_before_the_cut():
    return grain.MapDataset.source(Rows(400)).batch(8)


@pytest.mark.slow
def test_batches_are_not_counted_as_records_and_the_stages_are_shown(capfd):
    assert main(["check", "test_check:batched_before_the_cut", "--workers=2"]) == 0
    output = capfd.readouterr().out
    assert "read the same 50 batches as one worker" in output
    assert "%  source (Rows)" in output
    assert "of the workers' time" in output


def test_the_worker_count_may_be_auto(capfd):
    status, checks = check(capfd, batched_before_the_cut, "--workers=auto")
    assert (status, not_ok(checks)) == (0, {})


def streaming_in_two_workers():
    rows = grain.MapDataset.source(Streaming()).random_map(Jitter(), seed=0)
    return prefetched(rows.to_iter_dataset(ONE_THREAD).batch(4))


def test_workers_that_each_read_one_stream_are_found_under_augmentation(capfd):
    status, checks = check(capfd, streaming_in_two_workers, "--records=200")
    assert (status, not_ok(checks)) == (1, {**dict.fromkeys(checks, "unknown"), "rows": "finding"})
    assert "rows are duplicated" in checks["rows"]["message"]


def badly_sliced():
    return prefetched(Files(200, honest=False).batch(4))


def test_rows_that_are_duplicated_in_place_of_others_are_counted(capfd):
    status, checks = check(capfd, badly_sliced)
    assert (status, not_ok(checks)) == (1, {"rows": "finding"})
    assert (checks["rows"]["figures"]["duplicated"], checks["rows"]["figures"]["lost"]) == (
        100,
        100,
    )


def hf_in_two_workers():
    return prefetched(grain.experimental.HFIterDataset(Shardable(range(400))).batch(4))


@pytest.mark.hugging_face
def test_workers_that_divide_an_hf_dataset_lose_no_row(capfd):
    _, checks = check(capfd, hf_in_two_workers, "--records=500")
    assert not_ok(checks) == {"state": "finding"}
    assert "HFIterDataset has no bookmarks" in checks["state"]["message"]
    assert "Shardable is not" in checks["state"]["message"]


# Targets that cannot be run


def raises_when_built():
    raise FileNotFoundError("no such corpus")


def raises_at_a_record():
    return data_loader(Rows(100), FailsAt({9: "value_error"}), workers=1)


def never_yields():
    return data_loader(Rows(100), FailsAt({0: "hang"}), workers=1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["no_such_module:pipeline"], ["no module 'no_such_module'"]),
        (["test_check:absent"], ["has no function 'absent'"]),
        (["test_check:raises_when_built"], ["no such corpus"]),
        (["test_check:raises_at_a_record"], ["failed at step 2", "ValueError: bad record"]),
        (["test_check:never_yields", "--seconds=1"], ["gave no batch", "--seconds"]),
        (["test_check:streaming", "--workers=3"], ["sets 1 workers itself"]),
        (["test_check:streaming", "--batches=0"], ["at least 1"]),
    ],
)
def test_a_target_that_cannot_be_run_exits_with_2_and_says_why(capfd, arguments, words):
    assert main(["check", *arguments]) == 2
    output, errors = capfd.readouterr()
    assert not output
    assert [word for word in words if word not in errors] == [], errors


# The warning at wrap time
