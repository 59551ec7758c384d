"""The classes of docs/extending.md, taken from the page, against closed forms and NumPy."""

import contextlib
import io
import re
import sys
import types
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import gap, linear_pair

import oracle_adv as oa

PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text(encoding="utf-8")
SIZE = 8
MODEL, ORACLE, A = linear_pair(0, 6, SIZE)  # The error is E(x) = A x.
XS = np.float32(np.random.default_rng(1).normal(size=(4, SIZE)))
# The largest ||A d|| over changes d with a mean of zero and a root mean square of 1.
CONSERVING_GAIN = np.sqrt(SIZE) * np.linalg.norm(A @ (np.eye(SIZE) - 1 / SIZE), 2)


def blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))


@pytest.fixture(scope="module")
def guide():
    """The page as a module, with what it printed as `printed`."""
    module = types.ModuleType("extending_guide")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)  # Dataclasses look their module up.
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(blocks("python"), vars(module))
        module.printed = output.getvalue()
        yield module


@pytest.mark.slow
def test_the_page_uses_public_names_and_prints_what_it_shows(guide):
    assert set(re.findall(r"\boa\.(\w+)", blocks("python"))) <= set(oa.__all__)
    assert "from oracle_adv" not in blocks("python")
    printed, shown = (re.findall(r"\d+\.\d+", text) for text in (guide.printed, blocks("text")))
    # Random draws differ between precisions, so this allows for another seed.
    np.testing.assert_allclose(np.float64(printed), np.float64(shown), rtol=0.25)


def test_the_constraint_reaches_its_optimum_with_a_radius_for_each_sample(guide, key):
    radii = np.array([0.1, 0.2, 0.4, 0.8])
    result = oa.attack(MODEL, ORACLE, 0 * XS, guide.ConservingBall(radii), key=key, steps=100)
    assert result.ok.all()
    np.testing.assert_allclose(result.error, radii * CONSERVING_GAIN, rtol=1e-3)
    np.testing.assert_allclose(np.mean(result.inputs, axis=1), 0, atol=1e-6)
    np.testing.assert_allclose(np.std(result.inputs, axis=1), radii, rtol=1e-5)


def test_the_objective_finds_the_largest_singular_value_whatever_the_input(guide, key):
    objective = guide.ResponseError()
    result = oa.attack(MODEL, ORACLE, XS, oa.LpBall(0.5), key=key, objective=objective, steps=100)
    assert result.ok.all()
    np.testing.assert_allclose(result.objective, (0.5 * np.linalg.norm(A, 2)) ** 2 / 6, rtol=1e-3)
    assert gap(result.error, np.linalg.norm(np.asarray(result.inputs) @ A.T, axis=1)) < 1e-5


def test_the_rule_takes_the_steps_of_a_numpy_loop(guide, key):
    ball, rule = oa.LpBall(0.5, np.inf), guide.Momentum(share=0.3, decay=0.9)
    result = oa.attack(MODEL, ORACLE, XS, ball, key=key, rule=rule, steps=6, history=True)
    for x, errors, best in zip(XS, result.history.error, result.error, strict=True):
        path, velocity = [np.zeros(SIZE)], 0
        for _ in range(6):
            gradient = A.T @ A @ (x + path[-1])
            velocity = 0.9 * velocity + gradient / np.linalg.norm(gradient)
            path.append(np.clip(path[-1] + 0.15 * np.sign(velocity), -0.5, 0.5))
        expected = np.linalg.norm((x + np.array(path)) @ A.T, axis=1)
        assert gap(errors, expected) < 1e-5 and best == pytest.approx(expected.max(), rel=1e-5)


def test_the_rule_works_on_a_discrete_constraint(guide, key):
    weights = np.float32([3, -1, 4, 1, -5, 9, 2, 6])
    oracle = oa.FunctionOracle(lambda x: -20 - jnp.dot(weights, x))
    xs = np.zeros((1, SIZE), np.float32)
    result = oa.attack(jnp.sum, oracle, xs, oa.Flips(3), key=key, rule=guide.Momentum(), steps=5)
    assert np.flatnonzero(result.inputs[0]).tolist() == [2, 5, 7]


