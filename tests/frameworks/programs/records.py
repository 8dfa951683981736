"""The data of both programs, which know nothing of this library."""

import os
import signal

import numpy as np


class Points:
    """If there is a file `trap-KEY`, the first worker that reads that record dies."""

    def __len__(self):
        return 256

    def __getitem__(self, key):
        if os.path.exists(trap := f"trap-{key}"):
            os.rename(trap, "sprung")
            os.kill(os.getpid(), signal.SIGKILL)
        x = np.random.default_rng(key).random(4, np.float32)
        return {"x": x, "y": x[:1] - x[1:2]}
