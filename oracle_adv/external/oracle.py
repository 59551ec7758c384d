"""A solver outside JAX as an oracle."""

import dataclasses
import os
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, PyTree

from ..core import integers, trees
from ..core.arguments import check_count, check_positive, check_type
from ..core.batches import batch_size
from ..core.errors import Argument, ArgumentError
from ..core.status import Solution, Status
from ..execution.jaxprs import HostCall
from ..execution.switches import HostSwitch
from ..oracles.calls import Pullback
from ..oracles.memory import SolveMemory
from ..oracles.paid import solves_every_input
from ..oracles.protocol import AbstractOracle, prepare
from ..oracles.tasks import AbstractExternalOracle
from .calls import Caller
from .executors import InThreads, OnExecutor
from .host import Host, Request
from .identity import identify
from .outputs import OutputMask
from .processes import InProcesses
from .workers import AbstractWorkers, Functions, InThisThread

_ASSUMED_WORKERS = 64  # An executor does not say how many it has.


class ExternalOracle(AbstractExternalOracle):
    """Makes a solver outside JAX an oracle: NumPy code, another library, or a separate program.

    Only `forward` is needed. Without `vjp`, attacks and metrics estimate derivatives from further
    solves. If solves are costly, pass a `store`, so that none is lost or repeated. See [costly
    solvers](costly.md).

    An exception, a timeout or a wrong shape fails only its own sample, with the status `FAILED`.
    Your error is logged with that sample's index, and `explain(x)` repeats it. The oracle works
    under `jax.jit` and `jax.vmap`, and under `jax.grad` if it has a VJP.

    Example:
        ```python
        matrix = np.array([[2.0, 1.0], [0.0, 4.0]])
        oracle = oa.ExternalOracle(lambda x: np.linalg.solve(matrix, x), store="solves")
        print(oa.label(oracle, np.array([[4.0, 8.0]])).labels)  # -> [[1. 2.]]
        print(oa.load_dataset("solves").outputs)  # -> [[1. 2.]]
        ```

    Args:
        forward: `forward(x)` gives the output for one input. Each is a NumPy array, or a pytree of
            them, such as a dictionary.
        vjp: The adjoint. `vjp(x, w)` gives J^T w, where J is the Jacobian of `forward` at x. The
            vector w is shaped like the output, and the result like x. By default there is none.
        jvp: The tangent. `jvp(x, v)` gives J v. The vector v is shaped like x, and the result like
            the output. By default there is none.
        output: The shape of one output, or a pytree of shapes. By default the first sample is
            solved ahead of the others to find the shape, and that solve is not repeated. It is
            needed only if the first call is under `jax.jit` or another transformation.
        output_mask: Booleans shaped like one output, which are True where an entry counts. Where
            it is False the solver may return NaN or a masked entry, which becomes 0, and
            attacks and the default loss leave it out. By default such an entry fails its sample.
        dtype: What your functions are given, such as `np.float64`; by default the input's own.
            Integer and boolean arrays keep theirs. Results return to the input's dtype.
        batched: Whether your functions take and return a leading batch axis, of any length. By
            default they take one sample.
        has_state: If true, `forward` returns `(output, state)`, and `vjp` and `jvp` get the state
            as a third argument. Use it for a factorisation or a trajectory: any Python object. On a
            cluster it must be picklable. The default is false.
        workers: How many calls may run at once. The default is one, or with an `executor` as many
            as there are to make.
        processes: Whether the workers are processes and not threads. That suits pure Python, and a
            solver that may crash. Your functions must then be picklable by cloudpickle, as lambdas
            and closures are, and what they change is changed only in their own process. The default
            is false.
        timeout: The seconds after which a call is stopped, with any program that it started. It
            implies `processes=True`, and does not count the start of the process. By default there
            is no limit.
        executor: A `concurrent.futures.Executor` to submit the calls to, such as Dask's
            `client.get_executor()`. Only its own limits can stop a call. By default the calls run
            on this machine.
        store: A folder in which each solve is kept as it finishes, so that no input is solved
            twice. [`load_dataset`][oracle_adv.load_dataset] reads its pairs. By default nothing is
            written.
        version: A label for the solver's present behaviour, such as 2. A store refuses any version
            but its own. It cannot see edits to your code, so change this when the results change.
            By default there is none.
        name: What the store knows the solver by. The default is the name of `forward` and of its
            file. A store refuses any other.
        retry_failures: Whether to solve again the inputs that the store has recorded as failed. The
            default is false.
        noise: The relative noise of the output beyond rounding, such as the solver's tolerance. It
            sets the steps of finite differences. The default is 0.
    """

    host: Host
    switch: HostSwitch
    output: Any = eqx.field(static=True)
    _mask: OutputMask | None = eqx.field(static=True)
    _noise: float = eqx.field(static=True)

    def __init__(
        self,
        forward: Callable,
        vjp: Callable | None = None,
        jvp: Callable | None = None,
        *,
        output: PyTree = None,
        output_mask: PyTree = None,
        dtype: DTypeLike | None = None,
        batched: bool = False,
        has_state: bool = False,
        workers: int | None = None,
        processes: bool = False,
        timeout: float | None = None,
        executor: Executor | None = None,
        store: str | os.PathLike | None = None,
        version: str | int | None = None,
        name: str | None = None,
        retry_failures: bool = False,
        noise: float = 0.0,
    ):
        _check_callable("forward", forward)
        for argument, derivative in (("vjp", vjp), ("jvp", jvp)):
            if derivative is not None:
                _check_callable(argument, derivative)
        check_positive("noise", noise, or_zero=True)

        if has_state:
            functions = Functions(None, record=forward, vjp=vjp, jvp=jvp)
        else:
            functions = Functions(forward, record=None, vjp=vjp, jvp=jvp)
        pool = _choose_workers(
            functions, workers, processes=processes, timeout=timeout, executor=executor
        )
        self.host = Host(
            Caller(pool, batched=batched, dtype=None if dtype is None else np.dtype(dtype)),
            SolveMemory(
                identify(forward, name=name, version=version),
                store_path=None if store is None else Path(store).expanduser().absolute(),
                retry_failures=retry_failures,
            ),
            noise=noise,
        )
        self.switch = HostSwitch(
            workers=pool.count or _ASSUMED_WORKERS,
            is_direct=True,
            takes_all=pool.count != 1 and not self.host.keeps_states,
        )
        self.output = None if output is None else _as_shapes(output)
        self._mask = None if output_mask is None else OutputMask(output_mask)
        self._noise = noise

    @property
    def memory(self) -> SolveMemory | None:
        return self.host.memory

    @property
    def output_mask(self) -> PyTree | None:
        return None if self._mask is None else self._mask.value

    def with_output_mask(self, mask: PyTree) -> Self:
        return trees.replace(self, _mask=OutputMask(mask))

    def hold_states(self, count: int) -> None:
        self.host.states.depth = max(self.host.states.depth, count)

    @property
    def has_vjp(self) -> bool:
        return self.host.functions.vjp is not None

    @property
    def has_jvp(self) -> bool:
        return self.host.functions.jvp is not None

    @property
    def noise(self) -> float:
        return self._noise

    def solve(self, x: PyTree[Array]) -> Solution:
        return self._solve(Request.SOLVE, x)

    def solve_vjp(self, x: PyTree[Array]) -> tuple[Solution, Pullback]:
        solution = self._solve(Request.RECORD, x)
        return solution, _Pullback(self.host, self._mask, self.switch, x, solution.ok)

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
        solution = self._solve(Request.RECORD, x)
        arguments = (self.switch, x, solution.ok, v)
        tangent = _ask(self.host, Request.JVP, *arguments, like=solution.value, mask=self._mask)
        return solution, tangent

    def advice(self, x: PyTree[Array], status: Status) -> str:
        if status == Status.NONFINITE:
            has_store = self.memory is not None and self.memory.store_path is not None
            return (
                "`forward` returned NaN or infinity. If those entries are meant to be missing, "
                "pass an `output_mask` that is False there"
                + (", with `retry_failures=True`." if has_store else ".")
            )
        return self.host.failures.last_error(x)

    def output_like(self, x: PyTree[Array]) -> PyTree:
        """A pytree of arrays with the shapes of the output for x."""
        if self.output is not None:
            structure, shapes = self.output
            return structure.unflatten([np.empty(shape, bool) for shape in shapes])
        like = self.host.known_output(x)
        if like is None:
            raise ValueError(
                "This ExternalOracle is first called under a JAX transformation, with no input to "
                "learn its output's shape from. Pass `output=shape`, or call it once on an array."
            )
        return like

    def _solve(self, request: Request, x: PyTree[Array]) -> Solution:
        dtype = trees.dtype_of(x)
        like = jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, dtype), self.output_like(x))
        return _ask(self.host, request, self.switch, x, like=like, mask=self._mask)


