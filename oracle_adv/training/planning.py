"""Whether a run goes in rounds of proposing, solving and training, and how large those are."""

import math

from ..execution.devices import Devices, as_mesh
from ..execution.switches import host_switches
from ..oracles import tasks
from ..oracles.protocol import AbstractOracle
from .checkpoint import Checkpoint
from .limits import Limits, Spent

# `Reuse` trains on each solve about twice, so with fewer solves than either of these it makes too
# few updates, and its attacks have too few epochs to build up.
_PLENTY = 4096
_PLENTY_FOR_EACH_INPUT = 8
_ROUNDS = 8
_MOST_ROUNDS = 32  # Each takes seconds, so with very many solves they grow instead.
_SMALLEST_ROUND = 8
_CLEAN_PART = 3  # Clean inputs that have no outputs get at most one in so many solves.
FEWEST_SOLVES = 6  # Two clean inputs and four proposed ones, half of each held out.


def _are_scarce(limits: Limits) -> bool:
    """Whether `max_solves` is small, and ends the run before `epochs` would."""
    if limits.max_solves is None:
        return False
    if limits.epochs is not None and limits.epochs * limits.num_samples < limits.max_solves:
        return False
    return limits.max_solves < max(_PLENTY, _PLENTY_FOR_EACH_INPUT * limits.num_samples)


def goes_in_rounds(
    oracle: AbstractOracle | None, limits: Limits, checkpoint: Checkpoint | None, devices: Devices
) -> bool:
    """Whether a run that has a constraint, and whose user chose no source, goes in rounds."""
    mesh = as_mesh(devices)
    if oracle is None or not tasks.model_reads_input(oracle) or (mesh and mesh.is_multi_process):
        return False
    if checkpoint is not None and checkpoint.exists and not checkpoint.rounds:
        return False  # A run ends in the way that it began.
    return _are_scarce(limits) or not oracle.has_vjp


def num_clean_solves(limits: Limits, calls_per_solve: int) -> int:
    """How many clean inputs a run labels, if it is given no outputs."""
    if limits.max_solves is None:
        return limits.num_samples
    return min(limits.num_samples, limits.max_solves // calls_per_solve // _CLEAN_PART)


def round_size(limits: Limits, spent: Spent, oracle: AbstractOracle, most: int) -> int:
    """How many inputs the next round proposes. It keeps all of a solver's workers busy."""
    left = math.inf
    if limits.max_solves is not None:
        left = (limits.max_solves - spent.solves) // tasks.calls_per_solve(oracle)
    if limits.epochs is not None:
        left = min(left, limits.epochs * limits.num_samples - spent.samples)
    if left == math.inf:
        size = min(most, max(limits.num_samples, _SMALLEST_ROUND))
    else:
        total = left + spent.samples
        size = min(most, max(math.ceil(total / _ROUNDS), _SMALLEST_ROUND))
        size = max(size, math.ceil(total / _MOST_ROUNDS))
    workers = max((switch.workers for switch in host_switches(oracle)), default=1)
    size = workers * math.ceil(size / workers)
    # The last round's held-out pairs judge the result, so it is not left with only a few.
    return int(left if left < 1.5 * size else size)
