"""The Jacobian of the error, the model or the solver at one input, as products with vectors."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..attacks.gradients import GradientKind
from ..constraints import probing
from ..constraints.product import Constraints, as_constraint
from ..constraints.protocol import AbstractConstraint, Region, sample_radii, split_rows, with_row
from ..core import integers, trees
from ..core.arguments import check_count, check_positive
from ..core.matrices import product
from ..core.norms import nonzero, norm
from ..core.status import Status, first_failure, require
from ..execution.devices import off_other_meshes
from ..execution.switches import only_if
from ..execution.together import map_calls
from ..oracles import tasks
from ..oracles.error_operator import ErrorOperator, Evaluation, prepare_operator, scaled
from ..oracles.protocol import AbstractOracle
from .cosines import smoothest_directions
from .differences import Changes, Differences, irregular_pattern

Inputs = Float[Array, " inputs"]
Outputs = Float[Array, " outputs"]


class Part(enum.StrEnum):
    """Which Jacobian a metric measures. The plain strings serve too.

    Attributes:
        ERROR: The Jacobian of the model minus the solver.
        MODEL: The model's. In a `Rollout` it includes the solver's frames that the model reads.
        SOLVER: The solver's.
    """

    ERROR = "error"
    MODEL = "model"
    SOLVER = "solver"


def _no_model(_: PyTree) -> None:
    return None


class OwnSettings(NamedTuple):
    """What differs between the constraints of the samples."""

    radius: Float[Array, " *batch"]
    row: PyTree


class Differentiated(eqx.Module):
    """The map whose Jacobian is measured. All samples share it.

    Attributes:
        error: The model and the oracle, without whichever of them the part does not need.
        input_scale: The unit of each input entry, or `None`.
        part: Which of the error, the model and the solver the map is.
        directions: The most directions that are probed where there is no VJP.
        constraint: The part of a constraint that all samples share, or `None`.
    """

    error: ErrorOperator
    input_scale: PyTree
    constraint: AbstractConstraint | None
    part: Part = eqx.field(static=True)
    directions: int = eqx.field(static=True)

    def __init__(
        self,
        model: Callable | None,
        oracle: AbstractOracle,
        *,
        part: str,
        input_scale: PyTree,
        output_scale: PyTree,
        directions: int,
    ):
        if part not in tuple(Part):
            raise ValueError(f"`of` must be 'error', 'model' or 'solver', but is {part!r}.")
        check_count("directions", directions)
        self.part = Part(part)
        self.directions = directions
        self.constraint = None
        self.input_scale = trees.parameters(input_scale)
        for leaf in jax.tree.leaves(self.input_scale):
            check_positive("input_scale", leaf, or_zero=True)
        # `ErrorOperator` refuses a model of `None`, which only the solver's Jacobian allows.
        used_model: Any = _no_model if part == Part.SOLVER else model
        error = ErrorOperator(used_model, oracle, output_scale)
        self.error = error.using(tasks.inputs_only(oracle)) if part == Part.MODEL else error

    def prepared(self, xs: PyTree[Array], *, forward: bool) -> Differentiated:
        """The map, ready for this batch. `forward` says whether products with J will be needed."""
        needs_jvp = forward or not self.error.has_vjp
        return trees.replace(self, error=prepare_operator(self.error, xs, needs_jvp=needs_jvp))

    def within(
        self, constraint: Constraints | None, xs: PyTree[Array]
    ) -> tuple["Differentiated", OwnSettings | None]:
        """The map inside a constraint, and the batch of settings to hand to each `Jacobian`."""
        if constraint is None:
            return self, None
        constraint = as_constraint(constraint)
        radii = sample_radii(constraint, xs)
        shared, rows = split_rows(off_other_meshes(constraint), xs)
        return trees.replace(self, constraint=shared), OwnSettings(radii, rows)

    def output(self, evaluation: Evaluation) -> PyTree[Array]:
        """The value of the map."""
        if self.part == Part.ERROR:
            return evaluation.residual
        value = evaluation.prediction if self.part == Part.MODEL else evaluation.target
        return scaled(value, evaluation.scale)

    def kind(self, *, forward: bool) -> GradientKind:
        """Which derivative the products have: those with J^T, and if `forward` those with J too."""
        needs_jvp = forward or not self.error.has_vjp
        if needs_jvp and not self.error.has_jvp:
            return GradientKind.FINITE_DIFFERENCE
        return GradientKind.of(self.error.oracle)


class Pulled(NamedTuple):
    """A product J^T w, and whether the model had a part in it."""

    vector: Inputs
    model_responds: Bool[Array, ""]


class _Restriction(NamedTuple):
    """J on a subspace: an orthonormal basis, and J times each of its vectors."""

    basis: Float[Array, "directions inputs"]
    images: Float[Array, "directions outputs"]
    num_probed: Int[Array, ""]  # The vectors that move a free entry. The others took no solve.


class Jacobian:
    """The Jacobian J at one input, acting on flat vectors. It lives inside one trace.

    Without a VJP there is no product with J^T. J is then measured once along the smoothest
    directions, and its restriction to them stands in for it. The norms of that are lower bounds.

    Each product takes a flag, `active`. Where it is false, code outside JAX skips the sample, and
    the product means nothing.

    Args:
        fn: The map to differentiate.
        x: The input.
        settings: This sample's part of the constraint, if there is one.
        forward: Whether products with J will be needed, besides those with J^T.

    Attributes:
        value: The output at x, in its own shape.
        status: The status of the solve at x.
        shape: The number of outputs and the number of inputs.
        dtype: The dtype of the vectors.
    """

    def __init__(
        self,
        fn: Differentiated,
        x: PyTree[Array],
        settings: OwnSettings | None,
        *,
        forward: bool = True,
    ):
        self._fn = fn
        self._x = x
        scale = 1 if fn.input_scale is None else fn.input_scale
        self._scale = trees.flatten(trees.broadcast_like(scale, x, "input_scale"))
        self._scale = integers.fill(self._scale, x, 0)
        self._bounds = None
        if fn.constraint is not None and settings is not None:
            region = Region(with_row(fn.constraint, settings.row), x, settings.radius)
            self._scale = jnp.where(probing.movable_entries(region), self._scale, 0)
            self._bounds = probing.probe_bounds(region, x)
        self._free = self._scale != 0
        if fn.error.has_vjp:
            self._evaluation, self.value, self._pullback = fn.error.vjp(
                x, fn.output, free=self._free
            )
        else:
            self._evaluation = fn.error(x)
            self.value = fn.output(self._evaluation)
        self.status = self._evaluation.status
        self.shape = (sum(leaf.size for leaf in jax.tree.leaves(self.value)), self._scale.size)
        self.dtype = self._scale.dtype

        by_differences = fn.kind(forward=forward) == GradientKind.FINITE_DIFFERENCE
        self._differences = self._calibrate_differences() if by_differences else None
        self._restriction = None if fn.error.has_vjp else self._restrict()

    @property
    def solved(self) -> Bool[Array, ""]:
        """Whether the solve at x succeeded."""
        return self.status == 0

    @property
    def complete(self) -> Bool[Array, ""]:
        """Whether this is the whole Jacobian, and not a restriction to fewer directions."""
        if self._restriction is None:
            return jnp.array(True)
        return self._free.sum() <= len(self._restriction.basis)

    def forward(self, v: Inputs, active: Bool[Array, ""]) -> Outputs:
        """The product J v."""
        if self._restriction is None:
            return self._push(v, active)
        return product(product(self._restriction.basis, v), self._restriction.images)

    def for_each[T](
        self, fn: Callable[[Any, Bool[Array, ""]], T], items: Array, wanted: Bool[Array, " count"]
    ) -> T:
        """`fn(item, active)` for each item, where `fn` takes a product. Host code gets batches."""
        return map_calls(
            fn, items, wanted & self.solved, callee=self._fn.error, entries=self._scale.size
        )

    def backward(self, w: Outputs, active: Bool[Array, ""]) -> Inputs:
        """The product J^T w."""
        return self.pull(w, active).vector

    def pull(self, w: Outputs, active: Bool[Array, ""]) -> Pulled:
        """The product J^T w, with what `status_of` needs to know about the model."""
        if self._restriction is not None:
            vector = product(product(self._restriction.images, w), self._restriction.basis)
            return Pulled(vector, model_responds=jnp.array(True))
        gradient = self._pullback(trees.unflatten(w, self.value), wanted=active)
        return Pulled(
            vector=trees.flatten(gradient.known.value) * self._scale,
            model_responds=gradient.model_responds | jnp.all(w == 0),  # Nothing responds to zero.
        )

    def resolves(self, size: Float[Array, ""]) -> Bool[Array, ""]:
        """Whether products of this size mean anything. Finite differences may be mostly error."""
        return jnp.array(True) if self._differences is None else self._differences.resolves(size)

    def status_of(self, result: Array, pulled: Pulled | None = None) -> Int[Array, ""]:
        """The status of a result that was computed from products, which are NaN on failure.

        A model behind `round` or `stop_gradient` drops out of every product, so the result is
        finite but wrong. Its status is `NO_GRADIENT`, unless the model really is constant.

        Args:
            result: What was computed.
            pulled: The product that the result rests on, if there is just one. By default the
                model is tried on a vector that involves every output.
        """
        finite = require(trees.all_finite(result), Status.GRADIENT_FAILED)
        status = first_failure(self.status, finite)
        if self._restriction is not None or self._fn.part == Part.SOLVER:
            return status
        if pulled is None:
            # An iteration's own vectors would not do. They are zero in each output that the model
            # gets exactly right, and those may be the only ones in which it responds.
            w = jnp.asarray(irregular_pattern(self.shape[0], self.dtype))
            pulled = self.pull(w, self.solved)
        believable = pulled.model_responds | self._fn.error.model_is_constant(self._evaluation)
        return first_failure(status, require(believable, Status.NO_GRADIENT))

    def num_products(self, requested: Int[Array, ""] | int) -> Int[Array, ""]:
        """How many products reached the model and the solver, when this many were requested.

        A restriction takes one for each of its directions, and is free to use after that.
        """
        count = requested if self._restriction is None else self._restriction.num_probed
        return jnp.asarray(count, jnp.int32)

    def num_solves(self, forward_products: Int[Array, ""] | int) -> Int[Array, ""]:
        """The solver calls, when this many products with J were requested. J^T takes none."""
        if not tasks.calls_solver(self._fn.error.oracle):
            return jnp.int32(0)
        solves = self.num_products(forward_products)
        if self._differences is not None:
            solves = self._differences.calibration_solves + 2 * solves
        return 1 + jnp.where(self.solved, solves, 0)

    def _push(self, v: Inputs, active: Bool[Array, ""]) -> Outputs:
        """J v from the model and the solver themselves: by their JVPs, or by differences."""
        if self._differences is not None:
            return self._differences(v, active)
        change = trees.unflatten(self._scale * v, self._x)
        error = only_if(active, self._fn.error)
        tangent = error.jvp(trees.nan_unless(self.solved, self._x), change, self._fn.output)
        return trees.flatten(tangent.value)

    def _outputs_after(
        self, changes: Changes, wanted: Bool[Array, " count"]
    ) -> Float[Array, "count outputs"]:
        """The output at x plus each change. The changes are in the units of `input_scale`."""

        def moved(change: Inputs) -> PyTree[Array]:
            if self._bounds is None:
                delta = trees.unflatten(self._scale * change, self._x)
                return integers.restore(trees.add(integers.as_floats(self._x), delta), self._x)
            return probing.move_within(self._x, self._scale * change, self._bounds)

        evaluations = self._fn.error.each(jax.vmap(moved)(changes), wanted & self.solved)
        return jax.vmap(lambda one: trees.flatten(self._fn.output(one)))(evaluations)

    def _calibrate_differences(self) -> Differences:
        room = None
        if self._bounds is not None:
            room = probing.room_around(self._x, self._bounds, self._scale)
        scaled_x = jnp.where(self._free, trees.flatten(self._x) / nonzero(self._scale), 0)
        if self._fn.part == Part.ERROR:  # Both outputs are rounded before they are subtracted.
            output_size = self._evaluation.target_norm + self._evaluation.error
        else:
            output_size = norm(self.value)
        return Differences(
            self._outputs_after,
            value=trees.flatten(self.value),
            x=trees.unflatten(scaled_x, self._x),
            free=self._free,
            room=room,
            noise=max(self._fn.error.oracle.noise, self._fn.error.model.noise),
            output_size=output_size,
        )

    def _restrict(self) -> _Restriction:
        """Probes each free entry if there are few enough, and otherwise the smoothest modes."""
        basis = smoothest_directions(self._x, self._fn.directions)
        axes = probing.first_axes(self._free, len(basis)).astype(basis.dtype)
        pins_some = ~self._free.all()
        basis = jnp.where(pins_some & (self._free.sum() <= len(basis)), axes, basis)
        moves = jnp.any((basis != 0) & self._free[None], axis=1)
        images = jnp.where(moves[:, None], self.for_each(self._push, basis, moves), 0)
        images = trees.nan_unless(self.resolves(norm(images)), images)
        return _Restriction(basis, images, num_probed=moves.sum(dtype=jnp.int32))