def test_all_three_combine_under_jit_with_a_traced_radius(guide, key):
    @jax.jit
    def run(xs, radius):
        parts = {"objective": guide.ResponseError(), "rule": guide.Momentum(share=2.0)}
        return oa.attack(MODEL, ORACLE, xs, guide.ConservingBall(radius), key=key, **parts)

    for radius in (0.1, 0.3):
        result = run(XS, radius)
        assert result.ok.all()
        np.testing.assert_allclose(result.objective, (radius * CONSERVING_GAIN) ** 2 / 6, rtol=1e-2)


def test_the_source_keeps_its_worst_valid_point_and_labels_it(guide, key):
    # The error is |x[0]|. The solver fails above 0.5, so the worst valid point is near (-1, 0).
    oracle = oa.FunctionOracle(lambda x: jnp.where(x[0] > 0.5, jnp.nan, x[1]))
    error = oa.ErrorOperator(jnp.sum, oracle)
    region = oa.Region(oa.LpBall(1.0), np.zeros(2, np.float32), 1.0)
    source = guide.WorstOf(tries=5)

    def epoch(memory, key):
        draw = source.draw(error, region, memory, key)
        return draw.memory, draw

    _, draws = jax.lax.scan(epoch, source.init(region), jax.random.split(key, 60))
    inputs = np.asarray(draws.input)
    assert draws.pair.ok.all() and np.array_equal(draws.pair.labels, inputs[:, 1])
    assert np.all(np.diff(np.abs(inputs[:, 0])) > -1e-6) and inputs[-1, 0] < -0.98


class Interrupted(Exception):
    pass


def test_training_recovers_a_linear_solver_within_its_limit_and_resumes(guide, key, tmp_path):
    xs = np.float32(np.random.default_rng(2).normal(size=(32, SIZE)))

    def run(tries=3, **options):
        options |= {"source": guide.WorstOf(tries), "max_solves": 9000, "learning_rate": 0.1}
        return oa.train(MODEL, ORACLE, xs, guide.ConservingBall(0.3), key=key, **options)

    whole = run()
    assert gap(whole.model.matrix, np.asarray(MODEL.matrix) - A) < 0.02
    assert 9000 - 3 < whole.history[-1].num_solves <= 9000
    assert whole.history[2].num_solves - whole.history[1].num_solves == 3 * 32

    def interrupt(model):
        raise Interrupted

    with pytest.raises(Interrupted):
        run(directory=tmp_path, evaluate=interrupt, evaluate_every=60)
    with pytest.raises(ValueError, match=r"source\.tries"):
        run(tries=2, directory=tmp_path)
    assert eqx.tree_equal(run(directory=tmp_path).model, whole.model)


def test_the_constraint_serves_the_default_source(guide, key):
    xs = np.float32(np.random.default_rng(2).normal(size=(32, SIZE)))
    result = oa.train(MODEL, ORACLE, xs, guide.ConservingBall(0.3), key=key, learning_rate=0.1)
    assert gap(result.model.matrix, np.asarray(MODEL.matrix) - A) < 0.02


def test_an_audit_takes_the_constraint(guide):
    xs = 1e-5 * XS
    ball = guide.ConservingBall(0.2)

    def norm(prediction, target):
        return jnp.linalg.norm(prediction - target)

    report = oa.audit(MODEL, ORACLE, xs, ball, measure=norm, check=False, progress=False)
    sweep = report.models["model"].sweep
    radii = np.array([0.025, 0.05, 0.1, 0.2])
    errors = [np.mean(result.error) for result in sweep.results]
    np.testing.assert_allclose(errors, radii * CONSERVING_GAIN, rtol=1e-2)


def test_a_checkpoint_records_the_settings_of_the_objective_and_the_rule(guide, key, tmp_path):
    def run(objective, share):
        source = oa.Attacked(objective=objective, rule=guide.Momentum(share=share), steps=2)
        options = {"key": key, "source": source, "epochs": 2, "directory": tmp_path}
        return oa.train(MODEL, ORACLE, XS, guide.ConservingBall(0.3), **options)

    first = run(guide.ResponseError(), share=0.5)
    assert eqx.tree_equal(run(guide.ResponseError(), share=0.5).model, first.model)
    with pytest.raises(ValueError, match=r"source\.rule\.share"):
        run(guide.ResponseError(), share=0.25)
    with pytest.raises(ValueError, match="was ResponseError"):
        run(oa.Discrepancy(), share=0.5)
