"""What the plain functions inside a source return on trial inputs. See `trials.py` for why."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from ..attacks.objectives import AbstractObjective, Discrepancy
from ..attacks.rules import Replace
from ..attacks.stateful_rules import OptaxRule
from ..constraints.protocol import Region
from ..core import trees
from ..core.norms import nonzero
from ..fitting.optimiser import trial_steps
from ..oracles.error_operator import ErrorOperator, Evaluation
from ..oracles.function import FunctionOracle
from ..oracles.labels import Labelled
from .settings import holds_function
from .sources import AbstractSource

_FACTORS = (0.99, 0.5, -3)  # Trial predictions lie near these multiples of a target.
_RADII = (1, 16)  # Multiples of the radius. In the larger region, few steps end at the boundary.
_ENTRIES = 32  # Of each array that a trial draw makes, at most this many are recorded.


def try_source(source: AbstractSource, region: Region, pair: Labelled) -> dict[str, Any]:
    """Tries out the plain functions of a source, around one clean input and its pair.

    Those of an objective or an `OptaxRule` are called directly. Any others, such as those of a
    user's own rule or source, can only be reached through a draw.

    The results are named as parts of `source`. Release 0.1.0 cannot repeat these trials, and such
    names make it refuse the file, where others would make it resume unchecked.
    """
    # A trial draw could not serve every objective, which may need the real model's input.
    objectives, source = _take_out(source, AbstractObjective, substitute=Discrepancy())
    rules, source = _take_out(source, OptaxRule, substitute=Replace())
    results = {}
    if holds_function(objectives):
        results["source.objective's values"] = [
            _objective_values(objective, region.x, pair) for objective in objectives
        ]
    if rules:
        start = _wave(8, region.radius.dtype)
        results["source.rule's steps"] = [trial_steps(rule.optimiser, start) for rule in rules]
    if holds_function(source):

        def draw(radius: Float[Array, ""]) -> Float[Array, " n"]:
            return _trial_draw(source, Region(region.constraint, region.x, radius), pair.labels)

        radii = jnp.stack([multiple * region.radius for multiple in _RADII])
        results["source.draw's values"] = jax.vmap(draw)(radii)
    return results


def _take_out[T](
    source: AbstractSource, kind: type[T], substitute: Any
) -> tuple[list[T], AbstractSource]:
    """The parts of a source that are of one kind, and the source with a substitute for each."""
    nodes, structure = jax.tree.flatten(source, is_leaf=lambda node: isinstance(node, kind))
    rest = structure.unflatten([substitute if isinstance(node, kind) else node for node in nodes])
    return [node for node in nodes if isinstance(node, kind)], rest


def _objective_values(
    objective: AbstractObjective, x: PyTree[Array], pair: Labelled
) -> Float[Array, " trials"]:
    def evaluation(prediction: PyTree[Array]) -> Evaluation:
        return Evaluation(
            input=x,
            model_input=pair.model_inputs,
            prediction=prediction,
            target=pair.labels,
            scale=None,
            status=pair.status,
        )

    # The ripple keeps the predictions from meeting any equation or boundary condition. There a
    # residual would be mere rounding, which differs between machines.
    target = trees.flatten(pair.labels)
    ripple = nonzero(jnp.max(jnp.abs(target))) * _wave(target.size, target.dtype) / 4
    clean = evaluation(pair.labels)
    predictions = [trees.unflatten(factor * target + ripple, pair.labels) for factor in _FACTORS]
    return jnp.stack([objective(evaluation(prediction), clean) for prediction in predictions])


class _StandIn(eqx.Module):
    """A cheap, smooth function in the place of the model or the oracle.

    Attributes:
        region: Where it varies.
        like: An output with the right shapes.
        offset: The middle of its values. It also sets its gradient apart from other stand-ins'.
    """

    region: Region
    like: PyTree[Array]
    offset: float

    def __call__(self, x: PyTree[Array]) -> PyTree[Array]:
        reach = nonzero(jnp.max(jnp.abs(self.region.unit)) * self.region.radius)
        change = (trees.flatten(x) - trees.flatten(self.region.x)) / reach
        phase = self.offset * _wave(change.size, change.dtype)
        value = self.offset + jnp.mean(jnp.sin(change + phase))
        return jax.tree.map(lambda leaf: jnp.full_like(leaf, value.astype(leaf.dtype)), self.like)


def _trial_draw(source: AbstractSource, region: Region, like: PyTree[Array]) -> Float[Array, " n"]:
    """Sums up a draw against a made-up model and oracle, which cost no solves and have no noise."""
    model = _StandIn(region, like, offset=5.0)
    oracle = FunctionOracle(_StandIn(region, like, offset=2.0))
    draw = source.draw(ErrorOperator(model, oracle), region, source.init(region), jax.random.key(0))
    x = trees.flatten(region.x)
    # A change that the rounding of x could sway must not be magnified.
    change = _summary(trees.flatten(draw.input) - x, least=1e-3 * jnp.max(jnp.abs(x)))
    others = jax.tree.leaves((draw.pair.labels, draw.memory))
    return trees.flatten([change, [_summary(a) for a in others if eqx.is_inexact_array(a)]])


def _summary(array: Array, least: Float[Array, ""] | float = 0.0) -> Float[Array, " n"]:
    """An array's peak, raised to `least`, and a few of its entries in units of that.

    The entries are moved away from zero, because results are compared by relative difference.
    """
    entries = jnp.real(array).ravel()
    peak = jnp.maximum(jnp.max(jnp.abs(entries), initial=0), least)
    stride = max(1, math.ceil(entries.size / _ENTRIES))
    return jnp.append(2 + entries[::stride] / nonzero(peak), peak)


def _wave(size: int, dtype: DTypeLike) -> Float[Array, " size"]:
    """A fixed pattern from -1 to 1 that does not repeat."""
    return jnp.asarray(np.cos(np.arange(size)), dtype)
