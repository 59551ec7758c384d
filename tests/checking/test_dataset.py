"""`check_dataset` judges each output on its own, and still passes data that is right."""

import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa

XS = np.random.default_rng(0).uniform(-1, 1, (64, 32)).astype(np.float32)


def kelvin(x):
    return 300 + 2 * jnp.sin(x)


def flow(x):
    return {"pressure": 101325 + 500 * x, "velocity": jnp.sin(x)}


def stacked_flow(x):
    return jnp.stack(list(flow(x).values()))


def scalars(x):
    return jnp.stack([1e5 * x[0], 1e-6 * x[1], 7 + 0 * x[2]])


def solved(function, xs=XS):
    return oa.label(oa.FunctionOracle(function), xs).labels


def check(function, outputs, xs=XS, **options):
    return oa.check_dataset(oa.FunctionOracle(function), xs, outputs, **options)


def test_an_offset_hides_no_mismatch():
    right = np.asarray(solved(kelvin))
    result = check(kelvin, right[::-1])
    differences = (right[::-1] - right)[result.indices]
    expected = np.sqrt(np.mean(differences**2, axis=1)) / right.std()
    assert not result.ok and np.allclose(result.gaps, expected, rtol=0.01)
    assert not check(kelvin, np.full_like(right, 300)).ok
    assert not check(kelvin, right[::-1], samples=1).ok
    assert "the oracle's +0.5" in str(check(kelvin, right + 0.5))


@pytest.mark.parametrize(
    ("function", "index", "name"),
    [(flow, "velocity", "velocity"), (stacked_flow, 1, "output[1]"), (scalars, 1, "output[1]")],
)
def test_a_small_output_that_is_reversed_is_named(function, index, name):
    outputs = solved(function)
    assert check(function, outputs).ok
    if isinstance(index, str):
        outputs[index] *= -1
    else:
        outputs = outputs.at[:, index].multiply(-1)
    result = check(function, outputs)
    assert not result.ok and result.output == name
    assert f"`{name}`" in str(result) and "-1 times" in str(result)


def test_a_fill_value_hides_no_mismatch():
    outputs = 2 * np.array(solved(jnp.sin))
    outputs[1, 0] = 1e30
    assert not check(jnp.sin, outputs).ok


def test_the_rounding_of_a_large_offset_passes():
    right = np.asarray(solved(lambda x: 101325 + 0.1 * x))
    assert check(lambda x: 101325 + 0.1 * x, np.nextafter(right, np.float32(np.inf))).ok


def test_float32_data_passes_against_a_float64_solver(x64):
    xs = np.float64(XS)
    assert check(lambda x: 101325 + 0.1 * x, np.float32(101325 + 0.1 * xs), xs).ok


@pytest.mark.parametrize("xs", [[[1.0, 5.0]], [[1.0, 5.0], [1.01, 6.0]]])
def test_few_samples_pass_with_a_small_difference(xs):
    xs = np.float32(xs)
    assert check(jnp.square, np.float32(1.001) * xs**2, xs).ok
    assert not check(jnp.square, np.float32(1.5) * xs**2, xs).ok


def test_a_boundary_value_that_is_zero_up_to_rounding_passes():
    grid = np.linspace(0, np.pi, 5)
    stored = np.float32(XS[:, :1] * np.sin(grid))
    assert check(lambda x: x[0] * jnp.sin(np.float32(grid)), stored).ok
