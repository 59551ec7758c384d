import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor

import oracle_adv as oa
from oracle_adv.learning import stand_in

RNG = np.random.default_rng(0)
POINTS = RNG.uniform(0.1, 0.9, size=(4, 3)).astype(np.float32)
FIELDS = RNG.normal(size=(4, 32)).astype(np.float32)
BOX = oa.Box(np.zeros(3), np.ones(3))


@pytest.fixture(autouse=True)
def _brief_imitation(monkeypatch):
    """These models are simple, and the tests' unoptimised compilation makes updates slow."""
    monkeypatch.setattr(stand_in, "_IMITATION_UPDATES", 200)


def counted(function, **options):
    calls = []

    def solve(x):
        calls.append(x)
        return function(x)

    return oa.ExternalOracle(solve, **options), calls


def zero(x):
    return jnp.zeros_like(x[0])


def hill(x):
    """Its top is 1, inside the box."""
    return np.exp(-4 * np.sum((x - np.float32([0.2, 0.7, 0.4])) ** 2))


def test_it_finds_the_top_of_a_hill_and_reports_only_real_solves(key):
    oracle, calls = counted(hill)
    result = oa.guided_attack(zero, oracle, POINTS, BOX, key=key, max_solves=12, history=True)
    assert result.ok.all() and result.gradient is oa.GradientKind.LEARNED
    assert len(calls) == result.num_solves.sum() == 48
    assert len({x.tobytes() for x in calls}) == 48
    assert {x.tobytes() for x in np.asarray(result.inputs)} <= {x.tobytes() for x in calls}
    np.testing.assert_allclose(result.error, [hill(x) for x in np.asarray(result.inputs)], 1e-5)
    np.testing.assert_allclose(result.clean_error, [hill(x) for x in POINTS], 1e-5)
    np.testing.assert_array_equal(result.history.error.max(axis=1), result.error)
    assert result.error.max() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("source", ["pairs", "store"])
def test_earlier_pairs_take_the_place_of_solves(source, key, tmp_path):
    earlier = np.asarray(BOX.sample(key, 64))
    outputs = np.float32([hill(x) for x in earlier])
    oracle, calls = counted(hill, store=tmp_path if source == "store" else None)
    if source == "store":
        oa.label(oracle, earlier)
        calls.clear()
    outputs[0] = np.nan
    pairs = (earlier, outputs) if source == "pairs" else None
    result = oa.guided_attack(zero, oracle, POINTS, BOX, key=key, max_solves=3, pairs=pairs)
    assert len(calls) <= 12 and result.error.max() > np.nanmax(outputs) - 1e-6


@pytest.mark.slow
def test_wrong_pairs_never_become_a_result(key):
    pairs = (POINTS[::-1] / 2, np.full(4, 100.0))
    oracle = oa.ExternalOracle(hill)
    result = oa.guided_attack(zero, oracle, POINTS, BOX, key=key, max_solves=3, pairs=pairs)
    assert result.error.max() <= 1


@pytest.mark.slow
def test_it_finds_a_narrow_leaf_of_a_tree(key):
    inputs = np.float32([[0.9, 0.9, 0], [1, 0.9, 0], [0.9, 1, 0], [1, 1, 0]])
    tree = DecisionTreeRegressor(random_state=0).fit(inputs, [0, 0, 0, 5])
    model = oa.ExternalModel(lambda x: tree.predict(x) + x[:, 2], batched=True)
    oracle = oa.ExternalOracle(lambda x: x[2])
    result = oa.guided_attack(model, oracle, POINTS, BOX, key=key, max_solves=6)
    np.testing.assert_allclose(result.error.max(), 5, rtol=1e-5)


