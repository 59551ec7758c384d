"""The oracle protocol."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from ..core import trees
from ..core.status import Solution, Status, first_failure
from ..execution.chunks import finite_sample
from .calls import (
    Pullback,
    call_by_protocol,
    call_directly,
    call_in_both_modes,
    checked_jvp,
    checked_solve,
    checked_vjp,
    conform,
    input_status,
)


class GridLayout(NamedTuple):
    """The grid on the last axes of a built-in oracle's inputs and outputs."""

    num_dims: int
    num_points: int
    periodic: bool


class AbstractOracle(eqx.Module):
    """A trusted solver G, from one input to one output, in physical units.

    Implement `solve` and declare `has_vjp` and `has_jvp`. Where one is true, implement
    `solve_vjp` or `solve_jvp` too. JAX never differentiates these methods, so they may call out
    to NumPy. They must work under `jax.jit` and `jax.vmap`, and report failure as a status.

    Drivers pass NaN as the input for padding and for samples that have finished. A costly solver
    should return at once for those; what it returns is ignored.

    Attributes:
        has_vjp: Whether `solve_vjp` exists.
        has_jvp: Whether `solve_jvp` exists.
    """

    has_vjp: eqx.AbstractVar[bool]
    has_jvp: eqx.AbstractVar[bool]

    @abc.abstractmethod
    def solve(self, x: PyTree[Array]) -> Solution:
        """G(x), with its status."""

    def solve_vjp(self, x: PyTree[Array]) -> tuple[Solution, Pullback]:
        """G(x), and a function from a cotangent w to J^T w with a status of its own.

        The function must be a pytree, such as a `jax.tree_util.Partial`, and may be called many
        times.
        """
        raise NotImplementedError(f"This {type(self).__name__} has no VJP.")

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
        """G(x) and J v, each with its status."""
        raise NotImplementedError(f"This {type(self).__name__} has no JVP.")

    @property
    def noise(self) -> float:
        """The relative noise of G beyond rounding. It sets finite-difference steps."""
        return 0.0

    @property
    def calls_solver(self) -> bool:
        """Whether a solve counts in `num_solves`."""
        return True

    @property
    def exact_derivatives(self) -> bool:
        """Whether the VJP and JVP are this oracle's own."""
        return True

    @property
    def detaches(self) -> bool:
        """Whether the derivatives leave out some outputs on purpose."""
        return False

    @property
    def grid(self) -> GridLayout | None:
        """The grid of its fields, for resampling. `None` if it has none."""
        return None

    @property
    def approximates(self) -> bool:
        """Whether an attack searches with `for_search`, and solves this only for its result."""
        return False

    def prepare(self, xs: PyTree[Array]) -> int:
        """Sees a driver's batch before any solve. Returns the fewest samples to solve at once."""
        return 1

    def split(self, x: PyTree[Array], value: PyTree[Array]) -> tuple[PyTree, PyTree]:
        """The model's input and its target, from one solve. By default, `x` and `G(x)`."""
        return x, value

    def inputs_only(self) -> "AbstractOracle":
        """An oracle that does only the work that the model's input needs, and has no target."""
        return NoSolve()

    def detach_target(self) -> "AbstractOracle":
        """This oracle, with no derivative through the target."""
        return _Detached(self)

    def for_search(self, clean_model_input: PyTree[Array]) -> "AbstractOracle":
        """What an attack searches with, if this oracle `approximates`."""
        return self

    def finer(self) -> "AbstractOracle | None":
        """The same problem on a grid twice as fine, with smaller steps. `None` if there is none."""
        return None

    def refined(self) -> "AbstractOracle | None":
        """A more accurate solver with this one's shapes, for `verify`. `None` if there is none."""
        from .wrappers import Resampled  # It builds on this module.

        finer, grid = self.finer(), self.grid
        return None if finer is None or grid is None else Resampled(finer, grid.num_points)

    def advice(self, x: PyTree[Array], status: Status) -> str:
        """What a user can do about a failed solve of a concrete input."""
        return ""

    def explain(self, x: PyTree[Array]) -> str:
        """Solves one concrete input, and says in words how that went."""
        x = self.accept(x)
        status = Status(int(checked_solve(self, x).status))
        return f"{status.name}. {self.advice(x, status)}".strip()

    def accept(self, x: PyTree) -> PyTree[Array]:
        """Converts one input of a direct call, and prepares for it."""
        batch = None if trees.is_traced(x) else jax.tree.map(lambda a: np.asarray(a)[None], x)
        x = trees.as_floats(x, "x")
        if batch is not None:
            self.prepare(jax.tree.map(lambda a, like: a.astype(like.dtype), batch, x))
        return x

    def __call__(self, x: PyTree[Array]) -> PyTree[Array]:
        """G(x), or NaN on failure. Composes with `jit` and `vmap`, and `grad` if `has_vjp`."""
        return _call(self, self.accept(x))

    def vjp(self, x: PyTree[Array]) -> tuple[PyTree[Array], Callable[[PyTree], PyTree]]:
        """G(x), and a pullback that maps w to J^T w, shaped like `x`. NaN on failure."""
        solution, pullback = checked_vjp(self, self.accept(x))
        return solution.value, jax.tree_util.Partial(_value_of, pullback)

    def jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[PyTree[Array], PyTree[Array]]:
        """G(x) and J v. NaN on failure."""
        x = self.accept(x)
        solution, tangent = checked_jvp(self, x, conform(v, x, "tangent"))
        return solution.value, tangent.value


