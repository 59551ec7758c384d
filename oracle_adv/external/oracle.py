"""A solver outside JAX as an oracle."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, PyTree

from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.status import Solution, Status
from ..execution.switches import HostSwitch
from ..oracles.calls import Pullback
from ..oracles.protocol import AbstractOracle, prepare
from .host import Functions, Host, Request


class ExternalOracle(AbstractOracle):
    """Wraps NumPy functions. It works under `jit` and `vmap`, and under `grad` if it has a VJP.

    An exception, a timeout or a wrong shape fails only its own sample, with the status `FAILED`.
    Your error is logged with that sample's index, and `explain(x)` repeats it.

    Args:
        forward: `forward(x)` gives the output. Inputs and outputs are arrays, or pytrees of them.
        vjp: `vjp(x, w)` gives J^T w, shaped like x.
        jvp: `jvp(x, v)` gives J v, shaped like the output.
        output: The shape of one output, or a pytree of shapes. Without it, the first sample of the
            first batch is solved ahead of the others to find the shape. That solve is not repeated.
        dtype: What your functions are given, such as `np.float64`; by default the input's own.
            Results return to the input's dtype.
        batched: Whether your functions take and return a leading batch axis, of any length.
        has_state: If true, `forward` returns `(output, state)`, and `vjp` and `jvp` get the state
            as a third argument. Use it for a factorisation or a trajectory: any Python object.
        workers: How many calls may run at once, in threads.
        timeout: The seconds that one call may take. A thread cannot be stopped, so a late call
            runs on unheard. Give a program that you start a limit of its own.
        noise: The solver's relative tolerance. It sets the steps of finite differences.
    """

    host: Host
    switch: HostSwitch
    output: Any = eqx.field(static=True)
    _noise: float = eqx.field(static=True)

    def __init__(
        self,
        forward: Callable,
        vjp: Callable | None = None,
        jvp: Callable | None = None,
        *,
        output: PyTree = None,
        dtype: DTypeLike | None = None,
        batched: bool = False,
        has_state: bool = False,
        workers: int = 1,
        timeout: float | None = None,
        noise: float = 0.0,
    ):
        _check_callable("forward", forward)
        for name, derivative in (("vjp", vjp), ("jvp", jvp)):
            if derivative is not None:
                _check_callable(name, derivative)
        check_count("workers", workers)
        check_positive("noise", noise, or_zero=True)
        if timeout is not None:
            check_positive("timeout", timeout)

        if has_state:
            functions = Functions(lambda x: forward(x)[0], record=forward, vjp=vjp, jvp=jvp)
        else:
            functions = Functions(forward, record=None, vjp=vjp, jvp=jvp)
        self.host = Host(
            functions,
            batched=batched,
            dtype=None if dtype is None else np.dtype(dtype),
            timeout=timeout,
            workers=workers,
        )
        self.switch = HostSwitch(workers=workers)
        self.output = None if output is None else _as_shapes(output)
        self._noise = noise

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
        return solution, _Pullback(self.host, self.switch, x, solution.ok)

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
        solution = self._solve(Request.RECORD, x)
        tangent = _ask(self.host, Request.JVP, self.switch, x, solution.ok, v, like=solution.value)
        return solution, tangent

    def advice(self, x: PyTree[Array], status: Status) -> str:
        if status == Status.NONFINITE:
            return "`forward` returned NaN or infinity."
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
        return _ask(self.host, request, self.switch, x, like=like)


@prepare.register
def _prepare_external(oracle: ExternalOracle, xs: PyTree[Array]) -> AbstractOracle:
    if trees.is_concrete(xs):
        xs = jax.device_get(xs)
        oracle.host.failures.note_batch(xs)
        if oracle.output is None:
            oracle.host.find_output(xs)
    return oracle


class _Pullback(eqx.Module):
    host: Host = eqx.field(static=True)
    switch: HostSwitch
    x: PyTree[Array]
    solved: Bool[Array, ""]

    def __call__(self, w: PyTree[Array]) -> Solution:
        return _ask(self.host, Request.VJP, self.switch, self.x, self.solved, w, like=self.x)


def _check_callable(name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"`{name}` must be callable, but is {function!r:.80}.")


def _as_shapes(output: PyTree) -> tuple[Any, tuple[tuple[int, ...], ...]]:
    """The structure of an `output` and its shapes. A leaf is a shape, a length or an array."""

    def is_shape(node: Any) -> bool:
        return isinstance(node, tuple | list) and all(map(np.isscalar, node))

    def shape_of(leaf: Any) -> tuple[int, ...]:
        shape = np.ravel(leaf).tolist() if np.isscalar(leaf) or is_shape(leaf) else leaf.shape
        for length in shape:
            check_count("output", length)
        return tuple(shape)

    leaves, structure = jax.tree.flatten(output, is_leaf=is_shape)
    return structure, tuple(map(shape_of, leaves))


@dataclasses.dataclass(frozen=True)
class _Callback:
    """Puts a request to the host, with every `vmap` axis folded into one batch.

    It is a value and not a closure, so that two traces of the same call compare equal.
    """

    host: Host
    request: Request
    structure: Any
    shapes: tuple[jax.ShapeDtypeStruct, ...]

    def __call__(self, wanted: Bool[ArrayLike, " *batch"], *args: PyTree) -> PyTree:
        batch_shape = np.shape(wanted)

        def fold(array: ArrayLike) -> np.ndarray:
            return np.reshape(array, (-1, *np.shape(array)[len(batch_shape) :]))

        like = self.structure.unflatten(self.shapes)
        wanted, args = jax.tree.map(fold, jax.tree.map(np.asarray, (wanted, args)))
        results = self.host.answer(self.request, wanted, *args, like=like)  # pyright: ignore
        return jax.tree.map(lambda rows: rows.reshape((*batch_shape, *rows.shape[1:])), results)


def _ask(
    host: Host, request: Request, switch: HostSwitch, *args: PyTree[Array], like: PyTree
) -> Solution:
    """The host's answer for one sample, whose value is shaped like `like`."""
    like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)
    shapes, structure = jax.tree.flatten(like)
    value, status = jax.pure_callback(
        _Callback(host, request, structure, tuple(shapes)),
        (like, jax.ShapeDtypeStruct((), jnp.int32)),
        np.True_ if switch.on is None else switch.on,
        *args,
        vmap_method="broadcast_all",
    )
    return Solution(value, status)
