"""Runs a lane with less work than grain's own stages, and with the same batches and states.

Only exact types are recognised. Anything else, subclasses included, runs through grain.
"""
