"""Compiling a traced program in stages, so that a costly solver is compiled only once.

An audit runs about ten programs, and each of them calls the solver. Compiled whole, each would hold
its own copy, and compiling the solver is most of the wait. So a trace is cut at the calls that
`TraceCache.call` has marked as separate:

    [make the next input] -> [solve] -> [model and objective] -> [adjoint] -> [step rule]

Each stage is compiled on its own and cached by its contents, and the host calls them in turn. A
`lax.while_loop` around such a call becomes a Python loop. Every program that solves a chunk of the
same shape then finds the solver already compiled.

For a solver in JAX this is only an optimisation. A marked call inside any other construct, such as
`lax.cond` or `lax.scan`, stays where it is and is compiled with its stage. The steps of an attack
are left so on purpose: a stage allocates its buffers anew in every call, which makes long loops 15%
to 25% slower.

A `HostCall` is a stage too, and the trace is unfolded as far as it takes to reach one. It then runs
in the caller's thread and not as a callback in XLA's, where it would miss Ctrl-C and JAX's context
managers, and could wait for good on a copy that has no thread left to run on.
"""

import contextlib
import contextvars
import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jaxtyping import Array

from .devices import only_on
from .jaxprs import (
    Source,
    constants_of,
    holds_host_call,
    is_host_call,
    like_variable,
    summarise,
    with_variables,
)
from .unfolding import UNFOLDINGS, unfold

# The name of the calls that may be compiled as programs of their own.
SEPARATE = "separate_program"

# A cut costs a fraction of a millisecond in every call, so small calls stay where they are.
_LARGE_SOLVER = 800  # Operations in a solver with a loop, which takes seconds to compile.
_LARGE_CALL = 200  # Operations in any call, such as a network's, which takes about half a second.

_LEVEL = "xla_backend_optimization_level"
_KEPT_PROGRAMS = 128
_SHARES_MODELS = contextvars.ContextVar("shares_models", default=False)
_COMPILER = ThreadPoolExecutor(max_workers=2, thread_name_prefix="oracle_adv compiler")


@contextlib.contextmanager
def sharing_models() -> Iterator[None]:
    """Makes stages of models and small solvers too. It also serves as a decorator.

    That suits work that runs many different programs, but each only a few times.
    """
    token = _SHARES_MODELS.set(True)
    try:
        yield
    finally:
        _SHARES_MODELS.reset(token)


class _Compiled:
    """One compiled program. XLA works on it in the background until it is first called."""

    def __init__(self, jaxpr: Jaxpr, device: Any):
        sharding = only_on(device)
        shapes = [like_variable(variable, sharding) for variable in jaxpr.invars]

        def oracle_adv_stage(*arrays: Array) -> Sequence[Array]:  # Profiles show this name.
            return jaxpr_as_fun(jaxpr)(*arrays)

        lowered = jax.jit(oracle_adv_stage).lower(*shapes)
        self._compilation: Future = _COMPILER.submit(lowered.compile, _options_for(device))

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self._compilation.result()(*arrays)

    @functools.cached_property
    def working_bytes(self) -> int:
        """The memory that one call needs, beyond its arguments."""
        memory = self._compilation.result().memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes


def _options_for(device: Any) -> dict[str, Any] | None:
    """XLA's settings. On a CPU, LLVM's higher levels take a quarter of the time, and gain nothing.

    The kernels are short loops that XLA has vectorised already, and FFTs and matrix products come
    from libraries. A user who has set the level in `XLA_FLAGS` keeps theirs.
    """
    if device.platform != "cpu" or _LEVEL in os.environ.get("XLA_FLAGS", ""):
        return None
    return {_LEVEL: 1}


