"""The search of a design space, which adds spread-out starts to any step rule.

The steps are divided into *rounds*. Each round first tries points from all over the space, and
then lets the rule climb from the best of them. No gradient leads from one category to another, and
finite differences give none for an integer. So some steps of the climb are *swaps*: they give one
such entry of the round's best point another value, and if that is better the climb starts there.

The samples of a batch decide differently, so each decision is a `where` and not a branch.
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..constraints.parameters import sobol
from ..constraints.protocol import Region, Vector
from ..core import trees
from .rules import AbstractRule, Probe

_ROUND_STEPS = 24  # The steps are divided evenly into rounds of at least this many.
_START_SHARE = 0.4  # The share of a round that goes to spread-out starts.
_SWAP_PERIOD = 3  # Every so many steps of a climb is a swap.
_SWAP_CANDIDATES = 8  # A swap draws this many, to find one that changes the input.
_SOBOL_SIZE = 256  # Further entries repeat these coordinates of the sequence, shifted otherwise.


class _State(eqx.Module):
    """What one step hands to the next.

    Attributes:
        count: The steps so far.
        best: The best point of this round.
        climbing: Whether the point that is being evaluated is the rule's.
        latest: The last point of the climb, from which the rule takes its next step.
        rule_state: The rule's state before that step.
        shift: Is added to every Sobol point, so that each sample and key has its own.
        steps: How many steps the search takes.
    """

    count: Int[Array, ""]
    best: Probe
    climbing: Bool[Array, ""]
    latest: Probe
    rule_state: Any
    shift: Vector
    steps: int = eqx.field(static=True)

    @property
    def round_steps(self) -> int:
        return -(-self.steps // max(1, self.steps // _ROUND_STEPS))

    @property
    def num_starts(self) -> int:
        return int(_START_SHARE * self.round_steps)


class Exploring(AbstractRule):
    """Makes a rule search a whole design space. Entries that are not ranged only climb."""

    rule: AbstractRule
    returns_best: ClassVar[bool] = True

    def init(self, region: Region, steps: int) -> _State:
        zero, origin = jnp.zeros_like(region.radius), region.origin
        blank = Probe(z=origin, value=zero - jnp.inf, gradient=origin, weight=zero)
        state = _State(
            count=jnp.int32(0),
            best=blank,
            climbing=jnp.array(False),
            latest=blank,
            rule_state=None,
            shift=origin,
            steps=steps,
        )
        return trees.replace(state, rule_state=self._new_climb(region, state))

    def step(
        self, region: Region, probe: Probe, state: _State, key: PRNGKeyArray
    ) -> tuple[Vector, _State]:
        shift_key, swap_key, rule_key = jax.random.split(key, 3)
        shift = jax.random.uniform(shift_key, probe.z.shape, probe.z.dtype)
        state = trees.replace(state, shift=jnp.where(state.count == 0, shift, state.shift))
        position = state.count % state.round_steps  # In its round, of the point to propose.

        # The first start of a later round replaces the best point of the round before.
        is_new_round = (position == 1) & (state.count > 1) & (state.num_starts > 0)
        is_best = is_new_round | (probe.value > state.best.value)
        best = trees.where(is_best, probe, state.best)
        climbs_anew = is_best & ~state.climbing
        latest = trees.where(climbs_anew | state.climbing, probe, state.latest)
        rule_state = trees.where(climbs_anew, self._new_climb(region, state), state.rule_state)

        stepped = _stepped_entries(region)
        is_flat = jnp.all(best.gradient == 0)
        swap_is_due = (position - state.num_starts) % _SWAP_PERIOD == _SWAP_PERIOD - 1
        swaps = jnp.any(stepped) & (swap_is_due | is_flat)
        starts = (position < state.num_starts) | (is_flat & ~swaps)
        climbing = ~starts & ~swaps

        climb, next_rule_state = self.rule.step(region, latest, rule_state, rule_key)
        # A rule may start again from the clean input, which must not undo a swap.
        climb = jnp.where(stepped & (latest.gradient == 0), latest.z, climb)
        start = jnp.where(_ranged(region), region.spread(_next_start(region, state)), best.z)
        swap = _swap(region, best.z, stepped, swap_key)
        return jnp.select([starts, swaps], [start, swap], climb), trees.replace(
            state,
            count=state.count + 1,
            best=best,
            climbing=climbing,
            latest=latest,
            rule_state=trees.where(climbing, next_rule_state, rule_state),
        )

    def _new_climb(self, region: Region, state: _State) -> Any:
        return self.rule.init(region, state.round_steps - state.num_starts)


def _ranged(region: Region) -> Bool[Array, " size"]:
    ranged = region.ranged
    assert ranged is not None
    return ranged


def _stepped_entries(region: Region) -> Bool[Array, " size"]:
    """The integers and the categories."""
    return _ranged(region) & ~region.constraint.continuous(region.x)


def _next_start(region: Region, state: _State) -> Float[Array, " size"]:
    """A point of the unit cube. Over all rounds, the starts are one shifted Sobol sequence."""
    size = min(state.shift.size, _SOBOL_SIZE)
    points = jnp.asarray(sobol(max(state.steps, 1), size, seed=0), state.shift.dtype)
    round_number, position = jnp.divmod(state.count, state.round_steps)
    coordinate = (jnp.cumsum(_ranged(region), dtype=jnp.int32) - 1) % size
    # Where nothing has a slope, the starts go on, and take their points from the sequence's end.
    row = jnp.where(
        position < state.num_starts,
        round_number * state.num_starts + position,
        round_number * state.num_starts + state.num_starts - 1 - state.count,
    )
    return (points[row, coordinate] + state.shift) % 1


def _swap(region: Region, z: Vector, stepped: Bool[Array, " size"], key: PRNGKeyArray) -> Vector:
    """z with another value in one of the stepped entries."""

    def candidate(key: PRNGKeyArray) -> tuple[Vector, Bool[Array, ""]]:
        entry_key, value_key, share_key = jax.random.split(key, 3)
        entry = jnp.argmax(jnp.where(stepped, jax.random.uniform(entry_key, z.shape, z.dtype), -1))
        anywhere = region.spread(jax.random.uniform(value_key, z.shape, z.dtype))
        # Half of the swaps go only part of the way, to refine an integer of a wide range.
        share = jnp.minimum(2 * jax.random.uniform(share_key, (), z.dtype), 1) ** 2
        swapped = z.at[entry].add(share * (anywhere - z)[entry])
        return swapped, jnp.any(trees.flatten(region.input(swapped)) != current)

    current = trees.flatten(region.input(z))
    candidates, differs = jax.vmap(candidate)(jax.random.split(key, _SWAP_CANDIDATES))
    return candidates[jnp.argmax(differs)]


def rule_for(region: Region, rule: AbstractRule) -> AbstractRule:
    """The rule itself, or in a design space one that explores that too."""
    return rule if region.ranged is None else Exploring(rule)


def needs_no_gradient(region: Region) -> Bool[Array, ""]:
    """Whether every free entry is an integer or a category, which starts and swaps search."""
    if region.ranged is None:
        return jnp.array(False)
    return jnp.all(_stepped_entries(region) | (region.unit == 0))
