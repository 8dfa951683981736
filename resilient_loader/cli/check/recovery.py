"""Whether the stream survives a restore of grain's own state, and a kill."""

import dataclasses

from resilient_loader.cli.check.advice import to_avoid_fast_forwards
from resilient_loader.cli.check.reference import Reference, saved_pipeline
from resilient_loader.cli.check.report import Answer, duration, finding, ok, unknown
from resilient_loader.cli.check.rig import Sample
from resilient_loader.events import FastForward, Recovered
from resilient_loader.pipelines.plan.stages import offers_position
from resilient_loader.state import parsing as states
from resilient_loader.state.records import plain_state

_NO_REFERENCE = unknown(
    "Its stream does not repeat, so there is nothing to compare with.",
    "make it deterministic, and check again.",
)
_STREAMS = "its source ignores the index and streams, so grain's set_state starts again at record 0"
_DIVIDED = "its workers divide an HFIterDataset that has no bookmarks"
_HOLDS_BACK = (
    "it has a legacy operation, such as PackAndBatchOperation, and records that this holds back "
    "are not in grain's state"
)
_HIDDEN = "some stage keeps more than its state says, such as a counter or a shuffle buffer"
_NO_LEGACY = "use grain's transforms; to pack, use FirstFitPackIterDataset, which saves its bins."
_MEANWHILE = (
    ' Until then, set Recovery(replay="from_start"): the one batch that a replay checks may not '
    "show it."
)


