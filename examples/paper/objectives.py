"""Attack objectives against budget: the paper's Tables 4 and 22-24, and Figures 25, 29 and 31."""

import dataclasses
import functools
import math

import jax
import numpy as np
from study import KEY, Study, budgets, mean, valid

import oracle_adv as oa

study = Study(
    "objectives", __doc__, ["burgers", "deeponet", "darcy", "navier-stokes", "linf", "forcings"]
)
L3, STOP = oa.Discrepancy(), oa.Discrepancy(stop_gradient=True)
PLAIN = {"L1": oa.ModelChange(), "L2 fixed": oa.FixedTarget(), "L3 Full": L3}


def methods(problem):
    """Each attack by name, as a function that gives its oracle and objective."""
    oracle = problem.oracle
    table = {name: lambda o=o: (oracle, o) for name, o in (PLAIN | {"L3 Stop": STOP}).items()}
    if problem.name == "navier-stokes":
        path = functools.partial(oa.Rollout, oracle.stepper, inputs=range(10), target=19)
        return table | {
            "L2 fixed": lambda: (path(approximate=range(1, 10)), oa.FixedTarget()),
            "L3 D1-9": lambda: (path(detach=range(1, 10)), L3),
            "L3 W1-5 D6-9": lambda: (path(detach=range(6, 10)), L3),
            "L3 D1-5 W6-9": lambda: (path(detach=range(1, 6)), L3),
            "L3 A1-5 D6-9": lambda: (path(approximate=range(1, 6), detach=range(6, 10)), L3),
        }

    def dictionary(size):
        xs = problem.sample(jax.random.key(size), size)
        return oracle, oa.NearestTarget(xs, oa.label(oracle, xs).labels)

    if study.trial:
        return {name: table[name] for name in ("L1", "L3 Full")} | {
            "Dictionary": lambda: dictionary(4)
        }
    if problem.name == "darcy":
        table["Physics"] = lambda: (oracle, oa.Residual(oracle.physics_loss))
    sizes = () if problem.name == "deeponet" else (200, 2000, 20000)
    return table | {f"Dictionary {size}": functools.partial(dictionary, size) for size in sizes}


def attack(problem, method, settings):
    """For each budget, every sample's error in the unit of the paper's table."""
    count, steps = {"darcy": (20, 100), "navier-stokes": (16, 50)}.get(problem.name, (50, 100))
    model, xs, (oracle, objective) = study.base(problem), study.held_out(problem, count), method()
    rows = {}
    for name, (constraint, rule) in settings.items():
        options = {"objective": objective, "rule": rule, "steps": study.count(steps)}
        result = oa.attack(model, oracle, xs, constraint, key=KEY, **options)
        errors = valid(result, [result.clean_error, result.error])
        sizes = np.linalg.norm(np.reshape(result.labels, (len(xs), -1)), axis=1)
        unit = {"darcy": errors / sizes, "navier-stokes": errors * 256 / xs.shape[-1]}
        clean, final = unit.get(problem.name, errors**2 / xs[0].size)
        change = np.asarray(result.inputs - xs)
        rows[name] = {
            "clean": clean,
            "final": final,
            "increase": mean(result.loss_increase),
            "median mode": np.nanmean(oa.fourier_quantiles(change, [0.5], xs.ndim - 1)),
            # How the step across the edge compares with the steps inside: 1 if it is periodic.
            "edge step": np.std(change[:, 0] - change[:, -1]) / np.std(np.diff(change, axis=1)),
        }
    return rows


