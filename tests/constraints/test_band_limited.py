"""`BandLimitedBall` with bounds, scales, a mask and a kept mean, all at once."""

import jax
import numpy as np
import pytest
import scipy.fft
import scipy.linalg
from scipy.optimize import LinearConstraint, NonlinearConstraint, minimize

import oracle_adv as oa

POINTS, MODES = 24, 4


def low_modes(periodic):
    """The modes up to `MODES`, as columns."""
    grid = np.arange(POINTS)[:, None]
    if periodic:
        angles = 2 * np.pi * grid * np.arange(MODES + 1) / POINTS
        return np.c_[np.cos(angles), np.sin(angles)[:, 1:]]
    return np.cos(np.pi * (grid + 0.5) * np.arange(MODES + 1) / POINTS)


@pytest.mark.parametrize("periodic", [True, False])
def test_the_steps_reach_scipys_maximum_with_every_part_holding(periodic, rng):
    scale = np.array([[1.0], [1e-3]]) * np.linspace(1, 2, POINTS)
    x = np.float32(scale * rng.uniform(0.1, 0.4, scale.shape))
    mask = np.ones(x.shape, bool)
    mask[0, [0, -1]] = False
    ball = oa.BandLimitedBall(
        1.0, MODES, num_dims=1, periodic=periodic, keep_mean=True, scale=scale, lower=0, mask=mask
    )
    gain = np.float32(rng.normal(size=x.size))

    @jax.jit
    def climb(x):
        region = oa.Region(ball, x, 1.0)
        z = jax.lax.fori_loop(0, 10, lambda _, z: region.move(z, gain, 1.0), region.origin)
        return region.input(z)

    found = np.float64(climb(x))
    z = ((found - x) / scale).ravel()

    modes = scipy.linalg.orth(scipy.linalg.block_diag(*[low_modes(periodic)] * 2))
    fixed = np.r_[np.eye(x.size)[~mask.ravel()], scipy.linalg.block_diag(*scale / scale[:, :1])]
    basis = modes @ scipy.linalg.null_space(fixed @ modes)
    assert np.linalg.norm(z - basis @ (basis.T @ z)) < 1e-5 and np.linalg.norm(z) <= 1 + 1e-6
    assert found.min() >= 0 and np.array_equal(found[~mask], x[~mask])

    room = (x / scale).ravel()
    limits = [LinearConstraint(basis, -room), NonlinearConstraint(lambda w: w @ w, 0, 1)]
    best = minimize(lambda w: -gain @ basis @ w, np.zeros(basis.shape[1]), constraints=limits)
    assert np.min(basis @ best.x + room) < 1e-6  # A bound is in the way.
    assert gain @ z == pytest.approx(-best.fun, rel=0.02)


def test_a_masked_region_of_a_plane_is_approached_smoothly(rng):
    x = np.zeros((16, 16), np.float32)
    mask = np.add.outer(np.arange(16), np.arange(16)) > 9
    ball = oa.BandLimitedBall(0.1, 6, periodic=False, rms=True, mask=mask)

    @jax.jit
    def step(g):
        region = oa.Region(ball, x, 0.1)
        return region.input(region.boundary(g))

    change = np.float64(step(np.float32(rng.normal(size=x.size))))
    power = scipy.fft.dctn(change, norm="ortho") ** 2
    assert power[np.hypot(*np.indices(x.shape)) > 6].sum() < 1e-5 * power.sum()
    assert not change[~mask].any()
    assert np.sqrt(np.mean(change[mask] ** 2)) == pytest.approx(0.1, rel=1e-4)
    assert ball.describe() == (
        "Each input may change by a root mean square of at most 0.1, with no cosine mode above 6 "
        "and the masked entries fixed."
    )


def test_a_mask_that_leaves_no_smooth_change_is_refused(key):
    ball = oa.BandLimitedBall(0.1, 1, mask=np.arange(16) > 7)
    with pytest.raises(ValueError, match="rule out all low modes, so raise `modes`"):
        oa.attack(lambda x: x, oa.FunctionOracle(abs), np.ones((1, 16), "f4"), ball, key=key)
