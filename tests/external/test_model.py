import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import oracle_adv as oa

XS = np.random.default_rng(0).uniform(size=(4, 2)).astype(np.float32)
ZERO = oa.FunctionOracle(lambda x: 0 * x[0])


def test_an_attack_on_a_linear_regression_finds_the_closed_form(key):
    regression = LinearRegression().fit(XS, XS @ [3.0, 4.0])
    model = oa.ExternalModel(regression.predict, batched=True)
    result = oa.attack(model, ZERO, XS, oa.LpBall(0.1), key=key, steps=4)
    assert result.ok.all() and result.gradient is oa.GradientKind.FINITE_DIFFERENCE
    np.testing.assert_allclose(result.error, XS @ [3.0, 4.0] + 0.5, rtol=1e-3)
    assert np.all(result.num_solves == 5)  # The model's differences are no solves.


@pytest.mark.slow
def test_it_can_be_a_part_of_a_model(key):
    inner = oa.ExternalModel(lambda x: np.array([3 * x[0] + 4 * x[1]]))
    model = oa.Adapted(inner, post=lambda y: y[0])
    result = oa.attack(model, ZERO, XS, oa.LpBall(0.1), key=key, steps=4)
    np.testing.assert_allclose(result.error, XS @ [3.0, 4.0] + 0.5, rtol=1e-3)


def test_a_refitted_model_is_seen_as_it_is_now():
    regression = LinearRegression().fit(XS, XS[:, 0])
    model = oa.ExternalModel(regression.predict, batched=True)
    np.testing.assert_allclose(model(XS[0]), XS[0, 0], rtol=1e-4)
    regression.fit(XS, XS[:, 1])
    np.testing.assert_allclose(model(XS[0]), XS[0, 1], rtol=1e-4)


@pytest.mark.slow
def test_an_audit_finds_the_step_of_a_tree_away_from_the_clean_inputs():
    line = np.float32([[0, 0], [2, 0]])
    tree = DecisionTreeRegressor().fit(line, [0.0, 5.0])  # It jumps where the first entry is 1.
    model = oa.ExternalModel(lambda x: x[:, 1] + tree.predict(x), batched=True)
    oracle = oa.ExternalOracle(lambda x: x[1])
    report = oa.audit(model, oracle, XS, oa.LpBall(0.6), max_error=1.0, measure="absolute")
    assert report.verdict == "fail"


@pytest.mark.parametrize("run", [oa.attack, oa.audit])
@pytest.mark.parametrize(
    "model",
    [
        lambda x: np.sin(x).sum(),
        lambda x: float(x[0]),
        LinearRegression().fit(XS, XS[:, 0]),
        LinearRegression().fit(XS, XS[:, 0]).predict,
    ],
    ids=["numpy", "python", "estimator", "predict"],
)
def test_a_model_that_is_not_jax_is_told_of_the_wrapper(run, model, key):
    with pytest.raises(TypeError, match="ExternalModel"):
        run(model, ZERO, XS, oa.LpBall(0.1), key=key)


def test_a_mistake_in_wrapping_is_named():
    regression = LinearRegression().fit(XS, XS[:, 0])
    with pytest.raises(TypeError, match=r"estimator\.predict"):
        oa.ExternalModel(regression)
    with pytest.raises(ValueError, match="batched=True"):
        oa.ExternalModel(regression.predict)(jnp.asarray(XS[0]))
    with pytest.raises(ValueError, match="output of `predict`"):
        oa.ExternalModel(np.sum, batched=True)(XS[0])
