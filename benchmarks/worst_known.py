"""The worst error known for each input: the best that any search has found, kept on disk."""

from pathlib import Path

import jax
import numpy as np
from apgd import APGD

import oracle_adv as oa

CLIMB_STEPS = 25  # Of each climb by Auto-PGD.
POLISH_STEPS = 18  # So short a search of the default rule is one ascent, with no restart.
FLIP_STEPS = 150  # Auto-PGD makes no flips, so there the default rule climbs, for this long.


class WorstKnown:
    """The largest errors of one model near some inputs, and where they are.

    Delete the file after training the model again.
    """

    def __init__(self, path: Path, xs):
        self.path = path
        self.inputs, self.errors, self.rounds = np.asarray(xs), np.zeros(len(xs)), 0
        if path.exists():
            with np.load(path) as saved:
                self.inputs, self.errors = saved["inputs"], saved["errors"]
                self.rounds = int(saved["rounds"])

    def add(self, result: oa.AttackResult, *, ends_round: bool = False) -> None:
        is_worse = np.asarray(result.ok) & (np.asarray(result.error) > self.errors)
        self.errors = np.where(is_worse, result.error, self.errors)
        self.inputs = self.inputs.copy()
        self.inputs[is_worse] = np.asarray(result.inputs)[is_worse]
        self.rounds += ends_round
        np.savez(self.path, inputs=self.inputs, errors=self.errors, rounds=self.rounds)


def search_at_length(known: WorstKnown, attack, problem: oa.Problem, xs, rounds: int) -> None:
    """Adds rounds of climbs until there are this many. `attack(**options)` runs one search.

    A round climbs from white noise, from a smooth field and from a bump, runs the default attack
    with another key, and then climbs on from the best point so far.
    """
    discrete = problem.constraint.discrete
    climb = {"steps": FLIP_STEPS} if discrete else {"rule": APGD(), "steps": CLIMB_STEPS}
    polish = climb if discrete else {"steps": POLISH_STEPS}

    @jax.jit
    @jax.vmap
    def on_boundary(x, direction):
        region = oa.Region(problem.constraint, x, problem.constraint.radius)
        return region.input(region.boundary(direction.ravel()))

    for number in range(known.rounds, rounds):
        generator, key = np.random.default_rng(number), jax.random.key(1000 + number)
        for draw in (white_noise, smooth_field, bump):
            directions = np.float32([draw(generator, x.shape) for x in xs])
            starts = on_boundary(xs, np.abs(directions) if discrete else directions)
            known.add(attack(key=key, init=starts, **climb))
        known.add(attack(key=key))
        known.add(attack(key=key, init=known.inputs, **polish), ends_round=True)


def white_noise(generator, shape):
    return generator.normal(size=shape)


def smooth_field(generator, shape):
    modes = np.meshgrid(*[np.fft.fftfreq(length, 1 / length) for length in shape], indexing="ij")
    amplitudes = np.exp(-sum(mode**2 for mode in modes) / generator.uniform(2, 8) ** 2)
    return np.fft.ifftn(amplitudes * np.fft.fftn(generator.normal(size=shape))).real


def bump(generator, shape):
    """A bump or a wave packet, from 1 to 16 points wide, anywhere."""
    offsets = [np.arange(length) - generator.integers(length) for length in shape]
    distance = np.sqrt(sum(offset**2 for offset in np.meshgrid(*offsets, indexing="ij")))
    envelope = np.exp(-((distance / 2 ** generator.uniform(0, 4)) ** 2) / 2)
    waves = np.cos(generator.choice([0, generator.uniform(0, np.pi)]) * distance)
    return generator.choice([-1, 1]) * envelope * waves
