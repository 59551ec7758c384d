"""The paper's methods, the limits of a run, and its history."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Linear, NumpyOracle, gap, linear_pair

import oracle_adv as oa

MODEL, ORACLE, ERROR = linear_pair(0, 3, 4)
XS = np.float32(np.random.default_rng(1).normal(size=(20, 4)))
QUIET = {"key": jax.random.key(0), "progress": False}
SOURCES = {
    "L1": oa.Attacked(oa.ModelChange(), steps=2),
    "L2": oa.Attacked(oa.FixedTarget(), steps=2),
    "L3 Stop": oa.Attacked(oa.Discrepancy(stop_gradient=True), steps=2),
    "physics": oa.Attacked(oa.Residual(lambda x, u: jnp.arctanh(u / 9) - x), steps=2),
    "random solver": oa.RandomSolver(0.25),
    "random clean": oa.RandomClean(0.25),
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_method_labels_rightly_with_a_forward_only_oracle(name):
    oracle, model = oa.ExternalOracle(np.tanh), Linear(np.eye(4, dtype=np.float32))
    batches = oa.attacked_batches(
        model, oracle, 9 * XS[:6], oa.LpBall(0.5), key=QUIET["key"], source=SOURCES[name]
    )
    inputs, labels = next(batches)
    distances = np.linalg.norm(inputs[:, None] - 9 * XS[:6], axis=2)
    assert np.all((distances.min(axis=1) > 0.37) & (distances.min(axis=1) < 0.63))
    labelled = 9 * XS[distances.argmin(axis=1)] if name == "random clean" else inputs
    assert np.allclose(labels, np.tanh(labelled), atol=1e-6)


def test_random_fields_are_smooth_centred_and_spend_the_budget(key):
    oracle = oa.FunctionOracle(jnp.sin)

    def draw(xs, constraint):
        source = oa.RandomSolver()
        inputs, _ = next(
            oa.attacked_batches(jnp.cos, oracle, xs, constraint, key=key, source=source)
        )
        return inputs

    change = draw(np.zeros((16, 256), np.float32), oa.LpBall(0.1, rms=True))
    assert (
        np.allclose(change.std(axis=1), 0.1, rtol=1e-4) and np.abs(change.mean(axis=1)).max() < 1e-6
    )
    modes = oa.fourier_quantiles(change, [0.9])
    assert modes.min() <= 2 and 8 < modes.max() < 100
    assert np.all(draw(np.zeros((16, 12, 12), np.float32), oa.Flips(7)).sum(axis=(1, 2)) == 7)


@pytest.mark.parametrize("source", [oa.Reuse(), oa.Attacked(steps=2)])
def test_a_run_stays_within_its_solves(source):
    oracle, model = NumpyOracle(), Linear(np.eye(4, dtype=np.float32))
    result = oa.train(model, oracle, XS, oa.LpBall(0.5), source=source, max_solves=101, **QUIET)
    assert 98 < oracle.calls.forward == result.history[-1].num_solves <= 101
    assert result.stopped_by == "max_solves"


def test_a_run_stops_on_training_time_and_leaves_out_evaluation(monkeypatch):
    ticks, skipped = itertools.count(), []
    monkeypatch.setattr(time, "perf_counter", lambda: next(ticks) + sum(skipped))

    def evaluate(model):
        skipped.append(1000)
        return {"gap": gap(model.matrix, ORACLE.function.matrix)}

    options = {"max_seconds": 150, "evaluate": evaluate, "evaluate_every": 40, "learning_rate": 0.1}
    result = oa.train(MODEL, ORACLE, XS, loss=oa.RelativeLoss(), **options, **QUIET)
    assert result.stopped_by == "max_seconds" and 140 < result.history[-1].seconds <= 150
    evaluated = [i for i, row in enumerate(result.history, start=1) if row.evaluation]
    assert evaluated == [40, 80, 120, len(result.history)]
    assert result.history[-1].evaluation["gap"] < 2e-3  # The rate has decayed with the clock.


def test_the_history_has_the_attacks_gain_and_spectrum():
    wave = np.float32(np.sin(2 * np.pi * 3 * np.arange(16) / 16)) / 8**0.5
    model, xs = Linear(2 * np.outer(wave, wave)), np.zeros((5, 16), np.float32)
    options = {"epochs": 2, "source": oa.Attacked(steps=2), "optimiser": optax.sgd(0.0), **QUIET}
    oracle = oa.FunctionOracle(jnp.zeros_like)
    row = oa.train(model, oracle, xs, oa.LpBall(0.5), **options).history[-1]
    assert row.attack_gain == pytest.approx((2 * 0.5) ** 2 / 2, rel=1e-4)
    assert gap(row.spectrum, np.eye(9)[3] * 0.5**2 / 16) < 1e-4


def test_replay_trains_again_on_earlier_pairs_without_solving():
    def final(replay):
        options = {"epochs": 6, "optimiser": optax.sgd(0.02), "loss": oa.SquaredLoss(), **QUIET}
        result = oa.train(MODEL, ORACLE, XS, oa.LpBall(0.5), replay=replay, batch_size=4, **options)
        return gap(result.model.matrix, ORACLE.function.matrix), result.history[-1].num_solves

    (plain, solves), (replayed, same_solves) = final(0), final(8)
    assert replayed < 0.2 * plain and solves == same_solves


def test_the_schedule_scales_each_update_by_its_progress():
    trainer = oa.Trainer(
        optax.sgd(1.0), loss=lambda y, _: y.sum(), batch_size=1, schedule=lambda p: p**2
    )
    pairs = oa.Labelled(*np.ones((2, 2, 1), np.float32), np.zeros(2, np.int32))
    state = trainer.init(Linear(np.zeros((1, 1), np.float32)))
    state, _ = oa.train_step(trainer, state, pairs, np.float32([0.2, 0.6]))
    assert state.model.matrix.item() == pytest.approx(-(0.3**2) - 0.5**2)


def test_soap_beats_adam_on_an_ill_conditioned_fit():
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.normal(size=(4, 4)))[0] * [1, 0.1, 0.03, 0.01]
    xs = np.float32(rng.normal(size=(64, 4)) @ mixing.T)
    options = {"epochs": 100, "schedule": oa.linear_decay, "loss": oa.SquaredLoss(), **QUIET}

    def final_error(optimiser):
        model = oa.train(MODEL, ORACLE, xs, optimiser=optimiser, **options).model
        return gap(model.matrix, ORACLE.function.matrix)

    assert final_error(oa.soap(0.05)) < 0.2 * final_error(optax.adam(0.05))


def test_attacked_batches_report_failures_as_train_does():
    oracle = oa.FunctionOracle(lambda x: (ORACLE(x), x[0] < 50), has_status=True)
    xs = XS[:4].copy()
    xs[2, 0] = 99
    options = {"key": QUIET["key"], "epochs": 2}
    with pytest.warns(UserWarning, match="Left out of epoch 1: 1 of 4.*first sample 2") as caught:
        batches = list(oa.attacked_batches(MODEL, oracle, xs, oa.LpBall(0.5), **options))
    assert [len(inputs) for inputs, _ in batches] == [3, 3]
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(RuntimeError, match="Nothing to train on in epoch 1: 4 of 4"):
        list(oa.attacked_batches(MODEL, oracle, xs + 99, oa.LpBall(0.5), **options))


def test_attacked_batches_are_attacked_by_default():
    ((inputs, labels),) = oa.attacked_batches(
        MODEL, ORACLE, XS[:4], oa.LpBall(0.1), key=QUIET["key"]
    )
    distances = np.linalg.norm(inputs[:, None] - XS[:4], axis=2)
    clean = XS[distances.argmin(axis=1)]
    assert np.all((distances.min(axis=1) > 0.01) & (distances.min(axis=1) < 0.1001))
    errors = np.linalg.norm(jax.vmap(MODEL)(inputs) - labels, axis=1)
    assert np.all(errors > oa.generalisation_error(MODEL, ORACLE, clean).norm)


def test_padding_is_not_trained_on_beside_a_solver_outside_jax():
    def trained(oracle):
        options = {"optimiser": optax.adam(0.1), "loss": oa.SquaredLoss(), "batch_size": 4}
        model = Linear(np.eye(4, dtype=np.float32))
        result = oa.train(model, oracle, XS[:6], oa.LpBall(0.3), epochs=2, **options, **QUIET)
        return jax.tree.leaves(result.model)[0]

    outside = oa.ExternalOracle(np.sin, lambda x, w: np.cos(x) * w)
    assert gap(trained(outside), trained(oa.FunctionOracle(jnp.sin))) < 1e-4
