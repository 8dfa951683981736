"""A Ray cluster of several nodes on loopback, in a process of its own.

By default Ray asks cloud metadata addresses for its provider, sends a usage report, and aims a
socket at a public address to learn its own. `settings` turns all three off.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def settings(home):
    """For the environment of every process that imports Ray."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


class Cluster:
    """`env` is for the loader's `worker_env`."""

    def __init__(self, process, env):
        self._process = process
        self.env = {**env, "RAY_ADDRESS": process.stdout.readline().strip()}

    def tell(self, command):
        """ "add" a node, or "kill" the oldest."""
        print(command, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline().strip() == "done"


@contextlib.contextmanager
def running(nodes, cpus):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # the paths of its sockets must be short
        env, pipes = settings(home), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        own = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        command = [sys.executable, "-P", __file__, str(nodes), str(cpus)]
        with subprocess.Popen(command, env=own | env, cwd=home, text=True, **pipes) as process:
            yield Cluster(process, env)


def _main(nodes, cpus):
    answers, sys.stdout = os.fdopen(os.dup(1), "w", buffering=1), sys.stderr
    os.dup2(2, 1)
    from ray import cluster_utils

    small = {"object_store_memory": 100 << 20, "plasma_directory": os.getcwd()}
    small["node_ip_address"] = "127.0.0.1"
    head = {"num_cpus": 0, "include_dashboard": False, **small}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=head)
    try:
        added = [cluster.add_node(num_cpus=cpus, **small) for _ in range(nodes)]
        print(cluster.address, file=answers)
        for command in sys.stdin:
            if command.strip() == "add":
                added.append(cluster.add_node(num_cpus=cpus, **small))
            else:
                cluster.remove_node(added.pop(0), allow_graceful=False)
            print("done", file=answers)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
