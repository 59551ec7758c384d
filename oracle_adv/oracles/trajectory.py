"""A one-step solver, applied to its own outputs."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from ..core import integers, trees
from ..core.arguments import check_count, check_type
from ..core.errors import Argument, ArgumentError
from ..core.status import Solution, Status
from ..core.unrolling import (
    Feedback,
    Output,
    State,
    check_feedback,
    next_state,
    solver_input,
    unroll,
)
from ..execution.snapshots import snapshot
from ..execution.switches import host_switches
from . import tasks
from .calls import CheckedPullback, Pullback, checked_solve, checked_vjp
from .paid import external_solvers
from .protocol import AbstractOracle, prepare, prepare_for_one
from .tasks import AbstractWrapper

Code = Int[Array, ""]


class Trajectory(AbstractWrapper):
    """Maps a state to the outputs of `steps` solves in a row, stacked on axis 0.

    It is the solver's counterpart of `Recurrent` with `all_frames`. Each step counts as one call.

    Args:
        oracle: The solver of one step.
        steps: How many steps to take.
        feedback: How an output makes the next state, as for `next_state`.
    """

    oracle: AbstractOracle
    steps: int = eqx.field(static=True)
    feedback: Feedback

    def __init__(self, oracle: AbstractOracle, steps: int, feedback: Feedback = None):
        check_type("oracle", oracle, AbstractOracle, "FunctionOracle(function)")
        check_count("horizon", steps)
        check_feedback(feedback)
        if not tasks.model_reads_input(oracle):
            raise ArgumentError(
                Argument("horizon"),
                f" needs the solver of one step, but a {type(oracle).__name__} makes the model's "
                "input too. Pass the oracle inside it.",
            )
        self.oracle = oracle
        self.steps = int(steps)
        self.feedback = feedback

    @property
    def has_jvp(self) -> bool:
        return False

    @property
    def calls_per_solve(self) -> int:
        return self.steps * tasks.calls_per_solve(self.oracle)

    @property
    def output_mask(self) -> PyTree | None:
        def for_each_step(leaf: np.ndarray) -> np.ndarray:
            return leaf[None] if leaf.ndim else leaf

        return jax.tree.map(for_each_step, tasks.output_mask_of(self.oracle))

    def with_output_mask(self, mask: PyTree) -> AbstractOracle:
        return self  # The next step reads every entry, so the solver may leave out none.

    def refined(self) -> AbstractOracle | None:
        finer = self.oracle.refined()
        return None if finer is None else trees.replace(self, oracle=finer)

    def advice(self, x: State, status: Status) -> str:
        stepper, _ = prepare_for_one(self.oracle, solver_input(x, self.feedback))
        x = trees.as_floats(x, "x")
        for step in range(1, self.steps + 1):
            read = solver_input(x, self.feedback)
            solution = checked_solve(stepper, read)
            if not solution.ok:
                advice = self.oracle.advice(read, Status(int(solution.status)))
                return f"Step {step} failed. {advice}".strip()
            x = next_state(x, solution.value, self.feedback)
        return ""

    def step(self, state: State) -> tuple[State, Solution]:
        """The next state, and the solve that made it. After a failure, nothing more is solved."""
        output, status = _solve_step(solver_input(state, self.feedback), self.oracle)
        return next_state(state, output, self.feedback), Solution(output, status)

    def solve(self, x: State) -> Solution:
        return Solution(*self._outputs_and_status(x))

    def solve_vjp(self, x: State) -> tuple[Solution, Pullback]:
        outputs, pullback, status = integers.vjp(self._outputs_and_status, x, has_aux=True)
        return Solution(outputs, status), jax.tree_util.Partial(_as_solution, pullback)

    def _outputs_and_status(self, x: State) -> tuple[Output, Code]:
        is_paid_for = bool(host_switches(self.oracle))
        _, solutions = unroll(self.step, x, self.steps, recompute=not is_paid_for)
        return solutions.value, solutions.status[jnp.argmax(solutions.status != 0)]


@prepare.register
def _prepare_trajectory(trajectory: Trajectory, xs: PyTree[Array]) -> AbstractOracle:
    for solver in external_solvers(trajectory.oracle):
        solver.hold_states(trajectory.calls_per_solve)
    feedback, state = trajectory.feedback, trees.like_sample(xs)
    stepper = prepare(trajectory.oracle, solver_inputs(xs, feedback))
    if callable(feedback):
        output = jax.eval_shape(lambda x: checked_solve(stepper, x).value, state)
        feedback = snapshot(feedback, state, output)
    return trees.replace(trajectory, oracle=stepper, feedback=feedback)


def solver_inputs(states: State, feedback: Feedback) -> State:
    """`solver_input` for a batch, of which only the shapes may be known."""

    def newest(windows: Array | jax.ShapeDtypeStruct) -> Array | jax.ShapeDtypeStruct:
        if windows.ndim < 2:
            raise ArgumentError(
                Argument("feedback", "window"),
                " needs an axis of frames after that of the samples.",
            )
        if isinstance(windows, jax.ShapeDtypeStruct):
            return windows.update(shape=(windows.shape[0], *windows.shape[2:]))
        return windows[:, -1]

    return jax.tree.map(newest, states) if feedback == "window" else states


def _as_solution(pullback: Callable, w: Output) -> Solution:
    (gradient,) = pullback(w)
    return Solution(gradient)


@eqx.filter_custom_vjp
def _solve_step(x: State, oracle: AbstractOracle) -> tuple[Output, Code]:
    """One solve with its status, which JAX differentiates through the oracle's own VJP."""
    solution = checked_solve(oracle, x)
    return solution.value, solution.status


@_solve_step.def_fwd
def _forward(
    _: PyTree, x: State, oracle: AbstractOracle
) -> tuple[tuple[Output, Code], CheckedPullback]:
    solution, pullback = checked_vjp(oracle, x)
    return (solution.value, solution.status), pullback


@_solve_step.def_bwd
def _backward(
    pullback: CheckedPullback, cotangents: tuple, _: PyTree, x: State, oracle: AbstractOracle
) -> State:
    w = eqx.combine(cotangents[0], trees.zeros_like(pullback.solution.value))
    return eqx.filter(pullback.entrywise(w).value, jax.tree.map(eqx.is_inexact_array, x))
