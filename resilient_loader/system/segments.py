"""Anonymous shared memory: it has no name to lose, and goes with its last user."""

import ctypes
import errno
import fcntl
import mmap
import os
import tempfile
import weakref

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = ctypes.c_void_p(-1).value

Mapping = ctypes.Array[ctypes.c_char]


def anonymous_file(label: str) -> int:
    """An empty file in memory or, without memfd, one that is unlinked at creation."""
    try:
        return os.memfd_create(f"resilient-loader-{label}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    except AttributeError:
        pass
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EINVAL):
            raise
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def create(size: int) -> int:
    """A segment with its pages reserved, so that a shortage is an `OSError`, not a later SIGBUS."""
    fd = anonymous_file("segment")
    try:
        os.posix_fallocate(fd, 0, size)
        try:
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        except AttributeError:
            pass
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EPERM):  # not a memfd
                raise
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
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED | mmap.MAP_POPULATE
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


def reopen(pid: int, fd: int, flags: int) -> int:
    """Open a file that another process of this user holds, even if it has lost its name."""
    return os.open(f"/proc/{pid}/fd/{fd}", flags | os.O_CLOEXEC)
