import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import gap, linear_pair
from scipy.optimize import brentq, minimize

import oracle_adv as oa
from oracle_adv.constraints.projections import Bounds, project, steepest_direction
from oracle_adv.constraints.protocol import sample_radii

EXPONENTS = [1, 1.3, 2, 4, np.inf]


@pytest.mark.parametrize("p", EXPONENTS)
@pytest.mark.parametrize("bounded", [False, True])
def test_projection_matches_scipy(p, bounded, dtype, rng):
    run = jax.jit(lambda z, box: project(z, jnp.asarray(1.5, dtype), p, box))
    for _ in range(4):
        z = 1.5 * rng.normal(size=7)
        box = Bounds(-rng.uniform(0, 1, 7), rng.uniform(0, 1, 7)) if bounded else None
        cap = np.abs(z if box is None else np.clip(z, *box))
        inside = (lambda s: 1.5 - s) if p == np.inf else (lambda s: 1.5**p - np.sum(s**p))
        nearest = minimize(
            lambda s, z=z: np.sum((s - abs(z)) ** 2),
            cap / 10,
            method="SLSQP",
            bounds=[(0, c) for c in cap],
            constraints={"type": "ineq", "fun": inside},
            tol=1e-14,
        ).x
        cast = jax.tree.map(lambda a: a.astype(dtype), (z, box))
        projected = run(*cast)
        assert projected.dtype == dtype and gap(projected, np.sign(z) * nearest) < 2e-5
        assert gap(run(projected, cast[1]), projected) < 1e-5


@pytest.mark.parametrize("p", [*EXPONENTS, 1.01])
@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_steepest_directions_attain_the_dual_norm(p, size, rng):
    g = rng.normal(size=9)
    direction = np.float64(steepest_direction(np.float32(size * g), p))
    dual = np.inf if p == 1 else 1 if p == np.inf else p / (p - 1)
    assert np.linalg.norm(direction, p) == pytest.approx(1, rel=1e-5)
    assert direction @ g == pytest.approx(np.linalg.norm(g, dual), rel=1e-5)


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("p", EXPONENTS)
@pytest.mark.parametrize("rule", [oa.Add(8.0), None], ids=["ten radii", "default"])
def test_huge_steps_from_a_random_start_stay_feasible(p, rule, key, rng):
    model, oracle, _ = linear_pair(0, 6, 10)
    xs, mask = np.float32(rng.uniform(99, 101, (4, 10))), np.arange(10) % 3 > 0
    ball = oa.LpBall(0.8, p, lower=99, upper=np.linspace(101, 101.1, 10), mask=mask)
    init = xs + np.float32(rng.normal(size=xs.shape))
    result = oa.attack(model, oracle, xs, ball, key=key, rule=rule, steps=12, init=init)
    inputs = np.asarray(result.inputs)
    sizes = np.linalg.norm(np.float64(inputs) - xs, p, axis=1)
    assert result.ok.all() and np.all((sizes > 0.7) & (sizes <= 0.8 * (1 + 1e-6)))
    assert np.all((inputs >= 99) & (inputs <= np.float32(ball.upper)))
    assert np.array_equal(inputs[:, ~mask], xs[:, ~mask])


def test_radius_zero_returns_the_input_bit_for_bit(key, rng):
    xs = np.float32(rng.uniform(-3, 3, (3, 5)))
    xs[0, 0] = -0.0
    result = oa.attack(*linear_pair(0, 4, 5)[:2], xs, oa.LpBall(0.0), key=key, steps=3)
    assert np.asarray(result.inputs).tobytes() == xs.tobytes() and result.ok.all()
    np.testing.assert_allclose(result.error, result.clean_error, rtol=1e-6)


def test_radii_as_rms_as_a_fraction_of_the_range_and_per_sample(key, rng):
    xs, radii = np.float32(rng.normal(size=(3, 16))), np.array([0.1, 0.2, 0.3])
    ball = oa.LpBall(radii, rms=True, relative=True)
    result = oa.attack(*linear_pair(0, 4, 16)[:2], xs, ball, key=key, rule=oa.Replace(), steps=1)
    rms = np.sqrt(np.mean((np.asarray(result.inputs) - xs) ** 2, axis=1))
    np.testing.assert_allclose(rms, radii * np.ptp(xs, axis=1), rtol=1e-5)


def test_entries_move_in_proportion_to_their_scale(key):
    scale = np.float32(np.geomspace(1e-3, 2e11, 12))
    oracle = oa.FunctionOracle(lambda x: jnp.sum(x / scale))
    ball = oa.LpBall(0.12**0.5, scale=scale, lower=0, upper=2 * scale)
    result = oa.attack(lambda x: 2 * oracle(x), oracle, scale[None], ball, key=key, steps=8)
    np.testing.assert_allclose(result.inputs[0] / scale, 1.1, rtol=1e-4)


def test_a_band_limited_ball_finds_the_optimum_of_its_subspace(key):
    model, oracle, matrix = linear_pair(1, 20, 16)
    angles = 2 * np.pi * np.outer(np.arange(16), [1, 2]) / 16
    basis = np.linalg.qr(np.c_[np.ones(16), np.cos(angles), np.sin(angles)])[0]
    xs = np.zeros((1, 16), np.float32)
    result = oa.attack(model, oracle, xs, oa.BandLimitedBall(0.5, modes=2), key=key, steps=100)
    assert np.abs(np.fft.rfft(result.inputs[0])[3:]).max() < 1e-6
    assert result.error[0] == pytest.approx(0.5 * np.linalg.norm(matrix @ basis, 2), rel=1e-3)


