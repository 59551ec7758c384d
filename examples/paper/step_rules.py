"""Step rules and the landscape around their end points: the paper's Figure 32 and Table 31."""

import functools

import numpy as np
from study import KEY, Study, budgets, mean, valid

import oracle_adv as oa

study = Study("step_rules", __doc__, ["burgers", "darcy", "navier-stokes"])


def measure(problem):
    count, steps = (8, 50) if problem.name == "navier-stokes" else (32, 100)
    constraint, add = list(budgets(problem).values())[-2 if problem.name != "burgers" else -1]
    case = study.base(problem), problem.oracle, study.held_out(problem, count), constraint
    rules = {"steepest add": add, "replace": oa.Replace(), "default": oa.Adaptive()}
    if not constraint.discrete and not study.trial:
        rules |= {"raw add": oa.Add(add.step_size, steepest=False), "Adam": oa.Adam(add.step_size)}
    options = {"key": KEY, "steps": study.count(steps), "history": True}
    results = {name: oa.attack(*case, rule=rule, **options) for name, rule in rules.items()}
    curves = {name: valid(r, r.history.error) for name, r in results.items()}
    curves["default"] = np.maximum.accumulate(curves["default"], axis=1)  # It returns its best.
    curves = {name: curve.mean(axis=0) for name, curve in curves.items()}
    if constraint.discrete:
        return curves, {}

    added, replaced = results["steepest add"], results["replace"]
    weaker, best = np.sort([added.error, replaced.error], axis=0)
    arc = oa.boundary_arc(*case, replaced.inputs, added.inputs)
    cap = oa.endpoint_cap(*case, replaced.inputs, key=KEY, points=4)
    onward = oa.continuation(*case, cap, key=KEY, rule=add, steps=study.count(steps // 4))
    return curves, {
        "replace over add": mean(replaced.error) / mean(added.error),
        "arc minimum over the weaker end": mean(valid(arc, arc.error).min(axis=1) / weaker),
        "arc points within 5% of the better end": mean(arc.share_above(0.95 * best)),
        "cap points within 5% of it": mean(cap.share_above(0.95 * best)),
        "continuation over it": mean(valid(onward, onward.error) / best[:, None]),
        "continuations within 5% of it": mean(onward.share_above(0.95 * best)),
        "add's gain on the boundary": float(np.nanmean(oa.boundary_gain(added.history) / best)),
        "replace's gain on the boundary": mean(oa.boundary_gain(replaced.history) / best),
    }


panels, finals, probes = {}, {}, {}
for name in study.args.problems:
    curves, probes[name] = study.result(name, functools.partial(measure, study.problem(name)))
    reference = curves["steepest add"][-1]
    for title, step in (("after 3 steps", 3), ("final", -1)):
        finals[f"{name}, {title}"] = {rule: c[step] / reference for rule, c in curves.items()}
    panels[name, "step", "mean error", "linear"] = {
        n: (range(len(c)), c) for n, c in curves.items()
    }
study.table("Mean error over that of steepest add at its end", finals)
study.table("Landscape probes", {name: row for name, row in probes.items() if row})
study.finish(panels)
