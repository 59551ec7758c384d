"""What can be learnt from a jaxpr, the list of operations that JAX records when it traces.

Two questions are answered here: whether two traces compute the same thing, and which kinds of
operation a trace holds.
"""

import dataclasses
import functools
import hashlib
import inspect
import weakref
from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from ..core import trees

# Parameters that hold the Python rules by which an operation is differentiated or batched. They are
# new objects in every trace, and take no part in evaluating it.
_RULES = {
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "custom_vmap_call": {"rule"},
    "reduce": {"computation"},  # Its trace is another parameter.
}
_EQUINOX_ERRORS = inspect.getmodule(eqx.error_if)
_HOST_CALL = "host_call"  # Our name for a `pure_callback` of a `HostCall`.
_CALLBACKS = {"pure_callback", "io_callback", _HOST_CALL}
_CALLS_OUT = _CALLBACKS | {"debug_callback", "debug_print", "ffi_call"}
_UNFUSED = {"conv_general_dilated", "dot_general", "fft"}
_FACTORISATIONS = {
    "cholesky",
    "eig",
    "eigh",
    "geqrf",
    "hessenberg",
    "householder_product",
    "lu",
    "qr",
    "schur",
    "svd",
    "triangular_solve",
    "tridiagonal",
    "tridiagonal_solve",
}


class HostCall:
    """Marks the function of a `pure_callback` that `stages.py` may call itself, on NumPy arrays."""


@dataclasses.dataclass(frozen=True, eq=False)
class Summary:
    """A description of a jaxpr. Two summaries are equal only if their jaxprs compute the same.

    Whatever cannot be compared by value, such as a callback, is compared by identity. A doubt
    therefore costs a compilation, and never gives a wrong result.

    Attributes:
        structure: Every operation with its parameters and operands, and every constant.
        operations: The names of all its operations, nested ones included.
        size: The number of those operations.
        factorises_batch: Whether it factorises several matrices in one operation.
        largest_bytes: The size of the largest array that a matrix product, a convolution or an FFT
            gives. Other results may never be stored, since XLA fuses their operations.
    """

    structure: tuple[Hashable, ...]
    operations: frozenset[str]
    size: int
    factorises_batch: bool
    largest_bytes: int

    @property
    def calls_back(self) -> bool:
        """Whether it has Python compute some of its values."""
        return not self.operations.isdisjoint(_CALLBACKS)

    @property
    def has_host_call(self) -> bool:
        """Whether one of its callbacks is a `HostCall`."""
        return _HOST_CALL in self.operations

    @property
    def calls_host(self) -> bool:
        """Whether running it calls Python, or other code outside XLA."""
        return not self.operations.isdisjoint(_CALLS_OUT)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.structure)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Summary) and self.structure == other.structure)


@dataclasses.dataclass(frozen=True)
class Source:
    """A jaxpr as the key of a cache, which compares it with others by its contents."""

    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    summary: Summary = dataclasses.field(repr=False)

    @staticmethod
    def of(jaxpr: Jaxpr) -> Source:
        return Source(jaxpr, summarise(jaxpr))


_SUMMARIES: weakref.WeakKeyDictionary[Any, Summary] = weakref.WeakKeyDictionary()


def summarise(program: Jaxpr) -> Summary:
    """The summary of a jaxpr. The values of its constants are part of that."""
    if program not in _SUMMARIES:
        _SUMMARIES[program] = _Summariser().run(program)
    return _SUMMARIES[program]


def digest(array: Any) -> bytes:
    """A hash of the values in a concrete array."""
    if trees.is_key(array):
        array = jax.random.key_data(array)
    return hashlib.sha256(np.asarray(array).tobytes()).digest()


