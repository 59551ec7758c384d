"""The options that say which inputs an attack may reach."""

import dataclasses
from pathlib import Path

import numpy as np
from jaxtyping import PyTree

from ..constraints.ball import LpBall
from ..constraints.categories import Categories, data_ball_for, mask_without
from ..constraints.flips import Flips
from ..constraints.protocol import AbstractConstraint
from .box import BoxFile
from .imports import import_object
from .messages import spelled_as
from .options import PROBLEMS, Solver


@dataclasses.dataclass
class Budget:
    """How far an input may move: by default as the inputs vary, or as a benchmark says."""

    deviations: float | None = None
    """Allow the changes that the inputs show, up to so many standard deviations: by default 1."""
    radius: float | None = None
    """The root mean square of a change, in the input's units."""
    relative: bool = False
    """Read the radius as a share of each sample's range."""
    p: float = 2
    """The norm of the radius, from 1 to inf."""
    flips: int | None = None
    """For two-valued inputs: how many entries may change."""
    constraint: str | None = None
    """module:name for any other constraint, or a dictionary with one for each input."""

    def build(
        self, solver: Solver, xs: PyTree, *, box: Path | None, categories: Categories | None = None
    ) -> AbstractConstraint:
        """The constraint that the options give, or else a benchmark's, or else the data's own.

        The columns in `categories` hold the codes of texts, which a radius must leave as they are.
        """
        categories = categories or {}
        kinds = (self.deviations, self.radius, self.flips, box, self.constraint)
        if sum(kind is not None for kind in kinds) > 1:
            raise ValueError(
                "Give only one of --deviations, --radius, --flips, --box and --constraint."
            )
        if self.radius is not None:
            mask = mask_without(categories, xs)
            with spelled_as(radius="--radius", p="--p"):
                return LpBall(self.radius, self.p, rms=True, relative=self.relative, mask=mask)
        if self.relative or self.p != 2:
            raise ValueError("--relative and --p need --radius.")
        if self.flips is not None:
            with spelled_as(count="--flips"):
                return Flips(self.flips, float(np.min(xs)), float(np.max(xs)))
        if box is not None:
            return BoxFile.read(box).fitted_to(xs)
        if self.constraint is not None:
            return import_object(self.constraint)
        if self.deviations is None and solver.oracle in PROBLEMS:
            return solver.benchmark(instead_of="a budget").constraint
        with spelled_as(radius="--deviations", constraint="--radius"):
            return data_ball_for(
                xs, categories, 1.0 if self.deviations is None else self.deviations
            )
