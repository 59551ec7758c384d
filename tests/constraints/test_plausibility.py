"""Saying what a worst case consists of, and how far it lies from the data."""

import math

import numpy as np
import pytest

from oracle_adv.constraints.plausibility import assess_changes

GRID = np.arange(64) / 64


def waves(rng, count, modes=3):
    basis = [wave(2 * np.pi * (m + 1) * GRID) for m in range(modes) for wave in (np.sin, np.cos)]
    return np.float32(rng.normal(size=(count, 2 * modes)) @ basis)


def assess(data, change):
    assessed = assess_changes(data, data[:1], data[:1] + change)
    assert assessed is not None
    return assessed[0]


@pytest.mark.parametrize(
    "change, summary",
    [
        (
            0.1 + 0.1 * math.sqrt(2 / 99) * np.sin(2 * np.pi * GRID),
            "99% of this change is a shift of the mean, which never varies in your inputs.",
        ),
        (
            0.1 * np.sin(40 * np.pi * GRID),
            "100% of this change is fine detail, which never varies in your inputs.",
        ),
        (40.0 * (GRID == 0.5), "100% of this change is a spike in one entry, at 2"),
    ],
)
def test_a_change_unlike_the_data_is_named(change, summary, rng):
    found = assess(waves(rng, 100), change)
    assert found.summary.startswith(summary) and not found.plausible
    assert found.deviations == found.distance == math.inf


def test_deviations_and_distance_are_mahalanobis_lengths(rng):
    data = rng.normal(size=(300, 5)) @ rng.normal(size=(5, 5)) * np.logspace(-3, 3, 5)
    change = (data[1] - data[2]) / 4
    found = assess(data, change)
    precision = np.linalg.inv(np.cov(data.T))
    offset = data[0] + change - data.mean(axis=0)
    assert found.plausible and "in directions in which they vary" in found.summary
    assert found.deviations == pytest.approx(np.sqrt(change @ precision @ change), rel=1e-6)
    assert found.distance == pytest.approx(np.sqrt(offset @ precision @ offset / 5), rel=1e-6)


@pytest.mark.parametrize("count", [10, 200])
def test_new_samples_of_the_same_kind_are_plausible(count, rng):
    data, new = waves(rng, count, modes=12), waves(rng, 10, modes=12)
    assessed = assess_changes(data, data[:10], new)
    assert assessed is not None and sum(found.plausible for found in assessed) >= 9


def test_a_scalar_that_goes_negative_is_named(rng):
    data = {"u": waves(rng, 40), "nu": np.float32(rng.uniform(0.01, 0.02, 40))}
    assessed = assess_changes(data, data, data | {"nu": data["nu"] - 0.1})
    assert assessed is not None and assessed[0].summary.startswith("100% of this change is in `nu`")
    assert assessed[0].summary.endswith("It makes `nu` negative, which it never is in your inputs.")


def test_too_little_data_gives_no_verdict(rng):
    few, constant = waves(rng, 7), np.ones((20, 3))
    assert assess_changes(few, few, few + 1) is None
    assert assess_changes(constant, constant, constant + 1) is None
