"""Segments are in memory whatever Python was built with, or the user is told."""

import errno
import fcntl
import os

import grain
import pytest
from support.helpers import loader_warnings

from resilient_loader import ResilientLoader
from resilient_loader.system import kernel, segments

pytestmark = pytest.mark.skipif(not kernel.CAN_FORK, reason="only Linux has such files")


def test_a_python_without_memfd_create_gets_sealed_segments_in_memory(monkeypatch):
    for name in ("memfd_create", "MFD_CLOEXEC", "MFD_ALLOW_SEALING"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr(fcntl, "F_ADD_SEALS", raising=False)
    assert not kernel.forbids_memory_files()
    with open(segments.create(4096), "r+b") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:resilient-loader")
        assert not os.get_inheritable(file.fileno())
        with pytest.raises(PermissionError):
            file.truncate(0)


def test_a_system_that_forbids_them_is_warned_of_once(monkeypatch, caplog):
    def forbid(*_):
        raise OSError(errno.EPERM, "a mock")

    monkeypatch.setattr(os, "memfd_create", forbid, raising=False)
    loader = ResilientLoader(grain.MapDataset.range(3))
    assert list(loader) == list(loader) == [0, 1, 2]
    loader.close()
    assert ["$TMPDIR" in line for line in loader_warnings(caplog)] == [True]
