"""`train` with a `horizon`, on small maps whose right answers are known."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Linear

import oracle_adv as oa
from oracle_adv.training.run import Run
from oracle_adv.training.sensitivity import with_sensitivity

# Every start lies on the first axis, and each step turns it a little towards the second.
TURN = np.float32([[np.cos(0.1), -np.sin(0.1)], [np.sin(0.1), np.cos(0.1)]])
XS = np.float32(np.linspace(1, 2, 8)[:, None] * [1, 0])
BALL = oa.LpBall(0.01)
QUICK = {"key": jax.random.key(0), "optimiser": optax.sgd(0.0), "progress": False}


class Solver:
    """Applies `TURN`, and logs what it is asked."""

    def __init__(self):
        self.asked = []

    def __call__(self, x):
        self.asked.append(np.array(x))
        return TURN @ x


def test_it_solves_what_the_model_reaches_and_counts_single_steps():
    solver = Solver()
    # This model also shrinks the state, which the solver never does.
    model, oracle = Linear(0.98 * TURN), oa.ExternalOracle(solver)
    result = oa.train(model, oracle, XS, BALL, horizon=20, max_solves=700, **QUICK)
    assert isinstance(result.model, Linear)
    assert 690 < result.history[-1].num_solves == len(solver.asked) <= 700
    np.testing.assert_allclose(result.solved.outputs, result.solved.inputs @ TURN.T, atol=1e-6)
    asked = np.array(solver.asked)
    assert 1.4 < np.arctan2(asked[:, 1], asked[:, 0]).max() < 2.0  # Twenty steps turn by 2.
    assert 0.98**20 - 0.01 < np.linalg.norm(asked, axis=1).min() < 0.85


@pytest.mark.slow
def test_it_repairs_an_instability_that_no_clean_input_shows():
    unstable = Linear(TURN + np.float32([[0, 0], [0, 0.05]]))
    options = {"key": jax.random.key(0), "learning_rate": 1e-3, "progress": False}
    oracle = oa.FunctionOracle(Linear(TURN))
    result = oa.train(unstable, oracle, XS, BALL, horizon=30, max_solves=5000, **options)
    assert 4900 < result.history[-1].num_solves <= 5000
    np.testing.assert_allclose(jax.vmap(result.model)(np.eye(2, dtype="f4")), TURN.T, atol=2e-3)


class Decay(eqx.Module):
    """Multiplies `u` by a learnt factor, and by the state's own `rate`."""

    factor: jax.Array

    def __call__(self, state):
        return self.factor * state["rate"] * state["u"]


@pytest.mark.slow
def test_constant_parameters_stay_within_their_own_radius():
    rates = []

    def solve(state):
        rates.append(float(state["rate"]))
        return state["rate"] * state["u"]

    xs = {"u": XS, "rate": np.full(8, 0.9, np.float32)}
    oracle = oa.ExternalOracle(solve)
    oa.train(Decay(jnp.float32(1)), oracle, xs, BALL, horizon=40, epochs=30, **QUICK)
    assert 0.001 < np.abs(np.array(rates) - 0.9).max() <= 0.01001


class Extrapolation(eqx.Module):
    weights: jax.Array

    def __call__(self, window):
        return self.weights @ window


@pytest.mark.slow
def test_the_solver_reads_the_newest_frame_of_a_window():
    windows, oracle = np.stack([2 * XS, XS], axis=1), oa.FunctionOracle(lambda u: u / 2)
    model = Extrapolation(jnp.float32([0, 0.45]))
    options = {"key": jax.random.key(0), "horizon": 3, "epochs": 400, "progress": False}
    with pytest.raises(ValueError, match="feedback='window'"):
        oa.train(model, oa.FunctionOracle(lambda w: w[-1] / 2), windows, BALL, **options)
    result = oa.train(model, oracle, windows, oa.LpBall(0.5), feedback="window", **options)
    np.testing.assert_allclose(result.model.weights, [0, 0.5], atol=5e-3)


@pytest.mark.slow
def test_clean_training_takes_the_users_loss_at_each_step():
    def loss(prediction, target):
        return jnp.abs(prediction - target)[0]

    oracle, model = oa.FunctionOracle(lambda u: u / 2), Linear(np.eye(2, dtype=np.float32))
    result = oa.train(model, oracle, XS, horizon=2, epochs=1, loss=loss, **QUICK)
    assert result.history[0].loss == pytest.approx(1.5 * (0.5 + 0.75) / 2)


