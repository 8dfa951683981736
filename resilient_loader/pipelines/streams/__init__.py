"""Bookmarks: small JSON texts from which a lane that reads streams can be entered again.

Each stream notes an anchor every so many records, and tags the record numbers in its states with
the newest one. grain's stages keep those states for as long as they need the records, so a lane's
state names the anchors that it needs, and grain's own `set_state` carries them back down.
"""

from resilient_loader.pipelines.streams.bookmarks import Bookmarks
from resilient_loader.pipelines.streams.coverage import attach, offers_position
from resilient_loader.pipelines.streams.places import CutShort, Mismatch

__all__ = ["Bookmarks", "CutShort", "Mismatch", "attach", "offers_position"]
