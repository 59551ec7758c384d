"""Layers and weights that a Flax NNX model uses in several places.

To JAX a model is a tree, so any `jax.tree.map` makes a separate copy for each of those places.
"""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from .frameworks import is_flax

Place = tuple[int, ...]  # The index of the child at each level of a pytree.
Sharing = tuple[tuple[Place, Place], ...]  # Each later place of a part, and its first place.


def find_sharing(model: PyTree) -> Sharing:
    """Where the same Flax module or variable appears again."""
    first_places: dict[int, Place] = {}
    sharing = []

    def visit(node: Any, place: Place) -> None:
        if is_flax(node) and first_places.setdefault(id(node), place) != place:
            sharing.append((place, first_places[id(node)]))
        elif not _is_leaf(node):
            for index, child in enumerate(eqx.tree_flatten_one_level(node)[0]):
                visit(child, (*place, index))

    visit(model, ())
    return tuple(sharing)


def with_sharing[T](model: T, sharing: Sharing) -> T:
    """The model, in which each shared part is again the very object at its first place."""
    first_places = dict(sharing)
    built: dict[Place, Any] = {}

    def build(node: Any, place: Place) -> Any:
        if place in first_places:
            return built[first_places[place]]
        if not _is_leaf(node):
            children, structure = eqx.tree_flatten_one_level(node)
            node = structure.unflatten([build(c, (*place, i)) for i, c in enumerate(children)])
        built[place] = node
        return node

    return build(model, ()) if sharing else model


def _is_leaf(node: Any) -> bool:
    return node is None or jax.tree_util.all_leaves([node])
