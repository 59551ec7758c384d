"""`attack`: checks the arguments, plans the solves, and searches around each sample."""

from collections.abc import Callable

from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ..constraints.product import Constraints, as_constraint
from ..constraints.protocol import AbstractConstraint, Region, Scalar, split_rows, with_row
from ..constraints.resolution import inputs_and_radii
from ..core import trees
from ..core.arguments import check_count, check_type
from ..core.batches import as_batch_like, batch_size, num_floats
from ..core.errors import Argument, ArgumentError
from ..core.keys import sample_keys
from ..core.rounding_log import check_results
from ..execution.chunks import map_samples
from ..execution.devices import Devices
from ..execution.snapshots import Stamped
from ..execution.tracing import trace_scope
from ..oracles import tasks
from ..oracles.error_operator import ErrorOperator, prepare_operator
from ..oracles.protocol import AbstractOracle
from .adaptive import Adaptive
from .gradients import Landscape
from .history import mark_undefined_angles
from .objectives import AbstractObjective, Discrepancy
from .result import AttackResult
from .rules import AbstractRule
from .search import Search, solves_clean_first
from .stamping import stamp_parts

DEFAULT_STEPS = 50  # Gradient evaluations in one search.
DEFAULT_ESTIMATE_SOLVES = 500  # The default `max_solves` where the gradient must be estimated.
DEFAULT_DIRECTIONS = 24  # The most finite differences in one estimate of the gradient.

# Under a tight `max_solves`, estimates get rougher so as to leave room for this many steps.
_FEWEST_STEPS = 4
_FEWEST_DIRECTIONS = 3


