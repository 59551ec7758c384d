"""The paper's training methods and ours, as keywords of `train`."""

import functools
import math
import shutil

import jax
import optax
from study import KEY

import oracle_adv as oa

OURS, SAME_SCHEDULE = "default", "random solver, our schedule"


@functools.cache
def _adamw(rate):
    return optax.adamw(rate, weight_decay=1e-5)


def recipes(problem):
    """Each method by name. The paper's budget is half the problem's, which is ours."""
    budget = problem.constraint.with_radius(problem.constraint.radius / 2)
    if problem.name == "darcy":
        budget = problem.constraint.with_radius(round(0.025 * problem.oracle.num_points**2))
        rate, batch, attacked = 1e-4, 24, functools.partial(oa.Attacked, steps=1)
        # 0.5% to 5% of the pixels.
        random, jitter = budget.with_radius(round(1.1 * float(budget.radius))), 9 / 11
    elif problem.name == "burgers":
        rate, batch, attacked = 2e-4, 32, functools.partial(oa.Attacked, jitter=0.25)
        random, jitter = budget, 0.25
    else:
        rate, batch = 5e-5, 1
        attacked = functools.partial(oa.Attacked, rule=oa.Add(0.45 * budget.radius))
        random, jitter = budget, 0.0
    objectives = {
        "L1": oa.ModelChange(),
        "L2": oa.FixedTarget(),
        "L3 Stop": oa.Discrepancy(stop_gradient=True),
        "L3 Full": oa.Discrepancy(),
    }
    if problem.name == "darcy":
        objectives["physics"] = oa.Residual(problem.oracle.physics_loss)
    sources = {name: (budget, attacked(objective)) for name, objective in objectives.items()}
    # L1 has no gradient at the clean input, so its first step only leaves it.
    sources["L1"] = budget, attacked(objectives["L1"], steps=max(2, sources["L1"][1].steps))
    sources["random clean"] = random, oa.RandomClean(jitter)
    sources["random solver"] = random, oa.RandomSolver(jitter)
    theirs = {"loss": oa.SquaredLoss(), "optimiser": _adamw(rate), "batch_size": batch}
    ours = {"constraint": problem.constraint, "batch_size": problem.batch_size}
    return {n: {"constraint": c, "source": s, **theirs} for n, (c, s) in sources.items()} | {
        "clean, our schedule": {"batch_size": problem.batch_size},
        # Our optimiser, loss and replay, with budgets from 60% to 100% of ours.
        SAME_SCHEDULE: ours | _random_like_ours(problem),
        OURS: ours,
    }


def _random_like_ours(problem):
    radius = 0.8 * float(problem.constraint.radius)
    constraint = problem.constraint.with_radius(math.floor(radius) if radius > 1 else radius)
    return {"constraint": constraint, "source": oa.RandomSolver(0.25), "replay": 1}


def harden(study, problem, method, seed, evaluate=None):
    """The hardened model and its history, after `--seconds` of training from the base model."""
    name = f"{problem.name} {method} {study.args.seconds:g}s seed {seed}"
    case = study.base(problem), problem.oracle, study.inputs(problem)
    options = recipes(problem)[method] | {
        "attack_batch_size": 128 if problem.batch_size > 4 else 32
    }

    def fit():
        # One step first, so that compilation takes nothing from any method's time.
        oa.train(*case, key=KEY, max_seconds=1e-3, progress=False, **options)
        result = oa.train(
            *case,
            key=jax.random.key(seed),
            max_seconds=study.args.seconds,
            evaluate=evaluate,
            evaluate_every=2,
            directory=study.folder / "checkpoints" / name,
            progress=False,
            **options,
        )
        oa.save_model(path, result.model)
        return [vars(row) for row in result.history]

    path = study.folder / "models" / f"{name}.safetensors"
    history = study.result(name, fit, script="history")
    shutil.rmtree(study.folder / "checkpoints" / name, ignore_errors=True)
    return oa.load_model(path), history