def test_flips_are_binary_counted_and_masked(dtype, key, rng):
    xs, mask = rng.choice([0.1, 0.7], (3, 30)).astype(dtype), np.arange(30) >= 10
    flips = oa.Flips(np.array([0, 2, 5]), low=0.1, high=0.7, mask=mask)
    result = oa.attack(*linear_pair(0, 8, 30)[:2], xs, flips, key=key, steps=12)
    changed = np.asarray(result.inputs) != xs
    assert result.ok.all() and changed.sum(1).tolist() == [0, 2, 5] and not changed[:, :10].any()
    assert np.isin(result.inputs, dtype([0.1, 0.7])).all()


def test_flips_break_ties_without_passing_the_count(key):
    oracle, xs = oa.FunctionOracle(jnp.sum), np.float32([[1, 0, 0, 0, 0, 0]])
    result = oa.attack(lambda x: 2 * x.sum(), oracle, xs, oa.Flips(3), key=key, rule=oa.Replace())
    assert np.asarray(result.inputs).tolist() == [[1, 1, 1, 1, 0, 0]]


def test_the_default_attains_the_exact_optimum_for_p_2(dtype, key, rng):
    model, oracle, matrix = linear_pair(2, 8, 12, dtype)
    xs = (0.2 * rng.normal(size=(16, 12))).astype(dtype)
    result = oa.attack(model, oracle, xs, oa.LpBall(1.0), key=key, steps=100)
    values, vectors = np.linalg.eigh(matrix.T @ matrix)
    for x, error in zip(xs, result.error, strict=True):
        # At the maximum (multiplier - A^T A) d = A^T A x, with the multiplier above the spectrum.
        def step(multiplier, x=x):
            return values * (vectors.T @ x) / (multiplier - values)

        multiplier = brentq(
            lambda m, step=step: np.linalg.norm(step(m)) - 1, values[-1] + 1e-9, 1e6
        )
        best = np.linalg.norm(matrix @ (x + vectors @ step(multiplier)))
        assert error == pytest.approx(best, rel=1e-4)


def corners(constraint, x):
    n = len(x)
    if isinstance(constraint, oa.Flips):
        sets = (s for size in range(4) for s in itertools.combinations(range(n), size))
        return np.array([np.where(np.isin(range(n), s), 1 - x, x) for s in sets])
    if constraint.p == 1:
        return x + constraint.radius * np.r_[np.eye(n), -np.eye(n)]
    return x + constraint.radius * np.array(list(itertools.product([-1, 1], repeat=n)))


@pytest.mark.slow
@pytest.mark.parametrize("constraint", [oa.LpBall(2.0, 1), oa.LpBall(0.5, np.inf), oa.Flips(3)])
@pytest.mark.parametrize("seed", [3, 4])
def test_the_default_comes_within_two_percent_of_brute_force(constraint, seed, key):
    model, oracle, matrix = linear_pair(seed, 6, 10)
    xs = np.float32(np.random.default_rng(seed).integers(0, 2, (16, 10)))
    result = oa.attack(model, oracle, xs, constraint, key=key, steps=200)
    best = [np.linalg.norm(corners(constraint, x) @ matrix.T, axis=1).max() for x in xs]
    ratios = np.asarray(result.error) / best
    assert ratios.min() >= 0.98 and ratios.max() < 1 + 1e-5


class Cube(oa.AbstractConstraint):
    """A user's constraint with no care for dtypes, and a check that depends on the radius."""

    radius: float

    def norm(self, z):
        return jnp.abs(z).max()

    def project(self, x, z):
        return jnp.clip(z, -self.radius, self.radius).astype(float)

    def move(self, x, z, g, size, steepest):
        return self.project(x, z + size * (jnp.sign(g) if steepest else g))

    def violations(self, x):
        return {"could become negative": x.min() < self.radius}


def test_a_users_constraint_sees_each_samples_radius_and_need_not_keep_the_dtype(key):
    oracle, xs = oa.FunctionOracle(jnp.sum), np.ones((3, 2), np.float32)
    result = oa.attack(lambda x: 2 * x.sum(), oracle, xs, Cube(0.5), key=key, steps=3)
    assert result.inputs.dtype == np.float32 and np.array_equal(result.inputs, xs + 0.5)
    with pytest.raises(ValueError, match=r"could become negative, in sample 1\."):
        sample_radii(Cube(np.array([0.5, 2, 1])), xs)
    with pytest.raises(ValueError, match="`radius` must be finite and not negative"):
        sample_radii(Cube(-1.0), xs)


def test_a_constraint_that_does_not_return_a_flat_vector_is_named():
    class Unflattened(Cube):
        def unit(self, x):
            return jnp.ones_like(x)

    with pytest.raises(ValueError, match=r"`Unflattened.unit` must return a flat .* \(2, 3\)"):
        oa.Region(Unflattened(1.0), jnp.ones((2, 3)), 1.0).boundary(jnp.ones(6))


def test_a_numpy_batch_is_checked_to_its_last_sample():
    xs = np.ones((70, 2**13))  # It takes three chunks, and the last is not full.
    radii = sample_radii(oa.LpBall(0.5, lower=0), xs)
    assert radii.tolist() == [0.5] * 70 and radii.dtype == jnp.zeros(()).dtype
    xs[[40, 69], -1] = -1
    with pytest.raises(ValueError, match=r"below .*`lower`, in sample 40 and 1 more\."):
        sample_radii(oa.LpBall(0.5, lower=0), xs)