@pytest.mark.slow
def test_failures_are_avoided_counted_and_never_pass(key):
    def solve(x):
        return np.nan if x[0] > 0.8 else x[0]

    xs = np.float32([[0.1, 0.5, 0.5], [0.3, 0.2, 0.2], [0.9, 0.5, 0.5], [0.5, 0.9, 0.1]])
    oracle, calls = counted(solve)
    result = oa.guided_attack(zero, oracle, xs, BOX, key=key, max_solves=16)
    assert result.ok.tolist() == [True, True, False, True] and result.num_solves[2] == 1
    assert result.num_rejected.sum() == sum(x[0] > 0.8 for x in calls) - 1
    assert 0.75 < np.nanmax(result.error) <= 0.8

    only_clean = oa.ExternalOracle(lambda x: x[0] if (x == xs).all(axis=1).any() else np.nan)
    result = oa.guided_attack(zero, only_clean, xs, BOX, key=key, max_solves=4)
    assert np.all(result.status == int(oa.Status.NONFINITE))


@pytest.mark.slow
def test_a_model_that_is_not_finite_somewhere_is_reported_there(key):
    def model(x):
        return jnp.sqrt(0.95 - x[0])

    result = oa.guided_attack(model, oa.ExternalOracle(hill), POINTS, BOX, key=key, max_solves=4)
    assert np.all(result.status == int(oa.Status.MODEL_NONFINITE))
    assert np.all(result.inputs[:, 0] > 0.95)


def smooth(x):
    return (np.roll(x, 1) + x + np.roll(x, -1)) / 3


def models_of_smoothing(kind, key):
    """The identity, in the forms that need different stand-ins."""
    if kind == "trainable":
        linear = eqx.nn.Linear(32, 32, use_bias=False, key=key)
        return eqx.tree_at(lambda m: m.weight, linear, jnp.eye(32, dtype=jnp.float32))
    if kind == "torch":
        return oa.TorchModel(pytest.importorskip("torch").nn.Identity())
    return oa.ExternalModel(np.copy, batched=True) if kind == "numpy" else lambda x: x


@pytest.mark.slow(keep=["trainable"])
@pytest.mark.parametrize("kind", ["trainable", "function", "numpy", "torch"])
def test_a_linear_error_on_fields_reaches_most_of_its_spectral_norm(kind, key):
    # The error is 4/3 for the mode that alternates, which smooth random changes lack.
    model, xs = models_of_smoothing(kind, key), FIELDS / 1000
    oracle, calls = counted(smooth)
    result = oa.guided_attack(model, oracle, xs, oa.LpBall(1.0), key=key, max_solves=16)
    assert result.ok.all() and len(calls) == 64
    assert np.linalg.norm(np.reshape(calls, (16, 4, 32)) - xs[None], axis=2).max() < 1 + 1e-5
    assert result.error.min() > 1 and result.error.max() < 4 / 3 + 0.02
    np.testing.assert_allclose(model(jnp.asarray(xs[0])), xs[0], rtol=1e-5)


@pytest.mark.slow
def test_it_reaches_the_maxima_of_finite_differences_on_a_flax_model_of_a_few_entries(key, rng):
    nnx = pytest.importorskip("flax.nnx")
    xs = rng.normal(size=(40, 10)).astype(np.float32)
    model = nnx.Sequential(nnx.Linear(10, 10, rngs=nnx.Rngs(0)), jnp.tanh)
    arguments = (model, oa.ExternalOracle(np.sin), xs[:4], oa.DataBall(xs, radius=1.0))
    guided = oa.guided_attack(*arguments, key=key, max_solves=48)
    differences = oa.attack(*arguments, key=key, max_solves=48)
    assert guided.ok.all() and np.all(guided.loss_increase > 0.99 * differences.loss_increase)


@pytest.mark.slow
def test_each_step_of_a_rollout_counts(key):
    step, calls = counted(smooth, output=(32,))
    oracle = oa.Rollout(step, inputs=range(2), target=3)
    result = oa.guided_attack(lambda u: u[1], oracle, FIELDS, oa.LpBall(1), key=key, max_solves=14)
    assert len(calls) == result.num_solves.sum() == 4 * 12
    first = np.array([smooth(x) for x in np.asarray(result.inputs)])
    errors = [np.linalg.norm(u - smooth(smooth(u))) for u in first]
    np.testing.assert_allclose(result.error, errors, rtol=1e-4)
    assert np.all(result.error >= result.clean_error) and result.loss_increase.mean() > 0


