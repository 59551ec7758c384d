"""`Box`: its points, its search, and its refusals."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv.constraints.protocol import sample_radii

BOX = oa.Box(
    lower={"rate": 1e-6, "angle": -1, "blades": 2, "material": 0, "gravity": 9.8},
    upper={"rate": 1e2, "angle": 3, "blades": 9, "material": 3, "gravity": 9.8},
    log=["rate"],
    integer=["blades"],
    categorical=["material"],
)
CLEAN = {"rate": 1e-5, "angle": 0.0, "blades": 3.0, "material": 0.0, "gravity": 9.8}


def assert_inside(xs):
    for name, values in xs.items():
        assert np.all(
            (np.float32(BOX.lower[name]) <= values) & (values <= np.float32(BOX.upper[name]))
        )
    assert not np.any(xs["blades"] % 1) and not np.any(xs["material"] % 1)


def test_samples_fill_each_range_evenly(key):
    xs = jax.device_get(BOX.sample(key, 64))
    assert_inside(xs)
    assert np.histogram(np.log10(xs["rate"]), 8, range=(-6, 2))[0].tolist() == [8] * 8
    assert np.histogram(xs["angle"], 16, range=(-1, 3))[0].tolist() == [4] * 16
    assert np.unique(xs["blades"], return_counts=True)[1].tolist() == [8] * 8
    assert np.unique(xs["material"], return_counts=True)[1].tolist() == [16] * 4
    assert BOX.describe() == (
        "Each input may lie anywhere in a box: `angle` from -1 to 3, `blades` from 2 to 9 (whole "
        "numbers), `gravity` fixed, `material` from 0 to 3 (categories) and `rate` from 1e-06 to "
        "100 (logarithmic)."
    )


def test_a_solver_with_no_gradient_sees_only_the_box_and_its_far_peak_is_found(key):
    seen = []

    def solver(x):
        seen.append(jax.tree.map(np.array, x))
        distance = (np.log10(x["rate"]) - 0.5) ** 2 / 16 + (x["angle"] - 2) ** 2 / 4
        height = [0.5, 0.2, 1.0, 0.1][int(x["material"])]
        return np.float32(height * np.exp(-distance - (x["blades"] - 7) ** 2 / 30))

    xs = jax.tree.map(lambda value: np.full(2, value, np.float32), CLEAN)
    oracle = oa.ExternalOracle(solver)
    result = oa.attack(lambda x: 0 * x["angle"], oracle, xs, BOX, key=key)
    assert result.ok.all() and np.all(result.clean_error < 0.02) and np.all(result.error > 0.97)
    assert result.inputs["material"].tolist() == [2, 2]
    assert_inside(jax.tree.map(lambda *values: np.array(values), *seen))


def test_a_table_of_categories_is_searched_with_no_slope_at_all(key, rng):
    table = jnp.asarray(rng.uniform(1, 2, (3, 4)), jnp.float32)
    xs = np.float32(list(itertools.product(range(3), range(4))))
    box = oa.Box(0, [2, 3], categorical=True)

    def model(x):
        return table[tuple(x.astype(int))]

    result = oa.attack(model, oa.FunctionOracle(lambda x: 0 * x[0]), xs, box, key=key)
    assert result.ok.all() and np.all(result.error == table.max())


def test_a_smaller_radius_is_a_share_of_each_range():
    region = oa.Region(BOX, jax.tree.map(jnp.float32, CLEAN), 0.25)
    found = jax.jit(lambda: region.input(region.project(jnp.ones(5, jnp.float32))))()
    expected = {"rate": 1e-3, "angle": 1.0, "blades": 4.0, "material": 0.0, "gravity": 9.8}
    assert jax.tree.map(float, found) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(lower={"a": 1}, upper={"b": 2}), "must fit each other"),
        (dict(lower={"a": 3}, upper={"a": 2}), "`a` must have `lower` at most `upper`"),
        (dict(lower=0, upper=np.inf), "must be finite"),
        (dict(lower={"a": 0}, upper={"a": 2}, log="a"), "`a` must be positive"),
        (dict(lower={"a": 1}, upper={"a": 2}, log=["b"]), "`log` names 'b'"),
        (dict(lower=0.5, upper=2, integer=True), "must be whole numbers"),
        (dict(lower=[1, 1], upper=2, log=[0, 1]), "must be a list of keys, or booleans"),
        (dict(lower="steel", upper="wood"), "Give categories the codes"),
    ],
)
def test_limits_that_make_no_sense_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        oa.Box(**arguments)


@pytest.mark.parametrize("value, message", [(5, "outside the `Box`"), (1.5, "has a fraction")])
def test_a_clean_input_must_lie_in_the_box(value, message, key):
    box, xs = oa.Box(0, 3, integer=True), np.float32([1, value])
    with pytest.raises(ValueError, match=f"{message}.* sample 1"):
        oa.attack(jnp.sin, oa.FunctionOracle(jnp.cos), xs, box, key=key)


def test_a_range_for_an_array_of_integers_is_refused_and_not_left_unsearched():
    xs = {"speed": np.float32([0.5, 0.7]), "blades": np.array([2, 2])}
    oracle, key = (
        oa.FunctionOracle(lambda x: x["speed"] * x["blades"].astype("float32")),
        jax.random.key(0),
    )
    box = oa.Box({"speed": 0, "blades": 2}, {"speed": 1, "blades": 9}, integer=["blades"])
    with pytest.raises(ValueError, match=r"astype\('float32'\)` for `blades`"):
        oa.audit(lambda x: 2 * x["speed"], oracle, xs, box, max_error=0.1)
    with pytest.raises(ValueError, match="for `blades`"):
        oa.propose(lambda x: 2 * x["speed"], xs, xs["speed"], box, count=1, key=key)
    for fits in (oa.Box({"speed": 0, "blades": 2}, {"speed": 1, "blades": 2}), oa.Box(0, 1)):
        assert sample_radii(fits, xs).tolist() == [1, 1]
