"""The loader runs the user's own pipeline, or refuses it; and no failure passes for its end."""

import functools
import os
import signal

import grain
import numpy as np
import pytest
from support.helpers import assert_same, plain_stream, strike, take, worker_pid
from support.parts import (
    INLINE,
    ONE_THREAD,
    Apply,
    FailsAt,
    Rows,
    Streaming,
    data_loader,
    prefetched,
)
from support.shapes import rows

from resilient_loader import ConfigError, Recovery, ResilientLoader

Elastic = grain.experimental.ElasticIterator


def set_offset(offset, index, count, *, scale):
    os.environ["TEST_OFFSET"] = str(offset * scale + index)


def add_offset(i):
    return i + int(os.environ["TEST_OFFSET"])


def test_a_partial_as_worker_init_fn_keeps_its_arguments(warm):
    init = functools.partial(set_offset, 10, scale=10)
    numbers = grain.MapDataset.range(6).map(add_offset).to_iter_dataset()
    pipeline = prefetched(numbers, worker_init_fn=init)
    assert list(warm(pipeline)) == plain_stream(pipeline)[0] == [100, 102, 102, 104, 104, 106]


class Hides(grain.IterDataset):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __iter__(self):
        return self.inner.__iter__()


def test_workers_within_a_worker_are_refused_where_they_would_start(warm):
    hidden = prefetched(rows(12).to_iter_dataset(), 2)
    on_demand = grain.MapDataset.range(1).map(lambda _: hidden)
    for pipeline in (
        Hides(hidden),
        grain.experimental.InterleaveIterDataset(on_demand, cycle_length=1),
    ):
        with pytest.raises(ConfigError, match="workers within a worker"):
            next(warm(pipeline))


@pytest.mark.parametrize(
    ("base", "method", "make"),
    [
        (grain.MapDataset, "__iter__", lambda cls: cls()),
        (
            grain.DataLoader,
            "__iter__",
            lambda cls: cls(data_source=[1], sampler=grain.samplers.SequentialSampler(1)),
        ),
        (Elastic, "get_state", lambda cls: cls(rows(), 2, grain.sharding.NoSharding())),
        (Elastic, "__next__", lambda cls: cls(rows(), 2, grain.sharding.NoSharding())),
    ],
)
def test_an_override_that_workers_would_not_call_is_refused(base, method, make):
    own = {method: lambda self: None, "__len__": lambda self: 1, "__getitem__": lambda self, i: i}
    with pytest.raises(ConfigError, match=f"Mine overrides .*{method}"):
        ResilientLoader(make(type("Mine", (base,), own)))


class Blank(Rows):
    def __getitem__(self, key):
        return 0


class Noisy(Rows):
    def __getitem__(self, key):
        return np.random.random()


def test_our_own_workers_argument_never_divides_a_stream(warm, caplog):
    with pytest.raises(ConfigError, match="each worker would deliver the same records"):
        next(warm(grain.MapDataset.source(Noisy(99)), workers=2))
    next(warm(grain.MapDataset.source(Blank(99)), workers=2))
    assert "If that source ignores its key" in caplog.text
    with pytest.raises(ConfigError, match="each worker would deliver the same records"):
        next(warm(grain.MapDataset.source(Streaming()).to_iter_dataset(ONE_THREAD), workers=2))


def stops_at_five(value, *_):
    if np.ravel(value)[0] == 5:
        raise StopIteration
    return value


class StoppingSplit(grain.experimental.FlatMapTransform):
    max_fan_out = 1

    def flat_map(self, element):
        return [stops_at_five(element)]


class StoppingStage(grain.MapDataset):
    def __len__(self):
        return len(self._parent)

    def __getitem__(self, index):
        return self.slice(index) if isinstance(index, slice) else stops_at_five(self._parent[index])


class Dispatching(Rows):
    @functools.singledispatchmethod
    def __getitem__(self, key):
        return -1

    @__getitem__.register
    def _(self, key: int):
        return key


class PassesItsFields(grain.transforms.Map):
    def __init__(self):
        self.a_min, self.a_max = 2, 5

    def map(self, element):
        return np.clip(element, **vars(self))


def test_guards_and_timers_leave_the_users_objects_as_they_are(warm):
    for pipeline in (
        grain.MapDataset.source(Dispatching(40)).batch(4),
        grain.MapDataset.range(9).map(np.arange(9).take),
        data_loader(Rows(9), PassesItsFields(), workers=0),
        StoppingStage(grain.MapDataset.source(Streaming(per_stream=9))).to_iter_dataset(ONE_THREAD),
    ):
        assert_same(list(warm(pipeline)), plain_stream(pipeline)[0])