@pytest.mark.slow
def test_flips_stay_flips(key):
    xs, gains = np.zeros((4, 32), np.float32), np.linspace(0, 1, 32, dtype=np.float32) ** 4
    oracle, calls = counted(lambda x: gains * x)
    result = oa.guided_attack(jnp.zeros_like, oracle, xs, oa.Flips(3), key=key, max_solves=24)
    assert np.isin(calls, (0, 1)).all() and np.sum(calls, axis=1).max() <= 3
    assert result.error.max() > 0.9 * np.linalg.norm(gains[-3:])


@pytest.mark.slow
def test_a_pytree_with_a_constraint_for_each_part(key):
    xs = {"u": FIELDS, "rate": np.ones(4, np.float32), "mode": np.arange(4, dtype=np.int32)}
    constraint = {
        "u": oa.BandLimitedBall(0.5, 3),
        "rate": oa.Box(0.1, 10.0, log=True),
        "mode": None,
    }
    oracle, calls = counted(lambda x: {"v": x["rate"] * x["u"], "mean": x["u"].mean()})

    def model(x):
        return {"v": x["u"], "mean": x["u"].mean()}

    result = oa.guided_attack(model, oracle, xs, constraint, key=key, max_solves=8)
    assert result.ok.all() and np.all(result.inputs["mode"] == xs["mode"])
    assert all(0.1 <= x["rate"] <= 10 for x in calls)
    assert np.all(result.error > 0.9 * 9 * np.linalg.norm(FIELDS, axis=1))
    assert np.abs(np.fft.rfft(result.inputs["u"] - FIELDS)[:, 4:]).max() < 1e-4


@pytest.mark.slow
def test_masked_outputs_and_a_relative_objective(key):
    counts = np.array([True, False])
    oracle = oa.ExternalOracle(lambda x: np.array([0.5 + x[0], np.nan]), output_mask=counts)
    relative = oa.Discrepancy(relative=True)
    result = oa.guided_attack(
        lambda x: jnp.stack([1.5 + x[0], 100 * x[1]]),
        oracle,
        POINTS,
        BOX,
        key=key,
        max_solves=6,
        objective=relative,
    )
    np.testing.assert_allclose(result.objective, 2, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_solves": 1}, "max_solves"),
        ({"objective": oa.ModelChange()}, "Use `attack`"),
        ({"pairs": POINTS}, "inputs, outputs"),
        ({"pairs": (FIELDS, FIELDS)}, "inputs of `pairs`"),
        ({"pairs": (POINTS, POINTS[:2])}, "batch axis"),
    ],
)
def test_bad_arguments_are_named_before_any_solve(options, message, key):
    oracle, calls = counted(hill)
    with pytest.raises((TypeError, ValueError), match=message):
        oa.guided_attack(zero, oracle, POINTS, BOX, key=key, **options)
    assert not calls


def test_a_model_without_a_vjp_is_named_before_any_solve(key):
    def halve_until_small(x):
        return jax.lax.while_loop(lambda u: u.max() > 1, lambda u: u / 2, x)

    model = oa.Adapted(models_of_smoothing("trainable", key), post=halve_until_small)
    oracle, calls = counted(smooth, output=(32,))
    with pytest.raises(TypeError, match="vjp=False"):
        oa.guided_attack(model, oracle, FIELDS, oa.LpBall(1.0), key=key)
    assert not calls


def test_it_refuses_to_be_traced(key):
    with pytest.raises(TypeError, match="`attack` can"):
        jax.jit(lambda xs: oa.guided_attack(zero, oa.FunctionOracle(zero), xs, BOX, key=key))(
            POINTS
        )
