"""Streams recover from their bookmarks, with work that does not grow with the step."""

import json
import random
import signal

import grain
import pytest
from support import streamed
from support.helpers import (
    assert_same,
    loader_warnings,
    plain_stream,
    strike,
    take,
    wait_for,
    worker_pid,
)
from support.parts import INLINE, ONE_THREAD
from support.streamed import PositionedStream, Stream, Tally, tokenize

from resilient_loader import (
    FastForward,
    Fault,
    FaultKind,
    Recovery,
    ResilientLoader,
    StateError,
    WorkerFailedError,
)
from resilient_loader.state.checksum import seal

pytestmark = pytest.mark.keeps_sockets


def packed(documents):
    rows = grain.experimental.FirstFitPackIterDataset(
        documents.map(tokenize), length_struct={"tokens": streamed.LENGTH}, num_packing_bins=8
    )
    return rows.batch(16)


def of_source(source, read=ONE_THREAD):
    return packed(grain.MapDataset.source(source).to_iter_dataset(read))


def lane(state):
    return state["resilient_loader"]["lanes"][0]


def check_flat(make, read, most, **options):
    """Late in the stream: a kill, a lost supervisor, and a resume of a resumed run."""
    expected, _ = plain_stream(make(), 420)
    events = []
    with iter(ResilientLoader(make(), on_event=events.append, **options)) as iterator:
        iterator.skip(300)
        events.clear()
        batches = []
        for victim in (worker_pid, lambda _: iterator.stats().supervisor_pid):
            wait_for(lambda: iterator.stats().buffer_fill == 1)
            read.drain()
            strike(iterator, victim(iterator), signal.SIGKILL)
            batches += take(iterator, 20)
            assert 0 < len(read.drain()) < most
        state = iterator.get_state()
    for _ in range(2):
        state = state if isinstance(state, bytes) else json.dumps(state)
        assert len(state) < 100_000
        with iter(ResilientLoader(make(), on_event=events.append, **options)) as iterator:
            read.drain()
            iterator.set_state(state)
            batches += take(iterator, 1)
            assert 0 < len(read.drain()) < most
            batches += take(iterator, 39)
            state = iterator.get_state()
    assert_same(batches, expected[300:])
    assert all(getattr(event, "exact", True) for event in events)
    assert not any(isinstance(event, FastForward) for event in events)


def test_a_source_with_a_position_recovers_near_where_it_was(tmp_path):
    read = Tally(tmp_path / "read")
    check_flat(lambda: of_source(PositionedStream(10**6, read=read)), read, 5000)


@pytest.mark.slow
@pytest.mark.hugging_face
def test_a_shuffled_hugging_face_stream_over_http_recovers_near_where_it_was(tmp_path):
    read = Tally(tmp_path / "read")
    names = [
        path.rpartition("/")[2] for path in streamed.write_files(tmp_path / "data", [500] * 60)
    ]
    with streamed.serve(tmp_path / "data") as (url, _):

        def make():
            rows = streamed.load([f"{url}/{name}" for name in names], tmp_path / "cache")
            shuffled = rows.shuffle(seed=1, buffer_size=200).map(
                read.rows, batched=True, batch_size=50
            )
            return packed(grain.experimental.HFIterDataset(shuffled))

        check_flat(make, read, 5000)


@pytest.mark.slow
@pytest.mark.hugging_face
def test_maxtexts_source_recovers_beneath_the_legacy_packer(tmp_path):
    from grain._src.python.experimental.example_packing.packing import PackAndBatchOperation

    read, files = (
        Tally(tmp_path / "read"),
        streamed.write_files(tmp_path / "data", [700] * 40, "json"),
    )

    def make():
        rows = streamed.load(files, tmp_path / "cache").map(read.rows, batched=True, batch_size=50)
        source = streamed.HFDataSource(rows)
        return grain.DataLoader(
            data_source=source,
            sampler=grain.samplers.IndexSampler(len(source), shuffle=False, num_epochs=1, seed=0),
            operations=[
                streamed.Tokenize(),
                PackAndBatchOperation({"tokens": streamed.LENGTH}, 16),
            ],
            read_options=grain.ReadOptions(1, 128),
        )

    check_flat(make, read, 5000)


