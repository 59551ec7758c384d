"""What the outputs are and how each is judged, against NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv.auditing.outputs import OutputOptions
from oracle_adv.core.output_errors import fit_measure
from oracle_adv.core.outputs import split_into_parts


def noise(*shape):
    return np.float32(np.random.default_rng(0).normal(size=shape))


def names(batch, **options):
    return [part.name for part in split_into_parts(batch, **options)]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((), ["output"]),
        ((2,), ["output[0]", "output[1]"]),
        ((64,), ["output"]),
        ((16, 16), ["output"]),
        ((2, 32), ["output[0]", "output[1]"]),
        ((8, 8, 2), ["output[:, :, 0]", "output[:, :, 1]"]),
    ],
)
def test_shapes_tell_channels_from_points(shape, expected):
    assert names(noise(16, *shape)) == expected


def test_the_data_shows_quantities_that_the_shape_hides():
    two_fields = np.hstack([101325 + 500 * noise(16, 32), noise(16, 32)])
    assert names(two_fields) == ["output[0:32]", "output[32:64]"]
    assert len(names(noise(16, 40) * 10.0 ** np.tile([0, 4], 20))) == 40
    assert names(noise(16, 64) * np.sin(np.linspace(0, 2 * np.pi, 64))) == ["output"]
    assert names({"p": noise(4, 8), "T": noise(4)}, grid_axes=1) == ["T", "p"]


def test_each_output_is_judged_against_what_suits_it():
    rate = np.float32(np.logspace(-6, 2, 16))
    targets = {"fixed": np.full(16, 4, "f4"), "rate": rate, "u": 300 + 5 * noise(16, 32)}
    target = {name: values[0] for name, values in targets.items()}
    prediction = {"fixed": np.float32(5), "rate": -rate[0], "u": target["u"] + 1}
    measure = fit_measure(targets)
    assert measure.kinds == ("size", "relative", "spread") and measure.is_share
    np.testing.assert_allclose(measure(prediction, target), [0.25, 2, 1 / targets["u"].std()], 1e-4)
    np.testing.assert_allclose(measure.in_units(prediction, target), [1, 2e-6, 1], 1e-4)

    chosen = fit_measure(targets, {"fixed": lambda a, b: 3 * (b - a), "u": "absolute"})
    np.testing.assert_allclose(chosen(prediction, target), [3, 2, 1], 1e-4)
    assert not chosen.is_share


def test_weights_count_in_the_error_and_in_the_spread():
    targets, areas = noise(8, 32), np.linspace(1, 9, 32)
    measure, _ = OutputOptions(None, mask=None, weights=areas, scale=None).fit(targets, grid_axes=0)
    error = np.sqrt(np.average((targets[1] - targets[0]) ** 2, weights=areas))
    spread = np.sqrt(np.cov(targets.ravel(), aweights=np.tile(areas, 8), ddof=0))
    assert measure(targets[1], targets[0]) == pytest.approx([error / spread], rel=1e-5)


@pytest.mark.slow
def test_a_mask_excuses_the_model_and_the_solver():
    sea, xs = np.arange(16) < 10, noise(4, 16)
    oracle = oa.FunctionOracle(lambda x: jnp.where(sea, x, jnp.nan))

    def model(x):
        return jnp.where(sea, 1.01 * x, 1e6)

    report = oa.audit(model, oracle, xs, oa.LpBall(0.5), output_mask=sea, max_error=0.02)
    largest = (np.linalg.norm(xs[:, sea], axis=1).max() + 0.5) / np.sqrt(10)
    assert report.worst_error == pytest.approx(0.01 * largest / xs[:, sea].std(), rel=1e-3)
    assert report.verdict == "pass"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measure": "l2"}, "not spread, relative, absolute or a function"),
        ({"measure": {"v": "absolute"}}, r"names 'v', but the outputs are output\[0\]"),
        ({"measure": ["absolute"] * 2}, "has 2 entries"),
        ({"mask": np.zeros(3, bool)}, "leaves no output"),
        ({"mask": np.full(3, 0.5)}, "only True and False"),
        ({"weights": np.ones(4)}, "does not fit one output"),
        ({"weights": -np.ones(3)}, "output_weights"),
    ],
)
def test_mistakes_are_named(options, message):
    options = dict.fromkeys(("measure", "mask", "weights", "scale")) | options
    with pytest.raises(ValueError, match=message):
        OutputOptions(**options).fit(noise(4, 3), grid_axes=0)
