"""Which records an element was made from, and which one an exception came from."""
