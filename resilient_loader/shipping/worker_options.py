"""What a worker is told before it loads any of the user's code."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from resilient_loader.options import Recovery


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """`always_probe` is for the commands, which report what kind of source a pipeline has."""

    recovery: Recovery
    fast_path: bool
    always_probe: bool
    ray_options: Mapping[str, Any] | None = None
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
