"""Walking a graph of grain datasets, and copying it with one node replaced."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import grain

from resilient_loader.pipelines.internals import dataset, interleave, process_prefetch, source
from resilient_loader.replay.probe import spread

_DATASETS_MADE = 4


def inputs(node: Any) -> list[Any]:
    """The datasets that a node reads, as far as that is known without reading any."""
    found = list(getattr(node, "_parents", ()))
    if isinstance(node, interleave.InterleaveIterDataset):
        if isinstance(node._datasets, list | tuple):
            found += node._datasets
    elif isinstance(node, source.SourceMapDataset) and isinstance(node._source, grain.MapDataset):
        found.append(node._source)
    return found


def walk(root: Any) -> list[Any]:
    """Every node once, each after its inputs."""
    order, seen, stack = [], set(), [(root, False)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif id(node) not in seen:
            seen.add(id(node))
            stack.append((node, True))
            stack.extend((parent, False) for parent in reversed(inputs(node)))
    return order


def is_mp_prefetch(node: Any) -> bool:
    """Whether this is the interleaving of worker processes that `mp_prefetch` builds."""
    if type(node) is not interleave.InterleaveIterDataset:
        return False
    shards = inputs(node)
    return bool(shards) and all(
        type(shard) is process_prefetch.ProcessPrefetchIterDataset
        and hasattr(shard._parent, "_mp_context")
        for shard in shards
    )


def below_annotations(node: Any) -> Any:
    """The first node that does more than attach options or a seed."""
    while type(node) in (dataset.WithOptionsIterDataset, dataset._WithSeedIterDataset):
        node = node._parent
    return node


def with_replaced(
    root: Any, old: Any, new: Any, on_copy: Callable[[Any], None] = lambda twin: None
) -> Any:
    """Copy the stages above and beside `old`, with `new` in its place. Nothing is changed."""
    copies = {id(old): new}

    def swapped(value: Any) -> Any:
        if type(value) in (list, tuple) and any(id(item) in copies for item in value):
            return type(value)(copies.get(id(item), item) for item in value)
        if type(value) is dict and any(id(item) in copies for item in value.values()):
            return {name: copies.get(id(item), item) for name, item in value.items()}
        return copies.get(id(value), value)

    below = set(map(id, walk(old)))
    for node in walk(root):
        is_above = any(id(parent) in copies for parent in inputs(node))
        if id(node) not in below and (is_above or (is_grains(node) and inputs(node))):
            twin = copy.copy(node)
            # Every attribute, since a user's stage may keep its parent under a name of its own.
            vars(twin).update({name: swapped(value) for name, value in vars(node).items()})
            on_copy(twin)
            copies[id(node)] = twin
    return copies[id(root)]


def user_init_fn(worker: Any) -> Any:
    """The `worker_init_fn` that `mp_prefetch` was given, from the dataset of one of its workers."""
    # grain lists its own set-up first, then the user's, bound to the worker's index and count.
    _, *bound = worker._worker_init_fn.args[0]
    if not bound:
        return None
    # Nested partials are flattened, so any arguments before the last two are the user's own.
    return functools.partial(bound[0].func, *bound[0].args[:-2], **bound[0].keywords)


def sliced_nodes(root: Any) -> list[Any]:
    """The nodes that workers divide. An interleave hands each of its datasets whole to one."""
    found = [root]
    for node in found:  # it grows
        found += node.parents
    return found


def is_interleave(node: Any) -> bool:
    return isinstance(node, interleave.InterleaveIterDataset)


def makes_datasets(node: Any) -> bool:
    """Whether this is an interleave whose datasets exist only once user code has made them."""
    return is_interleave(node) and not inputs(node)


def with_samples(root: Any) -> list[Any]:
    """`root`, and a few of the datasets that its interleaves would make. This runs user code."""
    found = [root]
    for one in found:  # it grows
        for node in filter(makes_datasets, walk(one)):
            found += [d for d in spread(node._datasets, _DATASETS_MADE) if d is not None]
    return found


def sources(root: Any) -> list[Any]:
    """The objects under `root` that are read by key."""
    found: dict[int, Any] = {}
    for node in walk(root):
        if isinstance(node, grain.MapDataset) and not inputs(node):
            inner = node._source if type(node) is source.SourceMapDataset else node
            found[id(inner)] = inner
    return list(found.values())


def worker_dataset(mp_prefetch: Any) -> Any:
    """The dataset on which `mp_prefetch` was called."""
    node = mp_prefetch._datasets[0]._parent._parent
    return node._parent if isinstance(node, process_prefetch._LazyWorkerSliceIterDataset) else node


def is_grains(node: Any) -> bool:
    """Whether a stage is of one of grain's own classes."""
    return type(node).__module__.startswith("grain.")


def is_hugging_face(node: Any) -> bool:
    """Whether this is grain's `HFIterDataset`, which grain 0.2.18 lacks, or a subclass of it."""
    return isinstance(node, getattr(grain.experimental, "HFIterDataset", ()))


def thread_count(options: Any) -> int:
    """The threads that grain reads on with these `ReadOptions`, or 0.

    A small buffer is no limit: with one place in it, two reads still run at once.
    """
    return int(options.num_threads) if options.prefetch_buffer_size > 0 else 0


def reader_threads(root: Any) -> int:
    """The most threads that read one `MapDataset`."""
    found = filter(None, (vars(node).get("_read_options") for node in walk(root)))
    return max(map(thread_count, found), default=0)
