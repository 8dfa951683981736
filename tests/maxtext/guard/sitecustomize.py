"""Makes MaxText safe on a shared machine. Every process of these tests runs it as it starts.

MaxText's clean-up kills processes that it did not start, so it is replaced as its module loads.
Addresses other than loopback are refused. With ANNOUNCE_INTERPRETERS set, it says that it has run.
"""

import importlib.machinery
import os
import sys

CLEAN_UP_WAS_REACHED = "MaxText's clean-up was reached"

_LOOPBACK = (None, "localhost", "127.0.0.1", "::1")


def _harmless_clean_up():
    print(CLEAN_UP_WAS_REACHED, file=sys.stderr)


class _Disarm:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "maxtext.input_pipeline.multihost_dataloading":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_disarm(module):
            run(module)
            if not hasattr(module, "_cleanup_orphaned_multiprocessing_processes"):
                raise RuntimeError("MaxText's clean-up has moved: disarm it before running tests")
            module._cleanup_orphaned_multiprocessing_processes = _harmless_clean_up

        spec.loader.exec_module = run_and_disarm
        return spec


def _stay_on_loopback(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in _LOOPBACK:
        raise PermissionError(f"these tests stay on loopback, and {host} is not on it")


sys.meta_path.insert(0, _Disarm)
sys.addaudithook(_stay_on_loopback)
if "ANNOUNCE_INTERPRETERS" in os.environ:
    print("a new interpreter has started", file=sys.stderr)
