"""Any form of a state restores; a wrong one is refused, and the iterator goes on."""

import copy
import functools
import json
import re

import grain
import jax
import numpy as np
import pytest
from fixtures import samples
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import leftovers
from support.helpers import assert_same, loader_warnings, plain_stream, take
from support.parts import INLINE, Rows, data_loader, prefetched

from resilient_loader import ResilientLoader, StateError, plain_state
from resilient_loader.pipelines.kinds import adapt
from resilient_loader.state import parsing as states
from resilient_loader.state.checksum import checksum
from resilient_loader.state.equality import same
from resilient_loader.state.parsing import KEY

pytestmark = pytest.mark.xdist_group("state_validation")

# An iterator costs seconds, so the tests share them, and leaks are looked for once they are closed.
nothing_is_left = pytest.fixture(scope="module", autouse=True)(leftovers.nothing_is_left)
repeatable = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def loader(records=4000, shard=0, seed=7, batch=4, workers=0):
    shard = grain.sharding.ShardOptions(shard, 2)
    options = {"batch": batch, "shard": shard, "shuffle": True, "seed": seed, "workers": workers}
    return data_loader(Rows(records), **options)


def dataset(records=4000, shard=0, seed=7, batch=4, workers=0):
    own = grain.MapDataset.source(Rows(records)).shuffle(seed=seed)[shard::2]
    return prefetched(own.to_iter_dataset(INLINE).batch(batch), workers)


class Run:
    """An iterator, and how far it has come in plain grain's stream."""

    def __init__(self, build, batches):
        self.build, self.batches, self.step = build, batches, 0
        self.expected, self.plain_states = plain_stream(build())
        self.goes_on(3)

    def goes_on(self, count=1):
        assert_same(take(self.batches, count), self.expected[self.step : self.step + count])
        self.step += count

    def refuses(self, state, pattern):
        before = self.batches.get_state()
        with pytest.raises(StateError, match=pattern) as refusal:
            self.batches.set_state(state)
        assert isinstance(refusal.value, ValueError)
        assert self.batches.get_state() == before
        self.goes_on()

    def parsed(self):
        return states.parse(self.batches.get_state())


@pytest.fixture(scope="module")
def of_loader():
    with iter(ResilientLoader(loader())) as batches:
        yield Run(loader, batches)


@pytest.fixture(scope="module")
def of_dataset():
    with iter(ResilientLoader(dataset())) as batches:
        yield Run(dataset, batches)


@pytest.fixture(params=["of_loader", "of_dataset"])
def run(request):
    return request.getfixturevalue(request.param)


def start_state(pipeline):
    return adapt(pipeline).start().state()


def changed(state, path, value):
    state = node = copy.deepcopy(state)
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    return state


def as_numpy(state):
    return jax.tree.map(lambda x: x if isinstance(x, str) else np.asarray(x)[()], state)


FORMS = {
    "parsed": lambda state: state,
    "numpy scalars": as_numpy,
    "compact text": lambda state: json.dumps(state, separators=(",", ":")),
    "sorted, with tabs": lambda state: json.dumps(state, sort_keys=True, indent="\t").encode(),
    "crlf": lambda state: (json.dumps(state, indent=2) + "\n").replace("\n", "\r\n").encode(),
    "bom in bytes": lambda state: json.dumps(state).encode("utf-8-sig"),
    "bom in text": lambda state: "\ufeff" + json.dumps(state),
    "utf-16": lambda state: json.dumps(state).encode("utf-16"),
    "memoryview": lambda state: memoryview(json.dumps(state).encode()),
}


@pytest.mark.sample(0, 7, 14)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_state_restores_alike(run, form):
    step, state = run.step, run.parsed()
    for kept in (state, states.parse(run.plain_states[step])):
        run.goes_on()
        run.batches.set_state(FORMS[form](kept))
        run.step = step
    run.goes_on()
    assert run.batches.stats().inexact_recoveries == 0


