"""Joins the states of several hosts, and takes a joined state apart again."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from resilient_loader.errors import StateError
from resilient_loader.state.equality import difference
from resilient_loader.state.parsing import (
    ELASTIC_KEY,
    KEY,
    brief,
    count,
    expect,
    extras,
    field,
    parse,
    to_json,
)
from resilient_loader.state.records import (
    SavedHosts,
    SavedShards,
    Shard,
    State,
    read_joined,
    shard_of,
    step_of,
)

_T = TypeVar("_T")
_GIVE_ALL = "give merge_states the state of every host, from one checkpoint"


def merge_states(states: Iterable[_T]) -> _T:
    """Join the states of all hosts, in the order of their process indices, into one.

    Every host can restore the result. If the pipeline is a factory or an `ElasticIterator`, so
    can any other number of hosts. The result is bytes, text or a dict, as the first state is.

    Raises:
        StateError: The states are of different steps, or a shard is missing or in conflict.
    """
    given: Any = states
    if isinstance(given, bytes | bytearray | str | Mapping) or not isinstance(given, Iterable):
        raise StateError(f"merge_states takes a list of states, one a host; got {brief(given)}")
    given = list(given)
    if not given:
        raise StateError("merge_states was given no states")
    parsed = [_parse_numbered(number, state) for number, state in enumerate(given)]
    joined = [read_joined(state) for state in parsed]
    of_factory = [isinstance(saved, SavedShards) for saved in joined]
    if all(of_factory):
        merged = _merge_shards(cast(list[SavedShards], joined)).write()
    elif any(of_factory):
        raise StateError(
            f"state {of_factory.index(True)} is of a factory and state {of_factory.index(False)} "
            f"of a ready pipeline; {_GIVE_ALL}"
        )
    else:
        merged = _merge_hosts(parsed).write()
    if isinstance(given[0], Mapping):
        return cast(_T, merged)
    text = to_json(merged, indent=4)
    return cast(_T, text if isinstance(given[0], str) else text.encode())


def own_state(parsed: State, process: Callable[[], tuple[int, int]], shard: Shard | None) -> State:
    """The part of `parsed` that a ready pipeline on this host restores.

    `process` gives this host's index and the host count. `shard` is the pipeline's.
    """
    if (joined := read_joined(parsed)) is None:
        return parsed
    if isinstance(joined, SavedShards):
        raise StateError(
            f"the state is of a factory with {joined.total} data shards, "
            "and this loader has a ready pipeline; give ResilientLoader the factory instead"
        )
    hosts = joined.hosts
    if is_elastic(hosts[0]):
        return hosts[0]
    matches = [state for state in hosts if shard is not None and shard_of(state) == shard]
    if len(matches) == 1:
        return matches[0]
    index, total = process()
    if total == len(hosts) and (not matches or shard_of(hosts[index]) == shard):
        return hosts[index]
    if 0 < len(matches) < len(hosts):
        if found := data_difference(matches):
            raise StateError(
                f"{len(matches)} of the state's {len(hosts)} hosts have shard {shard} and differ "
                f"in {found}, so none can stand for host {index} of {total}. Restore it on "
                f"{len(hosts)} hosts, each with the pipeline that it had"
            )
        return matches[0]
    raise StateError(
        f"the state is of {len(hosts)} hosts, and this run has {total}. Restore it on "
        f"{len(hosts)}, or give ResilientLoader a factory (ShardOptions -> pipeline) and "
        f"data_shards={len(hosts)}, which runs on any number of hosts"
    )


def data_difference(states: list[State]) -> str | None:
    """What shows that hosts with one shard label read other data, as slices of other files do."""
    first = states[0]
    for state in states[1:]:
        if found := difference(first, state):
            return found
        for one, other in zip(extras(first), extras(state), strict=False):
            if found := difference(one.get("pipeline"), other.get("pipeline"), "pipeline"):
                return found
            for a, b in zip(_fingerprints(one), _fingerprints(other), strict=False):
                if a and b and a != b:
                    return "their last batches"
    return None


def _fingerprints(extra: State) -> list[object]:
    lanes = expect("'lanes'", extra.get("lanes", []), list)
    return [expect("a lane", lane, dict).get("fingerprint") for lane in lanes]


def is_elastic(state: State) -> bool:
    return ELASTIC_KEY in state


def _parse_numbered(number: int, state: object) -> State:
    try:
        parsed = parse(state)
        read_joined(parsed)
    except StateError as error:
        raise StateError(f"state {number} of those to merge: {error}") from None
    return parsed


def _common(what: str, values: list[Any]) -> Any:
    """The one value that the states have, leaving aside those that record none."""
    known = [(number, value) for number, value in enumerate(values) if value is not None]
    for number, value in known:
        if value != known[0][1]:
            raise StateError(
                f"the hosts were saved with different {what}: {known[0][1]} in state "
                f"{known[0][0]}, and {value} in state {number}; {_GIVE_ALL}"
            )
    return known[0][1] if known else None


def count_shards(states: list[SavedShards]) -> int:
    """The number of data shards in a factory's states, which must hold them all between them."""
    total: int = _common("data_shards", [state.total for state in states])
    _check_covered({index for state in states for index in state.shards}, total)
    return total


