"""Applying a step to its own output. Models and solvers are both rolled out by this code."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from . import trees
from .arguments import check_count
from .errors import Argument, ArgumentError

State = PyTree[Array]
Output = PyTree[Array]
Feedback = Literal["window", "channels"] | Callable[[State, Output], State] | None

_MOST_STORED_STEPS = 16  # The gradient of a longer rollout recomputes blocks of steps.


def check_feedback(feedback: Any) -> None:
    """Raises unless this is one of the ways in which an output can make the next state."""
    is_name = isinstance(feedback, str) and feedback in ("window", "channels")
    if not (feedback is None or is_name or callable(feedback)):
        raise ArgumentError(
            Argument("feedback"),
            " must be 'window', 'channels' or a function of a state and an output, not "
            f"{feedback!r}.",
        )


def check_horizon(horizon: int | None, feedback: Feedback) -> None:
    """Raises unless there is a number of steps, or else no word on how to take them."""
    check_feedback(feedback)
    if horizon is not None:
        check_count("horizon", horizon)
    elif feedback is not None:
        raise ArgumentError(
            Argument("feedback"), " is for rollouts, so it needs ", Argument("horizon"), "."
        )


def next_state(state: State, output: Output, feedback: Feedback) -> State:
    """The state after a step that gave this output, in the dtypes of the state before it.

    Args:
        state: What the step read.
        output: What it returned.
        feedback: With `None`, the output replaces the state, or the part of it that has the
            output's names or shape. With `"window"`, it joins the end of axis 0, and the oldest
            frame drops out. With `"channels"`, it replaces the first entries of axis 0. A function
            takes the state and the output, and returns the next state.
    """
    if feedback is None:
        following = _with_part_replaced(state, output)
    elif callable(feedback):
        following = feedback(state, output)
    elif jax.tree.structure(state) != jax.tree.structure(output):
        raise _misfit(state, output)
    else:
        join = _slide if feedback == "window" else _replace_channels
        following = jax.tree.map(join, state, output)
    if trees.shapes(following) != trees.shapes(state):
        raise ArgumentError(
            Argument("feedback"),
            f" must return a state of shape {trees.shapes(state)}, but returns "
            f"{trees.shapes(following)}.",
        )
    return jax.tree.map(lambda new, old: jnp.asarray(new).astype(old.dtype), following, state)


def solver_input(state: State, feedback: Feedback) -> State:
    """What a solver reads of a state. It needs only the newest frame of a window."""
    return trees.take(state, -1) if feedback == "window" else state


def is_window_of(state: State, output: Output) -> bool:
    """Whether the state is shaped like several outputs that are stacked on axis 0."""
    frame_shapes = jax.tree.map(lambda leaf: leaf.shape[1:] if leaf.ndim else None, state)
    return frame_shapes == trees.shapes(output)


def unroll[Carry, Record](
    step: Callable[[Carry], tuple[Carry, Record]],
    start: Carry,
    steps: int,
    *,
    recompute: bool = True,
) -> tuple[Carry, Record]:
    """Repeats a step, and returns what it last carried on, with its records stacked on axis 0.

    The gradient of a long rollout keeps only the state before each block of about the square root
    of `steps`, and computes one block at a time again. So its memory grows with that root.

    Args:
        step: From what is carried to what is carried on, and a record of the step.
        start: What the first step gets.
        steps: How many steps to take.
        recompute: False for a step that is too costly to compute twice.
    """

    def block(carry: Carry, length: int) -> tuple[Carry, Record]:
        return jax.lax.scan(lambda carry, _: step(carry), carry, length=length)

    if steps <= _MOST_STORED_STEPS or not recompute:
        return block(start, steps)

    length = _block_length(steps)
    num_blocks, remainder = divmod(steps, length)
    recomputed = jax.checkpoint(lambda carry, _: block(carry, length), prevent_cse=False)
    carry, records = jax.lax.scan(recomputed, start, length=num_blocks)
    records = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), records)
    if remainder:
        carry, last = block(carry, remainder)
        records = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), records, last)
    return carry, records


def _block_length(steps: int) -> int:
    """Near the root. A divisor is best, since a remainder compiles the step a second time."""
    root = math.isqrt(steps)
    return next((length for length in range(root, root // 2, -1) if steps % length == 0), root)


def _with_part_replaced(state: State, output: Output) -> State:
    if trees.shapes(output) == trees.shapes(state):
        return output
    if isinstance(state, Mapping) and isinstance(output, Mapping):
        shared = {name: state[name] for name in output if name in state}
        if trees.shapes(shared) != trees.shapes(dict(output)):
            raise _misfit(state, output)
        return {**state, **output}

    leaves, structure = jax.tree.flatten(state)
    matches = [index for index, leaf in enumerate(leaves) if leaf.shape == trees.shapes(output)]
    if len(matches) > 1:
        raise ArgumentError(
            f"An output of shape {trees.shapes(output)} could replace several parts of a state of "
            f"shape {trees.shapes(state)}. Return a dictionary with the name of its part, or give ",
            Argument("feedback"),
            " a function from the state and the output to the next state.",
        )
    if not matches:
        raise _misfit(state, output)
    leaves[matches[0]] = output
    return structure.unflatten(leaves)


def _slide(window: Array, frame: Array) -> Array:
    if not is_window_of(window, frame):
        raise _misfit(window, frame)
    return jnp.concatenate([window[1:], frame[None].astype(window.dtype)])


def _replace_channels(state: Array, output: Array) -> Array:
    channels = output[None] if is_window_of(state, output) else output
    fits = channels.ndim == state.ndim > 0 and channels.shape[1:] == state.shape[1:]
    if not fits or len(channels) > len(state):
        raise _misfit(state, output)
    return state.at[: len(channels)].set(channels.astype(state.dtype))


def _misfit(state: State, output: Output) -> ArgumentError:
    return ArgumentError(
        f"A rollout feeds each output back in, but a state of shape {trees.shapes(state)} gives an "
        f"output of shape {trees.shapes(output)}. Give ",
        Argument("feedback", "window"),
        " if axis 0 holds earlier frames, ",
        Argument("feedback", "channels"),
        " if it holds the output's channels and then constant ones, or a function from the state "
        "and the output to the next state.",
    )
