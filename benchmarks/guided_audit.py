"""The audit's verdicts and solves for a solver with no adjoint.

    python benchmarks/guided_audit.py [--rows burgers darcy ...] [--runs runs] [--seed 0]

Each model is audited as a black box at two limits. At two thirds of its true worst error it must
not pass, and at four times that error it should. The true worst error is the largest that an audit
with exact gradients finds, or for trees the largest at 2**18 random points. Random changes get as
many solves as the whole audit took. The models are those of `benchmarks/guided.py`.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from guided import load_model, reaction_problem, saved
from sklearn.ensemble import GradientBoostingRegressor
from timing import print_header, print_row

import oracle_adv as oa
from oracle_adv.learning.regions import random_point
from oracle_adv.oracles.wrappers import WithoutDerivatives

LIMITS = {"true / 1.5": 1 / 1.5, "4 x true": 4.0}


@dataclasses.dataclass(frozen=True)
class Row:
    """A model of a problem, or boosted trees if there is no problem."""

    problem: Callable[[], oa.Problem] | None
    model: str
    inputs: int
    directions: int | None = None  # Those of a `DataBall`, in place of the problem's constraint.


ROWS = {
    "burgers": Row(oa.burgers_problem, "base", 32),
    "burgers-hardened": Row(oa.burgers_problem, "hardened", 8),
    "burgers-hardened-data": Row(oa.burgers_problem, "hardened", 32, directions=16),
    "reaction": Row(reaction_problem, "base", 8),
    "darcy": Row(oa.darcy_problem, "base", 8),
    "darcy-hardened": Row(oa.darcy_problem, "hardened", 8),
    "navier-stokes": Row(oa.navier_stokes_problem, "base", 8),
    "navier-stokes-hardened": Row(oa.navier_stokes_problem, "hardened", 8),
    "trees": Row(None, "trees", 8),
}


def friedman(x):
    """Friedman's test function for regression, of which three more inputs have no effect."""
    return 10 * jnp.sin(jnp.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]


def make_case(row, runs, key):
    """The model, the oracle, the inputs and the constraint."""
    if row.problem is None:
        box = oa.Box(np.zeros(8), np.ones(8))
        inputs = np.asarray(box.sample(key, 1000 + row.inputs))
        xs, seen = inputs[: row.inputs], inputs[row.inputs :]
        trees = GradientBoostingRegressor(random_state=0).fit(seen, jax.vmap(friedman)(seen))
        return oa.ExternalModel(trees.predict, batched=True), oa.FunctionOracle(friedman), xs, box
    problem = row.problem()
    xs = problem.sample(key, row.inputs)
    constraint = problem.constraint
    if row.directions is not None:
        constraint = oa.DataBall(xs, directions=row.directions)
    return load_model(problem, row.model, runs), problem.oracle, xs, constraint


def compare(row, runs, out, seed):
    """The true worst error, and for each limit what the audit and random changes found."""
    key = jax.random.key(seed)
    model, oracle, xs, constraint = make_case(row, runs, key)
    options = {"key": key, "measure": "absolute", "progress": False}

    def random_search(solves):
        @jax.jit
        @jax.vmap
        def error_at(x, key):
            region = oa.Region(constraint, x, constraint.radius)
            residual = oa.ErrorOperator(model, oracle)(
                region.input(random_point(region, key))
            ).residual
            channels = residual.reshape(len(residual) if residual.ndim == 3 else 1, -1)
            return jnp.sqrt(jnp.mean(channels**2, axis=1)).max()

        copies = 1 if solves < 2**16 else 2**10
        batch = jnp.concatenate([xs] * copies)
        keys = jax.random.split(key, (solves // len(batch), len(batch)))
        return max(float(error_at(batch, each).max()) for each in keys)

    def true_error():
        if row.problem is None:
            return random_search(2**18)
        return oa.audit(model, oracle, xs, constraint, check=False, **options).worst_error

    def audit(max_error):
        black_box = WithoutDerivatives(oracle)
        report = oa.audit(model, black_box, xs, constraint, max_error=max_error, **options)
        found = report.models["model"]
        return {
            "verdict": report.verdict,
            "solves": report.num_solves,
            "found": float(found.worst.scores.error.max()),
            "random": random_search(report.num_solves),
            "by_round": np.fmax.accumulate(found.attack.history.objective, 1).max(0).tolist(),
        }

    true = saved(out / "true.json", true_error)["curve"]
    return true, {
        name: saved(out / f"limit-{factor:.2f}.json", lambda factor=factor: audit(factor * true))
        for name, factor in LIMITS.items()
    }


def main(
    rows: tuple[str, ...] = tuple(ROWS),
    runs: Path = Path("runs"),
    out: Path = Path("runs/guided-audit"),
    seed: int = 8128,
):
    """Prints a table. Errors in it are shares of the true worst error.

    Args:
        rows: Which models to audit.
        runs: The folder of the trained models.
        out: Where each result is saved as it finishes.
        seed: Draws the inputs.
    """
    print_header("Model", "Inputs", "Limit", "Verdict", "Solves", "Found", "Random", "CPU seconds")
    for name in rows:
        true, results = compare(ROWS[name], runs, out / f"{name}-seed{seed}", seed)
        for limit, result in results.items():
            audit = result["curve"]
            shares = [f"{audit[method] / true:.0%}" for method in ("found", "random")]
            cells = (limit, audit["verdict"], audit["solves"], *shares)
            print_row(name, ROWS[name].inputs, *cells, round(result["cpu_seconds"]))


if __name__ == "__main__":
    tyro.cli(main)
