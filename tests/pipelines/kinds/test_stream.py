"""The stream and its states are plain grain's, for every shape of pipeline."""

import functools
import json
import signal
import threading

import cloudpickle
import grain
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.helpers import assert_same, plain_stream, strike, take, worker_pid
from support.parts import INLINE, Jitter, Keep, Rows, Split, data_loader, prefetched
from support.shapes import SHAPES, jitter, not_a_third, rows

from resilient_loader import ResilientLoader, plain_state
from resilient_loader.system import kernel


def parsed(state):
    return json.loads(state) if isinstance(state, bytes) else state


@pytest.fixture(params=["some steps", pytest.param("every step", marks=pytest.mark.slow)])
def steps(request):
    """Where to restore, among so many states. Where a worker takes seconds to start, only once."""
    if not kernel.CAN_FORK:
        return lambda count: [count // 2]
    if request.param == "some steps":
        return lambda count: [count - 1, count // 2, 1]
    return lambda count: reversed(range(count))


def check_restores(iterator, states, expected, steps):
    for step in steps(len(states)):
        iterator.set_state(states[step])
        assert_same(take(iterator, 4), expected[step : step + 4])


@pytest.mark.parametrize("shape", SHAPES)
def test_batches_and_states_are_those_of_plain_grain(shape, steps):
    expected, grain_states = plain_stream(SHAPES[shape]())
    assert len(expected) > 4
    with iter(ResilientLoader(SHAPES[shape]())) as iterator:
        batches, states = [], [iterator.get_state()]
        for batch in iterator:
            batches.append(batch)
            states.append(iterator.get_state())
        assert_same(batches, expected)
        assert type(states[0]) is type(grain_states[0])
        assert isinstance(iterator, grain.DatasetIterator) == isinstance(states[0], dict)
        # From the point at which every lane has delivered, and so has a state of its own.
        for ours, theirs in list(zip(states, grain_states, strict=True))[2:4]:
            assert parsed(plain_state(ours)) == parsed(theirs)

        iterator.set_state(iterator.get_state())
        assert take(iterator) == []
        check_restores(iterator, states, expected, steps)
        check_restores(iterator, grain_states, expected, steps)

        iterator.set_state(states[0])
        first = take(iterator, 1)
        if len(expected) > 10:  # or the last worker may have finished already
            strike(iterator, worker_pid(iterator, -1), signal.SIGKILL)
        assert_same(first + take(iterator), expected)
        assert iterator.stats().inexact_recoveries == 0


@pytest.mark.parametrize(
    "shape, step",
    [
        ("loader", 5),
        ("loader_without_workers", 0),
        ("loader_with_flat_map", 1),
        ("sequential_slices_that_end_early", 7),
        ("no_prefetch", 3),
        ("map_dataset", 4),
    ],
)
def test_plain_grain_resumes_from_our_state(shape, step):
    with iter(ResilientLoader(SHAPES[shape]())) as iterator:
        take(iterator, step)
        state = iterator.get_state()
        rest = take(iterator)
    assert rest
    assert_same(plain_stream(SHAPES[shape](), state=state)[0], rest)


def test_the_users_pipeline_is_not_changed():
    dataset = rows().shuffle(seed=1).map(abs).to_iter_dataset().batch(4)
    before = cloudpickle.dumps(dataset)
    with iter(ResilientLoader(dataset, workers=2)) as iterator:
        take(iterator, 3)
        iterator.get_state()
    assert cloudpickle.dumps(dataset) == before


def test_more_workers_leave_the_order_of_a_map_dataset_alone(steps):
    expected, grain_states = plain_stream(SHAPES["map_dataset"]())
    with iter(ResilientLoader(SHAPES["map_dataset"](), workers=3, fast_path=False)) as iterator:
        batches, states = [], [iterator.get_state()]
        for batch in iterator:
            batches.append(batch)
            states.append(iterator.get_state())
        assert_same(batches, expected)
        assert len(iterator.stats().workers) == 3
        assert [plain_state(state) for state in states] == grain_states
        check_restores(iterator, states, expected, steps)
        check_restores(iterator, grain_states, expected, steps)


def test_stages_may_use_the_thread_name_and_put_one_array_in_two_places():
    def by_thread(i):
        return i + 0 * int(threading.current_thread().name.split("_")[1])

    batches = grain.MapDataset.range(9).map(by_thread).to_iter_dataset().batch(2)
    pipeline = prefetched(batches.map(lambda batch: {"inputs": batch, "labels": batch}), 1)
    with iter(ResilientLoader(pipeline)) as iterator:
        batch = next(iterator)
    batch["labels"][:] = -100
    assert batch["inputs"].tolist() == [0, 1]


def test_an_empty_pipeline_ends_at_once_and_for_good():
    with iter(ResilientLoader(data_loader(Rows(3), Keep(lambda _: False)))) as iterator:
        assert take(iterator) == take(iterator) == []


DATASET_STAGES = {
    "filter": lambda ds: ds.filter(not_a_third),
    "random_map": lambda ds: ds.random_map(jitter, seed=1),
    "flat_map": lambda ds: grain.experimental.FlatMapIterDataset(ds, Split()),
    "window": lambda ds: grain.experimental.WindowShuffleIterDataset(ds, window_size=4, seed=2),
    "with_index": lambda ds: ds.map_with_index(lambda i, row: row + i),
}
OPERATIONS = {"filter": Keep(not_a_third), "random_map": Jitter(), "flat_map": Split()}


def build_dataset(length, workers, batch, stages):
    dataset = rows(length).shuffle(seed=length).to_iter_dataset(INLINE)
    for stage in stages:
        dataset = DATASET_STAGES[stage](dataset)
    return prefetched(dataset.batch(batch), workers)


def build_loader(length, workers, batch, stages):
    # grain gives the records of a flat map no generator, so that comes last.
    operations = [OPERATIONS[name] for name in OPERATIONS if name in stages]
    return data_loader(Rows(length), *operations, workers=workers, batch=batch, shuffle=True)


@pytest.mark.slow
@pytest.mark.forks
@settings(
    max_examples=6,
    derandomize=True,
    database=None,
    deadline=None,
    phases=["generate"],
    suppress_health_check=list(HealthCheck),
)
@given(
    build=st.sampled_from([build_dataset, build_loader]),
    length=st.integers(7, 60),
    workers=st.integers(0, 2),
    batch=st.integers(1, 7),
    stages=st.lists(st.sampled_from(sorted(DATASET_STAGES)), min_size=1, max_size=4),
    data=st.data(),
)
def test_any_pipeline_restores_at_any_position(build, length, workers, batch, stages, data):
    make = functools.partial(build, length, workers, batch, stages)
    expected, _ = plain_stream(make())
    steps = data.draw(st.lists(st.integers(0, len(expected)), min_size=4, max_size=4))
    with iter(ResilientLoader(make())) as iterator:
        start = iterator.get_state()
        for step in steps:
            iterator.set_state(start)
            head = take(iterator, step)
            state = iterator.get_state()
            take(iterator, 2)
            iterator.set_state(state)
            assert_same(head + take(iterator), expected)
        assert iterator.stats().inexact_recoveries == 0


def test_a_layout_is_reused_only_for_a_batch_that_differs_in_nothing_but_bytes():
    forms = [("a", (6,), "int32"), ("a", (6,), "float32"), ("a", (2, 3), "float32")]
    forms += [("b", (2, 3), "float32"), ("b", (0,), "float32"), ("b", (6,), "int32")]

    def record(index):
        key, shape, dtype = forms[index // 6]
        return {key: np.full(shape, index, dtype)}

    pipeline = grain.MapDataset.range(6 * len(forms)).map(record).to_iter_dataset().batch(2)
    assert_same(list(ResilientLoader(pipeline)), list(pipeline))