@prepare.register
def _prepare_external(oracle: ExternalOracle, xs: PyTree[Array]) -> AbstractOracle:
    oracle.host.caller.workers.refresh()
    if oracle.memory is not None:
        oracle.memory.open_store()
    if trees.is_concrete(xs):
        xs = jax.device_get(xs)
        oracle.host.failures.note_batch(xs)
        if oracle.output is None:
            oracle.host.find_output(xs, oracle._mask, _width_ahead(oracle, batch_size(xs, "xs")))
    return oracle


def _width_ahead(oracle: ExternalOracle, size: int) -> int:
    """How many samples are solved together in order to find the shape of the output."""
    if not solves_every_input():
        return 1
    has_no_limit = oracle.host.caller.workers.count is None and oracle.switch.takes_all
    return size if has_no_limit else oracle.switch.workers


def _choose_workers(
    functions: Functions,
    count: int | None,
    *,
    processes: bool,
    timeout: float | None,
    executor: Executor | None,
) -> AbstractWorkers:
    if count is not None:
        check_count("workers", count)
    if timeout is not None:
        check_positive("timeout", timeout)
    needs_processes = processes or timeout is not None

    if executor is not None:
        check_type("executor", executor, Executor, "client.get_executor()")
        if needs_processes:
            raise ArgumentError(
                Argument("processes" if processes else "timeout"),
                " is for workers on this machine, so it cannot go with an ",
                Argument("executor"),
                ", whose own limits stop a job. For a program, `subprocess.run` has a timeout.",
            )
        return OnExecutor(functions, count, executor)
    if needs_processes:
        return InProcesses(functions, count or 1, timeout)
    return InThisThread(functions) if count in (None, 1) else InThreads(functions, count)