class _HostLoop:
    """A `lax.while_loop` that Python runs, since its body is in several stages."""

    def __init__(self, equation: JaxprEqn, device: Any):
        condition, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
        condition_end = equation.params["cond_nconsts"]
        self._state_start = body_end = condition_end + equation.params["body_nconsts"]

        def continues(*arrays: Array) -> Array:
            (flags,) = jaxpr_as_fun(condition)(*arrays[:condition_end], *arrays[body_end:])
            return flags

        def iterate(*arrays: Array) -> list[Array]:
            state = jaxpr_as_fun(body)(*arrays[condition_end:])
            flags = continues(*arrays)
            if flags.ndim:  # Under `vmap`, the samples that have finished keep their state.
                pairs = zip(state, arrays[body_end:], strict=True)
                state = [_select_samples(flags, new, old) for new, old in pairs]
            return [continues(*arrays[:body_end], *state), *state]

        shapes = list(map(like_variable, equation.invars))
        self._iterate = compile_in_stages(jax.make_jaxpr(iterate)(*shapes), device)
        self._continues = compile_in_stages(jax.make_jaxpr(continues)(*shapes), device)

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        constants, state = arrays[: self._state_start], arrays[self._state_start :]
        (flags,) = self._continues(*arrays)
        while np.asarray(flags).any():
            flags, *state = self._iterate(*constants, *state)
        return state

    @property
    def working_bytes(self) -> int:
        return self._iterate.working_bytes


def _select_samples(flags: Array, new: Array, old: Array) -> Array:
    return jnp.where(jnp.expand_dims(flags, range(flags.ndim, new.ndim)), new, old)


class _HostBranches:
    """A `lax.cond` whose branch Python picks."""

    def __init__(self, equation: JaxprEqn, device: Any):
        self._branches = [compile_in_stages(b, device) for b in equation.params["branches"]]

    def __call__(self, index: Array, *arrays: Array) -> Sequence[Array]:
        return self._branches[int(index)](*arrays)

    @property
    def working_bytes(self) -> int:
        return max(branch.working_bytes for branch in self._branches)


class _OnHost:
    """A `HostCall`, which Python makes itself."""

    working_bytes = 0

    def __init__(self, equation: JaxprEqn):
        self._callback = equation.params["callback"]

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self._callback(*map(np.asarray, arrays))


class _Stage(NamedTuple):
    """A program, and the variables of the whole trace that it reads and writes."""

    program: "Program"
    inputs: list[Any]
    outputs: list[Any]


class _Sequence:
    """The stages of one trace, which are run in order."""

    def __init__(self, jaxpr: Jaxpr, device: Any):
        self._inputs, self._outputs = jaxpr.invars, jaxpr.outvars
        self._stages = _make_stages(jaxpr, device)

        constants = constants_of(jaxpr)
        self._constants = {}
        for operand in [*self._outputs, *(v for stage in self._stages for v in stage.inputs)]:
            if isinstance(operand, Literal):
                self._constants[id(operand)] = np.asarray(operand.val, operand.aval.dtype)  # pyright: ignore
            elif operand in constants:
                self._constants[id(operand)] = constants[operand]
        self._constants = jax.device_put(self._constants, device)

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        # Values go by the `id` of their variable, since a literal cannot be hashed.
        values = self._constants | dict(zip(map(id, self._inputs), arrays, strict=True))
        for program, inputs, outputs in self._stages:
            results = program(*[values[id(variable)] for variable in inputs])
            values.update(zip(map(id, outputs), results, strict=True))
        return [values[id(variable)] for variable in self._outputs]

    @property
    def working_bytes(self) -> int:
        return sum(stage.program.working_bytes for stage in self._stages)


Program = _Compiled | _HostLoop | _HostBranches | _OnHost | _Sequence


def compile_in_stages(jaxpr: Jaxpr, device: Any) -> Program:
    """A function from the jaxpr's inputs to its outputs. Stages seen before are not compiled."""
    return _plan(Source.of(jaxpr), device, _SHARES_MODELS.get())


def compile_whole(jaxpr: Jaxpr, device: Any) -> Program:
    """The same as one program, for work that is repeated too often to pay for the cuts."""
    return _compile(Source.of(jaxpr), device)


def forget_programs() -> None:
    """Frees all compiled programs."""
    _plan.cache_clear()
    _compile.cache_clear()


@functools.lru_cache(maxsize=_KEPT_PROGRAMS)
def _plan(source: Source, device: Any, shares_models: bool) -> Program:
    """`shares_models` is only part of the key. `_is_separate_call` reads it from the context."""
    if any(map(_is_boundary, source.jaxpr.eqns)):
        return _Sequence(source.jaxpr, device)
    return _compile(source, device)


