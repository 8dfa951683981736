"""The processes that a loader keeps, and shares among its runs."""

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


class ProcessPool:
    """One supervisor for each way of launching that is in use. Only the latest is kept warm.

    Any thread may call its methods, and so may a finalizer.
    """

    def __init__(self, on_event: Callable[[Event], object] | None) -> None:
        self.reporter = Reporter(on_event)
        self.journal = Journal()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._clients: dict[Launch, SupervisorClient] = {}
        self._users: set[User] = set()
        self._warm: Launch | None = None
        self._has_owner = True

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which must leave the parent's processes alone."""
        return os.getpid() != self._pid

    def acquire(self, user: User) -> SupervisorClient:
        """Start a supervisor and its template, unless they are running."""
        with self._lock:
            self._users.add(user)
            self._warm = user.launch if self._has_owner else None
            if (client := self._clients.get(user.launch)) is not None:
                return client
            client = self._clients[user.launch] = SupervisorClient(user.launch, self.reporter)
        try:
            client.start()  # outside the lock, since a finalizer may run on the new thread
        except BaseException:
            self._clients.pop(user.launch, None)
            client.stop()
            raise
        return client

    def release(self, user: User | None = None, *, keep_warm: bool = False) -> None:
        """End the processes that no run needs."""
        if self.is_inherited:
            return
        with self._lock:
            self._users -= {user}
            if not keep_warm:
                self._warm = None
            wanted = {self._warm, *(one.launch for one in list(self._users) if not one.has_ended)}
            spare = [self._clients.pop(launch, None) for launch in set(self._clients) - wanted]
        for client in filter(None, spare):  # outside the lock, which their threads may need
            client.stop()

    def disown(self) -> None:
        """The loader is gone, so no further pass will come."""
        self._has_owner = False
        self.release()
