"""A peer that is gone looks the same on every system."""

import errno
import socket

import pytest

from resilient_loader.transport.channel import Channel


class Failing(socket.socket):
    def sendmsg(self, *arguments):
        raise OSError(self.number, "a mock")

    recvmsg_into = sendmsg


@pytest.mark.parametrize("number", [errno.EPIPE, errno.ECONNRESET, errno.ENOTCONN])
def test_each_error_for_a_lost_peer_ends_the_conversation(number):
    with Failing(socket.AF_UNIX) as sock:
        sock.number, channel = number, Channel(sock, blocking=False)
        channel.send("lost")
        assert channel.peer_is_gone
        assert not channel.backlog
        with pytest.raises(EOFError):
            channel.receive()
