import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Linear, NumpyOracle, gap, linear_pair

import oracle_adv as oa
from oracle_adv.core.errors import Argument, ArgumentError

MODEL, ORACLE, _ = linear_pair(0, 3, 4)
TRUTH = np.asarray(ORACLE.function.matrix)
XS = np.float32(np.random.default_rng(1).normal(size=(20, 4)))
QUIET = {"key": jax.random.key(0), "progress": False}


def test_clean_training_recovers_a_linear_map(dtype):
    model = Linear(MODEL.matrix.astype(dtype))
    result = oa.train(model, ORACLE, XS.astype(dtype), epochs=200, learning_rate=0.1, **QUIET)
    assert result.model.matrix.dtype == dtype and gap(result.model.matrix, TRUTH) < 1e-3
    assert result.history[-1].loss < 1e-3 and result.history[-1].num_solves == 20


def test_a_step_is_plain_gradient_descent():
    trainer = oa.Trainer(optax.sgd(0.1), loss=oa.SquaredLoss(), batch_size=10)
    state, report = oa.train_step(trainer, trainer.init(MODEL), oa.label(ORACLE, XS))
    matrix = np.float64(MODEL.matrix)
    for xs in (XS[:10], XS[10:]):
        matrix -= 0.1 * 2 * (matrix - TRUTH) @ xs.T @ xs / 30
    assert gap(state.model.matrix, matrix) < 1e-5
    assert gap(report.loss[:10], np.mean((XS[:10] @ (MODEL.matrix - TRUTH).T) ** 2, 1)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("source", [oa.Reuse(), oa.Attacked(steps=2, jitter=0.25)])
@pytest.mark.parametrize("has_vjp", [True, False])
def test_hardening_learns_directions_that_the_data_lack(source, has_vjp):
    xs = XS * np.float32([1, 1, 0, 0])
    oracle = oa.FunctionOracle(ORACLE.function, vjp=has_vjp)
    options = {"epochs": 150, "learning_rate": 0.1, **QUIET}
    clean = oa.train(MODEL, oracle, xs, **options).model
    hardened = oa.train(MODEL, oracle, xs, oa.LpBall(1.0), source=source, **options).model
    assert gap(clean.matrix, TRUTH) > 0.3 and gap(hardened.matrix, TRUTH) < 0.01


def test_hardening_takes_random_steps_where_there_is_no_gradient():
    model = oa.Adapted(MODEL, pre=jnp.round)
    oracle, xs = oa.FunctionOracle(lambda x: ORACLE(jnp.round(x))), XS * np.float32([1, 1, 0, 0])
    options = {"epochs": 200, "learning_rate": 0.1, **QUIET}
    assert (
        gap(oa.train(model, oracle, xs, oa.LpBall(3.0), **options).model.model.matrix, TRUTH) < 0.05
    )


def test_every_solve_of_the_default_source_is_a_label():
    oracle, model = NumpyOracle(), Linear(np.eye(4, dtype=np.float32))
    options = {"epochs": 3, "batch_size": 4, "attack_batch_size": 8, **QUIET}
    result = oa.train(model, oracle, XS, oa.LpBall(0.5), **options)
    assert oracle.calls.adjoint == 3 * 20
    assert result.history[-1].num_solves == oracle.calls.forward == 3 * 20 + 16


def test_adversarial_pairs_are_the_oracles_and_stay_in_the_ball(key):
    trainer = oa.Trainer(optax.sgd(0.01), ORACLE, oa.LpBall(0.5))
    radii = jnp.linspace(0.1, 0.5, 20, dtype=np.float32)
    state, memory = trainer.init(MODEL), trainer.init_memory(XS, radii)
    for key in jax.random.split(key, 3):  # noqa: B020
        seeds = oa.Seeds(XS, radii, memory, jax.random.split(key, 20))
        state, report = oa.train_step(trainer, state, seeds)
        memory, pair = report.draw.memory, report.draw.pair
    sizes = np.linalg.norm(pair.model_inputs - XS, axis=1)
    assert np.all(sizes <= radii) and 0 < np.count_nonzero(sizes) < 20
    assert gap(pair.labels, pair.model_inputs @ TRUTH.T) < 1e-5


def test_padding_is_not_trained_on_and_a_row_of_nan_fails(key):
    trainer = oa.Trainer(optax.sgd(0.1), ORACLE, oa.LpBall(0.5), loss=oa.SquaredLoss())
    xs, radii = XS[[0, 1, 2, 0]], np.full(4, 0.5, np.float32)
    memory = trainer.init_memory(xs, radii)
    xs[2] = np.nan
    real = np.array([True, True, True, False])
    seeds = oa.Seeds(xs, radii, memory, jax.random.split(key, 4), real=real)
    state, report = oa.train_step(trainer, trainer.init(MODEL), seeds)
    assert report.status.tolist() == [oa.Status.OK] * 2 + [oa.Status.INVALID_INPUT] * 2
    assert report.draw.num_solves[0] == 1 and report.draw.num_solves[3] == 0
    gradient = 2 * (MODEL.matrix - TRUTH) @ XS[:2].T @ XS[:2] / 6
    assert gap(state.model.matrix, MODEL.matrix - 0.1 * gradient) < 1e-5


@pytest.mark.parametrize("constraint", [None, oa.LpBall(0.5)], ids=["clean", "attacked"])
def test_a_padded_batch_makes_no_nan(constraint, tmp_path):
    xs = np.vstack([XS, XS[:4] + 1])  # A step of 16, and then one of 8.
    options = {"epochs": 2, "batch_size": 4, "attack_batch_size": 16, **QUIET}
    with jax.debug_nans(True):
        result = oa.train(MODEL, ORACLE, xs, constraint, directory=tmp_path, **options)
    assert [epoch.num_failed for epoch in result.history] == [0, 0]


def test_the_mean_loss_does_not_depend_on_the_batches():
    xs = XS[:5].copy()
    xs[2] = 0  # Its target is all zero.
    model = oa.Adapted(MODEL, post=oa.Affine(shift=np.float32(1)))
    options = {"epochs": 1, "optimiser": optax.sgd(0.0), "loss": oa.RelativeLoss(), **QUIET}
    losses = [
        oa.train(model, ORACLE, xs, batch_size=b, attack_batch_size=b, **options).history[0].loss
        for b in (2, 5)
    ]
    errors = oa.generalisation_error(model, ORACLE, xs)
    assert errors.zero_target.tolist() == [False, False, True, False, False]
    np.testing.assert_allclose(losses, errors.relative.mean(), rtol=1e-6)
    residual = xs @ (MODEL.matrix - TRUTH).T + 1
    assert gap(errors.mse, np.mean(residual**2, 1)) < 1e-5
    assert gap(errors.relative[0], gap(residual[0] + TRUTH @ xs[0], TRUTH @ xs[0])) < 1e-5


def test_a_failed_solve_is_left_out_and_reported():
    oracle = oa.FunctionOracle(lambda x: (ORACLE(x), x[0] != XS[19, 0]), has_status=True)
    options = {"epochs": 3, "batch_size": 20, "loss": oa.SquaredLoss(), **QUIET}
    message = r"1 of 20 samples failed \(1 FAILED\), first sample 19"
    with pytest.warns(UserWarning, match=message) as caught:
        result = oa.train(MODEL, oracle, XS, **options)
    assert [warning.filename for warning in caught] == [__file__]
    assert result.history[0].num_failed == 1
    assert gap(result.model.matrix, oa.train(MODEL, ORACLE, XS[:19], **options).model.matrix) < 1e-4


def test_an_unstable_step_is_reported_with_one_that_works(key):
    oracle, xs = oa.Burgers(32, viscosity=0.01, dt=0.25), np.tile(5 * XS[:2], 8)
    with pytest.raises(RuntimeError, match=r"Nothing to train on.*2 UNSTABLE.*Use `dt=0\.12"):
        oa.train(oa.FNO(1, 2, 2, depth=1, key=key), oracle, xs, epochs=1, **QUIET)


def test_divergence_is_an_error():
    options = {"optimiser": optax.sgd(1e6), "loss": oa.SquaredLoss(), **QUIET}
    with pytest.raises(FloatingPointError, match="learning rate"):
        oa.train(MODEL, ORACLE, XS, **options)


class Filter(eqx.Module):
    gains: jax.Array

    def __call__(self, x):
        return jnp.fft.irfft(self.gains * jnp.fft.rfft(x), len(x))


def test_an_optimiser_with_a_line_search():
    options = {"optimiser": optax.lbfgs(), "loss": oa.SquaredLoss(), "batch_size": 20, **QUIET}
    assert gap(oa.train(MODEL, ORACLE, XS, epochs=15, **options).model.matrix, TRUTH) < 1e-3


def test_complex_weights_train():
    oracle = oa.FunctionOracle(lambda x: jnp.roll(x, 1))
    model = Filter(jnp.ones(3, jnp.complex64))
    model = oa.train(model, oracle, XS, epochs=150, learning_rate=0.05, **QUIET).model
    assert gap(model.gains, [1, -1j, -1]) < 1e-2


def test_normalisers_and_unselected_weights_stay_fixed(key):
    model = oa.normalised(eqx.nn.Linear(4, 3, dtype=np.float32, key=key), XS, XS @ TRUTH.T)
    trained = oa.train(model, ORACLE, XS, epochs=2, trainable=lambda a: a.ndim != 1, **QUIET).model
    assert eqx.tree_equal((trained.pre, trained.post), (model.pre, model.post))
    assert np.array_equal(trained.model.bias, model.model.bias)
    assert not np.array_equal(trained.model.weight, model.model.weight)


def test_stored_outputs():
    ys = XS @ TRUTH.T
    stored = oa.train(MODEL, None, XS, outputs=ys, epochs=2, **QUIET)
    solved = oa.train(MODEL, ORACLE, XS, epochs=2, **QUIET)
    assert gap(stored.model.matrix, solved.model.matrix) < 1e-4
    assert stored.history[-1].num_solves == 0
    with pytest.raises(ValueError, match=r"differ from the oracle's by 20\.0%"):
        oa.train(MODEL, ORACLE, XS, outputs=1.2 * ys, **QUIET)


def test_training_on_a_rollout():
    oracle = oa.Rollout(oa.FunctionOracle(lambda x: 0.5 * x + 1), inputs=[0, 1], target=3)
    model = oa.Recurrent(Linear(np.zeros(2, np.float32)), 2)
    result = oa.train(model, oracle, XS, oa.LpBall(0.3), epochs=200, learning_rate=0.05, **QUIET)
    assert oa.generalisation_error(result.model, oracle, XS).relative.max() < 0.01


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": lambda x: x[:3]}, "no weights to train"),
        ({"oracle": None}, "`oracle` may be None only"),
        ({"source": oa.Reuse()}, "needs a `constraint`"),
        ({"loss": optax.l2_loss}, "one number a sample"),
        (
            {"model": Linear(np.ones((3, 1, 4), np.float32)), "loss": lambda a, b: jnp.sum(a)},
            r"\(3, 1\)",
        ),
        (
            {"constraint": oa.LpBall(1), "source": oa.Attacked(steps=20), "max_solves": 30},
            "too few",
        ),
        (
            {"constraint": oa.LpBall(1), "outputs": XS @ TRUTH.T * np.c_[[1] * 16 + [3] * 4]},
            "another problem",
        ),
        ({"epochs": 0}, "`epochs`"),
        ({"optimiser": optax.sgd(0.1), "learning_rate": 0.01}, "cannot go with `optimiser`"),
        ({"evaluate_every": 5}, "`evaluate_every`.*`evaluate`"),
        ({"outputs": XS[:3]}, "`outputs` has 3 samples"),
        ({"outputs": XS}, r"`outputs` has shape \(4,\)"),
        ({"model": Linear(np.ones((3, 1, 4), np.float32))}, r"shape \(3, 1\).*shape \(3,\)"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        oa.train(**{"model": MODEL, "oracle": ORACLE, "xs": XS, **QUIET} | changes)


def test_too_few_solves_are_named_as_data():
    with pytest.raises(ArgumentError, match="too few: the clean inputs take 16") as caught:
        oa.train(MODEL, ORACLE, XS, oa.LpBall(1), max_solves=16, source=oa.Reuse(), **QUIET)
    assert Argument("max_solves", 16) in caught.value.args
