import json
from typing import Any

import grain
from absl import flags

from resilient_loader.errors import ConfigError
from resilient_loader.pipelines.plan.workers import enter_worker
from resilient_loader.pipelines.self_test import samples, shapes, streams
from resilient_loader.pipelines.sources import places


class _Hides(grain.IterDataset):  # type: ignore[misc]
    def __iter__(self) -> Any:
        return samples.prefetched().__iter__()


def main() -> None:
    flags.FLAGS.mark_as_parsed()
    places.INTERVAL_RECORDS = 5  # so that a few batches pass several entry points
    shapes.check_names()
    shapes.check_shapes()
    indexed, streaming = (
        {name: streams.plain(build()) for name, build in builders.items()}
        for builders in (samples.PIPELINES, samples.STREAMS)
    )
    enter_worker(0, 1)
    streams.check_streams(indexed, fast=False)
    streams.check_bookmarks(streaming, fast=False)
    shapes.expect_error("an mp_prefetch within a worker", ConfigError, _Hides())
    problem = ""
    try:
        streams.check_streams(indexed, fast=True)
        streams.check_bookmarks(streaming, fast=True)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    print(json.dumps(problem))


if __name__ == "__main__":
    main()
