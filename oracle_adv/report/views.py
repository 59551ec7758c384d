"""Cutting a pair of samples of any shape down to what one panel can show."""

import enum
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

MAX_CHANNELS = 4  # An axis this short holds components, not points.
_MAX_VECTOR = 48  # An array this small is drawn entry by entry.


class Kind(enum.Enum):
    """How an array is drawn."""

    VECTOR = enum.auto()
    CURVE = enum.auto()
    IMAGE = enum.auto()


class View(NamedTuple):
    """The same part of two samples.

    Attributes:
        baseline: Of the clean input, or of the solver's output.
        compared: Of the attacked input, or of the model's output.
        kind: How to draw them.
        note: Which leaf and which slice they are. It is empty if they are the whole sample.
    """

    baseline: Float[np.ndarray, " *shape"]
    compared: Float[np.ndarray, " *shape"]
    kind: Kind
    note: str

    @property
    def change(self) -> Float[np.ndarray, " *shape"]:
        """The compared array minus the baseline."""
        return self.compared - self.baseline

    @property
    def swapped(self) -> View:
        """The same view with the two arrays exchanged."""
        return self._replace(baseline=self.compared, compared=self.baseline)


def views_of(baselines: list[PyTree], compared: list[PyTree]) -> list[View]:
    """A view of each pair of samples. All show the same leaf, so that they can share a scale.

    That leaf is the one that differs most, for its size, in any of the pairs.
    """
    pairs = [
        list(zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True))
        for first, second in zip(baselines, compared, strict=True)
    ]
    differences = [[_difference(first, second) for first, second in leaves] for leaves in pairs]
    chosen = int(np.max(differences, axis=0).argmax())
    path, _ = jax.tree.leaves_with_path(baselines[0])[chosen]
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return [view_of(*leaves[chosen], name=name) for leaves in pairs]


def _difference(baseline: np.ndarray, compared: np.ndarray) -> float:
    baseline, compared = np.nan_to_num(np.array([baseline, compared], float))
    return float(np.linalg.norm(compared - baseline) / (np.linalg.norm(baseline) or 1))


def view_of(baseline: np.ndarray, compared: np.ndarray, *, name: str) -> View:
    """Keeps at most two axes of one leaf, and cuts the others where the two differ most."""
    baseline = np.atleast_1d(np.squeeze(baseline)).astype(float)
    compared = np.atleast_1d(np.squeeze(compared)).astype(float)
    shape = baseline.shape
    if baseline.size <= _MAX_VECTOR and (len(shape) == 1 or min(shape) <= MAX_CHANNELS):
        return View(baseline.ravel(), compared.ravel(), Kind.VECTOR, note=name)

    grid_axes = [axis for axis, size in enumerate(shape) if size > MAX_CHANNELS]
    kept = grid_axes[-2:] or [len(shape) - 1]
    peak = np.unravel_index(np.nanargmax(np.abs(compared - baseline)), shape)
    index = tuple(slice(None) if axis in kept else int(at) for axis, at in enumerate(peak))
    note = name
    if len(kept) < len(shape):
        entries = [":" if axis in kept else str(at) for axis, at in enumerate(peak)]
        note = f"{name} [{', '.join(entries)}]".strip()
    kind = Kind.IMAGE if len(kept) == 2 else Kind.CURVE
    return View(baseline[index], compared[index], kind, note=note)
