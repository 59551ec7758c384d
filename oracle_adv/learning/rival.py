"""Proposals for fields and other large inputs: where the model and a second network disagree.

The second network, the *rival*, learns the same pairs from other initial weights. Near those pairs
both are right. Where they differ at least one is wrong, and an attack on their difference finds
such inputs with exact gradients and no solve.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..attacks.adaptive import Adaptive
from ..attacks.driver import attack
from ..constraints.protocol import Region
from ..core import trees
from ..core.batches import finite_rows
from ..core.keys import numpy_generator, sample_keys
from ..oracles.error_operator import as_oracle
from ..oracles.function import FunctionOracle
from ..oracles.protocol import prepare
from .centres import subset
from .networks import Network
from .pairs import Pairs, rows_of
from .regions import Regions, random_point
from .runs import OutputUnits, Runs, predictions_of
from .selection import capped, choose_batch, would_fail
from .stand_in import Learner, StandIn

# The attack finds the flaws of the worse network, so the rival trains for longer than the model.
_FIRST_UPDATES = 1200  # Of a new network,
_LATER_UPDATES = 300  # and of one that has learnt the earlier pairs.
_IMITATED = 512  # The inputs at which a network imitates a model that has no gradient.
_MOST_COMPARED = 4096  # Candidates keep their distance from so many of the latest inputs.
_CLOSE = 0.3  # As a share of a typical change. Inputs this close teach much the same.


class Effort(NamedTuple):
    """How many attacks are made for each proposal, and how many steps each takes."""

    attacks: int
    steps: int


THOROUGH = Effort(attacks=2, steps=24)
QUICK = Effort(attacks=1, steps=6)


def new_rival(runs: Runs, key: PRNGKeyArray) -> Network:
    """An untrained network for such pairs."""
    return Network(runs.inputs, runs.outputs, key=key)


def taught(
    network: Callable,
    inputs: PyTree[np.ndarray],
    outputs: PyTree[np.ndarray],
    units: OutputUnits,
    *,
    is_new: bool,
    least_updates: int = 0,
    key: PRNGKeyArray,
) -> Callable:
    """The network after it has trained on these pairs, and most on the last of them."""
    scale = jax.tree.map(lambda leaf: leaf.astype(trees.dtype_of(outputs)), units.scale)
    learner = Learner(StandIn(None, network), scale, chunk_size=None)
    # With no reference, a network learns the targets minus the predictions.
    learner.add(Pairs(inputs, predictions=jax.tree.map(np.zeros_like, outputs), targets=outputs))
    updates = max(_FIRST_UPDATES if is_new else _LATER_UPDATES, least_updates)
    learner.learn(updates, numpy_generator(key))
    return learner.stand_in.network


def propose_against_rival(
    model: Callable,
    rival: Callable,
    regions: Regions,
    runs: Runs,
    units: OutputUnits,
    *,
    count: int,
    effort: Effort,
    key: PRNGKeyArray,
) -> PyTree[np.ndarray]:
    """At most `count` new inputs from the regions, the most useful first."""
    start_key, imitation_key, attack_key = jax.random.split(key, 3)
    starts, each = _random_inputs(regions, effort.attacks * count, start_key)
    has_vjp = prepare(as_oracle(model), starts).has_vjp
    found = attack(
        model if has_vjp else _imitation(model, regions, runs, units, imitation_key),
        FunctionOracle(rival),
        each.xs,
        each.constraint,
        key=attack_key,
        rule=Adaptive(),
        steps=effort.steps,
        init=starts,
        output_scale=units.scale,
        chunk_size=regions.chunk_size,
    )
    # The starts are candidates too, since many attacks may end at one corner of a design space.
    candidates = trees.concatenate([jax.device_get(found.inputs), starts])
    changes = rows_of(candidates) - np.tile(rows_of(each.xs), (2, 1))

    predictions, guesses = (
        predictions_of(function, candidates, chunk_size=regions.chunk_size)
        for function in (model, rival)
    )
    errors = capped(np.linalg.norm(units.rows(predictions) - units.rows(guesses), axis=1))

    unit = _typical_change(changes, candidates)
    pool = rows_of(candidates) / unit
    solved, failed, known = (
        rows_of(trees.take(batch, slice(-_MOST_COMPARED, None))) / unit
        for batch in (runs.inputs, runs.failed, runs.all_inputs)
    )
    errors *= np.sqrt(1 - _correlation(pool, known).max(axis=1) ** 2)
    is_risky = would_fail(pool, solved, failed)
    eligible = runs.are_new(candidates) & finite_rows(candidates)
    if np.count_nonzero(eligible & ~is_risky) >= count:
        eligible &= ~is_risky
    chosen = choose_batch(
        np.where(is_risky, 0, errors),
        _correlation(pool, pool),
        count=count,
        eligible=eligible,
        taken=np.zeros(0, int),
    )
    return trees.take(candidates, chosen)


def _random_inputs(
    regions: Regions, count: int, key: PRNGKeyArray
) -> tuple[PyTree[np.ndarray], Regions]:
    """Random allowed inputs, and the region of each. All regions are used about equally often."""
    each = subset(regions, np.resize(numpy_generator(key).permutation(len(regions)), count))
    return each.map(_random_input, None, sample_keys(key, count)), each


def _random_input(region: Region, _: None, key: PRNGKeyArray) -> PyTree[Array]:
    return region.input(random_point(region, key))


def _imitation(
    model: Callable, regions: Regions, runs: Runs, units: OutputUnits, key: PRNGKeyArray
) -> Callable:
    """A network that predicts as the model does, and lends the attack its gradients."""
    inputs_key, weights_key, order_key = jax.random.split(key, 3)
    nearby, _ = _random_inputs(regions, _IMITATED, inputs_key)
    inputs = trees.concatenate([runs.inputs, nearby])
    outputs = predictions_of(model, inputs, chunk_size=regions.chunk_size)
    inputs, outputs = trees.take((inputs, outputs), finite_rows(outputs))
    return taught(new_rival(runs, weights_key), inputs, outputs, units, is_new=True, key=order_key)


def _typical_change(
    changes: Float[np.ndarray, "count size"], like: PyTree[np.ndarray]
) -> Float[np.ndarray, " size"]:
    """For each entry, the typical norm of a change of its array. Arrays may differ in units."""
    sizes = [math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(like)]
    blocks = np.split(changes, np.cumsum(sizes)[:-1], axis=1)
    norms = [np.sqrt(np.mean(np.sum(block**2, axis=1))) or np.inf for block in blocks]
    return np.repeat(norms, sizes) * math.sqrt(len(sizes))


def _correlation(
    a: Float[np.ndarray, "a size"], b: Float[np.ndarray, "b size"]
) -> Float[np.ndarray, "a b"]:
    """A Gaussian kernel. A matrix product gives its distances much faster than `cdist` does."""
    centre = a.mean(axis=0)
    a, b = a - centre, b - centre
    squares = np.sum(a**2, axis=1)[:, None] + np.sum(b**2, axis=1) - 2 * a @ b.T
    return np.exp(-squares.clip(min=0) / (2 * _CLOSE**2))
