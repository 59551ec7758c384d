"""Finding out whether an attack may follow a model's own derivative."""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray, PyTree

from ..constraints.protocol import AbstractConstraint
from ..core import trees
from ..core.batches import as_rows
from ..execution.tracing import trace_scope
from ..oracles import tasks
from ..oracles.derivatives import why_no_vjp
from ..oracles.error_operator import as_oracle
from ..oracles.labels import label
from ..oracles.protocol import AbstractOracle
from ..oracles.wrappers import WithoutDerivatives
from .directions import draw_segments, generator
from .integrals import Outcome, compare_integral
from .rows import RowOracle, from_rows
from .surroundings import Segment, surroundings_of_each

_LINES_PER_LEAF = 6
_TOLERANCE = 0.02
_RESOLUTIONS = (16, 64, 256)

_Line = tuple[str, Segment]  # With the name of the leaf of the input that it moves.


@dataclasses.dataclass(frozen=True)
class ModelExamination:
    """What `examine_model` found.

    Attributes:
        model: The model to attack: the one given, or that one declared as having no derivatives.
        lacks_derivative: Whether a search must do without its gradient.
        detail: What was found, as a sentence for a report.
        num_solves: The solver calls that it took. There are none unless the solver makes the
            model's input.
    """

    model: Callable
    lacks_derivative: bool
    detail: str
    num_solves: int


def without_derivatives(model: Callable) -> AbstractOracle:
    """The same model, declared as having no derivatives."""
    return WithoutDerivatives(as_oracle(model))


def most_solves_to_examine_model(oracle: AbstractOracle, xs: PyTree) -> int:
    """The most solves that `examine_model` takes for a batch like this, whatever its length."""
    if not tasks.calls_solver(tasks.inputs_only(oracle)):
        return 0
    return 2 * _LINES_PER_LEAF * len(jax.tree.leaves(xs))


@trace_scope()
def examine_model(
    model: Callable,
    oracle: AbstractOracle,
    xs: PyTree[np.ndarray],
    constraint: AbstractConstraint,
    radii: Float[np.ndarray, " batch"],
    *,
    key: PRNGKeyArray,
    chunk_size: int | None,
) -> ModelExamination:
    """Tests a model's VJP across the allowed sets, and gives it up if it misses part of the change.

    Args:
        model: Any callable on one sample.
        oracle: The solver. It is called only if it makes the model's input, as a `Rollout` does.
        xs: A few inputs that the oracle can solve.
        constraint: The constraint for these inputs. No call leaves its bounds or its mask.
        radii: The constraint's radius at each input.
        key: Draws the directions that are tested.
        chunk_size: That of the caller's other work, whose compiled model this then shares.
    """
    rng = generator(key)
    places = surroundings_of_each(constraint, xs, radii)
    lines: list[_Line] = []
    for place in itertools.islice(itertools.cycle(places), _LINES_PER_LEAF):
        lines.extend(draw_segments(place, rng).items())
    model_input, num_solves = places[0].x, 0
    if lines and not tasks.model_reads_input(oracle):
        lines, model_input, num_solves = _as_the_model_reads(lines, oracle, model_input, chunk_size)

    declared = as_oracle(model)
    if not any(np.any(segment.start != segment.end) for _, segment in lines):
        detail = "No small change of the input is allowed, so its derivative was not tested."
        return ModelExamination(model, not declared.has_vjp, detail, num_solves)
    function = RowOracle(declared, model_input, chunk_size)
    fault = _find_fault(function, lines, rng)
    if fault is None:
        detail = "Its derivative agrees with finite differences."
        return ModelExamination(model, False, detail, num_solves)

    return ModelExamination(
        model=without_derivatives(model) if declared.has_vjp else declared,
        lacks_derivative=True,
        detail=f"{fault}, so the search does without one.",
        num_solves=num_solves,
    )


def _as_the_model_reads(
    lines: list[_Line], oracle: AbstractOracle, x: PyTree, chunk_size: int | None
) -> tuple[list[_Line], PyTree, int]:
    """The lines between what the solver makes of the ends, one such model input, and the solves."""
    oracle = tasks.inputs_only(oracle)
    ends = from_rows(np.concatenate([segment for _, segment in lines]), x)
    model_inputs = jax.device_get(label(oracle, ends, chunk_size=chunk_size).model_inputs)
    pairs = as_rows(model_inputs).reshape(len(lines), 2, -1)
    solved = [
        (name, Segment(*pair))
        for (name, _), pair in zip(lines, pairs, strict=True)
        if np.isfinite(pair).all()
    ]
    return solved, trees.take(model_inputs, 0), 2 * len(lines) if tasks.calls_solver(oracle) else 0


def _find_fault(function: RowOracle, lines: list[_Line], rng: np.random.Generator) -> str | None:
    """Why the VJP cannot be relied on, or `None`."""
    if not function.prepared.has_vjp:
        return "It has no derivative"
    if why_no_vjp(function.prepared, function.input) is not None:
        return "JAX cannot differentiate it in reverse mode"

    outcomes: dict[str, set[Outcome]] = {}
    for name, segment in lines:
        found = compare_integral(
            function, segment, rng, tolerance=_TOLERANCE, resolutions=_RESOLUTIONS
        )
        if found.outcome is Outcome.NOT_FINITE:
            return f"Its derivative in {name} is not finite"
        if found.outcome is Outcome.DIFFERS:
            return f"Its derivative in {name} does not account for all of its change"
        outcomes.setdefault(name, set()).add(found.outcome)

    for name, seen in outcomes.items():
        if Outcome.UNDECIDED in seen and Outcome.AGREES not in seen:
            return f"Its derivative in {name} could not be confirmed"
    if all(seen == {Outcome.FLAT} for seen in outcomes.values()):
        return "It is flat near these inputs"
    return None
