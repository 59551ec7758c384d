"""Oracles made from other oracles."""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
from jaxtyping import Array, Float, PyTree

from ..core import trees
from ..core.arguments import check_count, check_type
from ..core.status import Solution, Status
from ..fields.resampling import resample
from . import tasks
from .calls import Pullback, checked_jvp, checked_solve, checked_vjp, entrywise
from .protocol import AbstractOracle, GridLayout, as_approximation, prepare
from .tasks import AbstractTask, AbstractWrapper

Field = Float[Array, " *shape"]


class Resampled(AbstractWrapper):
    """Runs a solver on its own grid, for inputs and outputs that lie on another.

    Each input is moved to the solver's grid with [`resample`][oracle_adv.resample], and the output
    is moved back. A finer solver gives accurate targets for a model on a coarse grid. A coarser one
    is cheap, and can lend its gradient to a fine one through
    [`BorrowedGradient`][oracle_adv.BorrowedGradient].

    Example:
        ```python
        oracle = oa.Resampled(oa.Darcy(num_points=17), num_points=9)
        print(oracle(jnp.ones((9, 9))).shape)  # -> (9, 9)
        ```

    Args:
        oracle: A built-in solver or a spectral equation, alone or inside a `Rollout` or a wrapper.
        num_points: The number of points on each axis of the inputs and the outputs.
    """

    oracle: AbstractOracle
    num_points: int = eqx.field(static=True)

    def __init__(self, oracle: AbstractOracle, num_points: int):
        check_type("oracle", oracle, AbstractOracle, "Burgers(256)")
        check_count("num_points", num_points)
        if tasks.grid_of(oracle) is None:
            raise TypeError(f"This {type(oracle).__name__} has no grid to resample from.")
        self.oracle = oracle
        self.num_points = num_points

    @property
    def grid(self) -> GridLayout:
        return self._inner_grid._replace(num_points=self.num_points)

    def solve(self, x: Field) -> Solution:
        return _map_value(self._outward, checked_solve(self.oracle, self._inward(x)))

    def solve_vjp(self, x: Field) -> tuple[Solution, Pullback]:
        inner_x, through_inward = jax.vjp(self._inward, x)
        solution, through_solve = checked_vjp(self.oracle, inner_x)
        value, through_outward = jax.vjp(self._outward, solution.value)
        pullback = jax.tree_util.Partial(_chain, through_outward, through_solve, through_inward)
        return Solution(value, solution.status), pullback

    def solve_jvp(self, x: Field, v: Field) -> tuple[Solution, Solution]:
        solution, tangent = checked_jvp(self.oracle, self._inward(x), self._inward(v))
        return _map_value(self._outward, solution), _map_value(self._outward, tangent)

    def advice(self, x: Field, status: Status) -> str:
        return self.oracle.advice(self._inward(x), status)

    def refined(self) -> AbstractOracle | None:
        refined = self.oracle.refined()
        if isinstance(refined, Resampled):  # Passing through the old grid would lose detail.
            refined = refined.oracle
        return None if refined is None else trees.replace(self, oracle=refined)

    def for_search(self, clean_model_input: Field) -> AbstractOracle:
        return super().for_search(self._inward(clean_model_input))

    @property
    def _inner_grid(self) -> GridLayout:
        grid = tasks.grid_of(self.oracle)
        assert grid is not None
        return grid

    def _inward(self, x: Field) -> Field:
        grid = self._inner_grid
        return resample(x, (grid.num_points,) * grid.num_dims, periodic=grid.periodic)

    def _outward(self, value: PyTree[Field]) -> PyTree[Field]:
        grid = self._inner_grid
        stride, remainder = divmod(grid.num_points, self.num_points)
        if grid.periodic and remainder == 0:  # The points are shared, so take the values there.
            return trees.take(value, (..., *[slice(None, None, stride)] * grid.num_dims))
        shape = (self.num_points,) * grid.num_dims
        return jax.tree.map(lambda field: resample(field, shape, periodic=grid.periodic), value)


@prepare.register
def _prepare_resampled(wrapper: Resampled, xs: PyTree[Array]) -> AbstractOracle:
    inner_x = jax.eval_shape(lambda x: wrapper._inward(x), trees.like_sample(xs))
    return wrapper.map_inner(lambda oracle: prepare(oracle, trees.like_batch(inner_x)))


