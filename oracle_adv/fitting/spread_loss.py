"""The default training loss, which neither offsets nor units can blind."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from ..core import trees
from ..core.norms import nonzero, norm
from ..core.output_errors import Against, Measure, fit_measure, per_entry
from ..core.outputs import Part
from ..execution.tracing import call_compiled
from ..oracles import tasks
from ..oracles.error_operator import residual
from ..oracles.labels import Labelled
from ..oracles.protocol import AbstractOracle
from .updates import Predict

PerOutput = Float[Array, " outputs"]

_FLOOR = 0.1  # Of the median size of a field, as in `floor_for`.
_LEAST_SPREAD = 4  # In units in the last place. An output with less is judged against its size.
_MOST_PULL = 3  # One output may pull on the weights this many times as hard as another.
_NUDGE = 1e-2  # The change of each weight that shows how the outputs respond,
_NUDGES = 8  # and how many random changes are tried.


class SpreadLoss(eqx.Module):
    """The error of each output as a share of its spread, averaged over the outputs.

    An output's root mean square error is divided by `max(slope * size, least)`, where `size` is
    the root mean square of this sample's target. The slope and the least divisor give:

    - for a field, its relative error, times the constant that makes it a share of the spread;
    - for a scalar, its error over its spread, or over its own value if it spans decades.

    Attributes:
        measure: Tells the outputs apart.
        slopes: How each output's divisor grows with its target.
        least: The smallest divisor of each output.
    """

    measure: Measure
    slopes: PerOutput
    least: PerOutput

    def __call__(self, prediction: PyTree[Array], target: PyTree[Array]) -> Float[Array, ""]:
        errors = self.measure.in_units(prediction, target)
        slopes, least = trees.cast((self.slopes, self.least), errors.dtype)
        return jnp.mean(errors / jnp.maximum(slopes * _sizes(self.measure, target), least))


class Learner(NamedTuple):
    """A model as `fit` sees it."""

    predict: Predict
    weights: PyTree


def loss_for_run(
    clean: Labelled, learner: Learner, oracle: AbstractOracle | None = None
) -> SpreadLoss:
    """The loss with the outputs and the spreads that these concrete pairs show."""
    targets = trees.take(clean.labels, clean.ok) if clean.ok.any() else _blank(clean.labels)
    measure = _measure_for(targets, oracle)
    loss = call_compiled(_fitted, measure, clean, learner if measure.count > 1 else None)
    return jax.device_get(loss)


def loss_for_step(
    pairs: Labelled, learner: Learner, oracle: AbstractOracle | None = None
) -> SpreadLoss:
    """The loss with the spreads of one batch, which may be traced. Shapes tell its outputs."""
    measure = _measure_for(_blank(pairs.labels), oracle)
    return call_compiled(_fitted_to_batch, measure, pairs, learner if measure.count > 1 else None)


def _measure_for(targets: PyTree[np.ndarray], oracle: AbstractOracle | None) -> Measure:
    """The measure of these targets, without the entries that the oracle's mask leaves out."""
    mask = None if oracle is None else tasks.output_mask_of(oracle)
    weights = None if mask is None else per_entry(mask, trees.take(targets, 0), "output_mask")
    return fit_measure(targets, weights=weights, grid_axes=tasks.grid_axes(oracle))


def _blank(batch: PyTree[Array]) -> PyTree[np.ndarray]:
    return jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype), batch)


def _sizes(measure: Measure, target: PyTree[Array]) -> PerOutput:
    return measure.in_units(trees.zeros_like(target), target)


