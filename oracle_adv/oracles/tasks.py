"""Tasks, in which the solver makes the model's input too, and wrappers, which pass them on.

Usually the model reads x and should predict G(x). In a `Rollout` it reads frames that the solver
made. An attack can then save work in ways that only the task knows. The functions here ask any
oracle such questions, and answer for those that are no task.
"""

import abc
from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from ..core import integers, trees
from ..core.status import Solution, Status
from .calls import Pullback
from .memory import SolveMemory
from .protocol import AbstractGridOracle, AbstractOracle, GridLayout, prepare


class AbstractExternalOracle(AbstractOracle):
    """What the folders above `external/` know of an `ExternalOracle`."""

    @property
    @abc.abstractmethod
    def memory(self) -> SolveMemory | None:
        """What remembers its solves. A model's are not remembered."""

    @property
    @abc.abstractmethod
    def output_mask(self) -> PyTree | None:
        """True for the entries of its output that count, or `None` if all do."""

    @abc.abstractmethod
    def with_output_mask(self, mask: PyTree) -> Self:
        """The same solver, which may leave out the entries where the mask is False."""

    @abc.abstractmethod
    def hold_states(self, count: int) -> None:
        """Has it keep the states of so many solves in a row, until they are differentiated."""


class AbstractTask(AbstractOracle):
    """The base class for an oracle whose solve gives the model's input as well as its target.

    Usually the model reads x and should predict G(x). In a task it reads something that the solver
    makes from x. A [`Rollout`][oracle_adv.Rollout] is one: x is an initial state, the model reads
    the first frames of the solution, and the target is a later frame. Attacks still change x, so
    every pair that the model sees is one that the solver can make.

    Implement `split` beside the methods of [`AbstractOracle`][oracle_adv.AbstractOracle]. The other
    members have defaults that are always right, and that you can replace to save work.

    Example:
        ```python
        class TwoSteps(oa.AbstractTask):
            has_vjp = False
            has_jvp = False

            def solve(self, x):
                return oa.Solution((x / 2, x / 4))

            def split(self, x, value):
                first, second = value
                return first, second  # The model reads the first state, and predicts the second.


        pairs = oa.label(TwoSteps(), np.array([[8.0]]))
        print(pairs.model_inputs, pairs.labels)  # -> [[4.]] [[2.]]
        ```
    """

    @abc.abstractmethod
    def split(self, x: PyTree[Array], value: PyTree[Array]) -> tuple[PyTree, PyTree]:
        """What the model reads and what it should predict, from x and the value of its solve."""

    def inputs_only(self) -> AbstractOracle:
        """An oracle that does only the work that the model's input needs, and has no target."""
        return _WithoutTarget(self)

    def detach_target(self) -> AbstractOracle:
        """This oracle, with no derivative through the target."""
        return _WithConstantTarget(self)

    def for_search(self, clean_model_input: PyTree[Array]) -> AbstractOracle:
        """The cheaper oracle that an attack searches with, if this one `approximates`."""
        return self

    @property
    def approximates(self) -> bool:
        """Whether an attack searches with `for_search`, and solves this only for its result."""
        return False

    @property
    def calls_solver(self) -> bool:
        """Whether a solve counts in `num_solves`."""
        return True

    @property
    def calls_per_solve(self) -> int:
        """The calls of a user's function that one solve makes. A solve inside JAX is one."""
        return 1

    @property
    def output_mask(self) -> PyTree | None:
        """True for the entries of its target that count, or `None` if its solver has no mask."""
        return None

    def with_output_mask(self, mask: PyTree) -> AbstractOracle:
        """This oracle, whose external solver may leave out the target's entries that are False."""
        return self

    @property
    def detaches(self) -> bool:
        """Whether its derivatives leave out some outputs on purpose."""
        return False

    @property
    def exact_derivatives(self) -> bool:
        """Whether its derivatives are its own, and not borrowed from another solver."""
        return True

    @property
    def grid(self) -> GridLayout | None:
        """The regular grid that its fields lie on, if there is one."""
        return None


def model_reads_input(oracle: AbstractOracle) -> bool:
    """Whether the model reads x itself, which is so unless the oracle has a `split` of its own."""
    if isinstance(oracle, AbstractWrapper):
        return model_reads_input(oracle.oracle)
    return type(oracle).split is AbstractOracle.split or isinstance(oracle, NoSolve)


