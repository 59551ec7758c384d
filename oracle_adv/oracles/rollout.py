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
from ..core.unrolling import unroll
from ..execution.snapshots import snapshot
from ..execution.switches import host_switches
from . import tasks
from .calls import Pullback, checked_jvp, checked_solve, checked_vjp
from .paid import external_solvers
from .protocol import AbstractOracle, AbstractTimeOracle, GridLayout, prepare, prepare_for_one
from .tasks import AbstractTask
from .wrappers import Resampled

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


class Rollout(AbstractTask):
    """Rolls an oracle forward from frame 0, and hands out frames as the model's input and target.

    One rollout and one backward sweep serve all frames. The rollout ends at the last frame that
    it must solve, and derivatives end at the last that is differentiated. Around a solver outside
    JAX, each frame counts towards the `max_solves` of `audit` and `train`.

    It is for a model whose *input* the solver makes. For a one-step model that is applied to its
    own output, give `audit` and `train` the solver of one step and a `horizon` instead.

    Example:
        ```python
        task = oa.Rollout(oa.FunctionOracle(lambda u: u / 2), inputs=[0, 1], target=3)
        pairs = oa.label(task, np.array([[8.0]]))
        print(pairs.model_inputs.ravel(), pairs.labels.ravel())  # -> [8. 4.] [1.]
        ```

    Args:
        oracle: A time-dependent oracle.
        interval: The time between frames. By default one solve of `oracle` makes the next
            frame, so any oracle whose output is shaped like its input serves.
        inputs: The frames that the model reads, stacked on axis 0 in this order.
        target: The frame that it is scored on, or several, which are stacked.
        detach: Frames that carry no derivative, as inputs or as targets. By default all do.
        approximate: Input frames that an attack's search replaces by an approximation, with no
            derivative. Results are still labelled with the true frames. By default there are
            none.
        approximation: A function from frame 0 to those frames, stacked in the order of
            `approximate`, such as a look-up or a coarse solve with `grid_tolerance=None`. The
            default is the clean input's own frames.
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
        self.stepper = oracle if interval is None else _over(oracle, interval)
        self.inputs = _frame_numbers("inputs", inputs)
        targets = _frame_numbers("target", target if isinstance(target, Iterable) else [target])
        if not self.inputs or not targets:
            raise ValueError("`inputs` and `target` must each name at least one frame.")
        self.target = targets if isinstance(target, Iterable) else targets[0]

        detached = frozenset(_frame_numbers("detach", detach))
        if unused := detached.difference(self.inputs, targets):
            raise ValueError(f"`detach` names frame {min(unused)}, which is no input or target.")
        self.detached_inputs = detached
        self.detached_targets = detached

        self.approximate = _frame_numbers("approximate", approximate)
        if unused := set(self.approximate).difference(self.inputs):
            raise ValueError(f"`approximate` names frame {min(unused)}, which is no input.")
        if approximation is not None and not self.approximate:
            raise ValueError(
                "`approximation` needs `approximate` to name the frames that it makes."
            )
        self.approximation = approximation
        self.approximating = False  # It is true only in the copy that `for_search` makes.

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
        return tasks.exact_derivatives(self.stepper)

    @property
    def detaches(self) -> bool:
        return bool(self.detached_inputs or self.detached_targets.intersection(self._targets))

    @property
    def calls_solver(self) -> bool:
        return self._last_solved > 0

    @property
    def calls_per_solve(self) -> int:
        if not host_switches(self.stepper):
            return 1
        return max(1, self._last_solved) * tasks.calls_per_solve(self.stepper)

    @property
    def output_mask(self) -> PyTree | None:
        def for_each_target(leaf: np.ndarray) -> np.ndarray:
            return leaf[None] if leaf.ndim and isinstance(self.target, tuple) else leaf

        return jax.tree.map(for_each_target, tasks.output_mask_of(self.stepper))

    def with_output_mask(self, mask: PyTree) -> Rollout:
        def in_any_target(leaf: np.ndarray) -> np.ndarray:
            return (
                np.any(leaf, axis=0) if np.ndim(leaf) and isinstance(self.target, tuple) else leaf
            )

        stepper = tasks.with_output_mask(self.stepper, jax.tree.map(in_any_target, mask))
        return trees.replace(self, stepper=stepper)

    @property
    def approximates(self) -> bool:
        return bool(self.approximate)

    @property
    def grid(self) -> GridLayout | None:
        return tasks.grid_of(self.stepper)

    def split(self, x: State, value: Frames) -> tuple[PyTree, PyTree]:
        return value.inputs, value.target

    def inputs_only(self) -> Rollout:
        return trees.replace(self, target=())

    def detach_target(self) -> Rollout:
        return trees.replace(self, detached_targets=frozenset(self._targets))

    def for_search(self, clean_model_input: State) -> Rollout:
        approximation = self.approximation
        if approximation is None:
            rows = np.array([self.inputs.index(frame) for frame in self.approximate], int)
            approximation = jax.tree_util.Partial(_constant, trees.take(clean_model_input, rows))
        return trees.replace(self, approximation=approximation, approximating=True)

    def refined(self) -> AbstractOracle | None:
        stepper = self.stepper.refined()
        if stepper is None:
            return None
        exact = trees.replace(self, approximate=(), approximation=None)
        if isinstance(stepper, Resampled):  # The state stays on the fine grid between frames.
            return Resampled(trees.replace(exact, stepper=stepper.oracle), stepper.num_points)
        return trees.replace(exact, stepper=stepper)

    def advice(self, x: State, status: Status) -> str:
        stepper, x = prepare_for_one(self.stepper, x)
        for frame in range(self._last_solved):
            solution = checked_solve(stepper, x)
            if not solution.ok:
                advice = self.stepper.advice(x, Status(int(solution.status)))
                return f"The step from frame {frame} failed. {advice}".strip()
            x = solution.value
        return ""

    def solve(self, x: State) -> Solution:
        frames, status = self._extend(_stack_one(x), self._last_solved)
        return Solution(self._select(frames), status)

    def solve_vjp(self, x: State) -> tuple[Solution, Pullback]:
        def step(state: State) -> tuple[State, tuple[Solution, Pullback]]:
            solution, pullback = checked_vjp(self.stepper, state)
            return _next_state(state, solution), (solution, pullback)

        count = self._last_differentiated
        frames, status, pullbacks = _stack_one(x), jnp.int32(Status.OK), None
        if count > 0:
            _, (solutions, pullbacks) = unroll(step, x, count, recompute=False)
            frames, status = _join(frames, solutions.value), _first(solutions.status)
        frames, later_status = self._extend(frames, self._last_solved - count)
        value, through_selection = jax.vjp(self._select, frames)
        pullback = _BackwardSweep(through_selection, pullbacks, count)
        return Solution(value, first_failure(status, later_status)), pullback

    def solve_jvp(self, x: State, v: State) -> tuple[Solution, Solution]:
        def step(pair: tuple[State, State]) -> tuple[tuple, tuple[Solution, Solution]]:
            state, direction = pair
            solution, tangent = checked_jvp(self.stepper, state, direction)
            return (_next_state(state, solution), tangent.value), (solution, tangent)

        def pad(tangents: Array, frames: Array) -> Array:
            return jnp.zeros_like(frames).at[: len(tangents)].set(tangents)

        count = self._last_differentiated
        frames, tangents, status = _stack_one(x), _stack_one(v), jnp.int32(Status.OK)
        if count > 0:
            _, (solutions, derivatives) = unroll(step, (x, v), count, recompute=False)
            frames, status = _join(frames, solutions.value), _first(solutions.status)
            tangents = _join(tangents, derivatives.value)
        frames, later_status = self._extend(frames, self._last_solved - count)
        value, tangent = jax.jvp(self._select, (frames,), (jax.tree.map(pad, tangents, frames),))
        return Solution(value, first_failure(status, later_status)), Solution(tangent)

    @property
    def _targets(self) -> tuple[int, ...]:
        return self.target if isinstance(self.target, tuple) else (self.target,)

    @property
    def _solved_inputs(self) -> set[int]:
        return set(self.inputs).difference(self.approximate if self.approximating else ())

    @property
    def _last_solved(self) -> int:
        return max([0, *self._solved_inputs, *self._targets])

    @property
    def _last_differentiated(self) -> int:
        inputs = self._solved_inputs - self.detached_inputs
        targets = set(self._targets) - self.detached_targets
        return max(inputs | targets, default=0)

    def _extend(self, frames: State, count: int) -> tuple[State, Int[Array, ""]]:
        """Appends frames by plain solves. After a failure they are NaN, which costs nothing."""

        def step(state: State) -> tuple[State, Solution]:
            solution = checked_solve(self.stepper, state)
            return _next_state(state, solution), solution

        if count == 0:
            return frames, jnp.int32(Status.OK)
        _, solutions = unroll(step, trees.take(frames, -1), count, recompute=False)
        return _join(frames, solutions.value), _first(solutions.status)

    def _select(self, frames: State) -> Frames:
        """Picks the model's input and its target from all the frames that were solved."""
        frozen = jax.lax.stop_gradient(frames)
        approximated = self._approximated_frames(frozen)

        def solved(number: int, detached: frozenset[int]) -> State:
            return trees.take(frozen if number in detached else frames, number)

        inputs = [
            approximated[number] if number in approximated else solved(number, self.detached_inputs)
            for number in self.inputs
        ]
        targets = [solved(number, self.detached_targets) for number in self._targets]
        target = _stack(targets) if isinstance(self.target, tuple) else targets[0]
        return Frames(_stack(inputs), target)

    def _approximated_frames(self, frames: State) -> dict[int, State]:
        if not self.approximating or self.approximation is None:
            return {}
        stack = jax.lax.stop_gradient(self.approximation(trees.take(frames, 0)))
        expected = jax.tree.map(lambda leaf: (len(self.approximate), *leaf.shape[1:]), frames)
        if trees.shapes(stack) != expected:
            raise ValueError(
                f"`approximation` returns shape {trees.shapes(stack)}, but the frames in "
                f"`approximate` have {expected}."
            )
        stack = trees.cast(stack, trees.dtype_of(frames))
        return {frame: trees.take(stack, row) for row, frame in enumerate(self.approximate)}


