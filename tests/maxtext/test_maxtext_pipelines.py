"""MaxText's own pipelines and checkpoints, with and without the hooks, and with no model."""

import collections
import contextlib
import inspect
import json
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import jax
import maxtext.version
import numpy as np
import pytest
from maxtext.common import checkpointing, data_loader, grain_utility, metric_logger, snapshotting
from maxtext.configs import pyconfig
from maxtext.input_pipeline import input_pipeline_interface as interface
from maxtext.input_pipeline import multihost_dataloading
from maxtext.utils import maxtext_utils, rampup_batch
from support.helpers import wait_for

from resilient_loader import ConfigError, Recovery, StateError
from resilient_loader.maxtext import _coverage, install

pytestmark = [
    pytest.mark.keeps_sockets,
    pytest.mark.xdist_group("pipelines"),
    pytest.mark.filterwarnings("ignore:Pydantic serializer warnings"),
]

PATCHED = (
    checkpointing,
    data_loader.DataLoader,
    data_loader.RampUpDataLoader,
    interface,
    metric_logger.MetricLogger,
    multihost_dataloading,
    multihost_dataloading.MultiHostDataLoadIterator,
)


def functions():
    return {(o, name): f for o in PATCHED for name, f in vars(o).items() if inspect.isfunction(f)}


@contextlib.contextmanager
def installed(**options):
    before = functions()
    install(**options)
    try:
        yield
    finally:
        for (owner, name), function in before.items():
            setattr(owner, name, function)


