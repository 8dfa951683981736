"""Compares this library with a grain that it was not tested against, in a process of its own.

It fails if the core differs. Otherwise its last line says, as JSON, how the fast path differs.
"""

import copy
import itertools
import json
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import grain
import numpy as np
from absl import flags

from resilient_loader.core.feed import END
from resilient_loader.core.positions import PipelinePosition
from resilient_loader.core.reading import ReaderOptions, RecordObserver
from resilient_loader.errors import ConfigError
from resilient_loader.pipelines import graph
from resilient_loader.pipelines.kinds import adapt
from resilient_loader.pipelines.recipe import enter_worker
from resilient_loader.state.equality import difference
from resilient_loader.state.parsing import parse
from resilient_loader.transport.classes import dumps_state
from resilient_loader.transport.fingerprint import fingerprint

_STEPS, _RESTORED_AT = 12, 5
_INLINE = grain.ReadOptions(0, 0)
_TWO = grain.MultiprocessingOptions(num_workers=2, per_worker_buffer_size=3)
_Steps = list[tuple[str, Any]]


class _Jitter(grain.transforms.RandomMap):  # type: ignore[misc]
    def random_map(self, row: Any, rng: np.random.Generator) -> Any:
        return row + rng.integers(100)


class _Stream:
    count = 0

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, _: int) -> int:
        self.count += 1
        return self.count

    def state_dict(self) -> int:
        return self.count

    def load_state_dict(self, count: int) -> None:
        self.count = count


def _rows() -> Any:
    return grain.MapDataset.source([np.full(1 + i % 5, i) for i in range(23)])


def _shuffled() -> Any:
    return _rows().shuffle(seed=7).repeat(9).map(np.sum).random_map(_Jitter(), seed=8)


def _loader() -> Any:
    return grain.DataLoader(
        data_source=np.arange(46),
        sampler=grain.samplers.IndexSampler(46, shuffle=True, seed=7, num_epochs=4),
        operations=[_Jitter(), grain.transforms.Batch(4)],
        shard_options=grain.sharding.ShardOptions(1, 2),
        worker_count=2,
    )


def _documents() -> Any:
    rows = _rows().shuffle(seed=3).repeat().to_iter_dataset(_INLINE)
    return rows.map(lambda row: {"x": row})


def _packed(packer: Any = grain.experimental.FirstFitPackIterDataset) -> Any:
    return packer(_documents(), length_struct={"x": 9}, num_packing_bins=3).batch(2)


def _concatenated() -> Any:
    return grain.experimental.ConcatThenSplitIterDataset(
        _documents(),
        length_struct={"x": 5},
        split_full_length_features=False,
        bos_handling=grain.experimental.BOSHandling.REPLACE_FIRST_TOKEN_WITH_BOS,
        bos_features=("x",),
        bos_token_id=99,
    ).batch(2)


def _prefetched() -> Any:
    rows = _shuffled()[1::2].to_iter_dataset().filter(bool).random_map(_Jitter(), seed=9)
    return rows.batch(4).mp_prefetch(_TWO, worker_init_fn=max)


_PIPELINES: dict[str, Callable[[], Any]] = {
    "a DataLoader": _loader,
    "mp_prefetch": _prefetched,
    "a mix": lambda: grain.MapDataset.mix([_shuffled(), grain.MapDataset.range(99)]).batch(4),
    "first fit": _packed,
    "best fit": lambda: _packed(grain.experimental.BestFitPackIterDataset),
    "concat-then-split": _concatenated,
    "an ElasticIterator": lambda: grain.experimental.ElasticIterator(
        _shuffled(), 8, grain.sharding.ShardOptions(1, 2)
    ),
}


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"{what}: expected {expected!r}, and found {found!r}")


