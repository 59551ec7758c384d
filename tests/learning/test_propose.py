"""`propose`, against solvers whose errors are known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

import oracle_adv as oa
from oracle_adv.learning.centres import regions_of_clean_inputs
from oracle_adv.learning.selection import choose_batch

KEY = jax.random.key(0)
SQUARE = oa.Box(np.zeros(2), np.ones(2))
INPUTS = np.asarray(SQUARE.sample(KEY, 32))


def solve(xs):
    return np.sin(3 * xs[..., 0]) + xs[..., 1] ** 2


def wrong_on_the_right(xs):
    return solve(xs) + np.maximum(xs[..., 0] - 0.7, 0)


MODEL = oa.ExternalModel(wrong_on_the_right, batched=True)


def propose(outputs=None, **options):
    outputs = solve(INPUTS) if outputs is None else outputs
    return oa.propose(MODEL, INPUTS, outputs, SQUARE, **{"count": 6, "key": KEY} | options)


def test_proposals_lie_where_the_model_is_wrong_and_apart():
    new = propose()
    assert new.shape == (6, 2) and new.dtype == np.float32
    assert np.all((new[:, 0] > 0.7) & (new[:, 0] <= 1)) and pdist(new).min() > 0.05
    assert np.array_equal(new, propose())
    assert cdist(propose(pending=new), new).min() > 0.02


def test_the_surroundings_of_failed_runs_are_avoided():
    fails = INPUTS[:, 1] > 0.5
    new = propose(np.where(fails, np.nan, solve(INPUTS)))
    assert not fails[cdist(new, INPUTS).argmin(axis=1)].any()


def test_a_batch_is_that_of_exact_conditioning(rng):
    points = rng.uniform(size=(12, 2))
    covariance, errors = np.exp(-cdist(points, points)), rng.uniform(size=12)
    expected = [3]
    for _ in range(4):
        given = covariance[:, expected]
        left = covariance - given @ np.linalg.solve(given[expected], given.T)
        variances = np.diag(left).clip(min=1e-12)
        gains = left**2 @ (errors**4 * variances) / variances
        gains[expected] = -1
        expected.append(gains.argmax())
    chosen = choose_batch(errors, covariance, count=4, eligible=errors > 0, taken=np.array([3]))
    assert chosen.tolist() == expected[1:]


@pytest.mark.slow
def test_a_small_space_is_used_up_and_rows_outside_it_only_teach():
    box = oa.Box({"n": 1, "kind": 0}, {"n": 3, "kind": 1}, integer=["n"], categorical=["kind"])
    inputs = {"n": np.float32([9, 1, 2]), "kind": np.float32([0, 0, 1])}
    with pytest.warns(UserWarning, match="Only 4 new inputs"):
        new = oa.propose(lambda x: x["n"], inputs, inputs["n"] ** 2, box, count=8, key=KEY)
    assert set(zip(new["n"], new["kind"], strict=True)) == {(2, 0), (3, 0), (1, 1), (3, 1)}


@pytest.mark.slow
def test_adding_proposals_to_the_table_does_not_widen_a_ball():
    clean = inputs = 10 * INPUTS[:8]
    for key in jax.random.split(KEY, 3):
        new = oa.propose(jnp.sum, inputs, solve(inputs), oa.LpBall(0.5), count=8, key=key)
        inputs = np.concatenate([inputs, new])
    assert cdist(inputs, clean).min(axis=1).max() <= 0.5 + 1e-5
    assert len(np.unique(inputs, axis=0)) == 32


def test_a_sweep_keeps_centres_along_its_whole_length_and_its_proposals_add_none(rng):
    sweep, ball = np.float32(0.3 * np.arange(80)[:, None]), oa.LpBall(0.5)
    proposals = sweep[::2] + np.float32(rng.uniform(-0.5, 0.5, (40, 1)))
    regions = regions_of_clean_inputs(ball, np.concatenate([sweep, proposals]), chunk_size=None)
    assert np.array_equal(regions.xs, sweep[::2])


@pytest.mark.slow
@pytest.mark.parametrize("has_gradient", [True, False])
def test_proposed_fields_have_larger_errors_than_random_ones(has_gradient, rng, monkeypatch):
    monkeypatch.setattr("oracle_adv.learning.rival._FIRST_UPDATES", 400)

    def spoilt(x, numpy=jnp):
        return x + 4 * numpy.maximum(x.mean(), 0) ** 2

    inputs = np.float32(rng.normal(size=(48, 1)) * np.sin(np.arange(32) * np.pi / 16)[None])
    model = spoilt if has_gradient else oa.ExternalModel(lambda x: spoilt(x, np))
    new = oa.propose(model, inputs, inputs, oa.LpBall(0.3, rms=True), count=8, key=KEY)
    assert cdist(new, inputs).min(axis=1).max() <= 0.3 * 32**0.5 * 1.0001
    assert np.median(new.mean(axis=1)) > 0.2  # The worst is 0.3, and half of all changes give 0.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "`count`"),
        ({"outputs": np.full(32, np.nan)}, "NaN for every run"),
        ({"outputs": np.ones(5)}, "has 5 samples"),
        ({"outputs": np.ones((32, 1))}, r"shape \(\).*shape \(1,\)"),
        ({"pending": np.ones((2, 3))}, "`pending` has shape"),
        ({"around": 3 + INPUTS}, "outside the `Box`"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        propose(**options)
