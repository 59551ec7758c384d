"""The worst error that 300 solves find in a design space, beside derivative-free optimisers.

    python benchmarks/guided_box.py [--functions borehole piston] [--seeds 10] [--out runs/guided]

Each model is fitted to 200 Sobol points, which no search is given. An entry is the mean over the
seeds of the worst absolute error found, as a share of the worst that any search found for that
seed. Results are saved as they finish, so an interrupted run can go on. It needs `cma`.
"""

import functools
import warnings
from pathlib import Path

import cma
import jax
import numpy as np
import tyro
from guided import saved
from matplotlib.figure import Figure
from scipy.optimize import differential_evolution
from scipy.stats import qmc
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from timing import print_header, print_row

import oracle_adv as oa

SOLVES = 300
STARTS = 10  # The guided attack shares the solves between so many inputs, and `attack` between two.


def between(unit, lower, upper):
    return (np.array(lower) + unit * np.subtract(upper, lower)).T


def borehole(unit):
    """The flow of water through a borehole, from eight parameters."""
    well, reach, upper, upper_head, lower, lower_head, length, conductivity = between(
        unit,
        [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855],
        [0.15, 50000, 115600, 1110, 116, 820, 1680, 12045],
    )
    log = np.log(reach / well)
    resistance = log * (1 + 2 * length * upper / (log * well**2 * conductivity) + upper / lower)
    return 2 * np.pi * upper * (upper_head - lower_head) / resistance


def piston(unit):
    """The time of one cycle of a piston, from seven parameters."""
    mass, area, start, spring, pressure, ambient, gas = between(
        unit, [30, 0.005, 0.002, 1000, 9e4, 290, 340], [60, 0.02, 0.01, 5000, 11e4, 296, 360]
    )
    force = pressure * area + 19.62 * mass - spring * start / area
    work = pressure * start * ambient / gas
    volume = area / (2 * spring) * (np.sqrt(force**2 + 4 * spring * work) - force)
    return 2 * np.pi * np.sqrt(mass / (spring + area**2 * work / volume**2))


def friedman(unit):
    """A sine of a product, a square and some linear terms, from six parameters."""
    a, b, c, d, e, f = unit.T
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e * f


FUNCTIONS = {"borehole": (borehole, 8), "piston": (piston, 7), "friedman": (friedman, 6)}


def sobol(size, count, seed):
    return qmc.Sobol(size, rng=seed).random(512)[:count]


def fit_model(kind, function, size, seed):
    inputs = sobol(size, 200, seed + 1000)
    if kind == "trees":
        model = GradientBoostingRegressor(random_state=seed)
    else:
        kernel = kernels.ConstantKernel() * kernels.Matern(np.ones(size), nu=2.5)
        model = GaussianProcessRegressor(kernel, alpha=1e-6, normalize_y=True)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(inputs, function(inputs))


def compare(function, size, kind, seed, out):
    """Each method's worst error so far, after each solve."""
    model = functools.cache(lambda: fit_model(kind, function, size, seed))
    box, key = oa.Box(np.zeros(size), np.ones(size)), jax.random.key(seed)

    def ours(search):
        def run(solve):
            oracle = oa.ExternalOracle(solve, batched=True, dtype=np.float64)
            wrapped = oa.ExternalModel(model().predict, batched=True, dtype=np.float64)
            xs = box.sample(key, STARTS if search is oa.guided_attack else 2)
            search(wrapped, oracle, xs, box, key=key, max_solves=SOLVES // len(xs))

        return run

    def losses(solve, points):
        points = np.asarray(points)
        return -np.abs(model().predict(points) - solve(points))

    def cma_es(solve):
        options = {"bounds": [0, 1], "seed": seed + 1, "verbose": -9}
        strategy = cma.CMAEvolutionStrategy(np.full(size, 0.5), 0.3, options)
        while strategy.countevals < SOLVES:
            points = strategy.ask()
            strategy.tell(points, losses(solve, points).tolist())

    def evolution(solve):
        differential_evolution(
            lambda points: losses(solve, points.T),
            [(0, 1)] * size,
            popsize=3,  # The default of 15 would leave three generations.
            maxiter=SOLVES // (3 * size),
            tol=0,
            polish=False,
            vectorized=True,
            updating="deferred",
            rng=seed,
        )

    def curve_of(method):
        solved = []

        def solve(points):
            solved.extend(points)
            return function(points)

        method(solve)
        errors = -losses(function, solved[:SOLVES])
        return np.pad(np.maximum.accumulate(errors), (0, SOLVES - len(errors)), "edge").tolist()

    methods = {
        "guided": ours(oa.guided_attack),
        "differences": ours(oa.attack),
        "Sobol": lambda solve: solve(sobol(size, SOLVES, seed)),
        "CMA-ES": cma_es,
        "differential evolution": evolution,
    }
    return {
        name: saved(out / f"{name}.json", functools.partial(curve_of, method))
        for name, method in methods.items()
    }


def main(
    functions: tuple[str, ...] = ("borehole", "piston"),
    seeds: int = 10,
    out: Path = Path("runs/guided"),
):
    """Prints a table, and draws the curves.

    Args:
        functions: The solvers. `friedman` is the one to tune on.
        seeds: How many models of each kind to fit and to search.
        out: Where the results and the picture go.
    """
    rows = [(name, kind) for name in functions for kind in ("process", "trees")]
    figure = Figure(figsize=(3.2 * len(rows), 3), layout="constrained")
    for (name, kind), axes in zip(rows, figure.subplots(1, len(rows)), strict=True):
        results = [
            compare(*FUNCTIONS[name], kind, seed, out / f"{name}-{kind}-seed{seed}")
            for seed in range(seeds)
        ]
        methods = list(results[0])
        curves = np.array([[result[method]["curve"] for method in methods] for result in results])
        shares = np.mean(curves / curves.max(axis=(1, 2), keepdims=True), axis=0)
        seconds = np.mean([result["guided"]["cpu_seconds"] for result in results])
        if (name, kind) == rows[0]:
            print_header("Solver", "Model", *methods, "CPU seconds")
        print_row(name, kind, *(f"{share:.0%}" for share in shares[:, -1]), round(seconds))
        axes.plot(np.arange(1, SOLVES + 1), shares.T, label=methods)
        axes.set(title=f"{name}, {kind}", xlabel="Solves", ylabel="Share of the worst error")
    figure.axes[0].legend()
    figure.savefig(out / "boxes.png", dpi=150)


if __name__ == "__main__":
    tyro.cli(main)
