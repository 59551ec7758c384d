"""Rolling a batch of states out, a block of steps at a time.

The host sees each block, sums it up and forgets it. So the memory does not grow with the number of
steps, and rollouts of every length share one compiled program.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..core import trees
from ..core.status import Solution
from ..core.unrolling import Feedback, Output, State, next_state, solver_input
from ..execution import loops
from ..execution.chunks import map_samples
from ..execution.devices import Devices
from ..execution.switches import host_switches
from ..oracles.calls import checked_solve
from ..oracles.protocol import AbstractOracle


class Block(NamedTuple):
    """Some steps of a batch of rollouts, as NumPy arrays.

    Attributes:
        states: The states after them.
        outputs: The output of each step, with the steps on axis 1. From a failure on they are NaN.
        status: The status of each step.
    """

    states: State
    outputs: Output
    status: Int[np.ndarray, "batch steps"]


@dataclasses.dataclass(frozen=True)
class Stepper:
    """A model or a solver, ready to be rolled out.

    Attributes:
        step: The prepared oracle, or the prepared model under the oracle protocol.
        feedback: How an output makes the next state.
        is_solver: Whether it reads only the newest frame of a window.
        block_length: The most steps in a block.
        chunk_size: The samples that one core or device takes at once.
        devices: To share the samples between.
    """

    step: AbstractOracle
    feedback: Feedback
    is_solver: bool
    block_length: int
    chunk_size: int | None
    devices: Devices

    def advance(self, states: State, steps: int) -> Block:
        """Takes at most `block_length` steps from each state."""
        states, solutions = map_samples(
            _advance,
            (
                self.step,
                self.feedback,
                self.is_solver,
                self.block_length,
                np.array(steps, np.int32),
            ),
            states,
            chunk_size=self.chunk_size,
            devices=self.devices,
            on_host=True,
            staged=bool(host_switches(self.step)),
        )
        taken = (slice(None), slice(steps))
        outputs, status = trees.take((solutions.value, np.asarray(solutions.status)), taken)
        return Block(states, outputs, status)

    def blocks(self, states: State, lengths: Iterable[int]) -> Iterator[Block]:
        """One block after another, each of which is computed only when it is asked for."""
        for steps in lengths:
            block = self.advance(states, steps)
            states = block.states
            yield block


def block_lengths(steps: int, most: int) -> list[int]:
    """Splits so many steps into blocks."""
    return [min(most, steps - start) for start in range(0, steps, most)]


def _advance(
    shared: tuple[AbstractOracle, Feedback, bool, int, Int[Array, ""]], state: State
) -> tuple[State, Solution]:
    oracle, feedback, is_solver, block_length, steps = shared

    def step(state: State, _: Array) -> tuple[State, Solution]:
        solution = checked_solve(oracle, solver_input(state, feedback) if is_solver else state)
        return next_state(state, solution.value, feedback), solution

    return loops.scan(step, state, jnp.arange(block_length), stop=steps)
