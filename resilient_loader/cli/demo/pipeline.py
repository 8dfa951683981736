"""The demo's grain pipeline. It knows nothing of ResilientLoader."""

import dataclasses
import time
from pathlib import Path

import grain
import numpy as np

from resilient_loader.cli.demo.text import BATCH_SIZE


@dataclasses.dataclass
class Decode(grain.transforms.Map):  # type: ignore[misc]
    """Splits a window into inputs and targets. The worker that finds `hang_switch` hangs."""

    hang_switch: Path

    def map(self, record: bytes) -> dict[str, np.ndarray]:
        try:
            self.hang_switch.unlink()
        except FileNotFoundError:
            window = np.frombuffer(record, np.uint8).astype(np.int32)
            return {"inputs": window[:-1], "targets": window[1:]}
        while True:
            time.sleep(3600)


def build(records: Path, hang_switch: Path) -> grain.DataLoader:
    source = grain.sources.ArrayRecordDataSource(str(records))
    return grain.DataLoader(
        data_source=source,
        sampler=grain.samplers.IndexSampler(len(source), shuffle=True, seed=0),
        operations=[Decode(hang_switch), grain.transforms.Batch(BATCH_SIZE)],
        worker_count=2,
    )
