"""The committed samples of every state format restore, with any worker count, to grain's stream."""

import contextlib
import functools
import json

import grain
import numpy as np
import pytest
from absl import flags
from fixtures import samples
from fixtures.samples import STEP
from fixtures.write import MAKERS, MAKERS_2, MAKERS_3
from support.helpers import assert_same, loader_warnings, plain_stream, take

from resilient_loader import FastForward, Recovery, ResilientLoader, plain_state

# The references cost a process for each of grain's workers, so they are made once.
pytestmark = [pytest.mark.xdist_group("state_fixtures"), pytest.mark.keeps_sockets]


@functools.cache
def reference(name):
    flags.FLAGS.mark_as_parsed()  # or grain 0.2.18 will not start its workers
    return plain_stream(getattr(samples, name)())[0]


@contextlib.contextmanager
def checked(pipeline, *, forwards=False, skips=0, **options):
    """An iterator whose every replay must match the saved fingerprint, by the expected route."""
    events, recovery = [], Recovery(on_divergence="raise", max_skipped_records=skips)
    loader = ResilientLoader(pipeline, recovery=recovery, on_event=events.append, **options)
    with iter(loader) as batches:
        yield batches
        assert batches.stats().inexact_recoveries == 0
    assert any(isinstance(event, FastForward) for event in events) == forwards


def goes_on(batches, state, expected):
    assert expected
    batches.set_state(state)
    assert_same(list(batches), expected)


def test_every_sample_is_committed():
    assert {path.stem for path in samples.DIRECTORY.iterdir()} == set(MAKERS)
    assert {path.stem for path in samples.DIRECTORY.with_name("v2").iterdir()} == {
        *MAKERS_2,
        "positioned_old_bookmark",
    }
    assert {path.stem for path in samples.DIRECTORY.with_name("v3").iterdir()} == set(MAKERS_3)


@pytest.mark.parametrize(("name", "workers"), [("loader", 8), ("interleave", 1)])
def test_a_state_of_four_workers_goes_on_with_another_count(name, workers, caplog):
    with checked(getattr(samples, name)(workers)) as batches:
        for sample in (name, f"plain_{name}"):
            batches.set_state(samples.read(sample))
            assert_same(take(batches, 2), reference(name)[STEP : STEP + 2])
            assert len(batches.stats().workers) == 4
            goes_on(batches, batches.get_state(), reference(name)[STEP + 2 :])
    (line,) = loader_warnings(caplog)
    assert f"saved with 4 workers, and the pipeline has {workers}; using 4" in line


def test_a_loader_with_a_flat_map_restores():
    with checked(samples.loader_flat_map()) as batches:
        goes_on(batches, samples.read("loader_flat_map"), reference("loader_flat_map")[STEP:])


def test_mp_prefetch_in_the_middle_restores_and_keeps_its_lanes_in_later_epochs():
    epoch = grain.MapDataset.source(reference("interleave")).to_iter_dataset(samples.INLINE)
    expected = list(samples.later_stages(epoch))
    with checked(samples.middle(workers=2)) as batches:
        batches.set_state(samples.read("middle"))
        states = [batches.get_state() for _ in batches]
        assert len(states) == len(expected) - STEP
        goes_on(batches, samples.read("middle"), expected[STEP:])
        # The step is the trainer's, not the number of elements that left `mp_prefetch`.
        node = states[0]["parent_window_start_state"]["parent"]
        assert node["resilient_loader"]["step"] == STEP + 1
        # Here the first epoch has no element left, and the state no count of those before.
        step = len(expected) // 2
        goes_on(batches, plain_state(states[step - STEP - 1]), expected[step:])


def test_a_pipeline_without_workers_restores():
    with checked(samples.bare()) as batches:
        goes_on(batches, samples.read("bare"), reference("bare")[STEP:])


def test_a_map_dataset_restores_with_and_without_our_key():
    with checked(samples.counter(), workers=2) as batches:
        for state in (samples.read("counter"), plain_state(samples.read("counter"))):
            goes_on(batches, state, reference("counter")[STEP:])


def test_an_elastic_iterator_restores():
    with checked(samples.elastic()) as batches:
        goes_on(batches, samples.read("elastic"), list(samples.elastic())[STEP:])


