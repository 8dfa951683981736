"""The rules of the package's layout that import-linter cannot see."""

import re
from pathlib import Path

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
