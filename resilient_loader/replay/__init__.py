"""How a worker returns to a position, and what kind of source it reads."""
