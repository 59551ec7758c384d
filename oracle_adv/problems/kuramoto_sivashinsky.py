"""The Kuramoto-Sivashinsky benchmark, whose model is rolled out."""

from collections.abc import Callable

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from ..constraints.ball import LpBall
from ..fields.sampler import random_field
from ..fields.spectra import GaussianSpectrum
from ..models.adapted import normalised
from ..models.fno import FNO
from ..oracles.labels import Labelled
from ..solvers.kuramoto_sivashinsky import KuramotoSivashinsky
from .problem import Problem, Size, is_paper_size

_SETTLING_TIME = 100.0  # After this long, noise has become a typical state.


def kuramoto_sivashinsky_problem(size: Size = "reduced") -> Problem:
    """The Kuramoto-Sivashinsky benchmark: predict a step of 0.5, and roll that model out.

    The inputs are states of the chaotic flow, reached from smoothed noise. The problem has a
    `horizon`, so hardening and the audit are both about rollouts.

    Example:
        ```python
        problem = oa.kuramoto_sivashinsky_problem()
        print(problem.sample(jax.random.key(0), 4).shape)  # -> (4, 32)
        ```

    Args:
        size: `"reduced"`, the default, has 32 points on a length of 22, and 256 training samples.
            The paper has no such benchmark, so `"paper"` is merely larger: 96 points on a length
            of 64, and 1024 samples.

    Returns:
        A [`Problem`][oracle_adv.Problem], with the solver, the inputs, the model and the radius.
    """
    large = is_paper_size(size)
    points, length = (96, 64.0) if large else (32, 22.0)
    oracle = KuramotoSivashinsky(points, length=length, time=0.5, dt=0.25)

    def make_model(key: PRNGKeyArray, data: Labelled) -> Callable:
        model = FNO(
            num_dims=1,
            modes=points // 3,
            width=32 if large else 16,
            depth=3,
            coordinates=False,
            key=key,
        )
        return normalised(model, data.model_inputs, data.labels)

    return Problem(
        name="kuramoto-sivashinsky",
        oracle=oracle,
        sampler=jax.tree_util.Partial(_settled_state, oracle.over(_SETTLING_TIME)),
        shifted={},
        make_model=make_model,
        constraint=LpBall(0.1, rms=True),
        num_train=1024 if large else 256,
        num_test=32,
        num_attacked=32,
        base_epochs=100,
        hardening_epochs=250,
        horizon=200,
    )


def _settled_state(oracle: KuramotoSivashinsky, key: PRNGKeyArray) -> Float[Array, " points"]:
    noise = random_field(key, oracle.shape, GaussianSpectrum(1 / oracle.length))
    return oracle((noise - noise.mean()) / noise.std())
