"""`audit` with a `horizon`, on maps whose rollouts are known in closed form."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Linear

import oracle_adv as oa
from oracle_adv.cli import main
from oracle_adv.core.output_errors import fit_measure
from oracle_adv.metrics.yardstick import Yardstick

POINTS = 16
GRID = 2 * np.pi * np.arange(POINTS) / POINTS
WAVES = np.float32([np.sin(GRID + phase) for phase in (0, 1, 2, 3)])
ZIGZAG = np.float32((-1.0) ** np.arange(POINTS))
SHIFT = np.roll(np.eye(POINTS, dtype=np.float32), 1, axis=0)
# This model is exact on the waves, and multiplies the shortest mode by 1.5 in each step.
UNSTABLE = SHIFT - 0.5 * np.outer(ZIGZAG, ZIGZAG) / POINTS
ORACLE = oa.FunctionOracle(Linear(SHIFT))
BALL = oa.LpBall(0.001, rms=True)
QUIET = {"progress": False}


@pytest.fixture(scope="module")
def report():
    models = {"unstable": Linear(UNSTABLE), "<damped>": Linear(0.999 * SHIFT)}
    return oa.audit(models, ORACLE, WAVES, BALL, horizon=16, max_error=0.05, **QUIET)


def test_the_error_of_each_step_is_the_closed_form(report):
    found = report.models["<damped>"]
    expected = 1 - 0.999 ** np.arange(1, 17)
    np.testing.assert_allclose(found.starts["clean"].error, np.tile(expected, (4, 1)), rtol=1e-3)
    np.testing.assert_allclose(found.departure.error, 0.001, rtol=1e-3)
    figures = report.figures["models"]["<damped>"]
    assert figures["verdict"] == "pass"
    assert figures["clean"]["median_valid_steps"] == 16
    assert 1 - 0.999**18 < figures["clean"]["spectrum_drift"] < 1 - 0.999**32


def test_the_attack_finds_the_start_that_fails_soonest(report):
    starts = report.models["unstable"].starts
    # The worst start is 0.001 zigzags. Its error, 0.001 (1.5^n - 1) over a spread of 0.707, passes
    # 0.05 at step 9, and its size passes 100 at step 29.
    assert starts["attacked"].valid_steps.tolist() == [8] * 4
    assert starts["attacked"].blow_up_step.tolist() == [29] * 4
    assert (starts["random"].valid_steps > 8).all()
    assert (starts["clean"].valid_steps == 16).all()
    assert report.verdict == "fail" and report.worst_error == np.inf
    assert "the first at step 29" in report.reasons[0]


def test_it_saves_its_figures_its_starts_and_its_page(report, tmp_path):
    report.save(tmp_path)
    saved = json.loads((tmp_path / "audit.json").read_text())
    assert saved["models"]["unstable"]["attacked"]["earliest_blow_up"] == 29
    worst = np.load(tmp_path / "worst.npz")
    assert (worst["model"][0], worst["kind"][0]) == ("unstable", "attacked")
    change = worst["inputs"][0] - WAVES[worst["sample"][0]]
    assert abs(change @ ZIGZAG) / POINTS == pytest.approx(0.001, rel=0.02)
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 3 and "&lt;damped&gt;" in page and "<damped>" not in page
    assert "Valid steps, 4 attacked starts" in repr(report)


@pytest.mark.slow
def test_the_valid_time_ends_with_the_correlation_and_the_mean_drifts():
    # The model lags by a sixteenth of a turn in each step, so the correlation is cos(n pi / 8).
    result = oa.audit(lambda u: u + 0.01, ORACLE, WAVES, BALL, horizon=5, steps=2, **QUIET)
    clean, steps = result.models["model"].starts["clean"], np.arange(1, 6)
    np.testing.assert_allclose(clean.correlation[0], np.cos(steps * np.pi / 8), atol=1e-5)
    np.testing.assert_allclose(clean.drift[0], 0.01 * steps * 2**0.5, rtol=1e-3)
    assert clean.valid_steps.tolist() == [1] * 4 and result.verdict == "undecided"


@pytest.mark.slow
def test_a_failed_solve_is_no_pass_and_no_valid_time():
    oracle = oa.FunctionOracle(lambda u: (u + 1, u.max() < 4.5), has_status=True)
    result = oa.audit(lambda u: u + 1, oracle, WAVES, BALL, horizon=8, max_error=0.1, **QUIET)
    assert np.isnan(result.models["model"].starts["clean"].valid_steps).all()
    assert result.verdict == "undecided" and "The oracle failed" in " ".join(result.reasons)
    assert "unknown" in repr(result) and "<img" in result._repr_html_()


@pytest.mark.slow
def test_a_model_that_returns_nan_has_blown_up():
    def model(u):
        return jnp.where(u.max() > 1.5, jnp.nan, 1.2 * u)

    oracle = oa.FunctionOracle(lambda u: u)
    result = oa.audit(model, oracle, WAVES, BALL, horizon=8, **QUIET)
    assert result.models["model"].starts["clean"].blow_up_step.tolist() == [4] * 4
    assert result.verdict == "fail" and "<img" in result._repr_html_()


@pytest.mark.slow
def test_a_black_box_is_counted_in_single_steps_and_never_passes():
    asked = []

    def solve(u):
        asked.append(u.tobytes())
        return np.roll(u, 1)

    options = {"horizon": 6, "max_error": 0.5, **QUIET}
    model, oracle = oa.ExternalModel(lambda u: 0.999 * np.roll(u, 1)), oa.ExternalOracle(solve)
    result = oa.audit(model, oracle, WAVES, BALL, max_solves=200, **options)
    assert result.num_solves == len(asked) == len(set(asked)) == len(result.solved.inputs) <= 200
    assert (result.search, result.verdict) == ("guided", "undecided")

    asked.clear()
    assert oa.audit(model, oracle, WAVES, BALL, max_solves=20, **options).skipped
    assert len(asked) <= 20
    with pytest.raises(ValueError, match="one clean start takes 12"):
        oa.audit(model, oracle, WAVES, BALL, max_solves=11, **options)


@pytest.mark.slow
def test_a_wrong_derivative_is_no_pass():
    oracle = oa.ExternalOracle(lambda u: np.roll(u, 1), vjp=lambda u, w: 2 * np.roll(w, -1))
    result = oa.audit(Linear(0.999 * SHIFT), oracle, WAVES, BALL, horizon=3, max_error=0.1, **QUIET)
    assert result.verdict == "undecided" and "relied on its derivative" in result.reasons[0]


@pytest.mark.slow
def test_a_pytorch_model_reads_a_window():
    import torch

    class Newest(torch.nn.Module):
        def forward(self, windows):
            return 0.99 * torch.roll(windows[:, -1], 1, dims=-1)

    windows, model = np.stack([WAVES @ SHIFT, WAVES], axis=1), oa.TorchModel(Newest())
    result = oa.audit(model, ORACLE, windows, BALL, horizon=4, feedback="window", steps=3, **QUIET)
    errors = result.models["model"].starts["clean"].error
    np.testing.assert_allclose(errors[0], 1 - 0.99 ** np.arange(1, 5), rtol=1e-3)
    assert result.search == "gradient" and not result.models["model"].attack_status.any()


@pytest.mark.slow
def test_a_few_numbers_with_a_constant_parameter():
    def step(state, factor=1.0):
        return factor * state["rate"] * state["u"]

    xs = {"u": np.float32([[1, 2], [2, 1], [3, 3]]), "rate": np.float32([0.9, 0.9, 0.8])}
    oracle, options = oa.FunctionOracle(step), {"measure": "relative", "steps": 3, **QUIET}
    result = oa.audit(lambda state: step(state, 1.01), oracle, xs, BALL, horizon=3, **options)
    errors = result.models["model"].starts["attacked"].error
    np.testing.assert_allclose(errors[0], 1.01 ** np.arange(1, 4) - 1, rtol=1e-3)
    assert "<img" in result._repr_html_()


@pytest.mark.slow
def test_the_commands_take_a_horizon(tmp_path, monkeypatch, capsys):
    (tmp_path / "shifting.py").write_text(
        "import equinox as eqx, jax, jax.numpy as jnp\n"
        "solver = lambda u: jnp.roll(u, 1)\n"
        "model = eqx.nn.Linear(16, 16, key=jax.random.key(0), dtype='float32')\n"
    )
    np.save(tmp_path / "u.npy", np.stack([np.roll(WAVES, n, 1) for n in range(3)], axis=1))
    monkeypatch.chdir(tmp_path)
    shared = "--oracle shifting:solver --inputs u.npy --axes stx --every 1 --radius 0.1 --horizon 3"
    main(f"train --model shifting:model {shared} --epochs 2 --out run".split())
    model = "--model run/model.safetensors --like shifting:model"
    with pytest.raises(SystemExit, match="3"):
        main(f"audit {model} {shared} --steps 2 --max-error 0.05 --out audit".split())
    assert "Valid steps, 8 clean starts" in capsys.readouterr().out
    assert json.loads((tmp_path / "audit" / "audit.json").read_text())["horizon"] == 3


def test_arguments_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match="`reference` cannot go with `horizon`"):
        oa.audit(Linear(SHIFT), ORACLE, WAVES, BALL, horizon=3, reference=ORACLE)
    with pytest.raises(ValueError, match="feeds each output back in"):
        oa.audit(lambda u: u[:3], oa.FunctionOracle(lambda u: u[:3]), WAVES, BALL, horizon=3)


def yardstick_for(targets, **options):
    extremes = np.stack([targets.min(axis=0), targets.max(axis=0)])
    return Yardstick.fitted(fit_measure(targets, **options), targets, extremes, grid_axes=1)


def test_neither_an_offset_nor_a_larger_channel_nor_a_fill_value_hides_a_blow_up():
    def fields(temperature, velocity):
        return np.stack([300 + temperature * WAVES, velocity * WAVES], axis=1)

    steps = np.stack([fields(500, 1), fields(2, 300), fields(50, 50)], axis=1)
    blown_up = yardstick_for(fields(2, 1)).has_blown_up(steps, np.ones((4, 2)))
    assert blown_up.tolist() == [[True, True, False]] * 4

    is_sea = np.arange(POINTS) > 0
    yardstick = yardstick_for(np.where(is_sea, WAVES, 1e20), weights=is_sea * 1.0)
    steps = np.where(is_sea, np.stack([300 * WAVES, WAVES], axis=1), 1e30)
    assert yardstick.has_blown_up(steps, np.ones((4, 1))).tolist() == [[True, False]] * 4


def test_a_correlation_overrules_neither_a_gross_error_nor_a_slight_one():
    # The first two have a correlation of 1, and the last two of -1.
    targets = np.stack([WAVES, WAVES, 0.02 * WAVES, 0.2 * WAVES], axis=1)
    outputs = np.stack([WAVES + 1, 3 * WAVES, -0.02 * WAVES, -0.2 * WAVES], axis=1)
    gaps = yardstick_for(WAVES).compare(outputs, targets)
    assert gaps.is_lost.tolist() == [[True, True, False, True]] * 4


@pytest.mark.slow
def test_what_the_solver_does_from_a_changed_start_is_no_blow_up():
    result = oa.audit(Linear(SHIFT), ORACLE, 1e-6 * WAVES, BALL, horizon=2, steps=2, **QUIET)
    assert not any(batch.blow_up_step.any() for batch in result.models["model"].starts.values())


@pytest.mark.slow
def test_a_right_model_of_a_growing_solution_does_not_fail_but_one_that_outgrows_it_does():
    models = {"right": Linear(1.1 * SHIFT), "unstable": Linear(1.1 * UNSTABLE)}
    oracle = oa.FunctionOracle(Linear(1.1 * SHIFT))
    result = oa.audit(models, oracle, WAVES, BALL, horizon=10, max_error=0.5, steps=2, **QUIET)
    right, unstable = result.figures["models"].values()
    assert right["verdict"] == "undecided" and "still growing" in right["reasons"][-1]
    assert unstable["verdict"] == "fail"


@pytest.mark.slow
def test_a_model_whose_derivative_misses_a_part_is_no_pass():
    def model(u):
        return SHIFT @ u + jax.lax.stop_gradient(0.5 * (UNSTABLE - SHIFT) @ u)

    result = oa.audit(model, ORACLE, WAVES, BALL, horizon=2, max_error=0.0005, **QUIET)
    assert result.search == "guided" and result.verdict != "pass"


@pytest.mark.slow
def test_a_borrowed_gradient_passes_only_with_a_margin():
    oracle = oa.BorrowedGradient(ORACLE, lender=oa.FunctionOracle(Linear(SHIFT)))
    models = {"near": Linear(0.99 * SHIFT), "far": Linear(0.999 * SHIFT)}
    result = oa.audit(models, oracle, WAVES, BALL, horizon=2, max_error=0.03, **QUIET)
    verdicts = {name: found["verdict"] for name, found in result.figures["models"].items()}
    assert verdicts == {"near": "undecided", "far": "pass"}
