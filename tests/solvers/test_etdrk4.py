import diffrax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import gap
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import oracle_adv as oa
from oracle_adv.solvers.etdrk4 import coefficients, to_complex, to_real

LINEAR = np.array([-30 + 2j, -1 + 9j, 0.3j, 0])
START = np.array([1, 0.5j, -0.3, 0.2 + 0.1j])


def nonlinear(t, y):
    return -(y**2) + 0.5 * jnp.cos(3 * t).astype(y.dtype)


def reference(t1):
    def slope(t, y):
        return LINEAR * y - y**2 + 0.5 * np.cos(3 * t)

    return solve_ivp(slope, (0, t1), START, "DOP853", rtol=1e-13, atol=1e-14).y[:, -1]


def solve(t1, dt0, substeps=1, **options):
    term = diffrax.ODETerm(lambda t, y, args: to_real(nonlinear(t, to_complex(y))))
    solver = oa.ETDRK4(LINEAR, substeps)
    return diffrax.diffeqsolve(term, solver, 0.0, t1, dt0, to_real(START), **options)


def phi(z):
    """phi_0 to phi_3, as the first row of a matrix exponential."""
    return expm(np.diag([z, 0, 0, 0]) + np.eye(4, k=1))[0]


@pytest.mark.parametrize("direction", [-1, 1j, -0.6 + 0.8j])
def test_coefficients_are_accurate_at_every_size(direction, dtype):
    z = direction * np.r_[0, np.logspace(-8, 3, 120), 1.99, 2.01]
    z = z.astype(np.result_type(dtype, np.complex64) if np.iscomplexobj(z) else dtype)
    wide = z.astype(np.complex128)
    e, p1, p2, p3 = np.array([phi(v) for v in wide]).T
    half, q = np.array([phi(v / 2)[:2] for v in wide]).T
    expected = (e, half, q / 2, p1 - 3 * p2 + 4 * p3, p2 - 2 * p3, 4 * p3 - p2)
    sizes = (1, 1, *[1 / (1 + abs(wide))] * 4)
    for actual, exact, size in zip(coefficients(z), expected, sizes, strict=True):
        assert actual.dtype == z.dtype
        assert np.max(abs(np.asarray(actual) - exact) / size) < (
            1e-6 if dtype is np.float32 else 1e-12
        )


def test_coefficients_of_a_very_stiff_mode_are_finite():
    assert np.isfinite(coefficients(np.float32([-1e30]))).all()


@pytest.mark.usefixtures("x64")
class TestSolver:
    def test_fourth_order_with_a_complex_linear_part(self):
        errors = [gap(to_complex(solve(1.0, 1 / n).ys[0]), reference(1.0)) for n in (64, 128, 256)]
        np.testing.assert_allclose(np.log2(np.divide(errors[:-1], errors[1:])), 4, atol=0.2)

    def test_substeps_are_plain_steps(self):
        assert gap(solve(1.0, 1 / 8, substeps=5).ys, solve(1.0, 1 / 40).ys) < 1e-13

    def test_backwards_in_time(self):
        assert gap(to_complex(solve(-0.03, -1e-4).ys[0]), reference(-0.03)) < 1e-9

    def test_adapts_with_a_diffrax_controller(self):
        solution = solve(1.0, None, stepsize_controller=diffrax.PIDController(1e-8, 1e-8))
        assert gap(to_complex(solution.ys[0]), reference(1.0)) < 1e-6
        assert solution.stats["num_steps"] < 200

    def test_complex_state(self):
        term = diffrax.ODETerm(lambda t, y, args: nonlinear(t, y))
        with pytest.warns(UserWarning, match="Complex dtype"):
            solution = diffrax.diffeqsolve(term, oa.ETDRK4(LINEAR), 0.0, 1.0, 1 / 64, START)
        assert gap(solution.ys[0], to_complex(solve(1.0, 1 / 64).ys[0])) < 1e-13


def test_a_blow_up_is_no_success():
    term = diffrax.ODETerm(lambda t, y, args: y**2)
    start, end, step = np.float32([0, 9, 0.1])
    solver, y0 = oa.ETDRK4(np.float32(0)), np.float32([1])
    solution = diffrax.diffeqsolve(term, solver, start, end, step, y0, throw=False)
    assert solution.result == diffrax.RESULTS.nonfinite
