"""The shifted suites never change, so that figures from different releases can be compared.

`fixtures/suites_v1.json` holds `summaries` of release 0.1.0, for every set of every suite. A new
suite may be added to it, but no number in it may be edited.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import oracle_adv as oa

FIXTURE = Path(__file__).parents[1] / "fixtures" / "suites_v1.json"
PROBLEMS = {
    "burgers": oa.burgers_problem,
    "darcy": oa.darcy_problem,
    "navier-stokes": oa.navier_stokes_problem,
}

# Rounding may put a Darcy cell on the other side of its threshold, which moves a summary by
# (12 - 3) / 33. Two such cells are allowed for. Another draw moves it by about 6.
TOLERANCE = {"burgers": 2e-3, "darcy": 0.6, "navier-stokes": 2e-3}


def summary(batch):
    """Three signed sums of each sample. Unlike moments, they depend on where each value lies."""
    rows = np.asarray(batch, np.float64).reshape(len(batch), -1)
    size = rows.shape[1]
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (size, 3))  # NumPy keeps this stream.
    signs[:, 0] = 1
    return (rows @ signs / np.sqrt(size)).ravel()


def summaries(problem):
    """The summary of the first two inputs of each set, by suite and title."""
    suites = {name: problem.suite(name, count=2) for name in ("validation", *problem.suites)}
    suites["training"] = {"key 0": problem.sample(jax.random.key(0), 2)}
    return {
        f"{suite}: {title}": summary(batch)
        for suite, sets in suites.items()
        for title, batch in sets.items()
    }


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_set_has_the_values_that_were_released(name):
    expected = json.loads(FIXTURE.read_text())[name]
    actual = summaries(PROBLEMS[name]())
    assert list(actual) == list(expected)
    for title, values in expected.items():
        np.testing.assert_allclose(actual[title], values, 0, TOLERANCE[name], err_msg=title)


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_tolerance_tells_any_two_sets_apart(name):
    pinned = np.array(list(json.loads(FIXTURE.read_text())[name].values()))
    distances = np.abs(pinned[:, None] - pinned[None]).max(axis=-1)
    assert distances[np.triu_indices(len(pinned), 1)].min() > TOLERANCE[name]
