"""Global arrays, and agreement between the hosts that hold them."""

from resilient_loader.devices.opener import GlobalStream
from resilient_loader.devices.options import DeviceOptions

__all__ = ["DeviceOptions", "GlobalStream"]