@pytest.mark.hugging_face
@pytest.mark.parametrize("change", ["shuffle", "interleave", "epoch", "maxtext", "added"])
def test_a_state_of_another_hugging_face_seed_is_refused(change):
    """One shard, so that the bookmark alone would reproduce the batch of the old seed."""
    import datasets

    def make(seed):
        rows = datasets.Dataset.from_dict({"text": ["x"] * 99}).to_iterable_dataset()
        if change == "interleave":
            other = datasets.Dataset.from_dict({"text": ["y"] * 99}).to_iterable_dataset()
            rows = datasets.interleave_datasets([rows, other], [0.5, 0.5], seed=seed)
        elif change != "added" or seed == 2:
            rows = rows.shuffle(seed=0 if change == "epoch" else seed, buffer_size=9)
            rows.set_epoch(seed if change == "epoch" else 0)
        if change == "maxtext":
            return streamed.data_loader(streamed.HFDataSource(rows))
        return grain.experimental.HFIterDataset(rows)

    state = iter(ResilientLoader(make(1))).get_state()
    with iter(ResilientLoader(make(1))) as same:
        same.set_state(state)
    with (
        iter(ResilientLoader(make(2))) as other,
        pytest.raises(StateError, match=r"its Hugging Face seed or epoch is .* here it is #"),
    ):
        other.set_state(state)


def test_a_state_has_the_epoch_that_was_set_after_the_loader_was_built():
    import datasets

    def make(epoch):
        rows = datasets.Dataset.from_dict({"x": range(99)}).to_iterable_dataset().shuffle(seed=1)
        rows.set_epoch(epoch)
        return rows, ResilientLoader(grain.experimental.HFIterDataset(rows))

    rows, loader = make(0)
    rows.set_epoch(1)
    with iter(loader) as batches:
        state = batches.get_state()
    with iter(make(1)[1]) as same:
        same.set_state(state)
    with iter(make(0)[1]) as other, pytest.raises(StateError, match="seed or epoch"):
        other.set_state(state)


def test_a_users_own_class_may_be_called_hf_iter_dataset():
    class HFIterDataset(grain.IterDataset):
        def __iter__(self):
            return self._parent.__iter__()

    rows = HFIterDataset(grain.MapDataset.range(9).to_iter_dataset(INLINE))
    assert list(ResilientLoader(rows, workers=2)) == list(rows)


class Flaky(PositionedStream):
    """One read in `odds` fails, at random."""

    odds = 1000

    def __getitem__(self, key):
        if random.SystemRandom().randrange(self.odds) == 0:
            raise ConnectionResetError("a passing error")
        return super().__getitem__(key)


def test_a_state_without_bookmarks_fast_forwards_once_through_read_errors(warm):
    expected, _ = plain_stream(of_source(PositionedStream(10**6), INLINE), 260)
    with warm(of_source(Stream(10**6), INLINE)) as iterator:
        iterator.skip(200)
        state = iterator.get_state()
    assert not lane(state)["bookmark"]
    iterator = warm(of_source(Flaky(10**6), INLINE))
    iterator.set_state(state)
    assert_same(take(iterator, 2), expected[200:202])
    assert warm.seen(Fault), "12,000 reads met no error"
    warm.events.clear()
    iterator.set_state(iterator.get_state())
    assert_same(take(iterator, 58), expected[202:])
    assert not warm.seen(FastForward)


class Forgetful(PositionedStream):
    def load_state_dict(self, state):
        self.done = state["done"]


def test_a_wrong_bookmark_is_noticed_once_and_not_used_again(warm, caplog):
    expected, _ = plain_stream(of_source(Forgetful(10**6)), 110)
    iterator = warm(of_source(Forgetful(10**6)))
    batches = take(iterator, 70)
    for _ in range(2):
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        batches += take(iterator, 20)
    assert_same(batches, expected)
    assert sum("bookmark did not work" in line for line in loader_warnings(caplog)) == 1
    assert iterator.stats().inexact_recoveries == 0
    assert not lane(iterator.get_state())["bookmark"]


