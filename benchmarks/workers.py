"""How much of the ideal speed-up an audit gets from 32 workers, with a solver that sleeps 0.2 s.

    python benchmarks/workers.py [threads | executor | processes]

The speed-up is the time that the solves would take in turn, over the time of the whole audit. Each
audit is run twice. The first run includes compiling, and starting the workers.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from timing import print_header, print_row

import oracle_adv as oa

WORKERS = 32
SECONDS_PER_SOLVE = 0.2
NUM_INPUTS = 64
NUM_POINTS = 64


def diffuse(u):
    """A step of the heat equation with a cubic sink, as slow as a real solver and as idle."""
    time.sleep(SECONDS_PER_SOLVE)
    return (np.roll(u, 1) + 2 * u + np.roll(u, -1)) / 4 - 0.1 * u**3


def linear_model(u):
    return (jnp.roll(u, 1) + 2 * u + jnp.roll(u, -1)) / 4


def measure(title, xs, **options):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "calls"

        def counted(u):
            with log.open("a") as file:  # A file counts the calls of other processes too.
                file.write(".")
            return diffuse(u)

        oracle = oa.ExternalOracle(counted, **options)
        for run in ("first", "second"):
            log.write_text("")
            start = time.perf_counter()
            oa.audit(linear_model, oracle, xs, oa.LpBall(1.0), progress=False)
            seconds = time.perf_counter() - start
            solves = len(log.read_text())
            speed_up = solves * SECONDS_PER_SOLVE / seconds
            cells = (f"{seconds:.1f}", f"{speed_up:.1f}", f"{speed_up / WORKERS:.0%}")
            print_row(title, run, solves, *cells)


if __name__ == "__main__":
    xs = np.random.default_rng(0).normal(size=(NUM_INPUTS, NUM_POINTS)).astype(np.float32)
    print_header("Workers", "Run", "Solves", "Seconds", "Speed-up", "Share of the ideal")
    with ThreadPoolExecutor(WORKERS) as executor:
        kinds = {
            "threads": {"workers": WORKERS},
            "executor": {"executor": executor},
            "processes": {"workers": WORKERS, "processes": True},
        }
        for kind in sys.argv[1:] or kinds:
            measure(kind, xs, **kinds[kind])
