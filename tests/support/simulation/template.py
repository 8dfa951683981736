"""The template, and the line to each worker that it is asked to fork."""

from resilient_loader.core import messages as p
from support.simulation.worker import Blow, Worker
from support.simulation.world import HANG_UP, Process, Wire


class Line:
    """A worker's socket, and the truth about what befell that worker."""

    def __init__(self, world, number, listener):
        self.number = number
        self.up = Wire(world, listener)
        self.down = Wire(world, lambda message: self.process.receive(message))
        self.process = None
        self.pid_is_known = False
        self.dismissed = False
        self.spawned_at = world.now
        self.blows = []
        self.has_last_batch = False
        self.replay_seconds = 0.0
        self.loaded_at, self.replay_has_read = None, False
        self.has_rested = False  # it was back at its position, and waited there for the trainer


class Template(Process):
    """Its inbox holds lines to fork a worker for, and its children's exits."""

    def __init__(self, world, supervisor):
        super().__init__(world)
        self.faulty = False
        self.up = Wire(world, supervisor.from_template)
        self.down = Wire(world, self.receive)
        self._supervisor = supervisor

    def live(self):
        world = self.world
        yield 0.1 + world.rng.random() * 3
        if world.strikes("template failure"):
            self.faulty = True
            self.up.send(p.TemplateFailed(p.ErrorReport(b"", "an ImportError", "")))
            return
        self.up.send(p.TemplateReady())
        while True:
            message = yield from self.take()
            if isinstance(message, p.Exited):
                self.up.send(message)
            elif world.strikes("fork failure"):
                message.blows.append(Blow("fork failure", "crash"))
                self.up.send(p.Exited(message.number, "could not be started"))
                message.up.send(HANG_UP)
            else:
                self._fork(message)
                yield world.moment()
                self.up.send(p.Forked(message.number, 1000 + message.number))

    def died(self):
        self.down.drain()
        self.down.cut()
        self.world.after(self.world.moment(), self._bequeath)

    def _fork(self, line):
        def report_exit():
            heir = self.receive if self.alive else self._supervisor.reap_worker
            heir(p.Exited(line.number, "died"))

        line.process = Worker(self.world, line, report_exit)
        if line.dismissed:
            line.down.send(HANG_UP)

    def _bequeath(self):
        for line in self.inbox:
            if isinstance(line, Line):
                line.up.send(HANG_UP)
        self._supervisor.reap_template(self)
        for message in self.inbox:
            if isinstance(message, p.Exited):
                self._supervisor.reap_worker(message)
