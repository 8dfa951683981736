"""The well-known packages that a pipeline needs, which the template imports for its workers."""

import sys
import types
from collections.abc import Iterable

from resilient_loader.shipping.modules import is_the_users

SAFE_TO_FORK = (
    *("pyarrow.parquet", "pandas", "datasets", "PIL.Image", "torch"),
    *("sentencepiece", "tokenizers", "transformers", "optax", "flax", "orbax.checkpoint"),
)
"""A test imports each of them in a template, and finds it safe."""


def needed_by(modules: Iterable[str]) -> tuple[str, ...]:
    """The packages among these modules, and among what the user's own import at their top."""
    names = list(dict.fromkeys(modules))
    seen = set(names)
    for name in names:  # it grows
        module = sys.modules.get(name)
        if type(module) is types.ModuleType and (
            name == "__main__" or (module.__spec__ and is_the_users(module.__spec__))
        ):
            new = set(map(_module_of, list(vars(module).values()))) - seen
            names += new
            seen |= new
    packages = {name.partition(".")[0] for name in names}
    return tuple(name for name in SAFE_TO_FORK if name.partition(".")[0] in packages)


def _module_of(value: object) -> str:
    """A value's module, by type and dictionary: anything else would wake lazy modules."""
    if issubclass(type(value), types.ModuleType):
        return str(object.__getattribute__(value, "__dict__").get("__name__"))
    is_named = issubclass(type(value), type | types.FunctionType)
    return str((value if is_named else type(value)).__module__)
