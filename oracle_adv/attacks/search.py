"""The search for one sample: the loop under every attack."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from ..constraints.protocol import Region, Scalar, Vector
from ..core import trees
from ..core.norms import angle, nonzero
from ..core.status import Status, first_failure, require
from ..oracles.error_operator import ErrorOperator, Evaluation
from .gradients import Landscape
from .result import AttackHistory, AttackResult
from .rules import AbstractRule

# A search this long that returns its best point leaves its last proposal untried. One more point
# would gain little, and a second copy of the solver is a third of the time to compile.
_LONG_SEARCH = 20


class _Candidate(eqx.Module):
    z: Vector
    value: Scalar
    evaluation: Evaluation


class _Loop(eqx.Module):
    z: Vector  # The next point to evaluate.
    rule_state: Any
    kept: _Candidate  # The best valid point so far, or the last, as the rule has it.
    anchor: Vector  # The last point that the rule stepped from.
    hint: Vector  # The gradient there.
    started: Bool[Array, ""]  # Whether there is such a point.
    model_responds: Bool[Array, ""]
    active: Bool[Array, ""]


class _Record(eqx.Module):
    z: Vector | None
    value: Scalar
    error: Scalar | None
    target_norm: Scalar | None
    status: Int[Array, ""]
    active: Bool[Array, ""]


class Search(eqx.Module):
    """The settings of an attack that all samples share."""

    error: ErrorOperator
    landscape: Landscape
    rule: AbstractRule
    steps: int = eqx.field(static=True)
    history: bool = eqx.field(static=True)

    def run(self, region: Region, key: PRNGKeyArray, init: PyTree[Array] | None) -> AttackResult:
        """Attacks one sample."""
        objective = self.landscape.objective
        separate_clean = solves_clean_first(self.landscape, init is not None)
        active = region.valid & trees.all_finite(init)
        clean = self.error(trees.nan_unless(active, region.x)) if separate_clean else None
        active = active if clean is None else clean.status == 0
        reference = clean if objective.needs_clean else None
        self = trees.replace(self, landscape=self.landscape.around(clean))

        start = self._start(region, init, clean, reference, active)
        key, steps_key = jax.random.split(key)
        keys = jax.random.split(steps_key, self.steps)
        is_clean = (jnp.arange(self.steps) == 0) & (init is None)
        nudge = region.move(region.origin, region.random_direction(key), region.radius / 100)
        step = lambda loop, inputs: self._step(region, reference, nudge, loop, *inputs)
        loop, records = jax.lax.scan(step, start, (keys, is_clean))
        kept, records = self._finish(region, reference, loop, records)

        start = trees.take(records, 0) if clean is None else clean
        status = first_failure(
            require(region.valid, Status.INVALID_INPUT),
            kept.evaluation.status if clean is None else clean.status,
            kept.evaluation.status,
            self._search_status(region, loop, kept, records),
        )
        count = lambda flags: jnp.sum(flags, dtype=jnp.int32)
        solves = count(records.active[:-1]) * self.landscape.solves + count(records.active[-1])
        if self.history and not self.landscape.sees_truth:
            solves += count(records.active)
        result = kept.evaluation
        return AttackResult(
            inputs=trees.where(trees.all_finite(result.input), result.input, region.x),
            model_inputs=result.model_input,
            labels=result.target,
            predictions=result.prediction,
            error=result.error,
            clean_error=start.error,  # pyright: ignore
            target_norm=result.target_norm,
            clean_target_norm=start.target_norm,  # pyright: ignore
            objective=kept.value,
            status=status,
            num_solves=solves + count(separate_clean & region.valid),
            num_rejected=count(records.active[1:] & (records.status[1:] != 0)),
            history=self._history(region, records) if self.history else None,
            gradient=self.landscape.kind,
        )

    def _start(
        self,
        region: Region,
        init: PyTree[Array] | None,
        clean: Evaluation | None,
        reference: Evaluation | None,
        active: Bool[Array, ""],
    ) -> _Loop:
        origin, no = region.origin, jnp.array(False)
        if clean is not None and self.landscape.sees_truth:
            kept = _Candidate(origin, self.landscape.value(clean, reference), clean)
        else:
            shapes = jax.eval_shape(lambda: self.landscape.error(region.x))
            blank = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)
            kept = _Candidate(origin, jnp.full_like(region.radius, -jnp.inf), blank)
        z = origin if init is None else region.locate(init)
        kept = trees.where(active, kept, _invalid(kept)) if clean is None else kept
        return _Loop(z, self.rule.init(region, self.steps), kept, origin, origin, no, no, active)

    def _step(
        self,
        region: Region,
        reference: Evaluation | None,
        nudge: Vector,
        loop: _Loop,
        key: PRNGKeyArray,
        is_clean: Bool[Array, ""],
    ) -> tuple[_Loop, _Record]:
        read_key, rule_key = jax.random.split(key)
        z = trees.nan_unless(loop.active, loop.z)
        reading = self.landscape.read(region, z, reference, loop.hint, read_key)
        probe, usable, evaluation = reading.probe, reading.usable, reading.evaluation

        proposal, rule_state = self.rule.step(region, probe, loop.rule_state, rule_key)
        # With nothing to follow here, go halfway back. At the very start, as when the objective
        # is at its minimum of zero, take a small random step instead.
        fallback = jnp.where(loop.started, (loop.anchor + loop.z) / 2, nudge)
        proposal = region.project(jnp.where(usable, proposal, fallback))

        # The search ends if the clean input fails, or if it has made the model fail.
        ends = (is_clean & (evaluation.status != 0)) | _model_failed(evaluation)
        candidate = _Candidate(loop.z, probe.value, evaluation)
        new = _Loop(
            proposal,
            trees.where(usable, rule_state, loop.rule_state),
            trees.where(ends | self._prefers(candidate, loop.kept), candidate, loop.kept),
            jnp.where(usable, loop.z, loop.anchor),
            jnp.where(usable, probe.gradient, loop.hint),
            loop.started | usable,
            loop.model_responds | ((reading.status == 0) & reading.model_responds),
            ~ends,
        )
        record = self._record(candidate, reading.status, loop.active)
        return trees.where(loop.active, new, loop), record

    def _prefers(self, new: _Candidate, old: _Candidate) -> Bool[Array, ""]:
        better = new.value > old.value if self.rule.returns_best else True
        return (new.evaluation.status == 0) & better

    def _record(self, candidate: _Candidate, status: Array, active: Array) -> _Record:
        seen = candidate.evaluation
        sizes = (seen.error, seen.target_norm) if self.landscape.sees_truth else (None, None)
        z = candidate.z if self.history else None
        return _Record(z, candidate.value, *sizes, status, active)

    def _finish(
        self, region: Region, reference: Evaluation | None, loop: _Loop, records: _Record
    ) -> tuple[_Candidate, _Record]:
        """Labels the last proposal, or the best point if the search had no targets."""
        has_targets = self.landscape.sees_truth
        append = lambda record: jax.tree.map(
            lambda a, b: jnp.append(a, b[None], 0), records, record
        )
        if has_targets and self.rule.returns_best and self.steps >= _LONG_SEARCH:
            return loop.kept, append(self._record(loop.kept, records.status[-1], jnp.array(False)))
        untried = loop.active & (has_targets or not self.rule.returns_best)
        z = jnp.where(untried, loop.z, loop.kept.z)
        active = loop.active if has_targets else records.active[0]
        evaluation = self.error(region.input(trees.nan_unless(active, z)))
        last = _Candidate(z, self.landscape.value(evaluation, reference), evaluation)
        records = append(self._record(last, evaluation.status, active))
        if not has_targets:
            return last, records
        take = self._prefers(last, loop.kept) | _model_failed(evaluation)
        return trees.where(take, last, loop.kept), records

    def _search_status(
        self, region: Region, loop: _Loop, kept: _Candidate, records: _Record
    ) -> Int[Array, ""]:
        """Whether the search could have found a larger error, had there been one."""
        evaluation = kept.evaluation
        constant = self.error.model_is_constant(evaluation)
        # A model that responds, while the error does not, is off by a constant.
        responded = loop.model_responds & (loop.started | self.error.model.has_vjp)
        had_gradient = responded | (loop.started & constant)
        perfect = (evaluation.error == 0) & jnp.all(records.value == 0)
        rejected = jnp.mean(records.status[1:] != 0, dtype=kept.z.dtype)
        hemmed_in = region.constraint.norm(kept.z) < region.radius / 10
        stalled = jnp.all(records.status[1:] != 0) | ((rejected > 0.5) & hemmed_in)
        status = first_failure(
            jnp.where(jnp.all(records.status[:-1] != 0), records.status[0], 0),
            jnp.where(stalled, jnp.max(records.status), 0),
            require(had_gradient | perfect, Status.NO_GRADIENT),
        )
        return jnp.where(region.radius > 0, status, 0)

    def _history(self, region: Region, records: _Record) -> AttackHistory:
        zs, errors = records.z, records.error
        assert zs is not None
        zs = jax.vmap(trees.nan_unless)(~jnp.isnan(records.value), zs)
        if errors is None:
            errors = jax.lax.map(lambda z: self.error(region.input(z)).error, zs)
        ratios = jax.vmap(region.constraint.norm)(zs) / nonzero(region.radius)
        previous = jnp.concatenate([region.origin[None], zs[:-1]])
        return AttackHistory(records.value, errors, ratios, jax.vmap(angle)(previous, zs))


def solves_clean_first(landscape: Landscape, warm_start: bool) -> bool:
    """Whether the clean input needs a solve of its own, apart from the search's first."""
    return warm_start or landscape.objective.needs_clean or not landscape.sees_truth


def _invalid(candidate: _Candidate) -> _Candidate:
    spoil = lambda a: a * jnp.nan if eqx.is_inexact_array(a) else a + int(Status.INVALID_INPUT)
    return jax.tree.map(spoil, candidate)


def _model_failed(evaluation: Evaluation) -> Bool[Array, ""]:
    return evaluation.status == int(Status.MODEL_NONFINITE)
