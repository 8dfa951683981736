"""Split a grain pipeline into lanes, run one, and translate its state.

This package is alone in using `grain._src` and the private attributes of grain's objects.
"""
