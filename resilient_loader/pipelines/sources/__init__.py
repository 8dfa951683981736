"""Each kind of source: its place, its share for a lane, and whether it has changed.

A bookmark is a small JSON text from which a lane that reads streams can be entered again.
Each stream notes an entry point every so many records, and tags the record numbers in its states
with the newest one. grain's stages keep those states while they need the records, so a lane's
state names the entry points that it needs, and grain's own `set_state` carries them back down.
"""
