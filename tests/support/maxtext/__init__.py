"""What the tests of MaxText run and read. Use it only from `tests/maxtext`, under its guard."""
