import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NumpyOracle, gap

import oracle_adv as oa


@pytest.mark.parametrize("make", [NumpyOracle, lambda: oa.FunctionOracle(jnp.tanh)])
def test_composes_with_jit_vmap_and_grad(make, dtype, rng):
    oracle, xs = make(), rng.normal(size=(3, 5)).astype(dtype)
    gradients = jax.jit(jax.vmap(jax.grad(lambda x: jnp.sum(oracle(x) ** 2))))(xs)
    assert gradients.dtype == dtype
    assert gap(gradients, 2 * np.tanh(xs) / np.cosh(xs) ** 2) < 1e-5


def test_a_pullback_is_a_reusable_pytree_and_solves_once():
    oracle, x = NumpyOracle(), np.float32([0.1, 0.7])
    _, pullback = jax.jit(oracle.vjp)(x)
    for w in np.eye(2, dtype=np.float32):
        assert gap(jax.jit(lambda f, w: f(w))(pullback, w), w / np.cosh(x) ** 2) < 1e-6
    assert (oracle.calls.forward, oracle.calls.adjoint) == (1, 2)


@pytest.mark.parametrize(
    "oracle",
    [
        NumpyOracle(limit=1.0),
        oa.FunctionOracle(lambda x: (jnp.tanh(x), x.max() < 1), has_status=True),
    ],
)
def test_failure_makes_values_and_derivatives_nan(oracle):
    xs = np.float32([[0.1, 0.2], [0.1, 2.0]])
    values, gradients = jax.vmap(jax.value_and_grad(lambda x: oracle(x).sum()))(xs)
    assert np.isfinite(values[0]) and np.isfinite(gradients[0]).all()
    assert np.isnan(values[1]) and np.isnan(gradients[1]).all()
    assert np.isnan(oracle.vjp(xs[1])[1](xs[0])).all()
    assert oa.label(oracle, xs).status.tolist() == [oa.Status.OK, oa.Status.FAILED]
    assert oracle.explain(xs[1]) == "FAILED."


def test_nonfinite_output_and_derivative_get_a_status():
    oracle, x = oa.FunctionOracle(jnp.sqrt), np.float32([0.0, 1.0])
    assert oa.label(oracle, -x[None]).status.tolist() == [oa.Status.NONFINITE]
    y, tangent = oracle.jvp(x, x + 1)
    assert np.isfinite(y).all() and np.isnan(tangent).all()


def test_missing_derivatives_are_declared_and_refused():
    black_box, x = oa.FunctionOracle(jnp.tanh, vjp=False), np.ones(2, np.float32)
    assert (black_box.has_vjp, black_box.has_jvp) == (False, False)
    with pytest.raises(NotImplementedError, match="no VJP"):
        jax.grad(lambda x: black_box(x).sum())(x)
    with pytest.raises(NotImplementedError, match="no JVP"):
        black_box.jvp(x, x)


def test_a_diffrax_solve_with_a_forward_twin():
    def decay(adjoint):
        term = diffrax.ODETerm(lambda t, y, args: -y)
        zero, one, step = np.float32([0, 1, 0.1])
        arguments = (term, diffrax.Heun(), zero, one, step)
        return lambda x: diffrax.diffeqsolve(*arguments, x, adjoint=adjoint).ys[0]

    reverse, forward = decay(diffrax.RecursiveCheckpointAdjoint()), decay(diffrax.ForwardMode())
    oracle, x = oa.FunctionOracle(reverse, jvp=forward), np.float32([1, 2])
    assert gap(oracle.jvp(x, x)[1], x * 0.905**10) < 1e-5
    assert gap(oracle.vjp(x)[1](x), x * 0.905**10) < 1e-5
    assert not oa.FunctionOracle(reverse, jvp=False).has_jvp


def test_pytrees():
    oracle = oa.FunctionOracle(lambda x: {"sum": x["a"].sum() * x["b"], "a": x["a"]})
    x = {"a": np.float32([1, 2]), "b": np.float32(3)}
    _, pullback = oracle.vjp(x)
    gradient = pullback({"sum": np.float32(1), "a": np.float32([0, 1])})
    assert gradient["a"].tolist() == [3, 4] and gradient["b"] == 3


def test_bad_arguments():
    oracle, x = oa.FunctionOracle(jnp.tanh), np.ones(3, np.float32)
    with pytest.raises(ValueError, match=r"cotangent has shape \(2,\).*\(3,\)"):
        oracle.vjp(x)[1](x[:2])
    with pytest.raises(TypeError, match="dtype bool"):
        oracle(x > 0)


def test_a_host_solver_is_not_called_for_padding():
    oracle = NumpyOracle()
    oa.label(oracle, np.ones((5, 3), np.float32), chunk_size=4).labels.block_until_ready()
    assert oracle.calls.forward == 5


@pytest.mark.parametrize("bad", [[], [1], [0, 1, 2]])
def test_a_users_function_never_sees_nan(bad, key):
    oracle = oa.FunctionOracle(lambda x: jnp.sin(eqx.error_if(x, jnp.isnan(x), "NaN input")))
    xs = np.ones((3, 2), np.float32)
    assert oa.attack(jnp.cos, oracle, xs, oa.LpBall(0.1), key=key, steps=2).ok.all()
    xs[bad] = np.nan
    assert np.flatnonzero(jax.jit(lambda xs: oa.label(oracle, xs))(xs).status).tolist() == bad


def test_complex_outputs_are_refused():
    with pytest.raises(TypeError, match="complex values"):
        oa.label(oa.FunctionOracle(jnp.fft.rfft), np.ones((2, 4), np.float32))