class AbstractJaxOracle(AbstractOracle):
    """An oracle that JAX can differentiate. Implement `evaluate`; the protocol follows from it.

    `jax.grad` of a call also reaches the oracle's own parameters, such as a viscosity.

    Attributes:
        skips_nan: Whether `evaluate` returns at once for NaN. If not, it never sees NaN, on which
            a solver may raise or spin: it gets another input of the same batch instead.
    """

    skips_nan: ClassVar[bool] = False

    @abc.abstractmethod
    def evaluate(self, x: PyTree[Array], *, forward_mode: bool) -> Solution:
        """G(x), written for `jax.jvp` if `forward_mode` and for `jax.vjp` otherwise."""

    def solve(self, x: PyTree[Array]) -> Solution:
        return Solution(*self._pair(x, False))

    def solve_vjp(self, x: PyTree[Array]) -> tuple[Solution, Pullback]:
        value, pullback, status = jax.vjp(lambda x: self._pair(x, False), x, has_aux=True)
        return Solution(value, status), jax.tree_util.Partial(_jax_pullback, pullback)

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
        value, tangent, status = jax.jvp(lambda x: self._pair(x, True), (x,), (v,), has_aux=True)
        return Solution(value, status), Solution(tangent)

    def _pair(self, x: PyTree[Array], forward_mode: bool) -> tuple[PyTree[Array], Int[Array, ""]]:
        run = lambda x: self.evaluate(x, forward_mode=forward_mode)
        if self.skips_nan:
            solution = run(x)
            return solution.value, solution.status
        status, stand_in = input_status(x), finite_sample(jax.lax.stop_gradient(x))
        x = trees.where(status == 0, x, stand_in)
        if self.calls_solver:  # With no finite input at all, do not call it.
            traced = eqx.filter_closure_convert(run, x)
            blank = lambda x: jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: traced(x)))
            solution = jax.lax.cond(trees.all_finite(stand_in), lambda x: traced(x), blank, x)
        else:
            solution = run(x)
        return solution.value, first_failure(status, solution.status)


class AbstractTimeOracle(AbstractOracle):
    """An oracle that advances a state in time, so that its output can be its next input.

    Attributes:
        time: How far one solve advances.
    """

    time: eqx.AbstractVar[float]

    @abc.abstractmethod
    def over(self, interval: float) -> Self:
        """The same oracle, advancing by `interval` instead."""


class NoSolve(AbstractJaxOracle):
    """Hands the input straight to the model, and gives no target."""

    has_vjp: ClassVar[bool] = True
    has_jvp: ClassVar[bool] = True
    skips_nan: ClassVar[bool] = True

    @property
    def calls_solver(self) -> bool:
        return False

    def evaluate(self, x: PyTree[Array], *, forward_mode: bool) -> Solution:
        return Solution(None)


class _Detached(AbstractJaxOracle):
    oracle: AbstractOracle
    detaches: ClassVar[bool] = True  # pyright: ignore
    has_vjp: ClassVar[bool] = True
    has_jvp: ClassVar[bool] = True
    skips_nan: ClassVar[bool] = True

    def evaluate(self, x: PyTree[Array], *, forward_mode: bool) -> Solution:
        return self.oracle.solve(jax.lax.stop_gradient(x))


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


def _jax_pullback(pullback: Callable, w: PyTree[Array]) -> Solution:
    (gradient,) = pullback(w)
    return Solution(gradient)


def _call(oracle: AbstractOracle, x: PyTree[Array]) -> PyTree[Array]:
    if isinstance(oracle, AbstractJaxOracle) and oracle.has_vjp:
        return call_directly(oracle, x)
    if oracle.has_vjp and oracle.has_jvp:
        return call_in_both_modes(x, oracle=oracle)
    return call_by_protocol(x, oracle)
