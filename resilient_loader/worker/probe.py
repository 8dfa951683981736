"""Finds out whether sources are indexed, stream, or are random, by reading in throwaway forks.

Two forks read the same keys in opposite orders. An indexed source gives the same record for the
same key, and a streaming one gives the same record at the same turn.
"""

import contextlib
import faulthandler
import fcntl
import json
import os
import random
import select
import signal
import stat
import sys
import threading
import time
import warnings
from collections.abc import Mapping
from typing import Any

from resilient_loader.protocol import SourceKind
from resilient_loader.transport.fingerprint import fingerprint

_KEY_COUNTS = (4, 16, 256)  # equal records prove nothing, so go on to more keys
_FAILED_ROUNDS = 4
_PARTS = 16

Reads = list[list[str] | None]
"""For each read, the fingerprints of the record and of its parts; None if the read failed."""


def probe(sources: list[Any], *, seed: int, timeout_seconds: float) -> SourceKind:
    """The verdict on the least dependable source; "" if reads failed, as they do in an outage."""
    kinds = {_probe_one(source, random.Random(seed), timeout_seconds) for source in sources}
    order: tuple[SourceKind, ...] = ("streams", "", "unknown", "random")
    return next((kind for kind in order if kind in kinds), "indexed")


def _probe_one(source: Any, rng: random.Random, timeout_seconds: float) -> SourceKind:
    try:
        length = min(len(source), sys.maxsize)
    except Exception:
        length = _KEY_COUNTS[-1]
    level = failed = hung = 0
    while level < len(_KEY_COUNTS) and hung < 2:
        if failed == _FAILED_ROUNDS:
            return ""
        # After a failure, low keys now and then: the length may be a mere placeholder.
        reach = min(length, _KEY_COUNTS[-1]) if failed % 2 else length
        keys = rng.sample(range(reach), min(_KEY_COUNTS[level], reach))
        try:
            one = _read_in_fork(source, keys, timeout_seconds)
            other = _read_in_fork(source, keys[::-1], timeout_seconds)
        except TimeoutError:
            hung += 1
            continue
        if kind := _judge(one, other, every_key=len(keys) == length):
            return kind
        if None in one or None in other:
            failed += 1
        else:
            level += 1
    return "unknown"


def _judge(one: Reads, other: Reads, *, every_key: bool) -> SourceKind:
    by_key = [(a, b) for a, b in zip(one, other[::-1], strict=True) if a and b]
    keyed = all(a[0] == b[0] for a, b in by_key)
    by_turn = [(a, b) for a, b in zip(one, other, strict=True) if a and b]
    if keyed and len({a[0] for a, _ in by_key}) > 1 and any(a[0] != b[0] for a, b in by_turn):
        return "indexed"
    if len(by_key) < len(one):
        return ""
    if keyed:
        return "indexed" if every_key and len(one) < 2 else ""
    # Part by part too, since a streaming source may augment a record and leave its label alone.
    for part in range(min(len(a) for a, _ in by_turn) or 1):
        if all(a[part : part + 1] == b[part : part + 1] for a, b in by_turn):
            values = len({a[part] for a, _ in by_turn})
            # A part with few values may match by chance, unless there were many reads.
            if values == len(one) or (values > 1 and (every_key or len(one) > _KEY_COUNTS[0])):
                return "streams"
            if len(one) == _KEY_COUNTS[0] and not every_key:
                return ""
    return "random"


def _read_in_fork(source: Any, keys: list[int], timeout_seconds: float) -> Reads:
    readable, writable = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # about forking with threads
        pid = os.fork()
    if pid == 0:
        try:
            _read_and_report(source, keys, writable)
        finally:
            os._exit(0)
    os.close(writable)
    try:
        reads: Reads = [json.loads(line) for line in _lines(readable, len(keys), timeout_seconds)]
    finally:
        os.close(readable)
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return reads + [None] * (len(keys) - len(reads))


def _lines(fd: int, most: int, timeout_seconds: float) -> list[bytes]:
    deadline, data, poll = time.monotonic() + timeout_seconds, b"", select.poll()
    poll.register(fd, select.POLLIN)
    while data.count(b"\n") < most:
        if not poll.poll(max(deadline - time.monotonic(), 0) * 1000):
            raise TimeoutError
        if not (chunk := os.read(fd, 1 << 16)):
            break
        data += chunk
    return data.split(b"\n")[:-1]


def _read_and_report(source: Any, keys: list[int], fd: int) -> None:
    faulthandler.disable()
    reseed()
    _unshare_file_offsets()

    def read_all() -> None:
        for key in keys:
            os.write(fd, json.dumps(_read(source, key)).encode() + b"\n")

    # Streaming sources choose their shard by this name.
    thread = threading.Thread(target=read_all, name="grain-prefetch_0")
    thread.start()
    thread.join()


def _read(source: Any, key: int) -> list[str] | None:
    try:
        record = source[key]
    except StopIteration:
        return ["the end"]
    except BaseException:
        return None
    parts: list[Any] = list(record) if isinstance(record, tuple) else []
    if isinstance(record, Mapping):
        parts = [record[name] for name in sorted(record, key=str)]
    return [fingerprint(part) for part in (record, *parts[:_PARTS])]


def reseed() -> None:
    """A fork inherits NumPy's global generator; Python reseeds its own."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def open_descriptors() -> set[int]:
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor
            os.fstat(fd)
            found.add(fd)
    return found


def _unshare_file_offsets() -> None:
    """Otherwise a read here would move the position of a file that the worker has open."""
    for fd in open_descriptors() - {0, 1, 2}:
        with contextlib.suppress(OSError):
            mode = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            if stat.S_ISREG(os.fstat(fd).st_mode) and mode in (os.O_RDONLY, os.O_RDWR):
                own = os.open(f"/proc/self/fd/{fd}", mode)
                os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, fd)
                os.close(own)
