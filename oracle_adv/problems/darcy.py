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
    """The Darcy benchmark: predict the pressure in a square from its permeability.

    The inputs are random fields, thresholded to the two values 3 and 12.

    Example:
        ```python
        problem = oa.darcy_problem()
        print(problem.sample(jax.random.key(0), 4).shape)  # -> (4, 33, 33)
        ```

    Args:
        size: `"paper"` has 85 points a side and 1200 training samples. `"reduced"`, the default,
            has 33 points a side and 384 samples.

    Returns:
        A [`Problem`][oracle_adv.Problem], with the solver, the inputs, the model and the radius.
    """
    paper = is_paper_size(size)
    points = 85 if paper else 33

    def make_model(key: PRNGKeyArray, data: Labelled) -> Callable:
        if paper:
            model = FNO(num_dims=2, modes=12, width=32, mlp=True, padding=9, key=key)
        else:
            model = FNO(num_dims=2, modes=8, width=16, padding=3, key=key)
        return normalised(model, data.model_inputs, data.labels)

    interior = np.pad(np.ones((points - 2, points - 2), bool), 1)
    return Problem(
        name="darcy",
        oracle=Darcy(points),
        sampler=training_sampler(points),
        shifted=validation_sets(points),
        suites=suites(points),
        make_model=make_model,
        constraint=Flips(round(0.05 * points**2), low=LOW, high=HIGH, mask=interior),
        num_train=1200 if paper else 384,
        num_test=300 if paper else 64,
        num_attacked=50 if paper else 32,
        base_epochs=100 if paper else 80,
        hardening_epochs=100 if paper else 50,
    )
