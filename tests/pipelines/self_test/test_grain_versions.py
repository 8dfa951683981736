"""A grain that was not tested is tried first. Each here is an altered copy of the installed one."""

import re
import shutil
from pathlib import Path

import grain
import pytest
from support.helpers import run_script

SCRIPT = """
    import grain
    from resilient_loader import ConfigError, ResilientLoader

    dataset = grain.MapDataset.range(20).shuffle(seed=0).repeat(3).to_iter_dataset().batch(6)
    try:
        ResilientLoader(dataset)
        ours = [batch.tolist() for batch in ResilientLoader(dataset)]
    except ConfigError as error:
        print(error)
    else:
        print(ours == [batch.tolist() for batch in dataset])
"""


def run_with_grain(directory, pattern="", replacement="", first=""):
    copy = directory / "grain"
    shutil.copytree(Path(grain.__file__).parent, copy)  # with its bytecode, for the files that stay
    with (copy / "__init__.py").open("a") as file:
        file.write('\n__version__ = "0.9.9"\n')
    changes = 0
    for path in copy.rglob("*.py") if pattern else ():
        text, count = re.subn(pattern, replacement, path.read_text())
        if count:
            path.write_text(text)
        changes += count
    assert changes or not pattern
    return run_script(directory, f"    {first}{SCRIPT}")


@pytest.mark.slow
@pytest.mark.parametrize("own_module", ["helpers", "datasets"])
def test_a_grain_that_behaves_alike_is_used_with_one_line_in_the_log(tmp_path, own_module):
    (tmp_path / f"{own_module}.py").write_text("")
    done = run_with_grain(tmp_path)
    assert done.stdout == "True\n"
    (line,) = done.stderr.splitlines()
    assert line.endswith("grain 0.9.9 is untested, so a self-test was run: it passed.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "replacement", "sign"),
    [
        (r"\(self._seed \+ epoch\) % 2", "(self._seed + 3 * epoch) % 2", ""),
        (r"\b_wrap_around\b", "_renamed", "a slice"),
        (r"np.argmax\(scores\)", "len(scores) - 1 - np.argmax(scores[::-1])", "best fit"),
        (r"= self._config.bos_token_id\n", "+= self._config.bos_token_id\n", "concat-then-split"),
        (
            r"index % self._parent_length\n",
            "-index % self._parent_length\n",
            "drop_remainder=False",
        ),
    ],
    ids=["shuffle", "slice", "best fit", "concat-then-split", "repeat"],
)
def test_the_fast_path_is_turned_off_if_only_that_differs(tmp_path, pattern, replacement, sign):
    done = run_with_grain(tmp_path, pattern, replacement)
    assert done.stdout == "True\n"
    assert re.search(f"the fast path is off.*{sign}", done.stderr)


@pytest.mark.slow
def test_a_grain_whose_stage_differs_from_its_node_is_refused(tmp_path):
    short_batch = r"(    if not values:\n      raise StopIteration\n)"
    doubled = r"\1    values *= 1 + (len(values) < self._batch_size)\n"
    message = run_with_grain(tmp_path, short_batch, doubled).stdout
    assert re.search("grain 0.9.9 is not supported: .*drop_remainder=False", message)


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("name", "sign"),
    [
        ("_mp_context", "workers of mp_prefetch"),
        ("_seed", "facts of a dataset"),
        ("_transform", "no attribute '_transform'"),
        ("_cur_batch", "grain has _cur_batch"),
        ("_LazyWorkerSliceIterDataset", "AttributeError"),
    ],
)
def test_a_renamed_private_name_is_refused_loudly(tmp_path, name, sign):
    message = run_with_grain(tmp_path, rf"\b{name}\b", "_renamed").stdout
    assert re.search(rf"grain 0.9.9 is not supported: .*{sign}.*Install 0.2.18 or 0.2.19", message)


@pytest.mark.slow
def test_a_seed_that_only_one_stage_renames_is_refused_loudly(tmp_path):
    window = r"(?s)class WindowShuffleMapDataset.*"
    done = run_with_grain(tmp_path, window, lambda text: re.sub(r"\b_seed\b", "_renamed", text[0]))
    assert "grain 0.9.9 is not supported" in done.stdout
    assert "a window shuffle's seed" in done.stdout


@pytest.mark.slow
def test_the_self_test_imports_nothing_from_the_working_directory(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "grain.py").write_text("raise SystemExit('the wrong grain')")
    done = run_with_grain(tmp_path, first=f"import os; os.chdir({str(elsewhere)!r})")
    assert done.stdout == "True\n"
    assert "a self-test was run: it passed" in done.stderr
