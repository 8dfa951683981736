"""Map workers on a real Ray cluster of several nodes."""

import importlib
import socket
import sys

import pytest
from support import ray_cluster
from support.heavy import numbers, until_elsewhere, where
from support.helpers import take, wait_for, worker_pid

from resilient_loader import ConfigError, Fault, Recovery, WorkerFailedError

pytestmark = [pytest.mark.slow, pytest.mark.cold, pytest.mark.keeps_sockets]


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster.running(nodes=2, cpus=1) as running:
        yield running


def on_ray(warm, cluster, pipeline, count, ray_options=None, **options):
    ray_options = {"address": "auto", **(ray_options or {})}
    return warm(
        pipeline, map_workers=count, ray_options=ray_options, worker_env=cluster.env, **options
    )


def test_a_node_that_is_killed_costs_no_record(warm, cluster):
    with on_ray(warm, cluster, numbers(where), 2) as iterator:
        seen, lane = until_elsewhere(iterator), worker_pid(iterator)
        wait_for(lambda: len(iterator.stats().map_workers) == 2)
        cluster.tell("kill")
        while not warm.seen(Fault):
            seen.append(next(iterator)[0])
        seen += [number for number, _ in take(iterator, 5000)] + until_elsewhere(iterator)
        cluster.tell("add")
        wait_for(lambda: len(iterator.stats().map_workers) == 2)
        assert worker_pid(iterator) == lane
    assert seen == list(range(len(seen)))
    assert "was lost on Ray" in warm.seen(Fault)[0].message
    assert "ray" not in sys.modules


def test_a_module_of_the_users_travels_and_a_missing_package_is_named(
    warm, cluster, tmp_path, monkeypatch
):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "only_here.py").write_text(
        "import sys\nif 'default_worker' in sys.argv[0] or 'ray' in sys.modules:\n"
        "    raise ModuleNotFoundError('only_here')\ndef f(n): return n\n"
    )
    (own := tmp_path / "own_code.py").write_text("def negated(n): return -n\n")
    monkeypatch.syspath_prepend(tmp_path), monkeypatch.syspath_prepend(packages)
    with on_ray(
        warm, cluster, numbers(importlib.import_module("own_code").negated, where), 1
    ) as iterator:
        own.unlink()
        seen = until_elsewhere(iterator)
        assert seen == [-n for n in range(len(seen))]
    rows = numbers(importlib.import_module("only_here").f, where)
    with (
        on_ray(warm, cluster, rows, 1) as iterator,
        pytest.raises(ConfigError, match=r"only_here.*runtime_env"),
    ):
        next(iterator)


def test_a_cluster_that_stays_away_ends_the_run_after_retry_for(warm, cluster):
    recovery = Recovery(retry_for=3)
    with on_ray(warm, cluster, numbers(where), 1, recovery=recovery) as iterator:
        seen = until_elsewhere(iterator)
        cluster.tell("kill"), cluster.tell("kill")
        with pytest.raises(WorkerFailedError, match="no map worker could be started"):
            seen.extend(number for number, _ in iterator)
    assert seen == list(range(len(seen)))


def test_an_address_with_no_cluster_is_a_clear_error_at_the_start(warm, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        options = {"address": f"127.0.0.1:{unused.getsockname()[1]}"}
        env, recovery = ray_cluster.settings(tmp_path), Recovery(max_attempts=1)
        iterator = warm(
            numbers(), map_workers=1, ray_options=options, worker_env=env, recovery=recovery
        )
        with iterator, pytest.raises(ConnectionError, match="no Ray cluster answers at '127"):
            next(iterator)
