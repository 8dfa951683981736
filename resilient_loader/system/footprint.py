"""The memory of a family of processes, with each shared page counted once."""

import contextlib
import os
from collections.abc import Container, Iterator
from pathlib import Path

import psutil

_MEMFD = "/memfd:"
_SHARED = (_MEMFD, "/dev/shm/", "/dev/zero", "/SYSV", "[anon_shmem:")


def memory_bytes(processes: list[psutil.Process]) -> int:
    """Their private and shared memory. A shared page counts once; mapped files do not count.

    A memfd that one of them holds open counts in full, since its pages exist unmapped too.
    """
    memfds = {inode: size for process in processes for inode, size in _open_memfds(process.pid)}
    total = sum(memfds.values())
    for process in processes:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
            kilobytes = {name: int(size) for name, size, _ in map(str.split, lines)}
            backed = kilobytes.get("Pss_File:", 0) + kilobytes.get("Pss_Shmem:", 0)
            total += 1024 * (kilobytes.get("Pss:", 0) - backed)
            total += _other_shared_bytes(process.pid, memfds)
    return total


def _open_memfds(pid: int) -> Iterator[tuple[int, int]]:
    """The inode and allocated bytes of each. Descriptors, and the process, may go meanwhile."""
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                status = link.stat()
                if os.readlink(link).startswith(_MEMFD):
                    yield status.st_ino, 512 * status.st_blocks


def _other_shared_bytes(pid: int, memfds: Container[int]) -> int:
    """A process's share of the shared memory that it maps, apart from `memfds`."""
    total, counts = 0, False
    for line in Path(f"/proc/{pid}/smaps").read_text(errors="replace").splitlines():
        name, *rest = line.split(maxsplit=5)
        if not name.endswith(":"):  # a mapping: addresses, mode, offset, device, inode and path
            path = "".join(rest[4:])
            is_counted = path.startswith(_MEMFD) and int(rest[3]) in memfds
            counts = path.startswith(_SHARED) and not is_counted
        elif counts and name == "Pss:":
            total += 1024 * int(rest[0])
    return total
