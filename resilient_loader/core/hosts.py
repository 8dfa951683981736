"""Which of JAX's hosts this process is."""

import jax


def this_process() -> tuple[int, int]:
    """The index of this host, and the number of hosts."""
    return jax.process_index(), jax.process_count()