@pytest.mark.slow
def test_a_pytorch_model_is_trained_through_its_rollouts():
    import torch

    network = torch.nn.Linear(2, 2, bias=False)
    network.weight.data = torch.tensor(TURN + np.float32([[0, 0], [0, 0.05]]))
    options = {"key": jax.random.key(0), "learning_rate": 1e-3, "progress": False}
    oracle = oa.FunctionOracle(Linear(TURN))
    result = oa.train(oa.TorchModel(network), oracle, XS, BALL, horizon=30, epochs=150, **options)
    np.testing.assert_allclose(result.model.module.weight.detach(), TURN, atol=2e-3)


@pytest.mark.slow
def test_a_killed_run_resumes_its_rollouts(tmp_path, monkeypatch):
    def run(horizon=20, **options):
        model, oracle = Linear(0.98 * TURN), oa.FunctionOracle(Linear(TURN))
        options |= {"key": jax.random.key(0), "epochs": 12, "progress": False}
        return oa.train(model, oracle, XS, BALL, horizon=horizon, **options)

    def save_and_die(self, checkpoint):
        save(self, checkpoint)
        if len(self.history) == 6:
            raise KeyboardInterrupt

    save = Run.save
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("oracle_adv.training.checkpoint._PAUSE", -1)
        patch.setattr(Run, "save", save_and_die)
        run(directory=tmp_path)
    with pytest.raises(ValueError, match="horizon"):
        run(horizon=30, directory=tmp_path)
    assert eqx.tree_equal(run(directory=tmp_path).model, run().model)


def test_the_loss_stresses_the_error_that_a_rollout_keeps():
    # The first entry keeps every error, so ten steps add up ten. The others forget each at once.
    model = Linear(np.diag(np.float32([1, 0, 0, 0])))
    xs = np.float32(np.random.default_rng(0).choice([-1, 1], (16, 4)))
    pairs = oa.Labelled(xs, xs, np.zeros(16, np.int32))
    options = {"horizon": 10, "feedback": None, "grid_axes": 0}
    loss = with_sensitivity(oa.RelativeLoss(), model, pairs, **options)
    kept, *forgotten = (float(loss(xs[0] + 0.01 * e, xs[0])) for e in np.eye(4, dtype="f4"))
    assert 3 < kept / max(forgotten) < 5  # Probes of length 1 have 85% there: a gain of 4.

    loss = with_sensitivity(oa.RelativeLoss(), Linear(np.eye(4, dtype="f4")), pairs, **options)
    assert loss.gains.max() < 1.3

    # If the entries are the points of a field, then its mean counts as much as anything does.
    loss = with_sensitivity(oa.RelativeLoss(), model, pairs, **options | {"grid_axes": 1})
    np.testing.assert_allclose(loss.directions @ loss.directions.T, np.eye(2), atol=1e-6)
    assert loss(xs[0] + 0.01, xs[0]) == pytest.approx(0.01 * loss.gains.max(), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 0}, "horizon"),
        ({"feedback": "window"}, "needs `horizon`"),
        ({"horizon": 3, "feedback": "frames"}, "'window', 'channels' or a function"),
        ({"horizon": 3, "source": oa.RandomClean()}, "keeps the clean inputs' labels"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        oa.train(Linear(TURN), oa.FunctionOracle(Linear(TURN)), XS, BALL, **options, **QUICK)


@pytest.mark.parametrize("constraint", [None, BALL])
def test_outputs_of_another_time_step_are_refused(constraint):
    oracle, outputs = oa.FunctionOracle(Linear(TURN)), XS @ (TURN @ TURN).T
    with pytest.raises(ValueError, match="one step of the oracle after its input"):
        oa.train(Linear(TURN), oracle, XS, constraint, horizon=3, outputs=outputs, **QUICK)


@pytest.mark.slow
def test_the_check_of_the_outputs_is_counted():
    solver = Solver()
    options = {"horizon": 3, "outputs": XS @ TURN.T, "max_solves": 40, **QUICK}
    result = oa.train(Linear(TURN), oa.ExternalOracle(solver), XS, BALL, **options)
    assert result.history[-1].num_solves == len(solver.asked) <= 40
