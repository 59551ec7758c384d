"""The Burgers benchmark."""

from collections.abc import Callable

from jaxtyping import PRNGKeyArray

from ..constraints.ball import LpBall
from ..models.adapted import normalised
from ..models.fno import FNO
from ..oracles.labels import Labelled
from ..solvers.burgers import Burgers
from .burgers_suites import suites, training_sampler, validation_sets
from .problem import Problem, Size, is_paper_size


def burgers_problem(size: Size = "reduced") -> Problem:
    """The Burgers benchmark: predict the velocity at time 1 from that at time 0.

    The inputs are smoothed noise on a periodic line, scaled to [0, 1].

    Example:
        ```python
        problem = oa.burgers_problem()
        print(problem.sample(jax.random.key(0), 4).shape)  # -> (4, 256)
        ```

    Args:
        size: `"paper"` has 1024 points, viscosity 1e-3 and 1350 training samples. `"reduced"`, the
            default, has 256 points, viscosity 4e-3 and 512 samples.

    Returns:
        A [`Problem`][oracle_adv.Problem], with the solver, the inputs, the model and the radius.
    """
    paper = is_paper_size(size)
    points = 1024 if paper else 256

    def make_model(key: PRNGKeyArray, data: Labelled) -> Callable:
        model = FNO(num_dims=1, modes=16, width=64 if paper else 32, mlp=True, key=key)
        return normalised(model, data.model_inputs, data.labels)

    return Problem(
        name="burgers",
        oracle=Burgers(points, viscosity=1e-3 if paper else 4e-3),
        sampler=training_sampler(points),
        shifted=validation_sets(points),
        suites=suites(points),
        make_model=make_model,
        constraint=LpBall(0.12, rms=True, relative=True),
        num_train=1350 if paper else 512,
        num_test=150 if paper else 64,
        num_attacked=50 if paper else 32,
        base_epochs=100 if paper else 60,
        hardening_epochs=100 if paper else 40,
    )
