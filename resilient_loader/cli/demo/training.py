"""The demo's two training runs, and the result."""

import contextlib
import gc
import logging
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from resilient_loader import Recovery, ResilientLoader
from resilient_loader.cli.demo import model, pipeline
from resilient_loader.cli.demo.faults import Saboteur

_STALL_SECONDS = 2


class _Training:
    """A model in training, with its progress bar."""

    def __init__(self, steps: int) -> None:
        self.model = model.create()
        self.losses: list[float] = []
        self.bar = tqdm(total=steps, unit="step", disable=None)

    def train(
        self, batches: Iterator[Any], until: int, before: Callable[[int, Any], None] | None = None
    ) -> None:
        for step in range(len(self.losses), until):
            if before is not None:
                before(step, batches)
            self.model, loss = model.update(self.model, jax.device_put(next(batches)))
            self.losses.append(float(loss))
            self.bar.set_postfix_str(f"loss {self.losses[-1]:.3f}", refresh=False)
            self.bar.update()


def compare(records: Path, folder: Path, steps: int) -> int:
    """Trains twice and prints the result. Returns the exit status."""
    hang_switch = folder / "hang"
    print(f"\nRun 1 of 2: {steps} steps on plain grain, undisturbed", flush=True)
    quiet = _Training(steps)
    with quiet.bar:
        quiet.train(iter(pipeline.build(records, hang_switch)), steps)
    gc.collect()  # grain's workers end when its iterator is collected.

    print(f"\nRun 2 of 2: {steps} steps on ResilientLoader, under faults", flush=True)
    saboteur = Saboteur(steps, hang_switch)
    rough = _Training(steps)
    with rough.bar, _warnings_above_the_bar():
        _train_under_faults(rough, lambda: pipeline.build(records, hang_switch), saboteur, steps)

    print(f"\nFirst loss:               {quiet.losses[0]:.6f}")
    print(f"Final loss, undisturbed:  {quiet.losses[-1]:.6f}")
    print(f"Final loss, under faults: {rough.losses[-1]:.6f}")
    return conclusion(quiet.model, rough.model, saboteur.missed())


def conclusion(quiet: model.Model, rough: model.Model, missed: list[str]) -> int:
    if model.bits(quiet) != model.bits(rough):
        print("FAILED: the two runs ended with different weights.")
        return 1
    if missed:
        print(f"FAILED: these faults did not strike: {'; '.join(missed)}.")
        return 1
    print("Every fault struck, and the two sets of weights are bit-identical.")
    return 0


def _train_under_faults(
    run: _Training, build: Callable[[], Any], saboteur: Saboteur, steps: int
) -> None:
    def new_loader() -> ResilientLoader:
        return ResilientLoader(
            build(),
            sharding=jax.sharding.SingleDeviceSharding(jax.local_devices()[0]),
            recovery=Recovery(stall_timeout=_STALL_SECONDS),
            on_event=saboteur.on_event,
        )

    half = steps // 2
    with iter(new_loader()) as batches:
        run.train(batches, half, saboteur.before_step)
        checkpoint = batches.get_state()
    tqdm.write(f"  step {half}: the loader is closed, and its checkpoint restored into a new one")
    start = time.monotonic()
    with iter(new_loader()) as batches:
        batches.set_state(checkpoint)
        run.train(batches, half + 1)
        tqdm.write(f"    resumed in {time.monotonic() - start:.2f} s")
        run.train(batches, steps, saboteur.before_step)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(textwrap.indent(self.format(record), "    | "))


@contextlib.contextmanager
def _warnings_above_the_bar() -> Iterator[None]:
    logger, handler = logging.getLogger("resilient_loader"), _Handler(logging.WARNING)
    propagate, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagate
