"""Every call that is particular to an operating system.

`kernel` is `linux` or `portable`, which have the same functions. Setting RESILIENT_LOADER_PORTABLE
chooses the second on Linux too, so that it can be tested there.
"""

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING or (sys.platform == "linux" and not os.environ.get("RESILIENT_LOADER_PORTABLE")):
    from resilient_loader.system import linux as kernel
else:
    from resilient_loader.system import portable as kernel

__all__ = ["kernel"]