def _fitted_to_batch(measure: Measure, pairs: Labelled, learner: Learner | None) -> SpreadLoss:
    def spread(part: Part) -> Float[Array, ""]:
        values = part.of(targets)
        if measure.counted is not None:
            values = jnp.where(part.of(measure.counted)[None], values, jnp.nan)
        rows = jnp.where(pairs.ok[:, None], values.reshape(len(values), -1), jnp.nan)
        peak = jnp.nanmax(jnp.abs(rows))
        share = jnp.nanstd(rows / nonzero(peak))  # Squares of the values themselves may underflow.
        return peak * jnp.where(share > _LEAST_SPREAD * jnp.finfo(rows.dtype).eps, share, 1)

    targets = trees.cast(pairs.labels, trees.dtype_of(pairs.labels))
    spreads = jnp.stack([spread(part) for part in measure.parts])
    measure = trees.replace(measure, divisors=jnp.where(spreads > 0, spreads, 1))
    return _fitted(measure, pairs, learner)


def _fitted(measure: Measure, pairs: Labelled, learner: Learner | None) -> SpreadLoss:
    sizes = jax.vmap(lambda target: _sizes(measure, target))(pairs.labels)
    sizes = jnp.where(pairs.ok[:, None], sizes, jnp.nan)
    peak = jnp.nanmax(sizes, axis=0)
    typical = peak * jnp.sqrt(jnp.nanmean((sizes / peak[None]) ** 2, axis=0))
    median = jnp.nanmedian(sizes, axis=0)

    is_field = np.array([part.size > 1 for part in measure.parts]) & (peak > 0)
    is_relative = np.array([kind is Against.RELATIVE for kind in measure.kinds])
    spreads = trees.cast(measure.divisors, sizes.dtype)
    floors = _FLOOR * jnp.where(median > 0, median, typical)
    slopes = jnp.select([is_relative, is_field], [1, spreads / typical], 0)
    least = jnp.select([is_relative, is_field], [jnp.nanmin(sizes, 0), slopes * floors], spreads)
    if learner is not None:
        usual_divisors = jnp.where(is_relative, median, spreads)
        easing = _easing(_responses(measure, pairs, learner) / usual_divisors)
        slopes, least = easing * slopes, easing * least
    return SpreadLoss(measure=measure, slopes=slopes, least=least)


def _easing(pulls: PerOutput) -> PerOutput:
    """The factors on the divisors that keep any output from taking all the gradient.

    An output pulls on the weights by its response to them, over its divisor. Where a model scales
    each output by its spread, all pull alike and every factor is 1. Where it does not, an output
    of 1e-4 beside one of 1 would pull ten thousand times as hard, and neither would be learnt.
    """
    weakest = jnp.min(pulls, where=pulls > 0, initial=jnp.inf)
    factors = pulls / (_MOST_PULL * weakest)
    return jnp.where(jnp.isfinite(factors) & (factors > 1), factors, 1)


def _responses(measure: Measure, pairs: Labelled, learner: Learner) -> PerOutput:
    """How much each output changes when the weights take small random steps."""

    def response(row_and_key: tuple[Array, PRNGKeyArray]) -> PerOutput:
        row, key = row_and_key
        model_input, target = trees.take((pairs.model_inputs, pairs.labels), row)
        before = learner.predict(learner.weights, model_input)
        residual(before, target)  # It refuses shapes that do not match.
        after = learner.predict(_nudged(learner.weights, key), model_input)
        return measure.in_units(after, before).astype(trees.dtype_of(target))

    keys = jax.random.split(jax.random.key(0), _NUDGES)
    return jax.vmap(norm, in_axes=1)(jax.lax.map(response, (_valid_rows(pairs.ok), keys)))


def _valid_rows(ok: Bool[Array, " batch"]) -> Array:
    (rows,) = jnp.nonzero(ok, size=_NUDGES, fill_value=-1)
    return jnp.where(rows >= 0, rows, rows[0])


def _nudged(weights: Any, key: PRNGKeyArray) -> Any:
    size = sum(leaf.size for leaf in jax.tree.leaves(weights))
    steps = _NUDGE * jax.random.rademacher(key, (size,), jnp.float32)
    return trees.add(weights, trees.unflatten(steps, weights))
