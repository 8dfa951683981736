"""Map workers as actors on a Ray cluster, of which the lane's worker is a driver.

Nothing else imports Ray.
"""

import contextlib
import importlib
import mmap
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.core.map_workers import MapAnswer, MapRun
from resilient_loader.core.outages import is_retried
from resilient_loader.errors import ConfigError
from resilient_loader.events import FaultKind
from resilient_loader.replay.hidden_state import watch_global_generators
from resilient_loader.shipping import modules
from resilient_loader.system import kernel, processes
from resilient_loader.transport.exceptions import summary_of
from resilient_loader.worker import map_worker
from resilient_loader.worker.map_worker import MapWorkerLost
from resilient_loader.worker.startup import Startup

_INHERITED = ("JAX_PLATFORMS", "PYTHONHASHSEED")
_ADVICE = (
    "Its machines need resilient-loader, and the packages that the pipeline imports. Name those in "
    'ray_options={"runtime_env": {"pip": [...]}}, or give their folders as "py_modules" there'
)


def connect(
    job: p.Job, pipeline_fd: int, options: Mapping[str, Any], env: Mapping[str, str]
) -> Callable[[], "RayMapWorker"]:
    """Join the cluster, and return what starts a map worker on it."""
    # Or a cluster that is not there takes Ray many minutes to give up on.
    os.environ.setdefault("RAY_py_gcs_connect_timeout_s", "3")
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
    ray, options = importlib.import_module("ray"), dict(options)
    address, runtime_env = options.pop("address", "auto"), dict(options.pop("runtime_env", {}))
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    runtime_env["env_vars"] = {**inherited, **env, **runtime_env.get("env_vars", {})}
    try:
        ray.init(address=address, runtime_env=runtime_env, logging_level="ERROR")
    except ConnectionError as error:
        raise ConnectionError(
            f"no Ray cluster answers at {address!r} ({error}); start one, or correct the address "
            "in ray_options"
        ) from None
    finally:
        processes.outlive_signals()  # Ray has taken SIGTERM
    try:
        actors = ray.remote(_Actor).options(**{"num_cpus": 1, **options})
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Ray does not take these ray_options for an actor: {error}") from None
    pipeline = ray.put(bytes(mmap.mmap(pipeline_fd, 0, access=mmap.ACCESS_READ)))
    sent = job, pipeline, list(map(os.path.abspath, sys.path)), modules.users_code()
    return lambda: RayMapWorker(ray, actors, sent, job.options)


class RayMapWorker:
    """A lane's end of one actor. One thread uses it, and each method waits."""

    running = p.Running(None)

    def __init__(self, ray: Any, actors: Any, sent: tuple[Any, ...], options: p.SupervisorOptions):
        self._ray, self._actor, self._options = ray, actors.remote(), options
        with contextlib.ExitStack() as unless_started:
            unless_started.callback(self.close)
            if problem := self._get(self._actor.load.remote(*sent), options.startup_timeout):
                raise ConfigError(f"the Ray cluster cannot load the pipeline: {problem}. {_ADVICE}")
            unless_started.pop_all()

    def answer(self, run: MapRun) -> MapAnswer:
        return self._get(self._actor.answer.remote(run), self._options.stall_timeout)  # type: ignore[no-any-return]

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._ray.kill(self._actor)

    def _get(self, result: Any, seconds: float) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(result, timeout=min(seconds, 1e6))
        except errors.GetTimeoutError:
            raise MapWorkerLost(FaultKind.STALLED, f"did not answer in {seconds:g} s") from None
        except errors.RayError as error:
            if isinstance(error, errors.RuntimeEnvSetupError) or "ModuleNotFoundError" in str(
                error
            ):
                raise ConfigError(f"Ray cannot start a map worker: {error}. {_ADVICE}") from None
            raise MapWorkerLost(FaultKind.DIED, f"was lost on Ray ({summary_of(error)})") from None


class _Actor:
    def load(
        self, job: p.Job, pipeline: bytes, path: list[str], code: list[modules.Version]
    ) -> str:
        """Load the pipeline. Returns why it cannot, or ""."""
        processes.is_ours = True
        sys.path += [folder for folder in path if folder not in sys.path]
        modules.adopt(code)
        watch_global_generators()
        with open(fd := kernel.anonymous_file("pipeline"), "wb", closefd=False) as file:
            file.write(pipeline)
        startup = Startup(job, fd)
        try:
            self._answer = map_worker.load(job, startup, lambda _: None)
        except Exception as error:
            cause = error.__cause__ or error
            if is_retried(cause, startup.options.recovery):
                raise
            return summary_of(cause)
        return ""

    def answer(self, run: MapRun) -> MapAnswer:
        return self._answer(run)