@trace_scope()
def attack(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: Constraints,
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
        xs: The clean inputs, with the batch on the leading axis.
        constraint: How far each input may move, such as `DataBall(xs)` or `LpBall(0.5)`; or a
            pytree with a constraint for each part of an input.
        key: One random key, or one for each sample.
        objective: What to maximise. The default is the true error, `Discrepancy()`.
        rule: How to step. The default, `Adaptive()`, has nothing to tune.
        steps: The most gradient evaluations for each sample, restarts included. One more forward
            solve labels the result. The default is 50, or as many as `max_solves` allows.
        init: Inputs to start from, shaped like `xs`, such as an earlier result's. By default the
            search starts from `xs`.
        max_solves: The most solver calls for each sample. By default there is no limit, except
            where the gradient needs finite differences. A step then costs up to 25 solves, and
            the default is 500 unless `steps` is given. In a `Rollout` of an `ExternalOracle`, a
            limit that you give counts each call of your function, and so does `num_solves`.
        output_scale: Divides the model's output minus the oracle's, for outputs of mixed units.
            It is a number, or is shaped like one output. By default nothing is scaled.
        history: Whether to record the path of the search in `result.history`. If the objective
            calls no solver, this costs one solve a step afterwards, outside `max_solves`. The
            default is false.
        chunk_size: How many samples one core or device takes at once. Memory grows with it. The
            default follows from the size of a sample.
        devices: The devices to share the samples between, such as `jax.devices()`. By default
            one device takes them all.

    Returns:
        An [`AttackResult`][oracle_adv.AttackResult] with a row for each sample: the worst input
        that was found, its label, and the error there, which is a lower bound on the worst error.

    Example:
        ```python
        oracle, xs, key = oa.FunctionOracle(jnp.sin), np.ones((1, 1), "float32"), jax.random.key(0)
        result = oa.attack(lambda x: x, oracle, xs, oa.LpBall(0.5), key=key)
        print(result.ok, f"{result.inputs[0, 0]:.1f} {result.error[0]:.2f}")  # -> [ True] 1.5 0.50
        ```
    """
    constraint = as_constraint(constraint)
    xs, radii = inputs_and_radii(constraint, xs)
    keys = sample_keys(key, batch_size(xs, "xs"))
    if init is not None:
        init = as_batch_like(init, xs, "init")
    calls_per_solve = tasks.calls_per_solve(oracle)
    search = plan_search(
        prepare_operator(ErrorOperator(model, oracle, output_scale), xs),
        Discrepancy() if objective is None else objective,
        Adaptive() if rule is None else rule,
        size=num_floats(xs),
        steps=steps,
        max_solves=max_solves,
        calls_per_solve=calls_per_solve,
        warm_start=init is not None,
        history=history,
    )
    result = run_search(
        search, constraint, xs, radii, keys, init, chunk_size=chunk_size, devices=devices
    )
    check_results(oracle, result.status)
    if calls_per_solve > 1:
        result = trees.replace(result, num_solves=calls_per_solve * result.num_solves)
    return result


def run_search(
    search: Search,
    constraint: AbstractConstraint,
    xs: PyTree[Array],
    radii: Float[ArrayLike, " batch"],
    keys: PRNGKeyArray,
    init: PyTree[Array] | None,
    *,
    chunk_size: int | None,
    devices: Devices,
) -> AttackResult:
    """Runs a planned search around each sample of a batch that is already checked."""
    constraint, rows = split_rows(constraint, xs)
    shared = stamp_parts(search, constraint, trees.like_sample(xs))
    result = map_samples(
        _attack_one, shared, xs, radii, rows, keys, init, chunk_size=chunk_size, devices=devices
    )
    if result.history is None:
        return result
    return trees.replace(result, history=mark_undefined_angles(result.history))


def _attack_one(
    shared: Stamped | tuple[Search, AbstractConstraint],
    x: PyTree[Array],
    radius: Scalar,
    row: PyTree,
    key: PRNGKeyArray,
    init: PyTree[Array] | None,
) -> AttackResult:
    search, constraint = shared.value if isinstance(shared, Stamped) else shared
    return search.run(Region(with_row(constraint, row), x, radius), key, init)


def plan_search(
    error: ErrorOperator,
    objective: AbstractObjective,
    rule: AbstractRule,
    *,
    size: int,
    steps: int | None,
    max_solves: int | None = None,
    calls_per_solve: int = 1,
    warm_start: bool = False,
    history: bool = False,
) -> Search:
    """Chooses the number of steps, and of finite differences in each, to fit `max_solves`.

    `size` is the number of entries that can change, and `warm_start` says whether the search will
    be given an `init`. Each solve takes `calls_per_solve` of the `max_solves`. The other arguments
    are those of `attack`.
    """
    check_type("objective", objective, AbstractObjective, "Discrepancy()")
    check_type("rule", rule, AbstractRule, "Add(0.05)")
    if steps is not None:
        check_count("steps", steps)
    if max_solves is not None:
        check_count("max_solves", max_solves)

    landscape = Landscape(error, objective, directions=min(size, DEFAULT_DIRECTIONS))
    estimates_by_solving = landscape.solves > 1
    if estimates_by_solving and max_solves is None and steps is None:
        max_solves = DEFAULT_ESTIMATE_SOLVES * calls_per_solve

    if max_solves is not None:
        # Besides the steps, one solve labels the result, and the clean input may need its own.
        fixed_solves = 2 if solves_clean_first(landscape, warm_start) else 1
        step_solves = max_solves // calls_per_solve - fixed_solves
        if estimates_by_solving:
            affordable = max(step_solves // _FEWEST_STEPS - 1, _FEWEST_DIRECTIONS)
            directions = min(landscape.directions, affordable)
            landscape = Landscape(error, objective, directions=directions)
        if step_solves < landscape.solves:
            fewest = calls_per_solve * (fixed_solves + landscape.solves)
            raise ArgumentError(
                Argument("max_solves", max_solves),
                f" is too few: this attack needs at least {fewest} solves a sample.",
            )
        if landscape.solves > 0:
            most_steps = step_solves // landscape.solves
            steps = most_steps if steps is None else min(steps, most_steps)

    return Search(
        error=error,
        landscape=landscape,
        rule=rule,
        steps=DEFAULT_STEPS if steps is None else steps,
        history=history,
    )


def fewest_solves(error: ErrorOperator, objective: AbstractObjective, *, size: int) -> int:
    """The solves of the shortest search that is worth running, on inputs of this size."""
    landscape = Landscape(error, objective, directions=min(size, _FEWEST_DIRECTIONS))
    return _FEWEST_STEPS * landscape.solves + 2  # The clean input and the result take one each.