class Trainer:
    """The calls that MaxText's training loop makes for its data and its checkpoints."""

    def __init__(self, config):
        self.config = config
        self.iterator, _ = interface.create_data_iterator(config, mesh_of(config))
        self.manager = checkpointing.create_orbax_checkpoint_manager(
            config.checkpoint_dir, enable_checkpointing=True, use_async=False, save_interval_steps=1
        )
        self.state = {"weights": jax.numpy.zeros(2)}
        self.ramp = rampup_batch.create_rampup_manager(config, self.manager)
        self.loader = data_loader.create_dataloader(
            config, mesh_of(config), self.iterator, None, self.ramp
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for iterator in self.iterator if isinstance(self.iterator, list) else [self.iterator]:
            iterator.close()
        self.manager.close()

    def take(self, count):
        batches = [self.loader.load_next_batch(rampup_manager=self.ramp) for _ in range(count)]
        return [{key: np.asarray(x).tolist() for key, x in batch.items()} for batch in batches]

    def save(self, step):
        assert checkpointing.save_checkpoint(
            self.manager, step, self.state, self.config, self.iterator
        )

    def save_weights_alone(self, step):
        """As emergency checkpoints do, and plain MaxText's for `hf`."""
        assert checkpointing.save_checkpoint(self.manager, step, self.state)

    def start_afresh(self):
        checkpointing.load_state_if_possible(None, self.iterator, "", "", 1, self.state)

    def restore(self, trains_with=None):
        full_state = self.config.load_full_state_path
        restored, _ = checkpointing.load_state_if_possible(
            *(self.manager, self.iterator, "", full_state, 1, self.state),
            dataset_type=self.config.dataset_type,
            expansion_factor_real_data=self.config.expansion_factor_real_data,
            maxtext_config=trains_with or self.config,
        )
        assert restored is not None

    def stats(self):
        return self.iterator.dataloader.batches.stats()


def mesh_of(config):
    return maxtext_utils.get_mesh_from_config(config)


@pytest.fixture(scope="module")
def base_config(corpus):
    settings = corpus.grain(eval_interval=-1, grain_worker_count=0, jax_cache_dir="")
    return pyconfig.initialize(["train.py", *corpus.arguments(corpus.folder, settings)])


@pytest.fixture
def configure(base_config, tmp_path):
    return lambda **keys: base_config.replace(**{"checkpoint_dir": f"{tmp_path}/run", **keys})


@pytest.fixture
def warnings(caplog):
    """But for that of slow imports, which depends on the machine."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "resilient_loader"
        and record.levelno == logging.WARNING
        and "Its imports took" not in record.getMessage()
    ]


ELASTIC = {"grain_use_elastic_iterator": True, "packing": False}
PADDED = {**ELASTIC, "logical_global_batch_size_to_load": 5}
PIPELINES = {
    "arrayrecord": lambda corpus: corpus.grain(),
    "parquet": lambda corpus: corpus.grain("parquet"),
    "parquet with a worker": lambda corpus: corpus.grain("parquet", grain_worker_count=1),
    "mixture": lambda corpus: {"grain_train_mixture_config_path": f"{corpus.folder}/mixture.json"},
    "elastic": lambda corpus: ELASTIC,
    "padded elastic": lambda corpus: PADDED,
}


@pytest.mark.parametrize("name", PIPELINES)
def test_batches_equal_plain_maxtexts_and_checkpoints_cross_both_ways(
    name, corpus, configure, warnings
):
    config = configure(**PIPELINES[name](corpus))
    with Trainer(config) as plain:
        expected = plain.take(4)
        plain.save(3)
        expected += plain.take(24)

    with installed(recovery=Recovery(on_divergence="raise")), Trainer(config) as ours:
        ours.start_afresh()
        assert ours.take(2) == expected[:2]
        ours.restore()
        assert ours.take(2) == expected[4:6]
        os.kill(ours.stats().workers[0].pid, signal.SIGKILL)
        assert ours.take(18) == expected[6:24]
        assert ours.stats().restarts == 1
        ours.save(23)
        ours.take(1)
        ours.restore()
        assert ours.take(4) == expected[24:]
    assert not [message for message in warnings() if "no data state" in message]

    with Trainer(config) as plain:
        plain.restore()
        assert plain.take(4) == expected[24:]


def test_map_workers_leave_maxtexts_batches_as_they_are(corpus, configure):
    config = configure(**PIPELINES["arrayrecord"](corpus))
    with Trainer(config) as plain:
        expected = plain.take(40)
    with installed(map_workers=1), Trainer(config) as ours:
        ours.start_afresh()
        assert ours.take(1) == expected[:1]
        wait_for(lambda: ours.stats().map_workers)
        assert ours.take(39) == expected[1:]
        flat = ours.stats().as_dict()
    assert 0 < flat["packing_efficiency"] <= 1


def test_a_mixture_gains_a_source_and_other_weights_at_a_restart(
    corpus, configure, tmp_path, warnings
):
    def mixture(**weights):
        files = {"old": "train-00", "rare": "eval-00", "new": "train-01"}
        sources = {
            name: {"path": f"{corpus.folder}/{files[name]}.arrayrecord", "weight": weight}
            for name, weight in weights.items()
        }
        (path := tmp_path / f"{len(weights)}.json").write_text(json.dumps(sources))
        return configure(grain_train_mixture_config_path=str(path))

    def counts(trainer):
        return collections.Counter({one.name: one.records for one in trainer.stats().sources})

    with installed(), Trainer(mixture(old=1, rare=1)) as first:
        first.start_afresh()
        first.take(4)
        first.save(3)
        before = counts(first)
    recovery, config = Recovery(on_divergence="raise"), mixture(old=1, rare=1, new=6)
    with installed(allow_changed_pipeline=True, recovery=recovery), Trainer(config) as second:
        second.restore()
        assert counts(second) == before
        second.take(2)
        second.save(5)
        expected = second.take(8)
        gained = counts(second) - before
    assert gained["new"] / gained.total() == pytest.approx(0.75, abs=0.03)
    with installed(recovery=recovery), Trainer(config) as third:
        third.restore()
        assert third.take(8) == expected
    assert len([message for message in warnings() if "'new' is added" in message]) == 1


def test_the_padded_iterator_resumes_from_a_snapshot_between_two_of_its_batches(configure):
    def resumed(trainer):
        elastic = snapshotting._elastic_iterator(trainer.iterator)
        elastic.set_state({"global_next_index": 61})
        return trainer.take(3), elastic.get_state()

    with Trainer(configure(**PADDED)) as plain:
        expected = resumed(plain)
    with installed(), Trainer(configure(**PADDED, grain_worker_count=2)) as ours:
        assert resumed(ours) == expected
    batches, state = expected
    assert state == {"global_next_index": 61 + 3 * 5}
    assert [any(row) for row in batches[0]["inputs"]] == [True] * 5 + [False]


EMERGENCY = {"enable_emergency_checkpoint": True}
# Steps of 2, 2, 2, 4 and 4 rows are cut from batches of 6, and the third batch's rest is dropped.
RAMP_UP = {
    "enable_rampup_batch_size": True,
    "per_device_batch_size_start": 1,
    "per_device_batch_size_increment": 1,
    "global_rampup_samples": 12,
}
MAY_RESIZE = {**ELASTIC, "elastic_enabled": True, "elastic_min_slice_count": 1}


@pytest.mark.parametrize(
    ("keys", "step"),
    [
        *[(RAMP_UP, step) for step in (0, 3, 4, 6)],
        ({"reuse_example_batch": 1}, 3),
        ({"use_tunix_gradient_accumulation": True, "gradient_accumulation_steps": 3}, 3),
        ({**MAY_RESIZE, "elastic_min_slice_count": -1}, 3),
        ({**MAY_RESIZE, **PADDED, "elastic_global_batch_size_mode": "constant_padded"}, 3),
    ],
)
def test_a_restart_without_data_state_goes_on_as_if_never_stopped(keys, step, configure):
    config = configure(**keys)
    with Trainer(config) as plain:
        expected = plain.take(10)
        plain.save_weights_alone(step)
    if keys is RAMP_UP:
        assert [len(batch["inputs"]) for batch in expected[:6]] == [2, 2, 2, 4, 4, 6]
    with installed(), Trainer(config) as ours:
        ours.restore()
        assert ours.take(9 - step) == expected[step + 1 :]


def answer(stop, text):
    """Do what the error says."""
    Path(re.search(r"into (\S+), and run", str(stop.value))[1]).write_text(text)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (MAY_RESIZE, "elastic_enabled"),
        ({"expansion_factor_real_data": 0.5}, "expansion_factor_real_data"),
        ({"load_full_state_path": "/where/the/run/began"}, "load_full_state_path"),
    ],
)
def test_an_unknown_position_is_announced_and_stops_a_restart_until_it_is_given(
    keys, cause, configure, warnings
):
    config = configure(**keys, **EMERGENCY)
    with Trainer(config) as plain:
        expected = plain.take(8)
        plain.save_weights_alone(3)
    with installed(), Trainer(config) as ours:
        [notice] = warnings()
        assert "will STOP" in notice and cause in notice
        with pytest.raises(StateError, match=cause) as stop:
            ours.restore()
        answer(stop, "4\n")
        ours.restore()
        assert ours.take(4) == expected[4:]


def test_an_answer_must_be_a_count_and_serves_only_its_own_step(configure):
    with installed(), Trainer(configure()) as ours:
        ours.save_weights_alone(3)
        with pytest.raises(StateError, match="another config") as stop:
            ours.restore(trains_with=configure())
        answer(stop, "-1")
        with pytest.raises(StateError, match="must hold a number"):
            ours.restore(trains_with=configure())
        answer(stop, "4")
        ours.save_weights_alone(5)
        with pytest.raises(StateError, match="step 5 gives no position"):
            ours.restore(trains_with=configure())


@pytest.mark.parametrize("count", [0, 4])
def test_another_runs_full_state_stops_the_job_until_the_position_is_given(
    count, configure, tmp_path
):
    with Trainer(configure(checkpoint_dir=f"{tmp_path}/other")) as plain:
        expected = plain.take(6)
        plain.save_weights_alone(3)
    config = configure(load_full_state_path=f"{tmp_path}/other/3/items")
    with installed(), Trainer(config) as ours:
        with pytest.raises(StateError, match="load_full_state_path") as stop:
            ours.restore()
        answer(stop, str(count))
        ours.restore()
        assert ours.take(1) == [expected[count]]
        ours.save(4)
    with installed(), Trainer(config) as ours:
        ours.restore()
        assert ours.take(1) == [expected[count + 1]]


def test_an_elastic_hf_run_saves_its_position_unless_it_may_resize(corpus, configure, warnings):
    may_resize = configure(**corpus.hf(elastic_enabled=True, elastic_min_slice_count=1))
    assert re.search("NOT saved.*will STOP", _coverage.notice(may_resize, all_hosts_load=True))

    config = configure(**corpus.hf(elastic_enabled=True))
    with Trainer(config) as plain:
        expected = plain.take(4)
    with installed(), Trainer(config) as ours:
        ours.start_afresh()
        ours.take(2)
        ours.save(1)
        ours.take(1)
        ours.restore()
        assert ours.take(2) == expected[2:]
    assert not warnings()


def test_an_hf_checkpoint_of_another_host_count_is_refused(corpus, configure):
    with installed(), Trainer(configure(**corpus.hf())) as ours:
        ours.save(3)
        [file] = (ours.manager.directory / "3" / "iter").glob("process_*.json")
        file.copy(file.with_name("process_1-of-2.json"))
        file.rename(file.with_name("process_0-of-2.json"))
        with pytest.raises(StateError, match="2 hosts"):
            ours.restore()


def test_emergency_checkpoints_get_one_message_and_a_restart_skips_to_its_step(configure, warnings):
    config = configure(**EMERGENCY)
    with Trainer(config) as plain:
        expected = plain.take(5)
        plain.save_weights_alone(2)
    with installed(), Trainer(config) as ours:
        [message] = warnings()
        ours.restore()
        assert ours.take(2) == expected[3:]
    assert "NOT saved: emergency" in message and "skips to its step" in message


def test_a_trainer_with_checkpoints_of_its_own_is_told_so_once(configure, warnings):
    with installed(), Trainer(configure()) as ours:
        ours.take(2)
    [message] = warnings()
    assert "checkpoints of its own" in message and "will STOP" in message


def test_a_trainer_with_checkpoints_of_its_own_stops_until_the_position_is_given(configure):
    with Trainer(configure()) as plain:
        expected = plain.take(6)
        plain.save_weights_alone(2)
    with installed(), Trainer(configure()) as ours:
        with pytest.raises(StateError, match="checkpoints of its own") as stop:
            ours.take(1)
        answer(stop, "4")
        assert ours.take(2) == expected[4:]


def test_a_trainer_that_restores_the_position_itself_is_left_alone(configure, warnings):
    with Trainer(configure()) as plain:
        plain.take(3)
        plain.save(2)
        expected = plain.take(2)
    with installed(), Trainer(configure()) as ours:
        position = grain_utility.GrainCheckpointable(ours.iterator.local_iterator)
        ours.manager.load_checkpointables(2, {"iter": position})  # as distillation does
        assert ours.take(2) == expected
    assert not warnings()


@pytest.mark.parametrize(
    ("keys", "reason", "stops"),
    [
        ({"dataset_type": "tfds"}, "dataset_type=tfds", True),
        ({"colocated_python_data_input": True}, "Pathways", False),
        ({"dataset_type": "hf"}, "list_iterator", True),
    ],
)
def test_input_that_is_not_covered_gets_one_message_and_never_starts_again(
    keys, reason, stops, configure, warnings
):
    config, theirs = configure(**keys), iter([])
    with Trainer(configure()) as plain, installed():
        for is_training in (True, False):
            created = interface.create_process_specific_iterator(
                config, mesh_of(config), [0], lambda *_: theirs, is_training
            )
            assert created is theirs
        arguments = (plain.manager, theirs, "", "", 1, plain.state)
        assert checkpointing.load_state_if_possible(*arguments) == (None, None)
        plain.save_weights_alone(3)
        with pytest.raises(StateError, match=reason) if stops else contextlib.nullcontext():
            checkpointing.load_state_if_possible(*arguments)
    [message] = warnings()
    assert "NOT protected" in message and reason in message
    assert ("will STOP" in message) == stops


def test_an_hf_evaluation_without_a_worker_is_announced_to_differ(corpus, configure):
    def notice(workers):
        config = configure(**corpus.hf(eval_interval=5, grain_worker_count=workers))
        return _coverage.notice(config, all_hosts_load=True)

    assert "evaluation losses differ" in notice(workers=0)
    assert notice(workers=1) is None


def test_installing_after_the_pipeline_was_built_is_refused(configure):
    with Trainer(configure()) as early, installed(), pytest.raises(ConfigError, match="before"):
        early.restore()


def test_installing_twice_is_refused():
    with installed(), pytest.raises(ConfigError, match="already"):
        install()


@pytest.mark.parametrize("change", ["renamed", "given another signature"])
def test_an_unexpected_maxtext_is_refused_with_nothing_installed(change, monkeypatch):
    if change == "renamed":
        monkeypatch.delattr(checkpointing, "load_state_if_possible")
    else:
        monkeypatch.setattr(checkpointing, "load_state_if_possible", lambda manager: None)
    before = functions()
    with pytest.raises(ConfigError, match=r"load_state_if_possible.*tested: 0\.2\.7"):
        install()
    assert functions() == before


def test_an_untested_version_with_the_same_functions_gets_a_warning(monkeypatch, warnings):
    monkeypatch.setattr(maxtext.version, "__version__", "0.3.0")
    with installed():
        [message] = warnings()
    assert "0.3.0" in message and "0.2.7" in message


def test_the_command_fails_with_one_line_for_a_bad_option():
    command = [sys.executable, "-m", "resilient_loader.maxtext", "--loader.workers=2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("resilient_loader: the option workers does not apply")
    assert "set grain_worker_count" in result.stderr
