"""Measures the attack during training, for the history."""

from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..core import trees
from ..core.frameworks import inference
from ..core.norms import norm
from ..execution.snapshots import snapshot
from ..execution.tracing import call_compiled
from ..external.torch_training import with_weights_loaded
from ..fields.power import perturbation_spectrum
from ..oracles.error_operator import residual
from ..oracles.labels import Labelled
from ..oracles.tasks import grid_of
from .pool import Pool, Rows
from .rollouts import unrolling_of
from .samples import SURVEYED
from .sources import Draw


class WatchState(TypedDict):
    """Each watched sample's gain and drawn input in this epoch. Checkpoints hold these.

    The gain is NaN until the sample has been drawn, and if its solve failed.
    """

    gains: Float[np.ndarray, " watched"]
    inputs: PyTree[np.ndarray]


class AttackFigures(NamedTuple):
    """An epoch's `attack_gain` and `spectrum`, as `Epoch` describes them."""

    gain: float | None
    spectrum: tuple[float, ...] | None


class AttackWatch:
    """Follows the attack on the first samples, whose clean labels are known."""

    def __init__(self, pool: Pool):
        assert pool.clean is not None
        self.clean = trees.take(pool.clean, slice(SURVEYED))
        self.inputs = trees.take(pool.samples.inputs, slice(SURVEYED))
        self.size = len(self.clean.status)
        self.unrolling = unrolling_of(pool.oracle)
        grid = grid_of(pool.oracle)
        self.num_dims = None if grid is None else grid.num_dims
        self.state = WatchState(
            gains=np.full(self.size, np.nan), inputs=jax.tree.map(np.array, self.inputs)
        )

    def record(self, model: Any, rows: Rows, draw: Draw) -> None:
        """Notes one step's draws, given the model that they were drawn against."""
        is_watched = rows < self.size
        if not is_watched.any():
            return
        rows = rows[is_watched]
        draw = trees.take(draw, is_watched)
        trees.put(self.state["inputs"], rows, draw.input)
        # The other samples keep their clean pairs, so that every step has the same shapes.
        drawn = jax.tree.map(np.array, self.clean)
        trees.put(drawn, rows, draw.pair)
        model = self.unrolling(with_weights_loaded(model))
        before = np.asarray(_errors(model, self.clean), np.float64)
        after = np.asarray(_errors(model, drawn), np.float64)
        gains = np.where(self.clean.ok & drawn.ok, (after**2 - before**2) / 2, np.nan)
        self.state["gains"][rows] = gains[rows]

    def close_epoch(self) -> AttackFigures:
        """Sums up the epoch's draws, and forgets them."""
        seen = np.isfinite(self.state["gains"])
        if not seen.any():
            return AttackFigures(gain=None, spectrum=None)
        gain = float(self.state["gains"][seen].mean())
        self.state["gains"][:] = np.nan
        spectrum = perturbation_spectrum(
            trees.take(self.inputs, seen), trees.take(self.state["inputs"], seen), self.num_dims
        )
        return AttackFigures(gain=gain, spectrum=tuple(spectrum.tolist()))


def _errors(model: Any, pairs: Labelled) -> Float[Array, " batch"]:
    model = snapshot(inference(model), trees.like_sample(pairs.model_inputs))
    return call_compiled(_error_norms, model, pairs)


def _error_norms(model: Any, pairs: Labelled) -> Float[Array, " batch"]:
    return jax.vmap(lambda pair: norm(residual(model(pair.model_inputs), pair.labels)))(pairs)