def test_an_elastic_iterator_goes_on_with_another_shard_count_and_batch_size():
    state, changed = json.loads(samples.read("elastic")), {"batch_size": 9, "index": 2, "count": 3}
    expected = plain_stream(samples.elastic(**changed), state=plain_state(state))[0]
    with checked(samples.elastic(**changed), workers=2) as batches:
        batches.set_state(state)
        assert_same(take(batches, 3), expected[:3])
        assert batches.get_state()["global_next_index"] == STEP * 4 + 3 * 9
        goes_on(batches, batches.get_state(), expected[3:])


def test_a_streaming_source_restores_by_a_fast_forward():
    expected = plain_stream(samples.streaming(), STEP + 5)[0][STEP:]
    with checked(samples.streaming(), forwards=True) as batches:
        batches.set_state(samples.read("streaming"))
        assert_same(take(batches, 5), expected)


def test_a_skipped_record_stays_skipped():
    expected = plain_stream(samples.skipped(samples.LeavesOut))[0][STEP:]
    with checked(samples.skipped(), skips=1) as batches:
        goes_on(batches, samples.read("skipped"), expected)
        assert batches.stats().skipped_records == 1


def test_the_states_of_a_factory_and_of_merged_hosts_restore_in_a_factory():
    steps = zip(samples.shard(0), samples.shard(1), strict=True)
    expected = [np.concatenate(step) for step in steps][STEP:]
    with checked(samples.factory) as batches:
        for name in ("factory", "merged"):
            goes_on(batches, samples.read(name), expected)


def test_a_merged_state_restores_in_the_pipeline_of_one_host():
    with checked(samples.shard(1)) as batches:
        goes_on(batches, samples.read("merged"), list(samples.shard(1))[STEP:])


@pytest.mark.parametrize("name", ["tagged", "on_demand"])
def test_tagged_values_and_an_interleave_made_on_demand_restore(name):
    with checked(getattr(samples, name)()) as batches:
        goes_on(batches, samples.read(name), reference(name)[STEP:])


def test_a_stream_of_format_1_fast_forwards_once_and_then_has_bookmarks():
    expected = plain_stream(samples.positioned(), STEP + 4)[0][STEP:]
    with checked(samples.positioned(), forwards=True) as batches:
        batches.set_state(samples.read("positioned"))
        assert_same(take(batches, 1), expected[:1])
        later = batches.get_state()
    with checked(samples.positioned()) as batches:
        for state, step in ((later, 1), (samples.read("positioned", 2), 0)):
            batches.set_state(state)
            assert_same(take(batches, 3), expected[step : step + 3])


# Saved at step 2 by the release of format 1, whose loader was built when the source had 4 records.
GROWN = r"""{"next_index": 2, "resilient_loader": {"version": 1, "kind": "lanes", "layout": "bare",
"workers": 0, "sequential": false, "base": 0, "step": 2, "turn": 0, "cut": "", "pipeline": {"shard":
"", "records": "4", "seed": "", "batch_size": ""}, "lanes": [{"batches": 2, "ended": false, "state":
"", "before": "{\"next_index\": 1}", "origin": "", "fingerprint": "f40666aae3de1d98", "milestones":
"64969695ecb6faf4 f40666aae3de1d98", "source": "indexed", "forward": false, "inexact": false,
"skipped": "[]"}], "checksum": "b739dec82e2c9f08"}}"""


def test_format_1_describes_the_pipeline_as_it_was_when_its_loader_was_built():
    records = [0, 1, 2, 3]
    pipeline = grain.MapDataset.source(records)
    loader = ResilientLoader(pipeline)
    records += [4, 5]
    with iter(loader) as batches:
        goes_on(batches, GROWN, list(pipeline)[2:])


def test_a_bookmark_of_an_older_version_is_set_aside_for_a_fast_forward():
    expected = plain_stream(samples.positioned(), STEP + 3)[0][STEP:]
    with checked(samples.positioned(), forwards=True) as batches:
        batches.set_state(samples.read("positioned_old_bookmark", 2))
        assert_same(take(batches, 3), expected)


@pytest.mark.parametrize("version", [2, 3])
def test_the_other_samples_of_later_formats_restore(version):
    def read(name):
        return samples.read(name, version)

    with checked(samples.loader()) as batches:
        goes_on(batches, read("loader"), reference("loader")[STEP:])
    with checked(samples.skipped(), skips=1) as batches:
        goes_on(
            batches, read("skipped"), plain_stream(samples.skipped(samples.LeavesOut))[0][STEP:]
        )
    with checked(samples.factory) as batches:
        steps = zip(samples.shard(0), samples.shard(1), strict=True)
        goes_on(batches, read("factory"), [np.concatenate(s) for s in steps][STEP:])
    with checked(samples.remembering(), forwards=True) as batches:
        goes_on(batches, read("remembering"), reference("remembering")[STEP:])
    if hasattr(grain.experimental, "HFIterDataset"):
        with checked(samples.hugging_face()) as batches:
            goes_on(batches, read("hugging_face"), reference("hugging_face")[STEP:])


