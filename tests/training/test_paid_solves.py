"""What `train` spends on a solver outside JAX, against a log that the solver keeps itself."""

import jax
import numpy as np
import optax
import pytest
from helpers import Linear

import oracle_adv as oa
from oracle_adv.training.run import Run

XS = np.float32(np.random.default_rng(0).uniform(-1, 1, (12, 2)))
MODEL = Linear(np.eye(2, dtype=np.float32))
BALL = oa.LpBall(0.5)
QUICK = {"key": jax.random.key(0), "optimiser": optax.sgd(0.01), "progress": False}
QUICK["source"] = oa.Reuse()  # Left to itself, `train` would spend so few solves in rounds.


class Solver:
    """y = tanh(x), which fails where the first entry is above `limit`."""

    def __init__(self, limit=np.inf):
        self.limit = limit
        self.asked = []

    def __call__(self, x):
        self.asked += [row.tobytes() for row in np.atleast_2d(x)]
        if np.any(x[..., 0] > self.limit):
            raise ValueError("Diverged")
        return np.tanh(x)

    def count(self, xs):
        return sum(self.asked.count(x.tobytes()) for x in xs)


def vjp(x, w):
    return w / np.cosh(x) ** 2


def test_each_solve_is_made_once_counted_and_handed_back():
    solver = Solver()
    result = oa.train(MODEL, oa.ExternalOracle(solver, vjp), XS, BALL, max_solves=50, **QUICK)
    assert len(solver.asked) == len(set(solver.asked)) == result.history[-1].num_solves == 50
    assert [x.tobytes() for x in result.solved.inputs] == solver.asked
    assert np.array_equal(result.solved.outputs, np.tanh(result.solved.inputs))


@pytest.mark.parametrize(
    ("adjoint", "factor", "expected"),
    # Finite differences from outputs that are only close to the solver's would be nonsense.
    [(vjp, 1.001, 8), (None, 1, 8), (None, 1.001, 12)],
)
def test_given_outputs_are_not_solved_again(adjoint, factor, expected):
    solver = Solver()
    oracle = oa.ExternalOracle(solver, adjoint)
    result = oa.train(MODEL, oracle, XS, BALL, outputs=factor * np.tanh(XS), epochs=4, **QUICK)
    assert solver.count(XS) == expected
    assert result.history[-1].num_solves == len(solver.asked)


def test_too_few_solves_for_the_check_are_refused_before_any_is_made():
    solver = Solver()
    with pytest.raises(ValueError, match="too few: checking the outputs takes 8"):
        oa.train(
            MODEL, oa.ExternalOracle(solver), XS, BALL, outputs=np.tanh(XS), max_solves=5, **QUICK
        )
    assert not solver.asked


def test_each_frame_of_a_rollout_counts():
    solver = Solver()
    oracle = oa.Rollout(oa.ExternalOracle(solver, vjp), inputs=[0, 1], target=3)
    model = oa.Recurrent(Linear(np.zeros(2, np.float32)), 2)
    with pytest.raises(ValueError, match="the clean inputs take 36"):
        oa.train(model, oracle, XS, BALL, max_solves=30, **QUICK)
    result = oa.train(model, oracle, XS, BALL, max_solves=80, **QUICK)
    assert 80 - 3 < len(solver.asked) == result.history[-1].num_solves <= 80
    assert np.array_equal(result.solved.outputs, np.tanh(result.solved.inputs))


@pytest.mark.filterwarnings("ignore:Left out")
def test_batches_that_fail_and_are_tried_again_stay_within_the_limit():
    solver = Solver(limit=0.5)
    oracle = oa.ExternalOracle(solver, vjp, batched=True, output=2)
    result = oa.train(MODEL, oracle, XS, BALL, max_solves=60, **QUICK)
    assert len(solver.asked) == result.history[-1].num_solves == 60


def test_a_run_ends_although_it_has_no_new_inputs_to_spend_on():
    solver = Solver()
    oracle = oa.ExternalOracle(solver, vjp)
    result = oa.train(MODEL, oracle, XS, oa.LpBall(0.0), max_solves=14, **QUICK)
    assert result.stopped_by == "max_solves" and len(solver.asked) == len(XS)


@pytest.mark.filterwarnings("ignore:Left out")
def test_neither_a_checkpoint_nor_a_store_changes_the_course_of_a_run(tmp_path, monkeypatch):
    def train(solver, store=None, **options):
        oracle = oa.ExternalOracle(solver, vjp, store=store)
        return oa.train(MODEL, oracle, XS, BALL, max_solves=70, **QUICK, **options)

    whole = train(Solver(limit=0.8), store=tmp_path / "solves")
    idle = Solver(limit=0.8)
    repeated = train(idle, store=tmp_path / "solves")
    assert not idle.asked

    def step_until_halfway(run, step=Run.step):
        if run.spent.solves > 35:
            raise KeyboardInterrupt
        step(run)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "step", step_until_halfway)
        patch.setattr("oracle_adv.training.checkpoint._PAUSE", 0)
        train(Solver(limit=0.8), directory=tmp_path)
    resumed = train(Solver(limit=0.8), directory=tmp_path)

    for result in (repeated, resumed):
        assert np.array_equal(result.model.matrix, whole.model.matrix)
        assert np.array_equal(result.solved.inputs, whole.solved.inputs)
        assert np.array_equal(result.solved.outputs, whole.solved.outputs)

    mended = oa.ExternalOracle(Solver(limit=0.8), vjp, version=2)
    with pytest.raises(ValueError, match=r"`version\[0\]` was None, and is now '2'"):
        oa.train(MODEL, mended, XS, BALL, max_solves=70, directory=tmp_path, **QUICK)
