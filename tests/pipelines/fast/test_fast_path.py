"""The fast path against plain grain, in one process: batch for batch and state for state."""

import collections
import dataclasses
import hashlib
import itertools
import threading
import time
import zlib

import grain
import numpy as np
import pytest
from grain._src.python import operations
from grain._src.python.dataset import base
from grain._src.python.dataset.transformations import batch, prefetch
from grain._src.python.experimental.index_shuffle.python.index_shuffle_module import index_shuffle
from hypothesis import strategies as st
from support.quick import accelerate, direct
from support.searches import searched

from resilient_loader.core.reading import ReaderOptions, RecordObserver
from resilient_loader.pipelines.fast import shuffle, threading_policy
from resilient_loader.pipelines.fast.batching import deferred_batch
from resilient_loader.pipelines.kinds import adapt
from resilient_loader.transport.stack import Stack

INLINE = grain.ReadOptions(0, 0)
DEFAULT = grain.ReadOptions()
THREADS = grain.ReadOptions(2, 5)
experimental = grain.experimental


def why_not_skippable(pipeline):
    return adapt(pipeline).why_not_skippable() or None


def tuning(index=0, count=1, *, fast=True, indexed=True, observer=None):
    return ReaderOptions(
        index=index, count=count, fast=fast, indexed=indexed, observer=observer or RecordObserver()
    )


