"""Hardening on few solves: the error against the solves spent, beside simpler ways to choose them.

    python benchmarks/few_solves.py [--rows burgers darcy reaction] [--solves 128 256 512 1024]
                                    [--seeds 1 2 3] [--methods ...] [--runs runs]

Every method runs `train(max_solves=...)` on a black-box solver, from the same model and 256 stored
pairs. Only the choice of inputs differs, so all are trained alike. The models are judged by
`attack` with the solver's exact gradients, on inputs that no method saw. They come from
`oracle-adv run <problem> --out runs/<problem>`. Each result is saved as it finishes and is not
computed again, so an interrupted run can go on.
"""

import functools
import itertools
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from guided import load_model, reaction_problem, saved
from matching import plot_curves, solves_to_match
from matplotlib.figure import Figure
from timing import print_header, print_row

import oracle_adv as oa
from oracle_adv.learning.proposing import Proposer
from oracle_adv.learning.rival import new_rival, taught
from oracle_adv.learning.runs import predictions_of
from oracle_adv.oracles.wrappers import WithoutDerivatives

PROBLEMS = {"burgers": oa.burgers_problem, "darcy": oa.darcy_problem, "reaction": reaction_problem}
BASELINES = ("fresh", "smooth", "white", "committee")
METHODS = ("propose", *BASELINES, "exact")
STORED = 256
POOL = 16  # The committee's candidates for each solve.


class Chooser(Proposer):
    """Takes the place of `train`'s own choice of inputs."""

    def __init__(self, problem, method, regions, units):
        super().__init__(regions, units)
        self.problem, self.method = problem, method

    def propose(self, model, runs, *, count, key):
        return np.asarray(getattr(self, self.method)(model, runs, count, key))

    def fresh(self, model, runs, count, key):
        return self.problem.sample(key, count)

    def smooth(self, model, runs, count, key):
        return self._noisy(count, key, lambda region, key: region.random_direction(key))

    def white(self, model, runs, count, key):
        return self._noisy(
            count, key, lambda region, key: jax.random.normal(key, region.unit.shape)
        )

    def committee(self, model, runs, count, key):
        """As in AL4PDE: the inputs of a pool on which two models disagree most.

        The pool has smooth changes as well as fresh samples, which alone would be far weaker.
        """
        keys = jax.random.split(key, 4)
        is_new = self.rival is None
        network = new_rival(runs, keys[0]) if is_new else self.rival
        self.rival = taught(
            network, runs.inputs, runs.outputs, self.units, is_new=is_new, key=keys[1]
        )
        half = POOL * count // 2
        pool = np.concatenate(
            [self.fresh(model, runs, half, keys[2]), self.smooth(model, runs, half, keys[3])]
        )
        ours, theirs = (predictions_of(each, pool, chunk_size=None) for each in (model, self.rival))
        gaps = np.linalg.norm((ours - theirs).reshape(len(pool), -1), axis=1)
        return pool[np.argsort(-gaps)[:count]]

    def exact(self, model, runs, count, key):
        """The limit: an attack with the true gradients, whose own solves are not counted."""
        oracle, constraint = self.problem.oracle, self.problem.constraint
        xs = self._clean(count, key)
        return oa.attack(
            model, oracle, xs, constraint, key=key, rule=oa.Adaptive(), steps=24
        ).inputs

    def _clean(self, count, key):
        return self.regions.xs[np.resize(jax.random.permutation(key, len(self.regions)), count)]

    def _noisy(self, count, key, direction):
        def change(x, key):
            region = oa.Region(self.problem.constraint, x, self.problem.constraint.radius)
            return region.input(region.boundary(direction(region, key)))

        return jax.jit(jax.vmap(change))(self._clean(count, key), jax.random.split(key, count))


def harden(problem, model, method, solves, seed):
    data_key, train_key = jax.random.split(jax.random.key(1000 + seed))
    xs = problem.sample(data_key, STORED)
    chooser = Proposer if method == "propose" else functools.partial(Chooser, problem, method)
    with mock.patch("oracle_adv.training.rounds.Proposer", chooser):
        return oa.train(
            model,
            WithoutDerivatives(problem.oracle),
            xs,
            problem.constraint,
            key=train_key,
            outputs=oa.label(problem.oracle, xs).labels,
            max_solves=solves,
        ).model


def errors_of(problem, model, seed, attacked):
    """The mean relative errors: on clean inputs, on shifted ones, and under the exact attack."""
    key = jax.random.key(2000 + seed)
    xs, oracle = problem.sample(key, 64), problem.oracle
    result = oa.attack(model, oracle, xs[:attacked], problem.constraint, key=key)
    assert result.ok.all()
    if "broad" in problem.suites:
        shifted = jnp.concatenate(list(problem.suite("broad", 4).values()))
    else:  # The training inputs, half as large again.
        shifted = 1.5 * xs
    return {
        "clean": float(oa.generalisation_error(model, oracle, xs).relative.mean()),
        "shifted": float(oa.generalisation_error(model, oracle, shifted).relative.mean()),
        "attacked": float(jnp.mean(result.error / result.target_norm)),
    }


def main(
    rows: tuple[str, ...] = tuple(PROBLEMS),
    solves: tuple[int, ...] = (128, 256, 512, 1024),
    seeds: tuple[int, ...] = (1, 2, 3),
    methods: tuple[str, ...] = METHODS,
    attacked: int = 16,
    runs: Path = Path("runs"),
    out: Path = Path("runs/few_solves"),
    only_saved: bool = False,
):
    """Prints a table, and draws the curves.

    Args:
        rows: Which problems to run.
        solves: The values of `max_solves`.
        seeds: They draw the stored pairs and the inputs to judge on. Seed 0 is the one to tune on.
        methods: Which ways to choose the inputs.
        attacked: How many inputs the exact attack judges each model on.
        runs: The folder of the trained models.
        out: Where the results and the picture go.
        only_saved: Report the results that exist, and compute no others.
    """

    def measure(name, method, count, seed):
        problem = PROBLEMS[name]()
        model = load_model(problem, "base", runs)
        if count:
            model = harden(problem, model, method, count, seed)
        return errors_of(problem, model, seed, attacked)

    figure = Figure(figsize=(4 * len(rows), 3.2), layout="constrained")
    for name, axes in zip(rows, figure.subplots(1, len(rows), squeeze=False)[0], strict=True):
        print_header(name, "Solves", "Seeds", "Clean", "Shifted", "Attacked", "CPU seconds")
        curves = {}
        for method, count in [("base", 0), *itertools.product(methods, solves)]:
            paths = {seed: out / f"{name}-seed{seed}" / f"{method}-{count}.json" for seed in seeds}
            results = [
                saved(path, functools.partial(measure, name, method, count, seed))
                for seed, path in paths.items()
                if path.exists() or not only_saved
            ]
            if not results:
                continue
            kinds = ("clean", "shifted", "attacked")
            means = [np.mean([result["curve"][kind] for result in results]) for kind in kinds]
            seconds = round(np.mean([result["cpu_seconds"] for result in results]))
            print_row(method, count, len(results), *(f"{mean:.2%}" for mean in means), seconds)
            curves.setdefault(method, {})[count] = 100 * means[-1]
        print(f"\n{solves_to_match(curves, BASELINES)}")
        plot_curves(axes, curves, title=name, ylabel="Attacked error, %")
    figure.savefig(out / "fields.png", dpi=120)


if __name__ == "__main__":
    tyro.cli(main)