def inputs_only(oracle: AbstractOracle) -> AbstractOracle:
    """`AbstractTask.inputs_only`, for any oracle."""
    if model_reads_input(oracle):
        return NoSolve()
    return oracle.inputs_only() if isinstance(oracle, AbstractTask) else _WithoutTarget(oracle)


def detach_target(oracle: AbstractOracle) -> AbstractOracle:
    """`AbstractTask.detach_target`, for any oracle."""
    if model_reads_input(oracle):
        return _Constant(oracle)
    if isinstance(oracle, AbstractTask):
        return oracle.detach_target()
    return _WithConstantTarget(oracle)


def for_search(oracle: AbstractOracle, clean_model_input: PyTree[Array]) -> AbstractOracle:
    """`AbstractTask.for_search`, for any oracle."""
    if isinstance(oracle, AbstractTask) and oracle.approximates:
        return oracle.for_search(clean_model_input)
    return oracle


def approximates(oracle: AbstractOracle) -> bool:
    """`AbstractTask.approximates`, for any oracle."""
    return isinstance(oracle, AbstractTask) and oracle.approximates


def calls_solver(oracle: AbstractOracle) -> bool:
    """`AbstractTask.calls_solver`, for any oracle."""
    return not isinstance(oracle, AbstractTask) or oracle.calls_solver


def calls_per_solve(oracle: AbstractOracle) -> int:
    """`AbstractTask.calls_per_solve`, for any oracle."""
    return oracle.calls_per_solve if isinstance(oracle, AbstractTask) else 1


def output_mask_of(oracle: AbstractOracle) -> PyTree | None:
    """`AbstractTask.output_mask`, for any oracle."""
    return oracle.output_mask if isinstance(oracle, AbstractTask | AbstractExternalOracle) else None


def with_output_mask(oracle: AbstractOracle, mask: PyTree | None) -> AbstractOracle:
    """`AbstractTask.with_output_mask`, for any oracle. A mask of `None` changes nothing."""
    if mask is not None and isinstance(oracle, AbstractTask | AbstractExternalOracle):
        return oracle.with_output_mask(mask)
    return oracle


def detaches(oracle: AbstractOracle) -> bool:
    """`AbstractTask.detaches`, for any oracle."""
    return isinstance(oracle, AbstractTask) and oracle.detaches


def exact_derivatives(oracle: AbstractOracle) -> bool:
    """`AbstractTask.exact_derivatives`, for any oracle."""
    return not isinstance(oracle, AbstractTask) or oracle.exact_derivatives


def grid_of(oracle: AbstractOracle | None) -> GridLayout | None:
    """The regular grid of an oracle's fields, if it has one."""
    return oracle.grid if isinstance(oracle, AbstractTask | AbstractGridOracle) else None


def grid_axes(oracle: AbstractOracle | None) -> int:
    """How many of the last axes of an oracle's fields are known to be a grid."""
    grid = grid_of(oracle)
    return 0 if grid is None else grid.num_dims


