import exponax
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from helpers import check_derivatives, check_dot_product, gap, lenient
from scipy.integrate import solve_ivp

import oracle_adv as oa


class KdV(oa.AbstractSpectralPDE):
    num_dims = 1

    def linear(self, grid):
        return -(grid.derivative() ** 3)

    def nonlinear(self, u_hat, grid):
        return -3 * grid.derivative() * grid.to_spectral(grid.to_physical(u_hat) ** 2)


class KuramotoSivashinsky(oa.AbstractSpectralPDE):
    num_dims = 2

    def linear(self, grid):
        return sum(k**2 - k**4 for k in grid.k)  # As Exponax has it, without the mixed term.

    def nonlinear(self, u_hat, grid):
        squares = sum(grid.to_physical(grid.derivative(axis) * u_hat) ** 2 for axis in (0, 1))
        return -0.5 * grid.to_spectral(squares - squares.mean())


class Brusselator(oa.AbstractSpectralPDE):
    num_dims = 3
    num_species = 2

    def linear(self, grid):
        return jnp.stack([-0.01 * grid.k_squared, -0.02 * grid.k_squared])

    def nonlinear(self, u_hat, grid):
        u, v = grid.to_physical(u_hat)
        return grid.to_spectral(jnp.stack([1 - 4 * u + u * u * v, 3 * u - u * u * v]))


class Explosive(oa.AbstractSpectralPDE):
    num_dims = 1

    def linear(self, grid):
        return -grid.k_squared

    def nonlinear(self, u_hat, grid):
        return grid.to_spectral(jnp.exp(grid.to_physical(u_hat)))


def soliton(n, t):
    return 2 / np.cosh(30 * np.arange(n) / n - 12 - 4 * t) ** 2


def test_a_kdv_soliton_keeps_its_shape(dtype):
    y = KdV(256, length=30.0, time=1.0)(soliton(256, 0).astype(dtype))
    assert y.dtype == dtype and gap(y, soliton(256, 1)) < 5e-5


def test_derivatives_with_a_complex_symbol(x64):
    check_derivatives(KdV(64, length=30.0, time=0.1), soliton(64, 0))


def test_kuramoto_sivashinsky_matches_exponax_and_stays_real(x64, key):
    x = np.float64(oa.random_field(key, (24, 24), oa.GaussianSpectrum(0.08)))
    with lenient():
        stepper = exponax.stepper.KuramotoSivashinsky(2, 16.0, 24, 0.01, order=4)
        expected = exponax.repeat(stepper, 300)(jnp.asarray(x[None]))[0]
    assert gap(KuramotoSivashinsky(24, length=16.0, time=3.0)(x), expected) < 1e-5
    # Rounding that broke the spectrum's symmetry would have grown by exp(100) here.
    assert (
        np.abs(KuramotoSivashinsky(24, length=16.0, time=400.0, dt=0.05)(np.float32(x))).max() < 50
    )


@pytest.mark.slow
def test_two_species_in_three_dimensions(x64, rng):
    oracle = Brusselator(8, length=1.0, time=1.0)
    uniform = np.ones(oracle.shape) * np.reshape([1.5, 2.0], (2, 1, 1, 1))

    def slope(t, y):
        return [1 - 4 * y[0] + y[0] ** 2 * y[1], 3 * y[0] - y[0] ** 2 * y[1]]

    expected = solve_ivp(slope, (0, 1), [1.5, 2.0], rtol=1e-11, atol=1e-11).y[:, -1]
    assert gap(oracle(uniform)[:, 3, 1, 4], expected) < 1e-6
    check_derivatives(oracle, uniform + 0.1 * rng.normal(size=oracle.shape))


def test_a_blow_up_is_a_status():
    # From u = 0 the solution is -log(1 - t).
    x = np.zeros((1, 8), np.float32)
    assert gap(Explosive(8, length=1.0, time=0.5)(x[0]), np.full(8, np.log(2))) < 1e-5
    assert oa.label(Explosive(8, length=1.0, time=1.5), x).status[0] == oa.Status.MAX_STEPS


def test_a_rejected_step_that_overflows_leaves_the_gradient_alone():
    # From u = 0 the first attempt spans the whole time, and overflows.
    class Stiff(Explosive):
        def nonlinear(self, u_hat, grid):
            return grid.to_spectral(50 * (2 - jnp.exp(grid.to_physical(u_hat))))

    oracle, x = Stiff(8, length=1.0, time=3.0), np.zeros(8, np.float32)
    y, pullback = oracle.vjp(x)
    assert gap(y, np.full(8, np.log(2))) < 1e-5
    assert np.abs(pullback(np.ones(8, np.float32))).max() < 1e-3


