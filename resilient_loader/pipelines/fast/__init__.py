"""Quicker ways to do what grain does, which the nodes use, and the threads that read records."""
