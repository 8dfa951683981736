"""Several hosts, as real `jax.distributed` processes. The scenarios are in `support/multihost`."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.devices import reference, with_workers
from support.multihost import eight as multihost_eight
from support.multihost import four as multihost_four
from support.multihost import moved as multihost_moved
from support.multihost import two as multihost_two
from support.multihost.group import Group, scenario_names

from resilient_loader import ResilientLoader

# A group must be started once only, also when the tests are spread over processes.
pytestmark = pytest.mark.xdist_group("multihost")


def _run(directory, module, hosts, devices):
    return Group(directory, module.__name__, hosts, devices, scenario_names(module)).finish()


def _checked(module):
    return [name for name in scenario_names(module) if not name.startswith("exit_")]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return _run(tmp_path_factory.mktemp("two"), multihost_two, 2, 2)


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    group = _run(tmp_path_factory.mktemp("four"), multihost_four, 4, 1)
    group.ended = time.time()
    return group


@pytest.fixture(scope="module")
def moved(tmp_path_factory, four):
    directory = tmp_path_factory.mktemp("moved")
    shutil.copy(four.directory / "checkpoint", directory)
    return _run(directory, multihost_moved, 2, 2)


def test_two_hosts_join_their_rows_and_fail_end_and_restore_together(tmp_path):
    """A sample of the scenarios below."""
    names = [
        "a_fixed_shard_count_gives_one_stream_on_every_mesh",
        "an_error_on_one_host_is_raised_by_all_at_the_same_step",
        "all_hosts_stop_when_the_first_runs_out_and_log_it",
        "a_merged_state_restores_where_a_hosts_own_cannot",
        "training_is_unchanged_by_killed_workers_and_a_killed_supervisor",
    ]
    group = Group(tmp_path, multihost_two.__name__, 2, 2, names).finish()
    for name in names:
        group.check(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", _checked(multihost_two))
def test_on_two_hosts(two, name):
    two.check(name)


@pytest.mark.slow
def test_hosts_that_exit_with_busy_iterators_exit_cleanly(two):
    for host, process in enumerate(two.processes):
        assert two.log(host).endswith("The script ends here.\n")
        assert process.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", _checked(multihost_four))
def test_on_four_hosts(four, name):
    four.check(name)


@pytest.mark.slow
def test_all_hosts_exit_at_the_same_step_after_a_data_error_on_one(four):
    for host, process in enumerate(four.processes):
        log, steps = four.log(host), four.directory / f"steps_{host}"
        assert process.returncode == 1, log
        assert steps.read_text() == "4"
        assert "no such label" in log
        assert ("HostError: host 1 failed at batch 4: KeyError" in log) == (host != 1)
        # Below the timeouts of this library and of JAX, so none of them ended the wait.
        assert four.ended - steps.stat().st_mtime < 50


@pytest.mark.slow
def test_a_checkpoint_moves_from_four_hosts_to_two_and_then_to_one(moved):
    moved.check("a_checkpoint_of_four_hosts_goes_on_on_two")
    factory = multihost_four.CHECKPOINTED
    with iter(ResilientLoader(with_workers(factory))) as batches:
        batches.set_state((moved.directory / "moved").read_bytes())
        np.testing.assert_equal(list(batches), reference(factory, 4)[60:])


@pytest.mark.slow
def test_a_checkpoint_moves_from_four_hosts_to_eight(four, tmp_path):
    shutil.copy(four.directory / "checkpoint", tmp_path)
    _run(tmp_path, multihost_eight, 8, 1).check("a_checkpoint_of_four_hosts_goes_on_on_eight")


@pytest.mark.slow
def test_jax_may_be_shut_down_before_an_iterator_is_closed(moved):
    moved.check("exit_by_shutting_jax_down_under_a_live_iterator")
    for host, process in enumerate(moved.processes):
        assert process.returncode == 0, moved.log(host)
        assert "Traceback" not in moved.log(host)


@pytest.mark.slow
def test_the_example_runs():
    example = Path(__file__).parents[2] / "examples" / "multihost.py"
    result = subprocess.run([sys.executable, example], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("1 restart") == 1
    assert result.stdout.count("evaluated 101 records") == 2
