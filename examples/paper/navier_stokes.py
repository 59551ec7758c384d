"""Hardening the recurrent Navier-Stokes model, at equal time: the paper's Table 38."""

import functools

import numpy as np
from recipes import OURS, SAME_SCHEDULE, harden
from study import KEY, Study, mean, valid

import oracle_adv as oa

methods = ["L3 Full", "random solver", SAME_SCHEDULE, OURS]
study = Study("navier_stokes", __doc__, ["navier-stokes"], seconds=80.0, methods=methods)
problem = study.problem("navier-stokes")


@functools.cache
def suites():
    sets = {name: problem.suite(name, study.count(8)) for name in problem.suites}
    sets["clean"] = {"held out": study.held_out(problem, 32)}
    solve = functools.partial(oa.label, problem.oracle)
    return {name: {title: solve(xs) for title, xs in suite.items()} for name, suite in sets.items()}


def judge(model):
    errors = {name: oa.suite_error(model, problem.oracle, sets) for name, sets in suites().items()}
    assert not any(error.num_failed for error in errors.values())
    xs = study.held_out(problem, 8)
    result = oa.attack(
        model, problem.oracle, xs, problem.constraint, key=KEY, steps=study.count(50)
    )
    figures = {name: list(error.per_set("rmse").values()) for name, error in errors.items()}
    return figures | {"attacked": valid(result, result.error) / xs.shape[-1]}


base = study.result("base", lambda: judge(study.base(problem)))
rows = {"base, RMSE": {name: mean(values) for name, values in base.items()}}
curves = {}
for method in study.args.methods:
    model, history = harden(study, problem, method, seed=0)
    figures = study.result(f"{method} {study.args.seconds:g}s", functools.partial(judge, model))
    change = np.concatenate([np.subtract(figures[name], base[name]) for name in problem.suites])
    rows[method] = {name: mean(figures[name]) - mean(base[name]) for name in base} | {
        "improved": int(np.sum(change < 0)),
        "worsened": int(np.sum(change > 0)),
        "epochs": len(history),
    }
    before = np.concatenate([base[name] for name in problem.suites])
    curves[method] = range(len(change)), np.sort(change / before)
study.table(f"Change in RMSE after {study.args.seconds:g} s", rows)
study.finish(
    {("Navier-Stokes", "shifted set, sorted", "relative change in RMSE", "linear"): curves}
)
