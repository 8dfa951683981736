"""Waits on channels and other descriptors together, and never blocks on a write."""

import select
from collections.abc import Callable
from typing import Any, NamedTuple

from resilient_loader.core.messages import Notice
from resilient_loader.transport.channel import Channel

OnMessage = Callable[[Any, list[int]], None]

_RETRY_SECONDS = 0.02
_TOO_MANY_IN_FLIGHT = Notice(
    "descriptors in flight",
    "the kernel keeps refusing to pass descriptors (ETOOMANYREFS), so workers may fail to start. "
    "This user's processes have more in flight than `ulimit -n`; raise that limit.",
)


class _Line(NamedTuple):
    on_message: OnMessage
    on_hangup: Callable[[], None]


class Poller:
    def __init__(self, on_notice: Callable[[Notice], None] = lambda _: None) -> None:
        self._on_notice = on_notice
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._lines: dict[Channel, _Line] = {}
        self._unflushed: set[Channel] = set()
        self._congested: set[Channel] = set()

    def watch(self, fd: int, on_readable: Callable[[], object]) -> None:
        self._handlers[fd] = on_readable
        self._poll.register(fd, select.POLLIN)

    def connect(
        self, channel: Channel, on_message: OnMessage, on_hangup: Callable[[], None]
    ) -> None:
        self._lines[channel] = _Line(on_message, on_hangup)
        self.watch(channel.fileno(), lambda: self._read(channel))

    def disconnect(self, channel: Channel) -> None:
        """Stop listening. The channel stays open."""
        if self._lines.pop(channel, None):
            del self._handlers[channel.fileno()]
            self._poll.unregister(channel.fileno())
            self._congested.discard(channel)

    def post(self, channel: Channel, message: object, *fds: int, owner: object = None) -> None:
        channel.post(message, fds, owner=owner)
        self._unflushed.add(channel)

    def touch(self, channels: set[Channel]) -> None:
        """Note that messages were posted to these directly."""
        self._unflushed |= channels

    def drain(self, channel: Channel) -> None:
        """Hear all that has arrived."""
        while channel in self._lines and self._read(channel):
            pass

    def wait(self, timeout_seconds: float) -> None:
        """Write what is posted, wait for something to read, and call its handler."""
        self._flush()
        if self._unflushed:  # no event tells when refused descriptors would be taken
            timeout_seconds = min(timeout_seconds, _RETRY_SECONDS)
        # Looked up before any runs, since a handler may close a descriptor and reuse its number.
        ready = [self._handlers[fd] for fd, _ in self._poll.poll(timeout_seconds * 1000)]
        for handler in ready:
            handler()

    def _flush(self) -> None:
        channels, self._unflushed = self._unflushed | self._congested, set()
        for channel in channels:
            if channel not in self._lines:
                continue
            channel.flush()
            if channel.is_refused:
                self._unflushed.add(channel)
            if channel.has_given_up:
                channel.has_given_up = False
                self._on_notice(_TOO_MANY_IN_FLIGHT)
            needs_room = channel.backlog and not channel.is_refused
            if needs_room != (channel in self._congested):
                self._congested ^= {channel}
                self._poll.modify(channel, select.POLLIN | select.POLLOUT * needs_room)

    def _read(self, channel: Channel) -> bool:
        line = self._lines.get(channel)
        if line is None:
            return False
        try:
            messages = channel.receive()
        except EOFError:
            self.disconnect(channel)
            line.on_hangup()
            return False
        for message, fds in messages or ():
            line.on_message(message, fds)
        return messages is not None
