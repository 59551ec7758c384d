"""The objective's gradient at one point: exact where there are VJPs, estimated where not."""

import enum
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from ..constraints.protocol import Region, Scalar, Vector, perturb
from ..core import trees
from ..core.matrices import orthonormal
from ..core.norms import nonzero, norm, normalise
from ..core.status import Status, first_failure, require
from ..execution.loops import map_in_turn
from ..oracles import tasks
from ..oracles.error_operator import ErrorOperator, Evaluation
from ..oracles.protocol import AbstractOracle
from .objectives import AbstractObjective
from .rules import Probe


class GradientKind(enum.StrEnum):
    """Which derivatives a search or a metric had.

    Attributes:
        EXACT: The objective's own derivative.
        STOPPED: Its derivative with the target, or some frames, held constant.
        BORROWED: The derivative of another oracle, through `BorrowedGradient`.
        FINITE_DIFFERENCE: An estimate, since the oracle or the model lacks the derivative.
    """

    EXACT = "exact"
    STOPPED = "stopped"
    BORROWED = "borrowed"
    FINITE_DIFFERENCE = "finite difference"

    @staticmethod
    def of(oracle: AbstractOracle) -> "GradientKind":
        """The kind of the derivatives that an oracle has."""
        if not tasks.exact_derivatives(oracle):
            return GradientKind.BORROWED
        return GradientKind.STOPPED if tasks.detaches(oracle) else GradientKind.EXACT


class Reading(eqx.Module):
    """Everything that one gradient evaluation finds.

    Attributes:
        probe: The objective and its gradient, as a step rule sees them.
        evaluation: The outputs of the model and the oracle.
        status: The status of the evaluation and the gradient together.
        model_responds: Whether the model's part of the gradient is anything but zero.
    """

    probe: Probe
    evaluation: Evaluation
    status: Int[Array, ""]
    model_responds: Bool[Array, ""]

    @property
    def usable(self) -> Bool[Array, ""]:
        """Whether a rule can step from here."""
        return (self.status == 0) & jnp.any(self.probe.gradient != 0)


