"""The objective's gradient at one point: exact where there are VJPs, estimated where not."""

import enum

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from ..constraints.probing import free_entries
from ..constraints.protocol import Region, Scalar, Vector
from ..core import trees
from ..core.norms import nonzero, norm
from ..core.status import Status, first_failure, require
from ..oracles import tasks
from ..oracles.error_operator import ErrorOperator, Evaluation
from ..oracles.protocol import AbstractOracle
from .estimates import estimate_gradient
from .objectives import AbstractObjective, value_of
from .rules import Probe


class GradientKind(enum.StrEnum):
    """Which derivatives a search or a metric had.

    Attributes:
        EXACT: The objective's own derivative.
        STOPPED: Its derivative with the target, or some frames, held constant.
        BORROWED: The derivative of another oracle, through `BorrowedGradient`.
        FINITE_DIFFERENCE: An estimate, since the oracle or the model lacks the derivative.
        LEARNED: That of a stand-in, which `guided_attack` learned from its solves.
    """

    EXACT = "exact"
    STOPPED = "stopped"
    BORROWED = "borrowed"
    FINITE_DIFFERENCE = "finite difference"
    LEARNED = "learned"

    @staticmethod
    def of(oracle: AbstractOracle) -> GradientKind:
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

    def around(self, clean: Evaluation | None) -> Landscape:
        """The landscape of one sample, for an oracle that approximates from its clean solve."""
        oracle = self.error.oracle
        if clean is None or not tasks.approximates(oracle):
            return self
        return trees.replace(
            self, error=self.error.using(tasks.for_search(oracle, clean.model_input))
        )

    def value(self, evaluation: Evaluation, clean: Evaluation | None) -> Scalar:
        """The objective, in the input's dtype."""
        return value_of(self.objective, evaluation, clean)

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
        evaluation, value, pullback = self.error.vjp(
            trees.nan_unless(active, region.input(z)),
            lambda evaluation: self.value(evaluation, clean),
            free=free_entries(region),
        )
        pulled = pullback(jnp.ones_like(value))
        gradient = trees.flatten(pulled.known.value) * region.unit_at(z)
        differenced = pulled.differenced
        if differenced is not None:
            solved = pulled.known.ok & active
            known = jnp.where(solved, gradient, 0)
            slope = jnp.maximum(norm(known), norm(hint))
            gradient = estimate_gradient(
                region,
                z,
                lambda nearby: differenced.rises(nearby, solved),
                known=known,
                hint=hint,
                step=self._difference_step(region, z, differenced.output_size, slope),
                count=self.directions,
                key=key,
            )
        finite = require(trees.all_finite((value, gradient)), Status.GRADIENT_FAILED)
        weight = value ** (self.objective.power - 1)
        return Reading(
            probe=Probe(z=z, value=value, gradient=gradient, weight=weight),
            evaluation=evaluation,
            status=first_failure(pulled.known.status, finite),
            model_responds=pulled.model_responds,
        )

    def _difference_step(
        self, region: Region, z: Vector, output_size: Scalar, slope: Scalar
    ) -> Scalar:
        """The length of a forward difference at z, in the units of the radius.

        It balances noise against curvature. `output_size` is what the noise is relative to, and
        `slope` is a guess at how fast the outputs change, both in the objective's units.
        """
        x, unit = region.input(z), region.unit_at(z)
        rounding = trees.coarsest_eps(x)
        noise = max(self.error.oracle.noise, self.error.model.noise)
        input_size = norm(jnp.where(unit != 0, trees.flatten(x) / nonzero(unit), 0))
        # Noise grows with the input, while the curvature that matters is on the radius's scale.
        noise_scale = nonzero(jnp.maximum(input_size, region.radius))
        curvature_scale = jnp.minimum(noise_scale, 4 * nonzero(region.radius))
        usual = jnp.sqrt(max(noise, 10 * rounding) * noise_scale) * jnp.sqrt(curvature_scale)

        # Outputs with a large offset are noisier than their change would suggest.
        offset_scale = jnp.where(slope > 0, output_size / nonzero(slope), 0)
        for_offset = jnp.sqrt(max(noise, rounding) * offset_scale) * jnp.sqrt(curvature_scale)
        return jnp.fmax(usual, jnp.minimum(for_offset, region.radius / 2))
