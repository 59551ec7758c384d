"""`guided_attack`: an attack that learns from every solve where to spend the next."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..attacks.objectives import AbstractObjective, Discrepancy, value_of
from ..attacks.result import AttackResult
from ..constraints.product import Constraints, as_constraint
from ..constraints.protocol import Region, Vector
from ..constraints.resolution import inputs_and_radii
from ..core import integers, trees
from ..core.arguments import check_count, check_type
from ..core.batches import sample_size
from ..core.errors import Argument, ArgumentError, ArgumentTypeError
from ..core.frameworks import inference
from ..core.keys import as_key, sample_keys
from ..core.norms import norm
from ..core.progress import progress_bar
from ..core.rounding_log import check_results
from ..data.dataset import Dataset
from ..execution.snapshots import values_only
from ..execution.tracing import is_transforming, trace_scope
from ..oracles import tasks
from ..oracles.error_operator import ErrorOperator, Evaluation, prepare_operator
from ..oracles.paid import solving_every_input
from ..oracles.protocol import AbstractOracle
from .climbing import Climbing
from .pairs import Pairs, check_given_pairs, earlier_evaluations
from .regions import Regions
from .screening import MOST_ENTRIES, Screening
from .stand_in import can_train
from .trials import Trials, rows_where

type Guide = Screening | Climbing

_DEFAULT_ROUNDS = 16
# An earlier input is in a region if projecting it moves it by this share or less.
_TOLERANCE = 1e-3


@trace_scope()
def guided_attack(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree,
    constraint: Constraints,
    *,
    key: PRNGKeyArray,
    max_solves: int | None = None,
    pairs: tuple[PyTree, PyTree] | Dataset | None = None,
    objective: AbstractObjective | None = None,
    output_scale: PyTree = None,
    history: bool = False,
    progress: bool = True,
    chunk_size: int | None = None,
) -> AttackResult:
    """Finds large errors near each input in few solves, with no derivative of the solver.

    ```python
    oracle, box, key = oa.ExternalOracle(np.sin), oa.Box([0.0], [2.0]), jax.random.key(0)
    result = oa.guided_attack(lambda x: x, oracle, box.sample(key, 2), box, key=key, max_solves=8)
    print(f"{result.error.max():.2f}")  # -> 1.09
    ```

    It learns a *stand-in* for the solver from the solves of all samples, searches for the input
    where the model and the stand-in disagree most, solves that input, and repeats. The stand-in
    only chooses inputs: every error in the result comes from a real solve, and is a lower bound on
    the worst error. Samples help each other, so pass them all in one call.

    It runs on the host, so it cannot be used under `jit` or `vmap`. If the oracle has a VJP,
    [`attack`][oracle_adv.attack] is stronger and faster.

    Args:
        model: Any callable on one sample, a `TorchModel` or an `ExternalModel`. It is not changed.
        oracle: The solver. The pairs in an `ExternalOracle`'s store are learned from too.
        xs: The clean inputs, with the batch on the leading axis.
        constraint: How far each input may move, as for `attack`.
        key: One random key.
        max_solves: The solves for each sample, that of the clean input among them. The default is
            16. Each round solves one input for each sample, and those can run at once. In a
            `Rollout` of an `ExternalOracle`, a limit that you give counts each call of your
            function, and so does `num_solves`.
        pairs: Earlier solves to learn from, as `(inputs, outputs)` or a `Dataset`. They may lie
            anywhere. Those with NaN are left out. By default there are none but those of the store.
        objective: What to maximise. It must compare the model with the oracle at the attacked
            input, as the default, `Discrepancy()`, does.
        output_scale: Divides the model's output minus the oracle's, as for `attack`. By default
            nothing is scaled.
        history: Whether to record `result.history`, with one column for each solve. The default is
            false.
        progress: Whether to show a progress bar on a terminal. The default is true.
        chunk_size: How many samples one core takes at once. Memory grows with it. The default is
            that of `attack`.

    Returns:
        For each sample, the worst input that was solved, with its label, its error and its status.
    """
    objective = Discrepancy() if objective is None else objective
    _check_arguments(xs, key, objective)
    rounds = _count_rounds(oracle, max_solves)
    constraint = as_constraint(constraint)
    xs, radii = jax.device_get(inputs_and_radii(constraint, xs))
    error = ErrorOperator(model, oracle, output_scale)
    given = check_given_pairs(pairs, error, xs)
    with values_only(xs), solving_every_input():
        error = prepare_operator(error, xs)
    if can_train(model) and tasks.model_reads_input(oracle) and not _screens(oracle, xs):
        _check_differentiable(model, xs)

    with progress_bar("Guided attack", show=progress) as show:
        trials = Trials(
            Regions(constraint, xs, radii, chunk_size), error, objective, history=history
        )
        check_results(oracle, trials.status)
        if trials.active.any():
            earlier = earlier_evaluations(
                error, given, trials.clean.evaluation, chunk_size=chunk_size
            )
            for zs in _proposals(model, trials, earlier, rounds, as_key(key)):
                trials.add(zs)
                show(len(trials) / rounds, solves=int(trials.num_solves.sum()))
                if not trials.active.any():
                    break
    return jax.device_put(trials.result())


def _count_rounds(oracle: AbstractOracle, max_solves: int | None) -> int:
    """It takes two at least: the clean input, and one change."""
    if max_solves is None:
        return _DEFAULT_ROUNDS
    calls_per_solve = tasks.calls_per_solve(oracle)
    check_count("max_solves", max_solves, least=2 * calls_per_solve)
    return max_solves // calls_per_solve


def _check_arguments(xs: PyTree, key: PRNGKeyArray, objective: AbstractObjective) -> None:
    if is_transforming(xs):
        raise TypeError("`guided_attack` cannot run under `jit`, `vmap` or `grad`. `attack` can.")
    if as_key(key).shape != ():
        raise ArgumentTypeError(Argument("key"), " must be one key, since samples share a search.")
    check_type("objective", objective, AbstractObjective, "Discrepancy()")
    if not objective.needs_target or objective.needs_clean:
        raise ArgumentError(
            Argument("objective"),
            " must compare the model with the oracle at the attacked input alone, as "
            f"`Discrepancy` does. Use `attack` for a {type(objective).__name__}.",
        )


def _check_differentiable(model: Callable, xs: PyTree) -> None:
    """Traces the model's gradient now. The first climb would do so only after two paid rounds."""

    def gradient(x: PyTree[Array]) -> PyTree[Array]:
        output, pullback = integers.vjp(inference(model), x)
        return pullback(output)

    try:
        jax.eval_shape(gradient, trees.like_sample(xs))
    except Exception as error:
        raise ArgumentTypeError(
            "JAX cannot differentiate ",
            Argument("model"),
            f". If it has no VJP, pass it as `FunctionOracle(model, vjp=False)`. JAX said: {error}",
        ) from error


