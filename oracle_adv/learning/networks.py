"""A new network for inputs and outputs of any structure, in physical units."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..core import trees
from ..models.fno import FNO
from ..models.layers import Pointwise, gelu

Shape = tuple[int, ...]

_SHORTEST_AXIS = 8  # A shorter axis holds channels, and is no axis of a grid.
_MOST_CHANNELS = 64  # An array that is not on the grid may have this many entries.
_MODES = {1: 16, 2: 8, 3: 4}
_WIDTHS = {1: 32, 2: 16, 3: 12}
_DENSE_WIDTH = 128


class Network(eqx.Module):
    """An FNO if the inputs and outputs share a grid, and otherwise a multilayer perceptron.

    Beside fields, a small input array becomes constant channels, and a small output array is the
    mean of some channels.

    Args:
        inputs: A batch of inputs, which gives their shapes and sizes.
        outputs: A batch of outputs, likewise.
        key: A random key, for the initial weights.
    """

    core: Callable
    statistics: trees.Frozen  # The means and the spreads of the inputs, and those of the outputs.
    grid: Shape = eqx.field(static=True)
    output_structure: Any = eqx.field(static=True)
    output_shapes: tuple[Shape, ...] = eqx.field(static=True)

    def __init__(self, inputs: PyTree, outputs: PyTree, *, key: PRNGKeyArray):
        input_shapes, output_shapes = _shapes(inputs), _shapes(outputs)
        self.grid = _shared_grid(input_shapes, output_shapes)
        self.output_structure = jax.tree.structure(outputs)
        self.output_shapes = output_shapes
        self.statistics = trees.Frozen(
            (_statistics(inputs, self.grid), _statistics(outputs, self.grid))
        )
        num_in = sum(_num_channels(shape, self.grid) for shape in input_shapes)
        num_out = sum(_num_channels(shape, self.grid) for shape in output_shapes)
        if dims := len(self.grid):
            self.core = FNO(
                dims, _MODES[dims], _WIDTHS[dims], in_channels=num_in, out_channels=num_out, key=key
            )
        else:
            self.core = _Perceptron(num_in, num_out, key=key)

    def __call__(self, x: PyTree[Array]) -> PyTree[Array]:
        dtype = trees.dtype_of(x)
        before, after = trees.cast(self.statistics.value, dtype)
        leaves = jax.tree.leaves(trees.cast(x, dtype))
        channels = [
            _as_channels((leaf - mean) / spread, self.grid)
            for leaf, (mean, spread) in zip(leaves, before, strict=True)
        ]
        counts = [_num_channels(shape, self.grid) for shape in self.output_shapes]
        parts = jnp.split(self.core(jnp.concatenate(channels)), np.cumsum(counts)[:-1])
        return self.output_structure.unflatten(
            mean + spread * _from_channels(part, shape)
            for part, shape, (mean, spread) in zip(parts, self.output_shapes, after, strict=True)
        )


class _Perceptron(eqx.Module):
    """Three hidden layers, which compute in the input's dtype."""

    layers: list[Pointwise]

    def __init__(self, num_in: int, num_out: int, *, key: PRNGKeyArray):
        sizes = list(itertools.pairwise([num_in, *[_DENSE_WIDTH] * 3, num_out]))
        keys = jax.random.split(key, len(sizes))
        self.layers = [Pointwise(*pair, key=key) for pair, key in zip(sizes, keys, strict=True)]

    def __call__(self, v: Float[Array, " inputs"]) -> Float[Array, " outputs"]:
        for layer in self.layers[:-1]:
            v = gelu(layer(v))
        return self.layers[-1](v)


def _shapes(batch: PyTree) -> tuple[Shape, ...]:
    return tuple(leaf.shape[1:] for leaf in jax.tree.leaves(batch))


def _shared_grid(input_shapes: tuple[Shape, ...], output_shapes: tuple[Shape, ...]) -> Shape:
    """The largest grid on which all the large arrays lie, or `()` if there is none."""
    long_axes = tuple(n for n in max(input_shapes, key=math.prod) if n >= _SHORTEST_AXIS)
    large = [shape for shape in input_shapes + output_shapes if math.prod(shape) > _MOST_CHANNELS]
    for dims in range(min(len(long_axes), 3), 0, -1):
        grid = long_axes[-dims:]
        has_field = any(_grid_axes(shape, grid) for shape in output_shapes) or dims > 1
        if has_field and all(_grid_axes(shape, grid) for shape in large):
            return grid
    return ()


def _grid_axes(shape: Shape, grid: Shape) -> tuple[int, ...]:
    """The last run of axes that has the grid's lengths, or `()` if there is none."""
    for start in range(len(shape) - len(grid), -1, -1):
        if shape[start : start + len(grid)] == grid:
            return tuple(range(start, start + len(grid)))
    return ()


def _num_channels(shape: Shape, grid: Shape) -> int:
    return math.prod(shape) // (math.prod(grid) if _grid_axes(shape, grid) else 1)


def _as_channels(leaf: Array, grid: Shape) -> Float[Array, "channels *grid"]:
    if axes := _grid_axes(leaf.shape, grid):
        return jnp.moveaxis(leaf, axes, range(-len(grid), 0)).reshape(-1, *grid)
    return jnp.broadcast_to(leaf.reshape(-1, *[1] * len(grid)), (leaf.size, *grid))


def _from_channels(channels: Float[Array, "channels *grid"], shape: Shape) -> Array:
    grid = channels.shape[1:]
    if axes := _grid_axes(shape, grid):
        others = [length for axis, length in enumerate(shape) if axis not in axes]
        return jnp.moveaxis(channels.reshape(*others, *grid), range(-len(grid), 0), axes)
    return channels.reshape(len(channels), -1).mean(axis=1).reshape(shape)


def _statistics(batch: PyTree, grid: Shape) -> list[tuple[np.ndarray, np.ndarray]]:
    """The mean and the spread of each channel of each array."""
    statistics = []
    for leaf in jax.tree.leaves(batch):
        axes = (0, *(axis + 1 for axis in _grid_axes(leaf.shape[1:], grid)))
        mean = np.mean(leaf, axes, np.float64, keepdims=True)[0]
        spread = np.std(leaf, axes, np.float64, keepdims=True)[0]
        spread = np.where(spread > 0, spread, np.max(spread, initial=0) or 1)
        statistics.append((np.asarray(mean), spread))
    return statistics
