"""A refusal to pass descriptors is waited out. It is mocked, since the real count is the user's."""

import errno
import socket
import textwrap

import numpy as np
import pytest
from support.helpers import script_env, take, wait_for
from support.parts import Rows, data_loader

from resilient_loader import ResilientLoader
from resilient_loader.transport import channel
from resilient_loader.transport.poller import Poller

REFUSE_THRICE = textwrap.dedent("""
    import errno, itertools, os, socket

    def sendmsg(self, buffers, rights=(), *rest, send=socket.socket.sendmsg, n=itertools.count(1)):
        if rights and next(n) % 4:
            open(os.path.join(os.path.dirname(__file__), f"refused.{os.getpid()}"), "w").close()
            raise OSError(errno.ETOOMANYREFS, "a mock")
        return send(self, buffers, rights, *rest)

    socket.socket.sendmsg = sendmsg
""")


@pytest.mark.cold
def test_the_trainer_and_the_supervisor_wait_a_refusal_out(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(REFUSE_THRICE)
    monkeypatch.setattr(socket.socket, "sendmsg", socket.socket.sendmsg)  # to have it put back
    exec(REFUSE_THRICE, {"__file__": str(tmp_path / "trainer")})
    events, env = [], {"PYTHONPATH": f"{tmp_path}:{script_env()['PYTHONPATH']}"}
    pipeline = data_loader(Rows(80, width=1 << 14), workers=1)
    with iter(ResilientLoader(pipeline, worker_env=env, on_event=events.append)) as iterator:
        batches = take(iterator, 10)
        assert iterator.stats().shared_bytes
        assert np.concatenate(batches + take(iterator))[:, -1].tolist() == [*range(80)]
    assert len(list(tmp_path.glob("refused.*"))) == 2
    assert events == []


def test_a_lasting_refusal_is_named_and_not_spun_on(monkeypatch):
    class Refusing(socket.socket):
        def sendmsg(self, buffers, rights, flags):
            if rights:
                tries.append(None)
                raise OSError(errno.ETOOMANYREFS, "a mock")
            return super().sendmsg(buffers, rights, flags)

    monkeypatch.setattr(channel, "_REFUSAL_SECONDS", 0.2)
    tries, notices, heard, (one, other) = [], [], [], socket.socketpair()
    with Refusing(fileno=one.detach()) as ours, other:
        poller, ends = (
            Poller(notices.append),
            [channel.Channel(s, blocking=False) for s in (ours, other)],
        )
        for end in ends:
            poller.connect(end, lambda *message: heard.append(message), pytest.fail)
        poller.post(ends[0], "first", other.fileno())
        poller.post(ends[0], "second")
        wait_for(lambda: poller.wait(5) or len(heard) == 2)
    assert heard == [("first", []), ("second", [])]
    assert len(tries) <= 12
    assert ["ulimit -n" in notice.text for notice in notices] == [True]
