"""The paper's baselines: perturbations that do not depend on the model."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ..constraints.protocol import Region, Vector
from ..core import trees
from ..core.arguments import check_share
from ..core.norms import normalise
from ..fields.sampler import random_field
from ..fields.spectra import GaussianSpectrum, MaternSpectrum, Modes
from ..oracles.error_operator import ErrorOperator
from ..oracles.labels import label_one
from .sources import AbstractSource, Draw, with_jitter


class _AbstractRandom(AbstractSource):
    jitter: float = eqx.field(default=0.0, static=True)

    def __check_init__(self):
        check_share("jitter", self.jitter)

    def draw(self, error: ErrorOperator, region: Region, memory: None, key: PRNGKeyArray) -> Draw:
        budget_key, field_key = jax.random.split(key)
        region, discrete = with_jitter(region, self.jitter, budget_key), region.constraint.discrete
        field = _noise(region, field_key)
        z = region.boundary(jnp.abs(field) if discrete else field, steepest=False)
        x = trees.nan_unless(region.valid, region.input(z))
        oracle = error.oracle.inputs_only() if self.keeps_label else error.oracle
        return Draw(label_one(oracle, x), x, jnp.int32(oracle.calls_solver), None)


class RandomSolver(_AbstractRandom):
    """A random perturbation that spends the budget, labelled by the oracle.

    Each is a Gaussian or a Matern field with no mean, of a correlation length from 0.015 to 0.24.
    Under `Flips`, the entries flip where such a field, or its high or middle band, is largest.

    Attributes:
        jitter: Each draw scales the radius by a uniform factor within this distance of 1.
    """


class RandomClean(_AbstractRandom):
    """The same perturbations, with the clean input's label.

    That label is wrong, and teaches the model to ignore its input. It serves as a baseline only.

    Attributes:
        jitter: Each draw scales the radius by a uniform factor within this distance of 1.
    """

    keeps_label: ClassVar[bool] = True


def _noise(region: Region, key: PRNGKeyArray) -> Vector:
    dtype, discrete = region.radius.dtype, region.constraint.discrete

    def draw(key: PRNGKeyArray, leaf: Array) -> Array:
        key, choice_key = jax.random.split(key)
        kind, size, rough = jax.random.uniform(choice_key, (3,), dtype)
        length = 0.035 + 0.265 * size if discrete else 0.015 * 2 ** jnp.floor(5 * size)

        def spectrum(m: Modes) -> Modes:
            smooth = GaussianSpectrum(length)(m)  # pyright: ignore
            matern = MaternSpectrum(length, 1.2 + jnp.floor(5 * rough), leaf.ndim)(m)  # pyright: ignore
            kernels = [smooth, matern]
            if discrete:
                band = jnp.exp(-2 * (length * m - 1) ** 2)
                kernels += [matern * (1 - smooth), band, smooth + band / 2]
            kernel = jnp.stack(kernels)[(len(kernels) * kind).astype(jnp.int32)]
            # A few numbers are no field, and would lose one of their few directions with the mean.
            return jnp.where(m > 0, kernel, 0) if leaf.size > 8 else jnp.ones_like(m)

        field = random_field(key, leaf.shape[-3:] or (1,), spectrum, dtype=dtype)
        field = normalise(field.ravel()).reshape(field.shape) * field.size**0.5
        return jnp.broadcast_to(field if leaf.ndim else field[0], leaf.shape)

    leaves, structure = jax.tree.flatten(region.x)
    fields = structure.unflatten(map(draw, jax.random.split(key, len(leaves)), leaves))
    return jnp.where(region.unit != 0, trees.flatten(fields), 0)
