"""A cheap digest of a batch, the same in every process. Saved states hold its values.

It covers structure, dtypes, shapes and every row: all of a small array, and windows spread over
each row of a large one. A pickle would not do, since its bytes depend on object identity.

State format 1 fixed the digest, and knew some leaves only by their class. Their contents go in a
second digest, after a "+". A "?" stands there if a leaf cannot be read at all.
"""

import copyreg
import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from resilient_loader.transport.stack import Array, Stack

_WHOLE_BYTES = 1 << 20
_WINDOWS = 16
_WINDOW_BYTES = 128
_MAX_DEPTH = 32
_SCALARS = frozenset({type(None), bool, int, float, complex})


class _Digest:
    __slots__ = ("_hash", "extras", "is_blind", "update")

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_64()
        self.update = self._hash.update
        self.extras: list[str] = []
        self.is_blind = False

    def text(self) -> str:
        first = self._hash.hexdigest()
        if self.is_blind:
            return f"{first}+?"
        if not self.extras:
            return first
        return f"{first}+{xxhash.xxh3_64_hexdigest(''.join(self.extras).encode())}"

    def add_extra(self, text: str) -> None:
        self.extras.append(text)
        self.is_blind |= text.endswith("?")


def fingerprint(batch: Any, _path: tuple[int, ...] = ()) -> str:
    digest = _Digest()
    _add(digest, batch, _path)
    return digest.text()


def _add(digest: _Digest, value: Any, path: tuple[int, ...]) -> None:
    if isinstance(value, Stack):
        _add_array(digest, value.array(), path)
    elif isinstance(value, np.ndarray | np.generic):
        _add_array(digest, np.asarray(value), path)
        if type(value) is not np.ndarray and hasattr(value, "mask"):
            digest.add_extra(fingerprint(value.mask))
    elif isinstance(value, str | bytes | bytearray):
        data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        digest.update(b"%d:" % len(data))
        digest.update(data)
    elif type(value) in _SCALARS:
        digest.update(f"{value!r};".encode())
    elif len(path) >= _MAX_DEPTH:
        digest.is_blind = True
    elif id(value) not in path:
        _add_container(digest, value, (*path, id(value)))


def _add_container(digest: _Digest, value: Any, path: tuple[int, ...]) -> None:
    digest.update(b"(")
    if isinstance(value, list | tuple):
        if _SCALARS.issuperset(map(type, value)):
            digest.update(repr(list(value)).encode())
        else:
            for child in value:
                _add(digest, child, path)
    elif isinstance(value, Mapping):
        # Sorted, as the order of a dict that was built from a set differs between processes.
        for key in sorted(
            value, key=lambda key: key if type(key) is str else fingerprint(key)[:16]
        ):
            _add(digest, key, path)
            _add(digest, value[key], path)
    elif isinstance(value, set | frozenset):
        members = sorted(map(fingerprint, value))
        _add(digest, [member[:16] for member in members], path)
        for member in members:
            if "+" in member:
                digest.add_extra(member)
    else:
        _add(digest, _contents(digest, value, path), path)
    digest.update(b")")


def _contents(digest: _Digest, value: Any, path: tuple[int, ...]) -> Any:
    """What an object of some other class holds."""
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType):
        return value.__name__
    is_array = hasattr(value, "__array__") and hasattr(value, "dtype")
    readers = (np.asarray, _tensor_parts, _pickled_parts) if is_array else (_pickled_parts,)
    for read in readers:
        try:
            contents = read(value)
        except (OSError, MemoryError):  # a fault, as of an image that is read only now
            raise
        except Exception:
            continue
        if read is readers[0]:
            return contents
        digest.add_extra(fingerprint(contents, path))
        break
    else:
        digest.is_blind = True
    return type(value).__name__


def _tensor_parts(tensor: Any) -> Any:
    """The parts of a torch tensor with no NumPy form, as in bfloat16. Its pickle has an address."""
    dense = tensor.detach().cpu().to_dense().contiguous().reshape(-1)
    data = dense.view(sys.modules["torch"].uint8).numpy()
    return str(tensor.dtype), tuple(tensor.shape), xxhash.xxh3_64_digest(data)


def _pickled_parts(value: Any) -> Any:
    reducer = copyreg.dispatch_table.get(type(value))
    parts = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(parts, str):
        return parts
    return [*parts[1:3], *(list(items or ()) for items in parts[3:5])]


@functools.lru_cache(maxsize=256)
def _label(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return f"{dtype.name if dtype.kind == 'V' else dtype.str}{shape}".encode()


def _add_array(digest: _Digest, array: Array, path: tuple[int, ...]) -> None:
    dtype = array.dtype
    digest.update(_label(dtype, array.shape))
    if dtype.names:  # field by field, as padding holds whatever was there before
        for name in dtype.names:
            _add_array(digest, array[name], path)
    elif dtype.hasobject:
        if id(array) not in path:
            _add(digest, array.ravel().tolist(), (*path, id(array)))
    elif dtype.char in "gG":  # long doubles have padding too
        _add_array(digest, array.astype(np.complex128), path)
    elif array.nbytes:
        array = np.ascontiguousarray(array)
        if array.nbytes <= _WHOLE_BYTES and dtype.kind in "biuf" and dtype.isbuiltin == 1:
            digest.update(array.data)
            return
        rows = array.reshape(len(array), -1).view(np.uint8)
        stretch = rows.shape[1] // _WINDOWS
        if array.nbytes <= _WHOLE_BYTES or stretch <= 2 * _WINDOW_BYTES:
            digest.update(rows.data)
        else:
            stretches = rows[:, : stretch * _WINDOWS].reshape(len(rows), _WINDOWS, stretch)
            digest.update(stretches[:, :, :_WINDOW_BYTES].tobytes())
            digest.update(rows[:, -_WINDOW_BYTES:].tobytes())


def chained(history: str, made: str) -> str:
    """One digest for the batches of `history` and one more."""
    return xxhash.xxh3_64_hexdigest((history + made).encode())
