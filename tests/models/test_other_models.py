import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import gap

import oracle_adv as oa


def test_deeponet_is_an_inner_product_of_two_networks(dtype, key, rng):
    model = oa.DeepONet(12, width=5, branch_depth=2, trunk_depth=1, harmonics=1, key=key)
    x = rng.normal(size=12).astype(dtype)
    (b0, b1), (t0,) = jax.tree.map(np.float64, (model.branch, model.trunk))
    angle = np.pi * (2 * np.arange(12) / 12 - 1)
    trunk = np.tanh(np.stack([np.cos(angle), np.sin(angle)], 1) @ t0.weight + t0.bias)
    branch = np.tanh(x @ b0.weight + b0.bias) @ b1.weight + b1.bias
    assert model(x).dtype == dtype and gap(model(x), trunk @ branch / np.sqrt(5)) < 1e-5


def test_deeponet_on_a_square_with_plain_coordinates(key):
    model = oa.DeepONet((4, 5), width=3, harmonics=None, key=key)
    assert model(np.ones((4, 5), np.float32)).shape == (4, 5)
    with pytest.raises(ValueError, match=r"\(4, 5\), not \(5, 4\)"):
        model(np.ones((5, 4), np.float32))


def test_recurrent_slides_its_window():
    fibonacci, start = lambda window: window.sum(0), np.ones((2, 1), np.float32)
    assert oa.Recurrent(fibonacci, 5)(start).tolist() == [13]
    assert oa.Recurrent(fibonacci, 4, all_frames=True)(start).ravel().tolist() == [2, 3, 5, 8]
    large = jnp.ones((2, 2**15), jnp.float32)  # Large enough to be recomputed.
    assert jax.grad(lambda w: oa.Recurrent(fibonacci, 5)(w).sum())(large)[:, 0].tolist() == [5, 8]


@pytest.mark.parametrize("per_channel", [False, True])
def test_normalised_standardises_both_ends(per_channel, rng):
    xs = np.float32(1000 + rng.normal(size=(50, 2, 8)) * np.reshape([1, 30], (2, 1)))
    model = oa.normalised(lambda x: x, xs, 5 - 2 * xs, per_channel=per_channel)
    axes = (0, 2) if per_channel else None
    inner, outer = (np.asarray(jax.vmap(f)(xs), np.float64) for f in (model.pre, model))
    np.testing.assert_allclose(inner.mean(axes), 0, atol=1e-3)
    np.testing.assert_allclose(inner.std(axes), 1, rtol=1e-4)
    np.testing.assert_allclose(outer.mean(axes), 5 - 2 * np.float64(xs).mean(axes), rtol=1e-5)
    np.testing.assert_allclose(outer.std(axes), 2 * xs.std(axes), rtol=1e-4)