class _Pullback(eqx.Module):
    host: Host = eqx.field(static=True)
    mask: OutputMask | None = eqx.field(static=True)
    switch: HostSwitch
    x: PyTree[Array]
    solved: Bool[Array, ""]

    def __call__(self, w: PyTree[Array]) -> Solution:
        arguments = (self.switch, self.x, self.solved, w)
        like = integers.floats_like(self.x)
        gradient = _ask(self.host, Request.VJP, *arguments, like=like, mask=self.mask)
        return Solution(integers.zero_in(gradient.value, self.x), gradient.status)


def _check_callable(name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"`{name}` must be callable, but is {function!r:.80}.")


def _as_shapes(output: PyTree) -> tuple[Any, tuple[tuple[int, ...], ...]]:
    """The structure of an `output` and its shapes. A leaf is a shape, a length or an array."""

    def is_shape(node: Any) -> bool:
        return isinstance(node, tuple | list) and all(map(np.isscalar, node))

    def shape_of(leaf: Any) -> tuple[int, ...]:
        shape = (
            np.asarray(leaf).ravel().tolist() if np.isscalar(leaf) or is_shape(leaf) else leaf.shape
        )
        for length in shape:
            check_count("output", length)
        return tuple(shape)

    leaves, structure = jax.tree.flatten(output, is_leaf=is_shape)
    return structure, tuple(map(shape_of, leaves))


@dataclasses.dataclass(frozen=True)
class _Callback(HostCall):
    """Puts a request to the host, with every `vmap` axis folded into one batch.

    It is a value and not a closure, so that two traces of the same call compare equal.
    """

    host: Host
    request: Request
    structure: Any
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    mask: OutputMask | None

    def __call__(self, wanted: Bool[ArrayLike, " *batch"], *args: PyTree) -> PyTree:
        batch_shape = np.shape(wanted)

        def fold(array: ArrayLike) -> np.ndarray:
            return np.reshape(array, (-1, *np.shape(array)[len(batch_shape) :]))

        like = self.structure.unflatten(self.shapes)
        wanted, args = jax.tree.map(fold, jax.tree.map(np.asarray, (wanted, args)))
        results = self.host.answer(self.request, wanted, *args, like=like, mask=self.mask)  # pyright: ignore
        return jax.tree.map(lambda rows: rows.reshape((*batch_shape, *rows.shape[1:])), results)


def _ask(
    host: Host,
    request: Request,
    switch: HostSwitch,
    *args: PyTree[Array],
    like: PyTree,
    mask: OutputMask | None,
) -> Solution:
    """The host's answer for one sample, whose value is shaped like `like`."""
    like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)
    shapes, structure = jax.tree.flatten(like)
    value, status = jax.pure_callback(
        _Callback(host, request, structure, tuple(shapes), mask),
        (like, jax.ShapeDtypeStruct((), jnp.int32)),
        np.True_ if switch.on is None else switch.on,
        *args,
        vmap_method="broadcast_all",
    )
    return Solution(value, status)