@pytest.mark.parametrize(
    ("state", "pattern"),
    [
        (b"", "is empty"),
        (" \r\n", "is empty"),
        ({}, "is empty"),
        (b"\0" * 64, "not valid JSON"),
        (b"\xff\xd8\xff\xe0", "not valid JSON"),
        (None, "a JSON object.*got None"),
        (b"[1, 2]", r"a JSON object.*got \[1, 2\]"),
        ({"learning_rate": 0.1}, r"\['learning_rate'\]"),
        ('{"next_index": 4, "next_index": 8}', "'next_index' twice: 4, 8"),
        ({"global_next_index": 8}, r"\['global_next_index'\]"),
        ({"parent": {"next_index": 4}, "epoch": 0}, r"\['parent', 'epoch'\]"),
        (b"[%s0]" % (b"0," * 9 * 10**6), "8388608 values"),
        (b"[" * 10**6, "nested more than 200 levels"),
        (functools.reduce(lambda x, _: {"a": x}, range(5000), 0), "nested more than 200 levels"),
        (functools.reduce(lambda x, _: {"a": x, "b": [x] * 10**4}, range(9), 0), "8388608 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_state_is_refused(run, state, pattern):
    run.refuses(state, pattern)


def test_a_state_beyond_the_size_limit_is_refused_unread(run):
    run.refuses(bytes(states.MAX_BYTES + 1), "268435457 bytes long; the limit is 268435456")


def test_a_state_cut_short_anywhere_is_refused(run):
    text = json.dumps(run.parsed())
    for length in range(1, len(text)):
        with pytest.raises(StateError, match="cut short"):
            run.batches.set_state(text[:length])
    run.goes_on()


@pytest.mark.parametrize(
    ("path", "value", "pattern"),
    [
        (["version"], 5, "format version 5.*up to version 4"),
        (["version"], "1", "'version'.*an integer, got '1'"),
        (["step"], -1, "'step' in the state is -1, outside 0"),
        (["step"], 10**6, "changed after it was saved"),
        (["turn"], 1, "'turn' in the state is 1, outside 0 to 0"),
        (["workers"], 3, "has 1 workers.*gives 3 workers"),
        (["layout"], "elastic", "layout is 'elastic', and this pipeline's is '(loader|bare)'"),
        (["lanes", 0, "batches"], 1.5, "'batches'.*an integer, got 1.5"),
        (["lanes", 0, "ended"], "no", "'ended'.*a boolean, got 'no'"),
    ],
)
def test_a_wrong_value_in_our_key_is_refused(run, path, value, pattern):
    run.refuses(changed(run.parsed(), [KEY, *path], value), pattern)


@pytest.mark.parametrize("form", [dict, plain_state])
@pytest.mark.parametrize(
    ("path", "value", "pattern"),
    [
        (["version"], 3, "'version' in the state is 3, outside 2 to 2"),
        (["worker_count"], 2, r"'worker_count' 2, but 'last_seen_indices' for workers \['0'\]"),
        (["last_worker_index"], 1, "is 1, outside -1 to 0"),
        (["last_seen_indices", "0"], "6", "an integer, got '6'"),
        (["last_seen_indices", "0"], True, "an integer, got True"),
        (["last_seen_indices", "0"], -4, "is -4, which is -1 records into a share of 2000"),
        (["last_seen_indices", "0"], 4000, "is 4000, which is 2001 records into a share of 2000"),
    ],
)
def test_a_wrong_value_in_a_loader_s_state_is_refused(of_loader, form, path, value, pattern):
    of_loader.refuses(changed(form(of_loader.parsed()), path, value), pattern)


@pytest.mark.parametrize("form", [dict, plain_state])
@pytest.mark.parametrize(
    ("path", "value", "pattern"),
    [
        (["next_index_in_cycle"], 2, "is 2, outside 0 to 1"),
        (["exhausted"], [0, 2], r"\[0, 2\], not 2 zeros and ones"),
        (["iterators_in_use_indices"], [1, 0], r"\[1, 0\], where 2 workers have \[0, 1\]"),
        (["iterators_in_use_states", 1], 5, "worker 1's state.*an object, got 5"),
        (["iterators_in_use_states", 1], {"next_index": 4.0}, "an integer, got 4.0"),
        (["iterators_in_use_states", 1], {"next_index": -1}, "is -1, outside 0"),
        (["iterators_in_use_states", 1], {"next_index": 1001}, "is 1001, outside 0 to 1000"),
    ],
)
def test_a_wrong_value_in_a_dataset_s_state_is_refused(of_dataset, form, path, value, pattern):
    of_dataset.refuses(changed(form(start_state(dataset(workers=2))), path, value), pattern)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"shard": 1}, "shard is 1 of 2, and here it is 0 of 2"),
        ({"seed": 8}, "seed is 8, and here it is 7"),
        ({"records": 4002}, "dataset length is 4002, and here it is 4000"),
        ({"batch": 5}, "batch size is 5, and here it is 4"),
    ],
)
def test_a_state_of_another_pipeline_is_refused(run, change, pattern):
    run.refuses(start_state(run.build(**change)), f"{pattern}.*allow_changed_pipeline=True")


