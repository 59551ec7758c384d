import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.sparse as sparse
from helpers import check_derivatives, check_dot_product, gap
from scipy.ndimage import gaussian_filter
from scipy.sparse.linalg import spsolve

import oracle_adv as oa


def direct(a, source=1.0):
    a, n = np.float64(a), len(a)
    difference = sparse.diags([1.0, -1.0], [0, -1], (n - 1, n - 2)) * (n - 1)
    dx, dy = sparse.kron(difference, sparse.eye(n - 2)), sparse.kron(sparse.eye(n - 2), difference)
    faces = ((a[1:, 1:-1] + a[:-1, 1:-1]) / 2, (a[1:-1, 1:] + a[1:-1, :-1]) / 2)
    matrix = dx.T @ sparse.diags(faces[0].ravel()) @ dx + dy.T @ sparse.diags(faces[1].ravel()) @ dy
    f = np.broadcast_to(np.float64(source), a.shape)[1:-1, 1:-1]
    return np.pad(spsolve(matrix.tocsc(), f.ravel()).reshape(f.shape), 1)


def latent(n, seed=0):
    field = gaussian_filter(np.random.default_rng(seed).normal(size=(n, n)), n / 12)
    return np.float32(field / field.std())


def binary(n, low=3, high=12, seed=0):
    return np.where(latent(n, seed) > 0, high, low).astype(np.float32)


# 211 and 421 are past the size at which Lineax mistakes a good preconditioner for a breakdown.
@pytest.mark.parametrize("n", [17, 64, 211, 421])
def test_matches_a_sparse_direct_solve(n):
    for a in (binary(n), binary(n, 1, 1000)):
        u = oa.Darcy(n)(a)
        assert u.dtype == np.float32 and gap(u, direct(a)) < 1e-5


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_any_positive_coefficient_and_a_field_source(size, dtype, rng):
    a, source = (size * np.exp(latent(40))).astype(dtype), rng.normal(size=(40, 40))
    tolerance = 1e-5 if dtype is np.float32 else 1e-11
    assert gap(oa.Darcy(40, source)(a), direct(a, source)) < tolerance


def test_a_manufactured_solution_converges_at_second_order():
    def error(n):
        x, y = np.pi * np.stack(np.meshgrid(*[np.linspace(0, 1, n)] * 2, indexing="ij"))
        a, u = 2 + np.cos(x), np.sin(x) * np.sin(2 * y)
        source = np.pi**2 * (5 * a + np.cos(x)) * u
        return gap(oa.Darcy(n, source)(np.float32(a)), u)

    assert np.log2(error(17) / error(33)) == pytest.approx(2, abs=0.05)


@pytest.mark.slow(keep=1)
def test_derivatives(x64):
    check_derivatives(oa.Darcy(20), np.float64(binary(20)), step=1e-4)


def test_tangents_and_cotangents_of_any_size(rng):
    oracle, a, w = oa.Darcy(33), binary(33), rng.normal(size=(33, 33)).astype(np.float32)
    _, pullback = oracle.vjp(a)
    check_dot_product(oracle, a, w, *oracle.jvp(a, w), tolerance=1e-5)
    for scale in (1e-13, 1e-8, 1e13):
        assert gap(np.float64(pullback(scale * w)) / scale, pullback(w)) < 1e-4
        assert gap(np.float64(oracle.jvp(a, scale * w)[1]) / scale, oracle.jvp(a, w)[1]) < 1e-4
    assert not np.any(pullback(0 * w))


def test_a_contrast_beyond_float32_is_refused(x64):
    oracle, block = oa.Darcy(17), np.pad(np.ones((4, 4), bool), (6, 7))
    xs = np.stack([np.where(block, contrast, 1) for contrast in (1e8, 1e12)])
    narrow, wide = oa.label(oracle, np.float32(xs)), oa.label(oracle, xs)
    assert narrow.status.tolist() == [oa.Status.OK, oa.Status.INVALID_INPUT] and wide.ok.all()
    assert gap(narrow.labels[0], wide.labels[0]) < 2e-4
    assert "1e+08 in float32" in oracle.explain(np.float32(xs[1]))


def test_bad_samples_do_not_abort_their_batch():
    oracle, good = oa.Darcy(17, max_steps=20), binary(17)
    slow = np.exp(2 * latent(17))
    xs = np.stack([good, good - 3, slow, -good])
    codes = [oa.Status(code).name for code in oa.label(oracle, xs).status.tolist()]
    assert codes == ["OK", "INVALID_INPUT", "NOT_CONVERGED", "INVALID_INPUT"]
    gradient = jax.grad(lambda a: jnp.sum(oracle(a) ** 2))
    gradients = jax.vmap(gradient)(xs)
    assert gap(gradients[0], gradient(good)) < 1e-5 and np.isnan(gradients[1:]).all()
    assert "positive" in oracle.explain(xs[1]) and "contrast" in oracle.explain(slow)


