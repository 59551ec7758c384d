"""Choosing the next solves by screening many candidates with a Gaussian process.

With a few parameters, the model can be run at hundreds of candidates for each solve. That needs no
gradient, so it sees the steps of a tree. Only the solver's output is uncertain there. The process
learns either that output or the model's error, whichever is the easier to predict: the first for a
rough model, and the second for an accurate and smooth one.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree
from scipy.spatial.distance import cdist

from ..attacks.objectives import AbstractObjective, value_of
from ..constraints.protocol import Region, Vector
from ..core import trees
from ..core.keys import numpy_generator, sample_keys
from ..execution.chunks import map_samples
from ..oracles.calls import checked_solve
from ..oracles.error_operator import Evaluation
from ..oracles.protocol import AbstractOracle
from .gaussian_process import Features, GaussianProcess, Kernel, Outputs
from .pairs import Pairs, rows_of
from .regions import random_point
from .trials import Trials

MOST_ENTRIES = 24  # Of an input. With more, a Gaussian process needs too many solves.

_CANDIDATES = 48  # In one generation, for each sample.
_PARENTS = 4
_GENERATIONS = 4
_MOST_PAIRS = 1024  # The process knows so many of the latest pairs,
_MOST_FITTED = 256  # and its kernel is fitted to so many of those.
_SCORED_ENTRIES = 2**23  # The outputs that the process predicts at once, in float64.
_GROWTH = 1.25  # The kernel is fitted again when the pairs have grown by this factor.
_OPENING = 16  # After so many rounds, the process learns the solver's output at least
_DOUBT_EVERY = 3  # once in so many.
_OPTIMISM = (3.0, 1.0, 2.0, 0.0)  # In standard deviations, for one round after another.


class ProcessStandIn:
    """A Gaussian process of the solver, which learns from all pairs so far.

    Args:
        region: Any one of the regions. Its coordinates make a logarithmic parameter linear.
        scale: The `output_scale` of one sample, or `None`.
    """

    def __init__(self, region: Region, scale: PyTree):
        self._region = region
        self._divisors = 1.0 if scale is None else np.asarray(trees.flatten(scale), float)
        self._batches: list[tuple[Features, Outputs, Outputs]] = []
        self._count = self._fitted_at = 0
        size = region.origin.size
        # By the share of the model's prediction that is taken off the solver's output.
        self._kernels = {0.0: Kernel.initial(size), 1.0: Kernel.initial(size)}
        self._share = self._likelier_share = 1.0
        self._spreads = np.ones(size)
        self._process: GaussianProcess | None = None
        self._failures = np.zeros((0, size))

    def add(self, pairs: Pairs) -> None:
        """Takes more pairs, for the next call of `learn`."""
        if pairs.size:
            features = self._features(pairs.inputs)
            self._batches.append((features, rows_of(pairs.predictions), rows_of(pairs.targets)))
            self._count += pairs.size

    def avoid(self, inputs: PyTree[np.ndarray]) -> None:
        """Notes inputs at which the solver failed."""
        if len(rows_of(inputs)):
            self._failures = np.vstack([self._failures, self._features(inputs)])[-_MOST_PAIRS:]

    def would_fail(self, inputs: PyTree[np.ndarray]) -> Bool[np.ndarray, " count"]:
        """Whether the nearest known input is one at which the solver failed.

        A failure teaches the process nothing, so optimism alone would keep returning there.
        """
        if not len(self._failures):
            return np.zeros(len(rows_of(inputs)), bool)
        features = self._features(inputs) / self._spreads
        solved, _, _ = self._batches[0]
        to_failure = cdist(features, self._failures / self._spreads).min(axis=1)
        return to_failure < cdist(features, solved / self._spreads).min(axis=1)

    def learn(self, rng: np.random.Generator, *, doubts_model: bool = False) -> None:
        """Conditions the process on the pairs so far.

        With `doubts_model` it learns the solver's output, even if the error is easier to predict.
        Only then does a step or a spike of the model stand out where no solve has been yet.
        """
        latest = trees.take(trees.concatenate(self._batches), slice(-_MOST_PAIRS, None))
        self._batches = [latest]
        features, predictions, targets = latest
        if self._count >= _GROWTH * self._fitted_at:
            self._fitted_at = self._count
            spreads = features.std(axis=0)
            self._spreads = np.where(spreads > 0, spreads, 1)
            rows = rng.permutation(len(features))[:_MOST_FITTED]
            costs = {}
            for share, kernel in self._kernels.items():
                outputs = (targets - share * predictions)[rows] / self._divisors
                scaled = features[rows] / self._spreads
                self._kernels[share], costs[share] = kernel.fitted(scaled, outputs)
            self._likelier_share = min(costs, key=costs.__getitem__)
        self._share = 0.0 if doubts_model else self._likelier_share
        self._process = GaussianProcess(
            self._kernels[self._share],
            features / self._spreads,
            targets - self._share * predictions,
        )

    def predict(self, inputs: PyTree, predictions: Outputs) -> tuple[Outputs, Outputs]:
        """The mean and the standard deviation of the solver's output, given the model's."""
        assert self._process is not None
        mean, deviation = self._process.predict(self._features(inputs) / self._spreads)
        return mean + self._share * predictions, deviation

    def _features(self, inputs: PyTree[np.ndarray]) -> Features:
        features = map_samples(_features, self._region, inputs, chunk_size=256, on_host=True)
        return np.asarray(features, float)


def _features(region: Region, x: PyTree[Array]) -> Vector:
    """The coordinates of any input in this region, and the values of the entries that it fixes."""
    return jnp.where(region.unit != 0, region.constraint.coordinates(region.x, x), trees.flatten(x))


class _Candidates(NamedTuple):
    """Some points of each region. Every array has the axes (batch, candidates) first."""

    zs: Any
    inputs: PyTree
    predictions: Any


class Screening:
    """Proposes points for inputs with few entries.

    Args:
        trials: The solves so far. The caller adds each proposal to them before it takes the next.
        earlier: More pairs to learn from, if there are any.
        key: A random key.
        scale: Divides one output while the kernel is fitted. It may be `None`.
    """

    def __init__(self, trials: Trials, earlier: Pairs | None, key: PRNGKeyArray, *, scale: PyTree):
        self._trials, self._regions, self._rounds_seen = trials, trials.regions, 0
        self._key = key
        self._rng = numpy_generator(key)
        self._stand_in = ProcessStandIn(self._regions.first(), scale)
        self._tried: set[bytes] = set()
        if earlier is not None:
            self._stand_in.add(earlier)
        self._take_new_rounds()

    def turn_to(self, trials: Trials) -> None:
        """Goes on with the same process around other inputs, whose rounds so far it knows."""
        self._trials, self._regions, self._rounds_seen = trials, trials.regions, len(trials)

    def proposals(self, max_rounds: int) -> Iterator[Float[np.ndarray, "batch size"]]:
        """The points of each round, until there have been `max_rounds` in all.

        Once these are solved, the caller may add rounds of its own, and then ask for more.
        """
        self._take_new_rounds()
        while (rounds := len(self._trials)) < max_rounds:
            doubts_model = rounds >= _OPENING and rounds % _DOUBT_EVERY == 0
            self._stand_in.learn(self._rng, doubts_model=doubts_model)
            # The last round has no use for what it learns, so it has no optimism.
            yield self._choose(_OPTIMISM[(rounds - max_rounds) % len(_OPTIMISM)])
            self._take_new_rounds()

    def _take_new_rounds(self) -> None:
        for trial in self._trials.since(self._rounds_seen):
            evaluation = trial.evaluation
            has_failed = self._trials.active & (evaluation.status != 0)
            self._stand_in.add(Pairs.of(evaluation))
            self._stand_in.avoid(trees.take(evaluation.input, has_failed))
            self._tried.update(row.tobytes() for row in rows_of(evaluation.input))
        self._rounds_seen = len(self._trials)

    def _choose(self, optimism: float) -> Float[np.ndarray, "batch size"]:
        """The most promising new point of each region, from a short evolutionary search."""
        parents = np.repeat(self._trials.best.z[:, None], _PARENTS, axis=1)
        points, scores = self._try(parents, optimism, fresh_share=0.75)
        for _ in range(_GENERATIONS - 1):
            leaders = np.argsort(-scores, axis=1)[:, :_PARENTS, None]
            parents = np.take_along_axis(points.zs, leaders, axis=1)
            children = self._try(parents, optimism, fresh_share=0)
            points, scores = jax.tree.map(
                lambda *both: np.concatenate(both, axis=1), (points, scores), children
            )

        chosen = [
            self._first_untried(rows_of(trees.take(points.inputs, sample)), order)
            for sample, order in enumerate(np.argsort(-scores, axis=1))
        ]
        return points.zs[np.arange(len(chosen)), chosen]

    def _try(
        self, parents: np.ndarray, optimism: float, *, fresh_share: float
    ) -> tuple[_Candidates, Float[np.ndarray, "batch count"]]:
        """One generation and its scores. Its predictions may be large fields, and are dropped."""
        candidates = self._breed(parents, fresh_share=fresh_share)
        return candidates._replace(predictions=None), self._score(candidates, optimism)

    def _breed(self, parents: np.ndarray, *, fresh_share: float) -> _Candidates:
        self._key, key = jax.random.split(self._key)
        shares = np.full(len(parents), fresh_share, np.float32)
        keys = sample_keys(key, len(parents))
        return self._regions.map(_breed, self._trials.error.model, parents, shares, keys)

    def _score(self, candidates: _Candidates, optimism: float) -> Float[np.ndarray, "batch count"]:
        """The objective if the solver lay some standard deviations further from the model."""
        shape = candidates.predictions.shape
        inputs, predictions = jax.tree.map(
            lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), candidates[1:]
        )
        targets = np.empty_like(predictions)
        at_once = max(_SCORED_ENTRIES // predictions.shape[1], 1)
        for start in range(0, len(targets), at_once):
            rows = slice(start, start + at_once)
            mean, deviation = self._stand_in.predict(trees.take(inputs, rows), predictions[rows])
            targets[rows] = mean + np.copysign(optimism * deviation, mean - predictions[rows])
        scores = self._regions.map(
            _values,
            self._trials.objective,
            self._trials.best.evaluation,
            candidates,
            targets.reshape(shape),
        )
        # Nothing is worse than a model that is not finite.
        scores = np.where(np.isfinite(candidates.predictions).all(axis=2), scores, np.inf)
        return np.where(self._stand_in.would_fail(inputs).reshape(shape[:2]), -np.inf, scores)

    def _first_untried(self, inputs: Float[np.ndarray, "count size"], order: np.ndarray) -> int:
        """Regions may overlap, and no two samples should spend a solve on the same input."""
        index = next((i for i in order if inputs[i].tobytes() not in self._tried), order[0])
        self._tried.add(inputs[index].tobytes())
        return index


def _breed(
    region: Region,
    model: AbstractOracle,
    parents: Float[Array, "parents size"],
    fresh_share: Float[Array, ""],
    key: PRNGKeyArray,
) -> _Candidates:
    """Changes of the parents and fresh points, with the model's predictions for them."""

    def candidate(parent: Vector, key: PRNGKeyArray) -> Vector:
        kind_key, fresh_key, change_key = jax.random.split(key, 3)
        is_fresh = jax.random.bernoulli(kind_key, fresh_share)
        fresh = random_point(region, fresh_key)
        if region.ranged is not None:  # Errors tend to be largest on the faces of a design space.
            fresh = _mutate(region, fresh, fresh_key)
        return jnp.where(is_fresh, fresh, _mutate(region, parent, change_key))

    each_parent = jnp.tile(parents, (_CANDIDATES // _PARENTS, 1))
    zs = jax.vmap(candidate)(each_parent, jax.random.split(key, _CANDIDATES))
    inputs = jax.vmap(region.input)(zs)
    outputs = jax.vmap(lambda x: checked_solve(model, x).value)(inputs)
    return _Candidates(zs, inputs, jax.vmap(trees.flatten)(outputs).astype(zs.dtype))


def _mutate(region: Region, z: Vector, key: PRNGKeyArray) -> Vector:
    """A step from z in some of the entries, whose size is between 2% and twice the radius."""
    size_key, share_key, entries_key, direction_key = jax.random.split(
        jax.random.fold_in(key, 1), 4
    )
    size = 2 * region.radius * 0.01 ** jax.random.uniform(size_key, (), z.dtype) ** 2
    lots = jnp.where(region.unit != 0, jax.random.uniform(entries_key, z.shape, z.dtype), 2)
    moves = lots <= jnp.maximum(jax.random.uniform(share_key, (), z.dtype), lots.min())
    direction = jnp.where(moves, jax.random.normal(direction_key, z.shape, z.dtype), 0)
    return region.project(region.improve(z, direction, size))


def _values(
    region: Region,
    objective: AbstractObjective,
    like: Evaluation,
    candidates: _Candidates,
    targets: Float[Array, "count outputs"],
) -> Float[Array, " count"]:
    def value(x: PyTree[Array], prediction: Vector, target: Vector) -> Array:
        evaluation = trees.replace(
            like,
            input=x,
            model_input=x,
            prediction=trees.unflatten(prediction, like.target),
            target=trees.unflatten(target, like.target),
        )
        return value_of(objective, evaluation)

    return jax.vmap(value)(candidates.inputs, candidates.predictions, targets)