def test_the_seeds_of_several_stages_are_shown_as_a_list(of_dataset):
    other = grain.MapDataset.source(Rows(4000)).shuffle(seed=7).shuffle(seed=1)[0::2]
    state = start_state(prefetched(other.to_iter_dataset(INLINE).batch(4), 2))
    of_dataset.refuses(state, r"its seed is \[7, 1\], and here it is 7\b")


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"shard": 1}, "belongs to shard 1 .* this pipeline is shard 0 of 2"),
        ({"seed": 8}, "seed=8.*and here it is.*seed=7"),
        ({"records": 4002}, r"Rows\(4002\), and here it is Rows\(4000\)"),
    ],
)
def test_a_state_of_plain_grain_is_checked_on_what_it_records(of_loader, change, pattern):
    of_loader.refuses(plain_stream(loader(**change), 2)[1][-1], pattern)


def test_the_difference_between_two_long_reprs_is_shown():
    one, other = (
        data_loader(type("Files", (Rows,), {"__repr__": lambda _, end=end: "a" * 9000 + end})(8))
        for end in ("train", "test")
    )
    with pytest.raises(StateError, match=r"aaatrain, and here it is \.\.\.a+test"):
        restored(other, start_state(one))


def test_a_loader_and_a_dataset_refuse_each_other_s_states(of_loader, of_dataset):
    of_loader.refuses(
        of_dataset.parsed(), "layout is 'bare', and this pipeline's is 'loader'.*skip"
    )
    of_dataset.refuses(of_loader.parsed(), "layout is 'loader', and this pipeline's is 'bare'")
    of_loader.refuses(of_dataset.plain_states[2], "no 'last_seen_indices'")
    of_dataset.refuses(of_loader.plain_states[2], "last_seen_indices.*next_index")


def test_a_changed_pipeline_can_be_accepted(of_loader, caplog):
    state, other = of_loader.parsed(), loader(seed=8, batch=5)
    position = {
        **json.loads(iter(other).get_state()),
        "last_seen_indices": state["last_seen_indices"],
    }
    expected = plain_stream(other, 3, json.dumps(position).encode())[0]
    with iter(ResilientLoader(other, allow_changed_pipeline=True)) as batches:
        batches.set_state(state)
        assert_same(take(batches, 3), expected)
        with pytest.raises(StateError, match="changed after it was saved"):
            batches.set_state(changed(state, [KEY, "step"], 10**6))
    (line,) = loader_warnings(caplog)
    assert re.search("seed is 7, and here it is 8.*batch size is 4, and here it is 5", line)