def test_a_bookmark_that_the_pipeline_cannot_read_leads_to_a_fast_forward(warm):
    expected, _ = plain_stream(of_source(PositionedStream(10**6)), 45)
    iterator = warm(of_source(PositionedStream(10**6)))
    take(iterator, 40)
    state = iterator.get_state()
    lane(state)["bookmark"] = "[99, []]"
    iterator.set_state(seal(state))
    assert_same(take(iterator, 5), expected[40:])
    assert warm.seen(FastForward)
    assert lane(iterator.get_state())["bookmark"]


@pytest.mark.parametrize("kind", [PositionedStream, Stream])
def test_the_memory_limit_works_with_bookmarks_and_says_once_where_it_is_off(warm, kind, caplog):
    iterator = warm(of_source(kind(10**6)), recovery=Recovery(worker_memory_limit=1))
    assert_same(take(iterator, 6), plain_stream(of_source(kind(10**6)), 6)[0])
    replaced = [event for event in warm.seen(Fault) if event.kind is FaultKind.MEMORY]
    said = sum("worker_memory_limit is off" in line for line in loader_warnings(caplog))
    assert (len(replaced) >= 5, said) == ((True, 0) if kind is PositionedStream else (False, 1))


class Shrinks(Stream):
    """Ends at record 100 while its file exists."""

    def __init__(self, path):
        super().__init__(10**6)
        self.path = path

    def __getitem__(self, key):
        if self.done >= 100 and self.path.exists():
            raise StopIteration
        return super().__getitem__(key)


def test_a_replay_that_ends_early_is_retried_and_then_raises(warm, tmp_path):
    cut, recovery = tmp_path / "cut", Recovery(retry_for=1)
    expected, _ = plain_stream(of_source(Shrinks(cut)), 20)
    iterator = warm(of_source(Shrinks(cut)), recovery=recovery)
    take(iterator, 10)
    state = iterator.get_state()
    cut.touch()
    iterator.set_state(state)
    with pytest.raises(WorkerFailedError, match="ended during a replay"):
        next(iterator)
    assert len(warm.seen(Fault)) > 2
    assert iterator.get_state() == state
    cut.unlink()
    iterator.set_state(state)
    assert_same(take(iterator, 10), expected[10:])


class BytesState(grain.IterDataset):
    """Streams over a source, and keeps its count as bytes."""

    def __iter__(self):
        return BytesIterator(self._parent.__iter__())


class BytesIterator(grain.DatasetIterator):
    count = 0

    def __next__(self):
        self.count += 1
        return next(self._parent)

    def get_state(self):
        return {"count": b"%03d" % self.count}

    def set_state(self, state):
        self.count = int(state["count"])


def test_plain_states_that_differ_only_in_bytes_are_told_apart(warm):
    def make():
        return BytesState(grain.MapDataset.source(Stream(50)).to_iter_dataset(INLINE))

    expected, states = plain_stream(make())
    iterator = warm(make())
    iterator.set_state(states[20])
    assert_same(take(iterator), expected[20:])


class Foreign:
    """An array that NumPy cannot read."""

    dtype = "bfloat16"

    def __init__(self, value):
        self.value = value

    def __array__(self, *_, **__):
        raise TypeError("an unsupported type")


class Counts(grain.transforms.Map):
    """Keeps a count that grain's state lacks."""

    def __init__(self, wrap):
        self.wrap, self.count = wrap, 0

    def map(self, element):
        self.count += 1
        return self.wrap(self.count)


def nested(value):
    for _ in range(40):
        value = [value]
    return value


def test_a_leaf_is_compared_by_its_contents_or_the_replay_is_called_unchecked(warm, caplog):
    for wrap, inexact in ((Foreign, 0), (nested, 1)):
        iterator = warm(grain.MapDataset.range(40).map(Counts(wrap)))
        take(iterator, 5)
        iterator.set_state(iterator.get_state())
        batch = next(iterator)
        assert iterator.stats().inexact_recoveries == inexact
        assert inexact or batch.value == 6
    assert sum("unchecked" in line for line in loader_warnings(caplog)) == 1
