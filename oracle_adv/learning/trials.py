"""The points that a guided attack has solved, and the best of them for each sample."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..attacks.gradients import GradientKind
from ..attacks.history import Record, history_of, mark_undefined_angles
from ..attacks.objectives import AbstractObjective, value_of
from ..attacks.result import AttackHistory, AttackResult
from ..constraints.protocol import Region, Scalar, Vector
from ..core import trees
from ..core.status import Solution, Status
from ..oracles import tasks
from ..oracles.error_operator import ErrorOperator, Evaluation
from ..oracles.labels import Labelled
from .regions import Regions

REMEMBERED_ROUNDS = 64


class Trial(eqx.Module):
    """One solved point of a region, or one for each sample of a batch."""

    z: Vector
    value: Scalar
    error: Scalar
    target_norm: Scalar
    evaluation: Evaluation


class Trials:
    """Solves one point for each sample at a time, which is a *round*. The first is the clean input.

    If the clean inputs are solved already, pass their pairs as `solved`.

    Attributes:
        regions: The allowed points.
        error: The model and the oracle.
        objective: What is maximised.
        clean: The first round.
        best: The point with the largest objective so far, for each sample.
        recent: The latest rounds, oldest first.
        improved: Whether the latest round is each sample's best.
        active: Which samples are still searched. A failed clean input ends a search, and so does a
            point at which the model is not finite, since none can be worse.
    """

    def __init__(
        self,
        regions: Regions,
        error: ErrorOperator,
        objective: AbstractObjective,
        *,
        history: bool,
        solved: Labelled | None = None,
    ):
        self.regions, self.error, self.objective = regions, error, objective
        self.recent: collections.deque[Trial] = collections.deque(maxlen=REMEMBERED_ROUNDS)
        self._history = history
        self._records: list[Record] = []
        self.active = np.ones(len(regions), bool)

        if solved is None:
            self.clean = self._solve(regions.map(_origin, None))
        else:
            self.clean = self._recall(regions.xs, solved)
        self.best = self.clean
        self.improved = np.zeros(len(regions), bool)
        self.active = (self.clean.evaluation.status == 0) & (regions.radii > 0)

    def __len__(self) -> int:
        return len(self._records)

    def add(self, zs: Float[np.ndarray, "batch size"]) -> None:
        """Solves a point for each active sample, and keeps it if it is the best so far."""
        self._keep_best(self._solve(zs))

    def add_solved(self, inputs: PyTree[np.ndarray], solved: Labelled) -> None:
        """Like `add`, for an allowed input of each sample that is solved already."""
        self._keep_best(self._recall(inputs, solved))

    def since(self, rounds: int) -> list[Trial]:
        """The rounds after the first so many, as far as they are remembered."""
        return list(self.recent)[max(len(self.recent) - (len(self) - rounds), 0) :]

    def result(self) -> AttackResult:
        """The best points so far, as NumPy arrays."""
        best, clean = self.best, self.clean
        return AttackResult(
            inputs=best.evaluation.input,
            model_inputs=best.evaluation.model_input,
            labels=best.evaluation.target,
            predictions=best.evaluation.prediction,
            error=best.error,
            clean_error=clean.error,
            target_norm=best.target_norm,
            clean_target_norm=clean.target_norm,
            objective=best.value,
            status=self.status,  # pyright: ignore
            num_solves=self.num_solves,  # pyright: ignore
            num_rejected=self.num_rejected,  # pyright: ignore
            history=self.history(),
            gradient=GradientKind.LEARNED,
        )

    def _keep_best(self, trial: Trial) -> None:
        status = np.asarray(trial.evaluation.status)
        breaks_model = self.active & (status == Status.MODEL_NONFINITE)
        self.improved = self.active & (status == 0) & np.greater(trial.value, self.best.value)
        self.best = rows_where(self.improved | breaks_model, trial, self.best)
        self.active = self.active & ~breaks_model

    @property
    def values(self) -> Float[np.ndarray, "batch rounds"]:
        """The objective at each point. It is NaN where the solve failed or was not made."""
        return np.stack([record.value for record in self._records], axis=1)

    @property
    def num_solves(self) -> Int[np.ndarray, " batch"]:
        """The calls of the solver, of which a rollout may take several for each point."""
        return self._num_points * tasks.calls_per_solve(self.error.oracle)

    @property
    def _num_points(self) -> Int[np.ndarray, " batch"]:
        return np.sum([record.active for record in self._records], axis=0, dtype=np.int32)

    @property
    def num_rejected(self) -> Int[np.ndarray, " batch"]:
        """The solves after the clean one at which the oracle failed."""
        return np.count_nonzero(self._failures(), axis=0).astype(np.int32)

    @property
    def status(self) -> Int[np.ndarray, " batch"]:
        """That of the best point, unless failures left the search next to nothing to go on."""
        found = self.best.evaluation.status
        changed = self._num_points - 1
        never_moved = np.all(self.best.z == 0, axis=1)
        stalled = never_moved & (self.num_rejected > changed / 2)
        return np.where((found == 0) & stalled, self._failures().max(axis=0), found)

    def history(self) -> AttackHistory | None:
        """One column for each round, if the history was asked for."""
        if not self._history:
            return None
        path = trees.stack(self._records, axis=1)
        return mark_undefined_angles(self.regions.map(_history_of, None, path))

    def _failures(self) -> Int[np.ndarray, "rounds batch"]:
        """The oracle's status for each changed input that was solved, and zero elsewhere."""
        statuses = np.array([np.where(r.active, r.status, 0) for r in self._records])
        statuses[0] = 0
        return np.where(statuses == Status.MODEL_NONFINITE, 0, statuses)

    def _solve(self, zs: Float[np.ndarray, "batch size"]) -> Trial:
        shared = (self.error, self.objective)
        return self._note(self.regions.map(_solve_at, shared, zs, self.active))

    def _recall(self, inputs: PyTree[np.ndarray], solved: Labelled) -> Trial:
        shared = (self.error, self.objective)
        return self._note(self.regions.map(_recall_at, shared, inputs, solved))

    def _note(self, trial: Trial) -> Trial:
        self.recent.append(trial)
        self._records.append(
            Record(
                z=trial.z if self._history else None,
                value=trial.value,
                error=trial.error,
                target_norm=trial.target_norm,
                status=trial.evaluation.status,
                active=self.active,  # pyright: ignore
            )
        )
        return trial


