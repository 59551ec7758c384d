"""The Jacobian of the error, the model or the solver at one input, as products with vectors."""

import enum
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .. import trees
from ..attacks.gradients import GradientKind
from ..checks import check_count, check_positive
from ..error import ErrorOperator, Evaluation, scaled
from ..norms import nonzero, norm
from ..oracles.base import AbstractOracle
from ..status import Status, first_failure

Inputs = Float[Array, " inputs"]
Outputs = Float[Array, " outputs"]


class Part(enum.StrEnum):
    """Which Jacobian a metric measures. The plain strings serve too.

    Attributes:
        ERROR: That of F - G.
        MODEL: That of F. In a `Rollout` it includes the solver's frames.
        SOLVER: That of G.
    """

    ERROR = "error"
    MODEL = "model"
    SOLVER = "solver"


def product(a: Array, b: Array) -> Array:
    """A matrix product in full precision."""
    return jnp.matmul(a, b, precision="highest")


def _no_model(_: PyTree) -> None:
    return None


class Differentiated(eqx.Module):
    """The map whose Jacobian is measured: what all samples share."""

    error: ErrorOperator
    input_scale: PyTree
    part: Part = eqx.field(static=True)
    directions: int = eqx.field(static=True)  # The most that are probed where there is no VJP.

    def __init__(
        self,
        model: Callable | None,
        oracle: AbstractOracle,
        part: str,
        scales: tuple[PyTree, PyTree],
        directions: int,
    ):
        if part not in tuple(Part):
            raise ValueError(f"`of` must be 'error', 'model' or 'solver', but is {part!r}.")
        check_count("directions", directions)
        self.part, self.directions = Part(part), directions
        self.input_scale = trees.parameters(scales[0])
        for leaf in jax.tree.leaves(self.input_scale):
            check_positive("input_scale", leaf, or_zero=True)
        error = ErrorOperator(_no_model if part == Part.SOLVER else model, oracle, scales[1])  # pyright: ignore
        self.error = error.using(oracle.inputs_only()) if part == Part.MODEL else error

    def output(self, evaluation: Evaluation) -> PyTree[Array]:
        """The value of the map."""
        if self.part == Part.ERROR:
            return evaluation.residual
        value = evaluation.prediction if self.part == Part.MODEL else evaluation.target
        return scaled(value, evaluation.scale)

    def kind(self, *, forward: bool) -> GradientKind:
        """What the products are: those with J^T, and if `forward` those with J too."""
        if not self.error.has_jvp and (forward or not self.error.has_vjp):
            return GradientKind.FINITE_DIFFERENCE
        return GradientKind.of(self.error.oracle)


