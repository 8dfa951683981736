"""Segments, channels and the encoding of batches. Nothing here knows of grain."""
