"""How many inputs an audit has room to screen and to attack. This is arithmetic, with no state."""

import dataclasses

import numpy as np

FEWEST_ATTACKED = 4  # A pass needs this many full attacks, unless the caller asks for fewer.


@dataclasses.dataclass(frozen=True)
class Costs:
    """The most solves that each stage takes at one input, for all the models together.

    Attributes:
        screening: Of the random changes and the brief attacks.
        attack: Of the full attack.
        shortest_attack: Of the shortest attack that is worth running.
        later: Of the stages that follow, which only describe what the attack found.
    """

    screening: int
    attack: int
    shortest_attack: int
    later: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """What fits into the limits.

    Attributes:
        screened: The number of inputs to screen.
        attacked: The number of inputs to attack in full.
        attack_solves: The solves of one input's attacks, if they must be shorter than usual.
        solves: The solves that all of this takes, with the later stages.
    """

    screened: int
    attacked: int
    attack_solves: int | None
    solves: int

    def attack_gaps(self, wanted: int) -> list[str]:
        """A sentence if the attacks are too short or too few for a pass."""
        if self.attack_solves is None and self.attacked >= min(wanted, FEWEST_ATTACKED):
            return []
        return ["A limit left no room to attack the most promising inputs in full."]


def make_plan(costs: Costs, *, available: float, num_inputs: int, samples: int) -> Plan:
    """Shares out the available solves.

    A pass needs every input screened and a few attacked in full, so those come first. If they do
    not fit, the audit can still find a fault, and gives half the solves to each of the two.

    Args:
        costs: What the stages take at each input.
        available: The solves that the limits leave. It may be infinite.
        num_inputs: The inputs that can be searched.
        samples: The most inputs to attack in full.
    """
    samples = min(samples, num_inputs)
    if available >= solves_to_pass(costs, num_inputs=num_inputs, samples=samples):
        plan = plan_attacks(costs, available - num_inputs * costs.screening, samples=samples)
        screened = num_inputs
    else:
        can_screen = available / 2 >= costs.screening
        share = available / 2 if can_screen else available
        plan = plan_attacks(costs, share, samples=min(FEWEST_ATTACKED, samples))
        rest = available - plan.attacked * (plan.attack_solves or costs.attack)
        screened = int(np.clip(rest / costs.screening, 0, num_inputs))
    return dataclasses.replace(
        plan, screened=screened, solves=plan.solves + screened * costs.screening
    )


def plan_attacks(costs: Costs, available: float, *, samples: int) -> Plan:
    """The plan once the screening is over. Sooner than attack very few, it shortens the attack."""
    fewest, attack = min(FEWEST_ATTACKED, samples), costs.attack
    if available >= fewest * attack:
        attacked = int(np.clip(available / (attack + costs.later), fewest, samples))
    else:
        attacked = int(np.clip(available / costs.shortest_attack, 1, fewest))
        attack = int(np.clip(available / attacked, min(costs.shortest_attack, attack), attack))
    return Plan(
        screened=0,
        attacked=attacked,
        attack_solves=attack if attack < costs.attack else None,
        solves=attacked * (attack + costs.later),
    )


def solves_to_pass(costs: Costs, *, num_inputs: int, samples: int) -> int:
    """The most solves of the smallest search that can pass a model."""
    return num_inputs * costs.screening + min(FEWEST_ATTACKED, samples, num_inputs) * costs.attack
