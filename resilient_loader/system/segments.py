"""Anonymous shared memory: it has no name to lose, and goes with its last user."""

import ctypes
import errno
import mmap
import os
import weakref

from resilient_loader.system import kernel

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = ctypes.c_void_p(-1).value

Mapping = ctypes.Array[ctypes.c_char]


def create(size: int) -> int:
    """A segment with its pages reserved, so that a shortage is an `OSError`, not a later SIGBUS."""
    fd = kernel.anonymous_file("segment")
    try:
        kernel.reserve(fd, size)
    except BaseException:
        os.close(fd)
        raise
    return fd


def attach(fd: int, *, private: bool = False) -> Mapping:
    """Map a whole file until the result is collected; if `private`, copy-on-write.

    `mmap.mmap` would hold a descriptor for each mapping (before Python 3.13), and they run out.
    """
    size = os.fstat(fd).st_size
    # Segments are used whole, and one call maps them far faster than a fault for each page.
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED | kernel.MAP_POPULATE
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size} bytes: {os.strerror(code)}")
    mapping = (ctypes.c_char * size).from_address(address)
    # Not at exit: a later exit handler, or a daemon thread, may still be reading a batch.
    weakref.finalize(mapping, _libc.munmap, address, size).atexit = False
    return mapping


def attach_received(fds: list[int]) -> Mapping:
    """Map the segment that came with a message, and close its descriptor."""
    if not fds:
        raise OSError(errno.EMFILE, "its descriptor did not arrive")
    try:
        return attach(fds[0])
    finally:
        os.close(fds[0])
