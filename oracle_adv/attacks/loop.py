"""The steps of one sample's search: evaluate a point, keep it if it is good, propose the next."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from ..constraints.protocol import Region, Scalar, Vector
from ..core import integers, trees
from ..core.status import Status
from ..execution import loops
from ..execution.switches import host_switches
from ..oracles.error_operator import Evaluation
from .gradients import Landscape, Reading
from .history import Record
from .rules import AbstractRule


class Candidate(eqx.Module):
    """An evaluated point, which the search may return."""

    z: Vector
    value: Scalar
    evaluation: Evaluation

    @property
    def breaks_model(self) -> Bool[Array, ""]:
        """Whether the model gives NaN or infinity here. No point can be worse than that."""
        return self.evaluation.status == int(Status.MODEL_NONFINITE)


class LoopState(eqx.Module):
    """What one step hands to the next.

    Attributes:
        z: The next point to evaluate.
        rule_state: The step rule's own state.
        kept: The best valid point so far, or the latest if the rule does not return its best.
        last_z: The last point that the rule stepped from.
        last_gradient: The gradient there.
        has_stepped: Whether there is such a point yet.
        model_responds: Whether the model's own gradient has been anything but zero.
        active: Whether the search goes on.
    """

    z: Vector
    rule_state: Any
    kept: Candidate
    last_z: Vector
    last_gradient: Vector
    has_stepped: Bool[Array, ""]
    model_responds: Bool[Array, ""]
    active: Bool[Array, ""]


class Loop(eqx.Module):
    """What stays the same through all the steps of one sample's search.

    Attributes:
        landscape: The objective and its gradient.
        rule: Proposes each next point.
        region: The allowed points.
        clean: The evaluation at the clean input, or `None` if the first step will make it.
        steps: The number of gradient evaluations.
        stop: The step before which to end early, or `None` to take them all.
        history: Whether the records keep their points.
    """

    landscape: Landscape
    rule: AbstractRule
    region: Region
    clean: Evaluation | None
    steps: int = eqx.field(static=True)
    stop: Int[Array, ""] | None
    history: bool = eqx.field(static=True)

    def run(
        self, init: PyTree[Array] | None, active: Bool[Array, ""], key: PRNGKeyArray
    ) -> tuple[LoopState, Record]:
        """Takes all the steps, from `init` or the clean input. Gives the end state and the path."""
        region = self.region
        nudge_key, steps_key = jax.random.split(key)
        nudge = region.move(region.origin, region.random_direction(nudge_key), region.radius / 100)

        # The first state needs the shapes of a reading. `jit` keeps the trace that finds them for
        # the steps, so that the model and the solver are traced only once.
        @functools.partial(jax.jit, inline=True)
        def read(z: Vector, hint: Vector, key: PRNGKeyArray, active: Bool[Array, ""]) -> Reading:
            return self.landscape.read(region, z, self._reference, hint, key, active=active)

        def step(state: LoopState, inputs: tuple[PRNGKeyArray, Array]) -> tuple[LoopState, Record]:
            step_key, at_clean_input = inputs
            read_key, rule_key = jax.random.split(step_key)
            reading = read(state.z, state.last_gradient, read_key, state.active)
            return self._advance(state, reading, at_clean_input, nudge, rule_key)

        start = LoopState(
            z=region.origin if init is None else region.locate(init),
            rule_state=self.rule.init(region, self.steps),
            kept=self._first_kept(read, active, key),
            last_z=region.origin,
            last_gradient=region.origin,
            has_stepped=jnp.array(False),
            model_responds=jnp.array(False),
            active=active,
        )
        at_clean_input = (jnp.arange(self.steps) == 0) & (init is None)
        items = (jax.random.split(steps_key, self.steps), at_clean_input)
        # These steps are nearly all of an attack's time. In one compiled loop they reuse their
        # buffers, which is worth the solver's second copy. Host code gains nothing from that.
        if host_switches(self.landscape.error):
            state, path = loops.scan(step, start, items, self.stop)
        elif self.stop is None:
            state, path = jax.lax.scan(step, start, items)
        else:  # Inside a `jit` of its own, the loop is not cut into stages.
            state, path = jax.jit(functools.partial(loops.scan, step))(start, items, self.stop)
        return state, path if self.stop is None else path.held_after(self.stop)

    def candidate(self, z: Vector, evaluation: Evaluation) -> Candidate:
        """An evaluated point, with its objective."""
        return Candidate(z, self.landscape.value(evaluation, self._reference), evaluation)

    def prefers(self, new: Candidate, old: Candidate) -> Bool[Array, ""]:
        """Whether the new point should be kept in place of the old."""
        valid = new.evaluation.status == 0
        improves = valid & (new.value > old.value) if self.rule.returns_best else valid
        return improves | new.breaks_model

    def record(
        self, candidate: Candidate, status: Int[Array, ""], active: Bool[Array, ""]
    ) -> Record:
        """The notes on one point."""
        has_target = self.landscape.sees_truth
        return Record(
            z=candidate.z if self.history else None,
            value=candidate.value,
            error=candidate.evaluation.error if has_target else None,
            target_norm=candidate.evaluation.target_norm if has_target else None,
            status=status,
            active=active,
        )

    @property
    def _reference(self) -> Evaluation | None:
        """The clean evaluation, for an objective that compares with it."""
        return self.clean if self.landscape.objective.needs_clean else None

    def _first_kept(
        self, read: Callable[..., Reading], active: Bool[Array, ""], key: PRNGKeyArray
    ) -> Candidate:
        """The point to beat: the clean input if it is solved, or else a blank that any beats."""
        origin = self.region.origin
        if self.clean is not None and self.landscape.sees_truth:
            return self.candidate(origin, self.clean)
        shapes = jax.eval_shape(read, origin, origin, key, active).evaluation
        blank = Candidate(
            z=origin,
            value=jnp.full_like(self.region.radius, -jnp.inf),
            evaluation=jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes),
        )
        if self.clean is not None:
            return blank
        # No step will replace the blank of a sample that never starts, so it is the result.
        return trees.where(active, blank, _as_invalid(blank))

    def _advance(
        self,
        state: LoopState,
        reading: Reading,
        at_clean_input: Bool[Array, ""],
        nudge: Vector,
        key: PRNGKeyArray,
    ) -> tuple[LoopState, Record]:
        """The state after a reading at `state.z`, and the notes on that point."""
        probe = reading.probe
        # The search of a design space goes on where there is no slope.
        usable = reading.usable if self.region.ranged is None else reading.status == 0
        proposal, rule_state = self.rule.step(self.region, probe, state.rule_state, key)
        # With no gradient to follow here, go halfway back. At the very start, as when the
        # objective is at its minimum of zero, take a small random step instead.
        fallback = jnp.where(state.has_stepped, (state.last_z + state.z) / 2, nudge)

        candidate = Candidate(state.z, probe.value, reading.evaluation)
        clean_failed = at_clean_input & (reading.evaluation.status != 0)
        keep = clean_failed | self.prefers(candidate, state.kept)
        advanced = LoopState(
            z=self.region.project(jnp.where(usable, proposal, fallback)),
            rule_state=trees.where(usable, rule_state, state.rule_state),
            kept=trees.where(keep, candidate, state.kept),
            last_z=jnp.where(usable, state.z, state.last_z),
            last_gradient=jnp.where(usable, probe.gradient, state.last_gradient),
            has_stepped=state.has_stepped | usable,
            model_responds=state.model_responds | ((reading.status == 0) & reading.model_responds),
            active=~(clean_failed | candidate.breaks_model),
        )
        record = self.record(candidate, reading.status, state.active)
        return trees.where(state.active, advanced, state), record


def _as_invalid(candidate: Candidate) -> Candidate:
    """The candidate with NaN for every floating-point number, and the status `INVALID_INPUT`."""
    blank = jax.tree.map(
        lambda leaf: leaf if integers.is_integer(leaf) else jnp.full_like(leaf, jnp.nan), candidate
    )
    status = jnp.full_like(candidate.evaluation.status, int(Status.INVALID_INPUT))
    return eqx.tree_at(lambda candidate: candidate.evaluation.status, blank, status)
