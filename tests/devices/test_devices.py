"""Global arrays on one host, the options that concern them, and merging the states of hosts."""

import gc
import json
import subprocess
import sys

import grain
import jax
import numpy as np
import pytest
from grain.sharding import NoSharding, ShardOptions
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, SingleDeviceSharding
from support.devices import Inline, data_loaders, kill, records, reference
from support.multihost import one as multihost_one
from support.multihost.group import Group, scenario_names

from resilient_loader import ConfigError, ResilientLoader, StateError, merge_states
from resilient_loader.devices.positions import read_shards
from resilient_loader.state.merge import own_state
from resilient_loader.state.parsing import KEY
from resilient_loader.state.records import SavedShards, Shard

SCENARIOS = scenario_names(multihost_one)


@pytest.fixture(scope="module")
def four_devices(tmp_path_factory):
    return Group(tmp_path_factory.mktemp("one"), multihost_one.__name__, 1, 4, SCENARIOS).finish()


@pytest.mark.xdist_group("four_devices")
@pytest.mark.parametrize("name", SCENARIOS)
def test_on_four_devices(four_devices, name):
    four_devices.check(name)


@pytest.mark.parametrize("uneven", ["stop", "pad"])
def test_prng_keys_go_to_the_devices_and_are_not_padded(uneven):
    def with_keys(ids):
        key = jax.random.key(int(ids[0]), impl="rbg")
        return {"id": ids, "rows": jax.random.split(key, 4), "one": key}

    pipeline = grain.MapDataset.range(8).batch(4).map(with_keys)
    sharding = NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("d",)), PartitionSpec("d"))
    loader = ResilientLoader(pipeline, sharding=sharding, uneven=uneven)
    if uneven == "pad":
        with pytest.raises(ConfigError, match=r"jax\.random\.key_data"):
            list(loader)
        return
    for ours, theirs in zip(loader, pipeline, strict=True):
        assert (ours["rows"] == theirs["rows"]).all() and ours["one"] == theirs["one"]
        assert ours["rows"].sharding.is_equivalent_to(sharding, 1)


def test_a_lane_with_less_than_a_batch_does_not_set_the_padded_shape():
    ids = grain.MapDataset.range(74).filter(lambda n: n % 2 or n < 10).to_iter_dataset()
    pipeline, sharding = (
        ids.batch(16).map(lambda ids: {"id": ids}),
        SingleDeviceSharding(jax.devices()[0]),
    )
    batches = list(ResilientLoader(pipeline, workers=2, sharding=sharding, uneven="pad"))
    assert [(len(b["id"]), int(b["valid"].sum())) for b in batches] == [
        (16, n) for n in (5, 16, 16, 5)
    ]


def test_kept_arrays_survive_segment_reuse_a_killed_worker_and_close():
    def make(number):
        return {"image": np.full((4, 1 << 16), number, np.int32), "text": np.array([str(number)])}

    sharding = SingleDeviceSharding(jax.devices()[0])
    kept, states = {}, {}
    with iter(ResilientLoader(grain.MapDataset.range(120).map(make), sharding=sharding)) as batches:
        for step, batch in enumerate(batches):
            assert (batch["image"] == step).all()
            if step % 3 == 0:
                kept[step], states[step] = batch, batches.get_state()
            if step == 40:
                kill(batches, "worker")
        assert batches.stats().restarts == 1
        batches.set_state(states[60])
        assert [int(batch["image"][0, 0]) for batch in batches] == list(range(61, 120))
    gc.collect()
    for step, batch in kept.items():
        assert batch["image"].sharding == sharding
        np.testing.assert_equal(jax.device_get(batch), make(step))


