"""The paper's baselines: perturbations that do not depend on the model."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from ..constraints.protocol import Region, Vector
from ..core import trees
from ..core.arguments import check_share
from ..core.norms import normalise
from ..fields.sampler import random_field
from ..fields.spectra import GaussianSpectrum, MaternSpectrum, Modes
from ..oracles import tasks
from ..oracles.error_operator import ErrorOperator
from ..oracles.labels import label_one
from .sources import AbstractSource, Draw, with_jitter


class _AbstractRandom(AbstractSource):
    jitter: float = eqx.field(default=0.0, static=True)

    def __check_init__(self):
        check_share("jitter", self.jitter)

    def draw(self, error: ErrorOperator, region: Region, memory: None, key: PRNGKeyArray) -> Draw:
        radius_key, field_key = jax.random.split(key)
        region = with_jitter(region, self.jitter, radius_key)
        direction = _random_direction(region, field_key)
        if region.constraint.discrete:  # Entries flip where the field is largest, of either sign.
            direction = jnp.abs(direction)
        perturbation = region.boundary(direction, steepest=False)
        if region.ranged is not None:
            uniform = jax.random.uniform(field_key, direction.shape, direction.dtype)
            perturbation = jnp.where(region.ranged, region.spread(uniform), perturbation)
        x = trees.nan_unless(region.valid, region.input(perturbation))
        oracle = tasks.inputs_only(error.oracle) if self.keeps_label else error.oracle
        return Draw(
            pair=label_one(oracle, x),
            input=x,
            num_solves=jnp.int32(1 if tasks.calls_solver(oracle) else 0),
            memory=None,
        )


class RandomSolver(_AbstractRandom):
    """Draws a random perturbation as large as the radius, and has the oracle label it.

    Pass it to [`train`][oracle_adv.train] as `source=RandomSolver()`. A pair takes one solve and no
    gradient, and does not depend on the model.

    Each is a Gaussian or a Matern field with no mean, of a correlation length from 0.015 to 0.24.
    Under `Flips`, the entries flip where such a field, or its high or middle band, is largest.
    In a `Box`, points are drawn evenly from all of it.

    Attributes:
        jitter: Each draw scales the radius by a uniform factor within this distance of 1. The
            default is 0.
    """


class RandomClean(_AbstractRandom):
    """Draws the perturbations of `RandomSolver`, but keeps the clean input's label.

    That label is wrong, and teaches the model to ignore its input. It serves as a baseline only:
    pass it to [`train`][oracle_adv.train] as `source=RandomClean()`. It solves no perturbed input.

    Attributes:
        jitter: Each draw scales the radius by a uniform factor within this distance of 1. The
            default is 0.
    """

    keeps_label: ClassVar[bool] = True


def _random_direction(region: Region, key: PRNGKeyArray) -> Vector:
    """A random field for each leaf of the input, as one vector that is zero at pinned entries."""
    leaves = jax.tree.leaves(region.x)
    fields = [
        _field_like(leaf, leaf_key, dtype=region.radius.dtype, discrete=region.constraint.discrete)
        for leaf, leaf_key in zip(leaves, jax.random.split(key, len(leaves)), strict=True)
    ]
    return jnp.where(region.unit != 0, trees.flatten(fields), 0)


def _field_like(
    leaf: Float[Array, " *shape"], key: PRNGKeyArray, *, dtype: DTypeLike, discrete: bool
) -> Float[Array, " *shape"]:
    """A field with a random spectrum and a mean square of 1, on at most the last three axes."""
    field_key, choice_key = jax.random.split(key)
    kind, scale, roughness = jax.random.uniform(choice_key, (3,), dtype)
    # The spectra are declared with floats, and work with traced numbers too.
    length: Any = 0.035 + 0.265 * scale if discrete else 0.015 * 2 ** jnp.floor(5 * scale)
    smoothness: Any = 1.2 + jnp.floor(5 * roughness)

    def spectrum(modes: Modes) -> Modes:
        # A few numbers are no field, and would lose one of their few directions with the mean.
        if leaf.size <= 8:
            return jnp.ones_like(modes)
        gaussian = GaussianSpectrum(length)(modes)
        matern = MaternSpectrum(length, smoothness, leaf.ndim)(modes)
        choices = [gaussian, matern]
        if discrete:
            high_band = matern * (1 - gaussian)
            middle_band = jnp.exp(-2 * (length * modes - 1) ** 2)
            choices += [high_band, middle_band, gaussian + middle_band / 2]
        chosen = jnp.stack(choices)[(len(choices) * kind).astype(jnp.int32)]
        return jnp.where(modes > 0, chosen, 0)

    field = random_field(field_key, leaf.shape[-3:] or (1,), spectrum, dtype=dtype)
    field = normalise(field.ravel()).reshape(field.shape) * field.size**0.5
    return jnp.broadcast_to(field if leaf.ndim else field[0], leaf.shape)
