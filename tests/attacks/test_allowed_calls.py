"""Every solver call keeps to the bounds and the mask, and gets its integers untouched."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import gap

import oracle_adv as oa

KEY = jax.random.key(0)
SIZE = 6


def random_case(seed):
    """Two inputs, and a ball that pins some of their entries and has others on its bounds."""
    rng = np.random.default_rng(seed)
    lower = rng.uniform(-1, 0, SIZE).astype(np.float32)
    upper = lower + 10 ** rng.uniform(-1, 0.3, SIZE).astype(np.float32)
    free = rng.permutation(SIZE) >= rng.integers(1, 4)
    xs = {
        "u": rng.uniform(1.5 * lower - upper / 2, 1.5 * upper - lower / 2, (2, SIZE)),
        "order": np.stack([rng.permutation(SIZE), rng.permutation(SIZE)]),
        "double": rng.random(2) < 0.5,
        "case": np.array([2**24 + 1, -(2**24) - 3], np.int32),  # Float32 would round these.
    }
    xs["u"] = xs["u"].astype(np.float32).clip(lower, upper)

    def setting(value, others):
        return {name: value if name == "u" else others for name in xs}

    radius = rng.uniform(0.1, 1)
    limits = {"lower": setting(lower, 0.0), "upper": setting(upper, 1.0)}
    return xs, oa.LpBall(radius, mask=setting(free, True), **limits)


def model(x):
    return jnp.where(x["double"], 2 * x["u"], x["u"])[x["order"]]


class Solver:
    """It keeps every input. Its adjoint is NaN for whatever cannot move."""

    def __init__(self):
        self.calls, self.free = [], None

    def forward(self, x):
        self.calls.append(x)
        return (1 + x["double"]) * np.sin(x["u"])[x["order"]]

    def adjoint(self, x, w):
        gradient = (1 + x["double"]) * np.cos(x["u"]) * w[np.argsort(x["order"])]
        nothing = jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan), x)
        return nothing | {"u": np.where(self.free, gradient, np.nan)}


def assert_allowed(calls, xs, ball):
    assert calls
    pinned = ball.mask["u"] == 0
    for x in calls:
        (row,) = np.flatnonzero(xs["case"] == x["case"])
        assert [x[name].dtype.kind for name in ("case", "order", "double")] == ["i", "i", "b"]
        assert np.array_equal(x["order"], xs["order"][row]) and x["double"] == xs["double"][row]
        assert np.array_equal(x["u"][pinned], xs["u"][row, pinned])
        assert np.all((ball.lower["u"] <= x["u"]) & (x["u"] <= ball.upper["u"]))


@pytest.mark.slow
@pytest.mark.parametrize("has_adjoint", [False, True])
def test_no_call_leaves_a_random_constraint(has_adjoint):
    solver = Solver()
    adjoint = solver.adjoint if has_adjoint else None
    oracle = oa.ExternalOracle(solver.forward, adjoint, output=SIZE, dtype=float)
    for seed in range(6):
        xs, ball = random_case(seed)
        solver.calls, solver.free = [], ball.mask["u"] != 0

        result = oa.attack(model, oracle, xs, ball, key=KEY, steps=3)
        assert result.ok.all() and np.all(result.error > result.clean_error)
        assert len(solver.calls) == result.num_solves.sum()
        found = jax.device_get(result.inputs)
        assert_allowed([{name: found[name][row] for name in xs} for row in (0, 1)], xs, ball)

        slope = oa.jacobian_error(model, oracle, xs, constraint=ball)
        u, factor = xs["u"].astype(float), 1 + xs["double"][:, None]
        expected = factor**2 * (u - np.sin(u)) * (1 - np.cos(u)) * solver.free
        assert gap(slope.vector["u"], expected) < 0.05 and not slope.vector["order"].any()

        first = {name: leaf[0] for name, leaf in xs.items()}
        assert oa.check_oracle(oracle, first, key=KEY, constraint=ball).ok
        assert_allowed(solver.calls, xs, ball)

    if has_adjoint:  # Without the mask, its NaN is a failure and not a slope of zero.
        assert np.all(oa.jacobian_error(model, oracle, xs).status == oa.Status.GRADIENT_FAILED)


def test_a_direct_call_with_integers_has_a_gradient():
    x = {name: leaf[0] for name, leaf in random_case(0)[0].items()}
    solver = Solver()
    solver.free = True
    oracle = oa.ExternalOracle(solver.forward, solver.adjoint, output=SIZE)
    gradient = jax.grad(lambda u: oracle(x | {"u": u}).sum())(x["u"])
    assert gap(gradient, (1 + x["double"]) * np.cos(x["u"])) < 1e-6


def test_stored_integers_are_loaded_as_they_were(tmp_path):
    xs, _ = random_case(0)
    oa.label(oa.ExternalOracle(Solver().forward, store=tmp_path), xs)
    loaded = oa.load_dataset(tmp_path).inputs
    assert all(np.array_equal(loaded[name], xs[name]) for name in xs)
    assert loaded["double"].dtype == bool and loaded["case"].dtype == np.int32


def test_integers_that_cannot_pass_through_are_refused():
    xs, _ = random_case(0)
    oracle = oa.FunctionOracle(model)
    with pytest.raises(ValueError, match=r"xs\['case'\]` holds an integer outside the range"):
        oa.label(oracle, xs | {"case": np.array([0, 2**60])})
    with pytest.raises(TypeError, match="floating-point"):
        oa.label(oracle, xs["order"])
    parts = {"u": oa.LpBall(0.1), "order": None, "case": None, "double": oa.Flips(1)}
    with pytest.raises(TypeError, match="integer and boolean inputs never"):
        oa.attack(model, oracle, xs, parts, key=KEY)
