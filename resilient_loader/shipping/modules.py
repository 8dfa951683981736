"""Keeps new workers to the code that the run began with, whatever has happened on disk since.

A journal holds the first version of each module that any process of its loaders has seen. For the
user's own modules in the trainer that is their text, which workers run, as they do the script's.
For the rest it is a digest, and importing another version raises. Contents are compared, not times:
a file that is written again as it was has not changed, and a file server has a clock of its own.

These go unnoticed: an edit between the trainer's import and its next loader or `iter()`; a new file
that hides a module from earlier on `sys.path`; zipped packages; code that is loaded by its path or
by an import hook; and the error itself, if the user's code catches it around the import.
"""

import contextlib
import importlib.machinery
import importlib.util
import json
import linecache
import os
import sys
import sysconfig
import threading
import time
import types
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any, NamedTuple, NoReturn

import xxhash

from resilient_loader.errors import LoaderError
from resilient_loader.system import kernel, processes

FD_VARIABLE = "RESILIENT_LOADER_JOURNAL_FD"

_STDLIB = sysconfig.get_path("stdlib") + os.sep
_BINARY_BYTES = 1 << 16  # a library may be huge, and its headers change whenever its code does


class Version(NamedTuple):
    """A module's code. `text` is its bytes as Latin-1, or None if workers are to read the file."""

    name: str
    path: str
    digest: str
    mtime: float
    text: str | None


_in_trainer: dict[str, tuple[ModuleSpec, Version | None]] = {}


def trainer_versions() -> list[Version]:
    """Each loaded module as it was when first asked for, since it was imported or reloaded."""
    versions = []
    for spec in _loaded():
        if (seen := _in_trainer.get(spec.name)) is None or seen[0] is not spec:
            seen = _in_trainer[spec.name] = spec, _version(spec, with_text=is_the_users(spec))
        if seen[1]:
            versions.append(seen[1])
    return versions


def text_in_trainer(path: str) -> str | None:
    """The text that the trainer has of one of the user's own modules."""
    texts = (one.text for _, one in list(_in_trainer.values()) if one and one.path == path)
    text = next(texts, None)
    return text and importlib.util.decode_source(text.encode("latin-1"))


def show_as(path: str, text: str) -> None:
    """Make a file show this text, to tracebacks and to grain, which parses it to name a stage."""
    linecache.cache[path] = len(text), None, [f"{line}\n" for line in text.split("\n")], path


class Journal:
    """The trainer's side. Each supervisor gets a file, which its template and workers inherit."""

    def __init__(self) -> None:
        self._known: dict[str, Version] = {}
        self._ours: dict[str, Version] = {}
        self._fds: dict[int, int] = {}  # and how far each has been read
        self._lock = threading.RLock()

    def update(self) -> bool:
        """Add what the trainer has imported. False if it has reloaded a module with other text."""
        with self._lock:
            new = [one for one in trainer_versions() if self._ours.get(one.name) is not one]
            if any(self._ours.get(one.name, one).digest != one.digest for one in new):
                return False
            for fd in list(self._fds):
                _append(fd, new)
            self._ours.update((one.name, one) for one in new)
            _merge(self._known, new)
            return True

    def suits_a_new_loader(self) -> bool:
        """Whether it has each module as a new journal would find it."""
        with self._lock:
            for fd, offset in list(self._fds.items()):
                self._fds[fd] = _read_into(self._known, fd, offset)
            if not self.update():
                return False
            loaded = {one.name for one in trainer_versions()}
            others = [one for one in self._known.values() if one.name not in loaded]
        with contextlib.suppress(OSError):
            return all(
                one.text is None and os.stat(one.path).st_mtime == one.mtime for one in others
            )
        return False

    def open(self) -> int:
        with self._lock, contextlib.ExitStack() as unless_written:
            fd = kernel.anonymous_file("modules")
            unless_written.callback(os.close, fd)
            processes.share_for_appending(fd)
            _append(fd, list(self._known.values()))
            unless_written.pop_all()
            self._fds[fd] = os.fstat(fd).st_size
            return fd

    def close(self, fd: int) -> None:
        """What its workers have noted is kept for the next supervisor."""
        with self._lock:
            _read_into(self._known, fd, self._fds.pop(fd))
            os.close(fd)


def keep_to_journal() -> None:
    """Make a template or a worker import the journal's text. Call it before any user code."""
    finder = next((one for one in sys.meta_path if isinstance(one, _Finder)), None)
    if finder is None:
        finder = _Finder(int(os.environ[FD_VARIABLE]))
        for spec in _loaded():
            if changed := finder.changed(spec.name, spec):
                _Refusal(changed).create_module(spec)
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), finder)
    finder.began = time.time()


def users_code() -> list[Version]:
    """The modules in a worker whose text the journal holds. Another machine can `adopt` them."""
    _read_into(known := dict[str, Version](), int(os.environ[FD_VARIABLE]), 0)
    return [version for version in known.values() if version.text is not None]


def adopt(versions: list[Version]) -> None:
    _append(fd := kernel.anonymous_file("journal"), versions)
    os.environ[FD_VARIABLE] = str(fd)


