import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from helpers import Linear, gap, linear_pair

import oracle_adv as oa
from oracle_adv.core import trees
from oracle_adv.metrics.statistics import rank_correlation
from oracle_adv.metrics.sweep import never_falling

KEY = jax.random.key(0)
ZERO = oa.FunctionOracle(jnp.zeros_like)


def test_subspaces_against_scipy(rng):
    a, b = np.float32(rng.normal(size=(2, 1, 3, 2, 4)))
    flat_a, flat_b = a.reshape(3, 8), b.reshape(3, 8)
    cosines = [np.cos(scipy.linalg.subspace_angles(flat_a[:k].T, flat_b[:k].T)) for k in (1, 2, 3)]
    assert gap(oa.subspace_similarity(a, b)[0], [c.mean() for c in cosines]) < 1e-5
    pairs = np.abs(np.sum(flat_a * flat_b, 1)) / np.prod(
        np.linalg.norm([flat_a, flat_b], axis=2), 0
    )
    assert gap(oa.direction_similarity(a[0], -1e-25 * b[0]), pairs) < 1e-5
    assert gap(oa.rank_angles(a, b)[0], np.degrees(np.arccos(pairs))) < 1e-5
    assert np.isnan(oa.direction_similarity(a, 0 * a)).all()


def test_fourier_quantiles():
    x = 2 * np.pi * np.arange(33) / 33
    line = 7 + 3 * np.sin(2 * x) + np.cos(9 * x)
    assert oa.power_spectrum(line).sum() == pytest.approx(np.mean(line**2))
    quantiles = oa.fourier_quantiles([line, np.full(33, 0.1)], (0.5, 0.89, 0.91))
    assert quantiles[0].tolist() == [2, 2, 9] and np.isnan(quantiles[1]).all()
    assert oa.fourier_quantiles(np.sin(3 * x[:, None] + 4 * x), [0.5], num_dims=2) == [5]


def test_probes_on_an_ellipse():
    """The error is |(2 a, b)|, so on the unit circle it is sqrt(1 + 3 cos^2)."""
    case = Linear(np.diag(np.float32([2, 1]))), ZERO, np.zeros((1, 2), np.float32), oa.LpBall(1.0)
    long, short = np.float32([[[1, 0]], [[0, 1]]])
    arc = oa.boundary_arc(*case, long, short, points=3)
    assert gap(arc.error[0], [2, 2.5**0.5, 1]) < 1e-5
    assert arc.share_above(1.5) == pytest.approx(2 / 3)
    cap = oa.endpoint_cap(*case, long, key=KEY, angle=60, points=2)
    assert gap(cap.error[0], [1.75**0.5] * 2) < 1e-5
    ends = oa.continuation(*case, cap, key=KEY, rule=oa.Replace(), steps=8)
    assert gap(ends.error[0], [2, 2]) < 1e-5
    start = cap.inputs[:, 0]
    history = oa.attack(
        *case, key=KEY, init=start, rule=oa.Replace(), steps=8, history=True
    ).history
    assert oa.boundary_gain(history)[0] == pytest.approx(2 - 1.75**0.5, rel=1e-5)
    with pytest.raises(ValueError, match="discrete"):
        oa.boundary_arc(*case[:3], oa.Flips(1), long, short)


def test_a_sweep_of_a_linear_error_is_quadratic():
    model, oracle, matrix = linear_pair(0, 4, 3)
    xs = np.zeros((2, 3), np.float32)
    sweep = oa.budget_sweep(model, oracle, xs, oa.LpBall(9), [1, 0.1, 0.3], key=KEY)
    assert sweep.radii == (0.1, 0.3, 1) and sweep.fit.exponent == pytest.approx(2, abs=1e-3)
    assert sweep.fit(2) == pytest.approx(2 * np.linalg.norm(matrix, 2) ** 2, rel=1e-3)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_a_sweep_keeps_a_smaller_radius_result_where_that_is_larger(transform):
    model, oracle, _ = linear_pair(0, 4, 3)
    small = oa.attack(model, oracle, np.zeros((3, 3), np.float32), oa.LpBall(1), key=KEY, steps=2)
    large = trees.replace(
        small,
        inputs=small.inputs + 1,
        error=small.error * np.float32([0.5, 2, 0.5]),
        objective=small.objective * np.float32([0.5, 2, 0.5]),
        status=np.int32([0, 0, oa.Status.FAILED]),
        num_solves=np.int32([7, 7, 7]),
    )
    _, kept = transform(never_falling)([small, large])
    assert np.allclose(kept.error / small.error, [1, 2, 0.5])
    assert np.allclose(kept.inputs - small.inputs, [[0], [1], [1]], atol=1e-6)
    assert kept.num_solves.tolist() == [7, 7, 7]


