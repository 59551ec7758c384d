"""Matrix-free methods for the leading singular triplets."""

import abc
import math
from collections.abc import Callable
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

    def unfinished(self, max_steps: int) -> Bool[Array, ""]:
        """Whether another step is allowed and of use. The values are NaN after a failure."""
        return (self.steps < max_steps) & ~self.converged.all() & trees.all_finite(self.values)


class AbstractSingularMethod(eqx.Module):
    """How `singular_triplets` and `spectral_norm` iterate."""

    tolerance: Float[Array, ""] = eqx.field(default=1e-3, converter=trees.parameter)
    max_steps: int | None = eqx.field(default=None, static=True)

    def __check_init__(self):
        check_positive("tolerance", self.tolerance, or_zero=True)
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps)

    def within_tolerance(
        self, gaps: Float[Array, " k"], values: Float[Array, " k"]
    ) -> Bool[Array, " k"]:
        """Whether each gap is small beside its value, or lost in the rounding of the largest."""
        tolerance = jnp.asarray(self.tolerance).astype(values.dtype)
        rounding = 2 * jnp.finfo(values.dtype).eps * values[0]
        return jnp.abs(gaps) <= tolerance * values + rounding

    def step_limit(self, k: int) -> int:
        """The most steps that it takes for k triplets."""
        return self.max_steps or 200

    @abc.abstractmethod
    def run(self, jacobian: Jacobian, k: int, key: PRNGKeyArray) -> Estimate:
        """The leading k triplets of one sample."""


class _LanczosState(NamedTuple):
    """The bases U and V have room for every step. Rows that are not yet filled are zero."""

    estimate: Estimate  # Its vectors are coordinates in the two bases.
    left_basis: Float[Array, "size outputs"]
    right_basis: Float[Array, "size inputs"]
    projected: Float[Array, "size size"]  # U J V^T, whose SVD approximates that of J.
    remainder: Float[Array, "k inputs"]  # The part of the newest J^T u that V does not span.
    small_residual: Bool[Array, " k"]


class Lanczos(AbstractSingularMethod):
    """The default `method` of [`singular_triplets`][oracle_adv.singular_triplets]: block Lanczos.

    It is Golub-Kahan bidiagonalisation with full reorthogonalisation. It works on blocks of k
    vectors, where k is the number of singular values that you ask for, and so finds repeated values
    too. It keeps every vector that it has seen, so its memory grows with `max_steps`.

    Attributes:
        tolerance: A triplet (s, u, v) has converged once ||J^T u - s v|| <= tolerance s, on two
            steps in a row. J then has a singular value that close to s, and usually far closer.
            The default is 1e-3.
        max_steps: The most steps, of 2 k products each. The default is 16 + 48 / k.
    """

    def step_limit(self, k: int) -> int:
        return self.max_steps or 16 + 48 // k

    def run(self, jacobian: Jacobian, k: int, key: PRNGKeyArray) -> Estimate:
        outputs, inputs = jacobian.shape
        # After this many steps the bases span the whole space, and the result is exact.
        exhaustive_steps = min(math.ceil(inputs / k), math.ceil(outputs / k) + 1)
        max_steps = min(self.step_limit(k), exhaustive_steps)
        size = max_steps * k

        def unfinished(state: _LanczosState) -> Bool[Array, ""]:
            return state.estimate.unfinished(max_steps)

        def step(state: _LanczosState) -> _LanczosState:
            return self._step(jacobian, state, unfinished(state), exhaustive_steps, key)

        coordinates = jnp.zeros((k, size), jacobian.dtype)
        start = _LanczosState(
            estimate=_first_estimate(jacobian, left=coordinates, right=coordinates),
            left_basis=jnp.zeros((size, outputs), jacobian.dtype),
            right_basis=jnp.zeros((size, inputs), jacobian.dtype),
            projected=jnp.zeros((size, size), jacobian.dtype),
            remainder=jnp.zeros((k, inputs), jacobian.dtype),  # Random vectors will replace these.
            small_residual=jnp.zeros(k, bool),
        )
        end = jax.lax.while_loop(unfinished, step, start)
        return end.estimate._replace(
            left=product(end.estimate.left, end.left_basis),
            right=product(end.estimate.right, end.right_basis),
        )

    def _step(
        self,
        jacobian: Jacobian,
        state: _LanczosState,
        active: Bool[Array, ""],
        exhaustive_steps: int,
        key: PRNGKeyArray,
    ) -> _LanczosState:
        """Adds k vectors to each basis, and takes the triplets of J projected onto them."""
        k = len(state.remainder)
        steps = state.estimate.steps
        filled = steps * k
        right_key, left_key = jax.random.split(jax.random.fold_in(key, steps))

        right_basis, new_right = _extend(state.right_basis, state.remainder, filled, right_key)
        images = _apply_to_rows(jacobian.forward, new_right, active)
        left_basis, new_left = _extend(state.left_basis, images, filled, left_key)
        projected = jax.lax.dynamic_update_slice_in_dim(
            state.projected, product(left_basis, images.T), filled, axis=1
        )
        pulled = _apply_to_rows(jacobian.backward, new_left, active)
        remainder = pulled - product(product(pulled, right_basis.T), right_basis)

        left, values, right = _svd_unless(~trees.all_finite((projected, remainder)), projected)
        left, values, right = left[:, :k], values[:k], right[:k]
        # J^T maps the older left vectors into the right basis, so only the newest leave a residual.
        newest = jax.lax.dynamic_slice_in_dim(left, filled, k)
        residuals = jax.vmap(norm)(product(newest.T, remainder))
        small_residual = self.within_tolerance(residuals, values)
        # One small residual proves little: a random start barely touches a lone large value.
        converged = (small_residual & state.small_residual) | (steps + 1 == exhaustive_steps)
        return _LanczosState(
            estimate=Estimate(
                values=values, left=left.T, right=right, converged=converged, steps=steps + 1
            ),
            left_basis=left_basis,
            right_basis=right_basis,
            projected=projected,
            remainder=remainder,
            small_residual=small_residual,
        )


