"""User code finds in a worker what it finds in one of grain's."""

import multiprocessing
import pdb

import grain
import jax
import numpy as np
import pytest
from support.helpers import assert_same, plain_stream, run_script
from support.parts import INLINE, prefetched

from resilient_loader import ConfigError, Recovery, ResilientLoader


def mapped(function):
    return grain.MapDataset.range(2).to_iter_dataset(INLINE).map(function)


def is_a_child(_):
    name, parent = multiprocessing.current_process().name, multiprocessing.parent_process()
    return name != "MainProcess", parent is not None and parent.is_alive()


def test_a_worker_is_not_the_main_process(warm):
    pipeline = prefetched(mapped(is_a_child))
    assert list(warm(pipeline)) == plain_stream(pipeline)[0] == [(True, True)] * 2


@pytest.mark.slow
def test_code_for_the_main_process_runs_once_also_under_preload(tmp_path):
    guarded = "if multiprocessing.current_process().name == 'MainProcess': print('main')"
    (tmp_path / "own.py").write_text(f"import multiprocessing\n{guarded}")
    script = f"""
        import multiprocessing, grain, resilient_loader
        {guarded}
        if __name__ == "__main__":
            rows = grain.MapDataset.range(2).to_iter_dataset()
            workers = rows.mp_prefetch(grain.MultiprocessingOptions(2))
            print(*resilient_loader.ResilientLoader(workers, preload=["own"]))
    """
    assert run_script(tmp_path, script).stdout.split() == ["main", "0", "1"]


def flipped(number):
    return np.asarray(jax.numpy.flip(np.arange(3) + number))


def test_the_trainers_transfer_guard_stays_in_the_trainer(warm):
    expected = list(mapped(flipped))
    with jax.transfer_guard("disallow"):
        batches = warm(mapped(flipped))
    assert_same(list(batches), expected)


@pytest.mark.parametrize("stop", [lambda _: breakpoint(), lambda _: pdb.set_trace() or abs(0)])
def test_a_breakpoint_says_how_to_debug_and_is_no_bad_record(stop):
    loader = ResilientLoader(mapped(stop), recovery=Recovery(max_skipped_records=9))
    with pytest.raises(ConfigError, match=r"breakpoint.*iterate the pipeline itself"):
        list(loader)
