"""Decides which imports go into the template, and whether spares should do the rest. No I/O."""

import itertools
from collections.abc import Iterable

from resilient_loader.core import messages as p


class ImportPlan:
    """Only installed modules and `preload` go into a template: forks share what an import made."""

    def __init__(self, config: p.Configure, *, can_fork: bool) -> None:
        self._can_fork, self._slow = can_fork, config.slow_import_seconds
        self._wanted = dict.fromkeys(config.preload)
        self._refused = {p.SET_UP}
        self._in_template: set[str] = set()
        self._seconds: dict[str, float] = {}
        self._own_seconds = 0.0
        self._prepare = p.Prepare(b"", ())

    def want(self, names: Iterable[str]) -> bool:
        """Return whether one of them is new."""
        known = len(self._wanted)
        self._wanted.update(dict.fromkeys(names))
        return len(self._wanted) > known

    def learn(self, report: p.Imported) -> None:
        names = tuple(dict.fromkeys(self._prepare.names + report.prepare.names))
        self._prepare = p.Prepare(report.prepare.settings, names)
        self._seconds |= report.installed
        self._own_seconds = max(self._own_seconds, report.own_seconds)
        if sum(s for name, s in self._seconds.items() if name not in self._wanted) > self._slow:
            self.want(self._seconds)

    def untried(self) -> tuple[str, ...]:
        """None after a refused one, since they may import it, or read what it sets up."""
        allowed = itertools.takewhile(lambda name: name not in self._refused, self._wanted)
        return tuple(name for name in allowed if self._can_fork and name not in self._in_template)

    def accept(self, names: Iterable[str]) -> None:
        self._in_template.update(names)

    def refuse(self, name: str) -> None:
        self._refused.add(name)

    def start_again(self) -> None:
        """The template is a fresh interpreter."""
        self._refused, self._in_template = {p.SET_UP}, set()

    def for_spares(self) -> p.Prepare | None:
        """What spares should do, if a new worker would be slow without one."""
        left = sum(s for name, s in self._seconds.items() if name not in self._in_template)
        return self._prepare if self._own_seconds + left > self._slow else None
