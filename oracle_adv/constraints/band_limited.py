"""Perturbations that must stay smooth."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.matrices import product
from ..core.norms import norm, normalise
from .ball import LpBall
from .modes import Field, LowModes, Projector, is_low, low_pass, without
from .projections import Bounds, project
from .protocol import AbstractConstraint, Scalar, Vector, Violations
from .settings import SettingMap
from .subspace import Frame, nearest_allowed
from .wording import amount, limit_clauses, sentence

_ROUNDING = 1e-4  # What a projection leaves of a vector that it should remove, as a share.


class BandLimitedBall(AbstractConstraint):
    """Allows smooth changes of a field on a regular grid: low modes only, of bounded 2-norm.

    ```text
    ||(x' - x) / scale||_2 <= radius,    x' - x has no mode above `modes`
    ```

    Here x is a clean input and x' an allowed one. Use it to keep an attack from adding noise at the
    scale of the grid, which your real inputs may never have. All its conditions hold at once: a
    bound is met by choosing another smooth change, and never by clipping one.

    Example:
        ```python
        # No wave is shorter than an eighth of the domain, and the change has a mean of zero.
        ball = oa.BandLimitedBall(0.02, modes=8, rms=True, lower=0.0, keep_mean=True)
        print(ball.describe())
        ```

    Args:
        radius: The largest 2-norm of a change: one number, or one per sample.
        modes: The highest mode, as the length of its integer index vector. Mode 1 is one wave
            across the domain, or half a wave if that is not periodic.
        num_dims: How many of a sample's last axes are the grid. Any axes before them are channels,
            each with a field of its own. The default is all of them.
        periodic: If true, the default, the modes are Fourier's. If false, they are cos(pi m x), so
            that opposite edges of the domain move independently.
        keep_mean: If true, each field keeps its mean. The default is false.
        rms: If true, the radius bounds the root mean square of the change instead of its 2-norm, so
            that it means the same on every grid. The default is false.
        relative: If true, the radius is a fraction of each sample's range, max - min. The default
            is false.
        scale: The typical size of each channel or entry. The radius and the modes then apply to the
            change divided by it. The default is 1. This and the next three are given as for
            [`LpBall`][oracle_adv.LpBall].
        lower: The smallest value that an entry may take. By default there is none.
        upper: The largest value that an entry may take. By default there is none.
        mask: True for the entries that may change. A change then goes smoothly to zero at the
            others, with at most 0.001% of its squared norm in higher modes. The more entries are
            fixed, the more modes that takes. By default all may change.
    """

    radius: Float[Array, " *batch"]
    modes: Float[Array, ""]
    num_dims: int | None = eqx.field(static=True)
    periodic: bool = eqx.field(static=True)
    keep_mean: bool = eqx.field(static=True)
    _units: LpBall  # Holds the scale, the bounds and the mask, and works out the unit.
    # With a mask, the number of modes sets the shape of a matrix for each field. `around` makes it.
    _masked_modes: float | None = eqx.field(static=True)
    _projectors: list[Float[Array, "fields modes modes"] | None] | None

    def __init__(
        self,
        radius: ArrayLike,
        modes: float,
        *,
        num_dims: int | None = None,
        periodic: bool = True,
        keep_mean: bool = False,
        rms: bool = False,
        relative: bool = False,
        scale: PyTree = None,
        lower: PyTree = None,
        upper: PyTree = None,
        mask: PyTree = None,
    ):
        check_positive("radius", radius, or_zero=True)
        check_positive("modes", modes, or_zero=True)
        if num_dims is not None:
            check_count("num_dims", num_dims)
        if mask is not None and trees.is_traced(modes):
            raise TypeError("With a `mask`, `modes` must be a number that `jit` does not trace.")
        self.radius = trees.parameter(radius)
        self.modes = trees.parameter(modes)
        self.num_dims = num_dims
        self.periodic = periodic
        self.keep_mean = keep_mean
        self._units = LpBall(
            1.0, rms=rms, relative=relative, scale=scale, lower=lower, upper=upper, mask=mask
        )
        self._masked_modes = None if mask is None else float(modes)
        self._projectors = None

    def map_settings(self, fn: SettingMap, x: PyTree) -> Self:
        return trees.replace(self, _units=self._units.map_settings(fn, x))

    def around(self, x: PyTree[Array]) -> Self:
        ball = super().around(x)
        if self._masked_modes is None or self._projectors is not None:
            return ball
        projectors = [
            jax.lax.map(self._low_modes(units[0]).projector, units) if units.ndim else None
            for units in self._as_fields(ball.unit(x), x)
        ]
        return trees.replace(ball, _projectors=projectors)

    def unit(self, x: PyTree[Array]) -> Vector:
        return self._units.unit(x)

    def bounds(self, x: PyTree[Array]) -> Bounds:
        return self._units.bounds(x)

    def apply(self, x: PyTree[Array], z: Vector) -> PyTree[Array]:
        return self._units.apply(x, z)

    def norm(self, z: Vector) -> Scalar:
        return norm(z)

    def project(self, x: PyTree[Array], z: Vector) -> Vector:
        return _nearest(self.around(x), x, z, jnp.zeros_like(z))

    def move(self, x: PyTree[Array], z: Vector, g: Vector, size: Scalar, steepest: bool) -> Vector:
        direction = normalise(self.allowed_part(x, g)) if steepest else g
        return _nearest(self.around(x), x, z + size * direction, z)

    def allowed_part(self, x: PyTree[Array], g: Vector) -> Vector:
        """g without its high modes, and without what would move a masked entry or a kept mean."""
        units = self._as_fields(self.unit(x), x)
        projectors = self.around(x)._projectors or [None] * len(units)
        parts = [
            jax.vmap(self._allowed_field)(fields, unit, projector)
            if fields.ndim
            else jnp.where(unit != 0, fields, 0)
            for fields, unit, projector in zip(
                self._as_fields(g, x), units, projectors, strict=True
            )
        ]
        return trees.flatten(parts)

    def violations(self, x: PyTree[Array]) -> Violations:
        found = self._units.violations(x)
        if self.keep_mean or self._masked_modes is not None:
            unit = self.unit(x)
            noise = jax.random.normal(jax.random.key(0), unit.shape, unit.dtype)
            cause = "cannot change: `mask` and `keep_mean` rule out all low modes, so raise `modes`"
            found[cause] = norm(self.allowed_part(x, noise)) < _ROUNDING
        return found

    def describe(self) -> str:
        return self.describe_for("Each input")

    def describe_for(self, subject: str) -> str:
        units = trees.replace(self._units, radius=self.radius)
        clauses = [f"no {'Fourier' if self.periodic else 'cosine'} mode above {amount(self.modes)}"]
        if self.keep_mean:
            clauses.append("the mean fixed")
        clauses += limit_clauses(units.lower, units.upper, units.mask)
        return sentence(f"{subject} may change by {units.size_in_words()}", clauses)

    def _as_fields(self, vector: Vector, x: PyTree[Array]) -> list[Array]:
        """A flat vector as a stack of fields for each array of x. A scalar stays a scalar."""
        return [
            array.reshape(-1, *array.shape[-(self.num_dims or array.ndim) :])
            if array.ndim
            else array
            for array in jax.tree.leaves(trees.unflatten(vector, x))
        ]

    def _low_modes(self, field: Field) -> LowModes:
        assert self._masked_modes is not None
        return LowModes(field.shape, self._masked_modes, self.periodic)

    def _allowed_field(self, field: Field, unit: Field, projector: Projector | None) -> Field:
        def smooth_part(values: Field) -> Field:
            if projector is None:
                return low_pass(values, self.modes, self.periodic)
            basis = self._low_modes(values)
            return basis.synthesise(product(projector, basis.analyse(values)))

        if not self.keep_mean:
            return smooth_part(field)
        # The change is `unit * z`, so it has no mean if z is orthogonal to the unit.
        return without(smooth_part(field), smooth_part(unit), negligible=_ROUNDING * norm(unit))

    def _reach(self, x: PyTree[Array]) -> Vector:
        """About the largest z of each entry in a ball of radius 1."""
        unit = self.unit(x)
        modes = trees.cast(self.modes, unit.dtype)

        def of_array(fields: Array) -> Array:
            share = is_low(fields.shape[1:], modes, self.periodic).mean(dtype=unit.dtype)
            return jnp.full(fields.shape, jnp.sqrt(share))

        return trees.flatten([of_array(fields) for fields in self._as_fields(unit, x)])


@jax.jit  # One attack projects in several places, which then share one trace.
def _nearest(ball: BandLimitedBall, x: PyTree[Array], z: Vector, start: Vector) -> Vector:
    """The allowed point that is nearest to z. `start` is any allowed point."""

    def allowed_part(vector: Vector) -> Vector:
        return ball.allowed_part(x, vector)

    bounds = ball._units.bounds_on_z(x)
    if bounds is None:
        # The low modes are a subspace through the ball's centre, so the two projections compose.
        return project(allowed_part(z), ball.radius, p=2, bounds=None)
    frame = Frame(
        analyse=allowed_part,
        synthesise=allowed_part,
        lengths=jnp.ones(1, z.dtype),
        reach=ball._reach(x),
    )
    return nearest_allowed(frame, allowed_part(z), ball.radius, bounds, start)
