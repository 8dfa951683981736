"""With this folder on PYTHONPATH, every process uses the portable back end and lacks Linux's calls.

psutil has calls of its own for each system, so it alone may still read /proc.
"""

import errno
import fcntl
import itertools
import mmap
import os
import resource
import socket
import sys

os.environ["RESILIENT_LOADER_PORTABLE"] = "1"
_LINUX_ONLY = {
    os: "memfd_create eventfd pidfd_open waitid pipe2 posix_fallocate sched_getaffinity "
    "sched_getscheduler sched_setscheduler",
    fcntl: "F_ADD_SEALS",
    mmap: "MAP_POPULATE",
    resource: "RUSAGE_THREAD",
    socket: "MSG_CMSG_CLOEXEC MSG_NOSIGNAL",
}
for module, names in _LINUX_ONLY.items():
    for name in names.split():
        delattr(module, name)

_turns = itertools.count()


def sendmsg(self, buffers, rights=(), *rest, send=socket.socket.sendmsg):
    """macOS refuses descriptors with EMSGSIZE while its small buffer is full. Here, every other."""
    if rights and not self.getblocking() and next(_turns) % 2 == 0:
        raise OSError(errno.EMSGSIZE, "this stands for a Mac")
    return send(self, buffers, rights, *rest)


socket.socket.sendmsg = sendmsg


def refuse(event, arguments):
    if event == "import" and arguments[0] == "resilient_loader.system.linux":
        raise ImportError("this stands for a Mac")
    if event == "ctypes.dlsym" and arguments[1] == "prctl":
        raise AttributeError("this stands for a Mac")
    reads_proc = event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc", "/sys"))
    if reads_proc or event == "os.fork":
        caller = sys._getframe(1)
        while caller.f_globals["__name__"].startswith(("pathlib", "io")):
            caller = caller.f_back
        if caller.f_globals["__name__"].startswith("resilient_loader"):
            raise SystemError(f"{event}{arguments} is not portable")


sys.addaudithook(refuse)
