import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa

PROBLEMS = [
    oa.burgers_problem,
    oa.darcy_problem,
    oa.navier_stokes_problem,
    oa.kuramoto_sivashinsky_problem,
]


@pytest.mark.parametrize("make", PROBLEMS)
@pytest.mark.parametrize("size", ["reduced", "paper"])
def test_the_parts_of_a_bundle_fit(make, size, key):
    problem = make(size)

    def errors():
        xs = [problem.sample(key, 2, name) for name in (None, *problem.shifted)]
        pairs = oa.label(problem.oracle, xs[0])
        ones = jax.tree.map(lambda a: np.ones((2, 1), a.dtype), pairs)
        model = problem.make_model(key, ones)
        assert all(x.shape == xs[0].shape and x.dtype == np.float32 for x in xs)
        return oa.generalisation_error(model, problem.oracle, xs[0]).relative

    assert jax.eval_shape(errors).shape == (2,)


def test_the_inputs_are_the_papers(key):
    burgers = np.asarray(oa.burgers_problem("paper").sample(key, 4))
    assert burgers.shape == (4, 1024) and np.allclose([burgers.min(1), burgers.max(1) - 1], 0)
    darcy = np.asarray(oa.darcy_problem("paper").sample(key, 50))
    assert np.unique(darcy).tolist() == [3, 12] and np.mean(darcy == 12) == pytest.approx(
        0.5, abs=0.03
    )
    flow = np.asarray(oa.navier_stokes_problem().sample(key, 2000))
    assert np.sqrt(np.mean(flow**2)) == pytest.approx(0.262, rel=0.02)


@pytest.mark.slow
def test_kuramoto_sivashinsky_agrees_with_exponax():
    import exponax

    x = np.float32(np.sin(2 * np.pi * np.arange(32) / 32) + np.cos(6 * np.pi * np.arange(32) / 32))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        step = exponax.stepper.KuramotoSivashinskyConservative(1, 22.0, 32, 0.05, order=4)
        expected = jax.jit(exponax.repeat(step, 10))(jnp.asarray(x, float)[None])[0]
    np.testing.assert_allclose(oa.kuramoto_sivashinsky_problem().oracle(x), expected, atol=1e-3)


def test_unknown_names(key):
    with pytest.raises(ValueError, match="`size`"):
        oa.burgers_problem("large")
    with pytest.raises(ValueError, match="rougher"):
        oa.burgers_problem().sample(key, 1, "rough")
