import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
from helpers import gap

from oracle_adv.solvers.conjugate_gradients import ConjugateGradients

SOLVER = ConjugateGradients(tolerance=1e-6, max_steps=100)


def definite(matrix):
    return lx.MatrixLinearOperator(jnp.asarray(matrix), lx.positive_semidefinite_tag)


@pytest.fixture
def matrix(rng):
    factor = rng.normal(size=(12, 30))
    return np.float32(factor @ factor.T)


def test_lineax_solves_and_differentiates_with_it_at_any_scale(matrix, rng):
    b = rng.normal(size=12).astype(np.float32)
    expected = scipy.linalg.solve(np.float64(matrix), b)
    y, pullback = jax.vjp(lambda b: lx.linear_solve(definite(matrix), b, SOLVER).value, b)
    assert gap(y, expected) < 1e-5
    for scale in (1e-20, 1e20):
        assert gap(np.float64(pullback(scale * b)[0]) / scale, expected) < 1e-5
    assert not np.any(pullback(0 * b)[0])


def test_an_exact_preconditioner_leaves_one_step_and_its_check(matrix):
    options = {"preconditioner": definite(np.linalg.inv(matrix))}
    solver = ConjugateGradients(tolerance=1e-4, max_steps=100)
    solution = lx.linear_solve(definite(matrix), np.ones(12, "f"), solver, options=options)
    assert solution.stats["num_steps"] == 2


def test_a_pytree_of_unknowns():
    def matvec(y):
        return {"a": 2 * y["a"] + y["b"], "b": y["a"] + 3 * y["b"]}

    b = {"a": jnp.float32(4), "b": jnp.float32(7)}
    operator = lx.FunctionLinearOperator(matvec, b, lx.positive_semidefinite_tag)
    y = lx.linear_solve(operator, b, SOLVER).value
    assert gap([y["a"], y["b"]], [1, 2]) < 1e-5


@pytest.mark.parametrize(("entry", "b"), [(np.nan, 1.0), (1.0, np.nan)])
def test_nan_is_no_success(entry, b):
    operator = definite(np.diag(np.float32([entry, 1])))
    _, result, _ = SOLVER.compute(SOLVER.init(operator, {}), jnp.float32([b, 1]), {})
    assert result != lx.RESULTS.successful


def test_too_few_steps_are_reported(matrix):
    solver = ConjugateGradients(tolerance=1e-6, max_steps=2)
    solution = lx.linear_solve(definite(matrix), np.ones(12, "f"), solver, throw=False)
    assert solution.result == lx.RESULTS.max_steps_reached


def test_an_untagged_operator_is_refused(matrix):
    with pytest.raises(ValueError, match="positive_semidefinite_tag"):
        lx.linear_solve(lx.MatrixLinearOperator(matrix), np.ones(12, "f"), SOLVER)
