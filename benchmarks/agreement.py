"""Compares what the library computes on this machine's accelerator with what it does on the CPU.

The library picks some of its code by JAX's default backend, which is fixed for a process. So each
case runs twice, in processes of its own. `accelerator.py` is the command that uses this file.
"""

import functools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import oracle_adv as oa

SEED = 2027


class Case(NamedTuple):
    """A function that gives named arrays, and the relative difference that rounding explains."""

    compute: Callable[[], dict]
    tolerance: float


class KuramotoSivashinsky(oa.AbstractSpectralPDE):
    """A user's equation, which takes the general transforms that the built-in ones avoid."""

    num_dims = 1

    def linear(self, grid):
        return grid.k_squared - grid.k_squared**2

    def nonlinear(self, u_hat, grid):
        slopes = [grid.to_physical(grid.derivative(i) * u_hat) for i in range(self.num_dims)]
        return -0.5 * grid.to_spectral(sum(slope**2 for slope in slopes))


class KuramotoSivashinsky2D(KuramotoSivashinsky):
    num_dims = 2


def smooth_fields(shape, count=2):
    def draw(key):
        return oa.rescale(oa.random_field(key, shape, oa.GaussianSpectrum(0.1)))

    return jax.vmap(draw)(jax.random.split(jax.random.key(SEED), count))


def derivatives(oracle, xs):
    """The solutions, and their products with the Jacobian and its transpose."""

    def of_sample(x):
        # The noise makes the cotangent as rough as a model's error can be.
        noise = jax.random.normal(jax.random.key(SEED), x.shape, x.dtype)
        y, pullback = jax.vjp(oracle, x)
        _, tangent = oracle.jvp(x, x)
        return {"solution": y, "vjp": pullback(y + noise)[0], "jvp": tangent}

    return jax.jit(jax.vmap(of_sample))(xs)


def periodic(equation, *args, **settings):
    oracle = equation(*args, **settings)
    return derivatives(oracle, smooth_fields(oracle.shape))


def resampled():
    oracle = oa.Resampled(oa.Burgers(512, viscosity=4e-3), 256)
    return derivatives(oracle, smooth_fields((256,)))


def darcy(points):
    return derivatives(oa.Darcy(points), oa.threshold(smooth_fields((points, points)) - 0.5, 3, 12))


def implicit():
    def residual(u, x):
        return 3 * u - jnp.roll(u, 1) - jnp.roll(u, -1) + u**3 - x

    return derivatives(oa.ImplicitOracle(residual, guess=jnp.zeros(64)), smooth_fields((64,)))


def untrained(make_problem, count):
    """A benchmark, an untrained model for it, and some inputs."""
    problem, key = make_problem(), jax.random.key(SEED)
    xs = problem.sample(key, count)
    return problem, problem.make_model(key, oa.label(problem.oracle, xs)), xs


def attack(make_problem):
    problem, model, xs = untrained(make_problem, count=4)
    key = jax.random.key(SEED)
    result = oa.attack(model, problem.oracle, xs, problem.constraint, key=key, steps=10)
    return {"error": result.error}


def local_metrics():
    problem, model, xs = untrained(oa.burgers_problem, count=4)
    return {
        "gradient of the error": oa.jacobian_error(model, problem.oracle, xs).vector,
        "spectral norm": oa.spectral_norm(
            model, problem.oracle, xs, key=jax.random.key(SEED)
        ).value,
    }


def training(make_problem):
    problem, model, xs = untrained(make_problem, count=32)
    key = jax.random.key(SEED)
    result = oa.train(
        model, problem.oracle, xs, problem.constraint, key=key, epochs=3, progress=False
    )
    return {"losses": np.array([epoch.loss for epoch in result.history])}


