"""Where the pairs of each training step come from."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from ..attacks.constraints import Region, Scalar, Vector
from ..attacks.driver import plan_search
from ..attacks.gradients import Landscape
from ..attacks.objectives import AbstractObjective, Discrepancy
from ..attacks.rules import AbstractRule, Replace
from ..error import ErrorOperator
from ..labels import Labelled
from ..status import Status, first_failure, require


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
    """Makes a training pair near one clean input, given the current model."""

    def init(self, region: Region) -> Any:
        """One sample's memory before its first draw: a pytree of arrays."""
        return None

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
        if not 0 <= self.jitter <= 1:
            raise ValueError(f"`jitter` must be from 0 to 1, but is {self.jitter}.")

    def draw(self, error: ErrorOperator, region: Region, memory: None, key: PRNGKeyArray) -> Draw:
        budget_key, search_key = jax.random.split(key)
        region = _with_random_radius(region, 1 - self.jitter, 1 + self.jitter, budget_key)
        search = plan_search(
            error, self.objective, self.rule, size=region.unit.size, steps=self.steps
        )
        result = search.run(region, search_key, None)
        pair = Labelled(result.model_inputs, result.labels, result.status)
        return Draw(pair, result.inputs, result.num_solves, None)


class Reuse(AbstractSource):
    """The default: one attack step an epoch, whose own solve is the label.

    Each sample keeps its perturbation from one epoch to the next, so a strong attack builds up at
    the price of one solve and one VJP a pair. Each step draws its budget uniformly between zero
    and the radius.

    Attributes:
        reset: The chance, in each epoch, that a sample returns to its clean input.
    """

    reset: float = eqx.field(default=0.2, static=True)

    def __check_init__(self):
        if not 0 <= self.reset <= 1:
            raise ValueError(f"`reset` must be from 0 to 1, but is {self.reset}.")

    def init(self, region: Region) -> Vector:
        return region.origin

    def draw(self, error: ErrorOperator, region: Region, memory: Vector, key: PRNGKeyArray) -> Draw:
        read_key, budget_key, reset_key = jax.random.split(key, 3)
        landscape = Landscape(error, Discrepancy(), directions=min(memory.size, 8))
        reading = landscape.read(region, memory, None, region.origin, read_key)
        evaluation = reading.evaluation
        guided = reading.usable & reading.model_responds
        g = jnp.where(guided, reading.probe.gradient, region.random_direction(read_key))
        z = _with_random_radius(region, 0, 1, budget_key).boundary(g)
        restart = jax.random.bernoulli(reset_key, self.reset) | (reading.status != 0)
        status = first_failure(require(region.valid, Status.INVALID_INPUT), reading.status)
        pair = Labelled(evaluation.model_input, evaluation.target, status)
        return Draw(pair, evaluation.input, jnp.int32(landscape.solves), jnp.where(restart, 0, z))


def _with_random_radius(region: Region, low: float, high: float, key: PRNGKeyArray) -> Region:
    factor: Scalar = jax.random.uniform(key, (), region.radius.dtype, low, high)
    return Region(region.constraint, region.x, factor * region.radius)
