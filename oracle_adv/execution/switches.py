"""Sparing host code the samples whose results are not wanted.

A compiled program has a fixed number of rows. Some may be padding, or samples that have finished
while others go on. Inside XLA such rows cost next to nothing, so they are computed and ignored. A
solver outside JAX may take an hour for each, so it carries a switch that tells it which to skip.
"""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike, Bool, PyTree

from ..core import trees


class HostSwitch(eqx.Module):
    """Marks a part of a model or an oracle that runs outside JAX.

    Attributes:
        on: Whether this sample's result is wanted. `None` means that it always is.
        workers: How many samples the host code can work on at once.
        is_direct: Whether it is reached through a `HostCall`, and not by a user's own callback.
        takes_all: Whether it is best given all samples together, so that no worker stands idle.
    """

    on: Bool[Array, ""] | None = None
    workers: int = eqx.field(default=1, static=True)
    is_direct: bool = eqx.field(default=False, static=True)
    takes_all: bool = eqx.field(default=False, static=True)


def only_if[T](wanted: Bool[ArrayLike, ""], tree: T) -> T:
    """A copy of the tree, whose host code skips this sample unless it is `wanted`."""

    if wanted is True:
        return tree

    def restrict(node: Any) -> Any:
        if not _is_switch(node):
            return node
        return trees.replace(node, on=wanted if node.on is None else node.on & wanted)

    return jax.tree.map(restrict, tree, is_leaf=_is_switch)


def host_switches(tree: PyTree) -> list[HostSwitch]:
    """All the switches in a tree. There are none if it runs wholly in JAX."""
    return trees.instances(tree, HostSwitch)


def has_direct_host(tree: PyTree) -> bool:
    """Whether a tree holds an `ExternalOracle` or a `TorchModel`."""
    return any(switch.is_direct for switch in host_switches(tree))


def _is_switch(node: Any) -> bool:
    return isinstance(node, HostSwitch)