class Jacobian:
    """J at one input, on flat vectors. It lives inside one trace.

    Without a VJP there is no product with J^T. J is then measured along the smoothest directions
    once, and stands for its restriction to them, whose norms are lower bounds.

    Attributes:
        value: The output at x, in its own shape.
        status: Of that solve.
        complete: Whether J is the whole Jacobian, and not a restriction.
        probes: The products that the restriction took, or `None` if there is a VJP.
    """

    def __init__(self, fn: Differentiated, x: PyTree[Array]):
        self.fn, self.x = fn, x
        scale = 1 if fn.input_scale is None else fn.input_scale
        self.scale = trees.flatten(trees.broadcast_like(scale, x, "input_scale"))
        if fn.error.has_vjp:
            evaluation, self.value, self.pullback = fn.error.vjp(x, fn.output)
            self.status, self.complete, self.probes = evaluation.status, True, None
        else:
            evaluation = fn.error(x)
            self.value, self.status = fn.output(evaluation), evaluation.status
            self.basis = _smoothest(x, fn.directions)
            self.images = jax.lax.map(lambda v: self._push(v, self.status == 0), self.basis)
            self.complete, self.probes = len(self.basis) == self.scale.size, len(self.basis)
        self.shape = (trees.flatten(self.value).size, self.scale.size)
        self.dtype = self.scale.dtype

    def forward(self, v: Inputs, active: Bool[Array, ""]) -> Outputs:
        """J v. Unless `active` it may be NaN, and a host solver is not called."""
        if self.probes is None:
            return self._push(v, active)
        return product(product(self.basis, v), self.images)

    def backward(self, w: Outputs, active: Bool[Array, ""]) -> Inputs:
        """J^T w, likewise."""
        if self.probes is None:
            gradient = self.pullback(trees.unflatten(trees.nan_unless(active, w), self.value))
            return trees.flatten(gradient.known.value) * self.scale
        return product(product(self.images, w), self.basis)

    def status_of(self, result: Array, *later: Int[Array, ""]) -> Int[Array, ""]:
        """The status of something computed from products, which are NaN on failure."""
        failed = jnp.where(jnp.isfinite(result).all(), 0, np.int32(Status.GRADIENT_FAILED))
        return first_failure(self.status, failed, *later)

    def cost(self, products: Int[Array, ""] | int) -> Int[Array, ""]:
        """The products of the real operator, for this many of this one."""
        return jnp.asarray(products if self.probes is None else self.probes, jnp.int32)

    def _push(self, v: Inputs, active: Bool[Array, ""]) -> Outputs:
        error, x = self.fn.error, trees.nan_unless(active, self.x)
        if error.has_jvp:
            tangent = error.jvp(x, trees.unflatten(self.scale * v, x), self.fn.output)
            return trees.flatten(tangent.value)
        step = self._step(v)

        def moved(distance: Array) -> Outputs:
            point = trees.add(x, trees.unflatten(distance * self.scale * v, x))
            return trees.flatten(self.fn.output(error(point)))

        ahead, behind = jax.lax.map(moved, jnp.stack([step, -step]))
        return (ahead - behind) / (2 * step)

    def _step(self, v: Inputs) -> Float[Array, ""]:
        """The step of a central difference, which balances noise against curvature in each leaf."""
        noise = max(self.fn.error.oracle.noise, self.fn.error.model.noise)
        units = jnp.where(self.scale != 0, trees.flatten(self.x) / nonzero(self.scale), 0)

        def rate(x: Array, v: Array) -> Array:
            size = nonzero(norm(x, np.inf))
            # Noise follows the size of a field, and curvature its variation.
            variation = jnp.clip(jnp.ptp(x) / size, 0.01, 1) if x.size > 1 else 1
            rounding = max(noise, 4 * float(jnp.finfo(x.dtype).eps))
            return norm(v, np.inf) / (size * (rounding * variation**2) ** (1 / 3))

        parts = (trees.unflatten(a, self.x) for a in (units, jnp.where(self.scale != 0, v, 0)))
        return 1 / nonzero(jnp.max(trees.flatten(jax.tree.map(rate, *parts))))


def _smoothest(x: PyTree[Array], count: int) -> Float[Array, "count inputs"]:
    """The first vectors of an orthonormal cosine basis of all leaves, slowest first."""
    leaves, dtype = jax.tree.leaves(x), trees.dtype_of(x)
    shapes = [leaf.shape or (1,) for leaf in leaves]
    speeds = [np.sum(np.indices(shape) ** 2, axis=0).ravel() for shape in shapes]
    chosen = np.argsort(np.concatenate(speeds), kind="stable")[:count]
    blocks, start = [], 0
    for shape, leaf in zip(shapes, leaves, strict=True):
        own = (chosen >= start) & (chosen < start + leaf.size)
        block = jnp.asarray(own[:, None], dtype)
        modes = np.unravel_index(np.where(own, chosen - start, 0), shape)
        for mode, n in zip(modes, shape, strict=True):
            cosine = np.cos(np.pi * np.outer(mode, np.arange(n) + 0.5) / n)
            cosine /= np.linalg.norm(cosine, axis=1, keepdims=True)
            block = (block[:, :, None] * cosine[:, None].astype(dtype)).reshape(len(chosen), -1)
        blocks.append(block)
        start += leaf.size
    return jnp.concatenate(blocks, axis=1)
