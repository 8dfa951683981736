"""Messages, and the descriptors that go with them, over a Unix stream socket.

A message arrives whole or not at all: what a dying sender left half written is never seen.
Descriptors that could not be sent or received are simply missing from their message. If the kernel
refuses them because too many are on their way, the message first waits for that to pass.
Messages that are posted together are pickled together, so none may change once it is posted.
"""

import array
import collections
import contextlib
import errno
import os
import pickle
import socket
import struct
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_HEADER = struct.Struct("<?Q")  # whether its first message has descriptors; the pickle's length
_CONTROL_BYTES = socket.CMSG_SPACE(4 * 4)
_TRUNCATED = int(socket.MSG_CTRUNC)
_RECEIVE_FLAGS = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_SEND_FLAGS = int(getattr(socket, "MSG_NOSIGNAL", 0))
_REFUSAL_SECONDS = 20.0  # less than a supervisor may stay silent by default


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def _is_hang_up(error: OSError) -> bool:
    return isinstance(error, ConnectionError) or error.errno == errno.ENOTCONN  # as macOS may say


class _Chunk(NamedTuple):
    """Messages to be written. Only the first has descriptors, which go with its first byte."""

    data: bytearray
    fds: list[int]
    owner: object

    def let_go(self) -> None:
        if self.owner is None:
            close_all(self.fds)
        self.fds.clear()


class Channel:
    """One end of a socket. If it is not blocking, `flush` keeps what does not fit for later."""

    def __init__(self, sock: socket.socket, *, blocking: bool) -> None:
        sock.setblocking(blocking)
        self._socket = sock
        self.peer_is_gone = False
        self.is_refused = False
        """Whether the backlog waits for fewer descriptors to be in flight, and not for room."""
        self.has_given_up = False
        """Whether a refusal has lasted so long that descriptors were left out."""
        self._refused_at: float | None = None
        self._unsent: collections.deque[_Chunk] = collections.deque()
        self._posted: list[object] = []  # They belong at the end of the last chunk.
        self._unread = bytearray()
        self._fd_groups: collections.deque[list[int]] = collections.deque()
        self._scratch = memoryview(bytearray(1 << 18))

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def backlog(self) -> bool:
        return bool(self._unsent)

    def post(self, message: object, fds: Sequence[int] = (), *, owner: object = None) -> None:
        """Queue a message for `flush`. The caller still owns `fds`.

        They are duplicated, which can fail, unless an `owner` keeps them open while it lives.
        """
        if fds or not self._unsent:
            self._pickle_posted()
            chunk = _Chunk(bytearray(), list(fds) if owner else [], owner)
            try:
                for fd in () if owner else fds:
                    chunk.fds.append(os.dup(fd))
            except OSError:
                chunk.let_go()
            self._unsent.append(chunk)
        self._posted.append(message)

    def _pickle_posted(self) -> None:
        if self._posted:
            posted, self._posted, last = self._posted, [], self._unsent[-1]
            data = pickle.dumps(posted, pickle.HIGHEST_PROTOCOL)
            last.data.extend(_HEADER.pack(bool(last.fds) and not last.data, len(data)))
            last.data.extend(data)

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        self.post(message, fds)
        self.flush()

    def flush(self) -> None:
        """Write what fits. If the peer is gone the rest is dropped: `receive` reports that."""
        self._pickle_posted()
        self.is_refused = False
        while self._unsent:
            chunk, fds, _ = self._unsent[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
            try:
                sent = self._socket.sendmsg([chunk[:1] if fds else chunk], rights, _SEND_FLAGS)
                if fds:
                    self._refused_at = None
            except BlockingIOError:
                return
            except OSError as error:
                if _is_hang_up(error):
                    sent, self.peer_is_gone = len(chunk), True
                elif fds and error.errno == errno.EMSGSIZE:  # macOS has no room for them yet
                    return
                elif error.errno == errno.ETOOMANYREFS:
                    self._refused_at = self._refused_at or time.monotonic()
                    if time.monotonic() - self._refused_at < _REFUSAL_SECONDS:
                        self.is_refused = True
                        return
                    chunk[0], sent, self.has_given_up = False, 0, True
                else:
                    raise
            self._unsent[0].let_go()
            del chunk[:sent]
            if not chunk:
                self._unsent.popleft()

    def receive(self) -> list[tuple[Any, list[int]]] | None:
        """Read once, and return the messages that completes. None if nothing was there to read.

        The caller owns the descriptors. Raises `EOFError` once the peer is gone.
        """
        try:
            size, control, flags, _ = self._socket.recvmsg_into(
                [self._scratch], _CONTROL_BYTES, _RECEIVE_FLAGS
            )
        except BlockingIOError:
            return None
        except OSError as error:
            if _is_hang_up(error):
                raise EOFError from None
            raise
        if not size:
            raise EOFError
        # The kernel ends a read at the first write that carries descriptors: one group at most.
        if control or flags & _TRUNCATED:
            fds = [fd for _, _, data in control for fd in array.array("i", data)]
            for fd in () if _RECEIVE_FLAGS else fds:
                os.set_inheritable(fd, False)
            if flags & _TRUNCATED:
                close_all(fds)
                fds = []
            self._fd_groups.append(fds)
        self._unread += self._scratch[:size]
        return self._complete_messages()

    def _complete_messages(self) -> list[tuple[Any, list[int]]]:
        unread, messages = self._unread, []
        while len(unread) >= _HEADER.size:
            has_fds, length = _HEADER.unpack_from(unread)
            end = _HEADER.size + length
            if len(unread) < end:
                break
            first, *others = pickle.loads(memoryview(unread)[_HEADER.size : end])
            del unread[:end]
            messages.append((first, self._fd_groups.popleft() if has_fds else []))
            for message in others:
                messages.append((message, []))
        return messages

    def hang_up(self) -> None:
        """End the conversation, even if a forked child holds a copy of this end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        for fds in self._fd_groups:
            close_all(fds)
        for chunk in self._unsent:
            chunk.let_go()
        self._fd_groups.clear()
        self._unsent.clear()
        self._posted.clear()
        self._socket.close()