def _screens(oracle: AbstractOracle, xs: PyTree) -> bool:
    """Whether to search with a Gaussian process, which must run the model without a solve."""
    return sample_size(xs) <= MOST_ENTRIES and tasks.model_reads_input(oracle)


def _proposals(
    model: Callable, trials: Trials, earlier: Evaluation | None, rounds: int, key: PRNGKeyArray
) -> Iterator[Float[np.ndarray, "batch size"]]:
    """The points of each round after the clean one. Each is solved before the next is taken."""
    regions = trials.regions
    first_key, guide_key = jax.random.split(key)
    zs = regions.random_points(sample_keys(first_key, len(regions)))
    if earlier is not None:
        known, is_better = best_earlier_points(trials, earlier)
        zs = rows_where(is_better, known, zs)
    yield zs

    if len(trials) < rounds:
        pairs = None if earlier is None else Pairs.of(earlier)
        yield from choose_guide(model, trials, pairs, guide_key).proposals(rounds)


def choose_guide(
    model: Callable,
    trials: Trials,
    earlier: Pairs | None,
    key: PRNGKeyArray,
    *,
    scale: PyTree = None,
    aims: Sequence[AbstractObjective] = (),
) -> Guide:
    """What proposes the next points: a Gaussian process for few entries, and otherwise a network.

    Args:
        model: The user's model.
        trials: The solves so far, with at least one round of changed inputs.
        earlier: More pairs to learn from, if there are any.
        key: A random key.
        scale: Divides one output while the stand-in learns. The default is the `output_scale`.
        aims: Objectives that fresh climbs take in turn. The default is that of the trials.
    """
    if scale is None:
        scale = trees.take(trials.clean.evaluation.scale, 0)
    if _screens(trials.error.oracle, trials.regions.xs):
        return Screening(trials, earlier, key, scale=scale)
    return Climbing(model, trials, earlier, key, scale=scale, aims=aims or [trials.objective])


def best_earlier_points(
    trials: Trials, earlier: Evaluation
) -> tuple[Float[np.ndarray, "batch size"], Bool[np.ndarray, " batch"]]:
    """The best earlier input in each region, and whether it beats the best point so far."""
    shared = (earlier, trials.objective)
    known, is_better = trials.regions.map(_best_earlier, shared, trials.best.value)
    # Where regions overlap, only one sample starts from each earlier point.
    _, first_users = np.unique(np.where(is_better, known.row, -1), return_index=True)
    return known.z, is_better & np.isin(np.arange(len(is_better)), first_users)


class _Earlier(NamedTuple):
    row: Int[Array, ""]
    z: Vector


def _best_earlier(
    region: Region, shared: tuple[Evaluation, AbstractObjective], to_beat: Array
) -> tuple[_Earlier, Bool[Array, ""]]:
    """The earlier input in this region with the largest objective, and if it beats a value."""
    earlier, objective = shared

    def value_inside(evaluation: Evaluation) -> Array:
        point, x = trees.flatten(evaluation.input), trees.flatten(region.x)
        nearest = trees.flatten(region.input(region.locate(evaluation.input)))
        is_inside = (norm(nearest - point) <= _TOLERANCE * norm(point - x)) & jnp.any(point != x)
        is_valid = is_inside & (evaluation.status == 0)
        return jnp.where(is_valid, value_of(objective, evaluation), -jnp.inf)

    values = jax.lax.map(value_inside, earlier)
    index = jnp.argmax(values)
    z = region.locate(jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], earlier.input))
    return _Earlier(index, z), values[index] > to_beat
