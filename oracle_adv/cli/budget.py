"""The options that say which inputs an attack may reach."""

import dataclasses

import numpy as np
from jaxtyping import PyTree

from ..constraints.ball import LpBall
from ..constraints.flips import Flips
from ..constraints.protocol import AbstractConstraint
from .imports import import_object
from .messages import spelled_as
from .options import Solver


@dataclasses.dataclass
class Budget:
    """How far an input may move. A benchmark has its own budget."""

    radius: float | None = None
    """The root mean square of a change, in the input's units."""
    relative: bool = False
    """Read the radius as a share of each sample's range."""
    p: float = 2
    """The norm of the radius, from 1 to inf."""
    flips: int | None = None
    """For two-valued inputs: how many entries may change."""
    constraint: str | None = None
    """module:name for any other constraint."""

    def build(self, solver: Solver, xs: PyTree) -> AbstractConstraint:
        given = [kind for kind in (self.radius, self.flips, self.constraint) if kind is not None]
        if len(given) > 1:
            raise ValueError("Give only one of --radius, --flips and --constraint.")
        if self.radius is not None:
            with spelled_as(radius="--radius", p="--p"):
                return LpBall(self.radius, self.p, rms=True, relative=self.relative)
        if self.relative or self.p != 2:
            raise ValueError("--relative and --p need --radius.")
        if self.flips is not None:
            with spelled_as(count="--flips"):
                return Flips(self.flips, float(np.min(xs)), float(np.max(xs)))
        if self.constraint is not None:
            return import_object(self.constraint)
        return solver.benchmark(instead_of="--radius, --flips or --constraint").constraint