def check_state(reference: Reference, *, repeatable: bool, step: int) -> Answer:
    """Restore as plain grain would, in fresh workers, at two steps."""
    try:
        states.to_json(reference.state_at(reference.size))
    except (TypeError, ValueError) as error:
        return finding(f"No: {error}.", "have get_state return only numbers, text and containers.")
    legacy = reference.adapter.plan.holds_records_back
    steps = sorted({reference.size // 3 | 1, 2 * reference.size // 3} - {0, reference.size})
    if reference.rereads and not reference.streams:
        cause = f"{reference.rereads} has no bookmarks"
        return _needs_fast_forward(reference, step, cause)
    if reference.has_bookmarks and not reference.rereads and repeatable and steps:
        return _check_bookmarks(reference, steps, step)
    divided = saved_pipeline(reference.state_at(reference.size)).spec.divided
    if any(rule.startswith("stream") for rule in divided):
        return _needs_fast_forward(reference, step, _DIVIDED)
    if reference.streams:
        return _needs_fast_forward(reference, step, _STREAMS)
    if not repeatable:
        return (
            _needs_fast_forward(reference, step, _HOLDS_BACK, _NO_LEGACY)
            if legacy
            else _NO_REFERENCE
        )
    for start in steps:
        saved = states.to_json(reference.state_at(start))
        if (plain := saved if divided else plain_state(saved)) == "{}":
            return _needs_fast_forward(reference, step, "its state is empty")
        count = reference.size - start + reference.sample.ended
        sample = reference.rig.run(reference.adapter, count, state=plain, replay="state")
        if sample.error is not None:
            cause = f"a restore at step {start} raised {states.brief(sample.error)}"
            return _needs_fast_forward(reference, step, cause)
        if where := reference.difference(sample, start):
            cause, fix = (
                (_HOLDS_BACK, _NO_LEGACY) if legacy else (_HIDDEN, _fix(reference) + _MEANWHILE)
            )
            cause += f". Restored at step {start}, the stream differs {where}"
            return _needs_fast_forward(reference, step, cause, fix)
        if start + len(sample.items) < reference.size:
            return unknown(f"A restore at step {start} ran out of time.", "raise --seconds.")
    if legacy:
        cause = "it has a legacy operation, which may hold records back, though none did here"
        return _needs_fast_forward(reference, step, cause, _NO_LEGACY, lead="Not for certain")
    if not steps:
        return unknown("One batch is too few to restore between.", "sample more batches.")
    at = " and at step ".join(map(str, steps))
    return ok(f"Restored at step {at}, it went on exactly. It needs no fast-forward.")


def _check_bookmarks(reference: Reference, steps: list[int], far_step: int) -> Answer:
    """Restore our own state, and compare all that follows: a lost buffer may show only later."""
    seconds = 0.0
    for start in steps:
        count = reference.size - start + reference.sample.ended
        sample = reference.rig.run(reference.adapter, count, state=reference.state_at(start))
        fell_back = any(
            isinstance(event, FastForward) and (event.total or 2) > 1 for _, event in sample.events
        )
        fix = "keep no state in transforms."
        if any(offers_position(source.reader) for source in reference.adapter.plan.sources):
            fix = f"have state_dict return all that the source keeps, and {fix}"
        if sample.error is not None:
            return finding(
                f"No. A resume at step {start} raised {states.brief(sample.error)}.", fix
            )
        if where := reference.difference(sample, start):
            fix += ' Until then, set Recovery(replay="from_start").'
            return finding(
                f"No. Resumed from its bookmark at step {start}, it differs {where}.", fix
            )
        if fell_back:
            cause = f"its bookmark did not reproduce the batch before step {start}"
            return _needs_fast_forward(reference, far_step, cause, fix)
        if start + len(sample.items) < reference.size:
            return unknown(f"A restore at step {start} ran out of time.", "raise --seconds.")
        seconds = max([seconds, *(e.seconds for _, e in sample.events if isinstance(e, Recovered))])
    return ok(
        "It need not be: the stream has bookmarks. Resumed from one at step "
        f"{' and at step '.join(map(str, steps))}, it went on exactly within {seconds:.2f} s, "
        "which does not grow with the step.",
        resume_seconds=seconds,
    )


def _fix(reference: Reference) -> str:
    streams = reference.streams or bool(reference.rereads)
    return to_avoid_fast_forwards(reference.adapter.plan, streams=streams)


def _needs_fast_forward(
    reference: Reference, step: int, cause: str, fix: str = "", *, lead: str = "No"
) -> Answer:
    fix = fix or _fix(reference)
    message = f"{lead}: {cause}. ResilientLoader has to fast-forward, making earlier batches again"
    if (pace := _seconds_per_step(reference)) is None:
        return finding(f"{message}; the sample was too short to time that.", fix)
    seconds = pace * step
    message += f": about {duration(seconds)} at step {step:,} on this machine."
    if reference.sample.ended and reference.size < step:
        message += f" (The data ends at step {reference.size}.)"
    message = f"{message} {reference.rig.why_no_bookmark}".strip()
    return finding(message, fix, fast_forward_step=step, fast_forward_seconds=seconds)


def _seconds_per_step(reference: Reference) -> float | None:
    """Time a real fast-forward of all workers, less their start-up, by the slowest of them."""
    start = reference.size - reference.sample.ended * reference.adapter.spec.lanes
    if start < 2:
        return None
    # A batch from each worker, so that each is known to have arrived.
    count, state = reference.adapter.spec.lanes, reference.state_at(start)
    sample = reference.rig.run(reference.adapter, count, state=state, replay="from_start")
    first: dict[int | None, tuple[float, int, int]] = {}
    spans = []
    for moment, event in sample.events:
        if isinstance(event, FastForward) and event.total and event.total > event.done:
            first.setdefault(event.worker, (moment, event.done, event.total))
        elif isinstance(event, Recovered) and event.worker in first:
            began, done, total = first.pop(event.worker)
            spans.append((moment - began) * total / (total - done))
    return max(spans) / start if spans else None


def check_kill(reference: Reference, *, repeatable: bool) -> Answer:
    """Kill every worker half way; or early, if they had by then made all that is compared."""
    if not repeatable:
        return _NO_REFERENCE
    early = min(reference.adapter.spec.lanes, reference.size // 2)
    for step in dict.fromkeys((reference.size // 2, early)):
        sample = reference.repeat(kill_after=step)
        killed = f"After SIGKILL at step {step}"
        fix = 'set Recovery(replay="from_start"), and see the finding on grain\'s state, if any.'
        if sample.error is not None:
            return finding(f"No. {killed}, it raised {states.brief(sample.error)}.", fix)
        if where := reference.difference(sample):
            return finding(f"No. {killed}, the stream differs {where}.", fix)
        if len(sample.items) < reference.size:
            return unknown(f"{killed}, the run was not done in time.", "raise --seconds.")
        if replays := _compared_replays(reference, sample):
            slowest = max(replay.seconds for replay in replays)
            answer = ok(
                f"{killed}, {len(replays)} worker(s) were back within {slowest:.2f} s, and "
                f"{reference.extent} were unchanged.",
                workers_killed=len(replays),
                recovery_seconds=slowest,
            )
            if all(replay.exact for replay in replays):
                return answer
            message = f"{killed}, the loader could not confirm its replay, though no batch changed."
            return dataclasses.replace(unknown(message), figures=answer.figures)
    return unknown(
        "The workers had made the whole sample before they could be killed.",
        "check it with more data." if reference.sample.ended else "raise --batches or --seconds.",
    )


def _compared_replays(reference: Reference, sample: Sample) -> list[Recovered]:
    """The recoveries after which the new worker made a batch of the sample."""
    replays = (event for _, event in sample.events if isinstance(event, Recovered))
    # An event counts what `mp_prefetch` yields, and later stages may batch that.
    saved = saved_pipeline(sample.positions[-1].state())
    made = (
        sum(lane.batches for lane in saved.lanes) if reference.adapter.later_stages else saved.step
    )
    return [event for event in replays if event.step is not None and event.step < made]
