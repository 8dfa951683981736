"""A pytree registration is read back from JAX, and makes another class flatten alike."""

import dataclasses

import jax
import pytest

from resilient_loader.shipping import pytrees


def pair():
    return dataclasses.make_dataclass("Pair", ["left", "name", "right"], frozen=True)


@pytest.mark.parametrize("as_dataclass", [True, False])
def test_a_registration_is_carried_to_a_copy_of_the_class(as_dataclass):
    original, copy = pair(), pair()
    if as_dataclass:
        jax.tree_util.register_dataclass(original, ["right", "left"], ["name"])
    else:
        flatten = lambda one: ((one.right, one.left), one.name)  # noqa: E731
        jax.tree_util.register_pytree_node(original, flatten, lambda n, c: copy(c[1], n, c[0]))
    assert not pytrees.is_registered(copy)
    pytrees.register(copy, pytrees.registrations({original}.__contains__)[original])
    assert jax.tree.leaves(copy(1, "kept", 2)) == [2, 1]
    assert jax.tree.map(lambda leaf: -leaf, copy(1, "kept", 2)) == copy(-1, "kept", -2)
