"""The segments that exist, and which processes have been handed each."""

import os

from resilient_loader.core.messages import Attach, Detach
from resilient_loader.system import processes, segments
from resilient_loader.transport.channel import Channel
from resilient_loader.transport.poller import Poller

# Segments can be done without; the sockets of new workers cannot.
_SPARE_DESCRIPTORS = 32


class SegmentFiles:
    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._fds: dict[int, int] = {}
        self._holders: dict[int, set[Channel]] = {}
        processes.raise_descriptor_limit()

    def ensure(self, segment: int, nbytes: int) -> None:
        """Create the segment unless it exists. Raises `OSError` if it cannot be had."""
        if segment in self._fds:
            return
        fd = segments.create(nbytes)
        if fd + _SPARE_DESCRIPTORS > processes.descriptor_limit():
            os.close(fd)
            raise OSError("too few descriptors are left; raise `ulimit -n`")
        self._fds[segment], self._holders[segment] = fd, set()

    def share(self, segment: int, channel: Channel) -> None:
        if channel not in self._holders[segment]:
            self._holders[segment].add(channel)
            self._poller.post(channel, Attach(segment), self._fds[segment])

    def drop(self, segment: int) -> None:
        if segment in self._fds:
            os.close(self._fds.pop(segment))
            for channel in self._holders.pop(segment):
                self._poller.post(channel, Detach(segment))

    def forget(self, channel: Channel) -> None:
        for holders in self._holders.values():
            holders.discard(channel)