class Landscape(eqx.Module):
    """An objective as a function of the input, with only the solver work that it needs.

    Attributes:
        error: The model and the oracle. The oracle gives no target if the objective needs none,
            and no derivative if the objective stops the gradient there.
        objective: What to maximise.
        directions: The finite differences in each gradient. It is zero where there are VJPs.
    """

    error: ErrorOperator
    objective: AbstractObjective
    directions: int = eqx.field(static=True)

    def __init__(self, error: ErrorOperator, objective: AbstractObjective, directions: int):
        if not objective.needs_target:
            error = error.using(tasks.inputs_only(error.oracle))
        elif objective.stop_gradient:
            error = error.using(tasks.detach_target(error.oracle))
        self.error = error
        self.objective = objective
        self.directions = 0 if error.has_vjp else directions

    @property
    def kind(self) -> GradientKind:
        """Which gradient `read` gives."""
        if not self.error.has_vjp:
            return GradientKind.FINITE_DIFFERENCE
        return GradientKind.of(self.error.oracle)

    @property
    def sees_truth(self) -> bool:
        """Whether each `read` also gives the true error and label."""
        return self.objective.needs_target and not tasks.approximates(self.error.oracle)

    @property
    def solves(self) -> int:
        """The solver calls in one `read`."""
        oracle = self.error.oracle
        # If only the model lacks a VJP, a finite difference needs its input but no target.
        differenced = tasks.inputs_only(oracle) if oracle.has_vjp else oracle
        at_point = 1 if tasks.calls_solver(oracle) else 0
        nearby = self.directions if tasks.calls_solver(differenced) else 0
        return at_point + nearby

    def around(self, clean: Evaluation | None) -> "Landscape":
        """The landscape of one sample, for an oracle that approximates from its clean solve."""
        oracle = self.error.oracle
        if clean is None or not tasks.approximates(oracle):
            return self
        return trees.replace(
            self, error=self.error.using(tasks.for_search(oracle, clean.model_input))
        )

    def value(self, evaluation: Evaluation, clean: Evaluation | None) -> Scalar:
        """The objective, in the input's dtype."""
        value = jnp.asarray(self.objective(evaluation, clean))
        if value.shape != ():
            raise ValueError(f"The objective must be a scalar, but has shape {value.shape}.")
        return value.astype(trees.dtype_of(evaluation.input))

    def read(
        self,
        region: Region,
        z: Vector,
        clean: Evaluation | None,
        hint: Vector,
        key: PRNGKeyArray,
        *,
        active: Bool[ArrayLike, ""] = True,
    ) -> Reading:
        """Evaluates the objective and its gradient at one point.

        Args:
            region: The allowed points.
            z: The point.
            clean: The evaluation at the clean input, if the objective needs it.
            hint: A direction that an estimate should include, such as the last gradient, or zero.
            key: Draws the other directions of an estimate.
            active: False for a sample that has failed. The reading then fails too, with no solve.
        """
        x = region.input(z)
        evaluation, value, pullback = self.error.vjp(
            trees.nan_unless(active, x), lambda evaluation: self.value(evaluation, clean)
        )
        pulled = pullback(jnp.ones_like(value))
        gradient = trees.flatten(pulled.known.value) * region.unit
        if pulled.unknown is not None:
            gradient = _estimate_gradient(
                region,
                x,
                known=gradient,
                unknown=pulled.unknown,
                basis=_subspace(region, [gradient, z, hint], self.directions, key),
                step=self._difference_step(region, x),
                active=pulled.known.ok & active,
            )
        finite = require(trees.all_finite((value, gradient)), Status.GRADIENT_FAILED)
        weight = value ** (self.objective.power - 1)
        return Reading(
            probe=Probe(z=z, value=value, gradient=gradient, weight=weight),
            evaluation=evaluation,
            status=first_failure(pulled.known.status, finite),
            model_responds=pulled.model_responds,
        )

    def _difference_step(self, region: Region, x: PyTree[Array]) -> Scalar:
        """The length of a forward difference at x, in the units of the radius."""
        rounding = max(jnp.finfo(leaf.dtype).eps for leaf in jax.tree.leaves(x))
        noise = max(float(10 * rounding), self.error.oracle.noise, self.error.model.noise)
        unit = region.unit
        input_size = norm(jnp.where(unit != 0, trees.flatten(x) / nonzero(unit), 0))
        # Noise grows with the input, while the curvature that matters is on the radius's scale.
        noise_scale = nonzero(jnp.maximum(input_size, region.radius))
        curvature_scale = jnp.minimum(noise_scale, 4 * nonzero(region.radius))
        return jnp.sqrt(noise * noise_scale) * jnp.sqrt(curvature_scale)


def _subspace(
    region: Region, preferred: list[Vector], count: int, key: PRNGKeyArray
) -> Float[Array, "count size"]:
    """An orthonormal basis of the preferred directions that are not zero, and of random ones."""
    count = min(count, region.unit.size)
    random = jax.vmap(region.random_direction)(jax.random.split(key, count))
    given = jnp.stack([normalise(direction) for direction in preferred])[:count]
    given = jnp.where(jnp.any(given != 0, axis=1, keepdims=True), given, random[: len(given)])
    return orthonormal(random.at[: len(given)].set(given))


def _estimate_gradient(
    region: Region,
    x: PyTree[Array],
    *,
    known: Vector,
    unknown: Callable[[PyTree[Array]], Scalar],
    basis: Float[Array, "count size"],
    step: Scalar,
    active: Bool[Array, ""],
) -> Vector:
    """The gradient's projection onto a subspace, from one forward difference in each direction.

    `known` is the part of the gradient that VJPs gave. The rest is the gradient of `unknown`, a
    function that is zero at x. The model's part and the solver's nearly cancel, so the known part
    alone misleads. The basis must therefore span it, which leaves none of it uncorrected.
    """
    unit = region.unit

    def unknown_slope(direction: Vector) -> Scalar:
        nearby = perturb(x, step * unit * direction)
        return unknown(trees.nan_unless(active, nearby)) / step

    slopes = map_in_turn(unknown_slope, basis) + jnp.sum(basis * known[None], axis=1)
    # A direction in which the solver fails adds nothing, unless it fails in all.
    finite = jnp.isfinite(slopes)
    slopes = trees.nan_unless(finite.any(), jnp.where(finite, slopes, 0))
    return jnp.where(unit != 0, jnp.sum(slopes[:, None] * basis, axis=0), 0)
