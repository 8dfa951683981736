"""The rules of the package's layout that import-linter cannot see."""

import ast
import collections
import re
from pathlib import Path

import grain
import pytest

import resilient_loader

PACKAGE = Path(resilient_loader.__file__).parent
LINUX = r"/proc\b|/sys/|\b(eventfd|memfd_create|pidfd_open|pipe2|waitid|sched_|prctl|RUSAGE_THREAD)"


@pytest.mark.parametrize(
    ("pattern", "folder"), [(r"(from|import) grain\._src", "pipelines"), (LINUX, "system")]
)
def test_what_is_not_portable_is_kept_to_one_folder(pattern, folder):
    users = [path for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())]
    assert {path.relative_to(PACKAGE).parts[0] for path in users} == {folder}


def test_both_back_ends_have_every_function_that_is_called():
    from resilient_loader.system import portable

    used = {
        name
        for path in PACKAGE.rglob("*.py")
        for name in re.findall(r"\bkernel\.(\w+)", path.read_text())
    }
    only_with_forks = {"fork", "lasting_threads", "open_descriptors"}
    assert used - set(vars(portable)) == only_with_forks


# JAX's private names are in shipping/pytrees and devices/coordination. Python's are in cli/run,
# shipping/named_memory, worker/cleanup, worker/identity and system/processes.
# Each of these takes one of grain's classes apart, or stands in for one.
READ_GRAINS_PRIVATE_NAMES = {
    *("plan/files", "plan/identity", "plan/keys", "plan/fixes", "plan/mixtures", "plan/stages"),
    *("plan/table", "plan/workers", "engine/ahead", "engine/concat"),
    *("engine/epochs", "engine/files", "engine/hugging_face", "engine/indexed", "engine/mix"),
    *("engine/operations", "engine/packers", "engine/grains_reader", "engine/scope", "fast/bins"),
    *("fast/compiled", "sources/division", "sources/hf_source", "sources/packer"),
    *("kinds/data_loader", "kinds/elastic", "self_test/shapes", "maxtext/_pipelines"),
}


def test_grains_private_attributes_are_read_in_named_files():
    theirs = {
        name
        for path in Path(grain.__file__).parent.rglob("*.py")
        for name in re.findall(r"(?:self\.|def |class )(_[a-zA-Z]\w*)", path.read_text())
    }
    readers = set()
    for path in (p for d in ("pipelines", "cli", "maxtext") for p in (PACKAGE / d).rglob("*.py")):
        nodes = (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Attribute))
        if any(node.attr in theirs and ast.unparse(node.value) != "self" for node in nodes):
            readers.add(f"{path.parent.name}/{path.stem}")
    assert readers == READ_GRAINS_PRIVATE_NAMES


def test_a_class_name_has_one_meaning():
    texts = (path.read_text() for path in PACKAGE.rglob("*.py"))
    names = collections.Counter(n for t in texts for n in re.findall(r"^class _?(\w+)", t, re.M))
    assert [name for name, count in names.items() if count > 1] == []