def test_stages_after_mp_prefetch_refuse_a_wrong_state_and_keep_their_place():
    good = json.loads(samples.read("middle"))
    wrong = {
        "is -1, outside 0": changed(good, ["pos_in_window"], -1),
        "an integer, got '0'": changed(good, ["parent_window_start_state", "epoch"], "0"),
        "changed after": changed(good, ["parent_window_start_state", "parent", KEY, "step"], 9),
        "another pipeline": samples.read("interleave"),
    }
    with iter(ResilientLoader(samples.middle())) as batches:
        batches.set_state(good)
        expected = take(batches, len(wrong))
        batches.set_state(good)
        for (pattern, state), batch in zip(wrong.items(), expected, strict=True):
            with pytest.raises(StateError, match=pattern):
                batches.set_state(state)
            assert_same([next(batches)], [batch])


# The rest needs no processes: it looks at the position, which alone decides the stream.


def restored(pipeline, state, workers=None):
    return adapt(pipeline, workers).read(states.parse(state))


def rows(length=40):
    return grain.MapDataset.range(length).to_iter_dataset(INLINE)


def interleaved(cycle=2):
    return grain.experimental.InterleaveIterDataset([rows() for _ in range(4)], cycle_length=cycle)


@pytest.mark.parametrize("configured", [None, 1, 2, 4])
def test_a_stripped_state_keeps_its_layout_when_lanes_end_in_an_interleave(configured):
    own = plain_stream(interleaved(), 3)[1][-1]
    assert restored(interleaved(), own, configured).spec[:2] == ("bare", 0)
    at_start = plain_state(start_state(prefetched(interleaved(), 2)))
    for lanes in ([{}, {}], [own, {}], [own, own]):
        state = changed(at_start, ["iterators_in_use_states"], lanes)
        assert restored(interleaved(), state, configured).spec[:2] == ("interleave", 2)


STAGES = {
    "none": rows,
    "repeat": lambda: grain.experimental.RepeatIterDataset(rows(), 2),
    "limit": lambda: grain.experimental.LimitIterDataset(rows(), 30),
    "window": lambda: grain.experimental.WindowShuffleIterDataset(rows(), window_size=4, seed=0),
    "zip of 2": lambda: grain.experimental.ZipIterDataset([rows(), rows()]),
    "zip of 3": lambda: grain.experimental.ZipIterDataset([rows(), rows(), rows()]),
    "interleave of 2": lambda: grain.experimental.RepeatIterDataset(interleaved(2), 2),
    "interleave of 3": lambda: grain.experimental.RepeatIterDataset(interleaved(3), 2),
}


@pytest.mark.parametrize("saved", STAGES)
def test_a_state_of_other_stages_is_refused(saved):
    plain = plain_stream(STAGES[saved](), 5)[1][-1]
    for name, build in STAGES.items():
        for state in (plain, start_state(STAGES[saved]())):
            if name == saved:
                assert same(plain_state(restored(build(), state).state()), plain_state(state))
            elif state is plain or name[:-1] != saved[:-1] or "zip" in name:  # or a cycle length
                with pytest.raises(StateError, match="another pipeline"):
                    restored(build(), state)


