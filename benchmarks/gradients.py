"""Times one forward and one backward solve of each built-in oracle, beside its peers.

    python benchmarks/gradients.py [burgers] [darcy] [navier-stokes]

Errors are the largest over the first 50 samples, relative to a converged float64 solve. On an
accelerator the batches are larger.
"""

import dataclasses
import itertools
import sys

import exponax
import jax
import jax.numpy as jnp
import numpy as np
from timing import print_header, print_row, race, seconds

import oracle_adv as oa

SEED = 2027
CHECKED = 50


def batches(on_cpu, on_accelerator):
    return on_cpu if jax.default_backend() == "cpu" else on_accelerator


def compare(title, xs, solvers, reference, rounds):
    """The first solver is ours. Each is compiled ahead, so that no long solve is wasted."""
    with jax.enable_x64():
        exact = np.stack([reference(np.asarray(x, np.float64)) for x in xs[:CHECKED]])
    gradients, notes = {}, {}
    for name, solve in solvers.items():

        def value_and_gradient(x, solve=solve):
            y, pullback = jax.vjp(solve, x)
            return y, pullback(y)

        def build(name=name, fn=value_and_gradient):
            gradients[name] = jax.jit(jax.vmap(fn)).lower(xs).compile()

        compiling = seconds(build)
        memory = gradients[name].memory_analysis().temp_size_in_bytes / len(xs) / 2**20
        notes[name] = (f"{compiling:.1f}", f"{memory:.1f}")
    outputs = {}

    def run(name):
        outputs[name] = gradients[name](xs)
        return outputs[name]

    _, times = race({name: lambda name=name: run(name) for name in solvers}, rounds)
    for name, time in times.items():

        def norms(a):
            return np.linalg.norm(np.reshape(a, (len(exact), -1)), axis=1)

        error = np.max(norms(np.asarray(outputs[name][0][:CHECKED]) - exact) / norms(exact))
        ratio = time / times["oracle_adv"]
        print_row(title, name, f"{1e3 * time:.1f}", f"{ratio:.1f}", f"{error:.0e}", *notes[name])


def exponax_burgers(points, steps, conservative):
    stepper = exponax.stepper.Burgers(
        1, 2.0, points, 1 / steps, diffusivity=1e-3, conservative=conservative, order=4
    )
    return lambda x: exponax.repeat(stepper, steps)(x[None])[0]


def plain_cg(oracle):
    def solve(a):
        without_source = dataclasses.replace(oracle, source=0.0)

        def matvec(u):
            return without_source.residual(a, jnp.pad(u, 1))

        ones = jnp.ones((len(a) - 2,) * 2)
        return jnp.pad(jax.scipy.sparse.linalg.cg(matvec, ones, tol=1e-5)[0], 1)

    return solve


def exponax_flow(points, dt, time):
    derivative = exponax.spectral.build_derivative_operator(2, 1.0, points)
    advection = exponax.nonlin_fun.VorticityConvection2d(
        2, points, derivative_operator=derivative, dealiasing_fraction=2 / 3
    )
    phase = 2 * jnp.pi * exponax.make_grid(2, 1.0, points).sum(0, keepdims=True)
    forcing = exponax.fft(0.1 * (jnp.sin(phase) + jnp.cos(phase)))
    diffusion = 1e-5 * exponax.spectral.build_laplace_operator(derivative)
    scheme = exponax.etdrk.ETDRK4(dt, diffusion, lambda w: advection(w) + forcing)
    block = jax.checkpoint(exponax.repeat(scheme.step_fourier, 20))
    solve = exponax.repeat(block, round(time / dt / 20))
    # Exponax advects the other way, which transposing undoes.
    return lambda w: exponax.ifft(solve(exponax.fft(w.T[None])), num_points=points)[0].T


def burgers():
    problem = oa.burgers_problem("paper")
    solvers = {
        "oracle_adv": problem.oracle,
        "paper's set-up": exponax_burgers(1024, 1000, conservative=False),
        "tuned Exponax": exponax_burgers(1024, 300, conservative=True),
    }
    for batch in batches((1, 8, 50), (1, 50, 1350)):
        xs = problem.sample(jax.random.key(SEED), batch)
        compare(f"Burgers 1024, batch {batch}", xs, solvers, oa.Burgers(dt=2.5e-4), rounds=7)


def darcy():
    for points, batch in itertools.product((85, 211), batches((1, 20), (20, 448))):
        oracle = oa.Darcy(points)

        def sample(key, oracle=oracle):
            spectrum = oa.LaplacianSpectrum(2, 3, np.pi)
            return oa.threshold(oa.random_field(key, oracle.shape, spectrum, periodic=False), 3, 12)

        xs = jax.vmap(sample)(jax.random.split(jax.random.key(SEED), batch))
        solvers = {"oracle_adv": oracle, "paper's set-up": plain_cg(oracle)}
        compare(f"Darcy {points}, batch {batch}", xs, solvers, oracle, rounds=9)


def navier_stokes():
    problem = oa.navier_stokes_problem("paper")
    solvers = {
        "oracle_adv": oa.NavierStokes(),
        "oracle_adv, as a Rollout": lambda x: problem.oracle(x).target,
        "paper's set-up": exponax_flow(256, 0.005, 19),
        "tuned Exponax": exponax_flow(256, 0.01, 19),
    }
    for batch in batches((1,), (1, 16)):
        xs, title = problem.sample(jax.random.key(SEED), batch), f"Navier-Stokes 256, batch {batch}"
        compare(title, xs, solvers, oa.NavierStokes(dt=0.005), rounds=3)


if __name__ == "__main__":
    benchmarks = {"burgers": burgers, "darcy": darcy, "navier-stokes": navier_stokes}
    print_header("Gradient", "Solver", "ms", "Over ours", "Error", "Compile, s", "MiB a sample")
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
