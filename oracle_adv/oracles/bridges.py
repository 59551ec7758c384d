"""Models from another framework, whose derivatives are known only once they have been tried."""

import abc

import equinox as eqx
from jaxtyping import PyTree

from ..core import trees


class AbstractBridgedModel(eqx.Module):
    """A model, or a part of one, that tests itself on the first input that it is given."""

    @property
    @abc.abstractmethod
    def is_tested(self) -> bool:
        """Whether that has happened."""

    @property
    @abc.abstractmethod
    def has_vjp(self) -> bool:
        """Whether its VJP can be relied on. It is true until a test shows otherwise."""

    @property
    @abc.abstractmethod
    def has_jvp(self) -> bool:
        """Whether its JVP can be relied on. It is true until a test shows otherwise."""


def bridged_parts(model: PyTree) -> list[AbstractBridgedModel]:
    """All such parts of a model."""
    return trees.instances(model, AbstractBridgedModel)
