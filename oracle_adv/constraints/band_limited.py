"""Perturbations that must stay smooth."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.norms import norm, normalise
from ..fields.sampler import filter_field, mode_lengths
from .ball import LpBall
from .projections import project
from .protocol import AbstractConstraint, Scalar, Vector


class BandLimitedBall(AbstractConstraint):
    """Changes of a periodic field with 2-norm at most `radius`, made of modes with |m| <= `modes`.

    Args:
        radius: One number, or one per sample.
        modes: The highest mode, as the length of its integer index vector. Mode 1 is one wave
            across the domain.
        num_dims: How many of a sample's last axes are the grid. The default is all of them.
        rms: As for [`LpBall`][oracle_adv.LpBall].
        relative: The same.
    """

    radius: Float[Array, " *batch"]
    modes: Float[Array, ""]
    num_dims: int | None = eqx.field(static=True)
    _units: LpBall

    def __init__(
        self,
        radius: ArrayLike,
        modes: float,
        *,
        num_dims: int | None = None,
        rms: bool = False,
        relative: bool = False,
    ):
        check_positive("radius", radius, or_zero=True)
        check_positive("modes", modes, or_zero=True)
        if num_dims is not None:
            check_count("num_dims", num_dims)
        self.radius, self.modes = trees.parameter(radius), trees.parameter(modes)
        self.num_dims, self._units = num_dims, LpBall(1.0, rms=rms, relative=relative)

    def _low_pass(self, x: PyTree[Array], z: Vector) -> Vector:
        def low_pass(field: Array) -> Array:
            grid = field.shape[-(self.num_dims or field.ndim) :]
            keep = jnp.asarray(mode_lengths(grid), z.dtype) <= trees.cast(self.modes, z.dtype)
            filtered = jax.vmap(filter_field, (0, None))(field.reshape(-1, *grid), keep)
            return filtered.reshape(field.shape)

        fields = trees.unflatten(z, x)
        return trees.flatten(jax.tree.map(lambda a: low_pass(a) if a.ndim else a, fields))

    def unit(self, x: PyTree[Array]) -> Vector:
        return self._units.unit(x)

    def norm(self, z: Vector) -> Scalar:
        return norm(z)

    def project(self, x: PyTree[Array], z: Vector) -> Vector:
        return project(self._low_pass(x, z), self.radius, 2, None)

    def move(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar, steepest: bool) -> Vector:
        return self.project(x, z + size * (normalise(self._low_pass(x, g)) if steepest else g))

    def violations(self, x: PyTree[Array]) -> dict[str, Bool[Array, ""]]:
        return self._units.violations(x)
