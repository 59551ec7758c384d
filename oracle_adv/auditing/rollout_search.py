"""The search for the allowed starts whose rollouts fail soonest.

Past the Lyapunov time, the gradient of an error says only where one chaotic orbit happens to pass
near another, and a step along it is no better than a random one. So the attack follows the error
over a window that ends before that. Its results are then judged over the whole horizon.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from ..attacks.driver import attack
from ..attacks.objectives import Discrepancy
from ..core.norms import norm
from ..core.output_errors import Measure
from ..core.unrolling import Feedback, Output, State
from ..learning.guided import guided_attack
from ..metrics.rollouts import Rollouts
from ..models.recurrent import Recurrent
from ..oracles.trajectory import Trajectory
from ..report.rollout_findings import median
from .search import margin_of
from .setup import Indices, Setup

GRADIENT_STEPS = 20  # The default number of gradient evaluations at each start.
GUIDED_SOLVES = 16  # The single steps that a guided search solves at each start.

_LONGEST_WINDOW = 64  # This bounds the memory and the time of an attack, whatever the horizon.
_LYAPUNOV_GROWTH = 4  # The window ends when the solver's own departure has grown this many times.


class Searched(NamedTuple):
    """The starts that a search found, the status of each search, and the solver's single steps.

    A pass needs an error that is `margin` times below the limit.
    """

    starts: State
    status: Int[np.ndarray, " attacked"]
    num_solves: int
    margin: float = 1.0


def choose_window(clean: Iterable[Rollouts], departures: Iterable[Rollouts]) -> int:
    """The steps that the attack follows. All models share them, and so one compiled search.

    They end with the Lyapunov time, or when every model has typically failed anyway.
    """
    longest_valid = max(np.nan_to_num(median(rollouts.valid_steps)) for rollouts in clean)
    lyapunov_times = []
    for departure in departures:
        errors = median(departure.error)
        # A part of the first error may die out at once, so growth counts from the least so far.
        has_grown = errors > _LYAPUNOV_GROWTH * np.fmin.accumulate(errors)
        lyapunov_times.append(has_grown.argmax() + 1 if has_grown.any() else len(errors))
    return int(min(longest_valid + 1, max(lyapunov_times), _LONGEST_WINDOW))


def solves_of_search(window: int | None, steps: int) -> int:
    """The most single steps of the solver at one start. A guided search has no window."""
    return GUIDED_SOLVES if window is None else window * (steps + 1)


def steps_within(solves: float, window: int, *, most: int) -> int:
    """The gradient evaluations that fit into so many single steps, but at least one."""
    return most if math.isinf(solves) else int(np.clip(solves // window - 1, 1, most))


def search_with_gradients(
    model: Callable,
    setup: Setup,
    samples: Indices,
    *,
    measure: Measure,
    feedback: Feedback,
    window: int,
    steps: int,
) -> Searched:
    """Attacks the error of the first steps, which the latest of them dominate where it grows."""
    trajectory = Trajectory(setup.oracle, window, feedback)
    result = attack(
        Recurrent(model, window, all_frames=True, feedback=feedback),
        trajectory,
        setup.inputs_at(samples),
        setup.constraint_at(samples),
        key=setup.keys_at(samples),
        objective=Discrepancy(loss=jax.tree_util.Partial(_error_over_steps, measure)),
        steps=steps,
        chunk_size=setup.chunk_size,
        devices=setup.devices,
    )
    result = jax.device_get(result)
    calls_per_step = trajectory.calls_per_solve // window
    num_solves = int(result.num_solves.sum()) // calls_per_step
    return Searched(result.inputs, result.status, num_solves, margin_of(result))


def search_without_gradients(
    model: Callable, setup: Setup, samples: Indices, *, measure: Measure, feedback: Feedback
) -> Searched:
    """Attacks the error of the first step, with a stand-in that learns from the solves."""
    oracle, loss = setup.oracle, _error_of_step
    if feedback == "window":
        oracle, loss = Trajectory(oracle, 1, feedback), _error_over_steps
        model = Recurrent(model, 1, all_frames=True, feedback=feedback)
    result = guided_attack(
        model,
        oracle,
        setup.inputs_at(samples),
        setup.constraint_at(samples),
        key=setup.keys_at(0),
        max_solves=GUIDED_SOLVES,
        objective=Discrepancy(loss=jax.tree_util.Partial(loss, measure)),
        progress=False,
    )
    result = jax.device_get(result)
    return Searched(result.inputs, result.status, int(result.num_solves.sum()))


def _error_of_step(measure: Measure, prediction: Output, target: Output) -> Float[Array, ""]:
    return norm(measure(prediction, target))


def _error_over_steps(measure: Measure, predictions: Output, targets: Output) -> Float[Array, ""]:
    return norm(jax.vmap(measure)(predictions, targets))
