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
    """The Navier-Stokes benchmark: predict vorticity frame 19 from frames 0 to 9.

    An attack changes frame 0, and the solver makes the model's other nine frames from that.

    Example:
        ```python
        problem = oa.navier_stokes_problem()
        print(problem.sample(jax.random.key(0), 4).shape)  # -> (4, 32, 32)
        ```

    Args:
        size: `"paper"` has 256 points a side, viscosity 1e-5 and 1150 training samples.
            `"reduced"`, the default, has 32 points, viscosity 1e-3 and 128 samples.

    Returns:
        A [`Problem`][oracle_adv.Problem], with the solver, the inputs, the model and the radius.
    """
    paper = is_paper_size(size)
    points = 256 if paper else 32

    def make_model(key: PRNGKeyArray, data: Labelled) -> Callable:
        if paper:
            model = FNO(num_dims=2, modes=12, width=20, in_channels=10, mlp=True, key=key)
        else:
            model = FNO(num_dims=2, modes=6, width=16, depth=3, in_channels=10, key=key)
        # Inputs and outputs share their statistics, since outputs come back in as inputs.
        return Recurrent(normalised(model, data.labels, data.labels), steps=10)

    # The roughest sets of the suites are fixed, and start with a grid error of up to 9%.
    flow = NavierStokes(points, viscosity=1e-5 if paper else 1e-3, grid_tolerance=0.12)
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
