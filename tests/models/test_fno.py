import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import gap
from scipy.special import erf

import oracle_adv as oa


def affine(layer, v):
    return v @ layer.weight + layer.bias


def gelu(v):
    return v * (1 + erf(v / np.sqrt(2))) / 2


def numpy_fno(model, x):
    """The same network with whole FFTs, in float64."""
    model = jax.tree.map(np.float64, model)
    v = np.moveaxis(x, 0, -1) if model.in_channels else x[..., None]
    grid = v.shape[:-1]
    positions = np.stack(np.meshgrid(*(np.arange(n) / n for n in grid), indexing="ij"), -1)
    v = affine(model.lift, np.concatenate([v, positions], -1))
    v = np.pad(v, [(0, model.padding)] * len(grid) + [(0, 0)])
    axes = (*range(1, len(grid)), 0)  # The first axis is the one that is halved.
    for i, block in enumerate(model.blocks):
        spectrum = np.fft.rfftn(v, axes=axes)
        weights, mixed = block.spectral.real + 1j * block.spectral.imag, np.zeros_like(spectrum)
        for index in np.ndindex(spectrum.shape[:-1]):
            signed = [round(np.fft.fftfreq(n)[j] * n) for j, n in zip(index, v.shape, strict=False)]
            mode = (index[0], *signed[1:])
            if all(-m <= j < m for j, m in zip(mode, model.modes, strict=True)):
                mixed[index] = spectrum[index] @ weights[mode]
        w = np.fft.irfftn(mixed, [v.shape[axis] for axis in axes], axes)
        w = affine(block.mlp[1], gelu(affine(block.mlp[0], w))) if model.mlp else w
        v = w + affine(block.skip, v)
        v = gelu(v) if i < model.depth - 1 else v
    v = affine(model.head[1], gelu(affine(model.head[0], v[tuple(map(slice, grid))])))
    return np.moveaxis(v, -1, 0) if model.out_channels else v[..., 0]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((40,), {"num_dims": 1, "modes": 5, "mlp": True}),
        ((16,), {"num_dims": 1, "modes": 32}),
        ((17,), {"num_dims": 1, "modes": 32}),
        ((15, 16), {"num_dims": 2, "modes": 32}),
        ((16, 15), {"num_dims": 2, "modes": (3, 8)}),
        (
            (3, 9, 10),
            {"num_dims": 2, "modes": 3, "in_channels": 3, "out_channels": 2, "padding": 2},
        ),
        ((6, 7, 8), {"num_dims": 3, "modes": 2}),
    ],
)
def test_matches_a_numpy_fno(shape, options, dtype, key, rng):
    model = oa.FNO(**options, width=4, depth=2, key=key)
    x = rng.normal(size=shape).astype(dtype)
    y = eqx.filter_jit(model)(x)
    assert y.dtype == dtype
    assert gap(y, numpy_fno(model, np.float64(x))) < (1e-5 if dtype is np.float32 else 1e-12)


def test_all_weights_are_real(key):
    leaves = jax.tree.leaves(oa.FNO(2, 3, 4, key=key))
    assert all(np.issubdtype(leaf.dtype, np.floating) for leaf in leaves)


def test_without_coordinates_it_commutes_with_shifts(key, rng):
    model = eqx.filter_jit(oa.FNO(1, 4, 6, coordinates=False, key=key))
    x = rng.normal(size=20).astype(np.float32)
    assert gap(model(np.roll(x, 7)), np.roll(model(x), 7)) < 1e-5


def test_a_batch_in_place_of_a_sample(key):
    with pytest.raises(ValueError, match=r"shape \(points\), but got \(2, 8\).*vmap"):
        oa.FNO(1, 2, 2, key=key)(np.ones((2, 8), np.float32))
