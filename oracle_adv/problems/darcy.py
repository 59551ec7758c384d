"""The Darcy benchmark."""

from collections.abc import Callable

import numpy as np
from jaxtyping import PRNGKeyArray

from ..constraints.flips import Flips
from ..models.adapted import normalised
from ..models.fno import FNO
from ..oracles.labels import Labelled
from ..solvers.darcy import Darcy
from .darcy_suites import HIGH, LOW, suites, training_sampler, validation_sets
from .problem import Problem, Size, is_paper_size


def darcy_problem(size: Size = "reduced") -> Problem:
    """From a coefficient of 3 or 12, a thresholded random field, to the pressure.

    Args:
        size: `"paper"` has 85 points a side and 1200 training samples. `"reduced"` has 33 and 384.
    """
    paper = is_paper_size(size)
    points = 85 if paper else 33

    def make_model(key: PRNGKeyArray, data: Labelled) -> Callable:
        modes, width, padding = (12, 32, 9) if paper else (8, 16, 3)
        model = FNO(2, modes, width, mlp=paper, padding=padding, key=key)
        return normalised(model, data.model_inputs, data.labels)

    interior = np.pad(np.ones((points - 2, points - 2), bool), 1)
    return Problem(
        name="darcy",
        oracle=Darcy(points),
        sampler=training_sampler(points),
        shifted=validation_sets(points),
        suites=suites(points),
        make_model=make_model,
        constraint=Flips(round(0.05 * points**2), LOW, HIGH, mask=interior),
        num_train=1200 if paper else 384,
        num_test=300 if paper else 64,
        num_attacked=50 if paper else 32,
        base_epochs=100 if paper else 80,
        hardening_epochs=100 if paper else 50,
    )