class _Finder:
    def __init__(self, fd: int) -> None:
        self.began = time.time()
        self._fd = fd
        self._known: dict[str, Version] = {}
        self._offset = _read_into(self._known, fd, 0)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if target is not None:  # a reload asks for what is on disk
            return None
        self._offset = _read_into(self._known, self._fd, self._offset)
        if (first := self._known.get(name)) and first.text is not None:
            return importlib.util.spec_from_file_location(name, first.path, loader=_Kept(first))
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (one.find_spec(name, path) for one in later if hasattr(one, "find_spec"))
        spec = next(filter(None, found), None)
        if changed := self.changed(name, spec):
            # Not raised yet, since libraries look for packages that they never import.
            return ModuleSpec(name, _Refusal(changed), origin=changed.path)
        if spec is None and any(
            one.text is not None and one.name.startswith(f"{name}.") for one in self._known.values()
        ):
            return ModuleSpec(name, None, is_package=True)  # a folder without `__init__.py` is gone
        return spec

    def changed(self, name: str, spec: ModuleSpec | None) -> Version | None:
        """The module's first version, if its file no longer holds that. A new one is noted."""
        if first := self._known.get(name):
            # Any other error may be an outage, and is retried as one.
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if _read(name, first.path, with_text=False).digest == first.digest:
                    return None
            return first
        now = spec and _version(spec, with_text=False)
        # A file that is younger than this process may be one that each worker generates anew.
        if now and not self.began <= now.mtime <= time.time():
            with contextlib.suppress(OSError):
                _append(self._fd, [now])
        return None


class _Kept(SourceFileLoader):
    """Answers as the file once did, so Python uses cached bytecode only if it is of that text."""

    def __init__(self, version: Version) -> None:
        super().__init__(version.name, version.path)
        self._data, self._mtime = (version.text or "").encode("latin-1"), version.mtime

    def get_data(self, path: str) -> bytes:
        return self._data if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> dict[str, float]:
        return {"mtime": self._mtime, "size": len(self._data)}

    def set_data(self, *_: Any, **__: Any) -> None:
        """Write no bytecode, which would bring a deleted folder back."""

    def exec_module(self, module: types.ModuleType) -> None:
        show_as(self.path, importlib.util.decode_source(self._data))
        super().exec_module(module)


class _Refusal(SourceFileLoader):
    def __init__(self, first: Version) -> None:
        super().__init__(first.name, first.path)

    def create_module(self, spec: ModuleSpec) -> NoReturn:
        raise LoaderError(
            f"module {self.name!r} ({self.path}) has been changed or removed since the run began, "
            "so a new worker would run other code. Put it back as it was, or start the program "
            "again from a saved state to use the new code"
        )


def _loaded() -> Iterator[ModuleSpec]:
    for name, module in sys.modules.copy().items():
        # By type and by dictionary, since anything else would wake lazy modules.
        if issubclass(type(module), types.ModuleType):
            spec = object.__getattribute__(module, "__dict__").get("__spec__")
            if isinstance(spec, ModuleSpec) and spec.name == name:
                yield spec


def is_the_users(spec: ModuleSpec) -> bool:
    """And is plain Python: another loader may do more than run the text."""
    return (
        type(spec.loader) is SourceFileLoader
        and "-packages" not in str(spec.origin)
        and spec.name.partition(".")[0] != "resilient_loader"
    )


def _version(spec: ModuleSpec, *, with_text: bool) -> Version | None:
    path = str(spec.origin)
    if not spec.has_location or (path.startswith(_STDLIB) and "-packages" not in path):
        return None
    try:
        return _read(spec.name, path, with_text=with_text)
    except OSError:  # it is gone already, or inside an archive
        return None


def _read(name: str, path: str, *, with_text: bool) -> Version:
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        data = file.read(_BINARY_BYTES if path.endswith(".so") else -1)
    digest = xxhash.xxh3_64_hexdigest(data, seed=status.st_size)
    text = data.decode("latin-1") if with_text else None
    return Version(name, path, digest, status.st_mtime, text)


def _merge(known: dict[str, Version], versions: Iterable[Version]) -> None:
    """The first version stands, though the trainer may add its text later."""
    for one in versions:
        if known.setdefault(one.name, one).digest == one.digest and one.text is not None:
            known[one.name] = one


def _append(fd: int, versions: list[Version]) -> None:
    """Append a line in one write, so that a writer that is killed spoils no other's."""
    if versions:
        with open(fd, "wb", closefd=False) as file:
            file.write(f"\n{json.dumps(versions)}\n".encode())


def _read_into(known: dict[str, Version], fd: int, offset: int) -> int:
    """Merge the whole lines from `offset` on, and return where they end."""
    data = os.pread(fd, os.fstat(fd).st_size - offset, offset)
    for line in filter(None, data.split(b"\n")[:-1]):
        with contextlib.suppress(ValueError):
            _merge(known, map(Version._make, json.loads(line)))
    return offset + data.rfind(b"\n") + 1