def test_the_fit_and_the_rank_correlation_against_scipy(rng):
    x = rng.integers(1, 8, 30)  # With ties.
    y = 3 * x**1.5 * rng.lognormal(size=30)
    line = scipy.stats.linregress(np.log(x), np.log(y))
    fit = oa.power_law_fit([*x, 0], [*y, 1])
    expected = line.slope, np.exp(line.intercept), line.rvalue**2
    assert (fit.exponent, fit.factor, fit.r_squared) == pytest.approx(expected)
    with pytest.raises(ValueError, match="different values"):
        oa.power_law_fit([2, 2], [1, 3])
    spearman = scipy.stats.spearmanr(x, y).statistic
    assert rank_correlation([*x, 1], [*y, np.nan]) == pytest.approx(spearman)
    assert np.isnan(rank_correlation(x, np.ones(30))) and np.isnan(rank_correlation([1, 2], [1, 2]))


def test_statistics_against_their_definitions(rng):
    x = rng.uniform(1, 2, 30)
    cubic = oa.agreement([*x, np.nan], [*x**3, 1])
    assert cubic.count == 30 and cubic.spearman == pytest.approx(1)
    assert cubic.pearson == pytest.approx(np.corrcoef(x, x**3)[0, 1])
    assert oa.agreement([*x, 1], [*x**3, -1], log=True).pearson == pytest.approx(1)

    others = {shift: x - shift + rng.normal(size=30) for shift in (0.9, 0.3, -0.5)}
    tests = oa.paired_tests({name: (x, y) for name, y in others.items()} | {"same": (x, x)})
    ps = [scipy.stats.ttest_rel(x, y, alternative="greater").pvalue for y in others.values()]
    assert ps == sorted(ps) and [t.p for t in tests.values()] == pytest.approx([*ps, 1])
    assert tests[0.9].q == pytest.approx(4 * ps[0]) and tests["same"].wins == 0
    with pytest.raises(ValueError, match="paired"):
        oa.agreement(x, x[1:])


def test_suites_and_cross_attacks(rng):
    model, oracle, matrix = linear_pair(0, 4, 3)
    failing = oa.FunctionOracle(lambda x: (oracle(x), x[0] < 50), has_status=True)
    xs = np.float32(rng.normal(size=(4, 3)))
    sets = {"near": xs, "far": oa.label(failing, np.float32([*(2 * xs), [99, 0, 0]]))}
    errors, mse = oa.suite_error(model, failing, sets), np.mean((xs @ matrix.T) ** 2)
    assert errors.per_set("mse") == pytest.approx({"near": mse, "far": 4 * mse}, rel=1e-5)
    assert errors.mean("mse") == pytest.approx(2.5 * mse, rel=1e-5) and errors.num_failed == 1

    assert oa.suite_error(jnp.sqrt, oa.FunctionOracle(jnp.sin), {"near": xs}).mean() == np.inf

    models = {"ours": model, "perfect": oracle.function}
    objectives = {"L1": oa.ModelChange(), "L3": oa.Discrepancy()}
    options = {"key": KEY, "objectives": objectives}
    table = oa.cross_attack(models, oracle, 0 * xs, oa.LpBall(1), **options).matrix()
    assert table["ours"]["worst"] == pytest.approx(np.linalg.norm(matrix, 2) ** 2, rel=1e-3)
    assert table["ours"]["L1"] < table["ours"]["L3"] and table["perfect"]["worst"] < 1e-10


def bumps(*coordinates):
    return np.float32(
        np.exp(sum(np.sin(2 * np.pi * (i + 1) * x) for i, x in enumerate(coordinates)))
    )


def test_alignment_forgives_a_translation_within_its_limit():
    x, y = np.meshgrid(np.arange(32) / 32, np.arange(45) / 45, indexing="ij")
    target, moved = bumps(x, y), bumps(x + 0.071, y - 0.04)
    plain = np.linalg.norm(moved - target)
    assert oa.AlignedLoss(2)(moved, target) < 1e-4 * plain
    assert 0.5 * plain < oa.AlignedLoss(2, max_shift=0.01)(moved, target) < plain
    assert oa.AlignedLoss(2)(2 * moved, target) == pytest.approx(np.linalg.norm(target), rel=1e-4)


def test_alignment_forgives_a_warp():
    x = np.arange(128) / 128
    target, moved = bumps(x), bumps(x + 0.05 + 0.03 * np.sin(2 * np.pi * x))
    assert oa.AlignedLoss(warp_modes=3)(moved, target) < 0.05 * oa.AlignedLoss()(moved, target)


def test_the_aligned_gradient_matches_finite_differences(x64):
    x = np.arange(32) / 32
    pair = np.float64([1.2 * bumps(x + 0.06), bumps(x)])
    v = np.random.default_rng(0).normal(size=pair.shape)
    loss = jax.jit(lambda pair: oa.AlignedLoss()(*pair))
    slope = (loss(pair + 1e-6 * v) - loss(pair - 1e-6 * v)) / 2e-6
    assert np.vdot(jax.grad(loss)(pair), v) == pytest.approx(float(slope), rel=1e-5)
