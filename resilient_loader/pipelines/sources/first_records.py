"""Notes the first records of each stream, by which lanes can be seen to read the same ones.

A source that ignores its key is not divided by slicing. But it may choose its own shard.
"""

import functools
from typing import Any

from resilient_loader.core.reading import ReaderOptions
from resilient_loader.pipelines.plan.stages import Plan, replace_inputs, sources_of
from resilient_loader.pipelines.sources import coverage
from resilient_loader.transport.fingerprint import fingerprint

_RECORDS = 8


class FirstRecords:
    """`digests` gains an entry for each source that has given enough to be told by."""

    def __init__(self, plan: Plan, reading: ReaderOptions) -> None:
        self.digests: dict[str, str] = {}
        noting = {}
        sliced = Plan(plan.top.node)  # slicing has put stages between those of the plan
        for number, leaf in enumerate(sliced.leaves if reading.count > 1 else ()):
            is_unread = reading.counts is None or reading.counts[number : number + 1] == (0,)
            if is_unread and leaf.is_indexed and coverage.streams(sources_of(leaf)[0], reading):
                note = functools.partial(self._note, plan.source_names[number], [])
                noting[id(leaf.node)] = leaf.node.map(note)
        for stage in sliced.own if noting else ():
            replace_inputs(stage.node, noting)

    def _note(self, name: str, seen: list[str], record: Any) -> Any:
        if len(seen) < _RECORDS:
            seen.append(fingerprint(record))
            # Equal records prove nothing, and nor do those whose contents cannot be read.
            if len(seen) >= _RECORDS and len(set(seen)) > 1 and "?" not in "".join(seen):
                self.digests = self.digests | {name: fingerprint(sorted(seen[:_RECORDS]))}
        return record
