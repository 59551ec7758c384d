"""The default loss sees every output, whatever its offset and its units."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oracle_adv as oa
from oracle_adv.fitting.spread_loss import Learner, loss_for_run, loss_for_step

FIELDS = np.random.default_rng(0).normal(size=(32, 2, 24)).astype(np.float32)
SIZES = np.float32([1e5, 1, 1e-25])


def pairs_of(targets):
    return oa.Labelled(targets, targets, np.zeros(len(targets), np.int32))


def fitted(fit, pairs, oracle=None):
    """The loss for a model that scales each of its outputs by the targets' spread."""
    spreads = np.float32(np.nanstd(np.float64(pairs.labels), axis=0))
    learner = Learner(lambda weights, x: weights * spreads, np.zeros_like(spreads))
    return fit(pairs, learner, oracle)


def mean_loss(fit, predictions, targets):
    return jax.vmap(fitted(fit, pairs_of(targets)))(predictions, targets).mean()


@pytest.mark.parametrize("fit", [loss_for_run, loss_for_step])
def test_on_one_field_it_is_a_multiple_of_the_relative_loss(fit):
    targets = FIELDS[:, 0] * np.float32(np.linspace(0.5, 2, 32))[:, None] + 300
    predictions = targets + FIELDS[:, 1]
    relative = np.linalg.norm(predictions - targets, axis=1) / np.linalg.norm(targets, axis=1)
    factor = np.sqrt(np.mean(targets**2)) / targets.std()
    losses = jax.vmap(fitted(fit, pairs_of(targets)))(predictions, targets)
    assert np.allclose(losses, factor * relative, rtol=1e-4)


@pytest.mark.parametrize("fit", [loss_for_run, loss_for_step])
@pytest.mark.parametrize(
    "targets",
    [
        FIELDS * np.float32([[[500], [1]]]) + np.float32([[[101325], [0]]]),
        FIELDS[:, 0, :3] * SIZES[None],
    ],
    ids=["a velocity beside a pressure", "scalars of mixed size"],
)
def test_each_output_counts_alike(fit, targets):
    losses = []
    for number in range(targets.shape[1]):
        predictions = targets.copy()
        predictions[:, number] += 0.01 * np.float64(targets[:, number]).std()
        losses.append(mean_loss(fit, predictions, targets))
    assert np.allclose(losses, 0.01 / targets.shape[1], rtol=0.05)


@pytest.mark.parametrize("fit", [loss_for_run, loss_for_step])
def test_constant_outputs_zero_outputs_and_failed_pairs_leave_it_finite(fit):
    targets = np.stack([FIELDS[:, 0], 0 * FIELDS[:, 0], 0 * FIELDS[:, 0] + 7], axis=1)
    targets[0] = np.nan
    pairs = oa.Labelled(targets, targets, np.int32(np.arange(32) == 0))
    loss = fitted(fit, pairs)
    for shift in (0, 0.1):
        value, gradient = jax.value_and_grad(loss)(targets[1] + np.float32(shift), targets[1])
        assert 0.5 * shift <= value <= shift and np.isfinite(gradient).all()


@pytest.mark.parametrize("fit", [loss_for_run, loss_for_step])
def test_entries_outside_the_oracles_mask_neither_count_nor_widen_the_spread(fit):
    sea = np.arange(24) >= 6
    targets = np.where(sea, FIELDS[:, 0] + 300, 0)
    loss = fitted(fit, pairs_of(targets), oa.ExternalOracle(np.sin, output_mask=sea))
    predictions = np.where(sea, targets + 0.5, 300)
    assert np.allclose(jax.vmap(loss)(predictions, targets), 0.5 / targets[:, sea].std(), rtol=0.01)


def test_a_scalar_that_spans_decades_has_a_relative_loss():
    targets = np.float32(np.logspace(-3, 3, 32))
    assert np.isclose(mean_loss(loss_for_run, np.float32(1.1) * targets, targets), 0.1, rtol=1e-4)


def trained_errors(sizes, offsets, *, normalise, key):
    """The errors of a small network, over the spread of each output."""
    xs = np.random.default_rng(0).uniform(-1, 1, (128, 2)).astype(np.float32)
    ys = np.float32(offsets + sizes * np.sin(1.5 * xs))
    model = eqx.nn.MLP(2, 2, 16, 2, jnp.tanh, dtype=jnp.float32, key=key)
    if normalise:
        model = oa.normalised(model, xs, ys, per_channel=True)
    model = oa.train(model, None, xs, outputs=ys, key=key, epochs=60).model
    return np.sqrt(np.mean((np.asarray(jax.vmap(model)(xs)) - ys) ** 2, axis=0)) / ys.std(axis=0)


def test_training_learns_a_small_output_beside_a_large_one(key):
    errors = trained_errors(np.array([500, 1e-3]), np.array([101325, 0]), normalise=True, key=key)
    assert errors.max() < 0.05


def test_an_output_too_small_for_the_model_leaves_the_others_their_gradient(key):
    assert trained_errors(np.array([1, 1e-6]), 0, normalise=False, key=key)[0] < 0.05


def test_a_step_is_the_same_under_jit(key):
    trainer = oa.Trainer(optax.sgd(0.1))
    state = trainer.init(eqx.nn.Linear(3, 3, dtype=jnp.float32, key=key))
    targets = FIELDS[:16, 0, :3] + 300
    pairs = oa.Labelled(FIELDS[:16, 1, :3], targets, np.zeros(16, np.int32))
    _, report = eqx.filter_jit(oa.train_step)(trainer, state, pairs)
    shares = np.abs(jax.vmap(state.model)(pairs.model_inputs) - targets) / targets.std(0)[None]
    assert np.allclose(report.loss, shares.mean(axis=1), rtol=1e-3)
    assert np.allclose(report.loss, oa.train_step(trainer, state, pairs)[1].loss, rtol=1e-5)
