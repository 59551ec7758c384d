"""Proposals for inputs with few entries: a large pool, judged by a Gaussian process of the solver.

The model is expected to be wrong where it differs from the process's mean, and where the process
itself is uncertain. The model is only evaluated, so it may be a forest as well as a network.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree
from scipy import linalg
from scipy.spatial.distance import cdist

from ..constraints.parameters import sobol
from ..constraints.protocol import Region, Vector
from ..core import trees
from ..core.batches import finite_rows
from ..core.keys import numpy_generator, sample_keys
from ..execution.chunks import map_samples
from .centres import subset
from .gaussian_process import Features, GaussianProcess, Kernel, Outputs
from .pairs import rows_of
from .regions import Regions, random_point
from .runs import OutputUnits, Runs, predictions_of
from .selection import capped, choose_batch, would_fail

MOST_RUNS = 1536  # With those to come. Beyond this a network is cheaper, and learns as well.

_POOL = 2048
_AT_ONCE = 256  # Candidates whose outputs are held at one time, since those may be whole fields.
_FACE_SHARE = 0.5  # Of the pool, that has some of its entries at the ends of their ranges.
_MOST_FITTED = 320  # The kernel is fitted to so many pairs,
_FITS = 3  # in so many short searches.
_NEIGHBOURS = 8  # The pairs that tell how rough the solver is near a candidate.


def propose_from_pool(
    model: Callable,
    regions: Regions,
    runs: Runs,
    units: OutputUnits,
    *,
    count: int,
    key: PRNGKeyArray,
) -> PyTree[np.ndarray]:
    """At most `count` new inputs from the regions, the most useful first."""
    rng = numpy_generator(key)
    candidates = _draw_pool(regions, rng, key)
    candidates = trees.take(candidates, runs.are_new(candidates))
    if not len(rows_of(candidates)):
        return candidates
    solved, failed, pending, pool = _features(
        regions.first(), [runs.inputs, runs.failed, runs.pending, candidates]
    )
    process = _Process.fitted_to(solved, units.rows(runs.outputs), rng)

    def squared_errors(rows: slice) -> Float[np.ndarray, " count"]:
        predictions = predictions_of(model, trees.take(candidates, rows), chunk_size=_AT_ONCE)
        mean, deviation = process.predict(pool[rows])
        gaps = np.sum((units.rows(predictions) - mean) ** 2, axis=1)
        doubts = process.roughness(pool[rows]) * np.sum(deviation**2, axis=1)
        return np.where(finite_rows(predictions), gaps + doubts, np.inf)

    starts = range(0, len(pool), _AT_ONCE)
    errors = np.sqrt(np.concatenate([squared_errors(slice(i, i + _AT_ONCE)) for i in starts]))
    is_risky = would_fail(pool, solved, failed)
    errors = np.where(is_risky, 0, capped(errors))
    if np.count_nonzero(~is_risky) >= count:
        candidates, pool, errors = trees.take((candidates, pool, errors), ~is_risky)

    is_candidate = np.arange(len(pool) + len(pending)) < len(pool)
    chosen = choose_batch(
        np.pad(errors, (0, len(pending))),
        process.covariance(np.vstack([pool, pending])),
        count=count,
        eligible=is_candidate,
        taken=np.flatnonzero(~is_candidate),
    )
    return trees.take(candidates, chosen)


class _Process(GaussianProcess):
    """A posterior that also tells how its errors vary together, and where it is overconfident."""

    @staticmethod
    def fitted_to(features: Features, outputs: Outputs, rng: np.random.Generator) -> _Process:
        rows = rng.permutation(len(features))[:_MOST_FITTED]
        kernel = Kernel.initial(features.shape[1])
        for _ in range(_FITS):
            kernel, _ = kernel.fitted(features[rows], outputs[rows])
        return _Process(kernel, features, outputs)

    def __init__(self, kernel: Kernel, features: Features, outputs: Outputs):
        super().__init__(kernel, features, outputs)
        # Each pair's squared error if it were left out, over the variance that is predicted then.
        precisions = np.diag(linalg.cho_solve((self._factor, True), np.eye(len(features))))
        surprises = np.sum(self._weights**2, axis=1) / precisions
        self._surprises = surprises / (surprises.mean() or 1)

    def roughness(self, features: Features) -> Float[np.ndarray, " count"]:
        """A factor on the variance. One kernel for the whole space misses a front or a peak."""
        lengths = self._kernel.lengths
        nearest = np.argsort(cdist(features / lengths, self._features / lengths), axis=1)
        nearest = nearest[:, :_NEIGHBOURS]
        return (1 + self._surprises[nearest].sum(axis=1)) / (1 + nearest.shape[1])

    def covariance(self, features: Features) -> Float[np.ndarray, "count count"]:
        """That of new solves at these points, as a share of the prior's variance."""
        with_solved = self._kernel(self._features, features)
        explained = linalg.solve_triangular(self._factor, with_solved, lower=True)
        prior = self._kernel(features, features) + self._kernel.noise * np.eye(len(features))
        return prior - explained.T @ explained


def _draw_pool(regions: Regions, rng: np.random.Generator, key: PRNGKeyArray) -> PyTree[np.ndarray]:
    """Inputs from all over the regions. Errors are largest on the faces, so many lie there."""
    size = rows_of(regions.xs).shape[1]
    uniform = sobol(_POOL, size, int(rng.integers(2**32)))
    chances = np.where(np.arange(_POOL) < _FACE_SHARE * _POOL, rng.uniform(size=_POOL) ** 0.5, 0)
    at_end = rng.uniform(size=uniform.shape) < chances[:, None]
    uniform = np.where(at_end, uniform.round(), uniform).astype(regions.radii.dtype)
    each = subset(regions, np.resize(rng.permutation(len(regions)), _POOL))
    return each.map(_candidate, None, uniform, sample_keys(key, _POOL))


def _candidate(region: Region, _: None, uniform: Vector, key: PRNGKeyArray) -> PyTree[Array]:
    point_key, share_key = jax.random.split(key)
    z = random_point(region, point_key)
    if not region.constraint.discrete:
        z = region.project(z * jnp.minimum(2 * jax.random.uniform(share_key, (), z.dtype), 1))
    if region.ranged is not None:
        z = jnp.where(region.ranged, region.spread(uniform), z)
    return region.input(z)


def _features(region: Region, batches: list[PyTree[np.ndarray]]) -> list[Features]:
    """Standardised coordinates for each batch, with a column for each choice of a category."""
    values, is_category = map_samples(
        _coordinates, region, trees.concatenate(batches), chunk_size=_AT_ONCE, on_host=True
    )
    columns = []
    for column, has_no_order in zip(values.astype(float).T, is_category[0], strict=True):
        if has_no_order:
            columns += [column == code for code in np.unique(column)]
        else:
            columns.append((column - column.mean()) / (column.std() or 1))
    ends = np.cumsum([len(rows_of(batch)) for batch in batches])
    return np.split(np.stack(columns, axis=1, dtype=float), ends[:-1])


def _coordinates(region: Region, x: PyTree[Array]) -> tuple[Vector, Bool[Array, " size"]]:
    """An input with its logarithmic entries made linear, and which entries are categories."""
    entries = trees.flatten(x)
    if region.ranged is None:
        return entries, jnp.zeros(entries.shape, bool)
    is_category = region.ranged & (region.unit_at(region.origin) == 0)
    coordinates = region.constraint.coordinates(region.x, x)
    return jnp.where(region.ranged & ~is_category, coordinates, entries), is_category
