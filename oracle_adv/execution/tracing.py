"""Tracing that never gives a stale result.

`jax.jit` remembers a function's trace for good, with whatever the function read at the time. That
is right for our own code, which reads only its arguments. A user's function may read anything: a
global, an attribute of a module, weights that are trained in place. So the rule here is:

- A call whose arguments hold only our own code is traced once.
- A call whose arguments hold user code is traced again in every `trace_scope`, that is, at every
  entry into the library. If the trace turns out the same, nothing is compiled again.

Tracing a whole attack takes a good part of a second. `snapshot` and `Stamped` spare most calls that
cost, by tracing the user's code alone and handing on something that counts as our own.
"""

import contextlib
import contextvars
import dataclasses
import functools
import gc
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, PyTree

from ..core import trees
from .cores import is_debugging
from .devices import home_device, place, unplaced
from .jaxprs import Source
from .stages import SEPARATE, compile_in_stages
from .switches import host_switches

# Packages whose modules compute from their fields alone. Functions in those fields are still seen.
_OWN_PACKAGES = ("oracle_adv.", "equinox.nn.", "diffrax.", "lineax.", "optimistix.")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """All of a pytree but its arrays, in a form that can be the key of a cache."""

    structure: Any
    leaves: tuple[Any, ...]  # With `None` in the place of each array.

    def fill(self, arrays: list[Array]) -> Any:
        """The pytree again, with these arrays."""
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf for leaf in self.leaves]
        return self.structure.unflatten(leaves)

    def _key(self) -> Hashable:
        # A callable object need not be hashable, and its own equality need not cover all it reads.
        leaves = (id(leaf) if callable(leaf) else (type(leaf), leaf) for leaf in self.leaves)
        return self.structure, tuple(leaves)

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key() == other._key()


def separate_arrays(tree: PyTree) -> tuple[Static, list[Array]]:
    """Splits a pytree into its arrays and the rest. A `ShapeDtypeStruct` counts as an array."""
    leaves, structure = jax.tree.flatten(tree)
    static = Static(structure, tuple(None if _is_array(leaf) else leaf for leaf in leaves))
    return static, [leaf for leaf in leaves if _is_array(leaf)]


def _is_array(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


class TraceCache:
    """Remembers traces, as `equinox.filter_jit` does, but only for as long as it lives itself.

    Attributes:
        snapshots: What `snapshots.py` has traced while this was the cache of the current scope.
    """

    def __init__(self):
        self.snapshots: dict[Hashable, Any] = {}
        self._inline = _new_jit("traced")
        self._separate = _new_jit(SEPARATE)

    def call[T](self, fn: Callable[..., T], *args: Any, separate: bool = False) -> T:
        """`fn(*args)` as a compiled call.

        With `separate`, a larger program that holds this call may leave it out of its own
        compilation, and share one compiled copy with all the other programs that hold it.
        """
        jitted = self._separate if separate else self._inline
        static, arrays = separate_arrays((fn, args))
        is_plain = self is _PERMANENT and not host_switches(args)
        if is_plain or jax.config.jax_disable_jit or is_transforming(arrays):  # pyright: ignore
            static, arrays = jitted(static, arrays)
        else:
            # JAX would keep the compiled code in this cache, and so lose it with the scope.
            traced = jitted.trace(static, arrays)
            static, arrays = traced.out_tree.unflatten(_run(Source.of(traced.jaxpr), arrays))
        return static.fill(arrays)

    def trace(self, fn: Callable, *args: Any) -> jax.stages.Traced:
        """The trace of `fn(*args)`. Its inputs and outputs are those of `separate_arrays`."""
        return self._inline.trace(*separate_arrays((fn, args)))


def is_transforming(tree: PyTree) -> bool:
    """Whether work on these arrays is traced by a transformation, such as `jit` or `vmap`."""
    # Under `jit` even an operation on a constant is traced, whatever the arguments are.
    return trees.is_traced((tree, jax.device_put(False)))


def _run(source: Source, arrays: list[Array]) -> Sequence[Array]:
    """Evaluates a trace: as one program, or in stages if that lets Python make its host calls."""
    spans_devices = "shard_map" in source.summary.operations
    if not source.summary.has_host_call or is_debugging() or spans_devices:
        return _jit(source)(*arrays)
    device = home_device(arrays)
    results = compile_in_stages(source.jaxpr, device)(*place(arrays, device))
    return unplaced([jnp.asarray(result) for result in results])


@functools.lru_cache(maxsize=64)
def _jit(source: Source) -> Callable:
    return jax.jit(jaxpr_as_fun(source.jaxpr))


def _new_jit(name: str) -> Any:
    """A jitted function that is a new object, so that JAX keeps a cache of its own for it."""

    def apply(static: Static, arrays: list[Array]) -> tuple[Static, list[Array]]:
        fn, args = static.fill(arrays)
        return separate_arrays(fn(*args))

    apply.__name__ = name
    return jax.jit(apply)


_PERMANENT = TraceCache()
_SCOPE: contextvars.ContextVar[TraceCache | None] = contextvars.ContextVar("scope", default=None)


@contextlib.contextmanager
def trace_scope() -> Iterator[TraceCache]:
    """A stretch of work during which user code is taken not to change, and so is traced once.

    Every entry point of the library is decorated with it. Inside another scope it continues that
    one. It also steps out of a user's `jax.set_mesh`, since we deal out the samples ourselves.
    """
    cache = _SCOPE.get() or TraceCache()
    leaves_mesh = not jax.sharding.get_abstract_mesh().empty and not is_transforming(None)
    with _using(cache), jax.set_mesh(None) if leaves_mesh else contextlib.nullcontext():  # pyright: ignore
        yield cache


def outside_trace_scope() -> contextlib.AbstractContextManager[None]:
    """Leaves the current scope, to hand control to a user's callback that may change things."""
    return _using(None)


@contextlib.contextmanager
def _using(cache: TraceCache | None) -> Iterator[None]:
    token = _SCOPE.set(cache)
    try:
        yield
    finally:
        _SCOPE.reset(token)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Holds back Python's garbage collector. It also serves as a decorator.

    Tracing makes a million objects that all stay alive. The collector would go through them again
    and again, which takes a fifth of the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cache_for(tree: PyTree) -> TraceCache:
    """Where the traces of calls with these arguments belong."""
    if has_user_code(tree):
        return _SCOPE.get() or TraceCache()
    return _PERMANENT


def call_compiled[T](fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)`, compiled. It replaces `equinox.filter_jit` where `args` may hold user code."""
    return cache_for(args).call(fn, *args)


class AbstractStamped(eqx.Module):
    """A module whose user code is vouched for by a stamp, so that it counts as our own.

    Attributes:
        stamp: From `snapshots.stamp`. It changes whenever that code's behaviour does.
    """

    stamp: eqx.AbstractVar[Hashable]


def has_user_code(tree: PyTree) -> bool:
    """Whether a pytree holds a function or a module that may read more than its own fields."""
    found = False

    def visit(node: Any) -> bool:
        nonlocal found
        if isinstance(node, AbstractStamped):
            return True
        if callable(node) or isinstance(node, eqx.Module):
            found = found or not _is_own(node)
        return found

    jax.tree.flatten(tree, is_leaf=visit)
    return found


def _is_own(code: Any) -> bool:
    if isinstance(code, jax.tree_util.Partial):  # Its function is not among its leaves.
        return _is_own(code.func)
    definition = code if isinstance(code, types.FunctionType) else type(code)
    return (definition.__module__ or "").startswith(_OWN_PACKAGES)
