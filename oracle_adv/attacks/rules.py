"""How an attack steps: the protocol, and the paper's rules."""

import abc
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from ..constraints.protocol import Region, Scalar, Vector
from ..core import trees
from ..core.arguments import check_positive


class Probe(eqx.Module):
    """The objective and its gradient at one allowed point.

    Attributes:
        z: The point, in the units of the radius.
        value: The objective.
        gradient: Its gradient in z.
        weight: The factor from that to the raw gradient, which is that of ||e||^q / q.
    """

    z: Vector
    value: Scalar
    gradient: Vector
    weight: Scalar


class AbstractRule(eqx.Module):
    """Proposes the next point of one sample's search.

    A rule sees only points with a valid, non-zero gradient. The driver projects each proposal,
    and backs off from those where the oracle fails.

    Attributes:
        returns_best: Whether the attack returns its best point instead of its last.
    """

    returns_best: eqx.AbstractClassVar[bool]

    def init(self, region: Region, steps: int) -> Any:
        """The rule's state, a pytree of arrays, for a search of this many gradients."""
        return None

    @abc.abstractmethod
    def step(
        self, region: Region, probe: Probe, state: Any, key: PRNGKeyArray
    ) -> tuple[Vector, Any]:
        """The next point and state."""


class Add(AbstractRule):
    """Projected gradient ascent: z <- project(z + step_size * direction).

    Attributes:
        step_size: In the units of the radius. With `Flips`, the new flips in each step.
        steepest: Whether the direction is the steepest of unit norm, such as the sign for
            p = infinity, or the raw gradient.
    """

    step_size: Float[Array, ""] = eqx.field(converter=trees.parameter)
    steepest: bool = eqx.field(default=True, static=True)
    returns_best: ClassVar[bool] = False

    def __check_init__(self):
        check_step_size(self.step_size)

    def step(self, region: Region, probe: Probe, state: None, key: PRNGKeyArray):
        g = probe.gradient if self.steepest else probe.weight * probe.gradient
        return region.move(probe.z, g, self.step_size, self.steepest), None


class Replace(AbstractRule):
    """Drops the old perturbation and spends the whole budget along the new gradient.

    Attributes:
        steepest: Whether the direction is the steepest one, or the gradient scaled to unit norm.
            They are the same for p = 2 and for `Flips`.
    """

    steepest: bool = eqx.field(default=True, static=True)
    returns_best: ClassVar[bool] = False

    def step(self, region: Region, probe: Probe, state: None, key: PRNGKeyArray):
        return region.boundary(probe.gradient, self.steepest), None


def check_step_size(step_size: Array) -> None:
    """Raises unless this is one positive number."""
    check_positive("step_size", step_size)
    if step_size.ndim:
        raise ValueError(f"`step_size` must be one number, but has shape {step_size.shape}.")
