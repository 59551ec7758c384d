import numpy as np
import pytest

from oracle_adv.solvers.reductions import extremes, largest_magnitude, sums


@pytest.mark.parametrize("shape", [(2, 85), (2, 40, 40)], ids=["joint", "separate"])
def test_they_match_numpy(shape, rng):
    a, b = np.float32(rng.normal(-1, 1, (2, *shape)))
    np.testing.assert_allclose(sums((a, b)), [a.sum(), b.sum()], rtol=1e-5)
    assert extremes(a) == (a.min(), a.max())
    assert largest_magnitude(a) == largest_magnitude(-a) == np.abs(a).max()
