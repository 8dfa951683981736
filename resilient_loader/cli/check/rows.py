"""Whether several workers together read the records that one worker reads.

A record that the data itself repeats must raise no alarm, so every finding compares the two runs.
"""

import itertools
import os
from collections import Counter
from typing import Any

from resilient_loader.cli.check import taps as cuts
from resilient_loader.cli.check.reference import Reference
from resilient_loader.cli.check.report import Answer, Status, finding, ok, unknown
from resilient_loader.cli.check.rig import Sample
from resilient_loader.pipelines.kinds import adapt
from resilient_loader.state.parsing import brief
from resilient_loader.transport.fingerprint import fingerprint

_MOST_TAPS = 8
_MARGIN = 1.25  # a ratio of counts that chance, or another order of reading, does not explain
_FIX = (
    "use one worker, or give each its own part: read the source by index, or interleave one "
    "dataset for each file."
)
_READ_ALL = "set --records above the number of records, on one epoch of a small copy of the data."


def _label(record: Any) -> tuple[int, str]:
    """Which worker read it, and its digest."""
    return os.getpid(), fingerprint(record)


def check_rows(reference: Reference, *, repeatable: bool, records: int) -> Answer:
    adapter, workers = reference.adapter, reference.adapter.spec.lanes
    if workers == 1:
        return ok("It has one worker, so nothing is divided.")
    taps = cuts.taps(adapter, _label, streams=reference.streams)
    answers = []
    for tap in taps[:_MOST_TAPS]:
        one, many = (
            reference.rig.run(adapt(tap(n), None), records, first=n == 1, keep=lambda x: x)
            for n in (1, workers)
        )
        answer = _Division(one, many, workers, cuts.unit(tap(1))).judge(
            repeatable, adapter.spec.sequential
        )
        if answer.status is Status.FINDING:
            return answer
        answers.append(answer)
    if len(taps) > _MOST_TAPS:
        answers.append(unknown(f"Only {_MOST_TAPS} of its {len(taps)} sources were examined."))
    unsettled = [answer for answer in answers if answer.status is Status.UNKNOWN]
    if unsettled or len(answers) == 1:
        return (unsettled or answers)[0]
    return ok(f"For each of its {len(taps)} sources, {workers} workers read what one worker reads.")


class _Division:
    """The records of one cut, as one worker and as several read them."""

    def __init__(self, one: Sample, many: Sample, workers: int, unit: str) -> None:
        self._unit = unit
        self._one, self._many, self._workers = one, many, workers
        self._alone = [digest for _, digest in filter(None, one.items)]
        self._shared = [digest for _, digest in filter(None, many.items)]
        self._size = min(len(self._alone), len(self._shared))
        self._counts = {"records_alone": len(self._alone), "records_shared": len(self._shared)}

    def judge(self, repeatable: bool, sequential: bool) -> Answer:
        if error := self._one.error or self._many.error:
            return unknown(f"Reading its {self._unit} on their own raised {brief(error)}.")
        if self._one.ended and self._many.ended:
            return self._whole(repeatable)
        if self._one.ended or self._many.ended:
            short, long = sorted((len(self._alone), len(self._shared)))
            ran_on = len(self._shared if self._one.ended else self._alone) > short
            if ran_on and (repeatable or long > short * _MARGIN):
                return self._miscount()
        return self._part(sequential)

    def _whole(self, repeatable: bool) -> Answer:
        alone, shared = Counter(self._alone), Counter(self._shared)
        if alone == shared:
            return ok(
                f"{self._workers} workers read the same {self._size} {self._unit} as one worker.",
                **self._counts,
            )
        if repeatable and shared.keys() <= alone.keys():
            extra, lost = (shared - alone).total(), (alone - shared).total()
            harms = [f"{n} are {how}" for n, how in ((extra, "duplicated"), (lost, "lost")) if n]
            return finding(
                f"No: of the {alone.total()} {self._unit} that one worker reads, "
                f"{' and '.join(harms)} under {self._workers} workers.",
                _FIX,
                **self._counts,
                duplicated=extra,
                lost=lost,
            )
        if max(alone.total(), shared.total()) > self._size * _MARGIN + self._workers:
            return self._miscount()
        return unknown(
            f"One worker reads {alone.total()} {self._unit} and {self._workers} read "
            f"{shared.total()}, but they cannot be matched: their contents are random, or depend "
            "on the worker.",
            "make it deterministic; else compare the two counts yourself.",
            **self._counts,
        )

    def _miscount(self) -> Answer:
        alone, shared = (
            f"{'' if sample.ended else 'at least '}{len(digests)}"
            for sample, digests in ((self._one, self._alone), (self._many, self._shared))
        )
        harm = "duplicated" if len(self._shared) > len(self._alone) else "lost"
        return finding(
            f"No, rows are {harm}: one worker reads {alone} {self._unit}, and {self._workers} "
            f"workers read {shared}.",
            _FIX,
            **self._counts,
        )

    def _part(self, sequential: bool) -> Answer:
        """The data goes on, so a record that is missing may be yet to come."""
        size, workers = self._size, self._workers
        alone, shared = self._alone[:size], self._shared[:size]
        if size < 2 * workers:
            return unknown(f"Only {size} {self._unit} were read.", "raise --records or --seconds.")
        if alone == shared and len(set(alone)) > 1:
            return ok(
                f"{workers} workers read the same first {size} {self._unit} as one worker, in "
                "order.",
                **self._counts,
            )
        # Sequential slices of repeated data rightly begin alike: each is an epoch of its own.
        if not sequential and self._overlap(len(set(alone)) > len(set(shared)) * _MARGIN):
            return finding(
                f"No, rows are duplicated: different workers read the same {self._unit}. Their "
                f"first {size} hold {len(set(shared))} distinct ones, and one worker's hold "
                f"{len(set(alone))}. Files that are copies of each other look like this too.",
                _FIX,
                **self._counts,
            )
        return unknown(
            f"The first {size} {self._unit} show no fault, but workers read them in another order "
            "than one worker does, so lost rows would show only at the end of the data.",
            _READ_ALL,
            **self._counts,
        )

    def _overlap(self, less_varied: bool) -> bool:
        """Whether two workers read one sequence, or mostly one set where more was to be had."""
        by_worker: dict[int, list[str]] = {}
        for pid, digest in filter(None, self._many.items):
            by_worker.setdefault(pid, []).append(digest)
        shares = [(share, set(share)) for share in by_worker.values()]
        for (one, ones), (other, others) in itertools.combinations(shares, 2):
            common = len(ones & others)
            in_step = common > 2 and all(a == b for a, b in zip(one, other, strict=False))
            if in_step or (less_varied and 2 * common > len(ones | others)):
                return True
        return False