def test_a_bookmark_and_later_stages_of_format_3_restore():
    with checked(samples.positioned()) as batches:
        batches.set_state(samples.read("positioned", 3))
        assert_same(take(batches, 3), plain_stream(samples.positioned(), STEP + 3)[0][STEP:])
    epoch = grain.MapDataset.source(reference("interleave")).to_iter_dataset(samples.INLINE)
    with checked(samples.middle()) as batches:
        goes_on(batches, samples.read("middle", 3), list(samples.later_stages(epoch))[STEP:])


@pytest.mark.hugging_face
def test_a_state_keeps_the_division_of_rows_that_it_was_saved_under(caplog):
    theirs, states = plain_stream(samples.divided())
    with iter(ResilientLoader(samples.divided())) as batches:
        ours = list(batches)
        assert sorted(np.concatenate([batch["id"] for batch in ours])) == list(range(160))
        assert len(theirs) == len(ours) // 2
        goes_on(batches, samples.read("divided", 3), ours[STEP:])
        assert loader_warnings(caplog) == []
        for state in (samples.read("divided", 2), states[STEP]):
            batches.set_state(state)
            assert_same(take(batches, 2), theirs[STEP : STEP + 2])
            goes_on(batches, json.dumps(batches.get_state()), theirs[STEP + 2 :])
    division, rereading = loader_warnings(caplog)
    assert "saved while grain divided the HFIterDataset" in division
    assert "no bookmark for it" in rereading


def test_a_state_of_format_3_keeps_its_limit_and_its_file_in_each_lane(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("limited", "one_file"):
        pipeline = getattr(samples, name)()
        expected = plain_stream(pipeline.mp_prefetch(grain.MultiprocessingOptions(2)))[0]
        with checked(pipeline, workers=2) as batches:
            batches.set_state(samples.read(name, 3))
            assert_same(take(batches, 2), expected[STEP : STEP + 2])
            goes_on(batches, json.dumps(batches.get_state()), expected[STEP + 2 :])


# What the release of format 3 gave after these samples, with these weights.
CONTINUED = json.loads(samples.DIRECTORY.with_name("v3_continued.json").read_text())


@pytest.mark.parametrize("name", CONTINUED)
def test_a_state_of_format_3_goes_on_from_the_middle_of_a_change(name):
    sample, weights, records = CONTINUED[name].values()
    with checked(samples.mixture(weights), allow_changed_pipeline=True) as batches:
        batches.set_state(samples.read(sample, 3))
        found = []
        for count in (0, 1, 39):  # through format 4, too
            found += take(batches, count)
            batches.set_state(json.dumps(batches.get_state()))
        assert np.concatenate(found).tolist() == records


def test_a_record_that_format_3_has_skipped_in_a_mixture_of_one_source_stays_skipped():
    with checked(samples.lone_source(), skips=1) as batches:
        expected = list(batches)[STEP:]
        goes_on(batches, samples.read("lone_source", 3), expected)
        assert (batches.stats().skipped_records, batches.stats().restarts) == (1, 0)


@pytest.mark.hugging_face
def test_a_filtered_stream_that_has_come_through_format_3_can_be_read_from_its_start(warm):
    expected = list(samples.filtered_stream())
    with warm(samples.filtered_stream()) as batches:
        batches.set_state(samples.read("filtered_stream", 3))
        assert_same(take(batches, 2), expected[STEP : STEP + 2])
        state = json.dumps(batches.get_state())
    with warm(samples.filtered_stream(), recovery=Recovery(replay="from_start")) as batches:
        goes_on(batches, state, expected[STEP + 2 :])


def test_a_file_that_a_state_of_format_3_has_skipped_stays_skipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loader = ResilientLoader(samples.broken_file(), recovery=Recovery(max_skipped_files=1))
    with iter(loader) as batches:
        batches.set_state(samples.read("broken_file", 3))
        assert np.concatenate(list(batches)).tolist() == ([*range(10), *range(2000, 2040)] * 2)[28:]
        assert (batches.stats().skipped_files, batches.stats().restarts) == (1, 0)
