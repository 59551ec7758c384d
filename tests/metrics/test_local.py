"""The matrix-free metrics against dense linear algebra."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Linear, NumpyOracle, gap, linear_pair, smooth_noise

import oracle_adv as oa

KEY = jax.random.key(0)


def with_spectrum(values, outputs=None, dtype=np.float32):
    """A model, an oracle and inputs whose error Jacobian has these singular values."""
    rng, n = np.random.default_rng(0), len(values)
    u, v = (np.linalg.qr(rng.normal(size=(size, n)))[0] for size in (outputs or n, n))
    matrix = (u * values) @ v.T
    oracle = oa.FunctionOracle(Linear(np.zeros_like(matrix, dtype)))
    return Linear(matrix.astype(dtype)), oracle, rng.normal(size=(2, n)).astype(dtype)


def dense(fn, x, step=1e-6):
    """The Jacobian by central differences."""
    basis = step * np.eye(x.size).reshape(-1, *x.shape)
    change = np.asarray(jax.vmap(fn)(x + basis)) - np.asarray(jax.vmap(fn)(x - basis))
    return change.reshape(x.size, -1).T / (2 * step)


def burgers_case():
    model = oa.FNO(1, 4, 4, depth=1, key=KEY)
    return model, oa.Burgers(32, viscosity=0.03, dt=0.05), smooth_noise(0, 32, 0.1)


def darcy_case():
    model = oa.Adapted(oa.FNO(2, 2, 3, depth=1, key=KEY), post=oa.Affine(0.01))
    return model, oa.Darcy(7), np.random.default_rng(0).choice([3.0, 12.0], (7, 7))


def rollout_case():
    step = oa.FunctionOracle(lambda x: jnp.sin(x) + 0.5 * jnp.roll(x, 1))
    oracle = oa.Rollout(step, inputs=[0, 1], target=3)
    return lambda frames: frames[0] * frames[1], oracle, np.linspace(0.1, 2, 9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "of"),
    [
        (burgers_case, "error"),
        (darcy_case, "error"),
        *[(rollout_case, of) for of in ("error", "model", "solver")],
    ],
)
def test_triplets_match_a_dense_svd(case, of, x64):
    model, oracle, x = case()

    def output(x):
        model_input, target = oracle.split(x, oracle(x))
        prediction = model(model_input)
        return {"error": prediction - target, "model": prediction, "solver": target}[of]

    jacobian = dense(output, x)
    u, s, vt = np.linalg.svd(jacobian)
    method = oa.Lanczos(tolerance=1e-8)
    top = oa.singular_triplets(model, oracle, x[None], 3, key=KEY, of=of, method=method)
    assert top.exact.all() and top.gradient == "exact" and top.right.shape == (1, 3, *x.shape)
    assert gap(top.values[0], s[:3]) < 1e-6
    assert oa.rank_angles(top.right, vt[None, :3].reshape(top.right.shape)).max() < 0.05
    assert oa.rank_angles(top.left, u.T[None, :3].reshape(top.left.shape)).max() < 0.05
    if of == "error":
        result = oa.jacobian_error(model, oracle, x[None])
        g = jacobian.T @ np.ravel(output(x))
        assert gap(result.vector.ravel(), g) < 1e-6 and result.exact.all()
        assert gap(result.value[:, None] * result.direction.reshape(1, -1), g[None]) < 1e-6


@pytest.mark.parametrize("method", [oa.Lanczos(), oa.PowerIteration(tolerance=1e-6)])
@pytest.mark.parametrize(
    "values",
    [
        [3, 3, 3, *[1] * 37],
        [2, *[0] * 39],
        [0] * 40,
        1e-20 / 2.0 ** np.arange(40),
        1e12 / 2.0 ** np.arange(40),
    ],
    ids=["repeated", "rank one", "zero", "tiny", "huge"],
)
def test_awkward_spectra(values, method):
    top = oa.singular_triplets(*with_spectrum(values, 50), 3, key=KEY, method=method)
    np.testing.assert_allclose(top.values[0], values[:3], atol=1e-4 * values[0])
    assert top.values.dtype == np.float32 and top.ok.all()
    assert gap(top.right[0] @ top.right[0].T, np.eye(3)) < 1e-4


@pytest.mark.parametrize(("outputs", "inputs", "k"), [(1, 6, 1), (6, 1, 1), (3, 7, 3), (7, 5, 2)])
def test_tiny_jacobians_are_exhausted(outputs, inputs, k):
    model, oracle, matrix = linear_pair(0, outputs, inputs)
    top = oa.singular_triplets(model, oracle, np.ones((1, inputs), np.float32), k, key=KEY)
    assert top.exact.all() and gap(top.values[0], np.linalg.svdvals(matrix)[:k]) < 1e-5


@pytest.mark.slow
def test_a_lone_large_value_is_not_missed():
    gains = np.ones(2**16, np.float32)
    gains[123] = 1.3
    oracle = oa.FunctionOracle(lambda x: gains * x)
    result = oa.spectral_norm(None, oracle, np.ones((8, 2**16), np.float32), key=KEY, of="solver")
    np.testing.assert_allclose(result.value, 1.3, rtol=1e-4)


def test_lanczos_needs_under_half_the_products_on_close_values():
    case = with_spectrum(np.linspace(1, 0.5, 100))
    lanczos = oa.spectral_norm(*case, key=KEY, method=oa.Lanczos(0, max_steps=20))
    power = oa.spectral_norm(*case, key=KEY, method=oa.PowerIteration(0, max_steps=40))
    assert np.all(lanczos.num_products == 40) and np.all(power.num_products == 80)
    assert np.all(power.value < lanczos.value) and np.all(lanczos.value < 1 + 1e-6)
    assert np.all(lanczos.status == oa.Status.NOT_CONVERGED) and not lanczos.exact.any()


@pytest.mark.slow
@pytest.mark.parametrize("has_vjp", [True, False])
def test_missing_derivatives_become_finite_differences(has_vjp, dtype):
    model, _, _ = linear_pair(0, 5, 5, dtype)
    oracle, x = NumpyOracle(has_vjp=has_vjp), np.linspace(-1, 1, 5, dtype=dtype)
    jacobian = np.asarray(model.matrix) - np.diag(1 / np.cosh(x) ** 2)
    tolerance = 2e-4 if dtype is np.float32 else 1e-8
    result = oa.spectral_norm(model, oracle, np.stack([x, x]), key=KEY, method=oa.Lanczos(1e-9))
    assert result.gradient == "finite difference" and result.exact.all()
    assert gap(result.value[0], np.linalg.norm(jacobian, 2)) < tolerance
    assert oracle.calls.forward <= 2 * 13  # Padding and finished samples are not solved.
    slope = oa.jacobian_error(model, oracle, x[None])
    assert slope.gradient == ("exact" if has_vjp else "finite difference")
    assert gap(slope.vector[0], jacobian.T @ (model.matrix @ x - np.tanh(x))) < tolerance


@pytest.mark.parametrize(
    ("forward", "x", "truth"),
    [
        (lambda x: np.stack([x[0] / 1e5, np.sin(3 * x[1])]), [300, 0.2], 3 * np.cos(0.6)),
        (lambda x: 1e5 + x, [1, -2], 1),
        (lambda x: 1 + np.sin(x), [1e-6, 2e-6], 1),
        (lambda x: 1e7 + np.sin(x), [1, 2], np.nan),
    ],
    ids=["mixed units", "offset", "tiny input", "hopeless"],
)
def test_differences_are_right_or_flagged(forward, x, truth):
    result = oa.spectral_norm(
        None, oa.ExternalOracle(forward), np.float32([x]), key=KEY, of="solver"
    )
    assert result.value[0] == pytest.approx(truth, rel=0.05, nan_ok=True)
    assert result.status[0] == (oa.Status.GRADIENT_FAILED if np.isnan(truth) else 0)


def test_a_model_with_no_gradient_does_not_read_as_robust():
    # The model equals the solver, but its gradient is hidden, so the products see only the solver.
    def model(x):
        return jax.lax.stop_gradient(jnp.sin(x))

    oracle, xs = oa.FunctionOracle(jnp.sin), np.float32([[1.2, 3.1]])
    slope = oa.jacobian_error(jnp.round, oracle, xs)
    triplets = oa.singular_triplets(model, oracle, xs, 2, key=KEY)
    top = oa.spectral_norm(model, oracle, xs, key=KEY)
    by_columns = oa.operator_norm(model, oracle, xs, 1, 2, key=KEY)
    for result in (slope, triplets, top, by_columns):
        assert result.status[0] == oa.Status.NO_GRADIENT and not result.exact[0]
    for result in (slope, top, by_columns):
        assert np.isnan(result.value).all() and np.isnan(result.direction).all()
    for array in (slope.vector, triplets.values, triplets.left, triplets.right):
        assert np.isnan(array).all()
    assert not triplets.converged.any() and not top.converged.any()
    assert slope.error[0] == pytest.approx(np.linalg.norm(np.round(xs) - np.sin(xs)), rel=1e-5)


@pytest.mark.parametrize(
    "model",
    [jnp.ones_like, lambda x: jnp.stack([jnp.sin(x[0]), 0 * x[1]])],
    ids=["constant", "responds only where it is exact"],
)
def test_a_true_zero_gradient_is_believed(model):
    result = oa.spectral_norm(model, oa.FunctionOracle(jnp.sin), np.float32([[1.2, 3.1]]), key=KEY)
    assert result.ok.all() and result.value[0] == pytest.approx(-np.cos(3.1), rel=1e-5)
    assert isinstance(result.value, jax.Array) and isinstance(result.direction, jax.Array)


def test_a_large_black_box_gives_a_marked_lower_bound():
    oracle, xs = oa.FunctionOracle(jnp.cumsum, vjp=False), np.ones((1, 200), np.float32)
    result = oa.spectral_norm(None, oracle, xs, key=KEY, of="solver", directions=12)
    truth = np.linalg.norm(np.tril(np.ones((200, 200))), 2)
    assert 0.999 * truth < float(result.value[0]) < 1.0001 * truth
    assert not result.exact[0] and result.num_products[0] == 12


def test_scales_and_pytrees():
    oracle = oa.FunctionOracle(lambda x: {"y": x["a"] * x["b"]})
    xs = {"a": np.float32([[1, 2, 2]]), "b": np.float32([5])}

    def measure(oracle, scale):
        return oa.spectral_norm(
            None, oracle, xs, key=KEY, of="solver", input_scale=scale, output_scale=2
        )

    for oracle in (oracle, oa.FunctionOracle(oracle, vjp=False)):  # noqa: B020
        assert measure(oracle, {"a": 0, "b": 10}).value[0] == pytest.approx(15, rel=1e-4)
        assert measure(oracle, {"a": 1, "b": 0}).value[0] == pytest.approx(2.5, rel=1e-4)


def test_a_failed_sample_is_nan_and_leaves_the_others_alone():
    model, oracle, matrix = linear_pair(0, 4, 3)
    failing = oa.FunctionOracle(lambda x: (oracle(x), x[0] > 0), has_status=True)
    xs = np.float32([[1, 1, 1], [-1, 1, 1]])
    run = eqx.filter_jit(
        lambda xs: (
            oa.spectral_norm(model, failing, xs, key=KEY),
            oa.operator_norm(model, failing, xs, 3, 2, key=KEY),
            oa.jacobian_error(model, failing, xs),
        )
    )
    results = run(xs)
    for result in results:
        assert result.status.tolist() == [0, oa.Status.FAILED] and not result.exact[1]
        assert np.isnan(result.value[1]) and np.isnan(result.direction[1]).all()
    assert gap(results[0].value[0], np.linalg.norm(matrix, 2)) < 1e-5


@pytest.mark.parametrize(
    ("p", "q"),
    [(1, 1), (1, 3), (2, 2), (math.inf, math.inf), (2, math.inf), (math.inf, 1), (math.inf, 2)],
)
def test_operator_norms(p, q):
    model, oracle, matrix = linear_pair(1, 5, 6)
    result = oa.operator_norm(model, oracle, np.ones((1, 6), np.float32), p, q, key=KEY)
    if p == 2:
        truth = np.linalg.norm(matrix, 2) if q == 2 else np.linalg.norm(matrix, axis=1).max()
    else:  # A convex function is largest at a corner of the ball.
        corners = np.eye(6) if p == 1 else np.array(list(itertools.product([-1, 1], repeat=6)))
        truth = np.linalg.norm(corners @ matrix.T, q, axis=1).max()
    value, v = float(result.value[0]), np.asarray(result.direction[0])
    assert result.exact[0] == (p != math.inf or q == math.inf)
    assert (1 - 1e-5 if result.exact[0] else 0.85) * truth < value < (1 + 1e-5) * truth
    assert np.linalg.norm(matrix @ v, q) / np.linalg.norm(v, p) == pytest.approx(value, rel=1e-5)


def test_too_many_columns_give_a_lower_bound():
    model, oracle, matrix = linear_pair(1, 50, 60)
    xs = np.ones((1, 60), np.float32)
    result = oa.operator_norm(model, oracle, xs, 1, 1, key=KEY, max_products=40)
    assert not result.exact[0] and result.num_products[0] <= 40
    assert 0.7 < float(result.value[0]) / np.linalg.norm(matrix, 1) < 1 + 1e-5


@pytest.mark.parametrize("vjp", [True, False])
def test_healthy_input_does_not_set_off_debug_nans(vjp):
    case = jnp.cos, oa.FunctionOracle(jnp.sin, vjp=vjp), np.float32([[0.3, 1.0, 2.0]])
    with jax.debug_nans(True):
        assert oa.generalisation_error(*case).ok.all()
        assert oa.jacobian_error(*case).ok.all()
        assert oa.spectral_norm(*case, key=KEY).ok.all()


def test_bad_arguments_are_named():
    model, oracle, xs = with_spectrum([1, 1])
    with pytest.raises(ValueError, match=r"`k=3` is too many.*2 by 2"):
        oa.singular_triplets(model, oracle, xs, 3, key=KEY)
    with pytest.raises(ValueError, match="`of`"):
        oa.spectral_norm(model, oracle, xs, key=KEY, of="oracle")
    with pytest.raises(TypeError, match="`model`"):
        oa.spectral_norm(None, oracle, xs, key=KEY)


@pytest.mark.parametrize("is_solved", [False, True])
def test_masked_entries_count_in_no_error(is_solved):
    oracle = oa.ExternalOracle(lambda x: [x[0], np.nan], output_mask=[True, False])
    xs = np.float32([[2, 5]])
    data = oa.label(oracle, xs) if is_solved else xs
    errors = oa.generalisation_error(lambda x: 2.5 * x, oracle, data)
    assert np.allclose([errors.norm, errors.mse, errors.relative], [[3], [9], [1.5]])
