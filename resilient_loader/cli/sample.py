"""The pipeline that `bench` runs when it is given none: shuffled windows of tokens."""

import grain
import numpy as np
import numpy.typing as npt

Tokens = npt.NDArray[np.int32]


class Shift(grain.transforms.Map):  # type: ignore[misc]
    def map(self, window: Tokens) -> dict[str, Tokens]:
        return {"inputs": window[:-1], "targets": window[1:]}


def tokens() -> grain.DataLoader:
    windows = np.random.default_rng(0).integers(50_000, size=(2048, 2049), dtype=np.int32)
    return grain.DataLoader(
        data_source=windows,
        sampler=grain.samplers.IndexSampler(len(windows), shuffle=True, seed=0),
        operations=[Shift(), grain.transforms.Batch(32)],
        worker_count=2,
    )
