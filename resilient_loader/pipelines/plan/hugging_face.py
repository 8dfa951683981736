"""Finds the stages within a Hugging Face stream, without importing `datasets`."""

import copy
import itertools
import sys
from typing import Any

# All that its `HFDataSource` has in MaxText 0.2.7. Any other might be part of its position.
_MAXTEXTS_ATTRIBUTES = {
    *("_split_dataset_by_node", "dataset", "datasets", "dataset_shards", "data_iters", "n_shards"),
    *("dataloading_host_count", "dataloading_host_index", "num_threads"),
    *("data_column_names", "max_target_lenth"),
}


def is_maxtexts(source: Any) -> bool:
    return type(source).__name__ == "HFDataSource" and vars(source).keys() == _MAXTEXTS_ATTRIBUTES


def is_dataset(rows: Any) -> bool:
    return isinstance(rows, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def walk(dataset: Any) -> list[Any]:
    """A dataset's stages, or none if it is not exactly a Hugging Face `IterableDataset`."""
    if type(dataset) is not getattr(sys.modules.get("datasets"), "IterableDataset", None):
        return []
    stages = [dataset._ex_iterable]
    for stage in stages:  # it grows
        stages += inputs(stage)
    return stages


def with_own_stages(rows: Any) -> Any:
    """A copy that can be read at the same time as the original, if it is a dataset."""
    if is_dataset(rows):
        rows = copy.copy(rows)
        rows._ex_iterable = copy.deepcopy(rows._ex_iterable)
    return rows


def inputs(stage: Any) -> list[Any]:
    if hasattr(stage, "ex_iterable"):
        return [stage.ex_iterable]
    return list(getattr(stage, "ex_iterables", ()))


def may_move_rows(stage: Any) -> bool:
    """Whether its function decides which rows come, as that of a filter or a batched map does."""
    return "mask_function" in vars(stage) or bool(vars(stage).get("batched"))


def outline(dataset: Any) -> list[str]:
    """The stages that decide which row has which number, from the files on."""
    found = ["rows"]
    for stage in reversed(walk(dataset)):
        if may_move_rows(stage):
            found.append("filter" if "mask_function" in vars(stage) else "batched map")
        elif "buffer_size" in vars(stage):
            found.append(f"shuffle of {stage.buffer_size}")
        elif type(stage).__name__ == "SkipExamplesIterable":
            found.append(f"skip of {stage.n}")
    return found


def randomness(dataset: Any) -> list[Any]:
    """The first states of its generators, which a bookmark overwrites, and an epoch that is set."""
    if not (stages := walk(dataset)):
        return []
    states = [s.generator.bit_generator.state for s in stages if "generator" in vars(s)]
    return states + [dataset.epoch] * bool(dataset.epoch)


def epochs(dataset: Any) -> list[int | None]:
    """The counts of its repeats whose later epochs only add rows at the end; None is endless."""
    stages = itertools.takewhile(lambda one: len(inputs(one)) == 1, walk(dataset))
    above = itertools.takewhile(lambda one: "Shuffled" not in type(one).__name__, stages)
    return [one.num_times for one in above if "num_times" in vars(one)]


def is_endless(dataset: Any) -> bool:
    return any(vars(one).get("num_times", 1) is None for one in walk(dataset))
