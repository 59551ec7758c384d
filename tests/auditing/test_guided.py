"""Audits of a solver with no adjoint, against errors that are known in closed form."""

import collections
import json
import re

import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv.auditing.stopping import Stopping

RADIUS, SLOPE = 0.5, 0.1
XS = np.float32(np.random.default_rng(0).uniform(-1, 1, (4, 3)))
# The model's error is SLOPE * x[0], so it is worst where all of the change goes into that entry.
TRUE_WORST = SLOPE * (np.abs(XS[:, 0]).max() + RADIUS)


def model(x):
    return jnp.sin(x).sum() + SLOPE * x[0]


class Solver:
    """Notes its calls, and can be stopped at one of them."""

    def __init__(self, stop_at=None):
        self.calls, self.stop_at = [], stop_at

    def __call__(self, x):
        if len(self.calls) == self.stop_at:
            raise KeyboardInterrupt
        self.calls.append(x.tobytes())
        return np.sin(x).sum()


def audit(solver, max_error, *, model=model, xs=XS, store=None, **options):
    oracle = oa.ExternalOracle(solver, store=store, name="sine")
    options = {"measure": "absolute", "check": False, "progress": False} | options
    return oa.audit(model, oracle, xs, oa.LpBall(RADIUS), max_error=max_error, **options)


def test_a_bad_model_fails_in_few_solves_and_the_report_says_how(tmp_path):
    solver = Solver()
    report = audit(solver, TRUE_WORST / 1.1)
    assert report.verdict == "fail" and TRUE_WORST / 1.1 < report.worst_error < 1.001 * TRUE_WORST
    assert len(solver.calls) == len(set(solver.calls)) == report.num_solves < 100
    text = " ".join(str(report).split())
    assert f"guided it. It took {report.search_solves} of the audit's {report.num_solves}" in text
    report.save(tmp_path)
    saved = json.loads((tmp_path / "audit.json").read_text())
    assert saved["search"] == {"method": "guided", "solves": report.search_solves}
    assert saved["models"]["model"]["search"]["ending"] == "fault"


def test_a_model_that_fails_at_a_clean_input_is_not_searched():
    report = audit(Solver(), 1e-3)
    assert report.verdict == "fail" and report.search_solves == 0
    assert report.figures["findings"][0].startswith("With no change of the input")


def test_all_stored_outputs_are_scored_however_few_solves_there_are():
    solver, xs = Solver(), np.float32(np.random.default_rng(1).uniform(-1, 1, (40, 3)))
    xs[13, 0] = 10
    report = audit(solver, 0.5, xs=xs, outputs=np.sin(xs).sum(axis=1), max_solves=12)
    assert report.verdict == "fail" and "near sample 13" in report.reasons[0]
    assert len(report.models["model"].worst.sample) == 40 and len(solver.calls) <= 12


def test_a_pass_needs_a_margin_and_a_search_that_has_levelled_off():
    report = audit(Solver(), 4 * TRUE_WORST)
    assert report.verdict == "pass" and report.worst_error == pytest.approx(TRUE_WORST, rel=0.02)
    assert report.models["model"].search.rounds == 32

    near = audit(Solver(), 1.1 * TRUE_WORST, solves_per_input=48)
    assert near.verdict == "undecided" and "passes only below" in near.reasons[1]
    assert near.models["model"].search.rounds == 48

    short = audit(Solver(), 4 * TRUE_WORST, solves_per_input=8)
    assert short.verdict == "undecided" and "not levelled off" in short.reasons[0]


@pytest.mark.slow
def test_cut_short_it_is_undecided_and_says_what_a_pass_takes():
    solver = Solver()
    report = audit(solver, 4 * TRUE_WORST, max_solves=110)
    assert report.verdict == "undecided" and report.worst_error == np.inf
    assert len(solver.calls) == report.num_solves <= 110
    enough = int(re.search(r"at least (\d+) solves", " ".join(report.reasons))[1])
    assert audit(Solver(), 4 * TRUE_WORST, max_solves=enough).verdict == "pass"
    assert audit(Solver(), 4 * TRUE_WORST, max_seconds=1e-3).verdict == "undecided"


def test_levelling_off_looks_at_the_mean_as_well_as_the_worst():
    stopping = Stopping(max_error=4.0, resolution=np.zeros(1), margin=2.0, most_rounds=256)
    flat, rising = np.ones(32), np.linspace(0, 1, 32)
    assert stopping.has_levelled_off(np.stack([flat, flat]))
    assert stopping.has_levelled_off(1e-6 * np.stack([rising, rising]))
    assert not stopping.has_levelled_off(np.stack([flat, rising]))
    assert not stopping.has_levelled_off(np.stack([flat, flat])[:, :31])


def test_a_store_is_learned_from_and_a_stopped_audit_repeats_no_solve(tmp_path):
    """Only a stored pair shows the spike of this model."""
    spike = XS[2] + np.float32([0.25, 0.125, 0])

    def spiky(x):
        return model(x) + jnp.where(jnp.abs(x - spike).max() < 1e-4, 9, 0)

    for folder in ("whole", "stopped"):
        oracle = oa.ExternalOracle(Solver(), store=tmp_path / folder, name="sine")
        oa.label(oracle, np.stack([spike, *(XS + 0.1)]))
    whole, first, second = Solver(), Solver(stop_at=60), Solver()
    expected = audit(whole, None, store=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        audit(first, None, store=tmp_path / "stopped")
    resumed = audit(second, None, store=tmp_path / "stopped")
    assert collections.Counter(first.calls + second.calls) == collections.Counter(whole.calls)
    assert second.calls and resumed.worst_error == expected.worst_error

    report = audit(Solver(), 1.0, model=spiky, store=tmp_path / "whole")
    assert report.verdict == "fail" and "near sample 2" in report.reasons[0]


@pytest.mark.slow
def test_each_model_has_its_own_search_and_verdict(tmp_path):
    def overflowing(x):
        return jnp.where(x[0] > XS[:, 0].max() + 0.4, jnp.inf, model(x))

    models = {"good": model, "biased": lambda x: model(x) + 9, "overflowing": overflowing}
    report = audit(Solver(), 4 * TRUE_WORST, model=models)
    figures = report.figures["models"]
    assert [each["verdict"] for each in figures.values()] == ["pass", "fail", "fail"]
    assert figures["biased"]["search"]["rounds"] == 1 and "not finite" in str(report)
    report.save(tmp_path)


@pytest.mark.slow
def test_a_solver_that_mostly_fails_passes_nothing():
    def solver(x):
        return np.sin(x).sum() if np.abs(x - XS).max(axis=1).min() < 0.02 else np.nan

    report = audit(solver, 4 * TRUE_WORST, solves_per_input=32)
    assert report.verdict == "undecided" and "failed" in " ".join(report.reasons)


@pytest.mark.slow
def test_a_fault_in_a_small_output_of_a_field_is_found_near_one_of_many_inputs():
    """The large output is the worse one at every clean input, and stays under the limit."""
    xs = np.float32(np.random.default_rng(1).uniform(-1, 1, (40, 32)))
    xs[:, 0] *= 0.5
    xs[27, 0] = 0.95

    def solver(x):
        return {"large": 1e5 * x, "small": 1e-3 * np.tanh(x)}

    def faulty(x):
        return {"large": 1.01e5 * x, "small": 1e-3 * (jnp.tanh(x) + jnp.maximum(x[0] - 1, 0))}

    report = audit(solver, 0.1, model=faulty, xs=xs, measure="spread", samples=8)
    assert report.verdict == "fail" and "in small, near sample 27" in report.reasons[0]
