"""One model's gradient search, as an audit runs it: briefly, in full, or at a smaller radius.

All of these are the first steps of one compiled program, which maximises the audit's measure.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..attacks.adaptive import Adaptive
from ..attacks.driver import fewest_solves, plan_search, run_search
from ..attacks.objectives import AbstractObjective
from ..attacks.result import AttackResult
from ..attacks.search import Search
from ..core import trees
from ..core.batches import finite_rows, num_floats
from ..core.output_errors import Measure
from ..core.status import Status
from ..metrics.scores import Cases, Judge
from ..oracles.error_operator import ErrorOperator, Evaluation, prepare_operator
from ..oracles.labels import Labelled
from .limits import Limits
from .setup import Indices, Setup

_SWEEP_SHARE = 0.4  # The steps at a smaller radius, as a share of those of the full attack.
_BRIEF_STEPS = 8
_MOST_BRIEF_ATTACKS = 8  # Beyond this many outputs, several share one brief attack.


class WorstOutput(AbstractObjective):
    """The largest error of some outputs.

    Attributes:
        measure: Gives the error of each output.
        focus: True for the outputs that count.
    """

    measure: Measure
    focus: Bool[np.ndarray, " outputs"]
    needs_target: ClassVar[bool] = True
    needs_clean: ClassVar[bool] = False
    stop_gradient: ClassVar[bool] = False

    @staticmethod
    def of_all(measure: Measure) -> WorstOutput:
        """The largest error of any output."""
        return WorstOutput(measure, focus=np.ones(measure.count, bool))

    def in_groups(self, most_groups: int) -> list[WorstOutput]:
        """One objective for each output, or for each group if there are more than so many."""
        groups = np.arange(self.measure.count) % most_groups
        return [trees.replace(self, focus=groups == group) for group in np.unique(groups)]

    def __call__(self, current: Evaluation, clean: Evaluation | None) -> Float[Array, ""]:
        errors = self.measure(current.prediction, current.target)
        return errors[0] if len(errors) == 1 else jnp.max(jnp.where(self.focus, errors, 0))


@dataclasses.dataclass(frozen=True)
class Searches:
    """The searches of one model.

    Attributes:
        brief: The screening. The gradient of the worst output says nothing about the others, one
            of which may be about to fail. So each output, or group of outputs, has its own search.
        full: The attack on the most promising inputs.
        sweep: The attack at each smaller radius.
        shortest_solves: The solves of the shortest search that is worth running.
    """

    brief: tuple[Search, ...]
    full: Search
    sweep: Search
    shortest_solves: int


def plan_searches(
    setup: Setup, judge: Judge, model: Callable, *, steps: int | None, max_solves: int | None = None
) -> Searches:
    """The searches of one model. `steps` and `max_solves` are those of its full attack."""
    error = prepare_operator(ErrorOperator(model, setup.oracle, judge.output_scale), setup.xs)
    objective = WorstOutput.of_all(judge.measure)
    size = num_floats(setup.xs)
    shortest_solves = fewest_solves(error, objective, size=size)
    search = plan_search(
        error,
        objective,
        Adaptive(),
        size=size,
        steps=steps,
        max_solves=None if max_solves is None else max(max_solves, shortest_solves),
        warm_start=True,
        history=True,
    )

    brief = []
    for focused in objective.in_groups(_MOST_BRIEF_ATTACKS):
        landscape = trees.replace(search.landscape, objective=focused)
        brief.append(trees.replace(search, landscape=landscape).stopping_after(_BRIEF_STEPS))
    return Searches(
        brief=tuple(brief),
        full=search.stopping_after(search.steps),
        sweep=search.stopping_after(max(round(_SWEEP_SHARE * search.steps), _BRIEF_STEPS)),
        shortest_solves=shortest_solves,
    )


def count_solves(*searches: Search) -> int:
    """The most solves that these searches take at one input."""
    return sum(search.most_solves(warm_start=True) for search in searches)


def run(
    setup: Setup,
    limits: Limits,
    search: Search,
    samples: Indices,
    *,
    stage: str,
    share: float = 1.0,
    init: PyTree[np.ndarray] | None = None,
) -> AttackResult:
    """Searches within a share of these inputs' radii, from `init` or from the inputs themselves."""
    xs = setup.inputs_at(samples)
    result = run_search(
        search,
        setup.constraint_at(samples),
        xs,
        setup.share_of(setup.radii[samples], share),
        setup.keys_at(samples),
        xs if init is None else init,
        chunk_size=setup.chunk_size,
        devices=setup.devices,
    )
    result = jax.device_get(result)
    limits.record(stage, result.num_solves.sum())
    return trees.replace(result, status=_without_harmless_flatness(result))


def _without_harmless_flatness(result: AttackResult) -> Int[np.ndarray, " samples"]:
    """The statuses, but `OK` where the error is zero, so that a gradient of zero is the truth."""
    harmless = (result.status == Status.NO_GRADIENT) & (result.objective == 0)
    return np.where(harmless, np.int32(Status.OK), result.status)


def as_cases(judge: Judge, samples: Indices, result: AttackResult) -> Cases:
    """The points that a search returned. A search that failed may still have found an error."""
    is_valid = finite_rows((result.labels, result.predictions))
    status = np.where(is_valid, np.int32(Status.OK), result.status)
    pairs = Labelled(model_inputs=result.model_inputs, labels=result.labels, status=status)  # pyright: ignore
    return judge.compare(samples, result.inputs, pairs, result.predictions)
