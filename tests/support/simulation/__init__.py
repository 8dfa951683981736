"""The supervisor's real policy in a simulated world, with a fake clock and seeded faults.

`simulate(seed)` makes the same run every time, and raises `Violation` if a promise is broken.
To see what led to that, pass a list as `diary`: it receives every fault, message and action.
"""

from support.simulation.run import simulate
from support.simulation.world import Violation

__all__ = ["Violation", "simulate"]
