"""One lane in a worker: its recipe, its reader, and the guards and timers around user code."""
