"""The paper's identities, over random oracles, models, sizes and dtypes. Numbers are its own."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from helpers import gap
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import oracle_adv as oa

KEY = jax.random.key(0)
SEEDS = st.integers(0, 2**32 - 1)
DTYPES = st.sampled_from([np.float32, np.float64][: 1 + jax.config.jax_enable_x64])
EXPONENTS = st.sampled_from([1, 1.5, 2, 3, math.inf])


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, phases=[Phase.generate])


class Net(eqx.Module):
    """b tanh(a x), with its Jacobian in closed form."""

    a: np.ndarray
    b: np.ndarray

    def __call__(self, x):
        return self.b @ jnp.tanh(self.a @ x)

    def value(self, x):
        return np.float64(self.b) @ np.tanh(np.float64(self.a) @ x)

    def jacobian(self, x):
        return (self.b / np.cosh(np.float64(self.a) @ x) ** 2) @ self.a


@dataclasses.dataclass
class Case:
    model: Net
    solver: Net
    xs: np.ndarray
    h: np.ndarray

    def __post_init__(self):
        self.x, self.oracle = self.xs[0], oa.FunctionOracle(self.solver)
        self.e = self.model.value(self.x) - self.solver.value(self.x)
        self.jacobian = self.model.jacobian(self.x) - self.solver.jacobian(self.x)
        self.g = self.jacobian.T @ self.e
        self.tolerance = 1e-4 if self.x.dtype == np.float32 else 1e-9
        self.args = self.model, self.oracle, self.xs[:1]

    def loss(self, x):
        return np.sum((self.model.value(x) - self.solver.value(x)) ** 2) / 2

    def raw_step(self, objective, oracle=None):
        """The gradient of half the squared objective, as one raw step of size 1 shows it."""
        options = {"objective": objective, "rule": oa.Add(1.0, steepest=False), "steps": 1}
        args = self.model, oracle or self.oracle, self.xs[:1], oa.LpBall(1e6)
        return oa.attack(*args, key=KEY, **options).inputs[0] - self.x


@st.composite
def cases(draw, dtypes=DTYPES):
    # Each size compiles anew, so there are few.
    outputs, inputs = draw(st.sampled_from([(4, 4), (2, 5), (6, 3)]))
    rng, dtype = np.random.default_rng(draw(SEEDS)), draw(dtypes)

    def normal(*shape):
        return (rng.normal(size=shape) / shape[-1] ** 0.5).astype(dtype)

    model, solver = (Net(normal(7, inputs), normal(outputs, 7)) for _ in range(2))
    return Case(model, solver, normal(3, inputs), normal(inputs))


DOUBLES = cases(st.just(np.float64))
needs_x64 = pytest.mark.skipif(not jax.config.jax_enable_x64, reason="needs float64")


@pytest.mark.slow(keep=["darcy"])
@pytest.mark.parametrize(
    ("oracle", "shape"),
    [
        (oa.Burgers(17, viscosity=0.05, time=0.3, grid_tolerance=0.5), (17,)),
        (oa.Darcy(6), (6, 6)),
        (
            oa.Rollout(oa.NavierStokes(8, viscosity=0.01, dt=0.1), 0.2, inputs=[0, 1], target=2),
            (8, 8),
        ),
    ],
    ids=["burgers", "darcy", "navier-stokes"],
)
@examples(10)
@given(SEEDS, DTYPES)
def test_dot_product_of_the_solvers(oracle, shape, seed, dtype):
    rng = np.random.default_rng(seed)
    x, v = rng.uniform(0.5, 2, shape).astype(dtype), rng.normal(size=shape).astype(dtype)
    y, tangent = oracle.jvp(x, v)
    w = jax.tree.map(lambda a: rng.normal(size=a.shape).astype(dtype), y)
    flat_w, flat_tangent = (jax.flatten_util.ravel_pytree(a)[0] for a in (w, tangent))
    mismatch = np.vdot(oracle.vjp(x)[1](w), v) - np.vdot(flat_w, flat_tangent)
    size = np.linalg.norm(flat_w) * np.linalg.norm(flat_tangent)
    assert abs(mismatch) < (2e-5 if dtype is np.float32 else 1e-10) * size


@examples(15)
@given(cases())
def test_dot_product_of_the_error(case):
    error = oa.ErrorOperator(case.model, case.oracle)
    w = case.e.astype(case.x.dtype)
    both = eqx.filter_jit(lambda error, x, v, w: (error.jvp(x, v), error.vjp(x)[2](w).known))
    tangent, gradient = both(error, case.x, case.h, w)
    assert gap(tangent.value, case.jacobian @ case.h) < case.tolerance
    assert np.vdot(gradient.value, case.h) == pytest.approx(
        np.vdot(w, tangent.value), abs=case.tolerance
    )


@examples(20)
@given(cases())
def test_first_variation_10(case):
    h = np.float64(case.h)
    slope = (case.loss(case.x + 1e-5 * h) - case.loss(case.x - 1e-5 * h)) / 2e-5
    g = oa.jacobian_error(*case.args).vector[0]
    assert np.vdot(g, h) == pytest.approx(slope, abs=10 * case.tolerance)


@pytest.mark.slow
@needs_x64
@examples(10)
@given(DOUBLES)
def test_small_budget_limit_16_93(case):
    result = oa.attack(*case.args, oa.LpBall(1e-6), key=KEY, steps=5)
    local = oa.jacobian_error(*case.args)
    assert gap(result.loss_increase / 1e-6, local.value) < 1e-3
    assert gap((result.inputs - case.xs[:1]) / 1e-6, local.direction) < 1e-3


@pytest.mark.slow
@examples(8)
@given(cases())
def test_full_minus_stopped_gradient_25(case):
    full, stopped = (case.raw_step(oa.Discrepancy(stop_gradient=stop)) for stop in (False, True))
    assert gap(full - stopped, -case.solver.jacobian(case.x).T @ case.e) < case.tolerance
    assert gap(stopped, case.model.jacobian(case.x).T @ case.e) < case.tolerance


@eqx.filter_jit
def boundary(ball, g):
    return oa.Region(ball, jnp.zeros_like(g), ball.radius.astype(g.dtype)).boundary(g)


@examples(30)
@given(cases(), EXPONENTS)
def test_steepest_direction_attains_holders_bound_27(case, p):
    s = np.asarray(boundary(oa.LpBall(1.0, p), case.h))
    dual = math.inf if p == 1 else 1 / (1 - 1 / p)
    assert np.linalg.norm(s, p) == pytest.approx(1, abs=case.tolerance)
    assert s @ case.h == pytest.approx(np.linalg.norm(case.h, dual), rel=case.tolerance)


@needs_x64
@examples(10)
@given(DOUBLES)
def test_replace_is_power_iteration_28(case):
    v, jacobian = case.h / np.linalg.norm(case.h), case.model.jacobian(case.x)
    options = {"objective": oa.ModelChange(), "rule": oa.Replace(), "steps": 3}
    result = oa.attack(
        *case.args, oa.LpBall(1e-6), key=KEY, init=(case.x + 1e-6 * v)[None], **options
    )
    v = np.linalg.matrix_power(jacobian.T @ jacobian, 3) @ v
    assert gap(result.inputs[0] - case.x, 1e-6 * v / np.linalg.norm(v)) < 1e-3


@needs_x64
@examples(15)
@given(DOUBLES)
def test_local_quadratics_29(case):
    error, d = oa.ErrorOperator(case.model, case.oracle), 1e-5 * case.h
    clean, moved, j = error(case.x), error(case.x + d), case.model.jacobian(case.x)
    for objective, offset, matrix in [
        (oa.ModelChange(), 0 * case.e, j),
        (oa.FixedTarget(), case.e, j),
        (oa.Discrepancy(), case.e, case.jacobian),
    ]:
        linear, quadratic = 2 * (matrix.T @ offset) @ d, np.sum((matrix @ d) ** 2)
        rise = objective(moved, clean) ** 2 - offset @ offset
        size = quadratic + np.linalg.norm(offset) * np.linalg.norm(d)
        assert abs(rise - linear - quadratic) < 1e-3 * size


@pytest.mark.slow
@examples(6)
@given(cases())
def test_batch_independence_61(case):
    xs, keys = case.xs * np.array([[1], [1e3], [1]], case.x.dtype), jax.random.split(KEY, 3)
    options = {"rule": oa.Add(0.05), "steps": 3}

    def run(rows):
        return oa.attack(*case.args[:2], xs[rows], oa.LpBall(0.3), key=keys[rows], **options)

    assert gap(run(np.s_[:]).inputs[0], run(np.s_[:1]).inputs[0]) < case.tolerance


@examples(6)
@given(cases())
def test_adjoint_only_route_66(case):
    solver = case.solver
    oracle = oa.ExternalOracle(solver.value, lambda x, w: solver.jacobian(x).T @ w)
    assert gap(case.raw_step(oa.Discrepancy(), oracle), case.g) < case.tolerance


@pytest.mark.slow
@examples(8)
@given(cases())
def test_singular_expansion_96_98(case):
    top = oa.singular_triplets(*case.args, min(case.jacobian.shape), key=KEY)
    g = oa.jacobian_error(*case.args).vector
    weights = np.asarray(top.values[0]) * (np.asarray(top.left[0]) @ case.e)
    assert gap(weights @ np.asarray(top.right[0]), g[0]) < 10 * case.tolerance
    share = abs(weights[0]) / np.linalg.norm(weights)
    assert oa.direction_similarity(g, top.right[:, 0])[0] == pytest.approx(share, abs=1e-4)


@pytest.mark.slow
@examples(10)
@given(SEEDS, DTYPES, st.sampled_from([1, 3]))
def test_checkpointed_gradients_are_the_plain_ones(seed, dtype, checkpoints):
    """Ten blocks of steps: recomputed from a few states, against all of them stored."""
    x, w = np.random.default_rng(seed).uniform(-1, 1, (2, 16)).astype(dtype)

    def gradient(count):
        return oa.Burgers(16, viscosity=0.05, dt=1 / 80, checkpoints=count).vjp(x)[1](w)

    assert gap(gradient(checkpoints), gradient(10)) < (1e-5 if dtype is np.float32 else 1e-13)


@eqx.filter_jit
def project(ball, z):
    return oa.Region(ball, jnp.zeros_like(z), ball.radius.astype(z.dtype)).project(z)


@examples(60)
@given(SEEDS, DTYPES, EXPONENTS, st.booleans(), st.floats(0.05, 5))
def test_projections_are_feasible_idempotent_and_nearest(seed, dtype, p, boxed, radius):
    rng = np.random.default_rng(seed)
    z, (lower, upper) = (2 * rng.normal(size=5)).astype(dtype), rng.uniform(0, 2, (2, 5))
    ball = oa.LpBall(radius, p, **({"lower": -lower, "upper": upper} if boxed else {}))
    lower, upper = (-lower, upper) if boxed else (np.full(5, -9.0), np.full(5, 9.0))
    slack = 1e-5 if dtype is np.float32 else 1e-9
    y = np.asarray(project(ball, z))
    assert np.linalg.norm(y, p) <= radius * (1 + slack)
    assert np.all((y >= lower - slack) & (y <= upper + slack))
    assert np.abs(project(ball, y) - y).max() <= 10 * slack * radius

    # SciPy's nearest point, by the sizes of the entries, whose signs are those of z.
    caps = np.minimum(np.where(z > 0, upper, -lower), radius)
    inside = {"type": "ineq", "fun": lambda s: 1 if p == math.inf else radius**p - np.sum(s**p)}

    def distance(s):
        return np.sum((s - np.abs(z)) ** 2)

    rival = scipy.optimize.minimize(
        distance, caps / 10, bounds=[(0, cap) for cap in caps], constraints=inside, tol=1e-12
    ).x
    rival /= max(1, np.linalg.norm(rival, p) / radius)
    assert np.linalg.norm(y - z) <= distance(rival) ** 0.5 + 10 * slack
