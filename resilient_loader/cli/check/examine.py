"""Takes the reference sample, and puts each question in turn."""

import argparse
import contextlib
import sys
import traceback
from collections.abc import Sequence

from resilient_loader.cli.arguments import UsageError, load_pipeline
from resilient_loader.cli.check import recovery, rows
from resilient_loader.cli.check.reference import Reference
from resilient_loader.cli.check.report import QUESTIONS, Answer, Answers, finding, ok, unknown
from resilient_loader.cli.check.rig import Rig, Sample
from resilient_loader.errors import PicklingError
from resilient_loader.pipelines.kinds import adapt
from resilient_loader.pipelines.kinds.adapter import BaseAdapter
from resilient_loader.stats import StageStats
from resilient_loader.trainer.messages import SAME_RECORDS

_LEAST_BATCHES = 200


def examine(args: argparse.Namespace) -> tuple[Answers, Sequence[StageStats]]:
    """The answers, and where the workers' time went in the first sample."""
    _begin("pickle")
    adapter = adapt(load_pipeline(args.target), args.workers)
    # A killed worker is replayed only beyond its buffer, and the sample must reach that far.
    count = args.batches or max(_LEAST_BATCHES, 4 * adapter.spec.lanes * (adapter.buffer_size + 3))
    with contextlib.closing(Rig(seconds=args.seconds, preload=args.preload)) as rig:
        sample = rig.run(adapter, count, first=True)
        if isinstance(sample.error, PicklingError):
            return _unpicklable(sample.error), ()
        if SAME_RECORDS in str(sample.error):
            fault, _, fix = str(sample.error).partition(". ")
            answers = dict.fromkeys(QUESTIONS, unknown("Not tried, since the loader refuses it."))
            return answers | {"rows": finding(f"No, rows are duplicated: {fault}.", f"{fix}.")}, ()
        _require_success(args.target, sample)
        if not sample.items:
            why = "it is empty" if sample.ended else f"none came in {rig.seconds:g} s (--seconds)"
            raise UsageError(f"{args.target} gave no batch: {why}")
        reference = Reference(rig, adapter, sample, count)
        _begin("determinism")
        rebuilt = adapt(load_pipeline(args.target), args.workers)
        determinism, repeatable = _determinism(args.target, reference, rebuilt)
        answers = {
            "pickle": ok("Workers loaded it, and sent its batches back."),
            "determinism": determinism,
        }
        _begin("state")
        answers["state"] = recovery.check_state(reference, repeatable=repeatable, step=args.step)
        _begin("kill")
        answers["kill"] = recovery.check_kill(reference, repeatable=repeatable)
        _begin("rows")
        answers["rows"] = rows.check_rows(reference, repeatable=repeatable, records=args.records)
        return answers, sample.stages


def _begin(name: str) -> None:
    number = list(QUESTIONS).index(name) + 1
    print(f"[{number}/{len(QUESTIONS)}] {QUESTIONS[name]}", file=sys.stderr, flush=True)


def _unpicklable(error: PicklingError) -> Answers:
    answers = dict.fromkeys(QUESTIONS, unknown("Not tried, since it cannot run in workers."))
    answers["pickle"] = finding(
        f"No: {error}.",
        "keep only plain data, such as paths, in the attributes of sources and transforms, and in "
        "batches.",
    )
    return answers


def _require_success(target: str, sample: Sample) -> None:
    if sample.error is not None:
        report = traceback.TracebackException.from_exception(sample.error)
        report.stack.clear()  # these frames are ours; the worker's travel with the error
        text = "".join(report.format()).rstrip()
        raise UsageError(f"{target} failed at step {len(sample.items)}:\n{text}")


def _determinism(target: str, reference: Reference, rebuilt: BaseAdapter) -> tuple[Answer, bool]:
    """The answer, and whether one build of the pipeline can repeat its own stream."""
    if threads := reference.racing_threads:  # two runs may agree by luck
        return finding(
            f"No: {threads} threads read a streaming source, so the order of its records depends "
            "on timing.",
            "read it with grain.ReadOptions(num_threads=1).",
        ), False
    other = reference.repeat(rebuilt)
    _require_success(target, other)
    if (where := reference.difference(other)) is None:
        if len(other.items) < reference.size:
            late = f"A second run had made only {len(other.items)} batches when its time was up."
            return unknown(late, "raise --seconds."), True
        agreed = f"Two builds of it gave the same bytes in {reference.extent}."
        return ok(agreed, batches=reference.size), True
    again = reference.repeat()
    _require_success(target, again)
    if (unstable := reference.difference(again)) is not None:
        return finding(
            f"No: two runs differ {unstable}. A recovery or a restore cannot reproduce its stream.",
            "draw random numbers only from the generator that random_map passes in, give the "
            "sampler and each shuffle a seed, and let nothing depend on time or on thread order.",
        ), False
    return finding(
        f"No: two builds of it differ {where}, though one build repeats itself. A restarted job "
        "would get another stream.",
        "fix the seeds, and the order of files, that are chosen while the pipeline is built.",
    ), True
