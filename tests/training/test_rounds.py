"""`train` in rounds of proposing, solving and training, against the solver's own log."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Linear

import oracle_adv as oa
from oracle_adv.learning import process_pool, rival
from oracle_adv.training import rounds

KEY = jax.random.key(0)
TRUTH = np.float32([[1, 2], [-1, 0.5]])
XS = np.float32(np.random.default_rng(0).uniform(-1, 1, (12, 2)))
WRONG = Linear(np.eye(2, dtype=np.float32))
BALL = oa.LpBall(0.5)
DESCENT = optax.sgd(0.1)


@pytest.fixture(autouse=True)
def _small_pool(monkeypatch):
    monkeypatch.setattr(process_pool, "_POOL", 256)


class Solver:
    """y = TRUTH x. It fails where the first entry is above `limit`."""

    def __init__(self, limit=np.inf):
        self.limit = limit
        self.asked = []

    def __call__(self, x):
        self.asked.append(x.tobytes())
        if x[0] > self.limit:
            raise ValueError("Diverged")
        return TRUTH @ x


def train(solver, model=WRONG, store=None, **options):
    defaults = {"max_solves": 26, "outputs": XS @ TRUTH.T, "optimiser": DESCENT, "key": KEY}
    oracle = oa.ExternalOracle(solver, store=store)
    return oa.train(model, oracle, XS, BALL, loss=oa.SquaredLoss(), **defaults | options)


def test_every_solve_is_new_and_the_model_learns_for_longer_than_the_solves_last():
    solver = Solver()
    result = train(solver, evaluate=lambda model: {"first": model.matrix[0, 1]})
    assert len(solver.asked) == len(set(solver.asked)) == result.history[-1].num_solves == 26
    assert not {x.tobytes() for x in XS} & set(solver.asked)
    assert [x.tobytes() for x in result.solved.inputs] == solver.asked
    assert np.allclose(result.model.matrix, TRUTH, atol=1e-4)
    assert result.stopped_by == "max_solves" and len(result.history) == 3
    assert result.history[-1].evaluation == {"first": result.model.matrix[0, 1]}
    assert result.held_out.after.total < 1e-6 < result.held_out.before.total


def test_a_model_that_training_spoils_is_not_handed_back():
    with pytest.warns(UserWarning, match="made the model worse.*the starting one") as caught:
        result = train(Solver(), optimiser=optax.sgd(-1.0))
    assert np.array_equal(result.model.matrix, WRONG.matrix) and result.held_out.best_round == 0
    assert caught[0].filename == __file__


def test_outputs_of_another_solver_are_refused_after_two_solves():
    solver = Solver()
    with pytest.raises(ValueError, match="another problem"):
        train(solver, outputs=1.2 * XS @ TRUTH.T)
    assert len(solver.asked) == 2


def test_outputs_are_checked_where_a_tiny_change_would_round_away():
    solver, xs = Solver(), 1e4 + XS
    with pytest.raises(ValueError, match="another problem"):
        oa.train(WRONG, oa.ExternalOracle(solver), xs, BALL, key=KEY, outputs=xs, max_solves=26)
    assert len(solver.asked) == 2 and not {x.tobytes() for x in xs} & set(solver.asked)


def test_clean_inputs_that_fail_are_reported_and_counted():
    with pytest.warns(UserWarning, match="Left out") as caught:
        result = train(Solver(limit=0.5), outputs=None)
    assert "the clean pairs" in str(caught[0].message) and caught[0].filename == __file__
    assert sum(row.num_failed for row in result.history) == 26 - len(result.solved.inputs)


def test_a_run_that_is_interrupted_or_repeated_takes_the_same_course(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="Left out of round"):
        whole = train(first := Solver(limit=0.9), store=tmp_path / "solves")
    assert sum(row.num_failed for row in whole.history) == 26 - len(whole.solved.inputs) > 0

    def label_half(oracle, inputs, devices):
        if len(broken.asked) < 10:
            return oa.label(oracle, inputs)
        oa.label(oracle, inputs[:4])
        raise KeyboardInterrupt

    broken, idle = Solver(limit=0.9), Solver(limit=0.9)
    with pytest.warns(UserWarning, match="Left out of round"):
        repeated = train(idle, store=tmp_path / "solves")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(rounds, "label", label_half)
            train(broken, directory=tmp_path)
        resumed = train(broken, directory=tmp_path)
    finished = train(idle, directory=tmp_path)
    assert broken.asked == first.asked and not idle.asked
    for result in (repeated, resumed, finished):
        assert np.array_equal(result.model.matrix, whole.model.matrix)
        assert np.array_equal(result.solved.inputs, whole.solved.inputs)
        assert result.history[-1].num_solves == 26
    with pytest.raises(ValueError, match="other settings"):
        train(idle, directory=tmp_path, source=oa.Reuse(), replay=1)


@pytest.mark.slow
def test_without_a_vjp_an_epoch_takes_one_solve_for_each_input():
    solver = Solver()
    result = train(solver, max_solves=None, outputs=None, epochs=2)
    assert len(solver.asked) == 3 * len(XS) and result.stopped_by == "epochs"
    assert np.allclose(result.model.matrix, TRUTH, atol=1e-4)


@pytest.mark.slow
def test_a_last_round_that_fails_does_not_undo_the_others():
    class Expiring(Solver):
        def __call__(self, x):
            self.limit = np.inf if len(self.asked) < 18 else -np.inf
            return super().__call__(x)

    with pytest.warns(UserWarning, match="Left out of round 3"):
        result = train(Expiring())
    assert [row.num_failed for row in result.history] == [0, 0, 8]
    assert result.held_out.after.proposed < 1e-6 < result.held_out.before.proposed


@pytest.mark.slow
def test_plenty_of_solves_all_become_labels_in_large_rounds(monkeypatch):
    monkeypatch.setattr("oracle_adv.training.planning._MOST_ROUNDS", 2)
    monkeypatch.setattr(rival, "_FIRST_UPDATES", 20)
    monkeypatch.setattr("oracle_adv.learning.proposing.MOST_RUNS", 0)
    solver = Solver()
    result = train(solver, max_solves=602)
    assert len(result.history) == 2 and len(set(solver.asked)) == len(result.solved.inputs) == 602
    assert np.allclose(result.model.matrix, TRUTH, atol=1e-4)


@pytest.mark.slow
def test_a_run_ends_when_the_constraint_has_no_new_inputs():
    xs, oracle = np.float32([[0, 0], [1, 2]]), oa.FunctionOracle(lambda x: jnp.dot(TRUTH, x))
    box = oa.Box(np.zeros(2), np.full(2, 2), integer=True)
    result = oa.train(WRONG, oracle, xs, box, key=KEY, max_solves=100)
    assert result.stopped_by == "constraint" and result.history[-1].num_solves == 9


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_a_network_on_fields_improves_and_resumes(framework, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(rival, "_FIRST_UPDATES", 40)
    monkeypatch.setattr(rival, "_LATER_UPDATES", 20)
    monkeypatch.setattr(rounds, "_CLOSING_UPDATES", (100,))
    xs = np.float32(rng.normal(size=(16, 1)) * np.sin(np.arange(26) / 4)[None])
    if framework == "jax":
        model = eqx.nn.Linear(26, 26, dtype=np.float32, key=KEY)
    else:
        import torch

        torch.manual_seed(0)
        model = oa.TorchModel(torch.nn.Linear(26, 26))

    def run(**options):
        oracle, ball = oa.ExternalOracle(np.negative), oa.LpBall(0.2, rms=True)
        return oa.train(model, oracle, xs, ball, key=KEY, outputs=-xs, max_solves=26, **options)

    def stop(model):
        raise KeyboardInterrupt

    whole = run()
    with pytest.raises(KeyboardInterrupt):
        run(directory=tmp_path, evaluate=stop, evaluate_every=2)
    assert run(directory=tmp_path).held_out == whole.held_out
    before, after = (np.abs(jax.vmap(each)(xs) + xs).mean() for each in (model, whole.model))
    assert after < before / 2
