"""The recurrent Navier-Stokes benchmark."""

import math
from collections.abc import Callable

from jaxtyping import PRNGKeyArray

from ..constraints.ball import LpBall
from ..models.adapted import normalised
from ..models.fno import FNO
from ..models.recurrent import Recurrent
from ..oracles.labels import Labelled
from ..oracles.rollout import Rollout
from ..solvers.navier_stokes import NavierStokes
from .navier_stokes_suites import sampler, suites, validation_sets
from .problem import Problem, Size, is_paper_size


def navier_stokes_problem(size: Size = "reduced") -> Problem:
    """From vorticity frames 0 to 9 to frame 19, attacked through frame 0.

    Args:
        size: `"paper"` has 256 points a side, viscosity 1e-5 and 1150 training samples.
            `"reduced"` has 32 points, viscosity 1e-3 and 128 samples.
    """
    paper = is_paper_size(size)
    points = 256 if paper else 32

    def make_model(key: PRNGKeyArray, data: Labelled) -> Callable:
        modes, width, depth = (12, 20, 4) if paper else (6, 16, 3)
        model = FNO(2, modes, width, depth=depth, in_channels=10, mlp=paper, key=key)
        # Inputs and outputs share their statistics, since outputs come back in as inputs.
        return Recurrent(normalised(model, data.labels, data.labels), steps=10)

    flow = NavierStokes(points, viscosity=1e-5 if paper else 1e-3)
    return Problem(
        name="navier-stokes",
        oracle=Rollout(flow, interval=1.0, inputs=range(10), target=19),
        sampler=sampler(points),
        shifted=validation_sets(points),
        suites=suites(points),
        make_model=make_model,
        constraint=LpBall(0.07, p=math.inf, relative=True),
        num_train=1150 if paper else 128,
        num_test=50 if paper else 32,
        num_attacked=20 if paper else 8,
        base_epochs=50 if paper else 40,
        hardening_epochs=20 if paper else 15,
        batch_size=4,
    )
