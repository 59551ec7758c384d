"""Times one forward and one backward solve of each built-in oracle, beside its peers.

    python benchmarks/gradients.py [burgers] [darcy] [navier-stokes]

Errors are the largest over the first 50 samples, relative to a converged float64 solve. On an
accelerator the batches are larger.
"""

import functools
import sys
import time
from typing import NamedTuple

import jax
import numpy as np
from peers import exponax_burgers, exponax_flow, plain_cg
from timing import print_header, print_row, race

import oracle_adv as oa

SEED = 2027
CHECKED = 50
OURS = "oracle_adv"


class Contest(NamedTuple):
    """Some solvers of one problem, a batch of inputs for them, and the solver that judges them."""

    title: str
    xs: jax.Array
    solvers: dict
    reference: oa.AbstractOracle
    rounds: int


def burgers(batch, points=1024, viscosity=1e-3):
    solvers = {
        OURS: oa.Burgers(points, viscosity=viscosity),
        "paper's set-up": exponax_burgers(points, viscosity, steps=1000, conservative=False),
        "tuned Exponax": exponax_burgers(points, viscosity, steps=300, conservative=True),
    }
    xs = oa.burgers_problem("paper").sample(jax.random.key(SEED), batch)
    return Contest(
        title=f"Burgers {points}, batch {batch}",
        xs=oa.resample(xs, (points,)),
        solvers=solvers,
        reference=oa.Burgers(points, viscosity=viscosity, dt=2.5e-4),
        rounds=7,
    )


def darcy(batch, points=85):
    oracle = oa.Darcy(points)

    def sample(key):
        spectrum = oa.LaplacianSpectrum(2, 3, np.pi)
        return oa.threshold(oa.random_field(key, oracle.shape, spectrum, periodic=False), 3, 12)

    return Contest(
        title=f"Darcy {points}, batch {batch}",
        xs=jax.vmap(sample)(jax.random.split(jax.random.key(SEED), batch)),
        solvers={OURS: oracle, "paper's set-up": plain_cg(oracle)},
        reference=oracle,
        rounds=9,
    )


def navier_stokes(batch):
    problem = oa.navier_stokes_problem("paper")
    solvers = {
        OURS: oa.NavierStokes(),
        "oracle_adv, as a Rollout": lambda x: problem.oracle(x).target,
        "paper's set-up": exponax_flow(256, dt=0.005, time=19),
        "tuned Exponax": exponax_flow(256, dt=0.01, time=19),
    }
    return Contest(
        title=f"Navier-Stokes 256, batch {batch}",
        xs=problem.sample(jax.random.key(SEED), batch),
        solvers=solvers,
        reference=oa.NavierStokes(dt=0.005),
        rounds=3,
    )


def contests(name):
    """The contests of one problem, at the batch sizes that suit this machine."""
    on_cpu = jax.default_backend() == "cpu"
    if name == "burgers":
        return [burgers(batch) for batch in ((1, 8, 50) if on_cpu else (1, 50, 1350))]
    if name == "darcy":
        batches = (1, 20) if on_cpu else (20, 448)
        return [darcy(batch, points) for points in (85, 211) for batch in batches]
    return [navier_stokes(batch) for batch in ((1,) if on_cpu else (1, 16))]


def compile_gradient(solve, xs):
    """The program for the solutions and their gradients, and the seconds that it took to build."""

    def value_and_gradient(x):
        y, pullback = jax.vjp(solve, x)
        return y, pullback(y)

    start = time.perf_counter()
    program = jax.jit(jax.vmap(value_and_gradient)).lower(xs).compile()
    return program, time.perf_counter() - start


def largest_error(values, exact):
    def norms(batch):
        return np.linalg.norm(batch.reshape(len(exact), -1), axis=1)

    return float(np.max(norms(np.asarray(values[: len(exact)]) - exact) / norms(exact)))


def prepare(contest):
    """The compiled program of each solver, and the exact solutions."""
    programs = {
        name: compile_gradient(solve, contest.xs) for name, solve in contest.solvers.items()
    }
    with jax.enable_x64():
        inputs = np.asarray(contest.xs[:CHECKED], np.float64)
        return programs, np.asarray(oa.label(contest.reference, inputs).labels)


def measure(contest, programs, exact):
    """A record for each solver."""
    xs = contest.xs
    values = {}

    def run(name):
        program, _ = programs[name]
        values[name], gradients = program(xs)
        return gradients

    _, times = race({name: functools.partial(run, name) for name in programs}, contest.rounds)
    return [
        {
            "work": contest.title,
            "solver": name,
            "seconds": times[name],
            "over_ours": times[name] / times[OURS],
            "error": largest_error(values[name], exact),
            "compile_seconds": compile_seconds,
            "bytes_per_sample": program.memory_analysis().temp_size_in_bytes / len(xs),
        }
        for name, (program, compile_seconds) in programs.items()
    ]


def print_columns():
    print_header("Gradient", "Solver", "ms", "Over ours", "Error", "Compile, s", "MiB a sample")


def print_record(record):
    print_row(
        record["work"],
        record["solver"],
        f"{1e3 * record['seconds']:.1f}",
        f"{record['over_ours']:.1f}",
        f"{record['error']:.0e}",
        f"{record['compile_seconds']:.1f}",
        f"{record['bytes_per_sample'] / 2**20:.1f}",
    )


if __name__ == "__main__":
    print_columns()
    for name in sys.argv[1:] or ("burgers", "darcy", "navier-stokes"):
        for contest in contests(name):
            for record in measure(contest, *prepare(contest)):
                print_record(record)
