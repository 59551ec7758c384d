"""The objective's gradient at one point: exact where there are VJPs, estimated where not."""

import enum
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from ..constraints.protocol import Region, Vector, perturb
from ..core import trees
from ..core.matrices import orthonormal
from ..core.norms import nonzero, norm, normalise
from ..core.status import Status, first_failure, require
from ..oracles.error_operator import ErrorOperator, Evaluation
from ..oracles.protocol import AbstractOracle
from .objectives import AbstractObjective
from .rules import Probe


class GradientKind(enum.StrEnum):
    """Which derivatives a search or a metric had.

    Attributes:
        EXACT: That of the objective.
        STOPPED: That of the objective with the target, or some frames, held constant.
        BORROWED: That of another oracle, through `BorrowedGradient`.
        FINITE_DIFFERENCE: An estimate, since the oracle or the model lacks the derivative.
    """

    EXACT = "exact"
    STOPPED = "stopped"
    BORROWED = "borrowed"
    FINITE_DIFFERENCE = "finite difference"

    @staticmethod
    def of(oracle: AbstractOracle) -> "GradientKind":
        """The kind of the derivatives that an oracle has."""
        if not oracle.exact_derivatives:
            return GradientKind.BORROWED
        return GradientKind.STOPPED if oracle.detaches else GradientKind.EXACT


class Reading(eqx.Module):
    """Everything learnt from one gradient evaluation."""

    probe: Probe
    evaluation: Evaluation
    status: Int[Array, ""]  # Of the evaluation and the gradient together.
    model_responds: Bool[Array, ""]

    @property
    def usable(self) -> Bool[Array, ""]:
        """Whether a rule can step from here."""
        return (self.status == 0) & jnp.any(self.probe.gradient != 0)


class Landscape(eqx.Module):
    """An objective over inputs, with only the solver work that it needs."""

    error: ErrorOperator
    objective: AbstractObjective
    directions: int = eqx.field(static=True)  # Finite differences in each gradient.

    def __init__(self, error: ErrorOperator, objective: AbstractObjective, directions: int):
        if not objective.needs_target:
            error = error.using(error.oracle.inputs_only())
        elif objective.stop_gradient:
            error = error.using(error.oracle.detach_target())
        self.error, self.objective = error, objective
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
        return self.objective.needs_target and not self.error.oracle.approximates

    def around(self, clean: Evaluation | None) -> "Landscape":
        """The landscape of one sample's search."""
        oracle = self.error.oracle
        if clean is None or not oracle.approximates:
            return self
        return trees.replace(self, error=self.error.using(oracle.for_search(clean.model_input)))

    @property
    def solves(self) -> int:
        """The solver calls in one `read`."""
        oracle = self.error.oracle
        probed = oracle.inputs_only() if oracle.has_vjp else oracle
        return oracle.calls_solver + self.directions * probed.calls_solver

    def value(self, evaluation: Evaluation, clean: Evaluation | None) -> Array:
        """The objective, in the input's dtype."""
        value = jnp.asarray(self.objective(evaluation, clean))
        if value.shape != ():
            raise ValueError(f"The objective must be a scalar, but has shape {value.shape}.")
        return value.astype(trees.dtype_of(evaluation.input))

    def read(
        self, region: Region, z: Vector, clean: Evaluation | None, hint: Vector, key: PRNGKeyArray
    ) -> Reading:
        """Evaluates at z. `hint` is a direction worth including in an estimate of the gradient."""
        point = region.input(z)
        evaluation, value, pullback = self.error.vjp(point, lambda e: self.value(e, clean))
        gradient = pullback(jnp.ones_like(value))
        g = trees.flatten(gradient.known.value) * region.unit
        if gradient.unknown is not None:
            g = self._estimate(region, point, g, gradient.unknown, [z, hint], key)
        finite = require(trees.all_finite((value, g)), Status.GRADIENT_FAILED)
        probe = Probe(z, value, g, value ** (self.objective.power - 1))
        status = first_failure(gradient.known.status, finite)
        return Reading(probe, evaluation, status, gradient.model_responds)

    def _estimate(
        self,
        region: Region,
        point: PyTree[Array],
        known: Vector,
        unknown: Callable[[PyTree[Array]], Array],
        hints: list[Vector],
        key: PRNGKeyArray,
    ) -> Vector:
        """The gradient's projection onto a small subspace, one forward difference a direction.

        The model's and the solver's parts nearly cancel, so the known part alone misleads.
        Putting it in the subspace leaves none of it uncorrected.
        """
        count = min(self.directions, known.size)
        random = jax.vmap(region.random_direction)(jax.random.split(key, count))
        given = jnp.stack([normalise(v) for v in [known, *hints]])[:count]
        given = jnp.where(jnp.any(given != 0, axis=1, keepdims=True), given, random[: len(given)])
        basis = orthonormal(random.at[: len(given)].set(given))

        unit = region.unit
        rounding = max(jnp.finfo(leaf.dtype).eps for leaf in jax.tree.leaves(point))
        noise = max(float(10 * rounding), self.error.oracle.noise, self.error.model.noise)
        size = norm(jnp.where(unit != 0, trees.flatten(point) / nonzero(unit), 0))
        # Noise grows with the input, while the curvature that matters is on the radius's scale.
        size = nonzero(jnp.maximum(size, region.radius))
        step = jnp.sqrt(noise * size) * jnp.sqrt(jnp.minimum(size, 4 * nonzero(region.radius)))
        slopes = jax.lax.map(lambda b: unknown(perturb(point, step * unit * b)) / step, basis)
        slopes = slopes + jnp.sum(basis * known[None], axis=1)
        # A direction in which the solver fails adds nothing, unless it fails in all.
        slopes = trees.nan_unless(
            jnp.isfinite(slopes).any(), jnp.where(jnp.isfinite(slopes), slopes, 0)
        )
        return jnp.where(unit != 0, jnp.sum(slopes[:, None] * basis, axis=0), 0)
