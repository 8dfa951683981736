"""Compares this library with a grain that it was not tested against, in a process of its own.

Run as a module, it fails if the core differs. Otherwise its last line says, as JSON, how the fast
path differs.
"""
