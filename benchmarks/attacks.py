"""The strength of the default attack, beside the paper's rules and beside a long search.

    python benchmarks/attacks.py [burgers] [darcy] [navier-stokes] [forward-only]
    python benchmarks/attacks.py [burgers-worst] [darcy-worst] [navier-stokes-worst]

It attacks the models in runs/<problem>, so run `oracle-adv run <problem> --out runs/<problem>`
first. The first line attacks the base models. Its entries are mean squared errors over held-out
inputs, as a multiple of the best of the paper's rules at its own number of steps.

The second attacks the base and the hardened models within the problem's own constraint. Its entries
are shares of the worst error known for each input, which a long search finds. That search is kept
in the same folder, so only the first run is slow.
"""

import functools
import math
import sys
from pathlib import Path

import jax
import numpy as np
from apgd import APGD
from timing import print_header, print_row
from worst_known import WorstKnown, search_at_length

import oracle_adv as oa

KEY = jax.random.key(2027)


def load(problem, count):
    return oa.load_model(f"runs/{problem.name}/base.safetensors"), problem.sample(KEY, count)


def squared(errors):
    return np.mean(np.asarray(errors, np.float64) ** 2, axis=0)


def compare(problem, count, steps, budgets, constraint, rules):
    model, xs = load(problem, count)
    marks = [steps // 4, steps]
    names = [*rules(budgets[0]), "APGD", "default"]
    print_header(f"{problem.name}, after {marks[0]} / {steps} gradients", *names)
    for budget in budgets:

        def run(budget=budget, **options):
            result = oa.attack(model, problem.oracle, xs, constraint(budget), key=KEY, **options)
            assert result.ok.all()
            return result

        # The paper's rules return their last point, so one history gives every shorter run.
        curves = {
            name: squared(run(rule=rule, steps=steps, history=True).history.error)[marks]
            for name, rule in rules(budget).items()
        }
        reference = max(curve[-1] for curve in curves.values())
        others = {"default": None}
        if budget == budgets[-1] and not constraint(budget).discrete:
            others["APGD"] = APGD()
        for name, rule in others.items():
            curves[name] = [squared(run(rule=rule, steps=mark).error) for mark in marks]
        cells = (
            " / ".join(f"{v / reference:.3f}" for v in curves[n]) if n in curves else ""
            for n in names
        )
        print_row(f"{budget:.3g}", *cells)


def rms_ball(radius):
    return oa.LpBall(radius, rms=True)


def continuous_rules(step):
    return {"add": oa.Add(step), "replace": oa.Replace(), "Adam": oa.Adam(step)}


def burgers():
    budgets = [radius / 32 for radius in (0.125, 0.25, 0.5, 0.75, 1)] + [0.12]
    compare(oa.burgers_problem(), 32, 100, budgets, rms_ball, lambda r: continuous_rules(r / 10))


def darcy():
    problem = oa.darcy_problem()
    budgets = [round(count * (33 / 211) ** 2) for count in (100, 250, 437, 875)]

    def flips(count):
        return oa.Flips(count, 3, 12, mask=problem.constraint.mask)

    def rules(count):
        return {
            "add": oa.Add(math.ceil(count / 20)),
            "replace": oa.Replace(),
            "accumulate": oa.Accumulate(),
        }

    compare(problem, 32, 100, budgets, flips, rules)


def navier_stokes():
    budgets = [radius / 256 for radius in (8, 16, 32, 64)]

    def rules(radius):
        return continuous_rules(radius / 32)

    compare(oa.navier_stokes_problem(), 24, 50, budgets, rms_ball, rules)


def forward_only():
    problem = oa.burgers_problem()
    (model, xs), oracle = load(problem, 32), problem.oracle
    black_box = oa.FunctionOracle(oracle, vjp=False)
    coarse = oa.Resampled(oa.Burgers(128, viscosity=oracle.viscosity), 256)
    methods = {
        "L3 Stop": (black_box, {"objective": oa.Discrepancy(stop_gradient=True), "steps": 100}),
        "finite differences": (black_box, {"max_solves": 100}),
        "finite differences, default": (black_box, {}),
        "gradient from 128 points": (oa.BorrowedGradient(black_box, coarse), {"steps": 100}),
    }
    print_header("RMS radius", "Without a VJP", "Solves", "Share of the exact attack's increase")
    for radius in (0.5 / 32, 1 / 32, 0.12):

        def increase(oracle, radius=radius, **options):
            result = oa.attack(model, oracle, xs, rms_ball(radius), key=KEY, **options)
            assert result.ok.all()
            return squared(result.error) - squared(result.clean_error), result.num_solves.max()

        exact, _ = increase(oracle, steps=100)
        for name, (stand_in, options) in methods.items():
            found, solves = increase(stand_in, **options)
            print_row(f"{radius:.3g}", name, solves, f"{found / exact:.0%}")


def share_of_worst(problem, count, rounds, num_keys):
    """The default attack's error over the worst known, for each input and each of some keys."""
    folder, xs = Path("runs", problem.name), problem.sample(KEY, count)
    columns = ["Mean share", "Smallest share", "Relative error found"]
    print_header(f"{problem.name}, {count} inputs, {num_keys} keys", *columns)
    for name in ("hardened", "base"):
        model = oa.load_model(folder / f"{name}.safetensors")
        attack = functools.partial(oa.attack, model, problem.oracle, xs, problem.constraint)
        known = WorstKnown(folder / f"worst_known_{name}.npz", xs)
        results = [attack(key=jax.random.key(seed)) for seed in range(num_keys)]
        for result in results:
            assert result.ok.all()
            known.add(result)
        search_at_length(known, attack, problem, xs, rounds)
        shares = np.array([result.error for result in results]) / known.errors
        relative = np.mean([result.error / result.target_norm for result in results])
        print_row(name, f"{shares.mean():.1%}", f"{shares.min():.1%}", f"{relative:.2%}")


if __name__ == "__main__":
    benchmarks = {
        "burgers": burgers,
        "darcy": darcy,
        "navier-stokes": navier_stokes,
        "forward-only": forward_only,
        "burgers-worst": lambda: share_of_worst(oa.burgers_problem(), 32, rounds=6, num_keys=2),
        "darcy-worst": lambda: share_of_worst(oa.darcy_problem(), 16, rounds=2, num_keys=2),
        "navier-stokes-worst": lambda: share_of_worst(
            oa.navier_stokes_problem(), 4, rounds=1, num_keys=1
        ),
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
