"""A next-frame model, applied to its own outputs."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core import trees
from ..core.arguments import check_count

# From this many entries in a window, a gradient recomputes each step instead of storing it.
_RECOMPUTE_FROM = 2**16


class Recurrent(eqx.Module):
    """Predicts `steps` frames ahead, one at a time, through a sliding window.

    Its input is a window of frames on axis 0. Each predicted frame joins the end of the window,
    and the oldest one drops out. It is the usual model for a [`Rollout`][oracle_adv.Rollout].

    Attributes:
        model: Maps a window of frames to the next frame. It may be an FNO whose
            `in_channels` is the window's length.
        steps: How many frames to predict.
        all_frames: Whether to return all of them, on axis 0. By default it returns the last.
    """

    model: Callable
    steps: int = eqx.field(static=True)
    all_frames: bool = eqx.field(default=False, static=True, kw_only=True)

    def __check_init__(self):
        check_count("steps", self.steps)

    def __call__(self, frames: Float[Array, "window *shape"]) -> Float[Array, "..."]:
        """The prediction for one sample."""

        def step(
            window: Float[Array, "window *shape"], _: None
        ) -> tuple[Float[Array, "window *shape"], Float[Array, " *shape"]]:
            frame = self.model(window)
            if frame.shape != window.shape[1:]:
                raise ValueError(
                    f"The inner model must return one frame of shape {window.shape[1:]}, but "
                    f"returns {frame.shape}."
                )
            return jnp.concatenate([window[1:], frame[None].astype(window.dtype)]), frame

        frames = trees.as_floats(frames, "frames")
        body = eqx.filter_checkpoint(step) if frames.size >= _RECOMPUTE_FROM else step
        _, predicted = jax.lax.scan(body, frames, length=self.steps)
        return predicted if self.all_frames else predicted[-1]
