"""Global arrays, and agreement between the hosts that hold them."""

from resilient_loader.devices.options import DeviceOptions
from resilient_loader.devices.stream import GlobalStream

__all__ = ["DeviceOptions", "GlobalStream"]
