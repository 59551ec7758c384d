"""How an attack steps: the protocol, and the paper's rules that keep no state."""

import abc
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from ..constraints.protocol import Region, Scalar, Vector
from ..core import trees
from ..core.arguments import check_positive


class Probe(eqx.Module):
    """The objective and its gradient at one allowed point, as a step rule receives them.

    Attributes:
        z: The point, as a flat vector in the units of the radius. Zero is the clean input.
        value: The objective there.
        gradient: The objective's gradient with respect to z.
        weight: The factor that turns `gradient` into the *raw gradient*. An objective is usually
            a q-norm ||e|| of the error, while some algorithms are written for ||e||^q / q. The
            gradient of that is `weight * gradient`. Rules that use only its direction ignore it.
    """

    z: Vector
    value: Scalar
    gradient: Vector
    weight: Scalar


class AbstractRule(eqx.Module):
    """Proposes the next point of one sample's search.

    A new rule sets `returns_best` and implements `step`, and `init` if it keeps a state.
    [The guide](extending.md#a-step-rule) has an example.

    A rule need not handle failures. The search projects each proposal onto the constraint. Where
    a solve fails or the gradient is zero, it discards the rule's answer and its new state, and
    goes halfway back to the last good point.

    Attributes:
        returns_best: Whether the attack returns the best point that it saw, instead of the last.
    """

    returns_best: eqx.AbstractClassVar[bool]

    def init(self, region: Region, steps: int) -> Any:
        """The state before the first step: a pytree of arrays, or by default `None`.

        Args:
            region: The allowed points around this sample.
            steps: How many gradients the search will evaluate.
        """
        return None

    @abc.abstractmethod
    def step(
        self, region: Region, probe: Probe, state: Any, key: PRNGKeyArray
    ) -> tuple[Vector, Any]:
        """Returns the next point to evaluate, and the new state.

        Args:
            region: The allowed points around this sample.
            probe: The point that was just evaluated, with the objective and its gradient.
            state: What `init` or the previous step returned. Its shapes and dtypes must stay.
            key: A fresh random key.
        """


class Add(AbstractRule):
    """Projected gradient ascent with a fixed step size: z <- project(z + step_size * direction).

    Here z is the perturbation. For instance, `rule=Add(0.05)` with `LpBall(0.5, p=math.inf)` is the
    usual PGD attack, with steps of a tenth of the radius. The attack returns its last point.

    Attributes:
        step_size: In the units of the radius. With `Flips`, it is the new flips in each step.
        steepest: If true, the default, the direction is the steepest one of unit norm, such as the
            sign of the gradient for p = infinity. If false, it is the raw gradient, that of
            ||e||^q / q for the error e and the objective's exponent q, so that steps grow with e.
    """

    step_size: Float[Array, ""] = eqx.field(converter=trees.parameter)
    steepest: bool = eqx.field(default=True, static=True)
    returns_best: ClassVar[bool] = False

    def __check_init__(self):
        check_step_size(self.step_size)

    def step(
        self, region: Region, probe: Probe, state: None, key: PRNGKeyArray
    ) -> tuple[Vector, None]:
        gradient = probe.gradient if self.steepest else probe.weight * _uphill(region, probe)
        return region.move(probe.z, gradient, self.step_size, steepest=self.steepest), None


class Replace(AbstractRule):
    """Drops the old perturbation, and goes the whole radius along the new gradient.

    It has no step size, and gains much in a few steps, so training uses it by default. In a 2-norm
    ball it is power iteration. The attack returns its last point.

    Attributes:
        steepest: If true, the default, the direction is the steepest one of unit norm. If false,
            it is the gradient scaled to unit norm. They are the same for p = 2 and for `Flips`.
    """

    steepest: bool = eqx.field(default=True, static=True)
    returns_best: ClassVar[bool] = False

    def step(
        self, region: Region, probe: Probe, state: None, key: PRNGKeyArray
    ) -> tuple[Vector, None]:
        gradient = probe.gradient if self.steepest else _uphill(region, probe)
        return region.boundary(gradient, steepest=self.steepest), None


def _uphill(region: Region, probe: Probe) -> Vector:
    """The gradient as a direction to move in. They differ only if the set is stretched."""
    return region.stretch(region.stretch(probe.gradient))


def check_step_size(step_size: Array) -> None:
    """Raises unless this is one positive number."""
    check_positive("step_size", step_size)
    if step_size.ndim != 0:
        raise ValueError(f"`step_size` must be one number, but has shape {step_size.shape}.")
