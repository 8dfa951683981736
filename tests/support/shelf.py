"""Keeps supervisors and their templates from test to test, since each takes seconds to start.

Every loader still has its own pool, reporter and workers. Only where its pool would start a
supervisor does it borrow an idle one that was launched alike, and where the pool would end it, it
gives it back. One that has met a fault of its own is really ended. A test that is about the start
or the end of these processes is marked `cold`, and borrows nothing.
"""

import contextlib
import os

import psutil

from resilient_loader.trainer.client import SupervisorClient

_MOST_IDLE = 6  # a template holds some hundreds of megabytes
# A worker imports the module of the test whose stages it runs, and so these, at every fork.
_IMPORTED_BY_TESTS = ("pytest", "support.helpers", "support.shapes")


class Shelf:
    def __init__(self, scratch):
        self.lends, self.preload = True, ()
        self._scratch = str(scratch)
        self._idle = []  # without a lock, since a finalizer may give one back on any thread

    def client(self, launch, reporter):
        """Stands in for `SupervisorClient`."""
        env = tuple(pair for pair in launch.env if pair[0] != "PYTEST_CURRENT_TEST")
        # No other test would launch from this one's folder, and its modules may be edited.
        if not self.lends or self._scratch in repr((env, launch.directory, launch.path)):
            return SupervisorClient(launch, reporter)
        config = launch.config._replace(
            modules=(*launch.config.modules, *_IMPORTED_BY_TESTS),
            preload=tuple(dict.fromkeys(launch.config.preload + self.preload)),
        )
        launch = launch._replace(env=env, config=config)
        for kept in self._idle[::-1]:
            if kept.serves(launch):
                self._idle.remove(kept)
                return _Loan(kept, reporter, self._idle.append)
        return _Loan(_Kept(launch), reporter, self._idle.append)

    def holds(self):
        """The processes, descriptors and threads that idle supervisors need. No worker is one."""
        return {thing for kept in list(self._idle) for thing in kept.holds()}

    def tidy(self, most=_MOST_IDLE):
        """End those that are spoiled, and those that have been idle longest."""
        for age, kept in enumerate(self._idle[::-1]):
            if age >= most or not kept.is_sound:
                self._idle.remove(kept)
                kept.client.stop()


class _Kept:
    """A supervisor's client. As that client's reporter, it passes reports to the borrower's."""

    def __init__(self, launch):
        self.reporter, self.is_sound = None, True
        self._launch = launch
        self.client = SupervisorClient(launch, self)
        self.client.start()

    def serves(self, launch):
        ours = self._launch
        return (
            self.is_sound
            and launch._replace(journal=ours.journal) == ours
            and ours.journal.update()
        )

    def __getattr__(self, name):
        def report(*arguments):
            if arguments[-1] is None:  # it is of no lane, so of the template or the supervisor
                self.is_sound = False
            if reporter := self.reporter:
                getattr(reporter, name)(*arguments)

        return report

    def holds(self):
        client = self.client
        things, fds = {client._thread}, [client._wakeup.fd, *self._launch.journal._fds]
        with contextlib.suppress(OSError, psutil.Error):  # the check is repeated until it settles
            if supervisor := client._supervisor:
                children = psutil.Process(supervisor.pid).children()
                # Workers lead groups of their own.
                templates = [one.pid for one in children if os.getpgid(one.pid) != one.pid]
                things |= {supervisor.pid, *templates[:1]}
                fds.append(supervisor.channel.fileno())
            things |= {(str(fd), os.readlink(f"/proc/self/fd/{fd}")) for fd in fds}
        return things


class _Loan:
    def __init__(self, kept, reporter, give_back):
        self._kept, self._give_back = kept, give_back
        kept.reporter = reporter

    def __getattr__(self, name):
        return getattr(self._kept.client, name)

    def start(self):
        """It is running already."""

    def stop(self):
        self._kept.reporter = None
        if self._kept.is_sound:
            self._give_back(self._kept)
        else:
            self._kept.client.stop()
