"""Every wrapper around every kind of oracle, through attack, metrics, training and audit.

All the oracles here compute one map: a step of the heat equation on 8 points, which is a known
matrix. So every composition has a closed form to compare with.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Linear, gap

import oracle_adv as oa
from oracle_adv.oracles import tasks

KEY = jax.random.key(0)
XS = np.float32(np.random.default_rng(0).normal(size=(4, 8)))
BALL = oa.LpBall(0.5)
DECAY = np.exp(-0.1 * np.arange(5) ** 2)
HEAT = np.float32(np.fft.irfft(DECAY * np.fft.rfft(np.eye(8))))
WEIGHTS = np.float32(np.diag([3, 1, 1, 1, 1, 1, 1, 1]))


class Heat(oa.AbstractSpectralPDE):
    num_dims = 1

    def linear(self, grid):
        return -0.1 * grid.k_squared

    def nonlinear(self, u_hat, grid):
        return 0 * u_hat


class OwnHeat(oa.AbstractOracle):
    has_vjp, has_jvp = True, False

    def solve(self, x):
        return oa.Solution(HEAT @ x)

    def solve_vjp(self, x):
        return self.solve(x), jax.tree_util.Partial(lambda w: oa.Solution(HEAT.T @ w))


SOLVERS = {
    "function": lambda: oa.FunctionOracle(lambda x: HEAT @ x),
    "black box": lambda: oa.ExternalOracle(lambda x: HEAT @ x),
    "external": lambda: oa.ExternalOracle(lambda x: HEAT @ x, lambda x, w: HEAT.T @ w),
    "subclass": OwnHeat,
    "implicit": lambda: oa.ImplicitOracle(lambda u, x: u - HEAT @ x, np.zeros(8, np.float32)),
    "equation": lambda: Heat(8, length=2 * np.pi, time=1.0, dt=1.0),
}


def rollout(solver, **options):
    return oa.Rollout(solver, inputs=[1], target=2, **options)


def borrowed(oracle):
    return oa.BorrowedGradient(oracle, SOLVERS["function"]())


def borrowed_rollout(solver):
    return oa.BorrowedGradient(rollout(solver), rollout(SOLVERS["function"]()))


def rollout_lent_by_a_function(solver):
    frames = oa.FunctionOracle(lambda x: oa.Frames((HEAT @ x)[None], HEAT @ HEAT @ x))
    return oa.BorrowedGradient(rollout(solver), frames)


# Each wrapper, and whether the model reads frame 1 of a rollout through it.
WRAPPERS = {
    "borrowed": (borrowed, False),
    "rollout": (rollout, True),
    "rollout of borrowed": (lambda solver: rollout(borrowed(solver)), True),
    "borrowed rollout": (borrowed_rollout, True),
    "rollout lent by a function": (rollout_lent_by_a_function, True),
    "resampled": (lambda solver: oa.Resampled(solver, 8), False),
    "resampled borrowed": (lambda solver: oa.Resampled(borrowed(solver), 8), False),
    "resampled rollout": (lambda solver: oa.Resampled(rollout(solver), 8), True),
    "rollout of resampled": (lambda solver: rollout(oa.Resampled(solver, 8), interval=1.0), True),
}
NESTED = ("rollout of borrowed", "borrowed rollout", "rollout lent by a function")
CASES = [
    (wrapper, solver)
    for wrapper in WRAPPERS
    for solver in SOLVERS
    # Only an equation has a grid. Two wrappers are tried around the simplest and the hardest kind.
    if solver == "equation" or "resampled" not in wrapper
    if solver in ("black box", "equation") or wrapper not in NESTED
]


class Model(Linear):
    def __call__(self, x):
        return super().__call__(x.reshape(8))


@pytest.mark.slow
@pytest.mark.parametrize(("wrapper", "solver"), CASES)
def test_a_composition_gives_the_closed_form_everywhere(wrapper, solver):
    wrap, reads_frame = WRAPPERS[wrapper]
    oracle, model = wrap(SOLVERS[solver]()), Model(WEIGHTS)
    to_model_input = HEAT if reads_frame else np.eye(8)
    matrix = (WEIGHTS - HEAT) @ to_model_input
    values = np.linalg.svd(matrix, compute_uv=False)

    def norms(xs):
        return np.linalg.norm(np.float64(xs) @ matrix.T, axis=1)

    found = oa.audit(model, oracle, XS, BALL, steps=4, progress=False).models["model"]
    assert found.attack.ok.all() and gap(found.clean.norm, norms(XS)) < 1e-4
    assert gap(found.attack.error, norms(found.attack.inputs)) < 1e-4
    gradients = np.linalg.norm(XS @ matrix.T @ matrix, axis=1)
    # Without a VJP, an audit spends no solves on the local metrics.
    slope = found.jacobian_error or oa.jacobian_error(model, oracle, XS)
    top = found.spectral_norm or oa.spectral_norm(model, oracle, XS, key=KEY)
    assert gap(slope.value, gradients) < 1e-2 and gap(top.value, np.full(4, values[0])) < 2e-2
    # The error is convex, so the best step gains at least what its slope promises.
    assert (found.attack.error > norms(XS) + 0.49 * gradients / norms(XS)).all()

    for objective in (oa.FixedTarget(), oa.Discrepancy(stop_gradient=True)):
        result = oa.attack(model, oracle, XS, BALL, key=KEY, steps=2, objective=objective)
        assert result.ok.all() and gap(result.error, norms(result.inputs)) < 1e-4

    # The first epoch is on the clean inputs, so its one update is plain gradient descent.
    options = {"loss": oa.SquaredLoss(), "optimiser": SGD, "replay": 0, "progress": False}
    trained = oa.train(model, oracle, XS, BALL, key=KEY, epochs=1, **options).model
    step = 2 / XS.size * (XS @ matrix.T).T @ (XS @ to_model_input.T)
    assert gap(WEIGHTS - trained.matrix, step) < 1e-3


SGD = optax.sgd(1.0)


class Features(oa.AbstractJaxOracle):
    """The model reads twice the input."""

    has_vjp = has_jvp = True

    def evaluate(self, x, *, forward_mode):
        return oa.Solution(jnp.sin(x))

    def split(self, x, value):
        return 2 * x, value


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "oracle", [Features(), oa.BorrowedGradient(Features(), oa.FunctionOracle(jnp.sin))]
)
def test_every_objective_keeps_an_oracles_own_split(oracle):
    def perfect(features):
        return jnp.sin(features / 2)

    for objective in (oa.Discrepancy(), oa.Discrepancy(stop_gradient=True), oa.ModelChange()):
        result = oa.attack(perfect, oracle, XS, BALL, key=KEY, steps=2, objective=objective)
        assert np.max(result.error) < 1e-6 and gap(result.model_inputs, 2 * result.inputs) < 1e-6
    change = np.linalg.norm(np.sin(result.inputs) - np.sin(XS), axis=1)
    assert gap(result.objective, change) < 1e-4


def test_wrappers_keep_what_they_wrap():
    task = oa.Rollout(oa.Burgers(16), 0.5, inputs=[0, 1], target=2, approximate=[1], detach=[0])
    for wrapper in (oa.Resampled(task, 8), oa.BorrowedGradient(task, task)):
        assert wrapper.approximates and wrapper.detaches and wrapper.calls_solver
        assert tasks.grid_of(wrapper.refined()) == wrapper.grid
    lent = oa.BorrowedGradient(oa.Burgers(16), oa.Burgers(16))
    assert not oa.Resampled(lent, 8).exact_derivatives and not rollout(lent).exact_derivatives
    assert oa.Resampled(oa.Burgers(16), 8).refined().oracle.num_points == 32
    noisy = oa.ExternalOracle(np.sin, noise=1e-3)
    assert rollout(borrowed(noisy)).noise == 1e-3


@pytest.mark.slow
def test_a_wrapped_search_uses_the_approximation_and_labels_with_true_frames():
    task = oa.Rollout(SOLVERS["equation"](), inputs=[1], target=2, approximate=[1])
    plain, *wrapped = (
        oa.attack(Model(WEIGHTS), oracle, XS, BALL, key=KEY, steps=2, rule=oa.Replace())
        for oracle in (task, oa.Resampled(task, 8), oa.BorrowedGradient(task, task))
    )
    for result in wrapped:
        assert gap(result.inputs, plain.inputs) < 1e-4
        assert gap(result.model_inputs[:, 0], result.inputs @ HEAT.T) < 1e-4


def test_the_protocol_stays_small():
    public = {name for name in dir(oa.AbstractOracle) if not name.startswith("_")}
    for_authors = {"solve", "solve_vjp", "solve_jvp", "noise", "advice", "refined", "split"}
    assert public == for_authors | {"vjp", "jvp", "explain"}


def test_a_model_or_an_oracle_with_no_forward_mode_is_measured_by_differences():
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, w: (w * jnp.cos(x),))
    expected = np.abs(1 - np.cos(XS)).max(axis=1)
    for model, solver in ((lambda x: x, sine), (sine, lambda x: x)):
        top = oa.spectral_norm(model, oa.FunctionOracle(solver), XS, key=KEY)
        assert top.gradient == "finite difference" and gap(top.value, expected) < 1e-2
