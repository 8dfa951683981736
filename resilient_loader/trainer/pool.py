"""The supervisors of this process. Loaders that are launched alike share one."""

import os
import threading
from collections.abc import Callable
from typing import Protocol

from resilient_loader.events import Event
from resilient_loader.shipping.modules import Journal
from resilient_loader.trainer.client import SupervisorClient
from resilient_loader.trainer.launch import Launch
from resilient_loader.trainer.reporter import Reporter


class User(Protocol):
    @property
    def launch(self) -> Launch: ...

    @property
    def has_ended(self) -> bool: ...


class _Shared:
    """The supervisors of this process. `pools` are those that want one now."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self.lock = threading.RLock()
        self.clients: dict[Launch, SupervisorClient] = {}
        self.pools: set[ProcessPool] = set()


_shared = _Shared()


class ProcessPool:
    """One loader's claim on supervisors: those of its runs, and the latest for its next pass.

    Any thread may call its methods, and so may a finalizer.
    """

    def __init__(self, on_event: Callable[[Event], object] | None) -> None:
        self.reporter = Reporter(on_event)
        self._journal: Journal | None = None
        self._pid = os.getpid()
        self._users: set[User] = set()
        self._warm: Launch | None = None
        self._has_owner = True

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which must leave the parent's processes alone."""
        return os.getpid() != self._pid

    def journal(self) -> Journal:
        """The versions of the modules that workers are to run. A reload needs another template."""
        while self._journal is None or not self._journal.update():
            running = (launch.journal for launch in list(_shared.clients)[::-1])
            self._journal = next(filter(Journal.suits_a_new_loader, running), None) or Journal()
        return self._journal

    def acquire(self, user: User) -> SupervisorClient:
        """Start a supervisor and its template, unless they are running."""
        launch = user.launch
        with _shared.lock:
            self._users.add(user)
            self._warm = launch if self._has_owner else None
            _shared.pools.add(self)
            if (client := _shared.clients.get(launch)) is not None and not client.has_crashed:
                client.reporter = self.reporter
                return client
            client = _shared.clients[launch] = SupervisorClient(launch, self.reporter)
        try:
            client.start()  # outside the lock, since a finalizer may run on the new thread
        except BaseException:
            _shared.clients.pop(launch, None)
            client.stop()
            raise
        return client

    def release(self, user: User | None = None, *, keep_warm: bool = False) -> None:
        """End the processes that no loader needs."""
        if self.is_inherited:
            return
        with _shared.lock:
            self._users -= {user}
            if not keep_warm:
                self._warm = None
            if not (self._users or self._warm):
                _shared.pools.discard(self)
            wanted = {launch for pool in list(_shared.pools) for launch in pool._wanted()}
            idle = [_shared.clients.pop(launch, None) for launch in set(_shared.clients) - wanted]
        for client in filter(None, idle):  # outside the lock, which their threads may need
            client.stop()

    def _wanted(self) -> set[Launch | None]:
        return {self._warm, *(one.launch for one in list(self._users) if not one.has_ended)}

    def disown(self) -> None:
        """The loader is gone, so no further pass will come."""
        self._has_owner = False
        self.release()
