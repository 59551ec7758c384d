import jax.numpy as jnp
import numpy as np
import pytest
from helpers import gap

import oracle_adv as oa


@pytest.mark.parametrize("shape", [(8,), (10,), (12,), (32,), (33,), (12, 12)], ids=str)
def test_pointwise_is_numpys_transform_of_the_mixed_species(shape, dtype, rng):
    grid, axes = oa.FourierGrid(len(shape), shape[0], jnp.ones((), dtype)), range(-len(shape), 0)
    u_hat = grid.to_spectral(rng.normal(size=(2, *shape)).astype(dtype))

    def mix(u):
        return jnp.stack([u[0] * u[1], jnp.sin(u[0])])

    expected = np.fft.rfftn(mix(grid.to_physical(u_hat)), axes=tuple(axes), norm="forward")
    expected = expected[..., : grid.cutoff + 1]
    if len(shape) == 2:
        expected = expected[:, np.r_[: grid.cutoff + 1, -grid.cutoff : 0]]
    modes = grid.pointwise(mix, u_hat)
    assert modes.dtype == u_hat.dtype
    assert gap(modes, expected) < 20 * np.finfo(dtype).eps
    assert not np.any(modes.reshape(2, -1)[:, 0].imag)
