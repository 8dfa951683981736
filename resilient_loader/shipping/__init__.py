"""Pickling a pipeline, and the settings that go with it, for the workers."""
