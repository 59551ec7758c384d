"""A loss that weighs the error of one step by what it does to the rest of a rollout.

Most of a step's error dies out within a few steps, while a small part, such as a bias of the mean,
adds up and decides when the rollout fails. Training through many steps tells those apart, at the
price of all those steps in every update. Here the rollouts are differentiated only once, before
training, to find the directions that matter. That takes the model alone, and no solve.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..core import trees
from ..core.batches import as_rows
from ..core.frameworks import inference
from ..core.matrices import product
from ..core.output_errors import fit_measure
from ..core.outputs import positions_by_size
from ..core.unrolling import Feedback, Output, State
from ..execution.chunks import map_samples
from ..execution.snapshots import snapshot
from ..fitting.losses import Loss
from ..models.recurrent import Recurrent
from ..oracles.error_operator import residual
from ..oracles.labels import Labelled

_LONGEST = 32  # The most steps that are differentiated.
_PROBES = 128  # Half of these gradients find the directions, and the others weigh them.
_FEWEST_PROBES = 16
_PROBE_ENTRIES = 2**25  # Large states get fewer probes, to stay within this many numbers.
_LEAST_SINGULAR_VALUE = 1e-6
_MOST_GAIN = 30  # So that no error is ever ignored.


class SensitiveLoss(eqx.Module):
    """Magnifies an error along some directions, and then applies a loss.

    Attributes:
        loss: The loss of one step.
        spreads: The spread of each entry's quantity. The directions are in these units.
        directions: Orthonormal directions, one in each row.
        gains: The factor along each. Along all others it is 1.
    """

    loss: Loss
    spreads: Float[Array, " size"]
    directions: Float[Array, "count size"]
    gains: Float[Array, " count"]

    def __call__(self, prediction: Output, target: Output) -> Float[Array, ""]:
        error = trees.flatten(residual(prediction, target))
        spreads, directions, gains = trees.cast(
            (self.spreads, self.directions, self.gains), error.dtype
        )
        along = product(directions, error / spreads)
        magnified = error + spreads * product(directions.T, (gains - 1) * along)
        return self.loss(trees.add(target, trees.unflatten(magnified, target)), target)


def with_sensitivity(
    loss: Loss,
    model: Callable,
    clean: Labelled,
    *,
    horizon: int,
    feedback: Feedback,
    grid_axes: int,
) -> Loss:
    """The loss for this model's rollouts from the inputs of some one-step pairs.

    It is the loss as it was if too few of those rollouts have a finite gradient.
    """
    pairs = trees.take(clean, np.flatnonzero(clean.ok))
    if horizon == 1 or not len(pairs.status):
        return loss
    spreads, means = _spreads_and_means(pairs.labels, grid_axes)
    count = int(np.clip(_PROBE_ENTRIES // spreads.size, _FEWEST_PROBES, _PROBES))
    starts = trees.take(pairs.model_inputs, np.arange(count) % len(pairs.status))
    cotangents = np.random.default_rng(0).normal(size=(count, spreads.size)) / spreads

    step = snapshot(inference(model), trees.like_sample(starts))
    gradients = map_samples(
        _gradient_of_bias,
        (step, feedback, min(horizon, _LONGEST), trees.take(pairs.labels, 0)),
        starts,
        cotangents.astype(trees.dtype_of(pairs.labels)),
        chunk_size=None,
        fixed_size=True,
        on_host=True,
    )
    with np.errstate(all="ignore"):
        probes = as_rows(gradients) * spreads
        probes /= np.linalg.norm(probes, axis=1, keepdims=True)
    probes = probes[np.isfinite(probes).all(axis=1)]
    if len(probes) < _FEWEST_PROBES or spreads.size < 2:
        return loss
    settings = (spreads, *_sensitive_directions(probes, means))
    return SensitiveLoss(loss, *map(trees.parameter, settings))


def _spreads_and_means(
    targets: Output, grid_axes: int
) -> tuple[Float[np.ndarray, " size"], Float[np.ndarray, "fields size"]]:
    """The spread of each entry's quantity, and for each field the unit vector along its mean."""
    measure, like = fit_measure(targets, "spread", grid_axes=grid_axes), trees.take(targets, 0)
    size = sum(leaf.size for leaf in jax.tree.leaves(like))
    spreads, fields = np.ones(size), []
    for numbers, positions in positions_by_size(measure.parts, like):
        spreads[positions] = measure.divisors[numbers, None]
        if positions.shape[1] > 1:
            fields += list(positions)
    means = np.zeros((len(fields), size))
    for mean, entries in zip(means, fields, strict=True):
        mean[entries] = len(entries) ** -0.5
    return spreads, means


def _gradient_of_bias(
    shared: tuple[Callable, Feedback, int, Output], start: State, cotangent: Float[Array, " size"]
) -> Output:
    """How a combination of a rollout's last output responds to an error that every step repeats."""
    model, feedback, steps, like = shared

    def combination(bias: Output) -> Float[Array, ""]:
        def biased(state: State) -> Output:
            return trees.add(trees.cast(model(state), cotangent.dtype), bias)

        return jnp.sum(
            cotangent * trees.flatten(Recurrent(biased, steps, feedback=feedback)(start))
        )

    return jax.grad(combination)(trees.cast(trees.zeros_like(like), cotangent.dtype))


def _sensitive_directions(
    probes: Float[np.ndarray, "probes size"], means: Float[np.ndarray, "fields size"]
) -> tuple[Float[np.ndarray, "count size"], Float[np.ndarray, " count"]]:
    """The directions that hold most of these unit vectors, and how much more than the others do.

    Any few vectors lie in a few directions. So the weights come from vectors that had no part in
    choosing the directions, and are all near 1 if no direction matters more than another.

    Each field's mean gets the largest weight. Solvers often conserve it, so that its errors add up.
    A model that has seen only one mean damps them, but stops doing so as it learns from the solver.
    """
    choosing, weighing = np.array_split(probes, 2)
    size = probes.shape[1]
    count = min(size - len(means), len(choosing)) // 2
    others = np.linalg.svd(choosing - choosing @ means.T @ means, full_matrices=False)
    # Past the rank, a singular vector is arbitrary, and need not be orthogonal to the means.
    found = others.Vh[:count][others.S[:count] > _LEAST_SINGULAR_VALUE]
    directions = np.concatenate([means, found])
    shares = np.mean((weighing @ directions.T) ** 2, axis=0)
    share_of_others = max(1 - shares.sum(), 0) / (size - len(directions))
    largest = shares.max(initial=np.finfo(float).eps)
    shares[: len(means)] = largest
    # Capping the gains one by one would level the largest, so all are scaled down to fit instead.
    reference = max(share_of_others, largest / _MOST_GAIN**2)
    return directions, np.maximum(np.sqrt(shares / reference), 1)
