"""A solver outside JAX as an oracle."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from ..core import trees
from ..core.arguments import check_count, check_positive
from ..core.status import Solution, Status
from ..oracles.calls import Pullback
from ..oracles.protocol import AbstractOracle
from .host import Functions, Host


class ExternalOracle(AbstractOracle):
    """Wraps NumPy functions. It works under `jit` and `vmap`, and under `grad` if it has a VJP.

    An exception, a timeout or a wrong shape fails only its own sample, with the status `FAILED`.
    Your error is logged with that sample's index, and `explain(x)` repeats it.

    Args:
        forward: `forward(x)` gives the output. Inputs and outputs are arrays, or pytrees of them.
        vjp: `vjp(x, w)` gives J^T w, shaped like x.
        jvp: `jvp(x, v)` gives J v, shaped like the output.
        output: The shape of one output, or a pytree of shapes. Without it, the first solve of a
            concrete input finds it.
        dtype: What your functions are given, such as `np.float64`; by default the input's own.
            Results return to the input's dtype.
        batched: Whether your functions take and return a leading batch axis, of any length.
        has_state: If true, `forward` returns `(output, state)`, and `vjp` and `jvp` get the state
            as a third argument. Use it for a factorisation or a trajectory: any Python object.
        workers: How many calls may run at once, in threads.
        timeout: The seconds that one call may take. A thread cannot be stopped, so a late call
            runs on unheard. Give a program that you start a limit of its own.
        noise: The solver's relative tolerance. It sets finite-difference steps.
    """

    host: Host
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
        for name, function in (("forward", forward), ("vjp", vjp), ("jvp", jvp)):
            if not callable(function) and (function is not None or name == "forward"):
                raise TypeError(f"`{name}` must be callable, but is {function!r:.80}.")
        check_count("workers", workers)
        check_positive("noise", noise, or_zero=True)
        if timeout is not None:
            check_positive("timeout", timeout)
        plain = (lambda x: forward(x)[0]) if has_state else forward
        functions = Functions(plain, forward if has_state else None, vjp, jvp)
        self.host = Host(functions, batched, dtype and np.dtype(dtype), timeout, workers)
        self.output, self._noise = None if output is None else _as_shapes(output), noise

    @property
    def has_vjp(self) -> bool:
        return self.host.functions.vjp is not None

    @property
    def has_jvp(self) -> bool:
        return self.host.functions.jvp is not None

    @property
    def noise(self) -> float:
        return self._noise

    def prepare(self, xs: PyTree[Array]) -> int:
        if not trees.is_traced(xs):
            self.host.prepare(jax.device_get(xs), find_output=self.output is None)
        return self.host.workers

    def solve(self, x: PyTree[Array]) -> Solution:
        return self._solve(x, record=False)

    def solve_vjp(self, x: PyTree[Array]) -> tuple[Solution, Pullback]:
        solution = self._solve(x, record=True)
        return solution, _Pullback(self.host, trees.nan_unless(solution.ok, x))

    def solve_jvp(self, x: PyTree[Array], v: PyTree[Array]) -> tuple[Solution, Solution]:
        solution = self._solve(x, record=True)
        derive = functools.partial(self.host.derive, "jvp")
        return solution, _on_host(derive, solution.value, trees.nan_unless(solution.ok, x), v)

    def advice(self, x: PyTree[Array], status: Status) -> str:
        if status == Status.NONFINITE:
            return "`forward` returned NaN or infinity."
        return self.host.last_error(x)

    def output_like(self, x: PyTree[Array]) -> PyTree:
        """A pytree of arrays with the shapes of the output for x."""
        if self.output is not None:
            structure, shapes = self.output
            return structure.unflatten([np.empty(shape, bool) for shape in shapes])
        if (like := self.host.outputs.get(str(trees.shapes(x)))) is None:
            raise ValueError(
                "This ExternalOracle is first called under a JAX transformation, with no input to "
                "learn its output's shape from. Pass `output=shape`, or call it once on an array."
            )
        return like

    def _solve(self, x: PyTree[Array], record: bool) -> Solution:
        dtype = trees.dtype_of(x)
        like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, dtype), self.output_like(x))
        return _on_host(lambda like, xs: self.host.solve(like, record, xs), like, x)


class _Pullback(eqx.Module):
    host: Host = eqx.field(static=True)
    x: PyTree[Array]

    def __call__(self, w: PyTree[Array]) -> Solution:
        return _on_host(functools.partial(self.host.derive, "vjp"), self.x, self.x, w)


def _as_shapes(output: PyTree) -> tuple[Any, tuple[tuple[int, ...], ...]]:
    is_shape = lambda node: isinstance(node, tuple | list) and all(map(np.isscalar, node))
    leaves, structure = jax.tree.flatten(output, is_leaf=is_shape)
    shapes = [np.ravel(a).tolist() if np.isscalar(a) or is_shape(a) else a.shape for a in leaves]
    for shape in shapes:
        for size in shape:
            check_count("output", size)
    return structure, tuple(map(tuple, shapes))


def _on_host(method: Callable, like: PyTree, x: PyTree[Array], *vectors: PyTree) -> Solution:
    """Calls a method of the host with every `vmap` axis folded into one batch."""
    like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), like)
    rank = jax.tree.leaves(x)[0].ndim

    def callback(*args: PyTree) -> PyTree:
        first = jax.tree.leaves(args)[0]
        leading = first.shape[: first.ndim - rank]
        fold = lambda a: np.asarray(a).reshape(-1, *a.shape[len(leading) :])
        results = method(like, *jax.tree.map(fold, args))
        return jax.tree.map(lambda a: a.reshape((*leading, *a.shape[1:])), results)

    shapes = (like, jax.ShapeDtypeStruct((), jnp.int32))
    return Solution(*jax.pure_callback(callback, shapes, x, *vectors, vmap_method="broadcast_all"))
