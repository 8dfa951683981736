"""Parts of grain that are in different places in the supported versions."""

try:
    from grain._src.python.dataset.transformations import random_map as random_mapping
except ImportError:  # grain 0.2.18
    from grain._src.python.dataset.transformations import map as random_mapping

__all__ = ["random_mapping"]