def compare(problem, title, table, settings):
    results = {
        name: study.result(f"{title} {name}", functools.partial(attack, problem, method, settings))
        for name, method in table.items()
    }
    full, names = results["L3 Full"], list(results["L3 Full"])
    rows = {"clean": {b: mean(full[b]["clean"]) for b in names}}
    rows |= {name: {b: mean(row[b]["final"]) for b in names} for name, row in results.items()}
    rivals = [name for name in results if not name.startswith("L3") or name == "L3 Stop"]
    best = {b: max(rivals, key=lambda name, b=b: rows[name][b]) for b in names}
    tests = oa.paired_tests({b: (full[b]["final"], results[best[b]][b]["final"]) for b in names})
    rows["L3 Full wins over the best other"] = {b: f"{t.wins}/{t.count}" for b, t in tests.items()}
    rows["q"] = {b: test.q for b, test in tests.items()}
    for name in ("L1", "L3 Full"):
        for figure in ("median mode", "edge step")[: 1 + (problem.name != "darcy")]:
            rows[f"{name}, {figure}"] = {b: results[name][b][figure] for b in names}
    radii = list(map(float, names))
    if len(radii) > 1:
        envelope = [max(row[b]["increase"] for row in results.values()) for b in names]
        fit = oa.power_law_fit(radii, envelope)
        rows["exponent and R^2 of the increase"] = {names[0]: fit.exponent, names[1]: fit.r_squared}
    unit = {"darcy": "relative L2", "navier-stokes": "2-norm on 256 x 256"}.get(problem.name, "MSE")
    study.table(f"{title}: final {unit} against the paper's budget", rows)
    curves = {name: (radii, list(rows[name].values())) for name in results}
    return {(title, "the paper's budget", unit, "log-log"): curves}


def forcings():
    """The cosine between the mean L3 perturbation and the forcing, with a model for each."""
    problem = study.problem("navier-stokes")
    flow = problem.oracle.stepper
    x, y = np.meshgrid(*[np.arange(flow.num_points) / flow.num_points] * 2, indexing="ij")
    r, angle = np.hypot(x - 0.5, y - 0.5), np.arctan2(y - 0.5, x - 0.5)
    window = np.exp(-((r / 0.35) ** 4))
    fields = {
        "diagonal": 0.1 * (np.sin(2 * np.pi * (x + y)) + np.cos(2 * np.pi * (x + y))),
        "rings": 0.2 * np.cos(8 * np.pi * r) * window,
        "bands": 0.2 * np.sin(4 * np.pi * y),
        "petals": 0.2 * np.cos(5 * angle) * np.tanh(10 * r) * window,
    }
    rows = {}
    for name, field in fields.items():
        field, forced = field - field.mean(), problem
        if name != "diagonal":
            oracle = oa.Rollout(
                dataclasses.replace(flow, forcing=field), inputs=range(10), target=19
            )
            forced = dataclasses.replace(problem, oracle=oracle)
        base = study.base(
            dataclasses.replace(forced, name=name) if forced is not problem else problem
        )

        def measure(oracle=forced.oracle, base=base, field=field):
            xs, (constraint, rule) = study.held_out(problem, 16), budgets(problem)[32]
            result = oa.attack(
                base, oracle, xs, constraint, key=KEY, rule=rule, steps=study.count(50)
            )
            change = valid(result, result.inputs - xs)

            def cosine(a):
                return np.sum(a * field) / np.linalg.norm(a) / np.linalg.norm(field)

            return {
                "cosine of the mean": cosine(change.mean(axis=0)),
                "mean absolute cosine": mean([abs(cosine(a)) for a in change]),
            }

        rows[name] = study.result(f"forcing {name}", measure)
    study.table("Navier-Stokes: L3 perturbations against the forcing", rows)
    bars = {name: ([0, 1], [row["cosine of the mean"]] * 2) for name, row in rows.items()}
    return {("alignment with the forcing", "", "cosine of the mean", "linear"): bars}


panels = {}
for name in study.args.problems:
    if name == "forcings":
        panels |= forcings()
    elif name == "linf":
        for problem in map(study.problem, ("burgers", "navier-stokes")):
            table = {n: lambda o=o, p=problem: (p.oracle, o) for n, o in PLAIN.items()}
            settings = {r: (oa.LpBall(r, math.inf), oa.Add(r / 10)) for r in (0.01, 0.04)}
            panels |= compare(problem, f"{problem.name}, Linf", table, settings)
    else:
        problem = study.problem(name)

        def test(p=problem):
            return oa.generalisation_error(study.base(p), p.oracle, study.held_out(p, 150))

        error = study.result(f"{name} base", lambda test=test: mean(test().relative))
        study.table(f"{name}: base model", {"held out": {"relative L2": error}})
        panels |= compare(problem, name, methods(problem), budgets(problem))
study.finish(panels)
