"""A new worker runs the code that the run began with, or raises and names the module."""

import functools
import importlib
import os
import py_compile
import shutil
import signal
import sys
import time

import grain
import pytest
from support.helpers import strike, take, template_pid, wait_for, worker_pid
from support.parts import INLINE

from resilient_loader import LoaderError, Recovery, ResilientLoader

OLD = "def scale(x):\n    return x * 2\n"
NEW = "def scale(x):\n    return x * 3\n"
EDITS = {
    "edited": lambda file: file.write_text(NEW),
    "half-written": lambda file: file.write_text("def scale(x"),
    "deleted": lambda file: file.unlink(),
    "folder deleted": lambda file: shutil.rmtree(file.parent),
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Makes the module `edited.stages`, in a folder that is on the search path."""

    def write(folder="project", text=OLD):
        file = tmp_path / folder / "edited" / "stages.py"
        file.parent.mkdir(parents=True)
        file.write_text(text)
        monkeypatch.syspath_prepend(tmp_path / folder)
        return file

    yield write
    forget()


def forget():
    for name in ("edited", "edited.stages"):
        sys.modules.pop(name, None)


def stages():
    return importlib.import_module("edited.stages")


def scale(x):
    return stages().scale(x)


def mapped(function=scale):
    return grain.MapDataset.range(300).map(function).to_iter_dataset(INLINE)


def plain():
    """grain's stream, with the module left to workers afterwards."""
    try:
        return list(mapped())
    finally:
        forget()


def kill_worker(iterator):
    strike(iterator, worker_pid(iterator), signal.SIGKILL)


def kill_template_and_worker(iterator):
    strike(iterator, template_pid(iterator), signal.SIGKILL)
    kill_worker(iterator)


def kill_supervisor(iterator):
    strike(iterator, iterator.stats().supervisor_pid, signal.SIGKILL)


def begin(iterator):
    """Once its buffer is full, the worker imports nothing more."""
    batches = take(iterator, 3)
    wait_for(lambda: iterator.stats().buffer_fill == 1)
    return batches


@pytest.mark.sample("edited")
@pytest.mark.parametrize("edit", EDITS)
def test_workers_go_on_with_the_text_that_the_trainer_loaded(edit, write, warm):
    file = write()
    pipeline = mapped(stages().scale)
    expected, loader = list(pipeline), warm.loader(pipeline)
    with iter(loader) as iterator:
        batches = begin(iterator)
        EDITS[edit](file)
        kill_worker(iterator)
        assert batches + take(iterator) == expected
    assert list(loader) == expected


def test_an_edit_before_the_first_pass_and_its_bytecode_are_ignored(write, warm):
    file = write()
    expected, loader = list(mapped()), warm.loader(mapped())
    file.write_text(f"{NEW}\n")
    py_compile.compile(str(file))
    assert list(loader) == expected


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["", "FILE = open(__import__('os').devnull)\n"])
def test_a_preloaded_module_keeps_its_text_until_it_is_reloaded(setup, write):
    """With the open file, each worker is a fresh interpreter."""
    file = write(text=OLD + setup)
    expected, loader = list(mapped()), ResilientLoader(mapped(), preload=["edited.stages"])
    with iter(loader) as iterator:
        batches = begin(iterator)
        file.write_text(f"{NEW}\n")
        kill_template_and_worker(iterator)
        assert batches + take(iterator) == expected
        if setup:
            stages().FILE.close()
        importlib.reload(stages())
        assert list(loader) == list(mapped()) != expected


@pytest.mark.slow
def test_a_module_that_the_trainer_loads_between_passes_is_kept_too(write, warm):
    file = write()
    expected, loader = plain(), warm.loader(mapped())
    assert list(loader) == expected
    stages()
    with iter(loader) as iterator:
        batches = begin(iterator)
        file.write_text(NEW)
        kill_worker(iterator)
        assert batches + take(iterator) == expected


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("edit", "kill", "options"),
    [
        ("edited", kill_worker, {}),
        ("edited", kill_worker, {"recovery": Recovery(max_skipped_records=1000)}),
        ("deleted", kill_worker, {}),
        ("edited", kill_supervisor, {}),
        ("edited", kill_template_and_worker, {"preload": ["edited.stages"]}),
    ],
)
def test_a_changed_module_that_only_workers_import_is_named(edit, kill, options, write):
    file = write()
    expected, loader = plain(), ResilientLoader(mapped(), **options)
    with iter(loader) as iterator:
        batches = begin(iterator)
        EDITS[edit](file)
        with pytest.raises(LoaderError, match=r"'edited\.stages'.*since the run began.*Put it"):
            kill(iterator)
            batches.extend(iterator)
        assert batches == expected[: len(batches)]
        assert iterator.stats().restarts
        state = iterator.get_state()
    file.write_text(OLD)
    with iter(loader) as iterator:
        iterator.set_state(state)
        assert batches + take(iterator) == expected


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_a_change_between_passes_is_named(folder, write):
    file = write(folder)
    expected = plain()
    loader = ResilientLoader(mapped(stages().scale if folder == "site-packages" else scale))
    assert list(loader) == expected
    loader.close()
    file.write_text(NEW)
    with pytest.raises(LoaderError, match=r"'edited\.stages'.*since the run began"):
        list(loader)


@pytest.mark.sample("3600")
@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_file_that_is_written_again_as_it_was_has_not_changed(skew, write, warm):
    file = write("site-packages")
    expected, iterator = plain(), warm(mapped())
    batches = begin(iterator)
    file.unlink()
    file.write_text(OLD)
    os.utime(file, (time.time() + skew,) * 2)
    kill_worker(iterator)
    assert batches + take(iterator) == expected


def generate_and_scale(file, x):
    if "edited.stages" not in sys.modules:
        file.write_text(f"{OLD}# written by {os.getpid()}\n")
        importlib.invalidate_caches()
    return scale(x)


@pytest.mark.slow
def test_a_module_that_each_worker_generates_is_no_alarm(write, warm):
    file = write()
    expected = plain()
    file.unlink()
    iterator = warm(mapped(functools.partial(generate_and_scale, file)))
    batches, first_text = begin(iterator), file.read_text()
    kill_worker(iterator)
    assert batches + take(iterator) == expected
    assert file.read_text() != first_text


def is_available(_):
    return importlib.util.find_spec("edited.stages") is not None


@pytest.mark.slow
def test_a_changed_package_that_is_looked_for_but_not_imported_is_no_alarm(write, warm):
    file = write("site-packages")
    expected, iterator = list(mapped(is_available)), warm(mapped(is_available))
    batches = begin(iterator)
    file.write_text(NEW)
    kill_worker(iterator)
    assert batches + take(iterator) == expected
