"""Sources: how each training pair is made from a clean input and the current model."""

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

_REUSE_DIRECTIONS = 8  # Finite differences in each of `Reuse`'s gradients, if there is no VJP.


class Draw(eqx.Module):
    """What `AbstractSource.draw` returns: the training pair for one clean input in one epoch.

    Attributes:
        pair: The model's input, its label and their status.
        input: The input that the oracle solved. It is the model's input, except in a `Rollout`.
        num_solves: The solver calls that the draw took.
        memory: What the source keeps for this sample's next draw, shaped as `init` made it.
    """

    pair: Labelled
    input: PyTree[Array]
    num_solves: Int[Array, ""]
    memory: Any


class AbstractSource(eqx.Module):
    """Makes a training pair near one clean input, given the current model.

    A new source implements `draw`. It also overrides `init` if it remembers anything from one
    epoch to the next, and `most_solves` if a draw can take more than one solve. Both `init` and
    `draw` see a single sample, and must work under `jax.jit` and `jax.vmap`.

    Attributes:
        keeps_label: Whether the clean input's label replaces that of each draw. The default is
            false.
    """

    keeps_label: ClassVar[bool] = False

    def init(self, region: Region) -> Any:
        """One sample's memory before its first draw: a pytree of arrays, or by default `None`."""
        return None

    def most_solves(self, error: ErrorOperator, size: int) -> int:
        """The most solver calls that one draw can take, for an input with `size` entries.

        `train` refuses a `max_solves` that does not leave this many for the first pair.
        """
        return 1

    @abc.abstractmethod
    def draw(self, error: ErrorOperator, region: Region, memory: Any, key: PRNGKeyArray) -> Draw:
        """Makes this epoch's pair for one sample.

        Args:
            error: The current model and the oracle.
            region: The clean input, and the inputs that are allowed around it.
            memory: That of this sample's last `Draw`, or at first what `init` returned.
            key: A key that no other sample or epoch gets.
        """


class Attacked(AbstractSource):
    """The paper's method: attack each input afresh in every epoch, and train on the result.

    ```python
    import equinox as eqx

    oracle, key = oa.FunctionOracle(jnp.sin), jax.random.key(0)
    xs = jax.random.uniform(key, (32, 1))
    model = eqx.nn.Linear(1, 1, key=key)
    oa.train(model, oracle, xs, oa.LpBall(0.5), key=key, epochs=2, source=oa.Attacked(steps=5))
    ```

    With the defaults a pair takes six solves, of which only the last becomes a label. So at equal
    cost the default source, [`Reuse`][oracle_adv.Reuse], usually gives the better model.

    Attributes:
        objective: What the attack maximises. The default is the true error, `Discrepancy()`.
            Whatever it is, the label is the oracle's.
        rule: How the attack steps. The default is `Replace()`.
        steps: The gradient evaluations of each attack. The default is 5.
        jitter: Each draw scales the radius by a uniform factor within this distance of 1. The
            default is 0.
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
        # Besides its steps, a search may solve the clean input, and it labels its result.
        return self.steps * self._search(error, size).landscape.solves + 2

    def draw(self, error: ErrorOperator, region: Region, memory: None, key: PRNGKeyArray) -> Draw:
        radius_key, search_key = jax.random.split(key)
        region = with_jitter(region, self.jitter, radius_key)
        result = self._search(error, region.unit.size).run(region, search_key, None)
        return Draw(
            pair=Labelled(result.model_inputs, result.labels, result.status),
            input=result.inputs,
            num_solves=result.num_solves,
            memory=None,
        )


class Reuse(AbstractSource):
    """The default source: it takes one attack step an epoch, and that step's solve is the label.

    Each sample keeps its perturbation from one epoch to the next, so a strong attack builds up at
    the price of one solve and one VJP a pair. A draw solves at the kept perturbation, which gives
    both this epoch's pair and the gradient that sets the next perturbation.

    The size of that perturbation is the radius times the fourth root of a uniform number. So all
    sizes occur, but most lie near the boundary, where errors are largest. In a `Box`, half of the
    next points come from anywhere in it instead, and the others from a short step uphill.

    Where the gradient is zero or fails, the step is random and costs nothing more. If the oracle
    has no VJP at all, each draw spends up to 8 more solves on finite differences. There
    [`train`][oracle_adv.train] does not use this source, unless you pass `source=Reuse()`.

    Attributes:
        reset: The chance, in each epoch, that a sample returns to its clean input. The default is
            0.2.
    """

    reset: float = eqx.field(default=0.2, static=True)

    def __check_init__(self):
        check_share("reset", self.reset)

    def init(self, region: Region) -> Vector:
        return region.origin

    def _landscape(self, error: ErrorOperator, size: int) -> Landscape:
        return Landscape(error, Discrepancy(), directions=min(size, _REUSE_DIRECTIONS))

    def most_solves(self, error: ErrorOperator, size: int) -> int:
        return self._landscape(error, size).solves

    def draw(self, error: ErrorOperator, region: Region, memory: Vector, key: PRNGKeyArray) -> Draw:
        read_key, radius_key, reset_key = jax.random.split(key, 3)
        landscape = self._landscape(error, memory.size)
        reading = landscape.read(region, memory, None, region.origin, read_key)

        has_gradient = reading.usable & reading.model_responds
        fallback = region.random_direction(read_key)
        direction = jnp.where(has_gradient, reading.probe.gradient, fallback)
        if region.constraint.discrete:  # A gradient ranks flips poorly, so favour those in place.
            direction = normalise(direction) + 3 * memory / memory.size**0.5
        share = jax.random.uniform(radius_key, (), region.radius.dtype) ** 0.25
        perturbation = _scaled(region, share).boundary(direction)
        if region.ranged is not None:
            wandered = _wander(region, memory, direction, jax.random.fold_in(key, 1))
            perturbation = jnp.where(region.ranged, wandered, perturbation)
        restart = jax.random.bernoulli(reset_key, self.reset) | (reading.status != 0)

        evaluation = reading.evaluation
        status = first_failure(require(region.valid, Status.INVALID_INPUT), reading.status)
        return Draw(
            pair=Labelled(evaluation.model_input, evaluation.target, status),
            input=evaluation.input,
            num_solves=jnp.int32(landscape.solves),
            memory=jnp.where(restart, 0, perturbation),
        )


def _wander(region: Region, z: Vector, uphill: Vector, key: PRNGKeyArray) -> Vector:
    """The next point in a design space: one from anywhere, or as often a short step uphill."""
    point_key, choice_key = jax.random.split(key)
    anywhere = region.spread(jax.random.uniform(point_key, z.shape, z.dtype))
    share = jax.random.uniform(choice_key, (), z.dtype)
    return jnp.where(share < 0.5, region.move(z, uphill, share * region.radius / 2), anywhere)


def with_jitter(region: Region, jitter: float, key: PRNGKeyArray) -> Region:
    """The region, with its radius scaled by a uniform factor within `jitter` of 1."""
    factor = jax.random.uniform(key, (), region.radius.dtype, minval=1 - jitter, maxval=1 + jitter)
    return _scaled(region, factor)


def _scaled(region: Region, factor: Scalar) -> Region:
    return Region(region.constraint, region.x, factor * region.radius)
