"""`attack`: checks the arguments, plans the budget, and searches each sample."""

from collections.abc import Callable

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..constraints.protocol import AbstractConstraint, Region, sample_radii, without_radius
from ..core.arguments import check_count, check_type
from ..core.batches import as_batch, as_batch_like, batch_size
from ..core.keys import sample_keys
from ..execution.chunks import map_samples
from ..execution.devices import Devices
from ..oracles.error_operator import ErrorOperator
from ..oracles.protocol import AbstractOracle
from .adaptive import Adaptive
from .gradients import Landscape
from .objectives import AbstractObjective, Discrepancy
from .result import AttackResult
from .rules import AbstractRule
from .search import Search, solves_clean_first

DEFAULT_STEPS = 50  # Gradient evaluations in one search.
DEFAULT_ESTIMATE_SOLVES = 500  # The default `max_solves` where the gradient must be estimated.
DEFAULT_DIRECTIONS = 24  # The most finite differences in one estimate of the gradient.


def attack(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: AbstractConstraint,
    *,
    key: PRNGKeyArray,
    objective: AbstractObjective | None = None,
    rule: AbstractRule | None = None,
    steps: int | None = None,
    init: PyTree = None,
    max_solves: int | None = None,
    output_scale: PyTree = None,
    history: bool = False,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> AttackResult:
    """Finds, near each input, where the model and the oracle disagree most.

    It is pure, and works under `jit` and `vmap`. Each sample is searched alone. Check
    `result.ok`: a sample whose solve failed or whose search had no gradient is flagged there.

    Args:
        model: Any callable on one sample. It runs in inference mode.
        oracle: The solver.
        xs: Clean inputs, with the batch on the leading axis.
        constraint: How far each input may move.
        key: One key, or one per sample.
        objective: What to maximise. The default is the true error, `Discrepancy()`.
        rule: How to step. The default, `Adaptive()`, has nothing to tune.
        steps: The most gradient evaluations per sample, restarts included. One more forward
            solve labels the result. The default is 50, or as many as `max_solves` allows.
        init: Inputs to start from, shaped like `xs`, such as an earlier result's.
        max_solves: The most solver calls per sample. Where the gradient needs finite
            differences a step costs up to 25, and the default is 500 unless `steps` is given.
        output_scale: Divides F - G, for outputs of mixed units. Shaped like one output.
        history: Whether to record the path of the search. If the objective calls no solver, this
            costs one solve a step afterwards, outside `max_solves`.
        chunk_size: Samples that one core or device takes at once. Memory follows this.
        devices: To share the samples between, such as `jax.devices()`.
    """
    xs = as_batch(xs, "xs")
    radii = sample_radii(constraint, xs)
    keys = sample_keys(key, batch_size(xs, "xs"))
    init = None if init is None else as_batch_like(init, xs, "init")
    search = plan_search(
        ErrorOperator(model, oracle, output_scale),
        Discrepancy() if objective is None else objective,
        Adaptive() if rule is None else rule,
        size=sum(leaf.size for leaf in jax.tree.leaves(xs)) // len(radii),
        steps=steps,
        max_solves=max_solves,
        warm_start=init is not None,
        history=history,
    )
    shared = (search, without_radius(constraint))
    return map_samples(
        _attack_one, shared, xs, radii, keys, init, chunk_size=chunk_size, devices=devices
    )


def _attack_one(
    shared: tuple[Search, AbstractConstraint], x: PyTree, radius: Array, key: Array, init: PyTree
) -> AttackResult:
    search, constraint = shared
    return search.run(Region(constraint, x, radius), key, init)


def plan_search(
    error: ErrorOperator,
    objective: AbstractObjective,
    rule: AbstractRule,
    *,
    size: int,
    steps: int | None,
    max_solves: int | None = None,
    warm_start: bool = False,
    history: bool = False,
) -> Search:
    """Fits the steps, and the finite differences in each, into the budget of solves."""
    check_type("objective", objective, AbstractObjective, "Discrepancy()")
    check_type("rule", rule, AbstractRule, "Add(0.05)")
    for name, value in (("steps", steps), ("max_solves", max_solves)):
        if value is not None:
            check_count(name, value)
    landscape = Landscape(error, objective, min(size, DEFAULT_DIRECTIONS))
    if max_solves is None and steps is None and landscape.solves > 1:
        max_solves = DEFAULT_ESTIMATE_SOLVES
    if max_solves is not None:
        fixed = 1 + solves_clean_first(landscape, warm_start)
        spare = max_solves - fixed
        if landscape.solves > 1:  # Keep at least a few steps, at the price of rougher gradients.
            directions = min(landscape.directions, max(spare // 4 - 1, 3))
            landscape = Landscape(error, objective, directions)
        if spare < landscape.solves:
            raise ValueError(
                f"`max_solves={max_solves}` is too few: this attack needs at least "
                f"{fixed + landscape.solves} solves a sample."
            )
        if landscape.solves:
            steps = min(steps or spare, spare // landscape.solves)
    return Search(error, landscape, rule, steps or DEFAULT_STEPS, history)
