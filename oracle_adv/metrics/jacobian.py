"""The Jacobian of the error, the model or the solver at one input, as products with vectors."""

import enum
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..attacks.gradients import GradientKind
from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.matrices import product
from ..core.norms import nonzero, norm
from ..core.status import Status, first_failure, require
from ..oracles.error_operator import ErrorOperator, Evaluation, Gradient, scaled
from ..oracles.protocol import AbstractOracle
from .differences import Differences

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
    """J at one input, on flat vectors. It lives inside one trace. Only J^T works unless `forward`.

    Without a VJP there is no product with J^T. J is then measured along the smoothest directions
    once, and stands for its restriction to them, whose norms are lower bounds.

    Attributes:
        value: The output at x, in its own shape.
        status: Of that solve.
        complete: Whether J is the whole Jacobian, and not a restriction.
        probes: The products that the restriction took, or `None` if there is a VJP.
    """

    def __init__(self, fn: Differentiated, x: PyTree[Array], *, forward: bool = True):
        self.fn, self.x = fn, x
        scale = 1 if fn.input_scale is None else fn.input_scale
        self.scale = trees.flatten(trees.broadcast_like(scale, x, "input_scale"))
        if fn.error.has_vjp:
            self.evaluation, self.value, self.pullback = fn.error.vjp(x, fn.output)
            self.status, self.complete, self.probes = self.evaluation.status, True, None
        else:
            self.evaluation = fn.error(x)
            self.value, self.status = fn.output(self.evaluation), self.evaluation.status
        self.differences = (
            None
            if fn.kind(forward=forward) != GradientKind.FINITE_DIFFERENCE
            else self._calibrate()
        )
        if not fn.error.has_vjp:
            self.basis = _smoothest(x, fn.directions)
            images = jax.lax.map(lambda v: self._push(v, self.status == 0), self.basis)
            self.images = trees.nan_unless(self.resolves(norm(images)), images)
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
            return trees.flatten(self._pull(w, active).known.value) * self.scale
        return product(product(self.images, w), self.basis)

    def resolves(self, size: Float[Array, ""]) -> Bool[Array, ""]:
        """Whether products of this size mean anything. Finite differences may be mostly error."""
        return jnp.array(True) if self.differences is None else self.differences.resolves(size)

    def status_of(self, result: Array, w: Outputs | None = None) -> Int[Array, ""]:
        """The status of something computed from products, which are NaN on failure.

        A model that gives no gradient along w, or along a stand-in for it, is flagged.
        """
        status = first_failure(
            self.status, require(trees.all_finite(result), Status.GRADIENT_FAILED)
        )
        if self.probes is not None or self.fn.part == Part.SOLVER:
            return status
        w = np.cos(2.4 * np.arange(self.shape[0]), dtype=self.dtype) if w is None else w  # pyright: ignore
        responds = self._pull(w, self.status == 0).model_responds | jnp.all(w == 0)  # pyright: ignore
        honest = responds | self.fn.error.model_is_constant(self.evaluation)
        return first_failure(status, require(honest, Status.NO_GRADIENT))

    def _pull(self, w: Outputs, active: Bool[Array, ""]) -> Gradient:
        return self.pullback(trees.unflatten(trees.nan_unless(active, w), self.value))

    def cost(self, products: Int[Array, ""] | int) -> Int[Array, ""]:
        """The products of the real operator, for this many of this one."""
        return jnp.asarray(products if self.probes is None else self.probes, jnp.int32)

    def _push(self, v: Inputs, active: Bool[Array, ""]) -> Outputs:
        if self.differences is not None:
            return self.differences(v, active)
        x = trees.nan_unless(active, self.x)
        tangent = self.fn.error.jvp(x, trees.unflatten(self.scale * v, x), self.fn.output)
        return trees.flatten(tangent.value)

    def _calibrate(self) -> Differences:
        error, free, seen = self.fn.error, self.scale != 0, self.evaluation

        def moved(change: Inputs) -> Outputs:
            point = trees.add(self.x, trees.unflatten(self.scale * change, self.x))
            return trees.flatten(self.fn.output(error(point)))

        units = jnp.where(free, trees.flatten(self.x) / nonzero(self.scale), 0)
        size = norm(self.value) if self.fn.part != Part.ERROR else seen.target_norm + seen.error
        noise = max(error.oracle.noise, error.model.noise)
        value = trees.flatten(self.value)
        return Differences(moved, value, trees.unflatten(units, self.x), free, noise, size)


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
