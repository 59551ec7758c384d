"""Products and time for Lanczos and for the paper's power iteration, at the same true error.

    python benchmarks/singular_values.py [methods] [table] [large]

`methods` needs runs/burgers and runs/darcy from `oracle-adv run`. The truth is a dense float64 SVD.
`table` gives the solver's singular values on the paper's Burgers problem, and `large` measures the
Navier-Stokes task at 256 x 256.
"""

import dataclasses
import sys

import jax
import numpy as np
from timing import print_header, print_row, race, seconds

import oracle_adv as oa

KEY = jax.random.key(2027)
TARGET = 1e-3  # The relative error of the leading value, on every sample.


def dense_values(model, oracle, xs):
    @jax.jit
    def jacobian(x):
        _, solver = oracle.vjp(x)
        y, network = jax.vjp(model, x)

        def row(w):
            return (network(w)[0] - solver(w)).ravel()

        return jax.lax.map(row, np.eye(y.size).reshape(-1, *y.shape), batch_size=16)

    with jax.enable_x64():
        return np.array([np.linalg.svdvals(np.asarray(jacobian(np.float64(x))))[:2] for x in xs])


def compare(title, model, oracle, xs):
    truth = dense_values(model, oracle, xs)

    def run(method):
        return oa.spectral_norm(model, oracle, xs, key=KEY, method=method)

    def worst(result):
        return float(np.max(np.abs(result.value / truth[:, 0] - 1)))

    def cheapest(kind):
        """The loosest tolerance that reaches the target. It recompiles nothing."""
        ladder = (
            kind(tolerance, max_steps=400 if kind is oa.PowerIteration else None)
            for tolerance in 0.3 / 2.0 ** np.arange(24)
        )
        return next(method for method in ladder if worst(run(method)) < TARGET)

    methods = {
        "Lanczos, to the target": cheapest(oa.Lanczos),
        "power, to the target": cheapest(oa.PowerIteration),
        "Lanczos, default": oa.Lanczos(),
        "power, the paper's 1e-3": oa.PowerIteration(max_steps=400),
    }
    _, times = race({name: lambda m=method: run(m) for name, method in methods.items()}, rounds=3)
    for name, method in methods.items():
        result, closeness = run(method), np.max(truth[:, 1] / truth[:, 0])
        cells = (
            f"{np.mean(result.num_products):.0f}",
            f"{worst(result):.0e}",
            f"{1e3 * times[name]:.0f}",
        )
        print_row(title, f"{closeness:.2f}", name, *cells)


def methods():
    print_header("Error of", "Largest s2 / s1", "Method", "Products", "Worst error", "ms for 8")
    for problem, name in (
        (oa.burgers_problem(), "base"),
        (oa.burgers_problem(), "hardened"),
        (oa.darcy_problem(), "base"),
    ):
        model = oa.load_model(f"runs/{problem.name}/{name}.safetensors")
        compare(
            f"{problem.name}, {name}", model, problem.oracle, np.asarray(problem.sample(KEY, 8))
        )


def table():
    published = {
        1e-3: [4.095, 3.277, 2.207, 1.854, 1.084, 0.676, 0.538, 0.483],
        1e-2: [1.373, 1.234, 0.88, 0.654, 0.471, 0.32, 0.286, 0.156],
    }
    print_header("Solver's singular values", *range(1, 9))
    xs = oa.burgers_problem("paper").sample(KEY, 32)
    for viscosity, values in published.items():
        top = oa.singular_triplets(
            None, oa.Burgers(viscosity=viscosity), xs, 8, key=KEY, of="solver"
        )
        assert top.ok.all()
        print_row(f"viscosity {viscosity}, 32 inputs", *np.round(np.float64(top.values).mean(0), 2))
        print_row("the paper's Table 51, 5 inputs", *values)


def large():
    problem = oa.navier_stokes_problem("paper")
    flow = dataclasses.replace(problem.oracle.stepper, time=0.1)
    oracle, xs = oa.Rollout(flow, inputs=range(10), target=19), problem.sample(KEY, 1)
    model = problem.make_model(KEY, oa.label(oracle, xs))
    print_header("256 x 256, 20 frames 0.1 apart", "Seconds with compilation", "Value", "Converged")
    for name, measure in {
        "Jacobian error": lambda: oa.jacobian_error(model, oracle, xs),
        "spectral norm": lambda: oa.spectral_norm(model, oracle, xs, key=KEY),
    }.items():
        results = []
        time = seconds(lambda measure=measure, results=results: results.append(measure()))
        print_row(name, f"{time:.0f}", f"{results[0].value[0]:.3g}", bool(results[0].ok[0]))


if __name__ == "__main__":
    benchmarks = {"methods": methods, "table": table, "large": large}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
