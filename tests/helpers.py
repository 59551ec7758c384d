import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy.ndimage import gaussian_filter

import oracle_adv as oa


def gap(actual, expected):
    """The relative 2-norm of the difference."""
    actual, expected = (np.asarray(a, np.complex128) for a in (actual, expected))
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def smooth_noise(seed, n, length=0.03, low=0.0, high=1.0):
    field = gaussian_filter(np.random.RandomState(seed).normal(size=n), length * n, mode="wrap")
    return low + (high - low) * (field - field.min()) / np.ptp(field)


@contextlib.contextmanager
def lenient():
    """For other libraries, which rely on NumPy's promotion rules."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@contextlib.contextmanager
def compilations():
    """Gives a list, which fills with the name of each program that XLA compiles."""
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def check_derivatives(oracle, x, v=None, step=1e-6, tolerance=1e-6):
    """The JVP against central differences, and the VJP against the JVP."""
    rng = np.random.default_rng(1)
    v = rng.normal(size=x.shape).astype(x.dtype) if v is None else v
    y, tangent = oracle.jvp(x, v)
    difference = (np.asarray(oracle(x + step * v)) - np.asarray(oracle(x - step * v))) / (2 * step)
    assert gap(tangent, difference) < tolerance
    check_dot_product(oracle, x, v, y, tangent, 1e-10)


def check_dot_product(oracle, x, v, y, tangent, tolerance):
    w = np.random.default_rng(2).normal(size=y.shape).astype(y.dtype)
    same, pullback = oracle.vjp(x)
    gradient = pullback(w)
    assert gradient.dtype == tangent.dtype == x.dtype
    assert gap(same, y) < max(tolerance, 1e-12)
    size = np.linalg.norm(tangent) * np.linalg.norm(w)
    assert abs(np.vdot(gradient, v) - np.vdot(w, tangent)) < tolerance * size


class Linear(eqx.Module):
    matrix: jax.Array = eqx.field(converter=jnp.asarray)

    def __call__(self, x):
        return self.matrix.astype(x.dtype) @ x


def linear_pair(seed, outputs, inputs, dtype=np.float32):
    """A model, an oracle, and the matrix of their difference."""
    a, b = np.random.default_rng(seed).normal(size=(2, outputs, inputs)).astype(dtype)
    return Linear(a + b), oa.FunctionOracle(Linear(b)), np.float64(a + b) - b


class Calls:
    def __init__(self):
        self.forward = self.adjoint = 0


class NumpyOracle(oa.AbstractOracle):
    """y = tanh(x) with a hand-written adjoint. It fails above `limit`, and counts its calls."""

    calls: Calls = eqx.field(static=True, default_factory=Calls)
    has_vjp: bool = eqx.field(static=True, default=True)
    limit: float = np.inf
    has_jvp = False

    def solve(self, x):
        def forward(x):
            self.calls.forward += int(np.isfinite(x).all())
            return np.tanh(np.asarray(x)), np.max(np.asarray(x)) < self.limit

        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct((), bool))
        return oa.Solution(*jax.pure_callback(forward, shapes, x, vmap_method="sequential"))

    def solve_vjp(self, x):
        def adjoint(y, w):
            self.calls.adjoint += int(np.isfinite(y).all())
            return (1 - np.asarray(y) ** 2) * np.asarray(w)

        def pullback(y, w):
            shape = jax.ShapeDtypeStruct(y.shape, y.dtype)
            return oa.Solution(jax.pure_callback(adjoint, shape, y, w, vmap_method="sequential"))

        solution = self.solve(x)
        return solution, jax.tree_util.Partial(pullback, solution.value)
