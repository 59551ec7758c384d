"""Perturbations that must stay smooth."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.norms import norm, normalise
from ..fields.sampler import filter_field, mode_lengths
from .ball import LpBall
from .projections import project
from .protocol import AbstractConstraint, Scalar, Vector, Violations


class BandLimitedBall(AbstractConstraint):
    """Allows smooth changes of a periodic field: low Fourier modes only, of bounded 2-norm.

    For instance, `BandLimitedBall(0.02, modes=8, rms=True)` allows a change with a root mean
    square of 0.02 whose shortest wave is an eighth of the domain.

    Args:
        radius: The largest 2-norm of a change: one number, or one per sample.
        modes: The highest mode, as the length of its integer index vector. Mode 1 is one wave
            across the domain.
        num_dims: How many of a sample's last axes are the grid. The default is all of them.
        rms: If true, the radius bounds the root mean square of the change instead of its 2-norm,
            so that it means the same on every grid.
        relative: If true, the radius is a fraction of each sample's range, max - min.
    """

    radius: Float[Array, " *batch"]
    modes: Float[Array, ""]
    num_dims: int | None = eqx.field(static=True)
    _units: LpBall  # Holds `rms` and `relative`, and works out the unit that they imply.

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
        self.radius = trees.parameter(radius)
        self.modes = trees.parameter(modes)
        self.num_dims = num_dims
        self._units = LpBall(1.0, rms=rms, relative=relative)

    def unit(self, x: PyTree[Array]) -> Vector:
        return self._units.unit(x)

    def norm(self, z: Vector) -> Scalar:
        return norm(z)

    def project(self, x: PyTree[Array], z: Vector) -> Vector:
        # The low modes are a subspace through the ball's centre, so the two projections compose.
        return project(self.allowed_part(x, z), self.radius, p=2, bounds=None)

    def move(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar, steepest: bool) -> Vector:
        direction = normalise(self.allowed_part(x, g)) if steepest else g
        return self.project(x, z + size * direction)

    def violations(self, x: PyTree[Array]) -> Violations:
        return self._units.violations(x)

    def allowed_part(self, x: PyTree[Array], g: Vector) -> Vector:
        """g without its high modes. Each array of x is a field, or a stack of fields."""

        def low_pass(array: Array) -> Array:
            if array.ndim == 0:
                return array
            grid = array.shape[-(self.num_dims or array.ndim) :]
            kept = jnp.asarray(mode_lengths(grid), g.dtype) <= trees.cast(self.modes, g.dtype)
            fields = array.reshape(-1, *grid)
            return jax.vmap(filter_field, in_axes=(0, None))(fields, kept).reshape(array.shape)

        return trees.flatten(jax.tree.map(low_pass, trees.unflatten(g, x)))
