"""The user's callbacks live as long as the loader or an iterator does, and keep neither alive."""

import functools
import gc
import signal
import weakref

import grain
import pytest
from support.helpers import is_alive, strike, take, wait_for, worker_pid

from resilient_loader import Fault, ResilientLoader


def rows():
    return grain.MapDataset.range(10_000).batch(2)


class Trainer:
    def __init__(self, build):
        self.loader = build(self)
        self.batches = iter(self.loader)

    def log(self, event):
        pass

    def factory(self, shard):
        return rows()


BUILDS = {
    "method": lambda self: ResilientLoader(rows(), on_event=self.log),
    "closure": lambda self: ResilientLoader(rows(), on_event=lambda event: self.log(event)),
    "partial": lambda self: ResilientLoader(rows(), on_event=functools.partial(Trainer.log, self)),
    "factory": lambda self: ResilientLoader(self.factory),
}


@pytest.mark.parametrize("build", BUILDS)
def test_a_dropped_trainer_leaves_no_worker(build):
    trainer = Trainer(BUILDS[build])
    next(trainer.batches)
    pid, reference = worker_pid(trainer.batches), weakref.ref(trainer)
    del trainer

    def is_gone():
        gc.collect()
        return reference() is None

    wait_for(is_gone, "the trainer to be collected", seconds=20)
    wait_for(lambda: not is_alive(pid), "its worker to end")


def test_callbacks_that_nothing_else_holds_outlive_the_loader():
    events = []
    with iter(ResilientLoader(lambda _: rows(), on_event=lambda e: events.append(e))) as iterator:
        gc.collect()
        assert take(iterator, 1)[0].tolist() == [0, 1]
        strike(iterator, worker_pid(iterator), signal.SIGKILL)
        wait_for(lambda: any(isinstance(event, Fault) for event in events), "the event")