SCALARS = st.none() | st.booleans() | st.integers() | st.integers(-2, 100) | st.text(max_size=8)
NAMES = st.text(max_size=4) | st.sampled_from([KEY, "version", "next_index", "parent", "kind"])
JSON = st.recursive(
    SCALARS | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@repeatable
@given(st.binary() | st.text() | JSON | JSON.map(json.dumps))
def test_the_parser_gives_a_dict_or_a_state_error(state):
    try:
        parsed = states.parse(state)
    except StateError:
        return
    assert parsed == (state if isinstance(state, dict) else json.loads(state))
    assert parsed is not state


@repeatable
@given(st.dictionaries(st.text(max_size=9), JSON.filter(lambda v: KEY not in str(v)), min_size=1))
def test_the_parser_and_the_checksum_see_all_forms_alike(content):
    state = {**content, KEY: {"version": 1}}
    for name in FORMS.keys() - {"numpy scalars"}:
        parsed = states.parse(FORMS[name](state))
        assert parsed == state
        assert checksum(parsed) == checksum(state)


def paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths(value[key], (*path, key))


@st.composite
def mutations(draw, state):
    """The state with one value replaced, moved a little or removed, or one character changed."""
    path, how = draw(st.sampled_from(list(paths(state)))), draw(st.integers(0, 3))
    if how == 0:
        text = json.dumps(state)
        at = draw(st.integers(0, len(text) - 1))
        return text[:at] + draw(st.text('0189-.,"e}', max_size=1)) + text[at + 1 :]
    old = functools.reduce(lambda node, key: node[key], path, state)
    nudge = how == 1 and type(old) is int
    state = changed(state, path, old + draw(st.integers(-4, 4)) if nudge else draw(JSON))
    if how == 2:
        del functools.reduce(lambda node, key: node[key], path[:-1], state)[path[-1]]
    return state


@functools.cache
def adapter_of(name):
    return adapt(getattr(samples, name.removeprefix("plain_"))(), None)


def read(name, state):
    return adapter_of(name).read(states.parse(state))


@pytest.mark.parametrize(
    "name", ["loader", "loader_flat_map", "interleave", "bare", "counter", "elastic", "skipped"]
)
@repeatable
@given(data=st.data())
def test_a_mutated_state_is_refused_or_is_the_same_position(name, data):
    state = json.loads(samples.read(name))
    try:
        mutated = read(name, data.draw(mutations(state)))
    except StateError:
        return
    # It may have lost our key, and is then plain grain's state of the same position.
    assert plain_state(mutated.state()) == plain_state(read(name, state).state())


@pytest.mark.parametrize("name", ["plain_loader", "plain_interleave"])
@repeatable
@given(data=st.data())
def test_a_mutated_plain_state_is_refused_or_is_read_as_it_stands(name, data):
    state = data.draw(mutations(json.loads(samples.read(name))))
    try:
        again = read(name, state).state()
    except StateError:
        return
    state = states.parse(state)
    if name == "plain_loader":
        assert again["last_seen_indices"] == state["last_seen_indices"]
        assert (again["last_worker_index"] - state["last_worker_index"]) % 4 == 0
    else:
        indices = [
            [lane.get("next_index", 0) for lane in s["iterators_in_use_states"]]
            for s in (again, state)
        ]
        assert indices[0] == indices[1]
        assert again["next_index_in_cycle"] == state["next_index_in_cycle"]


@pytest.mark.parametrize("workers", [1, 2, 8])
@pytest.mark.parametrize("name", ["loader", "plain_loader", "interleave", "plain_interleave"])
def test_the_lanes_come_from_the_state_whatever_the_worker_count(name, workers):
    pipeline = getattr(samples, name.removeprefix("plain_"))(workers)
    moved, unmoved = restored(pipeline, samples.read(name)), read(name, samples.read(name))
    assert len(moved.lanes) == 4
    assert moved._replace(writer=None) == unmoved._replace(writer=None)


def test_a_state_whose_own_key_is_misspelt_is_not_taken_for_plain_grains():
    with pytest.raises(StateError, match="'esilient_loader' should be 'resilient_loader'"):
        read("counter", samples.read("counter").decode().replace(KEY, KEY[1:]))


def test_brackets_count_toward_the_limit_before_any_is_parsed(monkeypatch):
    monkeypatch.setattr(json, "loads", None)
    with pytest.raises(StateError, match="more than 8388608 values"):
        plain_state('{"a":[' + ("[" * 50 + "]" * 50 + ",") * 200_000 + "1]}")
