"""Matrix-free methods for the leading singular triplets."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.matrices import product, svd
from ..core.norms import nonzero, norm, normalise
from .jacobian import Jacobian


class Estimate(NamedTuple):
    """The triplets after some steps. Each step is k products with J and k with J^T."""

    values: Float[Array, " k"]
    left: Float[Array, "k outputs"]
    right: Float[Array, "k inputs"]
    converged: Bool[Array, " k"]
    steps: Int[Array, ""]


class AbstractSingularMethod(eqx.Module):
    """How `singular_triplets` and `spectral_norm` iterate."""

    tolerance: Float[Array, ""] = eqx.field(default=1e-3, converter=trees.parameter)
    max_steps: int | None = eqx.field(default=None, static=True)

    def __check_init__(self):
        check_positive("tolerance", self.tolerance, or_zero=True)
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps)

    def within_tolerance(self, gaps: Array, values: Float[Array, " k"]) -> Bool[Array, " k"]:
        """Whether each gap is small beside its value, or lost in the rounding of the largest."""
        rounding = 2 * jnp.finfo(values.dtype).eps * values[0]
        return jnp.abs(gaps) <= jnp.asarray(self.tolerance).astype(values.dtype) * values + rounding

    @abc.abstractmethod
    def run(self, jacobian: Jacobian, k: int, key: PRNGKeyArray) -> Estimate:
        """The leading k triplets of one sample."""


class Lanczos(AbstractSingularMethod):
    """The default: block Golub-Kahan bidiagonalisation, with full reorthogonalisation.

    Blocks of k vectors find repeated values too. It keeps every vector that it has seen.

    Attributes:
        tolerance: A triplet has converged once ||J^T u - s v|| <= tolerance s, on two steps in a
            row. J then has a singular value that close to s, and usually far closer.
        max_steps: The most steps, of 2 k products each. The default is 16 + 48 / k.
    """

    def run(self, jacobian: Jacobian, k: int, key: PRNGKeyArray) -> Estimate:
        (outputs, inputs), dtype = jacobian.shape, jacobian.dtype
        whole = min(-(-inputs // k), -(-outputs // k) + 1)  # Steps that exhaust the space.
        steps = min(self.max_steps or 16 + 48 // k, whole)
        size = steps * k

        def going(carry: tuple) -> Bool[Array, ""]:
            return _unfinished(carry[0], steps)

        def step(carry: tuple) -> tuple:
            estimate, us, vs, projected, block, was_small = carry
            active, start = going(carry), estimate.steps * k
            keys = jax.random.split(jax.random.fold_in(key, estimate.steps))
            vs, block = _extend(vs, block, start, keys[0])
            images = jax.vmap(jacobian.forward, (0, None))(block, active)
            us, block = _extend(us, images, start, keys[1])
            projected = jax.lax.dynamic_update_slice_in_dim(
                projected, product(us, images.T), start, axis=1
            )
            block = jax.vmap(jacobian.backward, (0, None))(block, active)
            block = block - product(product(block, vs.T), vs)

            failed = ~trees.all_finite((projected, block))
            p, values, q = svd(jnp.where(failed, 0, projected))
            values = trees.nan_unless(~failed, values[:k])
            newest = jax.lax.dynamic_slice_in_dim(p[:, :k], start, k)
            residuals = jax.vmap(norm)(product(newest.T, block))
            small = self.within_tolerance(residuals, values)
            # One small residual proves little: a random start barely touches a lone large value.
            converged = (small & was_small) | (estimate.steps + 1 == whole)
            estimate = Estimate(values, p[:, :k].T, q[:k], converged, estimate.steps + 1)
            return estimate, us, vs, projected, block, small

        zeros = lambda *shape: jnp.zeros(shape, dtype)
        first = _before(jacobian, zeros(k, size), zeros(k, size))
        buffers = (zeros(size, outputs), zeros(size, inputs), zeros(size, size))
        carry = (first, *buffers, zeros(k, inputs), first.converged)
        estimate, us, vs, *_ = jax.lax.while_loop(going, step, carry)
        return estimate._replace(left=product(estimate.left, us), right=product(estimate.right, vs))


class PowerIteration(AbstractSingularMethod):
    """The paper's method: v <- J^T J v, normalised, on k vectors at once.

    Where the leading values lie close together it changes slowly, and so stops while its error is
    still well above the tolerance.

    Attributes:
        tolerance: It stops once a step changes each value by less than this share.
        max_steps: The most steps, of 2 k products each. The default is 200.
    """

    def run(self, jacobian: Jacobian, k: int, key: PRNGKeyArray) -> Estimate:
        (outputs, inputs), dtype = jacobian.shape, jacobian.dtype
        going = lambda estimate: _unfinished(estimate, self.max_steps or 200)

        def step(old: Estimate) -> Estimate:
            images = jax.vmap(jacobian.forward, (0, None))(old.right, going(old))
            us, _ = _extend(jnp.zeros_like(images), images, jnp.int32(0), key)
            block = jax.vmap(jacobian.backward, (0, None))(us, going(old))
            failed = ~trees.all_finite((images, block))
            p, values, right = svd(jnp.where(failed, 0, block))
            values = trees.nan_unless(~failed, values)
            converged = self.within_tolerance(values - old.values, values) & (old.steps > 0)
            return Estimate(values, product(p.T, us), right, converged, old.steps + 1)

        start = jax.random.normal(key, (k, inputs), dtype) / inputs**0.5
        first = _before(jacobian, jnp.zeros((k, outputs), dtype), start)
        return jax.lax.while_loop(going, step, first)


def _before(jacobian: Jacobian, left: Array, right: Array) -> Estimate:
    values = trees.nan_unless(jacobian.status == 0, jnp.zeros(len(left), left.dtype))
    return Estimate(values, left, right, jnp.zeros(len(left), bool), jnp.int32(0))


def _unfinished(estimate: Estimate, steps: int) -> Bool[Array, ""]:
    return (estimate.steps < steps) & ~estimate.converged.all() & trees.all_finite(estimate.values)


def _extend(
    basis: Float[Array, "size n"], block: Float[Array, "k n"], start: Array, key: PRNGKeyArray
) -> tuple[Float[Array, "size n"], Float[Array, "k n"]]:
    """Appends a block to `start` orthonormal rows, and gives its own rows too.

    A vector that adds nothing gives way to a random one, or to zero once the space is full.
    """

    def off(basis: Array, v: Array) -> Array:
        return v - product(product(basis, v), basis)

    def append(basis: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        row, v = item
        v = off(basis, normalise(v))
        random = jax.random.normal(jax.random.fold_in(key, row), v.shape, v.dtype)
        v = jnp.where(norm(v) < 10 * jnp.finfo(v.dtype).eps, random, v)
        v = off(basis, normalise(off(basis, v)))
        v = jnp.where(row < v.size, v / nonzero(norm(v)), 0)
        return basis.at[row].set(v), v

    return jax.lax.scan(append, basis, (start + jnp.arange(len(block), dtype=jnp.int32), block))