def _check_shapes() -> None:
    """What is read from grain's private attributes, so that one that is renamed fails here."""
    adapter = adapt(_prefetched())
    _expect("the workers of mp_prefetch", (adapter.spec.lanes, adapter.buffer_size), (2, 3))
    _expect("its worker_init_fn", adapter.worker_init_fn and adapter.worker_init_fn(1, 2), 2)
    _expect(
        "its reader threads", graph.reader_threads(adapter.lane), grain.ReadOptions().num_threads
    )
    facts = {
        "shard": "1 of 2",
        "records": "23",
        "seed": "7, 8, 9",
        "given_seed": "",
        "batch_size": "4",
    }
    _expect("the facts of a dataset", adapter.facts, facts)
    facts = {"shard": "1 of 2", "records": "46", "seed": "7", "batch_size": "4"}
    _expect("the facts of a DataLoader", adapt(_loader()).facts, facts)
    _expect("a dataset's seed", adapt(_rows().seed(5).shuffle()).facts["given_seed"], "5")
    _expect("a packer's bins", adapt(_packed()).facts["batch_size"], "3, 2")
    sequential = _rows().to_iter_dataset().mp_prefetch(_TWO, sequential_slice=True)
    _expect("sequential_slice", adapt(sequential).spec.sequential, True)
    next(elastic := _PIPELINES["an ElasticIterator"]())
    _expect("the index of a running ElasticIterator", adapt(elastic).spec.base, 8)
    stream = _rows().to_iter_dataset(_INLINE)
    for stage in (_rows().map, _rows().filter, stream.map, stream.filter):
        _expect_error("a StopIteration in a stage", RuntimeError, stage(lambda _: next(iter(()))))


def _expect_error(what: str, kind: type[Exception], pipeline: Any) -> None:
    try:
        next(_ours(adapt(pipeline).start(), fast=False), None)
    except kind:
        return
    raise AssertionError(f"{what} goes unnoticed")


def _open(adapter: Any, position: PipelinePosition, number: int, *, fast: bool) -> Any:
    recipe, count = pickle.loads(cloudpickle.dumps(adapter.recipe)), position.spec.lanes
    indexed = recipe.known_source_kind == "indexed"
    reading = ReaderOptions(
        index=number, count=count, fast=fast, indexed=indexed, observer=RecordObserver()
    )
    return recipe.open(position.spec, reading)


def _ours(position: PipelinePosition, *, fast: bool) -> Iterator[tuple[str, Any]]:
    """Each batch's fingerprint and the state after it, from lanes that take turns here."""
    lanes = [_open(position.writer, position, n, fast=fast) for n in range(position.spec.lanes)]
    for lane, where in zip(lanes, position.lanes, strict=True):
        if where.state:
            lane.set_state(pickle.loads(where.state))
    while (batch := next(lane := lanes[position.turn], END)) is not END:
        old = position.lanes[position.turn]
        moved = old._replace(batches=old.batches + 1, state=dumps_state(lane.take()[0]))
        position = position.after(moved, delivered=1)
        yield fingerprint(batch), position.state()


def _plain(pipeline: Any) -> _Steps:
    iterator = iter(pipeline)
    return [
        (
            fingerprint(np.array(batch) if isinstance(batch, np.ndarray) else batch),
            parse(copy.deepcopy(iterator.get_state())),
        )
        for batch in itertools.islice(iterator, _STEPS)
    ]


def _check_streams(references: dict[str, _Steps], *, fast: bool) -> None:
    for name, steps in references.items():
        adapter = adapt(_PIPELINES[name]())
        restored = adapter.read(steps[_RESTORED_AT - 1][1])
        for origin, expected in ((adapter.start(), steps), (restored, steps[_RESTORED_AT:])):
            found = list(itertools.islice(_ours(origin, fast=fast), len(expected)))
            _expect(
                f"the batches of {name}", [b for b, _ in found] == [b for b, _ in expected], True
            )
            _expect(
                f"a difference in the state of {name}",
                difference(found[-1][1], expected[-1][1]),
                None,
            )
    adapter = adapt(grain.MapDataset.source(_Stream()).to_iter_dataset(_INLINE).batch(700))
    one, other = (_open(adapter, adapter.start(), 0, fast=fast) for _ in range(2))
    next(one), next(one), next(one)
    other.resume(*one.take(), lambda: None)
    _expect("the batch after a bookmark", fingerprint(next(other)), fingerprint(next(one)))


class _Hides(grain.IterDataset):  # type: ignore[misc]
    def __iter__(self) -> Any:
        return _prefetched().__iter__()


def main() -> None:
    flags.FLAGS.mark_as_parsed()
    _check_shapes()
    references = {name: _plain(build()) for name, build in _PIPELINES.items()}
    enter_worker(0, 1)
    _check_streams(references, fast=False)
    _expect_error("an mp_prefetch within a worker", ConfigError, _Hides())
    problem = ""
    try:
        _check_streams(references, fast=True)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    print(json.dumps(problem))


if __name__ == "__main__":
    main()
