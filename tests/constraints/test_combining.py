"""Pytrees of constraints, weights, and settings that differ by sample."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oracle_adv as oa
from oracle_adv.constraints.product import as_constraint


def total(x):
    return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(x))


ZERO = oa.FunctionOracle(lambda x: 0 * total(x))


def raise_all(xs, constraint, key, **options):
    """The inputs of an attack that gains from raising any entry."""
    result = oa.attack(lambda x: 100 + total(x), ZERO, xs, constraint, key=key, steps=4, **options)
    assert result.ok.all()
    return jax.device_get(result.inputs)


@pytest.mark.parametrize(
    "ball, expected",
    [
        (oa.LpBall(1.0, rms=True, scale={"u": 0.1, "nu": 0.001}), 0.011),
        (oa.BandLimitedBall(0.002, modes=4, num_dims=2, rms=True), 0.012),
    ],
)
def test_a_scalar_beside_a_field_moves_by_at_most_the_radius(ball, expected, key):
    xs = {"u": np.ones((1, 32, 32), np.float32), "nu": np.float32([0.01])}
    oracle = oa.FunctionOracle(lambda x: x["u"] * (1 + x["nu"]))
    result = oa.attack(lambda x: x["u"], oracle, xs, ball, key=key, steps=5)
    assert 0.97 * expected < result.inputs["nu"][0] <= expected * (1 + 1e-6)


def test_each_part_of_a_pytree_fills_its_own_set(key):
    xs = {
        "u": np.zeros((2, 16), np.float32),
        "nu": np.float32([0.01, 0.02]),
        "phase": np.zeros((2, 30), np.float32),
        "mesh": (np.ones((2, 3), np.float32), np.ones(2, np.float32)),
    }
    parts = {
        "u": oa.LpBall(np.array([0.1, 0.2]), rms=True),
        "nu": oa.LpBall(0.004, upper=0.021),
        "phase": oa.Flips(14),
        "mesh": None,
    }
    for share in (1, 0.5):
        found = raise_all(xs, as_constraint(parts).with_radius(share), key)
        np.testing.assert_allclose(found["u"].T, np.tile([0.1, 0.2], (16, 1)) * share, rtol=1e-5)
        np.testing.assert_allclose(found["nu"], [0.01 + 0.004 * share, 0.021], rtol=1e-5)
        assert found["phase"].sum(axis=1).tolist() == [14 * share] * 2
        assert eqx.tree_equal(found["mesh"], xs["mesh"])
    assert as_constraint(parts).describe() == (
        "`mesh` is fixed. `nu` may change by a 2-norm of at most 0.004, with no entry above 0.021. "
        "`phase` may flip at most 14 of its entries between 0 and 1. "
        "`u` may change by a root mean square of at most 0.1 to 0.2."
    )


def test_a_pytree_that_does_not_fit_is_refused(key):
    xs = {"u": np.zeros((2, 4), np.float32), "nu": np.ones(2, np.float32)}
    with pytest.raises(ValueError, match="has the parts `u`, which do not fit"):
        raise_all(xs, {"u": oa.LpBall(1.0)}, key)
    with pytest.raises(TypeError, match=r"must be an AbstractConstraint.* but is 0\.1"):
        raise_all(xs, {"u": oa.LpBall(1.0), "nu": 0.1}, key)
    with pytest.raises(ValueError, match="above the constraint's `upper`, in `nu`, in sample 0"):
        raise_all(xs, {"u": None, "nu": oa.LpBall(1.0, upper=0.5)}, key)
    with pytest.raises(ValueError, match="needs a row for each of the 2 samples"):
        raise_all(xs, {"u": oa.LpBall(1.0, mask=np.ones((3, 4))), "nu": None}, key)


@pytest.mark.parametrize("p", [1.5, 2])
def test_weights_give_the_optimum_of_the_weighted_norm(p, key):
    weights = np.array([0.0, 1, 2, 4, 8])
    ball = oa.LpBall(0.3, p, rms=True, weights=weights)
    found = raise_all(np.zeros((1, 5), np.float32), ball, key, rule=oa.Replace())
    # By Lagrange's condition, each entry of the maximiser is a power of its weight.
    best = np.r_[0, weights[1:] ** (-1 / (p - 1))]
    best *= 0.3 / np.average(best**p, weights=weights) ** (1 / p)
    np.testing.assert_allclose(found[0], best, rtol=1e-4)


# As many samples as entries, so that only the number of axes can tell rows from entries.
REAL = np.arange(6) < np.array([[3], [6], [1], [4], [2], [5]])
UPPER = np.linspace(0.1, 0.6, 6)[:, None]


@pytest.mark.parametrize("traced", [False, True])
def test_masks_and_bounds_follow_their_samples_through_chunks(traced, key):
    def run(mask):
        ball = oa.LpBall(1.0, np.inf, mask=mask, upper=UPPER)
        xs = np.zeros((6, 6), np.float32)
        return oa.attack(lambda x: 9 + x.sum(), ZERO, xs, ball, key=key, steps=2, chunk_size=4)

    result = jax.jit(run)(REAL) if traced else run(REAL)
    np.testing.assert_allclose(result.inputs, REAL * UPPER, rtol=1e-6)


def test_a_function_of_the_whole_input_can_be_one_parts_mask(key):
    xs = {"atoms": np.zeros((6, 6, 2), np.float32), "is_real": np.float32(REAL)}
    atoms = oa.LpBall(0.1, rms=True, mask=lambda x: x["is_real"][:, None])
    found = raise_all(xs, {"atoms": atoms, "is_real": None}, key)
    np.testing.assert_allclose(found["atoms"], np.stack([0.1 * REAL] * 2, axis=-1), rtol=1e-5)


def test_masks_follow_their_samples_through_shuffled_batches(key):
    xs = {"u": np.zeros((6, 6), np.float32), "index": np.arange(6, dtype=np.float32)}
    constraint = {"u": oa.LpBall(UPPER[:, 0], np.inf, mask=REAL), "index": None}
    source = oa.Attacked(steps=1)
    batches = oa.attacked_batches(
        lambda x: 9 + total(x), ZERO, xs, constraint, key=key, epochs=2, batch_size=4, source=source
    )
    seen = []
    for inputs, _ in batches:
        rows = inputs["index"].astype(int)
        np.testing.assert_allclose(inputs["u"], (REAL * UPPER)[rows], rtol=1e-6)
        seen += rows.tolist()
    assert sorted(seen) == sorted(2 * list(range(6))) and seen[:6] != list(range(6))


def test_a_training_step_does_not_guess_the_order_of_rows(key):
    xs, model = np.zeros((6, 6), np.float32), eqx.nn.Linear(6, "scalar", dtype=jnp.float32, key=key)
    trainer = oa.Trainer(optax.sgd(0.1), oracle=ZERO, constraint=oa.LpBall(1.0, mask=REAL))
    radii = np.ones(6, np.float32)
    seeds = oa.Seeds(xs, radii, trainer.init_memory(xs, radii), jax.random.split(key, 6))
    with pytest.raises(ValueError, match="for_samples"):
        oa.train_step(trainer, trainer.init(model), seeds)
