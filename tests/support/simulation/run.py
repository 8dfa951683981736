"""One run: events in order of time, and faults between them."""

import math

from support.simulation.scenario import LURKING
from support.simulation.trainer import Trainer
from support.simulation.world import Violation, World

_MOST_EVENTS = 100_000


def simulate(seed, diary=None):
    """Return the world as the run left it. Each step is appended to `diary`, if there is one."""
    world = World(seed, diary)
    try:
        _run(world)
    except Exception as error:
        what = error if isinstance(error, Violation) else repr(error)
        raise Violation(f"seed {seed}, at {world.now:.3f} s: {what}\n{world.scenario}") from error
    return world


def _run(world):
    trainer, rng = Trainer(world), world.rng
    faults_left = world.scenario.fault_count
    # Faults are spaced by events, not by time, so the briefest stage is hit as often as any.
    next_fault = rng.randrange(60)
    for events in range(_MOST_EVENTS):
        while faults_left and events >= next_fault and trainer.unfinished:
            faults_left -= 1
            next_fault = events + rng.randrange(rng.choice((4, 30, 120)))
            _strike(world, trainer, rng.choice(world.scenario.faults))
        if not world.agenda:
            break
        world.advance()
    else:
        raise Violation("the run never ends")
    if trainer.unfinished:
        raise Violation("the trainer waits for ever")
    if trainer.supervisor.segments or trainer.supervisor.lines:
        raise Violation("a segment or a worker outlives its lane")


def _strike(world, trainer, fault):
    rng, template = world.rng, trainer.supervisor.template
    if fault in LURKING:
        world.armed[fault] += rng.choice((1, 1, 1, 2, 5))
    elif fault == "outage":
        # Only one: two that leave a gap for the neighbours are just what a bad record looks like.
        if not world.outage_ends:
            world.outage_ends = world.now + rng.choice((0.5, 1.5, 4, 100, 10_000)) * rng.random()
    elif fault == "trainer pause":
        trainer.pause_seconds = 36_000.0
    elif fault == "supervisor loss":
        world.note(fault)
        trainer.lose_supervisor()
    elif fault == "reopening":
        world.note(fault)
        trainer.rewind(rng.choice(trainer.unfinished))
    elif not fault.startswith("template"):
        _strike_worker(world, trainer.supervisor, fault)
    elif template and template.alive:
        world.note(fault)
        template.faulty = True
        if fault == "template death":
            template.kill()
        else:
            template.stop(_stop_seconds(rng, world.scenario.limits.patience))


def _strike_worker(world, supervisor, fault):
    workers = [x.process for x in supervisor.lines.values() if x.process and x.process.alive]
    if not workers:
        return
    worker, rng, timeout = world.rng.choice(workers), world.rng, world.scenario.limits.stall_timeout
    world.note(fault)
    world.note(f"{fault} while {worker.stage}")
    worker.suffer(fault)
    if fault == "death":
        worker.kill()
    elif fault == "stop":
        worker.stop(_stop_seconds(rng, timeout))
    else:
        # It wakes at about the time when its successor starts to write.
        worker.killable = False
        worker.stop(timeout + rng.random() * 1.5)


def _stop_seconds(rng, timeout):
    """For ever, for a while, or until the very moment of the deadline."""
    return rng.choice((math.inf, rng.random() * 2 * timeout, timeout + rng.uniform(-0.01, 0.01)))