def test_a_factory_of_data_loaders_takes_over_from_plain_grain_on_another_host_count():
    factory = data_loaders(36, 2, workers=0)
    expected = reference(factory, 3)
    plain = [iter(factory(ShardOptions(index, 3))) for index in (2, 0, 1)]
    for iterator in plain:
        next(iterator), next(iterator)
    with iter(ResilientLoader(factory)) as batches:
        with pytest.raises(StateError, match=r"holds data shards \[2\] of 3.*merge_states"):
            batches.set_state(plain[0].get_state())
        batches.set_state(merge_states([iterator.get_state() for iterator in plain]))
        np.testing.assert_equal(next(batches), expected[2])
        state = batches.get_state()
        np.testing.assert_equal(list(batches), expected[3:])
        assert isinstance(state, bytes)
        batches.set_state(state)
        np.testing.assert_equal(list(batches), expected[3:])


def test_a_factory_restores_states_that_record_no_shard_only_if_their_number_fits():
    factory, position = records(16, 2), {"next_index": 1}
    for shards, state in ((1, position), (2, merge_states([position] * 2))):
        with Inline(factory, None, data_shards=shards) as batches:
            with pytest.raises(StateError, match=f"3 ready pipeline.* {shards} data shards"):
                batches.set_state(merge_states([position] * 3))
            batches.set_state(state)
            np.testing.assert_equal(list(batches), reference(factory, shards)[1:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sharding": PartitionSpec("data")}, "must be a jax.sharding.Sharding"),
        ({"sharding": {"x": "data"}}, r"sharding\['x'\] must be"),
        ({"sharding": {"x": None}}, "holds no Sharding"),
        (
            {"sharding": NamedSharding(AbstractMesh((2,), ("data",)), PartitionSpec())},
            "AbstractMesh",
        ),
        ({"data_shards": 0}, "data_shards must be an integer"),
        ({"data_shards": 2}, "data_shards needs a factory"),
        ({"uneven": "drop"}, "uneven must be one of"),
        ({"uneven": "pad"}, "needs a sharding or a factory"),
        ({"mask_key": ""}, "mask_key must be"),
        ({"device_prefetch": 0}, "device_prefetch must be"),
    ],
)
def test_a_wrong_option_is_refused_where_it_is_given(options, message):
    with pytest.raises(ConfigError, match=message):
        ResilientLoader(records(8, 2)(NoSharding()), **options)


def of_factory(*shards, step=5, total=3, position=5):
    return SavedShards(
        step, total, 0, {shard: {"next_index": position} for shard in shards}
    ).write()


def of_host(shard, step=5, position=5):
    extra = {"version": 1, "kind": "lanes", "step": step, "pipeline": {"shard": shard}}
    return {"next_index": position, KEY: extra}


def test_merging_keeps_the_form_of_the_states_and_may_be_repeated():
    parts, whole = [of_factory(2), of_factory(0, 1), of_factory(1)], of_factory(0, 1, 2)
    assert merge_states(parts) == merge_states([whole, whole]) == whole
    for form in (json.dumps, lambda state: json.dumps(state).encode()):
        merged = merge_states(map(form, parts))
        assert type(merged) is type(form(whole))
        assert json.loads(merged) == whole
    hosts = merge_states([of_host(None, position=1), of_host(None, position=2)])
    assert merge_states([hosts]) == merge_states([hosts, hosts]) == hosts


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ([], "no states"),
        (of_factory(0), "takes a list"),
        ([of_factory(0), b"{"], "state 1 of those to merge.*not valid JSON"),
        ([of_factory(0, 1), of_factory(2, step=6)], "steps: 5 in state 0, and 6 in state 1"),
        ([of_factory(0, 1), of_factory(2, total=4)], "data_shards: 3 in state 0, and 4 in"),
        ([of_factory(0), of_factory(2)], "shard 1 is missing.* 2 of 3"),
        ([of_factory(0, 1, 2), of_factory(1, position=6)], "shard 1.*'next_index'.*5 and 6"),
        ([of_factory(0, 1, 2, 3)], "shard '3', outside 0 to 2"),
        ([{KEY: {**of_factory(0, 1, 2)[KEY], "step": 6}}], "checksum"),
        ([of_factory(0, 1, 2), of_host("0 of 1")], "state 0 is of a factory"),
        ([of_host("0 of 2"), of_host("1 of 2", step=6)], "steps: 5 in state 0, and 6 in state 1"),
        ([of_host("0 of 2"), of_host("1 of 3")], "shard counts: 2 in state 0, and 3 in state 1"),
        ([of_host("0 of 3"), of_host("2 of 3")], "shard 1 is missing"),
        ([of_host("0 of 2")], "shard 1 is missing"),
        ([{"parent": of_host("", step=s)} for s in (5, 6)], "steps: 5 in state 0, and 6 in"),
        ([{"global_next_index": 8}, {"global_next_index": 16}], "8 in state 0, and 16 in state 1"),
    ],
)
def test_states_that_do_not_belong_together_are_refused(states, message):
    with pytest.raises(StateError, match=message):
        merge_states(states)