def rows_where[T](condition: Bool[np.ndarray, " batch"], if_true: T, if_false: T) -> T:
    """Picks each sample from one of two batches on the host."""

    def pick(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(np.expand_dims(condition, tuple(range(1, a.ndim))), a, b)

    return jax.tree.map(pick, if_true, if_false)


def _origin(region: Region, _: None) -> Vector:
    return region.origin


def _solve_at(
    region: Region,
    shared: tuple[ErrorOperator, AbstractObjective],
    z: Vector,
    active: Bool[Array, ""],
) -> Trial:
    error, objective = shared
    x: PyTree[Array] = trees.where(jnp.any(z != 0), region.input(z), region.x)
    return _trial(z, error(trees.nan_unless(active, x)), objective)


def _recall_at(
    region: Region,
    shared: tuple[ErrorOperator, AbstractObjective],
    x: PyTree[Array],
    pair: Labelled,
) -> Trial:
    error, objective = shared
    evaluation = error.against(pair.model_inputs, Solution(pair.labels, pair.status))
    is_changed = jnp.any(trees.flatten(x) != trees.flatten(region.x))
    z = jnp.where(is_changed, region.locate(x), region.origin)
    return _trial(z, trees.replace(evaluation, input=x), objective)


def _trial(z: Vector, evaluation: Evaluation, objective: AbstractObjective) -> Trial:
    return Trial(
        z=z,
        value=value_of(objective, evaluation),
        error=evaluation.error,
        target_norm=evaluation.target_norm,
        evaluation=evaluation,
    )


def _history_of(region: Region, _: None, path: Record) -> AttackHistory:
    assert path.error is not None
    return history_of(region, path, path.error)
