"""Pipeline parts that misbehave on demand. Workers import this."""

import subprocess
import sys

import grain
import numpy as np

from resilient_loader.transport.encoding import EncodedBatch
from support.parts import Rows, data_loader


class TrappedRows(Rows):
    def __init__(self, trap):
        super().__init__(10**5)
        self.trap, self.is_replaying = trap, True

    def __setstate__(self, state):
        vars(self).update(state)
        self.trap.pass_by("unpickling")

    def __getitem__(self, key):
        if sys._getframe(1).f_code.co_name == "is_like":  # a sample, whose errors do not count
            return super().__getitem__(key)
        # A replacement's first read is of the batch that it makes again.
        self.trap.pass_by("replay" if self.is_replaying else "source")
        self.is_replaying = False
        return super().__getitem__(key)


class TrappedTransform(grain.transforms.Map):
    def __init__(self, trap):
        self.trap = trap

    def map(self, element):
        self.trap.pass_by("transform")
        return element


class TrappedBatching:
    def __init__(self, trap):
        self.trap = trap

    def __call__(self, rows):
        self.trap.pass_by("batch")
        _trap_the_write(self.trap)
        return {"first": np.stack(rows), "second": -np.stack(rows)}


def _trap_the_write(trap):
    """Spring the trap when half of a batch is in its segment. Plain grain never comes here."""
    if "resilient_loader.worker.work" not in sys.modules or hasattr(EncodedBatch, "whole_write"):
        return

    def write(self, block):
        leaves, self._leaves = self._leaves, self._leaves[:1]
        self.whole_write(block)
        trap.pass_by("write")
        self._leaves = leaves
        self.whole_write(block)

    EncodedBatch.whole_write, EncodedBatch.write = EncodedBatch.write, write


def trapped_pipeline(trap, workers=1):
    batching = grain.transforms.Batch(4, batch_fn=TrappedBatching(trap))
    operations = TrappedTransform(trap), batching
    return data_loader(TrappedRows(trap), *operations, workers=workers, batch=0, shuffle=True)


class Outage(grain.transforms.Map):
    """Fails while its file exists: at every record, or at those from `first` on."""

    def __init__(self, path, first=0):
        self.path, self.first = path, first

    def map(self, element):
        if element[0] >= self.first and self.path.exists():
            raise OSError("the bucket is unreachable")
        return element


class Leaky(grain.transforms.Map):
    def __init__(self, bytes_a_record):
        self.bytes_a_record, self.kept = bytes_a_record, []

    def map(self, element):
        self.kept.append(b"x" * self.bytes_a_record)
        return element

    def __getstate__(self):
        return {**vars(self), "kept": []}


class StartsChildren(grain.transforms.Map):
    """The first worker starts one child in its own group, and one in another session."""

    def __init__(self, directory):
        self.path = directory / "children"

    def map(self, element):
        if not self.path.exists():
            children = [
                subprocess.Popen(["sleep", "600"], start_new_session=detached)
                for detached in (False, True)
            ]
            self.path.write_text(" ".join(str(child.pid) for child in children))
        return element
