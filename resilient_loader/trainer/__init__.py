"""The trainer's side of this host's supervisor: receiving batches and putting them in order."""