def test_a_stop_iteration_in_any_transform_is_an_error(warm):
    numbers = grain.MapDataset.range(1, 20)
    stream = numbers.to_iter_dataset(INLINE)
    pipelines = [
        numbers.map(stops_at_five),
        StoppingStage(numbers),
        numbers.filter(stops_at_five).to_iter_dataset(),
        stream.random_map(stops_at_five, seed=0),
        stream.batch(4, batch_fn=stops_at_five),
        grain.experimental.FlatMapIterDataset(stream, StoppingSplit()),
        prefetched(stream).map(stops_at_five),
        data_loader(Rows(20), Apply(stops_at_five), workers=0),
    ]
    for pipeline in pipelines:
        for fast_path in (True, False):
            with pytest.raises(RuntimeError, match="raised StopIteration"):
                list(warm(pipeline, fast_path=fast_path))


def test_an_error_names_the_key_of_its_record(warm):
    bad = rows(400).shuffle(seed=1).map(FailsAt({200: "value_error"}))
    late = rows(400).shuffle(seed=1).to_iter_dataset(INLINE).map(FailsAt({200: "value_error"}))
    pipelines = {
        "200": [
            bad.batch(8),
            bad.to_iter_dataset().batch(8),
            late.batch(8),
            data_loader(Rows(400), FailsAt({200: "value_error"}), shuffle=True, read=None),
        ],
        "200 of source 1": [grain.MapDataset.mix([rows(400), bad]).batch(8)],
    }
    for key, alike in pipelines.items():
        for pipeline in alike:
            for fast_path in (True, False):
                with pytest.raises(ValueError, match=rf"\(record {key}\)"):
                    list(warm(pipeline, fast_path=fast_path))


@pytest.mark.shares(recovery=Recovery(retry_for=0))
def test_skipping_is_advised_only_where_it_could_help(warm):
    def advised(pipeline, error):
        with pytest.raises(error) as caught:
            list(warm(pipeline, recovery=Recovery(retry_for=0)))
        return "max_skipped_records" in str(caught.getrepr(style="native"))

    def out_of_descriptors(_):
        raise OSError(24, "Too many open files")

    failing = FailsAt({0: "value_error"})
    assert advised(rows().map(failing), ValueError)
    assert not advised(rows().map(failing).batch(2), ValueError)
    assert advised(data_loader(Streaming(), failing, read=ONE_THREAD, workers=0), ValueError)
    assert not advised(rows().map(out_of_descriptors), OSError)


def test_kills_under_thread_prefetch_cost_nothing(warm):
    batched = rows(2000).shuffle(seed=0).to_iter_dataset().batch(4)
    pipeline = grain.experimental.ThreadPrefetchIterDataset(batched, prefetch_buffer_size=2)
    iterator, batches = warm(pipeline), []
    for _ in range(20):
        batches += take(iterator, 10)
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
    assert_same(batches + take(iterator), plain_stream(pipeline)[0])
    assert iterator.stats().restarts == 20


def test_device_put_runs_here_and_what_is_beneath_it_in_workers(warm):
    import jax

    def with_pid(row):
        return {"row": row, "pid": os.getpid()}

    beneath = rows(40).map(with_pid).to_iter_dataset().batch(4)
    pipeline = grain.experimental.device_put(beneath, jax.devices()[0])
    expected, states = plain_stream(pipeline)
    iterator = warm(pipeline)
    batches = take(iterator, 3)
    assert all(isinstance(batch["row"], jax.Array) for batch in batches)
    assert int(batches[0]["pid"][0]) == worker_pid(iterator) != os.getpid()
    assert iterator.record_keys() == [8, 9, 10, 11]
    for state in (iterator.get_state(), states[3]):
        iterator.set_state(state)
        assert [b["row"].tolist() for b in iterator] == [b["row"].tolist() for b in expected[3:]]
    with pytest.raises(ConfigError, match="make it the last stage"):
        ResilientLoader(pipeline.map(dict))


def test_a_dataset_of_another_library_is_told_how_to_come_along():
    foreign = type("DataLoader", (), {"__module__": "torch.utils.data.dataloader"})
    with pytest.raises(
        ConfigError, match=r"got torch.utils.*grain.MapDataset.source\(dataset\).*batch_fn"
    ):
        ResilientLoader(foreign())