def test_the_derivative_of_a_solution_that_comes_to_rest():
    # u' = 20 (1 - u^2) is at rest to the last digit by t = 0.5, and forgets its start.
    class Relaxing(Explosive):
        def nonlinear(self, u_hat, grid):
            return grid.pointwise(lambda u: 20 * (1 - u * u), u_hat)

    oracle, xs = Relaxing(8, length=1.0, time=3.0), np.float32([[0.5], [1], [2]]) * np.ones(8, "f")
    ys, tangents = jax.vmap(oracle.jvp)(xs, np.ones_like(xs))
    assert gap(ys, np.ones_like(xs)) < 1e-5
    assert np.abs(tangents).max() < 1e-3


def test_the_derivative_of_a_solution_that_rests_at_zero():
    class Pendulum(Explosive):
        def nonlinear(self, u_hat, grid):
            return grid.pointwise(lambda u: -20 * jnp.sin(u), u_hat)

    y, tangent = Pendulum(8, length=1.0, time=3.0).jvp(np.zeros(8, "f"), np.ones(8, "f"))
    assert not np.any(y) and np.abs(tangent).max() < 1e-3


def test_a_fast_species_does_not_shorten_the_steps():
    # v follows u at once, so u' = u (1 - v) is the logistic equation.
    class Following(oa.AbstractSpectralPDE):
        num_dims, num_species = 1, 2

        def linear(self, grid):
            return jnp.stack([0 * grid.k_squared, 0 * grid.k_squared - 1e5])

        def nonlinear(self, u_hat, grid):
            return grid.pointwise(lambda u: jnp.stack([u[0] * (1 - u[1]), 1e5 * u[0]]), u_hat)

    oracle, x = Following(16, length=1.0, time=10.0), np.full((2, 16), 1.1, "f")
    assert gap(oracle(x), x / (x + (1 - x) * np.exp(-10))) < 1e-5
    assert oracle.num_steps(x) < 1000


def laplacian(u):
    padded = jnp.pad(u, 1)
    inner = (slice(1, -1),) * u.ndim
    neighbours = sum(jnp.roll(padded, s, axis)[inner] for axis in range(u.ndim) for s in (1, -1))
    return (neighbours - 2 * u.ndim * u) * (len(u) + 1) ** 2


def bump(shape, dtype):
    sines = np.meshgrid(*(np.sin(np.pi * np.arange(1, n + 1) / (n + 1)) for n in shape))
    return (2 * np.prod(sines, axis=0)).astype(dtype)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("shape", [(40,), (48, 48)], ids=["dense", "matrix-free"])
@pytest.mark.parametrize("unit", [1.0, 1e-9])
def test_an_implicit_oracle_finds_the_root_in_any_units(shape, unit, dtype, rng):
    def operator(u):
        return u**3 - laplacian(u)

    exact = bump(shape, dtype)
    oracle = oa.ImplicitOracle(lambda u, f: (operator(u / unit) - f) * unit**2, np.zeros(shape))
    f, v = np.asarray(operator(exact)), rng.normal(size=shape).astype(dtype)
    y, tangent = oracle.jvp(f, v)
    assert gap(y, unit * exact) < 2e-5
    assert gap(jax.jvp(operator, (exact,), (tangent / unit,))[1], v) < 1e-3
    check_dot_product(oracle, f, v, y, tangent, 1e-5)


def test_an_implicit_oracle_with_pytrees_a_guess_function_and_a_solver(x64):
    def residual(u, x):
        return {"a": u["a"] ** 2 - x, "b": u["b"] - u["a"].sum()}

    def guess(x):
        return {"a": x, "b": 0.0}

    oracle = oa.ImplicitOracle(residual, guess, linear_solver=lx.QR())
    x = np.array([4.0, 9.0])
    assert gap(oracle(x)["a"], [2, 3]) < 1e-12
    assert gap(jax.grad(lambda x: oracle(x)["b"])(x), [1 / 4, 1 / 6]) < 1e-12


def test_an_implicit_oracle_finds_the_root_after_a_first_step_that_overshoots():
    cube_root = oa.ImplicitOracle(lambda u, x: u**3 - x, guess=np.ones(1, np.float32))
    xs = np.float32([[1e-9], [8], [1e6], [1e8]])
    assert np.allclose(oa.label(cube_root, xs).labels, np.cbrt(xs), rtol=1e-5, atol=0)


@pytest.mark.slow
def test_an_implicit_oracle_finds_a_root_of_zero():
    oracle = oa.ImplicitOracle(lambda u, x: jnp.exp(u + x) - jnp.exp(x), guess=np.ones(8))
    pairs = oa.label(oracle, np.linspace(-2, 2, 64, dtype=np.float32).reshape(8, 8))
    assert pairs.ok.all() and np.abs(pairs.labels).max() < 1e-6


def test_an_implicit_oracle_without_a_root_flags_only_that_sample():
    oracle, xs = oa.ImplicitOracle(lambda u, x: u**2 - x, 0.7), np.float32([4, -4])
    assert oa.label(oracle, xs).status.tolist() == [oa.Status.OK, oa.Status.NOT_CONVERGED]
    gradients = jax.vmap(jax.grad(oracle))(xs)
    assert gradients[0] == pytest.approx(0.25) and np.isnan(gradients[1])
