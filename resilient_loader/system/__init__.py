"""Every call that is particular to an operating system."""
