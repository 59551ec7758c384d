"""Good models pass and bad ones do not. All share one structure, so that they compile once."""

import re

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv.report.wording import notes

SIZE, RADIUS, LIMIT = 3, 0.2, 0.05
XS = np.float32(np.random.default_rng(0).uniform(-1, 1, (64, SIZE)))
FIRST, ZEROS, ONES = np.eye(SIZE)[0], np.zeros(SIZE), np.ones(SIZE)
KINDS = ("bias", "step", "ramp", "bump", "wave")


def float32(value):
    return np.asarray(value, np.float32)


class Sine(eqx.Module):
    """`offset + unit * sin(x)`, with a small error and a fault that a test can plant.

    The fault's size depends on how far `x @ normal` lies beyond `edge`.
    """

    offset: np.ndarray = eqx.field(converter=float32, default=(0, 0, 0))
    unit: np.ndarray = eqx.field(converter=float32, default=(1, 1, 1))
    small: np.ndarray = eqx.field(converter=float32, default=0)
    kind: np.ndarray = eqx.field(converter=float32, default=0)
    heights: np.ndarray = eqx.field(converter=float32, default=(0, 0, 0))
    normal: np.ndarray = eqx.field(converter=float32, default=(1, 0, 0))
    edge: np.ndarray = eqx.field(converter=float32, default=0)
    hole: np.ndarray = eqx.field(converter=float32, default=(0, 0))  # It gives NaN between these.

    def __call__(self, x):
        beyond = (x @ self.normal - self.edge) / RADIUS
        shapes = [
            jnp.ones_like(beyond),
            (beyond > 0).astype(x.dtype),
            jnp.maximum(2 * beyond, 0),
            jnp.exp(-((4 * beyond - 2) ** 2)),
            jnp.sin(5 * beyond),
        ]
        fault = jnp.stack(shapes)[self.kind.astype(jnp.int32)] * self.heights
        y = self.offset + self.unit * (jnp.sin(x) + self.small * jnp.cos(3 * x[::-1]) + fault)
        return jnp.where((self.hole[0] < x[0]) & (x[0] < self.hole[1]), jnp.nan, y)


def audit(model, xs=XS[:16], vjp=True, **options):
    oracle = oa.FunctionOracle(Sine(model.offset, model.unit), vjp=vjp)
    options = {"max_error": LIMIT, "samples": 4, "progress": False} | options
    return oa.audit(model, oracle, xs, oa.LpBall(RADIUS), **options)


@pytest.mark.slow(keep=[f"{seed}-exact" for seed in range(5)])
@pytest.mark.parametrize("vjp", [True, False], ids=["exact", "guided"])
@pytest.mark.parametrize("seed", range(10))
def test_a_planted_error_of_twice_the_limit_fails_and_the_model_without_it_passes(seed, vjp):
    rng = np.random.default_rng(seed)
    xs = np.float32(rng.uniform(-1, 1, (16, SIZE)))
    unit = 10 ** rng.uniform(-6, 6, SIZE)
    good = {"offset": unit * rng.choice([0, 300, -50], SIZE), "unit": unit, "small": 0.005}
    assert audit(Sine(**good), xs, vjp).verdict == "pass"

    # The fault has its full height at half the radius from the outermost input, along `normal`.
    output, normal = rng.integers(SIZE), rng.normal(size=SIZE)
    normal /= np.linalg.norm(normal)
    heights = np.eye(SIZE)[output] * (2 * LIMIT * np.sin(xs[:, output]).std() + 0.005)
    kind, edge = seed % len(KINDS), (xs @ normal).max() + 0.01 * RADIUS
    heights *= rng.choice([-1, 1])
    report = audit(Sine(**good, kind=kind, heights=heights, normal=normal, edge=edge), xs, vjp)
    assert report.verdict == "fail" and f"in output[{output}]" in report.reasons[0]


def test_a_constant_model_reads_about_100_percent_in_any_units():
    oracle = oa.FunctionOracle(Sine(offset=(300, 101325, 0), unit=(5, 500, 1e-4)))
    targets = oa.label(oracle, XS[:16]).labels
    constant = Sine(offset=np.mean(targets, axis=0), unit=ZEROS)
    report = oa.audit(constant, oracle, XS[:16], oa.LpBall(RADIUS), samples=4, check=False)
    errors = report.models["model"].scores.clean.errors
    np.testing.assert_allclose(np.sqrt(np.mean(errors**2, axis=0)), 1, rtol=1e-3)


def test_without_a_limit_nothing_passes():
    report = audit(Sine(small=0.005), max_error=None)
    assert report.verdict == "undecided" and "No limit" in report.reasons[0]
    assert report.worst_error == pytest.approx(0.005 / np.sin(XS[:16]).std(axis=0).min(), rel=0.02)


@pytest.mark.slow
def test_more_inputs_and_limits_never_turn_a_failure_into_a_pass():
    xs = XS.copy()
    xs[41, 0] = 1.5
    model = Sine(small=0.005, kind=KINDS.index("ramp"), heights=FIRST, edge=1.6)
    for inputs, sample in ((xs[32:48], 9), (xs, 41)):
        report = audit(model, inputs)
        assert report.verdict == "fail" and f"near sample {sample}." in report.reasons[0]
    for limit in ({"max_solves": 2000}, {"max_seconds": 1e-3}):
        report = audit(model, xs, **limit)
        assert report.verdict != "pass" and report.worst_error == np.inf
    report = audit(Sine(small=0.005), xs, max_solves=2000)
    assert report.verdict == "undecided" and "cut the screening short" in report.reasons[0]
    enough = int(re.search(r"about ([\d,]+) solves", report.reasons[-1])[1].replace(",", ""))
    assert audit(Sine(small=0.005), xs, max_solves=enough).verdict == "pass"