def _merge_shards(states: list[SavedShards]) -> SavedShards:
    step, total = _common("steps", [state.step for state in states]), count_shards(states)
    rows = max(state.padded_rows for state in states)
    parts = [(n, *shard) for n, state in enumerate(states) for shard in state.shards.items()]
    return SavedShards(step, total, rows, _each_shard_once(parts))


def hosts_of(state: State) -> list[State]:
    """The ready pipelines' states within a state that is not a factory's."""
    joined = read_joined(state)
    return joined.hosts if isinstance(joined, SavedHosts) else [state]


def _merge_hosts(states: list[State]) -> SavedHosts:
    hosts = [host for state in states for host in hosts_of(state)]
    # Merged states that are equal are copies of one, as when each host has saved it.
    if read_joined(states[0]) and all(state == states[0] for state in states):
        hosts = hosts_of(states[0])
    step = _common("steps", [step_of(host) for host in hosts])
    _common("pipelines", ["elastic" if is_elastic(host) else "not elastic" for host in hosts])
    if is_elastic(hosts[0]):
        _common(f"steps ({ELASTIC_KEY})", [count(host, ELASTIC_KEY) for host in hosts])
    else:
        labels = [shard_of(host) for host in hosts]
        total = _common("shard counts", [label and label.total for label in labels])
        # A slice that several hosts all take, such as every tenth record, is no shard.
        if total is not None and total > 1 and (len(hosts) == 1 or len(set(labels)) > 1):
            # Hosts with one label may slice different files, so their states need not agree.
            _check_covered({label.number for label in labels if label}, total)
    return SavedHosts(step, hosts)


def _each_shard_once(parts: list[tuple[int, int, State]]) -> dict[int, State]:
    """Each shard's state, from (state number, shard, state) triples. A shard's must agree."""
    first: dict[int, tuple[int, State]] = {}
    for number, index, state in parts:
        earlier, kept = first.setdefault(index, (number, state))
        if kept is state or _made_the_same(kept, state):
            continue
        if found := difference(kept, state):
            raise StateError(
                f"states {earlier} and {number} both hold shard {index}, and differ in "
                f"{found}; {_GIVE_ALL}"
            )
    return {index: state for index, (_, state) in first.items()}


def _made_the_same(one: State, other: State) -> bool:
    """Whether two states have the same last batches. grain may word one position in two ways."""
    if KEY not in one or KEY not in other:
        return False  # later stages have a position of their own, which no fingerprint covers
    ours, theirs = field(one, KEY, dict), field(other, KEY, dict)
    prints = _fingerprints(ours)
    same_turn = all(ours.get(name) == theirs.get(name) for name in ("step", "turn", "base"))
    return same_turn and bool(prints) and all(prints) and prints == _fingerprints(theirs)


def _check_covered(held: set[int], total: int) -> None:
    missing = next(index for index in range(len(held) + 1) if index not in held)
    if missing < total:
        raise StateError(
            f"shard {missing} is missing: the states hold {len(held)} of {total} shards, "
            f"{brief(sorted(held))}; {_GIVE_ALL}"
        )
