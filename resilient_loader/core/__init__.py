"""Messages, positions, and the interfaces between the parts of the loader."""