@prepare.register
def _prepare_rollout(rollout: Rollout, xs: PyTree[Array]) -> AbstractOracle:
    for solver in external_solvers(rollout.stepper):
        solver.hold_states(rollout._last_differentiated * tasks.calls_per_solve(rollout.stepper))
    approximation = rollout.approximation
    if approximation is not None:
        approximation = snapshot(approximation, trees.like_sample(xs))
    return trees.replace(rollout, stepper=prepare(rollout.stepper, xs), approximation=approximation)


class _BackwardSweep(eqx.Module):
    """The pullback of a rollout, which picks up each frame's cotangent as it passes that frame."""

    through_selection: Callable
    pullbacks: Pullback | None  # One for each step, stacked on a leading axis.
    count: int = eqx.field(static=True)

    def __call__(self, w: Frames) -> Solution:
        (cotangents,) = self.through_selection(w)

        def step(later: State, frame: tuple[Pullback, State]) -> tuple[State, Int[Array, ""]]:
            pullback, own = frame
            gradient = pullback(later)
            return trees.add(gradient.value, own), gradient.status

        last = trees.take(cotangents, self.count)
        if self.pullbacks is None:
            return Solution(last)
        earlier = trees.take(cotangents, slice(self.count))
        gradient, statuses = jax.lax.scan(step, last, (self.pullbacks, earlier), reverse=True)
        return Solution(gradient, _first(statuses[::-1]))


def _over(oracle: AbstractOracle, interval: float) -> AbstractOracle:
    """The oracle advancing by this interval, through any wrappers around it."""
    check_positive("interval", interval)
    if isinstance(oracle, tasks.AbstractWrapper):
        return oracle.map_inner(lambda inner: _over(inner, interval))
    if not isinstance(oracle, AbstractTimeOracle):
        raise TypeError(
            f"A {type(oracle).__name__} has no time to divide. Leave out `interval` to make each "
            "frame by one solve of it."
        )
    return oracle.over(interval)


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


def _stack(states: list[State]) -> State | None:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *states) if states else None


def _stack_one(state: State) -> State:
    return jax.tree.map(lambda a: a[None], state)


def _join(first: State, second: State) -> State:
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), first, second)


def _first(statuses: Statuses) -> Int[Array, ""]:
    """The first failure, or `OK` if there is none."""
    return statuses[jnp.argmax(statuses != 0)]