LINEAX_SOLVERS = [lx.CG(1e-4, 1e-4), lx.GMRES(1e-3, 1e-3), lx.Cholesky(), lx.LU()]


def name_of(solver):
    return type(solver).__name__


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("solver", LINEAX_SOLVERS, ids=name_of)
def test_any_lineax_solver_matches_a_sparse_direct_solve(solver, dtype):
    xs = np.stack([binary(17), binary(17, 1, 100)]).astype(dtype)
    for a, u in zip(xs, jax.vmap(oa.Darcy(17, linear_solver=solver))(xs), strict=True):
        assert u.dtype == dtype and gap(u, direct(a)) < (1e-5 if dtype is np.float32 else 1e-11)


def test_lineax_cg_sees_no_breakdown_on_a_large_grid():
    a = binary(301)
    assert gap(oa.Darcy(301, linear_solver=lx.CG(1e-4, 1e-4))(a), direct(a)) < 1e-5


@pytest.mark.parametrize("solver", [lx.CG(1e-4, 1e-4), lx.Cholesky()], ids=name_of)
def test_derivatives_with_a_lineax_solver_at_any_scale(solver, rng):
    oracle, a = oa.Darcy(17, linear_solver=solver), binary(17)
    v, w = rng.normal(size=(2, 17, 17)).astype(np.float32)
    step = 1e-4 * np.float64(v)
    expected = (direct(a + step) - direct(a - step)) / 2e-4
    _, pullback = oracle.vjp(a)
    for scale in (1e-13, 1.0, 1e13):
        assert gap(np.float64(oracle.jvp(a, scale * v)[1]) / scale, expected) < 1e-4
        gradient = np.float64(pullback(scale * w)) / scale
        assert np.vdot(gradient, v) == pytest.approx(np.vdot(w, expected), rel=1e-3)
    assert not np.any(pullback(0 * w))


def test_a_failure_of_a_lineax_solver_is_a_status_for_that_sample():
    oracle = oa.Darcy(17, linear_solver=lx.CG(1e-4, 1e-4, max_steps=20))
    good, slow = binary(17), np.exp(2 * latent(17))
    xs = np.stack([good, slow, -good])
    codes = [oa.Status(code).name for code in oa.label(oracle, xs).status.tolist()]
    assert codes == ["OK", "NOT_CONVERGED", "INVALID_INPUT"]
    gradients = jax.vmap(jax.grad(lambda a: jnp.sum(oracle(a))))(xs)
    assert gap(gradients[0], oa.Darcy(17).vjp(good)[1](np.ones_like(good))) < 1e-4
    assert np.isnan(gradients[1:]).all()
    assert "CG failed" in oracle.explain(slow)


@pytest.mark.parametrize(
    "solver",
    [lx.CG(0.3, 0.3), lx.CG(0.0, 0.0, max_steps=1), lx.BiCGStab(10.0, 10.0), lx.Cholesky()],
    ids=["loose", "one step", "stops at once", "direct"],
)
def test_a_solver_that_claims_success_is_not_believed(solver):
    xs = np.stack([binary(17, 1, contrast) for contrast in (2, 30, 1e3, 1e5, 1e7)])
    data = oa.label(oa.Darcy(17, linear_solver=solver), xs)
    for a, u, status in zip(xs, data.labels, data.status, strict=True):
        assert status == oa.Status.NOT_CONVERGED or gap(u, direct(a)) < 2e-5


def test_the_linear_solver_must_be_an_instance():
    with pytest.raises(TypeError, match=r"`linear_solver`.*lineax\.CG\(rtol"):
        oa.Darcy(17, linear_solver=lx.CG)


def test_the_physics_residual():
    oracle, a = oa.Darcy(17), binary(17)
    u = np.float32(direct(a))
    assert np.abs(oracle.residual(a, u)).max() < 1e-4
    assert oracle.physics_loss(a, 1.5 * u) == pytest.approx(0.5, abs=1e-4)
    assert oracle.physics_loss(a, u + 0.01) == pytest.approx(0.01, abs=1e-4)


def test_the_refined_oracle_is_closer_to_the_limit():
    def a(n):
        return np.float32(2 + np.add.outer(*[np.linspace(0, 3, n)] * 2))

    oracle, limit = oa.Darcy(9), direct(a(129))[::16, ::16]
    assert gap(oracle.refined()(a(9)), limit) < 0.3 * gap(oracle(a(9)), limit)


def test_a_source_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"`source`.*\(17, 17\)"):
        oa.Darcy(17, np.ones((15, 15)))
