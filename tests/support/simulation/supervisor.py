"""The real `Policy`, inside a likeness of `loop`, `children` and `store`."""

import functools
import math

from resilient_loader.core import messages as p
from resilient_loader.supervisor import actions as a
from resilient_loader.supervisor.policy import Policy
from support.simulation.referee import Referee
from support.simulation.template import Line, Template
from support.simulation.worker import Blow
from support.simulation.world import HANG_UP, Segment, Violation, Wire


class Supervisor:
    def __init__(self, world, trainer_listener, most_segments):
        self.alive = True
        self.template = None
        self.lines = {}
        self.segments = {}
        self.from_trainer = Wire(world, self._hear_trainer)
        self.to_trainer = Wire(world, trainer_listener)
        self._world = world
        self._policy = Policy(world.scenario.limits, world.now)
        self._referee = Referee(world)
        self._holders = {}
        self._most_segments = most_segments
        self._next_turn = math.inf
        self._wake()

    def die(self):
        self.alive = False
        self.from_trainer.cut()
        self._end_template()
        for worker in list(self.lines):
            self._dismiss(worker)

    def from_template(self, message):
        if isinstance(message, p.Exited):
            self._exited(message)
            return
        if isinstance(message, p.Forked):
            self._referee.templates_in_vain = 1
            if line := self.lines.get(message.worker):
                line.pid_is_known = True
        self._policy.from_template(message, self._world.now)
        self._wake()

    def reap_template(self, template):
        if template is self.template:
            template.up.drain()
            self._end_template()
            self._policy.template_lost("died", self._world.now)
            self._wake()

    def reap_worker(self, message):
        if (line := self.lines.get(message.worker)) and line.pid_is_known:
            self._exited(message)

    def _hear_trainer(self, message):
        self._act()
        if isinstance(message, p.Open):
            self._referee.opened(message)
        self._policy.from_trainer(message, self._world.now)
        self._wake()

    def _hear_worker(self, worker, message):
        self._world.log("worker", worker, "says", "nothing more" if message is HANG_UP else message)
        self._referee.heard(self.lines[worker], message)
        if message is HANG_UP:
            self._policy.worker_hung_up(worker, self._world.now)
        else:
            self._policy.from_worker(worker, message, self._world.now)
        self._wake()

    def _exited(self, message):
        if line := self.lines.get(message.worker):
            line.up.drain()
        self._policy.worker_exited(message, self._world.now)
        self._wake()

    def _wake(self):
        """A little later, so that the policy may hear several things before any is acted on."""
        self._plan_turn(self._world.now + 0.001)

    def _plan_turn(self, when):
        if when < self._next_turn:
            self._next_turn = when
            self._world.at(when, self._turn)

    def _turn(self):
        now = self._world.now
        if not self.alive or now < self._next_turn:
            return
        self._next_turn = math.inf
        if now >= self._policy.deadline:
            self._policy.tick(now)
        self._act()
        self._plan_turn(max(self._policy.deadline, now))

    def _act(self):
        for action in self._policy.actions:  # it may grow meanwhile
            self._world.log("    ", action)
            self._carry_out(action)
        self._policy.actions.clear()

    def _carry_out(self, action):
        match action:
            case p.LaneMessage():
                self._referee.told(action, self.template)
                if isinstance(action.report, p.BatchReady) and action.report.segment is not None:
                    self._share(action.report.segment, self.to_trainer)
                self.to_trainer.send((action, None))
            case a.Lend():
                self._lend(action)
            case a.Drop():
                self.segments.pop(action.segment, None)
                for wire in self._holders.pop(action.segment, ()):
                    wire.send((p.Detach(action.segment), None))
            case a.StartTemplate():
                self._start_template()
            case a.Spawn():
                self._spawn(action.worker)
            case a.Assign():
                self._referee.assigned(action, self.lines[action.worker])
                self.lines[action.worker].down.send(action.job)
            case a.Interrupt():
                self._referee.interrupted(self.lines[action.worker])
                self._kill(self.lines[action.worker])
            case a.Abandon():
                self._world.note("abandoned worker")
                self._kill(self.lines[action.worker])
                self._exited(p.Exited(action.worker, "stopped answering"))
            case a.Dismiss():
                self._referee.dismissed(self.lines[action.worker])
                self._dismiss(action.worker)

    def _start_template(self):
        self._referee.template_replaced(self.template)
        self._end_template()
        if self._world.strikes("template cannot start"):
            self._policy.template_lost("could not be started", self._world.now)
        else:
            self.template = Template(self._world, self)

    def _end_template(self):
        if template := self.template:
            self.template = None
            template.up.cut()
            template.kill()

    def _spawn(self, worker):
        listener = functools.partial(self._hear_worker, worker)
        line = self.lines[worker] = Line(self._world, worker, listener)
        if self._world.strikes("no socket"):
            line.blows.append(Blow("no socket", "crash"))
            self._exited(p.Exited(worker, "could not be started"))
        elif self.template:
            self.template.down.send(line)

    def _kill(self, line):
        if line.pid_is_known:
            self._world.after(self._world.moment(), line.process.kill)

    def _dismiss(self, worker):
        line = self.lines.pop(worker)
        line.dismissed = True
        line.up.cut()
        self._kill(line)
        if line.process:
            line.down.send(HANG_UP)

    def _lend(self, action):
        wire, segment = self.lines[action.worker].down, action.segment
        if segment is not None and segment not in self.segments:
            if self._world.strikes("no segment"):
                segment = None
            else:
                self.segments[segment], self._holders[segment] = Segment(action.nbytes), []
                if len(self.segments) > self._most_segments:
                    raise Violation(f"there are more than {self._most_segments} segments")
        if segment is not None:
            self._share(segment, wire)
        wire.send((p.Grant(segment, action.resized), None))

    def _share(self, segment, wire):
        if wire not in self._holders[segment]:
            self._holders[segment].append(wire)
            wire.send((p.Attach(segment), self.segments[segment]))