def test_nan_fails_under_any_limit_and_its_inputs_are_saved(tmp_path):
    xs = XS[:16].copy()
    xs[5, 0] = 1.5
    report = audit(Sine(small=0.005, hole=(1.6, 9)), xs, max_error=1e9)
    assert report.figures["findings"][0].startswith("The model's output is not finite")
    assert report.verdict == "fail" and "not finite" in report.reasons[0]
    assert report.worst_error == np.inf and " nan" not in str(report)
    report.save(tmp_path)
    with np.load(tmp_path / "worst.npz") as worst:
        assert worst["sample"][0] == 5 and worst["error"][0] == np.inf
        assert worst["inputs"][0, 0] > 1.6
        np.testing.assert_allclose(worst["outputs"], np.sin(worst["inputs"]), atol=1e-6)


def test_an_error_against_the_reference_fails():
    def against(offset):
        return audit(Sine(small=0.005), reference=oa.FunctionOracle(Sine(offset * ONES)))

    assert against(0.001).verdict == "pass"
    report = against(1)
    assert report.verdict == "fail" and "reference" in report.reasons[0] and report.worst_error > 1


def test_a_limit_finer_than_the_dtype_is_undecided():
    """Float32 holds 101325 to within 0.004, which is over a thousandth of this spread."""
    exact = Sine(offset=101325 * ONES)
    report = audit(exact, max_error=1e-3, check=False)
    assert report.verdict == "undecided" and "float32" in report.reasons[0]
    assert audit(exact, max_error=0.1, check=False).verdict == "pass"


def test_by_default_the_data_says_what_may_change():
    """The model is wrong only in the mean, which is zero in all the inputs."""
    xs = np.float32(np.random.default_rng(0).normal(size=(32, 16)))
    xs -= xs.mean(axis=1, keepdims=True)
    case = (lambda x: 1.001 * x + x.mean(), oa.FunctionOracle(lambda x: x), xs)
    report = oa.audit(*case, max_error=LIMIT, samples=4, check=False)
    assert report.verdict == "pass" and "standard deviation" in report.figures["allowed"]
    assert "unlike your inputs" not in str(report)

    report = oa.audit(*case, oa.LpBall(0.5, rms=True), max_error=LIMIT, samples=4, check=False)
    assert report.verdict == "fail"
    assert "is a shift of the mean, which never varies" in " ".join(notes(report.figures))


@pytest.mark.slow
def test_a_black_box_needs_less_of_a_margin_where_few_directions_may_change():
    """The field has 40 entries but varies in three ways, and the error is 0.7 of the limit."""
    rng = np.random.default_rng(0)
    fields = np.float32(rng.normal(size=(12, 3)) @ rng.normal(size=(3, 40)))
    xs = {"field": fields, "mode": np.arange(12, dtype=np.int32)}
    oracle = oa.ExternalOracle(lambda x: x["field"])
    options = {"max_error": LIMIT, "samples": 2, "solves_per_input": 32, "check": False}

    def model(x):
        return x["field"] + 0.7 * LIMIT * float(fields.std())

    report = oa.audit(model, oracle, xs, **options)
    assert report.verdict == "pass" and report.worst_error == pytest.approx(0.7 * LIMIT, rel=0.02)
    assert "the search left out x['mode']" in report.figures["allowed"]
    report = oa.audit(model, oracle, xs, oa.LpBall(0.1), **options)
    assert report.verdict == "undecided" and "no exact gradient" in report.reasons[1]


def test_a_model_with_the_wrong_shape_is_told_so():
    with pytest.raises(ValueError, match=r"The model returns shape \(2,\)"):
        oa.audit(lambda x: x[:2], oa.FunctionOracle(Sine()), XS[:16], oa.LpBall(RADIUS))


@pytest.mark.slow
def test_noise_in_the_solver_does_not_blind_the_search():
    rng = np.random.default_rng(0)
    oracle = oa.ExternalOracle(lambda x: np.sin(x) * (1 + 1e-3 * rng.normal(size=x.shape)))
    xs = np.float32(rng.uniform(-1, 1, (4, 16)))
    report = oa.audit(lambda x: x - x**3 / 6, oracle, xs, oa.LpBall(1.0))
    assert 3e-4 < report.solver_noise < 3e-3
    far = np.abs(xs).max() + 1  # All of the change goes into the largest entry.
    expected = abs(far - far**3 / 6 - np.sin(far)) / 4 / np.sin(xs).std()
    assert report.worst_error == pytest.approx(expected, rel=0.1)


def test_an_undecided_check_of_the_adjoint_never_passes():
    """This solver fails everywhere but at the clean inputs, so nothing can test its adjoint."""

    def forward(x):
        if not any(np.array_equal(x, clean) for clean in XS[:4]):
            raise ValueError("no convergence")
        return np.sin(x)

    oracle = oa.ExternalOracle(forward, lambda x, w: np.cos(x) * w)
    report = oa.audit(Sine(small=0.005), oracle, XS[:4], oa.LpBall(0.01), max_error=LIMIT, steps=2)
    assert report.verdict == "undecided" and "VJP was undecided" in " ".join(report.reasons)
