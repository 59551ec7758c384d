"""A task in which the model reads frames that the solver made."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from ..core import trees
from ..core.arguments import check_count, check_positive, check_type
from ..core.status import Solution, Status, first_failure
from .calls import Pullback, checked_jvp, checked_solve, checked_vjp
from .protocol import AbstractOracle, AbstractTimeOracle, GridLayout

State = PyTree[Array]
Statuses = Int[Array, " frames"]


class Frames(NamedTuple):
    """The value of a `Rollout`.

    Attributes:
        inputs: The frames that the model reads, on axis 0.
        target: The frame, or the frames, that it is scored on.
    """

    inputs: PyTree[Array]
    target: PyTree[Array]


class Rollout(AbstractOracle):
    """Rolls an oracle forward from frame 0, and hands out frames as the model's input and target.

    One rollout and one backward sweep serve all frames. The rollout ends at the last frame that
    it must solve, and derivatives end at the last that is differentiated.

    Args:
        oracle: A time-dependent oracle.
        interval: The time between frames. With `None`, one solve of `oracle` makes the next
            frame, so any oracle whose output is shaped like its input serves.
        inputs: The frames that the model reads, stacked on axis 0 in this order.
        target: The frame that it is scored on, or several, which are stacked.
        detach: Frames that carry no derivative, as inputs or as targets.
        approximate: Input frames that an attack's search replaces by an approximation, with no
            derivative. Results are still labelled with the true frames.
        approximation: A function from frame 0 to those frames, stacked in the order of
            `approximate`, such as a look-up or a coarse solve. The default is the clean input's
            own frames.
    """

    stepper: AbstractOracle
    inputs: tuple[int, ...] = eqx.field(static=True)
    target: int | tuple[int, ...] = eqx.field(static=True)
    detached_inputs: frozenset[int] = eqx.field(static=True)
    detached_targets: frozenset[int] = eqx.field(static=True)
    approximate: tuple[int, ...] = eqx.field(static=True)
    approximation: Callable[[State], State] | None
    approximating: bool = eqx.field(static=True)

    def __init__(
        self,
        oracle: AbstractOracle,
        interval: float | None = None,
        *,
        inputs: Iterable[int],
        target: int | Iterable[int],
        detach: Iterable[int] = (),
        approximate: Iterable[int] = (),
        approximation: Callable[[State], State] | None = None,
    ):
        check_type("oracle", oracle, AbstractOracle, "NavierStokes()")
        if interval is not None:
            check_positive("interval", interval)
            if not isinstance(oracle, AbstractTimeOracle):
                raise TypeError(
                    f"A {type(oracle).__name__} has no time to divide. Leave out `interval` to "
                    "make each frame by one solve of it."
                )
            oracle = oracle.over(interval)
        self.stepper = oracle
        self.inputs = _frame_numbers("inputs", inputs)
        targets = _frame_numbers("target", target if isinstance(target, Iterable) else [target])
        if not self.inputs or not targets:
            raise ValueError("`inputs` and `target` must each name at least one frame.")
        self.target = targets if isinstance(target, Iterable) else targets[0]
        self.detached_inputs = self.detached_targets = frozenset(_frame_numbers("detach", detach))
        self.approximate = _frame_numbers("approximate", approximate)
        if unused := self.detached_inputs - {*self.inputs, *targets}:
            raise ValueError(f"`detach` names frame {min(unused)}, which is no input or target.")
        if unused := {*self.approximate} - {*self.inputs}:
            raise ValueError(f"`approximate` names frame {min(unused)}, which is no input.")
        if approximation is not None and not self.approximate:
            raise ValueError(
                "`approximation` needs `approximate` to name the frames that it makes."
            )
        self.approximation, self.approximating = approximation, False

    @property
    def has_vjp(self) -> bool:
        return self.stepper.has_vjp or self._last_differentiated == 0

    @property
    def has_jvp(self) -> bool:
        return self.stepper.has_jvp or self._last_differentiated == 0

    @property
    def noise(self) -> float:
        return self.stepper.noise

    @property
    def exact_derivatives(self) -> bool:
        return self.stepper.exact_derivatives

    @property
    def detaches(self) -> bool:
        return bool(self.detached_inputs or self.detached_targets & {*self._targets})

    @property
    def calls_solver(self) -> bool:
        return self._last > 0

    def prepare(self, xs: State) -> int:
        return self.stepper.prepare(xs)

    def split(self, x: State, value: Frames) -> tuple[PyTree, PyTree]:
        return value.inputs, value.target

    def inputs_only(self) -> "Rollout":
        return trees.replace(self, target=())

    def detach_target(self) -> "Rollout":
        return trees.replace(self, detached_targets=frozenset(self._targets))

    @property
    def approximates(self) -> bool:
        return bool(self.approximate)

    def for_search(self, clean_model_input: State) -> "Rollout":
        rows = np.array([self.inputs.index(frame) for frame in self.approximate], int)
        clean = jax.tree_util.Partial(_constant, trees.take(clean_model_input, rows))
        return trees.replace(self, approximation=self.approximation or clean, approximating=True)

    @property
    def grid(self) -> GridLayout | None:
        return self.stepper.grid

    def finer(self) -> "Rollout | None":
        stepper = self.stepper.finer()
        return None if stepper is None else trees.replace(self, stepper=stepper, approximate=())

    def advice(self, x: State, status: Status) -> str:
        for frame in range(self._last):
            solution = checked_solve(self.stepper, x)
            if not solution.ok:
                advice = self.stepper.advice(x, Status(int(solution.status)))
                return f"The step from frame {frame} failed. {advice}".strip()
            x = solution.value
        return ""

    @property
    def _targets(self) -> tuple[int, ...]:
        return self.target if isinstance(self.target, tuple) else (self.target,)

    @property
    def _solved_inputs(self) -> set[int]:
        return {*self.inputs} - {*(self.approximate if self.approximating else ())}

    @property
    def _last(self) -> int:
        return max([0, *self._solved_inputs, *self._targets])

    @property
    def _last_differentiated(self) -> int:
        inputs = self._solved_inputs - self.detached_inputs
        return max([0, *inputs, *({*self._targets} - self.detached_targets)])

    def solve(self, x: State) -> Solution:
        frames, status = self._extend(_stack_one(x), self._last)
        return Solution(self._select(frames), status)

    def solve_vjp(self, x: State) -> tuple[Solution, Pullback]:
        def step(state: State, _: None):
            solution, pullback = checked_vjp(self.stepper, state)
            return _next_state(state, solution), (solution, pullback)

        frames, status, pullbacks = _stack_one(x), jnp.int32(0), None
        if count := self._last_differentiated:
            _, (solutions, pullbacks) = jax.lax.scan(step, x, length=count)
            frames, status = _join(frames, solutions.value), _first(solutions.status)
        frames, later = self._extend(frames, self._last - count)
        value, through_selection = jax.vjp(self._select, frames)
        pullback = _Sweep(through_selection, pullbacks, count)
        return Solution(value, first_failure(status, later)), pullback

    def solve_jvp(self, x: State, v: State) -> tuple[Solution, Solution]:
        def step(pair: tuple[State, State], _: None):
            solutions = checked_jvp(self.stepper, *pair)
            return tuple(map(_next_state, pair, solutions)), solutions

        frames, tangents, status = _stack_one(x), _stack_one(v), jnp.int32(0)
        if count := self._last_differentiated:
            _, (solutions, derivatives) = jax.lax.scan(step, (x, v), length=count)
            frames, tangents = _join(frames, solutions.value), _join(tangents, derivatives.value)
            status = _first(solutions.status)
        frames, later = self._extend(frames, self._last - count)
        tangents = jax.tree.map(
            lambda t, f: jnp.zeros_like(f).at[: len(t)].set(t), tangents, frames
        )
        value, tangent = jax.jvp(self._select, (frames,), (tangents,))
        return Solution(value, first_failure(status, later)), Solution(tangent)

    def _extend(self, frames: State, count: int) -> tuple[State, Int[Array, ""]]:
        """Appends frames by plain solves. After a failure they are NaN, which costs nothing."""

        def step(state: State, _: None) -> tuple[State, Solution]:
            solution = checked_solve(self.stepper, state)
            return _next_state(state, solution), solution

        if count == 0:
            return frames, jnp.int32(0)
        _, solutions = jax.lax.scan(step, trees.take(frames, -1), length=count)
        return _join(frames, solutions.value), _first(solutions.status)

    def _select(self, frames: State) -> Frames:
        frozen, made = jax.lax.stop_gradient(frames), {}
        if self.approximating and self.approximation is not None:
            stack = jax.lax.stop_gradient(self.approximation(trees.take(frozen, 0)))
            expected = jax.tree.map(lambda a: (len(self.approximate), *a.shape[1:]), frames)
            if trees.shapes(stack) != expected:
                raise ValueError(
                    f"`approximation` returns shape {trees.shapes(stack)}, but the frames in "
                    f"`approximate` have {expected}."
                )
            stack = trees.cast(stack, trees.dtype_of(frames))
            made = {frame: trees.take(stack, i) for i, frame in enumerate(self.approximate)}

        def gather(numbers: tuple[int, ...], detached: frozenset[int], made: dict[int, State]):
            pick = lambda n: (
                made[n] if n in made else trees.take(frozen if n in detached else frames, n)
            )
            return jax.tree.map(lambda *a: jnp.stack(a), *map(pick, numbers)) if numbers else None

        target = gather(self._targets, self.detached_targets, {})
        target = target if isinstance(self.target, tuple) else trees.take(target, 0)
        return Frames(gather(self.inputs, self.detached_inputs, made), target)


class _Sweep(eqx.Module):
    """The backward sweep, which picks up each frame's cotangent as it passes."""

    through_selection: Callable
    pullbacks: Pullback | None
    count: int = eqx.field(static=True)

    def __call__(self, w: Frames) -> Solution:
        (cotangents,) = self.through_selection(w)

        def step(later: State, frame: tuple[Pullback, State]):
            gradient = frame[0](later)
            return trees.add(gradient.value, frame[1]), gradient.status

        last = trees.take(cotangents, self.count)
        if self.pullbacks is None:
            return Solution(last)
        earlier = trees.take(cotangents, slice(self.count))
        gradient, status = jax.lax.scan(step, last, (self.pullbacks, earlier), reverse=True)
        return Solution(gradient, _first(status[::-1]))


def _frame_numbers(name: str, frames: Iterable[int]) -> tuple[int, ...]:
    frames = tuple(frames)
    for frame in frames:
        check_count(name, frame, least=0)
    return tuple(np.asarray(frames, int).tolist())


def _next_state(state: State, solution: Solution) -> State:
    if trees.shapes(solution.value) != trees.shapes(state):
        raise ValueError(
            f"A Rollout feeds each output back in, but the oracle maps shape {trees.shapes(state)} "
            f"to {trees.shapes(solution.value)}."
        )
    return solution.value


def _constant(frames: State, _: State) -> State:
    return frames


def _stack_one(state: State) -> State:
    return jax.tree.map(lambda a: a[None], state)


def _join(first: State, second: State) -> State:
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), first, second)


def _first(statuses: Statuses) -> Int[Array, ""]:
    return statuses[jnp.argmax(statuses != 0)]
