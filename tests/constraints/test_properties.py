"""Every kind of constraint at once holds under every step rule, every probe, and training."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oracle_adv as oa
from oracle_adv.attacks.exploring import rule_for
from oracle_adv.constraints.product import as_constraint

COUNT, POINTS = 2, 8
_rng = np.random.default_rng(0)
DATA = _rng.normal(size=(20, 4)) * [1, 1, 0.01, 1]
DATA = np.float32(DATA - DATA.mean(axis=1, keepdims=True))
WEIGHTS = np.array([1.0, 4, 9])
IS_REAL = np.array([[True, True, False], [True, True, True]])
IS_INNER = np.arange(POINTS) > 0
XS = {
    "learned": DATA[:COUNT],
    "smooth": np.float32(_rng.uniform(0.02, 0.2, (COUNT, POINTS))),
    "cells": np.ones((COUNT, 3), np.float32),
    "design": np.float32([[0.01, 2, 0], [1, 5, 1]]),
}
LOWER, UPPER = np.float32([1e-3, 1, 0]), np.float32([1, 6, 2])
IS_LOG, IS_INTEGER, IS_CATEGORY = np.eye(3, dtype=bool)
CONSTRAINT = {
    "learned": oa.DataBall(DATA, 0.5),
    "smooth": oa.BandLimitedBall(0.1, 2, rms=True, lower=0.0, keep_mean=True, mask=IS_INNER),
    "cells": oa.LpBall(0.3, weights=WEIGHTS, mask=IS_REAL),
    "design": oa.Box(LOWER, UPPER, log=IS_LOG, integer=IS_INTEGER, categorical=IS_CATEGORY),
}


def assert_bounds_masks_and_integers(xs):
    assert np.all(xs["smooth"] >= 0) and np.all(np.isin(xs["smooth"][..., 0], XS["smooth"][:, 0]))
    assert np.all(xs["cells"][xs["smooth"][..., 0] == XS["smooth"][0, 0]][..., 2] == 1)
    assert np.all((xs["design"] >= LOWER) & (xs["design"] <= UPPER))
    assert not np.any(xs["design"][..., 1:] % 1)


def sizes_if_allowed(xs):
    """Checks a batch of inputs near `XS`, and gives the share of each radius that they use."""
    assert_bounds_masks_and_integers(xs)
    rows = np.argmax(xs["smooth"][:, :1] == XS["smooth"][:, 0], axis=1)
    learned, smooth, cells = (
        np.float64(xs[name]) - XS[name][rows] for name in ("learned", "smooth", "cells")
    )
    assert np.abs(learned.sum(axis=1)).max() < 1e-5
    assert np.abs(np.fft.rfft(smooth)[:, [0, 3, 4]]).max() < 1e-5
    precision = np.linalg.pinv(np.cov(np.float64(DATA).T), 1e-8)
    shares = np.array(
        [
            np.sqrt(np.sum(learned @ precision * learned, axis=1)) / 0.5,
            np.sqrt(np.mean(smooth[:, IS_INNER] ** 2, axis=1)) / 0.1,
            np.sqrt(cells**2 @ WEIGHTS) / 0.3,
        ]
    )
    assert shares.max() < 1 + 1e-4
    return shares


def entries(x):
    return jnp.concatenate(jax.tree.leaves(x))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    "rule",
    [
        oa.Add(30.0, steepest=False),
        oa.Replace(),
        oa.Accumulate(),
        oa.Adam(0.5),
        oa.OptaxRule(optax.sgd(30.0, momentum=0.5)),
    ],
    ids=lambda rule: type(rule).__name__,
)
def test_every_proposal_of_a_rule_is_allowed_whatever_the_gradients(rule, key):
    @jax.jit
    def proposals(x, key):
        region = oa.Region(as_constraint(CONSTRAINT).for_samples(XS, 0), x, 1.0)
        exploring = rule_for(region, rule)

        def step(carry, key):
            z, state = carry
            gradient = jax.random.normal(key, z.shape, z.dtype) * region.unit_at(z)
            probe = oa.Probe(z=z, value=gradient[0], gradient=gradient, weight=jnp.float32(1))
            z, state = exploring.step(region, probe, state, key)
            return (z, state), region.input(z)

        start = (region.origin, exploring.init(region, 40))
        return jax.lax.scan(step, start, jax.random.split(key, 40))[1]

    found = jax.device_get(proposals(jax.tree.map(lambda leaf: leaf[0], XS), key))
    assert np.all(sizes_if_allowed(found).max(axis=1) > 0.5)
    assert set(found["design"][:, 2]) == {0, 1, 2}


def recording_oracle(seen):
    def solver(x):
        seen.append(jax.tree.map(np.array, x))
        return np.sin(np.concatenate(jax.tree.leaves(x)))

    return oa.ExternalOracle(solver)


def stacked(samples):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *samples)


@pytest.mark.slow
def test_the_default_attack_and_all_its_probes_keep_to_the_constraint(key):
    seen = []
    result = oa.attack(entries, recording_oracle(seen), XS, CONSTRAINT, key=key, steps=10)
    assert result.ok.all() and np.all(result.error > result.clean_error)
    assert np.all(sizes_if_allowed(jax.device_get(result.inputs)) > 0.1)
    assert_bounds_masks_and_integers(stacked(seen))


def test_a_local_metric_probes_only_where_it_may(key):
    seen = []
    norms = oa.spectral_norm(entries, recording_oracle(seen), XS, key=key, constraint=CONSTRAINT)
    assert norms.ok.all() and len(seen) > COUNT
    assert_bounds_masks_and_integers(stacked(seen))


class Scaled(eqx.Module):
    weights: jax.Array

    def __call__(self, x):
        return self.weights * entries(x)


def test_training_solves_only_allowed_inputs_and_its_checkpoint_knows_the_data(key, tmp_path):
    seen = []

    def solver(x):
        jax.debug.callback(lambda x: seen.append(jax.tree.map(np.array, x)), x)
        return jnp.sin(entries(x))

    def train(constraint):
        model, oracle = Scaled(jnp.ones(18, jnp.float32)), oa.FunctionOracle(solver)
        return oa.train(model, oracle, XS, constraint, key=key, epochs=12, directory=tmp_path)

    train(CONSTRAINT)
    jax.effects_barrier()
    solved = stacked([x for x in seen if np.isfinite(x["design"]).all()])
    assert np.all(sizes_if_allowed(solved).max(axis=1) > 0.5)
    assert set(solved["design"][:, 2]) == {0, 1, 2}
    with pytest.raises(ValueError, match=r"`constraint.parts..learned..*digest` was"):
        train(CONSTRAINT | {"learned": oa.DataBall(DATA[1:], 0.5)})