@functools.lru_cache(maxsize=_KEPT_PROGRAMS)
def _compile(source: Source, device: Any) -> _Compiled:
    return _Compiled(source.jaxpr, device)


def _is_separate_call(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "jit" or equation.params["name"] != SEPARATE:
        return False
    summary = summarise(equation.params["jaxpr"])
    if summary.calls_back:  # A callback is often new in each trace. Then only this stage compiles.
        return True
    if _SHARES_MODELS.get():
        return summary.size >= _LARGE_CALL
    return "while" in summary.operations and summary.size >= _LARGE_SOLVER


def _leads_to_host(equation: JaxprEqn) -> bool:
    """Whether a `HostCall` lies inside this equation, and Python can take its place."""
    name = equation.primitive.name
    return (name in UNFOLDINGS or name in ("while", "cond")) and holds_host_call(equation)


def _is_boundary(equation: JaxprEqn) -> bool:
    """Whether this equation is a stage by itself: a separate call, or a loop around one."""
    if is_host_call(equation) or _leads_to_host(equation):
        return True
    if equation.primitive.name == "while":
        return any(map(_is_boundary, equation.params["body_jaxpr"].eqns))
    return _is_separate_call(equation)


def _make_stages(jaxpr: Jaxpr, device: Any) -> list[_Stage]:
    constants = constants_of(jaxpr)
    stages = []
    for equations, inputs, outputs in reversed(list(_runs_from_the_end(jaxpr))):
        first = equations[0]
        if is_host_call(first):
            stages.append(_Stage(_OnHost(first), first.invars, first.outvars))
        elif first.primitive.name in UNFOLDINGS and _leads_to_host(first):
            program = compile_in_stages(unfold(first, outputs), device)
            stages.append(_Stage(program, first.invars, outputs))
        elif first.primitive.name == "cond" and _leads_to_host(first):
            stages.append(_Stage(_HostBranches(first, device), first.invars, first.outvars))
        elif _is_separate_call(first):
            program = compile_whole(first.params["jaxpr"], device)
            stages.append(_Stage(program, first.invars, first.outvars))
        elif _is_boundary(first):
            stages.append(_Stage(_HostLoop(first, device), first.invars, first.outvars))
        else:
            # Constants are compiled into the stage that reads them, where XLA can fold them.
            own = {variable: constants[variable] for variable in inputs if variable in constants}
            inputs = [variable for variable in inputs if variable not in constants]
            part = with_variables(
                jaxpr, inputs=inputs, equations=equations, outputs=outputs, constants=own
            )
            stages.append(_Stage(compile_whole(part, device), inputs, outputs))
    return stages


def _runs_from_the_end(jaxpr: Any) -> Iterator[tuple[list[JaxprEqn], list[Any], list[Any]]]:
    """Each boundary, and each run of equations between two, with the variables it reads and writes.

    Going backwards shows which results are needed later. Equations with none of those are dropped.
    """
    needed = set(_variables(jaxpr.outvars))
    for run in reversed(_split_at_boundaries(jaxpr.eqns)):
        outputs = [v for equation in run for v in equation.outvars if v in needed]
        kept = []
        for equation in reversed(run):
            if equation.effects or not needed.isdisjoint(equation.outvars):
                kept.append(equation)
                needed.update(_variables(equation.invars))
        if kept:
            kept.reverse()
            written = {variable for equation in kept for variable in equation.outvars}
            read = dict.fromkeys(v for equation in kept for v in _variables(equation.invars))
            yield kept, [variable for variable in read if variable not in written], outputs


def _split_at_boundaries(equations: list[JaxprEqn]) -> list[list[JaxprEqn]]:
    runs = [[]]
    for equation in equations:
        if _is_boundary(equation):
            runs += [[equation], []]
        else:
            runs[-1].append(equation)
    return runs


def _variables(operands: list[Any]) -> list[Any]:
    return [operand for operand in operands if not isinstance(operand, Literal)]
