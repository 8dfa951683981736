"""The main script, whose top level grain's workers run, and so ours do."""

import ast
import dataclasses
import functools
import importlib.machinery
import os
import sys
import threading
import tokenize
import types

from resilient_loader.errors import ConfigError
from resilient_loader.shipping import modules

SPAWNED_NAME = "__mp_main__"
"""What `multiprocessing` calls the main script in the processes that it starts."""

_GUARDS = {"__name__ == '__main__'", "'__main__' == __name__"}


@dataclasses.dataclass(frozen=True)
class Script:
    """The main script. `name` is its module's, if it was run with `python -m`."""

    path: str
    name: str
    text: str

    def run(self) -> None:
        """Run the trainer's script in a worker."""
        module = types.ModuleType(SPAWNED_NAME)
        module.__file__, module.__package__ = self.path, self.name.rpartition(".")[0]
        if self.name:
            module.__spec__ = importlib.machinery.ModuleSpec(self.name, None, origin=self.path)
        sys.modules["__main__"] = sys.modules[SPAWNED_NAME] = module
        modules.show_as(self.path, self.text)
        exec(compile(self.text, self.path, "exec", dont_inherit=True), vars(module))


def main_script() -> Script | None:
    """The script as it was when it was first asked for, so that later edits do not matter."""
    main = sys.modules["__main__"]
    path, name = getattr(main, "__file__", ""), getattr(getattr(main, "__spec__", None), "name", "")
    # By its running code too, since a shell may run an edited script again.
    text = _text(path, getattr(_top_level_frame(), "f_code", None)) if path else None
    return None if text is None else Script(os.path.abspath(path), name, text)


def for_workers(import_main: bool | None, *, has_own_workers: bool) -> Script | None:
    """The script, if workers are to run it."""
    script = main_script()
    if import_main and script is None:
        raise ConfigError(
            "import_main=True needs a main script that is a readable Python file; in a notebook or "
            "a shell, move the set-up into a module, and name that in preload="
        )
    if import_main is not None or script is None:
        return script if import_main else None
    # `multiprocessing` leaves these alone, since they are seldom guarded.
    left_alone = script.name.rpartition(".")[2] == "__main__" or "ipykernel" in script.name
    return script if has_own_workers and not left_alone and _is_guarded(script) else None


@functools.cache
def _text(path: str, _: object = None) -> str | None:
    try:
        with tokenize.open(path) as file:
            text = file.read()
        _statements(text)
    except (OSError, SyntaxError, ValueError):
        return None
    return text


@functools.cache
def _statements(text: str) -> list[ast.stmt]:
    return ast.parse(text).body


def _is_guard(statement: ast.AST) -> bool:
    if not isinstance(statement, ast.If):
        return False
    test = statement.test
    joined = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
    return any(
        ast.unparse(part) in _GUARDS for part in (ast.iter_child_nodes(test) if joined else [test])
    )


def _top_level_frame() -> types.FrameType | None:
    frame, found = sys._current_frames().get(threading.main_thread().ident or 0), None
    while frame is not None:
        if frame.f_globals is vars(sys.modules["__main__"]) and frame.f_code.co_name == "<module>":
            found = frame
        frame = frame.f_back
    return found


def _is_guarded(script: Script) -> bool:
    """Whether the script's top level has got here from within `if __name__ == "__main__":`."""
    if sys.modules["__main__"].__name__ == SPAWNED_NAME:  # it has been imported once already
        return True
    line = getattr(_top_level_frame(), "f_lineno", 0)
    return any(
        isinstance(node, ast.If)
        and _is_guard(node)
        and node.lineno <= line <= (node.body[-1].end_lineno or 0)
        for statement in _statements(script.text)
        if statement.lineno <= line <= (statement.end_lineno or 0)
        for node in ast.walk(statement)
    )
