"""The supervisor's policy keeps its promises under seeded faults, and the simulation can tell.

`SIMULATION_SEEDS=100000` makes a longer search.
"""

import collections
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.simulation import Violation, simulate
from support.simulation.scenario import BAD_RECORDS, LURKING, SUDDEN

from resilient_loader.core import messages as p
from resilient_loader.core.positions import LanePosition, LaneSpec
from resilient_loader.replay import table
from resilient_loader.supervisor import retries
from resilient_loader.supervisor.bad_records import BadRecordSearch
from resilient_loader.supervisor.lane import Lane
from resilient_loader.supervisor.policy import Policy
from resilient_loader.supervisor.retries import Retries, Retry
from resilient_loader.supervisor.segment_pool import SegmentPool

SEEDS = range(int(os.environ.get("SIMULATION_SEEDS", 3000)))
STAGES = (
    "starting",
    "loading",
    "probing",
    "replaying",
    "forwarding",
    "on trial",
    "idle",
    "reading",
    "asking for room",
    "writing",
    "just past Made",
    "leaving",
)


@pytest.fixture(scope="module")
def campaign():
    """The violations, and the number of runs in which each thing was seen."""
    violations, runs = [], collections.Counter()
    for seed in SEEDS:
        try:
            runs.update(simulate(seed).seen.keys())
        except Violation as violation:
            violations.append(str(violation))
    return violations, runs


def test_none_of_the_first_seeds_breaks_a_promise():
    assert list(filter(None, map(complaint_of, range(400)))) == []


@pytest.mark.slow
def test_no_seed_breaks_a_promise(campaign):
    violations, _ = campaign
    assert not violations, f"{len(violations)} seeds failed, first:\n" + "\n".join(violations[:3])


@pytest.mark.slow
def test_every_kind_of_fault_strikes_and_every_outcome_is_reached(campaign):
    _, runs = campaign
    expected = [
        *SUDDEN,
        *LURKING,
        *(f"a bad record {how}" for how in BAD_RECORDS),
        *(f"skip of a record that {how}" for how in BAD_RECORDS),
        *(f"lane given up: {kind}" for kind in ("died", "stalled", "raised", "template")),
        *(f"failure while {stage}" for stage in ("replaying", "forwarding", "on trial")),
        "skip of an adjacent record",
        "outage that spares the replay",
        "reroute",
        *(f"strategy {strategy.name}" for strategy in p.Strategy),
        "outgrown segment",
        "batch copied out",
        "abandoned worker",
        "write by a dismissed worker",
    ]
    assert {what: runs[what] for what in expected if runs[what] < 20} == {}
    assert runs["lane completed"] > len(SEEDS) / 2


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["death", "stop", "unkillable"])
def test_workers_are_struck_at_every_stage(campaign, fault):
    _, runs = campaign
    assert [stage for stage in STAGES if not runs[f"{fault} while {stage}"]] == []


def test_a_seed_makes_the_same_run_in_another_process_without_grain_or_jax():
    script = (
        "import sys; from support.simulation import simulate\n"
        "for seed in range(40): print(*simulate(seed, diary=[]).diary, sep='\\n')\n"
        "assert not {'grain', 'jax'} & set(sys.modules)"
    )
    there = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "PYTHONHASHSEED": "random"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    here = [line for seed in range(40) for line in simulate(seed, diary=[]).diary]
    assert len(here) > 1000
    assert there.stdout.splitlines() == here


def test_a_template_that_fails_to_fork_for_a_closed_lane_is_not_called_stalled():
    policy = Policy(limits := p.SupervisorOptions(4, 300.0, 600.0, 120.0, skipping=False), 0.0)
    policy.from_template(p.TemplateReady(), 1.0)
    where = p.Assignment(LaneSpec("loader", 1), 0)
    policy.from_trainer(p.Open(0, where, limits, LanePosition(), 2), 2.0)
    policy.tick(2.0)
    assert policy.deadline < math.inf
    worker = policy.actions[-1].worker
    policy.from_trainer(p.Close(0), 2.1)
    policy.worker_exited(p.Exited(worker, "could not be started"), 2.2)
    assert policy.deadline == math.inf


