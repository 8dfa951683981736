"""What a worker is told before it loads any of the user's code."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from resilient_loader.options import Recovery


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """The options that workers need. `always_probe` lets the commands report a source's kind."""

    recovery: Recovery
    fast_path: bool
    always_probe: bool
    ray_options: Mapping[str, Any] | None = None
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
