"""Holds each harsh decision of the policy against the faults that really struck."""

import collections

from resilient_loader.core import messages as p
from resilient_loader.events import FaultKind
from support.simulation.world import Violation

_QUICK_SECONDS = 0.25
_SLACK_SECONDS = 0.01


class _Record:
    """One lane's history. `tries` holds when each try since its last progress ended, and why."""

    def __init__(self, request):
        self.proven = request.proven
        self.skipped = request.position.skipped
        self.tries = []
        self.furthest = 0
        self.replayed_seconds = 0.0
        self.dismissed_at = 0.0
        self.faults_by_place = collections.defaultdict(list)


class Referee:
    def __init__(self, world):
        self.templates_in_vain = 0
        self._world = world
        self._limits = world.scenario.limits
        self._lanes = {}
        self._dismissed = None

    def opened(self, request):
        self._lanes[request.lane] = _Record(request)

    def heard(self, line, message):
        """Note how long a replay that read records took."""
        if isinstance(message, p.Loaded):
            line.loaded_at = self._world.now
        elif isinstance(message, p.Forwarding):
            line.replay_has_read = True
        elif isinstance(message, p.Resumed):
            line.replay_has_read |= message.exact and line.has_last_batch
            self._end_replay(line)

    def _end_replay(self, line):
        if line.replay_has_read:
            line.replay_seconds, line.replay_has_read = self._world.now - line.loaded_at, False

    def interrupted(self, line):
        if not line.blows:
            raise Violation(f"a healthy worker was called stalled while {line.process.stage}")

    def template_replaced(self, template):
        self.templates_in_vain += 1
        if template and not template.faulty:
            raise Violation("a healthy template was replaced")

    def dismissed(self, line):
        self._dismissed = line  # the report that follows says whose it was

    def assigned(self, action, line):
        lane, scenario = self._lanes[action.lane], self._world.scenario
        line.has_last_batch = bool(action.job.position.fingerprint)
        may_pass = "raises OSError" in scenario.bad.values()  # so it gets all of `retry_for`
        if self._limits.skipping and lane.tries and not (scenario.hopeless or may_pass):
            waited = line.spawned_at - lane.dismissed_at
            if waited > _QUICK_SECONDS and not self._other_faults(lane):
                raise Violation(f"a bad record was waited out for {waited:.2f} s, like an outage")
        if not self._limits.skipping and self._must_give_up(lane):
            raise Violation(f"a lane was given up too late, after {lane.tries}")
        for skip in action.job.position.skipped[len(lane.skipped) :]:
            self._judge_skip(skip.place, lane.faults_by_place[skip.place])
            # Forks that have failed since the skip still count.
            while any(blow.place == skip.place for _, blows in lane.tries for blow in blows):
                del lane.tries[0]
        lane.skipped = action.job.position.skipped

    def told(self, message, template):
        lane, report = self._lanes.get(message.lane), message.report
        if isinstance(report, p.BatchReady):
            lane.proven, lane.furthest = True, 0
            lane.tries.clear()
        elif isinstance(report, p.Forwarding) and report.done > lane.furthest:
            lane.proven, lane.furthest = True, report.done
            lane.tries.clear()
        elif isinstance(report, p.Running) and report.pid is None:
            self._add_try(lane, self._dismissed)
        elif isinstance(report, p.Failed):
            if report.fault.kind is FaultKind.TEMPLATE:
                enough = report.error or self.templates_in_vain >= self._limits.max_attempts
                justified = enough and (template is None or template.faulty or report.error)
            else:
                justified = self._may_give_up(lane)
            if not justified:
                raise Violation(f"a lane was given up too soon: {report.fault}, after {lane.tries}")
            self._world.note(f"lane given up: {report.fault.kind.value}")

    def _add_try(self, lane, line):
        lane.dismissed_at = self._world.now
        self._end_replay(line)
        if line.has_rested:
            lane.tries.clear()
        lane.replayed_seconds += line.replay_seconds  # they use up none of retry_for
        if line.blows:
            lane.tries.append((self._world.now - lane.replayed_seconds, line.blows))
        for blow in line.blows:
            lane.faults_by_place[blow.place].append(blow.fault)

    def _other_faults(self, lane):
        return [t for t in lane.tries if any(blow.fault != "bad record" for blow in t[1])]

    def _may_give_up(self, lane):
        limits, tries, others = self._limits, lane.tries, self._other_faults(lane)
        if limits.skipping and not self._world.scenario.hopeless:
            # Bad records are no excuse, unless they cannot be told from all else that goes wrong.
            tries = others if len(others) < limits.max_attempts else tries
        return self._past_limits(lane, tries, limits.retry_for - _SLACK_SECONDS)

    def _must_give_up(self, lane):
        """A worker that met nothing but a bad record or the outage is sure to have counted."""
        certain = (["bad record"], ["outage"])
        tries = [t for t in lane.tries if [blow.fault for blow in t[1]] in certain]
        return self._past_limits(lane, tries, self._limits.retry_for + _SLACK_SECONDS)

    def _past_limits(self, lane, tries, retry_seconds):
        limits, times = self._limits, collections.defaultdict(list)
        for when, blows in tries:
            for effect in {blow.effect for blow in blows}:
                times[effect].append(when)
        if times["fatal"] or len(times["crash"]) >= limits.max_attempts:
            return True
        errors = times["error"]
        if lane.proven and not limits.retry_for:
            return bool(errors)
        if len(errors) < limits.max_attempts:
            return False
        return not lane.proven or errors[-1] - errors[0] >= retry_seconds

    def _judge_skip(self, place, faults):
        if not self._limits.skipping:
            raise Violation("a record was skipped although skipping is off")
        if len(faults) < self._limits.max_attempts:
            raise Violation(f"record {place} was skipped after only {faults}")
        if set(faults) == {"outage"}:
            raise Violation(f"an outage made record {place} be skipped")
        # Chance may strike one good record every time. Nothing can tell that from a bad one.
        bad = self._world.scenario.bad
        self._world.note(f"skip of a record that {bad.get(place, 'was unlucky')}")
        if place in bad and place - 1 in bad:
            self._world.note("skip of an adjacent record")
