"""Sparing an attack a new trace when the user's objective, constraint and rule are unchanged."""

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..constraints.protocol import AbstractConstraint, Region, Scalar
from ..core import trees
from ..execution.snapshots import Stamped, stamp
from ..execution.tracing import has_user_code
from ..oracles.error_operator import Evaluation
from .objectives import AbstractObjective
from .rules import AbstractRule, Probe
from .search import Search


def stamp_parts(
    search: Search, constraint: AbstractConstraint, x: PyTree
) -> Stamped | tuple[Search, AbstractConstraint]:
    """The search and the constraint, with a stamp for whichever of their parts hold user code.

    Without a stamp they are still right, since `map_samples` then traces the whole attack.
    """
    objective, rule = search.landscape.objective, search.rule
    if has_user_code(search.error) or not has_user_code((objective, constraint, rule)):
        return search, constraint

    stamps = []
    scalar = jax.ShapeDtypeStruct((), trees.dtype_of(x))
    vector = jax.eval_shape(trees.flatten, x)
    # Every argument is an input of its own, so that the trace shows which of them are read.
    point = Probe(z=vector, value=scalar, gradient=vector, weight=scalar)  # pyright: ignore
    if has_user_code(objective):
        current = jax.eval_shape(lambda x: search.landscape.error(x), x)
        clean = jax.eval_shape(lambda x: search.error(x), x) if objective.needs_clean else None
        stamps.append(stamp(jax.tree_util.Partial(_try_objective, objective), current, clean))
    if has_user_code(constraint):
        stamps.append(stamp(jax.tree_util.Partial(_try_constraint, constraint), x, scalar, point))
    if has_user_code(rule):
        probe = jax.tree_util.Partial(_try_rule, rule, constraint, search.steps, jax.random.key(0))
        stamps.append(stamp(probe, x, scalar, point))
    return Stamped((search, constraint), tuple(stamps))


def _try_objective(
    objective: AbstractObjective, current: Evaluation, clean: Evaluation | None
) -> tuple:
    return objective(current, clean), objective.power


def _try_constraint(
    constraint: AbstractConstraint, x: PyTree[Array], radius: Scalar, point: Probe
) -> tuple:
    region = Region(constraint, x, radius)
    z, gradient, size = point.z, point.gradient, point.value
    moves = [region.move(z, gradient, size, steepest) for steepest in (True, False)]
    points = [region.project(z), region.improve(z, gradient, size), region.input(z)]
    directions = [
        region.stretch(gradient),
        region.constraint.allowed_part(x, gradient),
        region.random_direction(jax.random.key(0)),
        region.spread(z),
        region.constraint.coordinates(x, trees.unflatten(z, x)),
    ]
    entries = [
        region.unit,
        region.unit_at(z),
        region.ranged,
        region.constraint.bounds(x),
        region.constraint.continuous(x),
    ]
    facts = [region.valid, region.constraint.norm(z), constraint.discrete]
    return moves, points, directions, entries, facts


def _try_rule(
    rule: AbstractRule,
    constraint: AbstractConstraint,
    steps: int,
    key: PRNGKeyArray,
    x: PyTree[Array],
    radius: Scalar,
    point: Probe,
) -> tuple:
    region = Region(constraint, x, radius)
    state = rule.init(region, steps)
    return state, rule.step(region, point, state, key), rule.returns_best