def test_a_ready_pipeline_takes_its_own_part_of_a_merged_state():
    labelled = [of_host("1 of 2", position=1), of_host("0 of 2", position=2)]
    assert own_state(labelled[0], lambda: (1, 8), Shard(0, 2)) is labelled[0]
    assert own_state(merge_states(labelled), lambda: (0, 8), Shard(0, 2)) == labelled[1]
    for common in ("", "0 of 1", "0 of 10"):
        states = [of_host(common, position=1), of_host(common, position=2)]
        assert own_state(merge_states(states), lambda: (1, 2), Shard.read(common)) == states[1]
        with pytest.raises(StateError, match=r"of 2 hosts, and this run has 4.*data_shards=2"):
            own_state(merge_states(states), lambda: (1, 4), Shard.read(common))
    elastic = {"global_next_index": 8}
    assert own_state(merge_states([elastic] * 2), lambda: (2, 3), None) == elastic
    with pytest.raises(StateError, match="give ResilientLoader the factory"):
        own_state(of_factory(0, 1, 2), lambda: (0, 1), None)


@pytest.mark.parametrize(
    ("position", "ours", "difference"),
    [
        (2, {}, "'next_index'.*1 and 2"),
        (1, {"lanes": [{"fingerprint": "b"}]}, "their last batches"),
        (1, {"pipeline": {"shard": "0 of 2", "records": "9"}}, "'records'"),
    ],
)
def test_hosts_that_slice_different_files_alike_keep_their_own_states(position, ours, difference):
    labels = ["0 of 2", "0 of 2", "1 of 2", "1 of 2"]
    states = [of_host(label, position=1) for label in labels]
    for state in states:
        state[KEY]["lanes"] = [{"fingerprint": "a"}]
    alike = merge_states(states)
    assert own_state(alike, lambda: (7, 8), Shard(0, 2)) == states[0]
    assert read_shards(alike, 2, None).shards == {0: states[0], 1: states[2]}
    states[1] = {"next_index": position, KEY: states[1][KEY] | ours}
    merged = merge_states(states)
    for host, label in enumerate(labels):
        assert own_state(merged, lambda host=host: (host, 4), Shard.read(label)) == states[host]
    for process in ((0, 2), (3, 4)):
        with pytest.raises(StateError, match=f"shard 0 of 2 and differ in .*{difference}"):
            own_state(merged, lambda process=process: process, Shard(0, 2))
    with Inline(records(16, 2), None, data_shards=2) as batches:
        with pytest.raises(StateError, match=f"{difference}.*not one data shard of a factory"):
            batches.set_state(merged)
        np.testing.assert_equal(list(batches), reference(records(16, 2), 2))


def test_the_step_of_a_nested_node_includes_its_blank_batches():
    ended = {"parent": of_host("", step=3)}
    ended["parent"][KEY]["padded"] = {"steps": 2, "rows": 4}
    assert merge_states([ended, {"parent": of_host("", step=5)}])[KEY]["step"] == 5


def test_merging_imports_neither_jax_nor_grain():
    code = (
        "import sys, resilient_loader; resilient_loader.merge_states([{'next_index': 1}]);"
        "print({'jax', 'grain'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
