"""Joining the states of several hosts, and taking a joined state apart again.

A joined state has the sole key `KEY`. Its kind is "shards" for a factory, whose data shards any
host can run, and "hosts" for ready pipelines, each of which belongs to one host.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from resilient_loader.errors import StateError
from resilient_loader.state.parsing import (
    ELASTIC_KEY,
    KEY,
    VERSION,
    brief,
    check_seal,
    count,
    difference,
    expect,
    extras,
    field,
    parse,
    seal,
    to_json,
)

State = dict[str, Any]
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
    of_factory = [kind_of(state) == "shards" for state in parsed]
    if all(of_factory):
        merged = _merge_shards(parsed)
    elif any(of_factory):
        raise StateError(
            f"state {of_factory.index(True)} is of a factory and state {of_factory.index(False)} "
            f"of a ready pipeline; {_GIVE_ALL}"
        )
    else:
        merged = _merge_hosts(parsed)
    if isinstance(given[0], Mapping):
        return cast(_T, merged)
    text = to_json(merged, indent=4)
    return cast(_T, text if isinstance(given[0], str) else text.encode())


def own_state(parsed: State, process: Callable[[], tuple[int, int]], shard: str | None) -> State:
    """The part of `parsed` that a ready pipeline on this host restores.

    `process` gives this host's index and the host count. `shard` is the pipeline's, as "0 of 2".
    """
    kind = kind_of(parsed)
    if kind is None:
        return parsed
    if kind == "shards":
        raise StateError(
            f"the state is of a factory with {count(parsed[KEY], 'data_shards', 1)} data shards, "
            "and this loader has a ready pipeline; give ResilientLoader the factory instead"
        )
    hosts = hosts_of(parsed)
    if is_elastic(hosts[0]):
        return hosts[0]
    label = _read_label(shard)
    matches = [state for state in hosts if label is not None and shard_of(state) == label]
    if len(matches) == 1:
        return matches[0]
    index, total = process()
    if total == len(hosts) and (not matches or shard_of(hosts[index]) == label):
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


def kind_of(state: State) -> str | None:
    """The kind of a joined state, which is checked for damage; None for any other state."""
    if set(state) != {KEY}:
        return None
    kind = field(field(state, KEY, dict), "kind", str)
    if kind == "lanes":
        return None
    if kind not in ("shards", "hosts"):
        raise StateError(f"the state is of kind {brief(kind)}, not 'lanes', 'shards' or 'hosts'")
    check_seal(state)
    return kind


def shards_state(step: int, total: int, padded_rows: int, shards: Mapping[int, State]) -> State:
    """A factory's state, which holds some or all of its `total` data shards."""
    body = {
        "version": VERSION,
        "kind": "shards",
        "step": step,
        "data_shards": total,
        "padded_rows": padded_rows,
        "shards": {str(index): shards[index] for index in sorted(shards)},
    }
    return seal({KEY: body})


def shards_of(state: State) -> dict[int, State]:
    """The states within one of kind "shards", by shard index."""
    total = count(state[KEY], "data_shards", 1)
    shards = {}
    for name, shard in field(state[KEY], "shards", dict).items():
        if not re.fullmatch(r"[0-9]{1,18}", str(name)) or int(name) >= total:
            raise StateError(f"the state has a shard {brief(name)}, outside 0 to {total - 1}")
        shards[int(name)] = expect(f"shard {name}", shard, dict)
    return shards


def hosts_of(state: State) -> list[State]:
    """The states within one of kind "hosts", in order."""
    hosts = [expect("a host", host, dict) for host in field(state[KEY], "hosts", list)]
    if not hosts:
        raise StateError("the state holds no hosts")
    return hosts


def is_elastic(state: State) -> bool:
    return ELASTIC_KEY in state


def step_of(state: State) -> int | None:
    """The batches delivered, if the state records that."""
    for extra in extras(state):
        # Only at the top does a node's step include the blank batches after its data.
        is_short = KEY not in state and "padded" in extra
        blank = count(field(extra, "padded", dict), "steps") if is_short else 0
        return count(extra, "step") + blank
    return None


def shard_of(state: State) -> tuple[int, int] | None:
    """The shard index and count of one host's state, ours or plain grain's, if it records them."""
    for extra in extras(state):
        return _read_label(field(extra, "pipeline", dict).get("shard"))
    found = re.search(r"shard_index=(\d{1,9}), shard_count=(\d{1,9})", str(state.get("sampler")))
    return (int(found[1]), int(found[2])) if found else None


def _read_label(label: object) -> tuple[int, int] | None:
    found = re.fullmatch(r"(\d{1,9}) of (\d{1,9})", str(label))
    return (int(found[1]), int(found[2])) if found else None


def _parse_numbered(number: int, state: object) -> State:
    try:
        parsed = parse(state)
        kind_of(parsed)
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


def count_shards(states: list[State]) -> int:
    """The number of data shards in a factory's states, which must hold them all between them."""
    total: int = _common("data_shards", [count(state[KEY], "data_shards", 1) for state in states])
    _check_covered({index for state in states for index in shards_of(state)}, total)
    return total


def _merge_shards(states: list[State]) -> State:
    step = _common("steps", [step_of(state) for state in states])
    total = count_shards(states)
    rows = max(count(state[KEY], "padded_rows") for state in states)
    parts = [(n, *shard) for n, state in enumerate(states) for shard in shards_of(state).items()]
    return shards_state(step, total, rows, _each_shard_once(parts))


def _merge_hosts(states: list[State]) -> State:
    hosts = [host for state in states for host in (hosts_of(state) if kind_of(state) else [state])]
    # Merged states that are equal are copies of one, as when each host has saved it.
    if all(kind_of(state) and state == states[0] for state in states):
        hosts = hosts_of(states[0])
    step = _common("steps", [step_of(host) for host in hosts])
    _common("pipelines", ["elastic" if is_elastic(host) else "not elastic" for host in hosts])
    if is_elastic(hosts[0]):
        _common(f"steps ({ELASTIC_KEY})", [count(host, ELASTIC_KEY) for host in hosts])
    else:
        labels = [shard_of(host) for host in hosts]
        total = _common("shard counts", [label and label[1] for label in labels])
        # A slice that several hosts all take, such as every tenth record, is no shard.
        if total is not None and total > 1 and (len(hosts) == 1 or len(set(labels)) > 1):
            # Hosts with one label may slice different files, so their states need not agree.
            _check_covered({label[0] for label in labels if label}, total)
    return seal({KEY: {"version": VERSION, "kind": "hosts", "step": step, "hosts": hosts}})


def _each_shard_once(parts: list[tuple[int, int, State]]) -> dict[int, State]:
    """Of (state number, shard index, state) triples, in which those of one shard must agree."""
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
    """After a recovery, grain may word one position differently, as for a Hugging Face stream."""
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