def external_attack():
    """A solver in NumPy, with no derivatives, and a model on the accelerator."""
    oracle = oa.ExternalOracle(lambda x: np.tanh(np.cumsum(x) / 4))
    key = jax.random.key(SEED)
    model = oa.DeepONet(16, width=16, key=key)
    result = oa.attack(model, oracle, smooth_fields((16,)), oa.LpBall(0.1), key=key, steps=5)
    return {"error": result.error}


def torch_attack():
    """A recurrent PyTorch module, which shares the accelerator with a solver in JAX."""
    import torch

    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(1, 8, batch_first=True)

        def forward(self, x):
            states, _ = self.lstm(x[..., None])
            return states.sum(-1)

    torch.manual_seed(SEED)
    module = Recurrent().to("cuda" if jax.default_backend() == "gpu" else "cpu")
    model, oracle = oa.TorchModel(module), oa.Burgers(64, viscosity=2e-2)
    xs, key = smooth_fields((64,)), jax.random.key(SEED)
    return {
        "error": oa.attack(model, oracle, xs, oa.LpBall(0.1), key=key, steps=5).error,
        "jvp": jax.jvp(model, (xs[0],), (xs[1],))[1],
    }


def case(tolerance, compute, *args, **settings):
    return Case(functools.partial(compute, *args, **settings), tolerance)


# An adaptive solve may take other steps after other rounding, which changes its derivatives by
# about the solver's own error. Searches and training amplify rounding further.
CASES = {
    "Burgers": case(2e-3, periodic, oa.Burgers),
    "Burgers, fixed steps": case(2e-4, periodic, oa.Burgers, dt=1e-3),
    "Burgers, odd grid": case(2e-3, periodic, oa.Burgers, 255, viscosity=4e-3),
    "Burgers, resampled": case(2e-3, resampled),
    "Navier-Stokes": case(2e-3, periodic, oa.NavierStokes, 64, viscosity=1e-3, time=5.0),
    "A user's equation in 1D": case(
        2e-4, periodic, KuramotoSivashinsky, 256, length=30.0, time=2.0
    ),
    "A user's equation in 2D": case(
        2e-4, periodic, KuramotoSivashinsky2D, 64, length=30.0, time=2.0
    ),
    "Darcy": case(1e-4, darcy, 85),
    "An implicit equation": case(1e-4, implicit),
    "Attack on Burgers": case(1e-2, attack, oa.burgers_problem),
    "Attack on Darcy": case(1e-2, attack, oa.darcy_problem),
    "Attack on Navier-Stokes": case(1e-2, attack, oa.navier_stokes_problem),
    "Attack on a NumPy solver": case(1e-2, external_attack),
    "Attack on a PyTorch model": case(1e-2, torch_attack),
    "Local metrics": case(1e-2, local_metrics),
    "Hardening on Burgers": case(5e-2, training, oa.burgers_problem),
    "Hardening on Darcy": case(5e-2, training, oa.darcy_problem),
}
TOY_CASES = {"Darcy": case(1e-4, darcy, 9)}


def compute(case, on_cpu):
    if on_cpu:
        jax.config.update("jax_platforms", "cpu")
    return {name: np.asarray(array) for name, array in case.compute().items()}


def compare(cases):
    """A record for each array of each case. A case that raises gets one that holds the error."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as pool:
        # The last cases take longest, and longer to compile on an accelerator, so they start first.
        on_device = {name: pool.submit(compute, cases[name], False) for name in reversed(cases)}
        on_cpu = {name: pool.submit(compute, cases[name], True) for name in reversed(cases)}

    records = []
    for name, (_, tolerance) in cases.items():
        error = on_device[name].exception() or on_cpu[name].exception()
        if error is not None:
            records.append({"case": name, "agrees": False, "error": repr(error)})
            continue
        for quantity, expected in on_cpu[name].result().items():
            gap = on_device[name].result()[quantity] - expected
            difference = float(np.linalg.norm(gap) / np.linalg.norm(expected))
            record = {"case": name, "agrees": difference <= tolerance, "quantity": quantity}
            records.append(record | {"difference": difference, "tolerance": tolerance})
    return records
