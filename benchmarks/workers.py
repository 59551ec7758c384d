"""How much of the ideal speed-up an audit gets from 32 workers, with a solver that sleeps 0.2 s.

    python benchmarks/workers.py [--kind threads | executor | processes] [--max-solves N]

The speed-up is the time that the solves would take in turn, over the time of the whole audit, which
includes compiling and starting the workers.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import jax.numpy as jnp
import numpy as np
import tyro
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


def main(
    kind: Literal["threads", "executor", "processes"] = "threads", max_solves: int | None = None
):
    xs = np.random.default_rng(0).normal(size=(NUM_INPUTS, NUM_POINTS)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(WORKERS) as executor:
        log = Path(folder) / "calls"

        def counted(u):
            with log.open("a") as file:  # A file counts the calls of other processes too.
                file.write(".")
            return diffuse(u)

        if kind == "executor":
            oracle = oa.ExternalOracle(counted, executor=executor)
        else:
            oracle = oa.ExternalOracle(counted, workers=WORKERS, processes=kind == "processes")
        start = time.perf_counter()
        oa.audit(linear_model, oracle, xs, oa.LpBall(1.0), max_solves=max_solves)
        seconds = time.perf_counter() - start
        solves = len(log.read_text())

    speed_up = solves * SECONDS_PER_SOLVE / seconds
    print_header("Workers", "Solves", "Seconds", "Speed-up", "Share of the ideal")
    print_row(kind, solves, f"{seconds:.0f}", f"{speed_up:.1f}", f"{speed_up / WORKERS:.0%}")


if __name__ == "__main__":
    tyro.cli(main)
