"""MaxText's own pipelines and checkpoints, with and without the hooks, and with no model."""

import contextlib
import inspect
import logging
import os
import signal
import subprocess
import sys

import jax
import maxtext.version
import numpy as np
import pytest
from maxtext.common import checkpointing, data_loader, metric_logger, snapshotting
from maxtext.configs import pyconfig
from maxtext.input_pipeline import input_pipeline_interface as interface
from maxtext.input_pipeline import multihost_dataloading
from maxtext.utils import maxtext_utils

from resilient_loader import ConfigError, Recovery, StateError
from resilient_loader.maxtext import _coverage, _options, install

pytestmark = [
    pytest.mark.keeps_sockets,
    pytest.mark.filterwarnings("ignore:Pydantic serializer warnings"),
]

PATCHED = (
    checkpointing,
    data_loader.DataLoader,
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

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.iterator.close()
        self.manager.close()

    def take(self, count):
        batches = [next(self.iterator) for _ in range(count)]
        return [{key: np.asarray(x).tolist() for key, x in batch.items()} for batch in batches]

    def save(self, step):
        assert checkpointing.save_checkpoint(
            self.manager, step, self.state, self.config, self.iterator
        )

    def restore(self):
        restored, _ = checkpointing.load_state_if_possible(
            *(self.manager, self.iterator, "", "", 1, self.state),
            dataset_type=self.config.dataset_type,
            expansion_factor_real_data=self.config.expansion_factor_real_data,
            maxtext_config=self.config,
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
    return lambda **keys: base_config.replace(checkpoint_dir=f"{tmp_path}/checkpoints", **keys)


@pytest.fixture
def warnings(caplog):
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "resilient_loader" and record.levelno == logging.WARNING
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


def test_a_checkpoint_without_data_state_warns_if_steps_are_not_batches(configure, warnings):
    config = configure(enable_rampup_batch_size=True)
    with Trainer(config) as plain:
        first = plain.take(1)
        checkpointing.save_checkpoint(plain.manager, 7, plain.state)
    with installed(), Trainer(config) as ours:
        ours.restore()
        assert ours.take(1) == first
    [message] = warnings()
    assert "THE DATA STARTS AGAIN" in message and "enable_rampup_batch_size" in message


def test_an_hf_checkpoint_of_another_host_count_is_refused(corpus, configure):
    with installed(), Trainer(configure(**corpus.hf())) as ours:
        ours.save(3)
        [file] = (ours.manager.directory / "3" / "iter").glob("process_*.json")
        file.copy(file.with_name("process_1-of-2.json"))
        file.rename(file.with_name("process_0-of-2.json"))
        with pytest.raises(StateError, match="2 hosts"):
            ours.restore()


def test_emergency_checkpoints_get_one_message_and_a_restart_skips_to_its_step(configure, warnings):
    config = configure(enable_emergency_checkpoint=True)
    with Trainer(config) as plain:
        expected = plain.take(5)
        checkpointing.save_checkpoint(plain.manager, 2, plain.state)  # as they do: weights alone
    with installed(), Trainer(config) as ours:
        [message] = warnings()
        ours.restore()
        assert ours.take(2) == expected[3:]
    assert "NOT saved: emergency" in message and "skips to its step" in message


def test_a_trainer_with_checkpoints_of_its_own_is_told_so_once(configure, warnings):
    with installed(), Trainer(configure()) as ours:
        ours.take(2)
    [message] = warnings()
    assert "checkpoints of its own" in message


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"dataset_type": "tfds"}, "dataset_type=tfds"),
        ({"colocated_python_data_input": True}, "Pathways"),
        ({"dataset_type": "hf"}, "list_iterator"),
    ],
)
def test_input_that_is_not_covered_is_left_alone_with_one_message(
    keys, reason, configure, warnings
):
    config, theirs = configure(**keys), iter([])
    with installed():
        for is_training in (True, False):
            created = interface.create_process_specific_iterator(
                config, mesh_of(config), [0], lambda *_: theirs, is_training
            )
            assert created is theirs
    [message] = warnings()
    assert "NOT protected" in message and reason in message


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


@pytest.mark.parametrize(
    ("dataset_type", "recovery", "seconds"),
    [("hf", Recovery(), 1500), ("hf", Recovery(stall_timeout=9), 9), ("grain", Recovery(), 300)],
)
def test_the_stall_timeout_of_hf_outlasts_a_rate_limit(dataset_type, recovery, seconds):
    options = _options.for_dataset({"recovery": recovery}, dataset_type)
    assert options["recovery"].stall_timeout == seconds


def test_the_command_parts_our_options_from_maxtexts_keys():
    ours = ["--loader.max_attempts=7", "--loader.fast_path=False", '--loader.preload=["a"]']
    theirs = ["base.yml", "fast_path=true", "--verbosity=1"]
    options, rest = _options.from_command_line([theirs[0], *ours, *theirs[1:]])
    assert options == {"recovery": Recovery(max_attempts=7), "fast_path": False, "preload": ["a"]}
    assert rest == theirs


@pytest.mark.parametrize(
    ("argument", "advice"),
    [
        ("--loader.workers=2", "set grain_worker_count"),
        ("--loader.stall=2", "the options are .*stall_timeout"),
        ("--loader.max_attempts", "needs a value"),
        ("--loader.max_attempts=many", "must be an integer"),
        ("--loader.on_event=print", "give it to install"),
    ],
)
def test_a_bad_option_is_refused_with_its_fix(argument, advice):
    with pytest.raises(ConfigError, match=advice):
        _options.from_command_line([argument])


def test_the_command_fails_with_one_line_for_a_bad_option():
    command = [sys.executable, "-m", "resilient_loader.maxtext", "--loader.workers=2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("resilient_loader: the option workers does not apply")
