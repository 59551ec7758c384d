"""Agreement between the metrics, and the singular vectors: the paper's Tables 39-52.

The pools hold the models of training.py's first seed, which are trained here if it has not run.
"""

import functools

import numpy as np
from recipes import harden, recipes
from study import KEY, Study, budgets, mean, valid

import oracle_adv as oa

names = ["burgers", "darcy", "navier-stokes", "viscous", "deeponet"]
study = Study("metrics", __doc__, names, seconds=30.0)
METRICS = ("sigma 1 of F", "sigma 1 of E", "J^T e")


def radii(problem):
    if problem.name == "burgers":
        return oa.LpBall(1, rms=True), [0.005, 0.02, 0.12, 0.4]
    constraints = [constraint for constraint, _ in budgets(problem).values()]
    return constraints[0], [float(constraint.radius) for constraint in constraints]


@functools.cache
def inputs(name):
    """Held-out inputs and, as in the paper, mostly shifted ones."""
    problem = study.problem(name)
    if name == "navier-stokes":
        return study.held_out(problem, 16)
    shifted = list(problem.suite("paper", 1).values())[::4][:12]
    return np.concatenate([study.held_out(problem, 4), *shifted])


@functools.cache
def solver_triplets(name):
    oracle = study.problem(name).oracle
    return oa.singular_triplets(None, oracle, inputs(name), study.count(10), key=KEY, of="solver")


def measure(problem, model):
    case = model, problem.oracle, inputs(problem.name)
    flow = problem.name == "navier-stokes"
    own = oa.singular_triplets(*case, 1 if flow else study.count(10), key=KEY, of="model")
    top, slope = oa.spectral_norm(*case, key=KEY), oa.jacobian_error(*case)
    sweep = oa.budget_sweep(*case, *radii(problem), key=KEY, steps=study.count(20))
    change = sweep.results[-2].inputs - case[2]
    summary = {
        "sigma 1 of F": mean(own.values[:, 0]),
        "attack and v1": mean(oa.direction_similarity(change, top.direction)),
        "attack and J^T e": mean(oa.direction_similarity(change, slope.direction)),
        "v1 and J^T e": mean(oa.direction_similarity(top.direction, slope.direction)),
        "not converged": int(np.sum(~own.ok) + np.sum(~top.ok)),
    }
    if not flow:
        solver = solver_triplets(problem.name)
        overlap = np.mean(oa.subspace_similarity(own.right, solver.right), axis=0)
        summary |= {"sigma 1 of G": mean(solver.values[:, 0]), "s1": overlap[0], "s10": overlap[-1]}
    values = dict(zip(METRICS, (own.values[:, 0], top.value, slope.value), strict=True))
    return values | {
        "summary": summary,
        "gains": [valid(r, r.loss_increase) for r in sweep.results],
    }


def agreement(problem):
    models = {"base": study.base(problem)}
    if problem.name != "navier-stokes" and not study.trial:
        methods = [m for m in recipes(problem) if "our schedule" not in m]
        models |= {method: harden(study, problem, method, seed=0)[0] for method in methods}
    results = {
        name: study.result(
            f"{problem.name} {name} {study.args.seconds:g}s",
            functools.partial(measure, problem, model),
        )
        for name, model in models.items()
    }
    study.table(f"{problem.name}: directions", {n: r["summary"] for n, r in results.items()})
    pool = [r for name, r in results.items() if name not in ("random clean", "default")]

    def pooled(get):
        return np.concatenate([get(r) for r in pool])

    rows = {}
    for index, radius in enumerate(radii(problem)[1]):
        gains = pooled(lambda r, index=index: r["gains"][index])
        fits = {
            m: oa.agreement(pooled(lambda r, m=m: r[m]), gains, log=len(pool) > 1) for m in METRICS
        }
        rows[radius] = {m: f"{fit.pearson:.2f} / {fit.spearman:.2f}" for m, fit in fits.items()}
    study.table(f"{problem.name}: Pearson / Spearman with the attack's increase, by budget", rows)
    points = {name: (r["J^T e"], r["gains"][0]) for name, r in results.items()}
    return {(problem.name, "J^T e", "increase at the smallest budget", "scatter"): points}


def singular_vectors(problem):
    case, k = (study.base(problem), problem.oracle, study.held_out(problem, 5)), study.count(8)
    parts = {"F": "model", "G": "solver", "E": "error"}
    tops = {name: oa.singular_triplets(*case, k, key=KEY, of=of) for name, of in parts.items()}

    def row(values):
        return dict(enumerate(np.mean(values, axis=0).tolist(), start=1))

    rows = {f"sigma of {name}": row(top.values) for name, top in tops.items()}
    for a, b in ("FG", "FE", "GE"):
        rows[f"similarity {a}, {b}"] = row(oa.subspace_similarity(tops[a].right, tops[b].right))
        rows[f"angle {a}, {b}"] = row(oa.rank_angles(tops[a].right, tops[b].right))
    for name, top in tops.items():
        quantiles = oa.fourier_quantiles(top.right, (0.5, 0.99))
        rows |= {f"q{q} of {name}": row(quantiles[..., i]) for i, q in enumerate((50, 99))}
        rows[f"converged, {name}"] = row(np.asarray(top.converged))
    return rows


panels = {}
for problem in map(study.problem, study.args.problems):
    if problem.name in names[:3]:
        panels |= agreement(problem)
    if problem.name not in names[1:3]:
        rows = study.result(f"{problem.name} vectors", functools.partial(singular_vectors, problem))
        study.table(f"{problem.name}: the base model's singular vectors, by rank", rows)
        values = {
            n: (range(1, len(r) + 1), list(r.values())) for n, r in rows.items() if "sigma" in n
        }
        panels[problem.name, "rank", "singular value", "log"] = values
study.finish(panels)