class PowerIteration(AbstractSingularMethod):
    """Power iteration, the paper's `method` for `singular_triplets`.

    It repeats v <- J^T J v on k vectors at once, and keeps them orthonormal. Its tolerance limits
    the change in one step, and not the error. Where the leading values lie close together that
    change is small, so the result can be too low by far more than the tolerance. Use it to
    reproduce the paper, and [`Lanczos`][oracle_adv.Lanczos] otherwise.

    Attributes:
        tolerance: It stops once a step changes each value by less than this share. The default is
            1e-3.
        max_steps: The most steps, of 2 k products each. The default is 200.
    """

    def run(self, jacobian: Jacobian, k: int, key: PRNGKeyArray) -> Estimate:
        outputs, inputs = jacobian.shape

        def unfinished(estimate: Estimate) -> Bool[Array, ""]:
            return estimate.unfinished(self.step_limit(k))

        def step(old: Estimate) -> Estimate:
            active = unfinished(old)
            images = _apply_to_rows(jacobian.forward, old.right, active)
            left_basis, _ = _extend(jnp.zeros_like(images), images, jnp.int32(0), key)
            pulled = _apply_to_rows(jacobian.backward, left_basis, active)
            rotation, values, right = _svd_unless(~trees.all_finite((images, pulled)), pulled)
            return Estimate(
                values=values,
                left=product(rotation.T, left_basis),
                right=right,
                converged=self.within_tolerance(values - old.values, values) & (old.steps > 0),
                steps=old.steps + 1,
            )

        start = _first_estimate(
            jacobian,
            left=jnp.zeros((k, outputs), jacobian.dtype),
            right=jax.random.normal(key, (k, inputs), jacobian.dtype) / inputs**0.5,
        )
        return jax.lax.while_loop(unfinished, step, start)


def _first_estimate(jacobian: Jacobian, *, left: Array, right: Array) -> Estimate:
    """The estimate before any step. If the solve failed its values are NaN, so it takes none."""
    k = len(left)
    return Estimate(
        values=trees.nan_unless(jacobian.solved, jnp.zeros(k, jacobian.dtype)),
        left=left,
        right=right,
        converged=jnp.zeros(k, bool),
        steps=jnp.int32(0),
    )


def _apply_to_rows(
    multiply: Callable[[Array, Bool[Array, ""]], Array],
    rows: Float[Array, "k n"],
    active: Bool[Array, ""],
) -> Float[Array, "k m"]:
    """The product of J, or of J^T, with each row."""
    if len(rows) == 1:  # Without another axis, the solver has the shapes that it has elsewhere.
        return multiply(rows[0], active)[None]
    return jax.vmap(multiply, in_axes=(0, None))(rows, active)


def _svd_unless(failed: Bool[Array, ""], matrix: Float[Array, "m n"]) -> tuple[Array, Array, Array]:
    """The thin SVD. After a failure its values are NaN, and the factorisation is spared the NaN."""
    left, values, right = svd(jnp.where(failed, 0, matrix))
    return left, trees.nan_unless(~failed, values), right


def _extend(
    basis: Float[Array, "size n"],
    block: Float[Array, "k n"],
    filled: Int[Array, ""],
    key: PRNGKeyArray,
) -> tuple[Float[Array, "size n"], Float[Array, "k n"]]:
    """Orthonormalises a block against the first `filled` rows of a basis, and writes it after them.

    It returns the new basis, and the new rows alone. A vector that adds nothing gives way to a
    random one, or to zero once the space is full.
    """

    def project_out(basis: Array, v: Array) -> Array:
        return v - product(product(basis, v), basis)

    def append(basis: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        row, v = item
        v = project_out(basis, normalise(v))
        random = jax.random.normal(jax.random.fold_in(key, row), v.shape, v.dtype)
        v = jnp.where(norm(v) < 10 * jnp.finfo(v.dtype).eps, random, v)
        # One projection leaves rounding errors that are large beside a small remainder.
        v = project_out(basis, normalise(project_out(basis, v)))
        v = jnp.where(row < v.size, v / nonzero(norm(v)), 0)
        return basis.at[row].set(v), v

    rows = filled + jnp.arange(len(block), dtype=jnp.int32)
    return jax.lax.scan(append, basis, (rows, block))
