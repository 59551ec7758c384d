"""One model's part of an audit: all that was measured, as arrays."""

import dataclasses
import enum
from collections.abc import Mapping

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from ..attacks.result import AttackResult
from ..attacks.verify import Verification
from ..constraints.plausibility import Plausibility
from ..core import trees
from ..core.measures import floor_for, relative_error
from ..metrics.generalisation import GeneralisationError
from ..metrics.local import JacobianError
from ..metrics.operator_norm import OperatorNorm
from ..metrics.scores import Cases, Scores
from ..metrics.suites import SuiteError
from ..metrics.sweep import BudgetSweep
from ..training.history import Epoch


class Ending(enum.StrEnum):
    """Why the search of a model ended.

    Attributes:
        LAST_STEP: A search along gradients took all its steps.
        FAULT: A guided search stopped at the first error that fails the model.
        LEVELLED_OFF: The second half of a guided search added little.
        STILL_RISING: It had not levelled off when each input had had all its solves.
        CUT_SHORT: A limit on the time or on all solves ended it before it had levelled off.
        SOLVER_FAILED: The oracle failed at most of the changed inputs.
    """

    LAST_STEP = "last step"
    FAULT = "fault"
    LEVELLED_OFF = "levelled off"
    STILL_RISING = "still rising"
    CUT_SHORT = "cut short"
    SOLVER_FAILED = "solver failed"


@dataclasses.dataclass(frozen=True)
class SearchEnd:
    """How far the search of one model went.

    Attributes:
        ending: Why it ended.
        margin: A pass needs the worst error to be this many times smaller than the limit.
        rounds: The most points on its path at an attacked input, the first among them.
    """

    ending: Ending
    margin: float
    rounds: int


@dataclasses.dataclass(frozen=True)
class StageScores:
    """The errors that each stage of an audit found, in the audit's measure.

    Attributes:
        resolution: For each output, the error that the last digit of a target stands for.
        clean: At the clean inputs that the limits left room for.
        random: The errors of each screened input's worst random change, or `None` if the limits
            left no room for screening.
        screened: Of each screened input's worst case after the brief attacks, or `None` likewise.
        screening_status: `OK` for each screened input around which the brief attacks could search.
        before: At the clean inputs that were attacked in full.
        budgets: After those attacks, for each radius of the sweep.
        against_reference: The model's errors at its worst cases against a more accurate solver, or
            `None` if there is none.
        solver: The oracle's own errors there, or `None` likewise.
        suites: On each set of each shifted suite.
    """

    resolution: Float[np.ndarray, " errors"]
    clean: Scores
    random: Scores | None
    screened: Scores | None
    screening_status: Int[np.ndarray, " screened"]
    before: Scores
    budgets: tuple[Scores, ...]
    against_reference: Scores | None
    solver: Scores | None
    suites: Mapping[str, Mapping[str, Scores]]


@dataclasses.dataclass(frozen=True)
class ModelAudit:
    """What an audit measured for one model. A stage that did not run leaves `None`.

    `worst` and `scores` are in the audit's measure. The other results hold plain 2-norms.

    Attributes:
        worst: The worst case that any stage found at or around each clean input.
        plausibility: How the worst few of those compare with the data, by the position of their
            clean input. It is empty if there are too few inputs to judge by.
        scores: The errors that each stage found.
        clean: The error at the clean inputs.
        sweep: The full attacks, one for each radius.
        search: Why the search ended (`ending`), after how many `rounds`, and the `margin` by which
            the worst error must be under the limit to pass.
        derivative_note: Why the model's own derivative was not used, or an empty string.
        verification: The worst cases, solved again more accurately.
        jacobian_error: The Jacobian-error norm, at the inputs that were attacked. A guided search
            spends no solves on it, nor on the spectral norm or on smaller radii.
        spectral_norm: The spectral norm of the error's Jacobian, at the same inputs.
        suites: The error on each shifted suite.
        training: The model's training history, if it came with one.
    """

    worst: Cases
    plausibility: Mapping[int, Plausibility]
    scores: StageScores
    clean: GeneralisationError
    sweep: BudgetSweep
    search: SearchEnd
    derivative_note: str
    verification: Verification | None
    jacobian_error: JacobianError | None
    spectral_norm: OperatorNorm | None
    suites: Mapping[str, SuiteError]
    training: tuple[Epoch, ...] | None

    @property
    def attack(self) -> AttackResult:
        """The attack at the constraint's whole radius."""
        return self.sweep.results[-1]

    @property
    def measured_sweep(self) -> BudgetSweep:
        """The sweep, with errors in the audit's measure in place of 2-norms."""

        def in_measure(result: AttackResult) -> AttackResult:
            assert result.history is not None
            return trees.replace(
                result,
                error=result.objective,
                clean_error=self.scores.before.error,
                history=trees.replace(result.history, error=result.history.objective),
            )

        return BudgetSweep(self.sweep.radii, tuple(map(in_measure, self.sweep.results)))

    @property
    def floor(self) -> float:
        """The smallest divisor of a relative L2 error: a tenth of the targets' median norm."""
        return floor_for(self.clean.target_norm)

    def relative(
        self, error: Float[ArrayLike, " *batch"], target_norm: Float[ArrayLike, " *batch"]
    ) -> Float[np.ndarray, " *batch"]:
        """The paper's relative L2 error, as the audit's table gives it.

        Args:
            error: Norms of F - G.
            target_norm: The norms to divide by. For an attack, the audit takes its
                `clean_target_norm`, so that the relative error rises exactly as the absolute one.
        """
        return relative_errors(error, target_norm, self.floor)


def relative_errors(
    error: Float[ArrayLike, " *batch"], target_norm: Float[ArrayLike, " *batch"], floor: float
) -> Float[np.ndarray, " *batch"]:
    """`relative_error` on the host and in float64, as reports give it."""
    return relative_error(np.asarray(error, float), np.asarray(target_norm, float), floor)
