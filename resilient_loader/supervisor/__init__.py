"""The process that owns the segments and the workers. It imports no grain, JAX or user code."""
