"""Where the pairs of each training step come from."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from ..attacks.driver import plan_search
from ..attacks.gradients import Landscape
from ..attacks.objectives import AbstractObjective, Discrepancy
from ..attacks.rules import AbstractRule, Replace
from ..attacks.search import Search
from ..constraints.protocol import Region, Scalar, Vector
from ..core.arguments import check_share
from ..core.norms import normalise
from ..core.status import Status, first_failure, require
from ..oracles.error_operator import ErrorOperator
from ..oracles.labels import Labelled


class Draw(eqx.Module):
    """One sample's pair for this epoch.

    Attributes:
        pair: The model's input, its label and their status.
        input: The input that the oracle solved.
        num_solves: The solver calls that it took.
        memory: What the source keeps for this sample's next draw.
    """

    pair: Labelled
    input: PyTree[Array]
    num_solves: Int[Array, ""]
    memory: Any


class AbstractSource(eqx.Module):
    """Makes a training pair near one clean input, given the current model.

    Attributes:
        keeps_label: Whether the clean input's label replaces that of each draw.
    """

    keeps_label: ClassVar[bool] = False

    def init(self, region: Region) -> Any:
        """One sample's memory before its first draw: a pytree of arrays."""
        return None

    def most_solves(self, error: ErrorOperator, size: int) -> int:
        """The most that a draw takes for an input of this size, so that a limit is never passed."""
        return 1

    @abc.abstractmethod
    def draw(self, error: ErrorOperator, region: Region, memory: Any, key: PRNGKeyArray) -> Draw:
        """This epoch's pair for one sample."""


class Attacked(AbstractSource):
    """The paper's method: attack each input afresh in every epoch, and train on the result.

    Attributes:
        objective: What the attack maximises. The label is always the oracle's.
        rule: How it steps.
        steps: Its gradient evaluations.
        jitter: Each draw scales the radius by a uniform factor within this distance of 1.
    """

    objective: AbstractObjective = Discrepancy()
    rule: AbstractRule = Replace()
    steps: int = eqx.field(default=5, static=True)
    jitter: float = eqx.field(default=0.0, static=True)

    def __check_init__(self):
        check_share("jitter", self.jitter)

    def _search(self, error: ErrorOperator, size: int) -> Search:
        return plan_search(error, self.objective, self.rule, size=size, steps=self.steps)

    def most_solves(self, error: ErrorOperator, size: int) -> int:
        return self.steps * self._search(error, size).landscape.solves + 2

    def draw(self, error: ErrorOperator, region: Region, memory: None, key: PRNGKeyArray) -> Draw:
        budget_key, search_key = jax.random.split(key)
        region = with_jitter(region, self.jitter, budget_key)
        result = self._search(error, region.unit.size).run(region, search_key, None)
        pair = Labelled(result.model_inputs, result.labels, result.status)
        return Draw(pair, result.inputs, result.num_solves, None)


class Reuse(AbstractSource):
    """The default: one attack step an epoch, whose own solve is the label.

    Each sample keeps its perturbation from one epoch to the next, so a strong attack builds up at
    the price of one solve and one VJP a pair. Each step draws its budget between zero and the
    radius, as the fourth root of a uniform number: errors are largest near the boundary.

    Attributes:
        reset: The chance, in each epoch, that a sample returns to its clean input.
    """

    reset: float = eqx.field(default=0.2, static=True)

    def __check_init__(self):
        check_share("reset", self.reset)

    def init(self, region: Region) -> Vector:
        return region.origin

    def _landscape(self, error: ErrorOperator, size: int) -> Landscape:
        return Landscape(error, Discrepancy(), directions=min(size, 8))

    def most_solves(self, error: ErrorOperator, size: int) -> int:
        return self._landscape(error, size).solves

    def draw(self, error: ErrorOperator, region: Region, memory: Vector, key: PRNGKeyArray) -> Draw:
        read_key, budget_key, reset_key = jax.random.split(key, 3)
        landscape = self._landscape(error, memory.size)
        reading = landscape.read(region, memory, None, region.origin, read_key)
        evaluation = reading.evaluation
        guided = reading.usable & reading.model_responds
        g = jnp.where(guided, reading.probe.gradient, region.random_direction(read_key))
        if region.constraint.discrete:  # A gradient ranks flips poorly, so favour those in place.
            g = normalise(g) + 3 * memory / memory.size**0.5
        share = jax.random.uniform(budget_key, (), region.radius.dtype) ** 0.25
        z = _scaled(region, share).boundary(g)
        restart = jax.random.bernoulli(reset_key, self.reset) | (reading.status != 0)
        status = first_failure(require(region.valid, Status.INVALID_INPUT), reading.status)
        pair = Labelled(evaluation.model_input, evaluation.target, status)
        return Draw(pair, evaluation.input, jnp.int32(landscape.solves), jnp.where(restart, 0, z))


def with_jitter(region: Region, jitter: float, key: PRNGKeyArray) -> Region:
    """The region, with its radius scaled by a uniform factor within `jitter` of 1."""
    return _scaled(region, jax.random.uniform(key, (), region.radius.dtype, 1 - jitter, 1 + jitter))


def _scaled(region: Region, factor: Scalar) -> Region:
    return Region(region.constraint, region.x, factor * region.radius)
