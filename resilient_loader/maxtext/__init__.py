"""MaxText with no edits: `install()`, or `python -m resilient_loader.maxtext CONFIG.yml ...`."""

from typing import Any

__all__ = ["install"]


def install(**options: Any) -> None:
    """Run the `hf` and `grain` pipelines that MaxText builds from now on in supervised workers.

    Call it once, after importing the trainer and before running it.

    Args:
        **options: Those of `ResilientLoader` and `Recovery`, unless MaxText's own keys decide them.

    Raises:
        ConfigError: An option or this MaxText is not supported. Nothing has been changed then.
    """
    # Not at the top: workers import this package, and have no use for MaxText's trainer.
    from resilient_loader.adoption.options import for_the_loader
    from resilient_loader.maxtext import _options, _versions

    options = for_the_loader(options, _options.REFUSALS)
    _versions.check()

    from resilient_loader.maxtext import _hooks

    _hooks.install(options)