def reuse_a_dead_workers_segments(patch):
    def revoke(self):
        self._free += [segment for segment in self._granted if segment is not None]
        self._granted.clear()

    patch(SegmentPool, "revoke", revoke)


def free_a_lent_segment(patch):
    deliver = SegmentPool.deliver
    patch(
        SegmentPool, "deliver", lambda self, used, n: (deliver(self, used, n), self.release(used))
    )


def never_free_a_segment(patch):
    patch(SegmentPool, "release", lambda self, segment: None)


def leave_segments_behind(patch):
    patch(SegmentPool, "close", lambda self: None)


def replay_from_a_stale_position(patch):
    made = Lane._progressed

    def lagging(self, message, now):
        stale = getattr(self, "latest", self._position)
        made(self, message, now)
        self._position, self.latest = stale, message.position

    patch(Lane, "_progressed", lagging)


def run_the_stall_deadline_while_idle(patch):
    def expect_progress(self, now):
        self.deadline = now + self._retries.stall_timeout

    patch(Lane, "_expect_progress", expect_progress)


def take_a_fast_forward_for_a_stall(patch):
    patch(Lane, "_replaying", lambda self, message, now: None)


def have_no_stall_deadline(patch):
    patch(Retries, "stall_timeout", math.inf)


def keep_the_template_on_a_deadline(patch):
    patch(Policy, "_template_answered", lambda self, now: None)


def hold_old_faults_against_a_fast_forward(patch):
    patch(Retries, "forgive", lambda self: None)


def try_too_often(patch):
    patch(Retries, "_within_limits", lambda self, *_: Retry() if self.attempts < 9 else None)


def skip_whatever_the_neighbours_do(patch):
    ended = BadRecordSearch.trial_ended
    patch(
        BadRecordSearch,
        "trial_ended",
        lambda self, *, readable, now: ended(self, readable=True, now=now),
    )


def back_off_from_a_bad_record(patch):
    patch(retries, "backoff", lambda failures, longest=None: 10.0)


def accept_a_wrong_bookmark(patch):
    after = table.after
    patch(
        table,
        "after",
        lambda s, o, position, mode: after(
            s, o, position._replace(inexact=position.inexact or s is p.Strategy.BOOKMARK), mode
        ),
    )


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (reuse_a_dead_workers_segments, "two writers"),
        (free_a_lent_segment, "rewritten while it is lent"),
        (never_free_a_segment, "there are more than"),
        (leave_segments_behind, "outlives its lane"),
        (replay_from_a_stale_position, "wrong batch"),
        (run_the_stall_deadline_while_idle, "called stalled while idle"),
        (take_a_fast_forward_for_a_stall, "called stalled while forwarding"),
        (have_no_stall_deadline, "waits for ever"),
        (keep_the_template_on_a_deadline, "a healthy template was replaced"),
        (hold_old_faults_against_a_fast_forward, "given up too soon"),
        (try_too_often, "given up too late"),
        (skip_whatever_the_neighbours_do, "an outage made record"),
        (back_off_from_a_bad_record, "like an outage"),
        (accept_a_wrong_bookmark, "a replay by BOOKMARK"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught_by_a_seed_that_reproduces_it(monkeypatch, plant, complaint):
    plant(monkeypatch.setattr)
    seed, message = next(((s, m) for s in SEEDS if complaint in (m := complaint_of(s))), (None, ""))
    assert message.startswith(f"seed {seed},"), "no seed caught the bug"
    assert complaint_of(seed) == message
    monkeypatch.undo()
    assert complaint_of(seed) == ""


def complaint_of(seed):
    try:
        simulate(seed)
    except Violation as violation:
        return str(violation)
    return ""
