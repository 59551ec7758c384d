"""Gathering what the stages of an audit returned, model by model."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from ..constraints.plausibility import Plausibility
from ..metrics.scores import Cases
from ..metrics.suites import SuiteError
from ..report.findings import ModelAudit, StageScores
from ..training.history import Epoch
from .attacks import Sweep
from .checks import Checked
from .clean import Clean
from .search import Searched
from .stages import LocalMetrics, Verified


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """What each stage returned. `verified` is `None` if there is no more accurate solver."""

    clean: Clean
    checked: Checked
    searched: Searched
    verified: Mapping[str, Verified] | None
    sweeps: Mapping[str, Sweep]
    worst: Mapping[str, Cases]
    plausibility: Mapping[str, Mapping[int, Plausibility]]
    metrics: LocalMetrics
    shifted: Mapping[str, Mapping[str, Mapping[str, Cases]]]

    @property
    def gaps(self) -> tuple[str, ...]:
        """What keeps every model from passing, in sentences."""
        gaps = (*self.searched.gaps, *self.checked.gaps)
        if self.verified is not None and not self.verified:
            gaps += ("A limit left no room to check the worst cases against the reference.",)
        return gaps

    def of_model(self, name: str, training: tuple[Epoch, ...] | None) -> ModelAudit:
        """All that was found about one model."""
        clean, sweep, suites = self.clean.cases[name], self.sweeps[name], self.shifted[name]
        screening = self.searched.screenings.get(name)
        verified = self.verified.get(name) if self.verified else None
        scores = StageScores(
            resolution=self.clean.resolution,
            clean=clean.scores,
            random=None if screening is None else screening.random.scores,
            screened=None if screening is None else screening.worst.scores,
            screening_status=np.zeros(0, np.int32) if screening is None else screening.status,
            before=clean.at(self.searched.attacked).scores,
            budgets=tuple(cases.scores for cases in sweep.cases),
            against_reference=None if verified is None else verified.model,
            solver=None if verified is None else verified.solver,
            suites={
                suite: {title: cases.scores for title, cases in sets.items()}
                for suite, sets in suites.items()
            },
        )
        return ModelAudit(
            worst=self.worst[name],
            plausibility=self.plausibility[name],
            scores=scores,
            clean=clean.norms,
            sweep=sweep.attacks,
            search=self.searched.ends[name],
            derivative_note=self.checked.derivative_notes.get(name, ""),
            verification=None if verified is None else verified.norms,
            jacobian_error=self.metrics.jacobian_errors.get(name),
            spectral_norm=self.metrics.spectral_norms.get(name),
            suites={
                suite: SuiteError({title: cases.norms for title, cases in sets.items()})
                for suite, sets in suites.items()
            },
            training=training,
        )
