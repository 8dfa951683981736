"""Running a module's scenarios in a group of `jax.distributed` processes on loopback.

A group costs seconds to start, so it runs many scenarios, one after another on every host. Each
host writes down how each ended, and the test of a scenario's name reads that.
"""

import importlib
import json
import subprocess
import sys
import time
import traceback
from pathlib import Path

import portpicker

from support.helpers import script_env

DEADLINE_SECONDS = 280


class Group:
    def __init__(self, directory, module, hosts, devices, names):
        self.directory = Path(directory)
        port = portpicker.pick_unused_port()
        self.processes = []
        for host in range(hosts):
            plan = json.dumps([str(directory), module, port, hosts, host, devices, names])
            with open(self.directory / f"log_{host}", "w") as log:
                self.processes.append(
                    subprocess.Popen(
                        [sys.executable, __file__, plan], env=script_env(), stdout=log, stderr=log
                    )
                )

    def finish(self):
        deadline = time.monotonic() + DEADLINE_SECONDS
        try:
            for process in self.processes:
                process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            pass  # The scenario that hung has no outcome, and fails with the logs.
        finally:
            for process in self.processes:
                process.kill()
                process.wait()
        return self

    def log(self, host):
        return (self.directory / f"log_{host}").read_text()

    def check(self, name):
        problems = []
        for host in range(len(self.processes)):
            path = self.directory / f"{name}.{host}"
            outcome = (
                path.read_text() if path.exists() else f"no outcome:\n{self.log(host)[-3000:]}"
            )
            if outcome != "passed":
                problems.append(f"host {host}: {outcome}")
        assert not problems, "\n".join(problems)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


class Host:
    """What a scenario is given."""

    def __init__(self, directory, index, count):
        self.directory = Path(directory)
        self.index = index
        self.count = count

    def announce(self, name, text=""):
        draft = self.directory / f"draft_{name}_{self.index}"
        draft.write_text(text)
        draft.rename(self.directory / name)

    def wait_for(self, name):
        wait_until((self.directory / name).exists)
        return (self.directory / name).read_text()

    def gather(self, name, value=None):
        """Every host's value, once all have come here."""
        self.announce(f"{name}_{self.index}", json.dumps(value))
        return [json.loads(self.wait_for(f"{name}_{host}")) for host in range(self.count)]


def _run_host(directory, module, port, hosts, index, devices, names):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if hosts > 1:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            hosts,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    jax.devices()
    scenarios, host = importlib.import_module(module), Host(directory, index, hosts)
    for name in names:
        host.gather(f"before_{name}")
        try:
            getattr(scenarios, name)(host)
            outcome = "passed"
        except BaseException:
            if name.startswith("exit_"):
                raise
            outcome = traceback.format_exc()
        host.announce(f"{name}.{index}", outcome)


def scenario_names(module):
    """The module's scenarios, in order: its functions whose one argument is `host`."""
    return [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
        and hasattr(value, "__code__")
        and value.__code__.co_varnames[: value.__code__.co_argcount] == ("host",)
    ]


if __name__ == "__main__":
    _run_host(*json.loads(sys.argv[1]))