class AbstractWrapper(AbstractTask):
    """An oracle around another, which it equals in every respect that it does not override.

    All forwarding is written here, so that no wrapper can forget a member.

    Attributes:
        oracle: The one inside.
    """

    oracle: eqx.AbstractVar[AbstractOracle]

    def map_inner(self, transform: Callable[[AbstractOracle], AbstractOracle]) -> Self:
        """The same wrapper around the transformed oracle."""
        return trees.replace(self, oracle=transform(self.oracle))

    @property
    def has_vjp(self) -> bool:
        return self.oracle.has_vjp

    @property
    def has_jvp(self) -> bool:
        return self.oracle.has_jvp

    def solve(self, x: PyTree[Array]) -> Solution:
        return self.oracle.solve(x)

    def solve_vjp(self, x: PyTree[Array]) -> tuple[Solution, Pullback]:
        return self.oracle.solve_vjp(x)

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
        return self.oracle.solve_jvp(x, v)

    @property
    def noise(self) -> float:
        return self.oracle.noise

    def advice(self, x: PyTree[Array], status: Status) -> str:
        return self.oracle.advice(x, status)

    def refined(self) -> AbstractOracle | None:
        return self.oracle.refined()

    def split(self, x: PyTree[Array], value: PyTree[Array]) -> tuple[PyTree, PyTree]:
        return self.oracle.split(x, value)

    def inputs_only(self) -> AbstractOracle:
        return NoSolve() if model_reads_input(self) else self.map_inner(inputs_only)

    def detach_target(self) -> AbstractOracle:
        return self.map_inner(detach_target)

    def for_search(self, clean_model_input: PyTree[Array]) -> AbstractOracle:
        return self.map_inner(lambda oracle: for_search(oracle, clean_model_input))

    @property
    def approximates(self) -> bool:
        return approximates(self.oracle)

    @property
    def calls_solver(self) -> bool:
        return calls_solver(self.oracle)

    @property
    def calls_per_solve(self) -> int:
        return calls_per_solve(self.oracle)

    @property
    def output_mask(self) -> PyTree | None:
        return output_mask_of(self.oracle)

    def with_output_mask(self, mask: PyTree) -> AbstractOracle:
        return self.map_inner(lambda oracle: with_output_mask(oracle, mask))

    @property
    def detaches(self) -> bool:
        return detaches(self.oracle)

    @property
    def exact_derivatives(self) -> bool:
        return exact_derivatives(self.oracle)

    @property
    def grid(self) -> GridLayout | None:
        return grid_of(self.oracle)


@prepare.register
def _prepare_wrapper(wrapper: AbstractWrapper, xs: PyTree[Array]) -> AbstractOracle:
    return wrapper.map_inner(lambda oracle: prepare(oracle, xs))


class NoSolve(AbstractTask):
    """Hands the input straight to the model, and gives no target."""

    has_vjp: ClassVar[bool] = True
    has_jvp: ClassVar[bool] = True

    @property
    def calls_solver(self) -> bool:
        return False

    def solve(self, x: PyTree[Array]) -> Solution:
        return Solution(None)

    def solve_vjp(self, x: PyTree[Array]) -> tuple[Solution, Pullback]:
        return Solution(None), zero_pullback(x)

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
        return Solution(None), Solution(None)

    def split(self, x: PyTree[Array], value: None) -> tuple[PyTree, None]:
        return x, None


class _Constant(AbstractWrapper):
    """An oracle whose derivatives count as zero, so that the one inside needs none."""

    oracle: AbstractOracle

    def __init__(self, oracle: AbstractOracle):
        self.oracle = oracle

    @property
    def has_vjp(self) -> bool:
        return True

    @property
    def has_jvp(self) -> bool:
        return True

    @property
    def detaches(self) -> bool:
        return True

    @property
    def exact_derivatives(self) -> bool:
        return True

    def solve_vjp(self, x: PyTree[Array]) -> tuple[Solution, Pullback]:
        return self.solve(x), zero_pullback(x)

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
        solution = self.solve(x)
        return solution, Solution(trees.zeros_like(solution.value))


class _WithoutTarget(AbstractWrapper):
    """Makes the whole solve, for the sake of the model's input, and drops the target."""

    oracle: AbstractOracle

    def __init__(self, oracle: AbstractOracle):
        self.oracle = oracle

    def split(self, x: PyTree[Array], value: PyTree[Array]) -> tuple[PyTree, None]:
        model_input, _ = self.oracle.split(x, value)
        return model_input, None


class _WithConstantTarget(AbstractWrapper):
    """Differentiates the model's input, and not the target."""

    oracle: AbstractOracle

    def __init__(self, oracle: AbstractOracle):
        self.oracle = oracle

    @property
    def detaches(self) -> bool:
        return True

    def split(self, x: PyTree[Array], value: PyTree[Array]) -> tuple[PyTree, PyTree]:
        model_input, target = self.oracle.split(x, value)
        return model_input, jax.lax.stop_gradient(target)


def zero_pullback(x: PyTree[Array]) -> Pullback:
    """The pullback of a function that does not depend on x."""
    return jax.tree_util.Partial(_zero_gradient, x)


def _zero_gradient(x: PyTree[Array], w: PyTree[Array]) -> Solution:
    return Solution(trees.zeros_like(integers.floats_like(x)))
