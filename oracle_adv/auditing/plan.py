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
    fewest = min(FEWEST_ATTACKED, samples)
    screened, attack = num_inputs, costs.attack
    after_screening = available - num_inputs * costs.screening
    if after_screening >= fewest * costs.attack:
        attacked = int(np.clip(after_screening / (costs.attack + costs.later), fewest, samples))
    else:
        half = available / 2
        attacked = int(np.clip(half / costs.shortest_attack, 1, fewest))
        if half < costs.screening:  # Not one input can be screened, so the attacks get it all.
            half = available
        attack = int(np.clip(half / attacked, min(costs.shortest_attack, attack), attack))
        screened = int(np.clip((available - attacked * attack) / costs.screening, 0, num_inputs))
    return Plan(
        screened=screened,
        attacked=attacked,
        attack_solves=attack if attack < costs.attack else None,
        solves=screened * costs.screening + attacked * (attack + costs.later),
    )
