"""The search for one sample, which every attack runs.

It solves the clean input if the steps will not, takes the steps, labels the point that they end
with, and judges whether that result can be believed.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..constraints.protocol import Region, Vector
from ..core import trees
from ..core.status import Status, first_failure, require
from ..execution.loops import map_in_turn
from ..oracles import tasks
from ..oracles.error_operator import ErrorOperator, Evaluation
from .adaptive import Adaptive, AdaptiveWithStarts
from .exploring import needs_no_gradient, rule_for
from .gradients import Landscape
from .history import Record, history_of
from .loop import Candidate, Loop, LoopState
from .result import AttackResult
from .rules import AbstractRule
from .starts import has_field, screened_starts

# A search of this many steps that returns its best point leaves its last proposal untried, since
# one more point would gain little. It also has enough steps to try screened starts.
_LONG_SEARCH = 20
_STARTS_STREAM = 2  # The steps split the sample's key in two, and this gives a third.


class Search(eqx.Module):
    """The settings of an attack that all samples share.

    Attributes:
        error: The model and the true oracle, which label the result.
        landscape: The objective that the steps follow. It may use a cheaper oracle, or none.
        rule: Proposes each next point.
        steps: The number of gradient evaluations.
        history: Whether the result has a history.
        stop: The step before which to end early, if any. See `stopping_after`.
    """

    error: ErrorOperator
    landscape: Landscape
    rule: AbstractRule
    steps: int = eqx.field(static=True)
    history: bool = eqx.field(static=True)
    stop: Int[Array, ""] | None = None

    def stopping_after(self, steps: int) -> Search:
        """The first steps of this search. All such searches share one compiled program."""
        return trees.replace(self, stop=np.asarray(min(steps, self.steps), np.int32))

    def most_solves(self, *, warm_start: bool) -> int:
        """The most solves that one sample takes, apart from any for its history."""
        steps = self.steps if self.stop is None else int(self.stop)
        clean = int(solves_clean_first(self.landscape, warm_start))
        return clean + steps * self.landscape.solves + int(not self._leaves_last_untried)

    def run(self, region: Region, key: PRNGKeyArray, init: PyTree[Array] | None) -> AttackResult:
        """Attacks one sample, starting from `init`, or from the clean input if that is `None`."""
        active = region.valid & trees.all_finite(init)
        clean = None
        if solves_clean_first(self.landscape, warm_start=init is not None):
            clean = self._evaluate(region.x, active)
            active = clean.status == 0

        loop = Loop(
            landscape=self.landscape.around(clean),
            rule=self._rule_around(region, clean, active, key),
            region=region,
            clean=clean,
            steps=self.steps,
            stop=self.stop,
            history=self.history,
        )
        state, path = loop.run(init, active, key)
        best, last_record = self._finish(loop, state, path)
        path = path.append(last_record)

        found = best.evaluation
        clean_error, clean_target_norm = _clean_norms(clean, path)
        status = first_failure(
            require(region.valid, Status.INVALID_INPUT),
            found.status if clean is None else clean.status,
            found.status,
            self._search_status(region, state, best, path),
        )
        return AttackResult(
            inputs=trees.where(trees.all_finite(found.input), found.input, region.x),
            model_inputs=found.model_input,
            labels=found.target,
            predictions=found.prediction,
            error=found.error,
            clean_error=clean_error,
            target_norm=found.target_norm,
            clean_target_norm=clean_target_norm,
            objective=best.value,
            status=status,
            num_solves=self._num_solves(loop, path),
            num_rejected=_count(path.active[1:] & (path.status[1:] != 0)),
            history=history_of(region, path, self._errors(region, path)) if self.history else None,
            gradient=loop.landscape.kind,
        )

    def _rule_around(
        self, region: Region, clean: Evaluation | None, active: Bool[Array, ""], key: PRNGKeyArray
    ) -> AbstractRule:
        """The rule for one sample. The default gets screened starts, where it can use them."""
        screens = (
            type(self.rule) is Adaptive
            and self.steps >= _LONG_SEARCH
            and has_field(region.x)
            and not region.constraint.discrete
            and region.ranged is None  # A design space has starts of its own.
            and tasks.model_reads_input(self.error.oracle)  # Otherwise each pass takes a solve.
        )
        if not screens:
            return rule_for(region, self.rule)
        reference = clean if self.landscape.objective.needs_clean else None
        starts_key = jax.random.fold_in(key, _STARTS_STREAM)
        starts = screened_starts(self.landscape, region, reference, active, starts_key)
        return AdaptiveWithStarts(starts)

    @property
    def _leaves_last_untried(self) -> bool:
        return self.landscape.sees_truth and self.rule.returns_best and self.steps >= _LONG_SEARCH

    def _evaluate(self, x: PyTree[Array], active: Bool[Array, ""]) -> Evaluation:
        """The model and the true oracle at x. A sample that is no longer active has failed."""
        return self.error(trees.nan_unless(active, x))

    def _finish(self, loop: Loop, state: LoopState, path: Record) -> tuple[Candidate, Record]:
        """The point to return, with its true label, and the last record of the path."""

        def solve_at(z: Vector, active: Bool[Array, ""]) -> tuple[Candidate, Record]:
            evaluation = self._evaluate(loop.region.input(z), active)
            candidate = loop.candidate(z, evaluation)
            return candidate, loop.record(candidate, evaluation.status, active)

        if not loop.landscape.sees_truth:  # No point has a label yet, so the result needs one.
            z = state.kept.z
            if not loop.rule.returns_best:
                z = jnp.where(state.active, state.z, z)
            return solve_at(z, active=path.active[0])

        if self._leaves_last_untried:
            return state.kept, loop.record(state.kept, path.status[-1], active=jnp.array(False))

        last, record = solve_at(jnp.where(state.active, state.z, state.kept.z), state.active)
        keep = state.active & loop.prefers(last, state.kept)
        return trees.where(keep, last, state.kept), record

    def _search_status(
        self, region: Region, state: LoopState, best: Candidate, path: Record
    ) -> Int[Array, ""]:
        """`OK` if the search could have found a larger error, had there been one."""
        failed = path.status != 0
        no_step_worked = jnp.all(failed[:-1])

        # Failures all around can hold a search at its start, which says nothing about the model.
        mostly_rejected = jnp.mean(failed[1:], dtype=best.z.dtype) > 0.5
        near_start = region.constraint.norm(best.z) < region.radius / 10
        stalled = jnp.all(failed[1:]) | (mostly_rejected & near_start)

        model_is_perfect = (best.evaluation.error == 0) & jnp.all(path.value == 0)
        was_guided = self._had_gradient(state, best) | needs_no_gradient(region)
        status = first_failure(
            jnp.where(no_step_worked, path.status[0], 0),
            jnp.where(stalled, jnp.max(path.status), 0),
            require(was_guided | model_is_perfect, Status.NO_GRADIENT),
        )
        return jnp.where(region.radius > 0, status, 0)

    def _had_gradient(self, state: LoopState, best: Candidate) -> Bool[Array, ""]:
        """Whether the gradients took in the model, which `round` or `stop_gradient` would hide."""
        if not self.error.model.has_vjp:  # Finite differences see any change that there is.
            return state.has_stepped
        # A model that responds needs no step: if the error's gradient is zero all the same, the
        # model is off by a constant. One that never responds is believed only if it is constant.
        is_constant = self.error.model_is_constant(best.evaluation)
        return state.model_responds | (state.has_stepped & is_constant)

    def _num_solves(self, loop: Loop, path: Record) -> Int[Array, ""]:
        """The solves of the steps, the last point, the clean input and the history."""
        solves = _count(path.active[:-1]) * loop.landscape.solves + _count(path.active[-1])
        if loop.clean is not None:
            solves += _count(loop.region.valid)
        if self.history and not loop.landscape.sees_truth:
            solves += _count(path.active)
        return solves

    def _errors(self, region: Region, path: Record) -> Float[Array, " points"]:
        """The true error along the path. It takes new solves if the steps had no true targets."""
        if path.error is not None:
            return path.error

        def error_at(record: Record) -> Float[Array, ""]:
            assert record.z is not None
            has_value = record.active & ~jnp.isnan(record.value)
            return self._evaluate(region.input(record.z), has_value).error

        return map_in_turn(error_at, path)


def solves_clean_first(landscape: Landscape, warm_start: bool) -> bool:
    """Whether the clean input needs a solve of its own, apart from the search's first step."""
    return warm_start or landscape.objective.needs_clean or not landscape.sees_truth


def _clean_norms(clean: Evaluation | None, path: Record) -> tuple[Array, Array]:
    """The error and the target's norm at the clean input."""
    if clean is not None:
        return clean.error, clean.target_norm
    assert path.error is not None and path.target_norm is not None
    return path.error[0], path.target_norm[0]


def _count(flags: Bool[Array, " *points"]) -> Int[Array, ""]:
    return jnp.sum(flags, dtype=jnp.int32)