class _Summariser:
    """Goes through one jaxpr, and numbers its variables in the order of their definition."""

    def __init__(self):
        self.numbers: dict[Any, int] = {}
        self.nested: list[Summary] = []
        self.operations: set[str] = set()
        self.factorises_batch = False
        self.largest_bytes = 0

    def run(self, jaxpr: Jaxpr) -> Summary:
        structure = (
            # Equinox leaves tracers on the jaxpr of a closure, and passes their values as operands.
            tuple(None if trees.is_traced(value) else digest(value) for value in jaxpr.consts),
            self._define([*jaxpr.constvars, *jaxpr.invars]),
            *map(self._equation, jaxpr.eqns),
            self._read(jaxpr.outvars),
        )
        return Summary(
            structure=structure,
            operations=frozenset(self.operations.union(*(n.operations for n in self.nested))),
            size=len(jaxpr.eqns) + sum(nested.size for nested in self.nested),
            factorises_batch=self.factorises_batch or any(n.factorises_batch for n in self.nested),
            largest_bytes=max([self.largest_bytes, *(n.largest_bytes for n in self.nested)]),
        )

    def _define(self, variables: list[Any]) -> Hashable:
        for variable in variables:
            self.numbers.setdefault(variable, len(self.numbers))
        return tuple(variable.aval for variable in variables)

    def _read(self, operands: list[Any]) -> Hashable:
        return tuple(
            (operand.aval, digest(operand.val))
            if isinstance(operand, Literal)
            else self.numbers[operand]
            for operand in operands
        )

    def _equation(self, equation: JaxprEqn) -> Hashable:
        name, parameters = equation.primitive.name, equation.params
        if _raises_for_equinox(equation):
            name, parameters = "error", {}
        elif is_host_call(equation):
            name = _HOST_CALL
        elif name == "linear_solve":
            parameters = {"jaxpr": expand(equation)}
        if name in _FACTORISATIONS and np.prod(equation.invars[0].aval.shape[:-2]) > 1:  # pyright: ignore
            self.factorises_batch = True
        if name in _UNFUSED:
            result = like_variable(equation.outvars[0])
            self.largest_bytes = max(self.largest_bytes, result.size * result.dtype.itemsize)
        self.operations.add(name)
        described = tuple(
            (key, self._parameter(value))
            for key, value in sorted(parameters.items())
            if key not in _RULES.get(name, ())
        )
        operands = self._read(equation.invars)
        return equation.primitive, equation.ctx, described, operands, self._define(equation.outvars)

    def _parameter(self, value: Any) -> Hashable:
        if isinstance(value, Jaxpr):
            self.nested.append(summarise(value))
            return self.nested[-1]
        if isinstance(value, tuple | list):
            return tuple(map(self._parameter, value))
        return value


def is_host_call(equation: JaxprEqn) -> bool:
    """Whether this is the `pure_callback` of a `HostCall`."""
    is_callback = equation.primitive.name == "pure_callback"
    return is_callback and isinstance(equation.params["callback"].callback_func, HostCall)


def holds_host_call(equation: JaxprEqn) -> bool:
    """Whether there is a `HostCall` in one of the jaxprs inside this equation."""

    def holds(value: Any) -> bool:
        if isinstance(value, Jaxpr):
            return summarise(value).has_host_call
        return isinstance(value, tuple | list) and any(map(holds, value))

    return any(map(holds, equation.params.values()))


def _raises_for_equinox(equation: JaxprEqn) -> bool:
    """Whether this is the callback of `equinox.error_if`, which Diffrax and Lineax use throughout.

    It is a new function in every trace, but all that it ever does is to raise an error. So programs
    that differ only in the wording of that error count as one.
    """
    if equation.primitive.name != "pure_callback":
        return False
    return inspect.getmodule(equation.params["callback"].callback_func) is _EQUINOX_ERRORS


def expand(equation: JaxprEqn) -> Jaxpr:
    """The operations inside one that JAX evaluates in Python, such as a Lineax solve."""
    implementation = functools.partial(equation.primitive.impl, **equation.params)
    return jax.make_jaxpr(implementation)(*map(like_variable, equation.invars))


def like_variable(variable: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
    """The shape and type of a jaxpr's variable, in the form that tracing takes."""
    aval = variable.aval
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def with_variables(
    original: Jaxpr,
    *,
    inputs: list[Any],
    equations: list[JaxprEqn],
    outputs: list[Any],
    constants: dict[Any, Any] | None = None,
) -> Jaxpr:
    """A jaxpr made of some of another's equations. `constants` maps variables to their values."""
    constants = constants or {}
    effects = frozenset().union(*(equation.effects for equation in equations))
    debug_info = original.debug_info.with_unknown_names()
    values = list(constants.values())
    return Jaxpr(list(constants), inputs, outputs, equations, effects, debug_info, consts=values)


def constants_of(jaxpr: Jaxpr) -> dict[Any, Any]:
    """The value of each of a jaxpr's constant variables."""
    return dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
