import jax
import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from oracle_adv.learning.correction import fit_correction
from oracle_adv.learning.gaussian_process import GaussianProcess, Kernel
from oracle_adv.learning.networks import Network


def test_the_process_agrees_with_scikit_learn(rng):
    inputs, new = rng.normal(size=(20, 2)), rng.normal(size=(5, 2))
    outputs, lengths = np.sin(inputs[:, :1]) + 3, np.array([1.0, 2.0])
    mean, deviation = GaussianProcess(Kernel(lengths, 1e-3), inputs, outputs).predict(new)
    peer = GaussianProcessRegressor(kernels.Matern(lengths, nu=2.5), alpha=1e-3, optimizer=None)
    peer_mean, peer_deviation = peer.fit(inputs, outputs - outputs.mean()).predict(new, True)
    np.testing.assert_allclose(mean[:, 0], peer_mean + outputs.mean())
    ratios = deviation[:, 0] / peer_deviation  # The peer's variance is fixed at 1.
    np.testing.assert_allclose(ratios, ratios[0])


def test_a_fitted_kernel_finds_the_feature_that_matters(rng):
    inputs = rng.normal(size=(60, 3))
    kernel, _ = Kernel.initial(3).fitted(inputs, np.sin(3 * inputs[:, 1:2]))
    assert 5 * kernel.lengths[1] < kernel.lengths[[0, 2]].min()


def test_a_correction_passes_through_the_valid_points(rng):
    points, values = rng.normal(size=(2, 6, 10)).astype(np.float32)
    values[3] = np.nan
    is_valid = np.isfinite(values).all(axis=1)
    found = jax.jit(jax.vmap(fit_correction(points, values, is_valid).__call__))(points)
    np.testing.assert_allclose(found[is_valid], values[is_valid], atol=5e-3)


@pytest.mark.parametrize(
    ("inputs", "outputs", "grid"),
    [
        ([(64,)], [(64,)], (64,)),
        ([(16, 12, 2), ()], [(10, 16, 12), (3,)], (16, 12)),
        ([(10, 16, 16)], [(16, 16)], (16, 16)),
        ([(16, 16)], [()], (16, 16)),
        ([(40,)], [(2,)], ()),
        ([(100,)], [(70,)], ()),
    ],
)
def test_a_new_network_fits_any_shapes(inputs, outputs, grid, key, rng):
    xs, ys = ([rng.normal(size=(3, *shape)) for shape in shapes] for shapes in (inputs, outputs))
    x = [leaf[0].astype(np.float32) for leaf in xs]
    assert jax.eval_shape(lambda: np.zeros((*Network(xs, ys, key=key).grid, 1))).shape[:-1] == grid
    found = jax.eval_shape(lambda: Network(xs, ys, key=key)(x))
    assert [(leaf.shape, leaf.dtype) for leaf in found] == [(s, np.float32) for s in outputs]
