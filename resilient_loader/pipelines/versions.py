"""Decides whether this grain can be trusted. It imports none of grain's private names."""

import functools
import json
import logging
import os
import subprocess
import sys

import grain

from resilient_loader.errors import ConfigError
from resilient_loader.system import processes

TESTED_VERSIONS = ("0.2.18", "0.2.19")

_logger = logging.getLogger("resilient_loader")
_SECONDS = 600


def fast_path_works() -> bool:
    """Whether the fast path suits this grain. Raises `ConfigError` if nothing does."""
    if grain.__version__ in TESTED_VERSIONS or processes.is_ours:
        return True
    problems = _self_test()
    if problems["core"]:
        raise ConfigError(
            f"grain {grain.__version__} is not supported: {problems['core']}. Install "
            f"{' or '.join(TESTED_VERSIONS)}, which this library is tested against"
        )
    return not problems["fast"]


@functools.cache
def _self_test() -> dict[str, str]:
    """What differs from plain grain, in the core and in the fast path; "" if nothing does."""
    command = [sys.executable, "-P", "-m", "resilient_loader.pipelines.self_test"]
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return {"core": f"the self-test took over {_SECONDS} s"}
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        return {"core": f"the self-test against plain grain failed ({last_line})"}
    problems: dict[str, str] = {"core": "", "fast": json.loads(done.stdout.splitlines()[-1])}
    outcome = (
        f"the fast path is off, since it differs ({problems['fast']})"
        if problems["fast"]
        else "it passed"
    )
    _logger.warning(f"grain {grain.__version__} is untested, so a self-test was run: {outcome}.")
    return problems
