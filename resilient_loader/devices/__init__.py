"""Global arrays, and agreement between the hosts that hold them."""

from resilient_loader.devices.opener import GlobalOpener
from resilient_loader.devices.options import DeviceOptions

__all__ = ["DeviceOptions", "GlobalOpener"]
