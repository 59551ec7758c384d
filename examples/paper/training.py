"""The training methods at equal time: the paper's Tables 5 and 25-37, Figures 47, 48, 50 and 61."""

import functools

import numpy as np
from recipes import OURS, SAME_SCHEDULE, harden, recipes
from study import KEY, Study, budgets, mean, valid

import oracle_adv as oa

study = Study("training", __doc__, ["burgers", "darcy"], seconds=30.0, seeds=3, methods=["all"])
SHARES = (0.125, 0.25, 0.5, 1)


@functools.cache
def solved(name, suite, count):
    problem = study.problem(name)
    if suite == "clean":
        return {"clean": oa.label(problem.oracle, study.held_out(problem, count))}
    sets = problem.suite(suite, study.count(count))
    return {title: oa.label(problem.oracle, xs) for title, xs in sets.items()}


def curve_point(problem, model):
    """The quick figures that a run records every other epoch."""

    def errors(*suite):
        return oa.suite_error(model, problem.oracle, solved(problem.name, *suite))

    return {"clean": errors("clean", 128).mean(), "paper suite": errors("paper", 4).mean()}


def judge(problem, model):
    oracle, xs, figures = problem.oracle, study.held_out(problem, 32), {}
    for suite, count in (("clean", 128), ("paper", 16), ("broad", 16)):
        errors = oa.suite_error(model, oracle, solved(problem.name, suite, count))
        assert not errors.num_failed
        figures[suite] = list(errors.per_set().values())
    result = oa.attack(model, oracle, xs, problem.constraint, key=KEY, steps=study.count(100))
    figures["attacked MSE"] = valid(result, result.error) ** 2 / xs[0].size
    return figures


def probe(problem, model):
    """The paper's robustness figures, under its own add rule."""
    case, figures = (problem.oracle, study.held_out(problem, 16)), {}
    constraint, rule = list(budgets(problem).values())[2]
    options = {"key": KEY, "rule": rule, "steps": study.count(30)}
    objectives = {"L3 Full": oa.Discrepancy()} if study.trial else None
    cross = oa.cross_attack({"": model}, *case, constraint, objectives=objectives, **options)
    figures["cross"] = {name: v / case[1][0].size for name, v in cross.matrix()[""].items()}
    slope, top = oa.jacobian_error(model, *case), oa.spectral_norm(model, *case, key=KEY)
    figures["local"] = {
        "attack increase": mean(cross.results[""]["L3 Full"].loss_increase),
        "J^T e": mean(slope.value),
        "sigma 1": mean(top.value),
    }
    radii = [share * float(problem.constraint.radius) for share in SHARES]
    sweep = oa.budget_sweep(model, *case, problem.constraint, radii, key=KEY, steps=study.count(20))
    return figures | {"sweep": sweep.loss_increase}


def compare(problem):
    name, seeds = problem.name, range(study.args.seeds)
    methods = [m for m in recipes(problem) if {"all", m} & set(study.args.methods)]
    histories, figures, probes = {}, {}, {}

    def assess(method, model, seed):
        title = f"{name} {method} {study.args.seconds:g}s seed {seed}"
        figures.setdefault(method, []).append(study.result(title, lambda: judge(problem, model)))
        if seed == 0:
            probes[method] = study.result(f"{title} probes", lambda: probe(problem, model))

    assess("base", study.base(problem), 0)
    for seed in seeds:
        for method in methods:
            model, history = harden(
                study, problem, method, seed, functools.partial(curve_point, problem)
            )
            histories.setdefault(method, []).append(history)
            assess(method, model, seed)

    columns = ("clean", "paper", "broad", "attacked MSE")
    by_seed = {m: {c: [mean(f[c]) for f in rows] for c in columns} for m, rows in figures.items()}
    table = {m: {c: mean(v) for c, v in row.items()} for m, row in by_seed.items()}

    def per_set(method, suite):
        return np.mean([f[suite] for f in figures[method]], axis=0)

    for method, runs in histories.items():
        spread = max(np.ptp(v) / (2 * np.mean(v)) for v in by_seed[method].values())
        improved = [
            int(np.sum(per_set(method, s) < per_set("base", s))) for s in ("paper", "broad")
        ]
        table[method] |= {
            "sets improved": "{} and {}".format(*improved),
            "spread of seeds": f"{spread:.0%}",
            "epochs": round(mean([len(run) for run in runs])),
            "solves": round(mean([run[-1]["num_solves"] for run in runs])),
        }
    study.table(f"{name}: after {study.args.seconds:g} s, mean of {len(seeds)} seeds", table)
    if OURS in table:
        others = [m for m in ("L3 Full", "base", SAME_SCHEDULE) if m in table]
        ratios = {m: {c: table[OURS][c] / table[m][c] for c in columns} for m in others}
        study.table(f"{name}: the default's error over that of", ratios)

    common = min(len(run) for runs in histories.values() for run in runs) - 1
    if (common := common - common % 2) > 0:

        def at(runs, c):
            return mean([run[common - 1]["evaluation"][c] for run in runs])

        rows = {
            m: {c: at(runs, c) for c in ("clean", "paper suite")} for m, runs in histories.items()
        }
        study.table(f"{name}: the same runs at epoch {common}", rows)
    study.table(
        f"{name}: MSE under each attack, seed 0", {m: p["cross"] for m, p in probes.items()}
    )
    study.table(f"{name}: robustness metrics, seed 0", {m: p["local"] for m, p in probes.items()})

    first = {method: runs[0] for method, runs in histories.items()}
    attacked = {m: run for m, run in first.items() if run[0]["spectrum"]}

    def centre(power):
        return np.average(range(len(power)), weights=power) if sum(power) else np.nan

    def series(runs, get):
        return {m: (range(1, len(run) + 1), list(map(get, run))) for m, run in runs.items()}

    rows = {m: [row for row in run if row["evaluation"]] for m, run in first.items()}

    def shifted(row):
        return row["evaluation"]["paper suite"]

    gains = series(attacked, lambda row: row["attack_gain"] or np.nan)
    modes = series(attacked, lambda row: centre(row["spectrum"] or [0]))

    def ends(values):
        return (
            np.nanmean(values[: 1 + len(values) // 4]),
            np.nanmean(values[-1 - len(values) // 4 :]),
        )

    titles = ("first gain", "last gain", "first mean mode", "last mean mode")
    trend = {
        m: dict(zip(titles, ends(gains[m][1]) + ends(modes[m][1]), strict=True)) for m in attacked
    }
    study.table(f"{name}: the training attack in the first and last quarter, seed 0", trend)
    return {
        (name, "seconds", "paper suite, relative L2", "log"): {
            m: ([row["seconds"] for row in run], list(map(shifted, run))) for m, run in rows.items()
        },
        (name, "epoch", "attack gain", "log"): gains,
        (name, "epoch", "mean mode of the perturbation", "linear"): modes,
        (name, "share of the budget", "loss increase", "log-log"): {
            m: (SHARES, p["sweep"]) for m, p in probes.items()
        },
    }


study.finish(
    {k: v for name in study.args.problems for k, v in compare(study.problem(name)).items()}
)
