"""Oracles made from other oracles."""

from collections.abc import Callable

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from ..core import trees
from ..core.arguments import check_count, check_type
from ..core.status import Solution, Status
from ..fields.resampling import resample
from .calls import Pullback, checked_jvp, checked_solve, checked_vjp
from .protocol import AbstractOracle


class _AbstractWrapper(AbstractOracle):
    """Has the same task as the oracle inside it."""

    oracle: eqx.AbstractVar[AbstractOracle]

    @property
    def noise(self) -> float:
        return self.oracle.noise

    @property
    def calls_solver(self) -> bool:
        return self.oracle.calls_solver

    @property
    def detaches(self) -> bool:
        return self.oracle.detaches

    def split(self, x: PyTree[Array], value: PyTree[Array]) -> tuple[PyTree, PyTree]:
        return self.oracle.split(x, value)


class Resampled(_AbstractWrapper):
    """Solves on a built-in oracle's grid, for inputs and outputs on another.

    A coarse oracle made this way can lend its gradient to a fine one.

    Args:
        oracle: One that has a `grid`.
        num_points: Points on each axis of the inputs and outputs.
    """

    oracle: AbstractOracle
    num_points: int = eqx.field(static=True)

    def __init__(self, oracle: AbstractOracle, num_points: int):
        check_type("oracle", oracle, AbstractOracle, "Burgers(256)")
        check_count("num_points", num_points)
        self.oracle, self.num_points = oracle, num_points
        if self.oracle.grid is None:
            raise TypeError(f"This {type(self.oracle).__name__} has no grid to resample from.")

    @property
    def has_vjp(self) -> bool:
        return self.oracle.has_vjp

    @property
    def has_jvp(self) -> bool:
        return self.oracle.has_jvp

    def inputs_only(self) -> AbstractOracle:
        return self._rewrap(self.oracle.inputs_only())

    def detach_target(self) -> AbstractOracle:
        inner = self.oracle.detach_target()
        return self._rewrap(inner) if inner.grid else super().detach_target()

    def _rewrap(self, inner: AbstractOracle) -> AbstractOracle:
        return Resampled(inner, self.num_points) if inner.grid else inner

    def _inward(self, x: Array) -> Array:
        grid = self.oracle.grid
        assert grid is not None
        return resample(x, (grid.num_points,) * grid.num_dims, periodic=grid.periodic)

    def _outward(self, value: PyTree[Array]) -> PyTree[Array]:
        grid = self.oracle.grid
        assert grid is not None
        shape = (self.num_points,) * grid.num_dims
        stride, rest = divmod(grid.num_points, self.num_points)
        if grid.periodic and not rest:  # The points are shared: take the values as they are.
            return trees.take(value, (..., *[slice(None, None, stride)] * grid.num_dims))
        return jax.tree.map(lambda a: resample(a, shape, periodic=grid.periodic), value)

    def solve(self, x: Array) -> Solution:
        return _mapped(self._outward, checked_solve(self.oracle, self._inward(x)))

    def solve_vjp(self, x: Array) -> tuple[Solution, Pullback]:
        inner, through_inward = jax.vjp(self._inward, x)
        solution, through_solve = checked_vjp(self.oracle, inner)
        value, through_outward = jax.vjp(self._outward, solution.value)
        pullback = jax.tree_util.Partial(_chain, through_outward, through_solve, through_inward)
        return Solution(value, solution.status), pullback

    def solve_jvp(self, x: Array, v: Array) -> tuple[Solution, Solution]:
        solution, tangent = checked_jvp(self.oracle, self._inward(x), self._inward(v))
        return _mapped(self._outward, solution), _mapped(self._outward, tangent)

    def advice(self, x: Array, status: Status) -> str:
        return self.oracle.advice(self._inward(x), status)


class BorrowedGradient(_AbstractWrapper):
    """Takes values from one oracle, and derivatives from a cheaper one.

    Errors and labels stay those of `oracle`. Only the direction of the search is approximate.

    Args:
        oracle: The trusted solver. It needs no derivatives.
        lender: One with the same input and output shapes and a VJP, such as a `Resampled` one.
    """

    oracle: AbstractOracle
    lender: AbstractOracle

    def __init__(self, oracle: AbstractOracle, lender: AbstractOracle):
        self.oracle, self.lender = oracle, lender
        for name in ("oracle", "lender"):
            check_type(name, getattr(self, name), AbstractOracle, "FunctionOracle(function)")
        if not self.lender.has_vjp:
            raise ValueError("`lender` has no VJP to lend.")

    @property
    def has_vjp(self) -> bool:
        return True

    @property
    def has_jvp(self) -> bool:
        return self.lender.has_jvp

    @property
    def exact_derivatives(self) -> bool:
        return False

    def inputs_only(self) -> AbstractOracle:
        inner = self.oracle.inputs_only()
        return BorrowedGradient(inner, self.lender.inputs_only()) if inner.calls_solver else inner

    def detach_target(self) -> AbstractOracle:
        if not self.oracle.inputs_only().calls_solver:
            return self.oracle.detach_target()
        return BorrowedGradient(self.oracle, self.lender.detach_target())

    def prepare(self, xs: PyTree[Array]) -> int:
        return max(self.oracle.prepare(xs), self.lender.prepare(xs))

    def refined(self) -> AbstractOracle | None:
        return self.oracle.refined()

    def solve(self, x: PyTree[Array]) -> Solution:
        return self.oracle.solve(x)

    def solve_vjp(self, x: PyTree[Array]) -> tuple[Solution, Pullback]:
        solution, (lent, pullback) = self.solve(x), checked_vjp(self.lender, x)
        if trees.shapes(lent.value) != trees.shapes(solution.value):
            raise ValueError(
                f"`lender` returns shape {trees.shapes(lent.value)}, but `oracle` returns "
                f"{trees.shapes(solution.value)}."
            )
        return solution, pullback

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
        return self.solve(x), checked_jvp(self.lender, x, v)[1]

    def advice(self, x: PyTree[Array], status: Status) -> str:
        return self.oracle.advice(x, status)


def _mapped(fn: Callable, solution: Solution) -> Solution:
    return Solution(fn(solution.value), solution.status)


def _chain(last: Callable, middle: Pullback, first: Callable, w: PyTree[Array]) -> Solution:
    return _mapped(lambda v: first(v)[0], middle(*last(w)))
