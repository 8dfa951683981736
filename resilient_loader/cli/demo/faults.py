"""Cause the demo's faults, one at a time, and keep the evidence that each struck."""

import dataclasses
import os
import signal
from pathlib import Path

from tqdm import tqdm

from resilient_loader import Event, Fault, FaultKind, Recovered, ResilientIterator


@dataclasses.dataclass
class Strike:
    """A planned fault. It is a hang if it has no signal, and hits the supervisor if no worker."""

    step: int
    label: str
    kind: FaultKind
    signal_number: signal.Signals | None = None
    worker: int | None = None
    caused: bool = False
    reported: Fault | None = None
    recovered: bool = False


class Saboteur:
    """Pass `on_event` to the loader, and call `before_step` before each `next`."""

    def __init__(self, steps: int, hang_switch: Path) -> None:
        def at(share: float) -> int:
            return round(share * steps)

        self.strikes = [
            Strike(at(0.1), "SIGKILL to worker 0", FaultKind.DIED, signal.SIGKILL, 0),
            Strike(at(0.25), "a worker hangs", FaultKind.STALLED),
            Strike(at(0.6), "SIGKILL to worker 1", FaultKind.DIED, signal.SIGKILL, 1),
            Strike(at(0.8), "SIGKILL to the supervisor", FaultKind.SUPERVISOR, signal.SIGKILL),
        ]
        self._hang_switch = hang_switch

    def missed(self) -> list[str]:
        """The faults that the loader did not both report and recover from."""
        return [strike.label for strike in self.strikes if not strike.recovered]

    def before_step(self, step: int, batches: ResilientIterator) -> None:
        strike = self._current()
        if strike is None or strike.caused or step < strike.step:
            return
        if strike.signal_number is None:
            self._hang_switch.touch()
        else:
            stats = batches.stats()
            pid = (
                stats.supervisor_pid if strike.worker is None else stats.workers[strike.worker].pid
            )
            if pid is None:
                return
            os.kill(pid, strike.signal_number)
        strike.caused = True
        tqdm.write(f"  step {step}: {strike.label}")

    def on_event(self, event: Event) -> None:
        strike = self._current()
        if strike is None or not strike.caused:
            return
        if isinstance(event, Fault) and event.kind is strike.kind:
            strike.reported = event
        elif (
            isinstance(event, Recovered)
            and strike.reported is not None
            and strike.reported.worker in (None, event.worker)
        ):
            strike.recovered = True
            tqdm.write(f"    recovered in {event.seconds:.2f} s")

    def _current(self) -> Strike | None:
        return next((strike for strike in self.strikes if not strike.recovered), None)
