"""The audit's first stage: the clean inputs, whose targets also tell how to measure errors."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from ..core import trees
from ..metrics.scores import Cases, Judge
from ..oracles import tasks
from ..oracles.labels import Labelled, describe_failures, label
from .limits import Limits
from .outputs import OutputOptions
from .setup import Indices, Setup

# To turn a limit on the time into one on solves, before any attack has been timed: a solve with its
# gradient and the model's takes about this many plain solves.
_GRADIENT_COST = 4
_TIMING_SAMPLES = 2  # In each of the two batches that compile the solver and time it.


@dataclasses.dataclass(frozen=True)
class Clean:
    """What the clean inputs showed.

    Attributes:
        judge: Scores every later prediction.
        cases: Each model at the inputs that the limits left room to solve.
        solved: The inputs that the oracle could solve, in increasing order.
        targets: Their targets.
        resolution: For each output, the error that the last digit of a target stands for.
    """

    judge: Judge
    cases: Mapping[str, Cases]
    solved: Indices
    targets: PyTree[np.ndarray]
    resolution: Float[np.ndarray, " errors"]

    def screening_gaps(self, screened: int, num_inputs: int) -> list[str]:
        """A sentence if a limit left any of all the inputs unsolved or unscreened."""
        tried = len(next(iter(self.cases.values())).sample)
        if screened == len(self.solved) and tried == num_inputs:
            return []
        return [f"A limit cut the screening short, at {screened} of {num_inputs} inputs."]


def measure_clean(setup: Setup, limits: Limits, options: OutputOptions) -> Clean:
    """Solves the clean inputs, fits the measure to their targets, and scores each model there."""
    indices, pairs = _solve_clean(setup, limits)
    indices, pairs = trees.take((indices, pairs), np.argsort(indices))
    if not pairs.ok.any():
        failures = describe_failures(setup.oracle, setup.inputs_at(indices), pairs.status)
        raise RuntimeError(f"The oracle solves none of the inputs: {failures}")
    left_out = setup.num_inputs - len(indices)
    if left_out:
        limits.skipped.append(f"the clean error of {left_out} of {setup.num_inputs} inputs")

    targets = trees.take(pairs.labels, pairs.ok)
    grid = tasks.grid_of(setup.oracle)
    measure, output_scale = options.fit(targets, grid_axes=0 if grid is None else grid.num_dims)
    judge = Judge(measure, output_scale, chunk_size=setup.chunk_size, devices=setup.devices)
    inputs = setup.inputs_at(indices)
    cases = {
        name: judge.evaluate(model, indices, inputs, pairs) for name, model in setup.models.items()
    }
    rounded = jax.tree.map(lambda leaf: leaf + leaf * jnp.finfo(leaf.dtype).eps, pairs.labels)
    rounding_errors = judge.compare(indices, inputs, pairs, rounded).scores.errors
    return Clean(
        judge=judge,
        cases=cases,
        solved=indices[pairs.ok],
        targets=targets,
        resolution=np.fmax.reduce(rounding_errors),
    )


def solve(setup: Setup, limits: Limits, xs: PyTree, stage: str) -> Labelled:
    """Solves a batch, and counts that against the limits."""
    pairs = label(setup.oracle, xs, chunk_size=setup.solver_chunk_size, devices=setup.devices)
    limits.record(stage, len(pairs.status))
    return jax.device_get(pairs)


def _solve_clean(setup: Setup, limits: Limits) -> tuple[Indices, Labelled]:
    """Solves the clean inputs that the limits leave room for, and returns which, with their pairs.

    Under a limit on the time, a first small batch compiles the solver and a second one times it.
    Only then is it known how many solves there are. The other inputs get a third of those at most,
    unless stored outputs make them free.
    """
    order = spread_order(setup.num_inputs)
    parts: list[Labelled] = []

    def solve_next(count: int, *, timed: bool) -> None:
        done = sum(len(part.status) for part in parts)
        indices = order[done : done + count]
        if not len(indices):
            return
        start, calls = limits.seconds, limits.calls
        parts.append(solve(setup, limits, setup.inputs_at(indices), "the clean error"))
        if timed and limits.calls > calls:  # Outputs that were given show nothing of the speed.
            cost = _GRADIENT_COST if setup.oracle.has_vjp else 1
            solves = (limits.calls - calls) / limits.calls_for(1)
            limits.seconds_per_solve = cost * (limits.seconds - start) / solves

    if limits.is_timed:
        few = int(np.clip(limits.solves_left() / 20, 1, max(_TIMING_SAMPLES, setup.solver_workers)))
        solve_next(few, timed=False)
        solve_next(few, timed=True)
    fewest = 0 if parts else 1
    affordable = math.inf if limits.account.knows(setup.xs) else limits.solves_left() / 3
    solve_next(int(np.clip(affordable, fewest, setup.num_inputs)), timed=True)
    pairs = trees.concatenate(parts)
    return order[: len(pairs.status)], pairs


def spread_order(size: int) -> Indices:
    """All indices, in an order whose every beginning is spread over the whole range.

    Neighbours in a data set are often alike. Multiples of the golden ratio, modulo 1, avoid them.
    """
    return np.argsort(np.arange(size) * (math.sqrt(5) - 1) / 2 % 1, stable=True)
