"""A worker's conversation with the supervisor, and the segments that it is granted."""

import collections
import os
import socket
import threading
from collections.abc import Sequence
from typing import Any

from resilient_loader.core import messages as p
from resilient_loader.events import FaultKind
from resilient_loader.system import segments
from resilient_loader.transport.channel import Channel
from resilient_loader.transport.encoding import EncodedBatch


class Dismissed(BaseException):
    """The supervisor has hung up."""


class Link:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._channel = Channel(socket.socket(fileno=fd), blocking=True)
        self._unread: collections.deque[tuple[Any, list[int]]] = collections.deque()
        self._grants: collections.deque[int | None] = collections.deque()
        self._mappings: dict[int | None, segments.Mapping] = {}
        self._sending = threading.Lock()

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """Send a message. Any thread may: a prefetching one reports the records that it reads."""
        with self._sending:
            self._channel.send(message, fds)

    def receive(self) -> tuple[Any, list[int]]:
        while not self._unread:
            try:
                self._unread.extend(self._channel.receive() or ())
            except EOFError:
                raise Dismissed from None
        return self._unread.popleft()

    def check_wanted(self) -> None:
        if self._channel.peer_is_gone:
            raise Dismissed

    def wait_for_grant(self) -> None:
        self.check_wanted()
        while not self._grants:
            self._hear()

    def write(self, encoded: EncodedBatch) -> tuple[int | None, bytes]:
        """Use up a grant. Returns the segment that holds the batch or, failing that, its bytes."""
        if len(self._mappings.get(self._grants[0], b"")) < encoded.nbytes:
            self.send(p.NeedSegment(encoded.nbytes))
            while not self._hear():
                pass
        segment = self._grants.popleft()
        if encoded.nbytes and segment in self._mappings:
            encoded.write(self._mappings[segment])
            return segment, b""
        block = bytearray(encoded.nbytes)
        encoded.write(block)
        return None, bytes(block)

    def _hear(self) -> bool:
        """Take one message, and return whether it answers a `NeedSegment`."""
        message, fds = self.receive()
        if isinstance(message, p.Grant):
            if message.resized:
                self._grants[0] = message.segment
                return True
            self._grants.append(message.segment)
        elif isinstance(message, p.Detach):
            self._mappings.pop(message.segment, None)
        else:
            try:
                self._mappings[message.segment] = segments.attach_received(fds)
            except OSError as error:
                cause = f"a worker could not map a segment ({error})"
                self.send(p.FaultReport(FaultKind.SHARED_MEMORY, cause))
        return False