def frozen(value):
    """Something that is equal only for equal types, key orders, dtypes, shapes and bytes."""
    if type(value) is Stack:
        out = np.empty(value.shape, value.dtype)
        value.write(out)
        value = out
    if isinstance(value, dict):
        return type(value), [(key, frozen(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [frozen(item) for item in value]
    if isinstance(value, np.ndarray):
        data = value.tolist() if value.dtype.hasobject else value.tobytes()
        return type(value), value.dtype, value.shape, data
    return type(value), value


def step(iterator):
    """The outcome of one `next`, and the state after it."""
    try:
        outcome = frozen(next(iterator))
    except Exception as error:
        outcome = type(error)
    return outcome, iterator.get_state()


def has_failed(step):
    return isinstance(step[0], type) and step[0] is not StopIteration


def assert_same_stream(make_fast, make_plain, restore_at, steps=14):
    plain, fast = make_plain(), make_fast()
    states = [plain.get_state()]
    assert fast.get_state() == states[0]
    for _ in range(steps):
        expected = step(plain)
        if has_failed(expected):  # a worker does not go on after that
            assert step(fast)[0] == expected[0]
            return
        assert step(fast) == expected
        states.append(expected[1])
    used_and_fresh = [(fast, plain), (make_fast(), make_plain())]
    for fast, plain in used_and_fresh:
        state = states[restore_at % len(states)]
        if not isinstance(restored(plain, state), type):
            fast.set_state(state)
            for expected in itertools.takewhile(
                lambda s: not has_failed(s), map(step, [plain] * 3)
            ):
                assert step(fast) == expected
        fast.close()
        plain.close()


def restored(iterator, state):
    try:
        iterator.set_state(state)
    except Exception as error:  # A stage that reads while it restores may meet a bad record.
        return type(error)
    return iterator.get_state()


def lane_of(dataset, index, count, sequential=False):
    """Slice as a grain worker does. The function for that differs between grain's versions."""
    if isinstance(dataset, prefetch.PrefetchIterDataset):
        dataset.set_slice(slice(index, None, count), sequential)
    else:
        for parent in dataset.parents:
            lane_of(parent, index, count, sequential)
    return dataset


def in_worker(dataset, index, count):
    context = base.MultiprocessingContext(process_index=index, process_count=count)
    return prefetch._MpContextIterDataset(dataset, context).__iter__()


def loader_lane(loader, index, count):
    """The dataset that a worker of this `DataLoader` runs, given one without workers."""
    dataset = loader._create_dataset()._parent
    if not loader._use_native_dataset_checkpointing:
        dataset = dataset._parent
    return lane_of(dataset, index, count)


class Source:
    """Records that name their key. One of them may raise."""

    def __init__(self, length, bad=None, error=ValueError):
        self.length, self.bad, self.error = length, bad, error

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        if key == self.bad:
            raise self.error
        return {"x": np.arange(3) + key, "key": key}


class Logged:
    """Gives each key as its record, and notes who read it."""

    def __init__(self, length, work=lambda key: None):
        self.length, self.work, self.reads = length, work, []

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        thread = threading.current_thread()
        self.reads.append((key, MAIN if thread is threading.main_thread() else thread._name))
        self.work(key)
        return key

    def threads(self):
        return {name for _, name in self.reads}


def total(element):
    """A number with no pattern, so that no stride or map makes a filter drop everything."""
    return zlib.crc32(element["x"].tobytes())


class Double(grain.transforms.Map):
    def map(self, element):
        return {**element, "x": element["x"] * 2 + 1}


class Noise(grain.transforms.RandomMap):
    def random_map(self, element, rng):
        # An odd number of 32-bit draws leaves half a word in the generator's buffer.
        return {**element, "x": element["x"] + rng.integers(100, dtype=np.uint32)}


class Thin(grain.transforms.Filter):
    def filter(self, element):
        return total(element) % 4 != 1


class Split(experimental.FlatMapTransform):
    max_fan_out = 2

    def flat_map(self, element):
        return [element] * (total(element) % 3)


@dataclasses.dataclass
class Raise(grain.transforms.Map):
    error: type

    def map(self, element):
        if total(element) % 7 == 3:
            raise self.error
        return element


class Reversed(grain.MapDataset):
    """A stage that the fast path does not know."""

    def __len__(self):
        return len(self._parent)

    def __getitem__(self, index):
        return self._parent[len(self) - 1 - index % len(self)]


class ShiftedSampler(grain.samplers.IndexSampler):
    def __getitem__(self, index):
        metadata = super().__getitem__(index)
        return dataclasses.replace(metadata, record_key=metadata.record_key + 1)


def add_index(index, element):
    return {**element, "x": element["x"] + index}


def last_of(elements):
    return elements[-1]


def other_source():
    return grain.MapDataset.range(5, 900, 3).map(Source(1000).__getitem__)


COMMON_STAGES = {
    "map": lambda ds: ds.map(Double()),
    "map to none": lambda ds: ds.map(lambda x: None if total(x) % 5 == 0 else x),
    "random map": lambda ds: ds.random_map(Noise()),
    "map with index": lambda ds: ds.map_with_index(add_index),
    "filter": lambda ds: ds.filter(Thin()),
    "seed": lambda ds: ds.seed(9),
    "batch": lambda ds: ds.batch(3),
    "full batch": lambda ds: ds.batch(2, drop_remainder=True),
    "own batch": lambda ds: ds.batch(2, batch_fn=last_of),
    "raise": lambda ds: ds.map(Raise(KeyError)),
}
MAP_STAGES = {
    **COMMON_STAGES,
    "repeat": lambda ds: ds.repeat(2),
    "shuffle": lambda ds: ds.shuffle(),
    "shuffle at the last seed": lambda ds: ds.shuffle(2**32 - 1),
    "slice": lambda ds: ds.slice(slice(1, None, 2)),
    "backwards": lambda ds: ds.slice(slice(None, None, -1)),
    "repeat often": lambda ds: ds.repeat(20),
    "repeat the same": lambda ds: ds.repeat(3, reseed_each_epoch=False),
    "mix": lambda ds: grain.MapDataset.mix([ds, other_source().shuffle(1)], [2, 1]),
    "concatenate": lambda ds: grain.MapDataset.concatenate([other_source()[:2], ds]),
    "as source": lambda ds: grain.MapDataset.source(ds).seed(4),
    "unknown": Reversed,
}
ITER_STAGES = {
    **COMMON_STAGES,
    "flat map": lambda ds: experimental.FlatMapIterDataset(ds, Split()),
    "repeat": lambda ds: experimental.RepeatIterDataset(ds, 2),
    "limit": lambda ds: experimental.LimitIterDataset(ds, 9),
    "window shuffle": lambda ds: experimental.WindowShuffleIterDataset(ds, window_size=3, seed=1),
    "options": lambda ds: experimental.WithOptionsIterDataset(ds, experimental.DatasetOptions()),
}
OPERATIONS = [
    Double(),
    Noise(),
    Noise(),
    Thin(),
    Split(),
    Raise(KeyError),
    grain.transforms.Batch(3),
    grain.transforms.Batch(2, drop_remainder=True),
    grain.transforms.Batch(2, batch_fn=last_of),
]

lanes = st.sampled_from([(0, 1), (0, 2), (1, 2), (2, 3)])
sources = st.builds(
    Source,
    st.sampled_from([23, 100, 2001, 20_000, 70_001]),
    st.none() | st.integers(0, 9),
    st.sampled_from([OSError, StopIteration]),
)
read_options = st.sampled_from([INLINE, INLINE, DEFAULT, THREADS])
shards = st.sampled_from(
    [
        grain.sharding.NoSharding(),
        grain.sharding.ShardOptions(0, 2),
        grain.sharding.ShardOptions(2, 3),
        grain.sharding.ShardOptions(1, 3, drop_remainder=True),
    ]
)


def like(options):
    """Options with which grain gives the same, without reading 500 records ahead to no purpose."""
    return THREADS if options is DEFAULT else options


@searched(
    150,
    source=sources,
    below=st.lists(st.sampled_from(list(MAP_STAGES)), max_size=5),
    above=st.lists(st.sampled_from(list(ITER_STAGES)), max_size=3),
    options=read_options,
    allow_nones=st.booleans(),
    lane=lanes,
    restore_at=st.integers(0, 14),
)
def test_a_dataset_gives_the_batches_and_states_of_plain_grain(
    source, below, above, options, allow_nones, lane, restore_at
):
    def build(options):
        dataset = grain.MapDataset.source(source).seed(3)
        for name in below:
            try:
                dataset = MAP_STAGES[name](dataset)
            except (ValueError, OverflowError):  # grain refuses some orders of stages.
                continue
        dataset = dataset.to_iter_dataset(options, allow_nones=allow_nones)
        for name in above:
            dataset = ITER_STAGES[name](dataset)
        return lane_of(dataset, *lane)

    assert_same_stream(
        lambda: in_worker(accelerate(build(options), tuning(*lane)), *lane),
        lambda: in_worker(build(like(options)), *lane),
        restore_at,
    )


@st.composite
def samplers(draw, length):
    shard = draw(shards)
    seed = draw(st.sampled_from([0, 7, 2**32 - 1, None]))
    kind = draw(st.sampled_from(["index", "index", "index", "sequential", "subclass"]))
    if kind == "sequential":
        return grain.samplers.SequentialSampler(length, shard, seed)
    shuffled = seed is not None and draw(st.booleans())
    sampler = ShiftedSampler if kind == "subclass" else grain.samplers.IndexSampler
    return sampler(length, shard, shuffled, draw(st.sampled_from([1, 2, None])), seed)


@searched(
    150,
    data=st.data(),
    source=sources,
    steps=st.lists(st.sampled_from(OPERATIONS), max_size=4),
    shard=st.none() | shards,
    options=read_options,
    lane=lanes,
    restore_at=st.integers(0, 14),
)
def test_a_data_loader_gives_the_batches_and_states_of_plain_grain(
    data, source, steps, shard, options, lane, restore_at
):
    sampler = data.draw(samplers(len(source)))

    def build(options):
        return grain.DataLoader(
            data_source=source,
            sampler=sampler,
            operations=steps,
            shard_options=shard,
            read_options=options,
        )

    def fast():
        loader = build(options)
        return direct(loader, tuning(*lane)) or iter(
            accelerate(loader_lane(loader, *lane), tuning(*lane))
        )

    assert_same_stream(fast, lambda: iter(loader_lane(build(like(options)), *lane)), restore_at)


def make_loader(source, *steps, options=DEFAULT, shuffled=False):
    sampler = grain.samplers.IndexSampler(len(source), shuffle=shuffled, num_epochs=None, seed=5)
    return grain.DataLoader(
        data_source=source, sampler=sampler, operations=steps, read_options=options
    )


def one_epoch(source, options=DEFAULT):
    return grain.MapDataset.source(source).to_iter_dataset(options)


@pytest.mark.parametrize("start", [0, 2**40, 2**62 - 3000])
def test_a_long_stream_is_the_same_from_any_position(start):
    loader = make_loader(Source(1500), Noise(), grain.transforms.Batch(50), options=INLINE)
    loader._sampler = grain.samplers.IndexSampler(1500, shuffle=True, seed=2**32 - 2)
    fast, plain = direct(loader, tuning(1, 2)), iter(loader_lane(loader, 1, 2))
    fast.set_state({"next_index": start})
    plain.set_state({"next_index": start})
    assert [step(fast) for _ in range(20)] == [step(plain) for _ in range(20)]


def test_a_sequential_slice_gives_the_same_stream():
    def build():
        dataset = grain.MapDataset.source(Source(90)).shuffle(1).to_iter_dataset(INLINE)
        return lane_of(dataset.batch(4), 1, 2, sequential=True)

    assert_same_stream(lambda: iter(accelerate(build(), tuning(1, 2))), lambda: iter(build()), 5)


def test_packing_gives_the_same_stream():
    def build():
        rows = grain.MapDataset.range(200).shuffle(1).map(lambda i: {"x": np.arange(1 + i % 7)})
        return experimental.FirstFitPackIterDataset(
            rows.to_iter_dataset(), length_struct={"x": 9}, num_packing_bins=3
        ).batch(2)

    assert why_not_skippable(build()) is None
    assert_same_stream(lambda: iter(accelerate(build(), tuning())), lambda: iter(build()), 5)


@pytest.mark.parametrize("index", [-1, 11])
def test_a_state_out_of_range_is_refused(index):
    with pytest.raises(IndexError, match="out of range for dataset of length 10"):
        iter(accelerate(one_epoch(Source(10)), tuning())).set_state({"next_index": index})


@pytest.mark.parametrize("where", ["below", "above"])
def test_the_limit_on_how_much_a_filter_may_drop_is_kept(where):
    class Nothing(grain.transforms.Filter):
        def filter(self, element):
            return False

    endless = grain.MapDataset.range(10).repeat()
    strict = experimental.DatasetOptions(filter_raise_threshold_ratio=0.9)
    below = endless.filter(Nothing()).to_iter_dataset()
    dataset = below if where == "below" else endless.to_iter_dataset().filter(Nothing())
    iterator = iter(accelerate(experimental.WithOptionsIterDataset(dataset, strict), tuning()))
    with pytest.raises(ValueError, match=r"skipped 100\.00 %"):
        next(iterator)


def test_the_switch_and_a_streaming_source_leave_grain_s_reader_in_place():
    for told in tuning(fast=False), tuning(indexed=False):
        source = Logged(9)
        assert list(accelerate(one_epoch(source), told)) == list(range(9))
        assert MAIN not in source.threads()


# Shuffling and generators


@pytest.mark.parametrize(
    "length", [1, 40, 1000, 2**14, 2**14 + 1, 2**16, 2**16 + 1, 2**16 + 2, 2**32 + 1, 10**15]
)
def test_the_shuffle_is_grain_s_without_falling_back_on_it(length):
    indices = list(range(max(0, length - 150), length + 150))
    shuffler = shuffle.Shuffle(length, 11)
    assert shuffler(indices) == [
        index_shuffle(i % length, length - 1, 11 + i // length, 4) + i // length * length
        for i in indices
    ]
    assert shuffler.trusted


def test_a_grain_that_shuffles_differently_is_followed(monkeypatch):
    monkeypatch.setattr(shuffle, "index_shuffle", lambda index, last, seed, rounds: last - index)
    assert shuffle.Shuffle(50_000, 1)(list(range(500))) == list(range(49_999, 49_499, -1))


@pytest.mark.parametrize("part", [lambda rng: rng, lambda rng: rng.bit_generator])
@pytest.mark.parametrize("run", [direct, lambda it, told: accelerate(loader_lane(it, 0, 1), told)])
def test_a_generator_that_user_code_keeps_is_not_reset(run, part):
    class Keep(grain.transforms.RandomMap):
        def random_map(self, element, rng):
            return [part(rng)]

    def draws(elements):
        iterator = iter(elements)
        kept = [next(iterator)[0] for _ in range(20)]
        return [np.random.default_rng(held).random() for held in kept]

    loader = make_loader(Source(30), Keep(), options=INLINE)
    assert draws(run(loader, tuning())) == draws(loader)


# Batching

Pair = collections.namedtuple("Pair", "a b")
IMAGE = np.arange(1200).reshape(20, 20, 3)
LEAVES = [
    *(np.arange(6).astype(kind).reshape(2, 3) for kind in ("i4", "i8", ">i4", "f2", "U1", "U3")),
    np.arange(6).reshape(3, 2).T,
    np.arange(12).reshape(2, 6)[:, ::-2],
    *(IMAGE, IMAGE[:, ::-1], IMAGE[..., ::-1], IMAGE.transpose(1, 0, 2)),
    np.arange(3),
    np.zeros((0, 2)),
    np.array(5),
    np.array([{}, 1], object),
    np.zeros(2, "i4,f8"),
    np.array([1, 2], "M8[s]"),
    np.ma.masked_array([1, 2, 3], [0, 1, 0]),
    *(1, 2**63, 2**70, 1.5, True, "ab", b"c", None, np.float32(2), np.uint8(3)),
]
trees = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from("bac"), inner)
        | st.dictionaries(st.sampled_from("ba"), inner).map(collections.OrderedDict)
    ),
    max_leaves=4,
)


def batched(function, values):
    try:
        return frozen(function(values))
    except Exception as error:
        return type(error), str(error)


@searched(200, tree=trees, copies=st.integers(1, 3), others=st.lists(trees, max_size=1))
def test_any_structure_is_batched_or_refused_as_by_grain(tree, copies, others):
    values = [tree] * copies + others
    assert batched(deferred_batch, values) == batched(batch.make_batch, values)


def test_any_two_leaves_are_promoted_or_refused_as_by_grain():
    for first in LEAVES:
        for second in LEAVES:
            values = [{"b": first, "a": 1}, {"a": 2, "b": second}]
            assert batched(deferred_batch, values) == batched(batch.make_batch, values)


def test_stacking_is_left_to_the_caller_only_in_the_last_stage():
    def kind(dataset):
        return type(next(iter(accelerate(dataset, tuning())))["x"])

    records = grain.MapDataset.source(Source(20))
    four = grain.transforms.Batch(4)
    assert kind(records.to_iter_dataset().batch(4)) is Stack
    assert kind(records.batch(4).shuffle(1).to_iter_dataset()) is Stack
    assert type(next(direct(make_loader(Source(20), four), tuning()))["x"]) is Stack
    assert kind(records.to_iter_dataset().batch(4).map(dict)) is np.ndarray
    assert kind(records.batch(4).map(dict).to_iter_dataset()) is np.ndarray
    assert kind(records.batch(4).to_iter_dataset().map(dict)) is np.ndarray


# Threads

MAIN = "the calling thread"


def read_until(iterator, condition):
    """Read a `Logged` source in order until the condition holds."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        expected = iterator.get_state()["next_index"]
        assert next(iterator) == expected


def test_reads_move_to_threads_while_they_block_and_back_when_they_stop():
    source = Logged(10**9, lambda key: time.sleep(0.002))
    iterator = iter(accelerate(one_epoch(source), tuning(0, 1000)))
    read_until(iterator, lambda: len(source.threads() - {MAIN}) > 1)
    source.work = lambda key: None
    read_until(iterator, lambda: all(name == MAIN for _, name in source.reads[-1000:]))
    iterator.close()
    keys = sorted(key for key, _ in source.reads)
    assert keys == list(range(len(keys)))


def test_quick_reads_stay_on_the_calling_thread():
    source = Logged(3000)
    assert list(accelerate(one_epoch(source), tuning(0, 1000))) == list(range(3000))
    assert source.threads() == {MAIN}


class Machine:
    """Stands for the clocks and the count of switches. Each read computes for a millisecond."""

    def __init__(self, waits):
        self.waits, self.wall, self.cpu, self.switches = waits, 1.0, 0.0, 0

    def perf_counter(self):
        return self.wall

    def process_time(self):
        return self.cpu

    def sleep(self, seconds):
        self.wall, self.switches = self.wall + seconds, self.switches + 1

    def read(self, key):
        self.wall, self.cpu = self.wall + 0.001, self.cpu + 0.001
        if key in self.waits:
            self.sleep(self.waits[key])


@pytest.mark.parametrize(
    ("cores", "waits", "wants_threads"),
    [
        (4, {}, True),
        (3, {}, False),
        (3, {2: 0.008}, False),
        (3, {2: 0.08}, True),
        (3, dict.fromkeys(range(99), 0.002), True),
    ],
)
def test_heavy_reads_go_to_threads_only_if_they_wait_or_there_are_cores_to_spare(
    monkeypatch, cores, waits, wants_threads
):
    monkeypatch.setattr(threading_policy, "time", machine := Machine(waits))
    monkeypatch.setattr(threading_policy.kernel, "voluntary_switches", lambda: machine.switches)
    monkeypatch.setattr(threading_policy.kernel, "cores", lambda: cores)
    policy, keys = threading_policy.ThreadingPolicy(lanes=2, width=1, depth=500), itertools.count()
    policy.saw_slow_read()
    while policy.studying and not policy.wants_threads():
        policy.study(machine.read, next(keys))
    assert policy.wants_threads() == wants_threads


def test_reads_that_compute_go_to_threads_on_a_host_with_free_cores(monkeypatch):
    def compute(key):
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            hashlib.sha256(bytes(1000))

    monkeypatch.setattr(threading_policy.kernel, "cores", lambda: 4)
    source = Logged(10**9, compute)
    iterator = iter(accelerate(one_epoch(source), tuning(0, 2)))
    read_until(iterator, lambda: source.threads() - {MAIN})
    iterator.close()
    assert source.reads[0] == (0, MAIN)


def test_explicit_read_options_keep_their_threads_and_names():
    together = threading.Barrier(3, timeout=60)
    source = Logged(30, lambda key: together.wait())
    assert list(accelerate(one_epoch(source, grain.ReadOptions(3, 9)), tuning())) == [*range(30)]
    assert source.threads() == {f"grain-prefetch_{number}" for number in range(3)}


# The observer


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("options", [INLINE, DEFAULT, THREADS])
def test_a_skipped_record_is_never_read_and_is_dropped_as_by_a_filter(options, fast):
    source, skipped = Logged(40), frozenset({0, 5, 6, 19})
    told = tuning(1, 2, fast=fast, observer=RecordObserver(skipped=skipped, alone=True))
    keys = {1 + 2 * index for index in skipped}

    def filtered():
        rows = one_epoch(list(range(40)), options).filter(lambda key: key not in keys)
        return iter(lane_of(rows.batch(3), 1, 2))

    def skipping():
        return iter(accelerate(lane_of(one_epoch(source, options).batch(3), 1, 2), told))

    assert_same_stream(skipping, filtered, 2)
    assert {key for key, _ in source.reads} == set(range(1, 40, 2)) - keys


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("options", [DEFAULT, THREADS])
def test_read_alone_each_record_is_named_just_before_it_is_read(options, fast):
    source = Logged(50)
    observer = RecordObserver(
        report=lambda index, key: source.reads.append((index, key)), alone=True
    )
    loader = make_loader(source, options=options, shuffled=True)
    told = tuning(1, 2, fast=fast, observer=observer)
    iterator = direct(loader, told) or iter(accelerate(loader_lane(loader, 1, 2), told))
    keys = [next(iterator) for _ in range(30)]
    assert keys == [loader._sampler[1 + 2 * index].record_key for index in range(30)]
    assert source.reads == [
        entry for index, key in enumerate(keys) for entry in [(index, str(key)), (key, MAIN)]
    ]


def test_a_report_may_clear_itself_and_threads_then_take_over():
    def report(index, key):
        reported.append(index)
        if index == 2:
            observer.report = None

    source, reported, observer = Logged(20), [], RecordObserver(report=report, alone=True)
    assert list(accelerate(one_epoch(source, THREADS), tuning(observer=observer))) == list(
        range(20)
    )
    assert reported == [0, 1, 2]
    assert [key for key, name in source.reads if name == MAIN] == [0, 1, 2]


def test_a_key_names_its_source_in_a_mix_and_is_an_index_where_it_is_unknown():
    def names(dataset):
        seen = []
        observer = RecordObserver(report=lambda index, key: seen.append(key))
        list(accelerate(dataset.slice(slice(3)).to_iter_dataset(INLINE), tuning(observer=observer)))
        return seen

    first, second = (grain.MapDataset.source(Source(20)) for _ in range(2))
    mixed = grain.MapDataset.mix([first, second[17:]])
    assert names(mixed) == ["0 of source 0", "17 of source 1", "1 of source 0"]
    assert names(Reversed(first)) == ["index 0", "index 1", "index 2"]


def test_a_record_can_be_singled_out_beneath_any_later_stage():
    source = Logged(9)
    dataset = grain.MapDataset.source(source).seed(1).shuffle().repeat().to_iter_dataset()
    for name in ITER_STAGES:
        assert why_not_skippable(ITER_STAGES[name](dataset)) is None
    assert why_not_skippable(make_loader(source, *OPERATIONS, operations.MapOperation(abs))) is None
    assert source.reads == []


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda ds: ds.batch(2).map(abs).to_iter_dataset(), "batch() comes before"),
        (lambda ds: one_epoch(ds.batch(2)), "batch() comes before"),
        (lambda ds: experimental.FlatMapMapDataset(ds, Split()).to_iter_dataset(), "flat map"),
        (lambda ds: experimental.ZipIterDataset([one_epoch(ds)] * 2), "pair all later records"),
        (lambda ds: make_loader(ds, lambda records: records), "may hold records back"),
    ],
)
def test_the_reason_is_given_where_no_record_can_be_singled_out(build, reason):
    assert reason in why_not_skippable(build(grain.MapDataset.range(9)))
