"""Solves are kept, counted and limited, and outputs with gaps never pass for results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import gap

import oracle_adv as oa
from oracle_adv.core.progress import progress_bar
from oracle_adv.oracles import tasks
from oracle_adv.oracles.paid import keeping_solves

XS = np.float32(np.arange(12).reshape(4, 3) / 10)
KEY = jax.random.key(0)
SEA = np.array([False, True, True])


class Sine:
    """A solver that counts its calls, and can fail at one input."""

    def __init__(self, fails_at=None):
        self.calls, self.fails_at = 0, fails_at

    def __call__(self, x):
        self.calls += 1
        if self.fails_at is not None and self.fails_at[0] in x:
            raise RuntimeError("diverged")
        return np.sin(x)


def test_a_store_answers_for_every_input_that_it_has_seen(tmp_path):
    first, second = Sine(), Sine()
    oa.label(oa.ExternalOracle(first, store=tmp_path), XS[[0, 1, 1, 0]])
    labels = oa.label(oa.ExternalOracle(second, store=tmp_path), XS).labels
    assert (first.calls, second.calls) == (2, 2) and np.array_equal(labels, np.sin(XS))
    kept = oa.load_dataset(tmp_path)
    assert np.array_equal(kept.inputs, XS) and np.array_equal(kept.outputs, np.sin(XS))


def test_a_store_refuses_another_solver_or_version(tmp_path):
    oa.ExternalOracle(np.sin, store=tmp_path, version=1)(XS[0])
    with pytest.raises(ValueError, match="version"):
        oa.ExternalOracle(np.sin, store=tmp_path, version=2)(XS[0])
    with pytest.raises(ValueError, match="cos"):
        oa.ExternalOracle(np.cos, store=tmp_path, version=1)(XS[0])
    renamed = oa.ExternalOracle(Sine(), store=tmp_path, version=1, name="sin")
    assert np.array_equal(renamed(XS[0]), np.sin(XS[0]))


def test_a_failure_is_kept_with_its_cause_until_it_is_retried(tmp_path):
    oa.label(oa.ExternalOracle(Sine(fails_at=XS[2]), store=tmp_path), XS)
    mended = Sine()
    oracle = oa.ExternalOracle(mended, store=tmp_path)
    assert oa.label(oracle, XS).ok.tolist() == [True, True, False, True]
    assert "diverged" in oracle.explain(XS[2]) and mended.calls == 0
    assert oa.label(oa.ExternalOracle(mended, store=tmp_path, retry_failures=True), XS).ok.all()
    assert mended.calls == 1


def test_a_store_does_not_hide_a_random_solver(tmp_path, rng):
    oracle = oa.ExternalOracle(lambda x: x + rng.normal(size=3), store=tmp_path)
    report = oa.check_oracle(oracle, XS[1], key=KEY, quiet=True)
    assert [check.name for check in report.checks if check.passed is False] == ["determinism"]


def test_an_adjoint_gets_its_state_although_the_store_has_the_output(tmp_path):
    oracle = oa.ExternalOracle(
        lambda x: (np.sin(x), np.cos(x)), lambda x, w, s: s * w, has_state=True, store=tmp_path
    )
    oracle(XS[1])
    assert gap(oracle.vjp(XS[1])[1](XS[2]), np.cos(XS[1]) * XS[2]) < 1e-6


def test_a_ledger_repeats_no_solve_and_hands_back_those_that_were_paid_for():
    solver, counts = Sine(), []
    oracle = oa.ExternalOracle(solver)
    with keeping_solves(oracle, on_solve=counts.append) as ledger:
        assert ledger.remember(XS[:1], np.sin(XS[:1]))
        for _ in range(2):
            assert np.array_equal(oa.label(oracle, XS).labels, np.sin(XS))
    assert solver.calls == ledger.num_calls == 3 and counts == [1, 2, 3]
    assert np.array_equal(ledger.pairs(), (XS[1:], np.sin(XS[1:])))


def test_the_limit_bounds_the_calls_of_a_rollout(tmp_path):
    solver = Sine()
    oracle = oa.Rollout(oa.ExternalOracle(solver, store=tmp_path), inputs=[0], target=3)
    assert tasks.calls_per_solve(oracle) == 3
    with keeping_solves(oracle, max_solves=10) as ledger:
        assert oa.label(oracle, XS).ok.tolist() == [True, True, False, False]
    assert solver.calls == ledger.num_calls == 10 and ledger.num_refused == 2
    assert oa.label(oracle, XS).ok.all() and solver.calls == 12


def test_the_limit_bounds_the_second_tries_of_a_failed_batch():
    rows, solver = [], Sine(fails_at=XS[0])
    oracle = oa.ExternalOracle(lambda xs: rows.extend(xs) or solver(xs), output=3, batched=True)
    with keeping_solves(oracle, max_solves=6) as ledger:
        assert oa.label(oracle, XS).ok.tolist() == [False, True, False, False]
    assert len(rows) == ledger.num_calls == 6


@pytest.mark.parametrize(
    "solver",
    [
        lambda x: np.ma.masked_array(np.where(SEA, np.sin(x), -9999.0), ~SEA),
        lambda x: [None, *np.sin(x[1:])],
        lambda x: np.where(SEA, np.sin(x), np.nan),
    ],
    ids=["masked", "none", "nan"],
)
def test_missing_entries_fail_unless_the_output_mask_covers_them(solver):
    for mask in (None, ~SEA):
        oracle = oa.ExternalOracle(solver, output_mask=mask)
        assert not oa.label(oracle, XS).ok.any() and "output_mask" in oracle.explain(XS[0])
    pairs = oa.label(oa.ExternalOracle(solver, output_mask=SEA), XS)
    assert pairs.ok.all() and np.array_equal(pairs.labels, SEA * np.sin(XS))


@pytest.mark.parametrize("fill", [np.nan, -9999])
def test_stored_outputs_may_have_the_gaps_that_the_solver_has(fill):
    oracle = oa.ExternalOracle(lambda x: np.where(SEA, np.sin(x), np.nan), output_mask=SEA)
    outputs = np.where(SEA, np.sin(XS), fill)
    assert oa.check_dataset(oracle, XS, outputs).ok
    assert not oa.check_dataset(oracle, XS, 2 * outputs).ok
    outputs[2, 1] = np.nan
    with pytest.raises(ValueError, match="NaN or infinity, in sample 2"):
        oa.check_dataset(oracle, XS, outputs)


def test_an_attack_leaves_out_the_entries_that_the_solver_does():
    def model(x):  # It is wrong by x[1] at sea, and by far more on land.
        return x + jnp.array([100 * x[0], x[1], 0], x.dtype)

    oracle = oa.ExternalOracle(lambda x: np.where(SEA, x, np.nan), output_mask=SEA)
    result = oa.attack(model, oracle, XS, oa.LpBall(0.05), key=KEY, steps=5)
    assert gap(result.error, XS[:, 1] + 0.05) < 1e-3
    verified = oa.verify(oracle, result, worst=1, reference=oracle)
    assert gap(verified.verified_error, result.error[-1:]) < 1e-6


def test_a_solver_without_a_return_and_a_mask_that_does_not_fit_are_named():
    with pytest.raises(RuntimeError, match="returned `None`"):
        oa.label(oa.ExternalOracle(lambda x: None), XS)
    with pytest.raises(ValueError, match=r"output_mask.*does not fit"):
        oa.label(oa.ExternalOracle(np.sin, output_mask=[True, False]), XS)
    with pytest.raises(ValueError, match="booleans"):
        oa.ExternalOracle(np.sin, output_mask=np.ones(3))


def test_the_progress_bar_counts_solves_and_estimates_the_time_left(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("rich.console.monotonic", lambda: 3600.0 * now)
    now = 0
    with progress_bar("Auditing", show=True) as show:
        for now in range(1, 5):  # A hundred solves an hour, out of a thousand.
            show(now / 10, solves=100 * now)
    drawn = capsys.readouterr().err
    assert "400 solves" in drawn and any(time in drawn for time in ("6:00:00", "6:00:01"))
