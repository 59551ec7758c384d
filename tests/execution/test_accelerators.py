"""What a GPU needs from our programs, as far as a CPU can show it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle_adv as oa
from oracle_adv.execution import memory
from oracle_adv.execution.chunks import default_chunk_size
from oracle_adv.solvers.fourier_grid import FourierGrid


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    jax.clear_caches()


def inverse_real_inputs(fn, *args):
    """What each inverse real FFT of a function receives, with the length of its last axis."""
    traced = jax.make_jaxpr(fn)(*args)
    found = []

    def evaluate(jaxpr, constants, *arguments):
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(variables):
            return [v.val if hasattr(v, "val") else values[v] for v in variables]

        for equation in jaxpr.eqns:
            operands, parameters = read(equation.invars), equation.params
            if parameters.get("fft_type") == jax.lax.FftType.IRFFT:
                found.append((np.asarray(operands[0]), parameters["fft_lengths"]))
            if "jaxpr" in parameters:
                results = evaluate(parameters["jaxpr"], parameters["jaxpr"].consts, *operands)
            else:
                results = equation.primitive.bind(*operands, **parameters)
                results = results if equation.primitive.multiple_results else [results]
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    evaluate(traced, traced.consts, *args)
    return found


def round_trip(u):
    """A product with a complex symbol, which gives mode 0 an imaginary part."""
    grid = FourierGrid(u.ndim, len(u), jnp.ones((), u.dtype))
    return grid.to_physical((1 + 2j) * grid.to_spectral(u))


@pytest.mark.parametrize(
    ("fn", "shape"),
    [(round_trip, (8,)), (round_trip, (8, 8)), (lambda u: oa.resample(u, (12,)), (8,))],
)
def test_inverse_real_ffts_get_the_modes_of_real_fields(fn, shape, rng):
    def with_gradient(u):
        return jax.value_and_grad(lambda u: jnp.sum(fn(u) ** 3))(u)

    found = inverse_real_inputs(with_gradient, rng.normal(size=shape).astype(np.float32))
    assert found
    for modes, lengths in found:
        axes = range(-len(lengths), 0)
        of_real_field = np.fft.rfftn(np.fft.irfftn(modes, lengths, axes), axes=axes)
        assert np.allclose(modes, of_real_field, atol=1e-5 * np.abs(modes).max())


def update_of_fno(key):
    model, optimiser = oa.FNO(2, 2, 4, depth=1, key=key), oa.soap(1e-3)
    gradient = jax.grad(lambda model: jnp.sum(model(jnp.ones((8, 8))) ** 2))(model)
    return optimiser.update(gradient, optimiser.init(model), model)


def attack_on_darcy(key):
    model = oa.DeepONet((5, 5), width=4, key=key)
    return oa.attack(model, oa.Darcy(5), jnp.ones((1, 5, 5)), oa.LpBall(0.1), key=key).error


@pytest.mark.parametrize("fn", [update_of_fno, attack_on_darcy])
def test_matrix_products_have_full_precision_on_cuda(fn, key, as_on_a_gpu):
    lowered = jax.jit(fn).trace(key).lower(lowering_platforms=("cuda",))
    products = re.findall(r"stablehlo\.dot_general.*", lowered.as_text())
    assert products and all("HIGHEST" in product for product in products)


def test_similar_batches_share_a_chunk_size(as_on_a_gpu):
    sizes = {default_chunk_size(np.empty((count, 1000))) for count in range(1, 3000, 7)}
    assert sizes <= {2**power for power in range(11)}


@pytest.mark.parametrize("widen", [jnp.fft.fft, jnp.sort], ids=["when traced", "when compiled"])
def test_a_chunk_shrinks_until_its_program_fits(widen, monkeypatch, rng):
    monkeypatch.setattr(memory, "_CPU_BYTES", 2**18)
    chunks = []

    def count_rows(x):
        chunks.append(len(x))
        return x

    def solve(x):  # Between its one input and its one output it holds 128 KiB.
        x = jax.pure_callback(count_rows, x, x, vmap_method="expand_dims")
        ramp = x * np.linspace(0, 1, 2**14, dtype=np.float32)
        return widen(ramp.astype(np.complex64)).real.max()

    xs = rng.uniform(1, 2, (16, 1)).astype(np.float32)
    labels = oa.label(oa.FunctionOracle(solve), xs, chunk_size=16).labels
    assert max(chunks) <= 2
    assert np.allclose(labels, xs[:, 0] * (2**13 if widen is jnp.fft.fft else 1), rtol=1e-4)


def test_the_accelerator_benchmark_runs_at_toy_size(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks/accelerator.py"
    out = tmp_path / "accelerator.json"
    subprocess.run([sys.executable, script, "--toy", "--out", out], check=True)
    results = json.loads(out.read_text("utf-8"))
    assert [record["agrees"] for record in results["agreement"]] == [True] * 3
    assert all(record["error"] < 1e-4 for record in results["gradients"])
    assert results["attacks"][0]["seconds_per_step"] > 0
