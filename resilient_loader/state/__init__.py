"""Saved states: parsing, comparing, writing, merging, and their files."""
