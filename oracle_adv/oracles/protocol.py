"""The oracle protocol: what the author of a solver must know."""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from ..core import trees
from ..core.status import Solution, Status
from .autodiff import call_through_protocol
from .calls import Pullback, checked_jvp, checked_solve, checked_vjp, conform


class AbstractOracle(eqx.Module):
    """A trusted solver G, from one input to one output, in physical units.

    Most solvers need no subclass: see [`FunctionOracle`][oracle_adv.FunctionOracle] and
    [`ExternalOracle`][oracle_adv.ExternalOracle]. For full control, implement `solve` and declare
    `has_vjp` and `has_jvp`. Where one of those is true, implement `solve_vjp` or `solve_jvp` too.
    JAX never differentiates these methods, so they may call out to NumPy through
    `jax.pure_callback`. They must work under `jax.jit` and `jax.vmap`, and report a failure as a
    status.

    `noise`, `advice`, `refined` and `split` have defaults that you may replace. Calling the
    oracle, `vjp`, `jvp` and `explain` are for its users, and follow from the rest.

    Example:
        ```python
        class SquareRoot(oa.AbstractOracle):
            has_vjp = False
            has_jvp = False

            def solve(self, x):
                return oa.Solution(jnp.sqrt(x), status=jnp.all(x >= 0))


        print(SquareRoot()(jnp.array([4.0, 9.0])))  # -> [2. 3.]
        ```

    Attributes:
        has_vjp: Whether `solve_vjp` exists. It gives the vector-Jacobian product J^T w, which an
            adjoint solver computes. Here J is the Jacobian of G.
        has_jvp: Whether `solve_jvp` exists. It gives the Jacobian-vector product J v, which a
            tangent solver computes.
    """

    has_vjp: eqx.AbstractVar[bool]
    has_jvp: eqx.AbstractVar[bool]

    @abc.abstractmethod
    def solve(self, x: PyTree[Array]) -> Solution:
        """G(x), with its status."""

    def solve_vjp(self, x: PyTree[Array]) -> tuple[Solution, Pullback]:
        """G(x), and a function from a cotangent w to J^T w, which has a status of its own.

        The function must be a pytree, such as a `jax.tree_util.Partial`, and may be called many
        times.
        """
        raise NotImplementedError(f"This {type(self).__name__} has no VJP.")

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
        """G(x) and J v, each with its status."""
        raise NotImplementedError(f"This {type(self).__name__} has no JVP.")

    @property
    def noise(self) -> float:
        """The relative noise of G beyond rounding. It sets the steps of finite differences."""
        return 0.0

    def advice(self, x: PyTree[Array], status: Status) -> str:
        """What a user can do about a solve of this concrete input that failed with this status."""
        return ""

    def refined(self) -> AbstractOracle | None:
        """A more accurate solver with this one's shapes, for `verify`. By default there is none."""
        return None

    def split(self, x: PyTree[Array], value: PyTree[Array]) -> tuple[PyTree, PyTree]:
        """What the model reads and what it should predict. By default these are x and G(x)."""
        return x, value

    def __call__(self, x: PyTree[Array]) -> PyTree[Array]:
        """G(x), or NaN on failure. It composes with `jit` and `vmap`, and `grad` if `has_vjp`."""
        return call_through_protocol(*prepare_for_one(self, x))

    def vjp(self, x: PyTree[Array]) -> tuple[PyTree[Array], Callable[[PyTree], PyTree]]:
        """G(x), and a function that maps w to J^T w, shaped like x. Both are NaN on failure."""
        solution, pullback = checked_vjp(*prepare_for_one(self, x))
        return solution.value, jax.tree_util.Partial(_value_of, pullback)

    def jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[PyTree[Array], PyTree[Array]]:
        """G(x) and J v. Both are NaN on failure."""
        oracle, x = prepare_for_one(self, x)
        solution, tangent = checked_jvp(oracle, x, conform(v, x, "tangent"))
        return solution.value, tangent.value

    def explain(self, x: PyTree[Array]) -> str:
        """Solves one concrete input, and says in words how that went."""
        oracle, x = prepare_for_one(self, x)
        with jax.debug_nans(False):
            status = Status(int(checked_solve(oracle, x).status))
        return f"{status.name}. {self.advice(x, status)}".strip()


class AbstractTimeOracle(AbstractOracle):
    """The base class for a solver that advances a state in time, so that it can be applied again.

    Give `time` and `over` beside the members of [`AbstractOracle`][oracle_adv.AbstractOracle]. A
    [`Rollout`][oracle_adv.Rollout] uses `over` to step from one frame to the next.
    [`Burgers`][oracle_adv.Burgers], [`NavierStokes`][oracle_adv.NavierStokes] and every
    [`AbstractSpectralPDE`][oracle_adv.AbstractSpectralPDE] are of this kind.

    Attributes:
        time: How far one solve advances.
    """

    time: eqx.AbstractVar[float]

    @abc.abstractmethod
    def over(self, interval: float) -> Self:
        """The same oracle, advancing by `interval` instead."""


class GridLayout(NamedTuple):
    """The grid on the last axes of an oracle's inputs and outputs."""

    num_dims: int
    num_points: int
    periodic: bool


class AbstractGridOracle(AbstractOracle):
    """An oracle whose fields lie on a regular grid, so that they can be resampled."""

    @property
    @abc.abstractmethod
    def grid(self) -> GridLayout:
        """The layout of that grid."""

    def as_approximation(self) -> Self:
        """The same solver for values that are never labels, so that its grid may be too coarse."""
        return self


def as_approximation(oracle: AbstractOracle) -> AbstractOracle:
    """The oracle, in which every solver on a grid accepts that the grid is too coarse."""

    def has_grid(part: object) -> bool:
        return isinstance(part, AbstractGridOracle)

    def relax(part: PyTree) -> PyTree:
        return part.as_approximation() if has_grid(part) else part

    return jax.tree.map(relax, oracle, is_leaf=has_grid)


@functools.singledispatch
def prepare(oracle: AbstractOracle, xs: PyTree[Array]) -> AbstractOracle:
    """The oracle as it is right now, made ready for one batch. Every entry point calls this.

    A kind of oracle registers what it needs: a `FunctionOracle` traces its function, a wrapper
    prepares what it wraps, and an `ExternalOracle` that was not told the shape of its output solves
    a first sample. The result serves only for inputs of this shape, and never reaches the user.

    Args:
        oracle: The solver.
        xs: The batch, whose leaves may also be tracers or `jax.ShapeDtypeStruct`s.
    """
    return oracle


def prepare_for_one(oracle: AbstractOracle, x: PyTree) -> tuple[AbstractOracle, PyTree[Array]]:
    """The prepared oracle and the converted input, for a direct call."""
    with jax.ensure_compile_time_eval():  # An input that `jit` closes over stays concrete.
        x = trees.as_floats(x, "x")
    if trees.is_traced(x):
        return prepare(oracle, trees.like_batch(x)), x
    return prepare(oracle, jax.tree.map(lambda leaf: np.asarray(leaf)[None], x)), x


def check_input_shape(oracle: AbstractOracle, x: PyTree[Array], shape: tuple[int, ...]) -> None:
    """Raises unless x is one field on the oracle's grid."""
    if trees.shapes(x) != shape:
        raise ValueError(
            f"This {type(oracle).__name__} takes one input of shape {shape}, but got "
            f"{trees.shapes(x)}. Check `num_points`, and the batch axis: `xs` needs one, while a "
            "direct call takes a single sample."
        )


def _value_of(pullback: Pullback, w: PyTree[Array]) -> PyTree[Array]:
    return pullback(w).value
