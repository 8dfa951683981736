"""Scenarios for groups of hosts, by the number of hosts. `group` runs them."""