class BorrowedGradient(AbstractWrapper):
    """Takes values from one oracle, and derivatives from a cheaper one.

    Use it when the solver that you trust has no adjoint, or a slow one, and you have a
    differentiable approximation of it. Errors and labels stay those of `oracle`, and only the
    direction of an attack's search is approximate. Local metrics such as
    [`jacobian_error`][oracle_adv.jacobian_error] use the lender's Jacobian, and say so in their
    field `gradient`.

    Example:
        ```python
        trusted = oa.ExternalOracle(lambda x: x**2 + 0.125 * x**3)
        oracle = oa.BorrowedGradient(trusted, lender=oa.FunctionOracle(jnp.square))
        y, pullback = oracle.vjp(jnp.array([2.0]))
        print(y, pullback(jnp.ones(1)))  # -> [5.] [4.]
        ```

    Args:
        oracle: The trusted solver. It needs no derivatives.
        lender: An oracle with a VJP and the same shapes of input and output, such as a
            [`Resampled`][oracle_adv.Resampled] solver on a coarse grid. A spectral equation in it
            may have a grid that does not resolve the solution.
    """

    oracle: AbstractOracle
    lender: AbstractOracle

    def __init__(self, oracle: AbstractOracle, lender: AbstractOracle):
        check_type("oracle", oracle, AbstractOracle, "FunctionOracle(function)")
        check_type("lender", lender, AbstractOracle, "FunctionOracle(function)")
        if not lender.has_vjp:
            raise ValueError("`lender` has no VJP to lend.")
        self.oracle = oracle
        self.lender = as_approximation(lender)

    def map_inner(self, transform: Callable[[AbstractOracle], AbstractOracle]) -> Self:
        return trees.replace(self, oracle=transform(self.oracle), lender=transform(self.lender))

    @property
    def has_vjp(self) -> bool:
        return True

    @property
    def has_jvp(self) -> bool:
        return self.lender.has_jvp

    @property
    def exact_derivatives(self) -> bool:
        return False

    def solve_vjp(self, x: PyTree[Array]) -> tuple[Solution, Pullback]:
        solution = self.solve(x)
        lent, pullback = checked_vjp(self.lender, x)
        if trees.shapes(lent.value) != trees.shapes(solution.value):
            raise ValueError(
                f"`lender` returns shape {trees.shapes(lent.value)}, but `oracle` returns "
                f"{trees.shapes(solution.value)}."
            )
        return solution, entrywise(pullback)

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
        _, tangent = checked_jvp(self.lender, x, v)
        return self.solve(x), tangent

    # A lender that is a plain function cannot leave out a part of a task, so both stay whole.

    def inputs_only(self) -> AbstractOracle:
        if tasks.model_reads_input(self.lender) and not tasks.model_reads_input(self.oracle):
            return AbstractTask.inputs_only(self)
        return super().inputs_only()

    def detach_target(self) -> AbstractOracle:
        if tasks.model_reads_input(self.lender):
            return AbstractTask.detach_target(self)
        return super().detach_target()


class WithoutDerivatives(AbstractWrapper):
    """An oracle whose derivatives are not to be used, so that differences stand in for them."""

    oracle: AbstractOracle

    def __init__(self, oracle: AbstractOracle):
        self.oracle = oracle

    @property
    def has_vjp(self) -> bool:
        return False

    @property
    def has_jvp(self) -> bool:
        return False


class _Noisy(AbstractWrapper):
    oracle: AbstractOracle
    _noise: float = eqx.field(static=True)

    def __init__(self, oracle: AbstractOracle, noise: float):
        self.oracle = oracle
        self._noise = noise

    @property
    def noise(self) -> float:
        return self._noise


def with_noise(oracle: AbstractOracle, noise: float) -> AbstractOracle:
    """The oracle with at least this `noise`. One that declares as much is returned as it is."""
    return _Noisy(oracle, noise) if noise > oracle.noise else oracle


def _map_value(fn: Callable, solution: Solution) -> Solution:
    return Solution(fn(solution.value), solution.status)


def _chain(last: Callable, middle: Pullback, first: Callable, w: PyTree[Array]) -> Solution:
    """Pulls w back through three functions, of which the outer two come from `jax.vjp`."""
    (inner_w,) = last(w)
    gradient = middle(inner_w)
    (value,) = first(gradient.value)
    return Solution(value, gradient.status)
