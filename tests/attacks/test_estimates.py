"""Finite differences keep to the constraint, count their solves, and reach the host together."""

import jax
import numpy as np
import pytest
from helpers import gap

import oracle_adv as oa
from oracle_adv.attacks.gradients import Landscape
from oracle_adv.constraints.protocol import Region
from oracle_adv.metrics.costs import most_solves_for_jacobian_error, most_solves_for_spectral_norm
from oracle_adv.oracles.error_operator import ErrorOperator, prepare_operator

KEY = jax.random.key(0)


class Recorded:
    """A batched solver that keeps the batches it is given."""

    def __init__(self, function, size, **options):
        self.batches = []
        self.function = function
        self.oracle = oa.ExternalOracle(self, batched=True, output=size, dtype=float, **options)

    def __call__(self, xs):
        self.batches.append(xs)
        return self.function(xs)

    @property
    def seen(self):
        return np.concatenate(self.batches)


def model(x):
    return x - x**2 + 0.3


def on_bounds(size):
    """An input of which two thirds lie on 0 or 1, and a ball that also pins its first entry."""
    x = np.random.default_rng(0).uniform(-1, 2, size).clip(0, 1).astype(np.float32)
    x[0] = 0.25
    return x, oa.LpBall(0.5, lower=0.0, upper=1.0, mask=np.arange(size) > 0)


def assert_allowed(seen):
    assert seen.min() >= 0 and seen.max() <= 1 and np.all(seen[:, 0] == 0.25)


def true_gradient(x):
    residual = model(x) - np.sin(x)
    return residual / np.linalg.norm(residual) * (1 - 2 * x - np.cos(x))


def read(oracle, x, constraint, hint=None):
    error = prepare_operator(ErrorOperator(model, oracle), x[None])
    landscape = Landscape(error, oa.Discrepancy(), directions=min(x.size, 24))

    @jax.jit
    def at_clean_input(x, hint):
        region = Region(constraint, x, constraint.radius)
        return landscape.read(region, region.origin, None, hint, KEY)

    return at_clean_input(x, 0 * x if hint is None else hint)


@pytest.mark.parametrize("size", [12, 64])
def test_a_point_on_many_bounds_gets_its_gradient_from_one_batch(size):
    x, ball = on_bounds(size)
    solver, truth = Recorded(np.sin, size), true_gradient(x) * (np.arange(size) > 0)
    # Of a large input only a projection is found, which is exact if it includes the gradient.
    reading = read(solver.oracle, x, ball, hint=truth)
    assert gap(reading.probe.gradient, truth) < 0.01
    assert_allowed(solver.seen)
    assert [len(batch) for batch in solver.batches] == [1, min(size, 24)]


class ZeroMean(oa.AbstractConstraint):
    radius: float = 0.5
    norm = project = move = None

    def bounds(self, x):
        return oa.LpBall(1.0, lower=0.0, upper=1.0).bounds(x)

    def allowed_part(self, x, g):
        return g - g.mean()


@pytest.mark.parametrize("size", [12, 64])
def test_probes_keep_to_a_subspace_on_bounds_too(size):
    x, _ = on_bounds(size)
    solver, truth = Recorded(np.sin, size), true_gradient(x)
    reading = read(solver.oracle, x, ZeroMean(), hint=truth)
    assert gap(reading.probe.gradient, truth - truth.mean()) < 0.02
    changes = solver.seen[1:] - x
    assert np.abs(changes.mean(axis=1)).max() < 1e-3 * np.abs(changes).max()
    assert solver.seen.min() >= 0 and solver.seen.max() <= 1


@pytest.mark.parametrize("fragile", [2, 10])
def test_failed_probes_are_left_out_unless_most_fail(fragile):
    x = np.linspace(0.1, 0.9, 12, dtype=np.float32)

    def forward(xs):
        moved = np.any(xs[:, :fragile] != x[:fragile], axis=1, keepdims=True)
        return np.where(moved, np.nan, np.sin(xs))

    reading = read(Recorded(forward, 12).oracle, x, oa.LpBall(0.5))
    assert reading.status == (0 if fragile == 2 else oa.Status.GRADIENT_FAILED)
    assert fragile == 10 or gap(reading.probe.gradient[2:], true_gradient(x)[2:]) < 0.01


@pytest.mark.parametrize("has_vjp", [False, True])
def test_metrics_keep_to_the_constraint_and_count_their_solves(has_vjp):
    x, ball = on_bounds(12)
    adjoint = {"vjp": lambda xs, ws: np.where(np.arange(12) > 0, np.cos(xs) * ws, np.nan)}
    solver = Recorded(np.sin, 12, **(adjoint if has_vjp else {}))
    case, method = (model, solver.oracle, x[None]), oa.Lanczos(1e-4, max_steps=12)

    top = oa.spectral_norm(*case, key=KEY, constraint=ball, method=method)
    assert top.exact[0] and top.direction[0, 0] == pytest.approx(0, abs=1e-2)
    assert top.value[0] == pytest.approx(np.abs(1 - 2 * x - np.cos(x))[1:].max(), rel=5e-3)
    most = most_solves_for_spectral_norm(*case, method=method, directions=256)
    assert len(solver.seen) == top.num_solves[0] <= most
    assert has_vjp or len(solver.batches[-1]) == 2 * 11

    slope = oa.jacobian_error(*case, constraint=ball)
    assert gap(slope.vector[0] / slope.error[0], true_gradient(x) * (np.arange(12) > 0)) < 5e-3
    assert len(solver.seen) - top.num_solves[0] == slope.num_solves[0]
    assert slope.num_solves[0] <= most_solves_for_jacobian_error(*case, directions=256)
    assert_allowed(solver.seen)


def test_many_products_go_to_the_host_in_batches_of_bounded_size():
    solver = Recorded(np.sin, 4096)
    xs = np.ones((1, 4096), np.float32)
    result = oa.spectral_norm(None, solver.oracle, xs, key=KEY, of="solver", directions=35)
    assert result.value[0] == pytest.approx(np.cos(1), rel=1e-2)
    assert [len(batch) for batch in solver.batches[-2:]] == [2 * 18, 2 * 17]
    assert len(solver.seen) == result.num_solves[0]


def test_the_probes_of_all_samples_reach_the_host_as_one_batch():
    x, ball = on_bounds(4)
    solver = Recorded(np.sin, 4)
    result = oa.attack(model, solver.oracle, np.stack([x, x / 2, x / 3]), ball, key=KEY, steps=2)
    assert result.ok.all()
    assert [len(batch) for batch in solver.batches] == [3, 3 * 4, 3, 3 * 4, 3]
