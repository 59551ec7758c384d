"""A one-step model, applied to its own outputs."""

from collections.abc import Callable

import equinox as eqx
import jax

from ..core import trees
from ..core.arguments import check_count
from ..core.unrolling import (
    Feedback,
    Output,
    State,
    check_feedback,
    is_window_of,
    next_state,
    unroll,
)

# From this many entries in a state, a gradient recomputes each step instead of storing it.
_RECOMPUTE_FROM = 2**16


class Recurrent(eqx.Module):
    """Predicts `steps` steps ahead, by applying a one-step model to its own outputs.

    The memory of a gradient grows with the square root of `steps`. To audit or train such a model,
    give the one-step model itself to `audit` or `train`, with `horizon`.

    Example:
        ```python
        halving = oa.Recurrent(lambda state: state / 2, 3, all_frames=True)
        print(halving(jnp.array(8.0)))  # -> [4. 2. 1.]
        ```

    Attributes:
        model: Maps a state to the next output, for one sample.
        steps: How many steps to take.
        all_frames: Whether to return every output, stacked on axis 0. By default it returns the
            last.
        feedback: How an output makes the next state. By default an output replaces the state, or
            that part of a pytree which has its names or its shape, so that the other parts are
            constant parameters. A state with one more axis than the output is a `"window"` of
            frames: the output joins the end of axis 0, and the oldest frame drops out. With
            `"channels"`, the output replaces the first entries of axis 0, and the others are
            constant. Or give a function from the state and the output to the next state.
    """

    model: Callable
    steps: int = eqx.field(static=True)
    all_frames: bool = eqx.field(default=False, static=True, kw_only=True)
    feedback: Feedback = eqx.field(default=None, kw_only=True)

    def __check_init__(self):
        check_count("steps", self.steps)
        check_feedback(self.feedback)

    def __call__(self, frames: State) -> Output:
        """The prediction for one sample, from its first state."""

        def step(state: State) -> tuple[State, Output]:
            output = self.model(state)
            slides = self.feedback is None and is_window_of(state, output)
            return next_state(state, output, "window" if slides else self.feedback), output

        state = trees.as_floats(frames, "frames")
        is_large = sum(leaf.size for leaf in jax.tree.leaves(state)) >= _RECOMPUTE_FROM
        _, outputs = unroll(eqx.filter_checkpoint(step) if is_large else step, state, self.steps)
        return outputs if self.all_frames else trees.take(outputs, -1)
