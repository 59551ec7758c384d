"""The error found against the solves spent, for a solver with no adjoint.

    python benchmarks/guided.py [--rows burgers darcy ...] [--runs runs] [--out runs/guided]

The built-in problems need their models, from `oracle-adv run <problem> --out runs/<problem>`. For
fields, an entry is a share of the rise in squared error that `attack` finds with exact gradients.
Each result is saved as it finishes and is not computed again, so an interrupted run can go on.
"""

import dataclasses
import json
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from matplotlib.figure import Figure
from timing import print_header, print_row

import oracle_adv as oa
from oracle_adv.oracles.wrappers import WithoutDerivatives


class FitzHughNagumo(oa.AbstractSpectralPDE):
    """u_t = D_u lap u + u - u^3 - 0.005 - v, and v_t = D_v lap v + u - v"""

    num_dims = 2
    num_species = 2

    def linear(self, grid):
        return jnp.stack([-1e-3 * grid.k_squared, -5e-3 * grid.k_squared])

    def nonlinear(self, u_hat, grid):
        u, v = grid.to_physical(u_hat)
        return grid.to_spectral(jnp.stack([u - u**3 - 0.005 - v, u - v]))


def reaction_problem():
    def sampler(key):
        def species(key):
            field = oa.random_field(key, (32, 32), oa.GaussianSpectrum(0.12))
            return oa.rescale(field, -0.5, 0.5)

        return jax.vmap(species)(jax.random.split(key))

    def make_model(key, data):
        model = oa.FNO(2, modes=8, width=16, depth=3, in_channels=2, out_channels=2, key=key)
        return oa.normalised(model, data.model_inputs, data.labels)

    return oa.Problem(
        name="reaction",
        oracle=FitzHughNagumo(32, length=2.0, time=2.0),
        sampler=sampler,
        shifted={},
        make_model=make_model,
        constraint=oa.LpBall(0.02, rms=True),
        num_train=128,
        num_test=0,
        num_attacked=0,
        base_epochs=60,
        hardening_epochs=0,
    )


@dataclasses.dataclass(frozen=True)
class Row:
    """A model, with the number of its inputs and the solves for each at which to compare."""

    problem: Callable[[], oa.Problem]
    model: str
    inputs: int
    marks: tuple[int, ...]
    is_opaque: bool = False  # Whether the attack gets only a function, which it cannot train.


ROWS = {
    "burgers": Row(oa.burgers_problem, "base", 32, (10, 16)),
    "burgers-opaque": Row(oa.burgers_problem, "base", 16, (10,), is_opaque=True),
    "burgers-hardened": Row(oa.burgers_problem, "hardened", 8, (48, 500)),
    "reaction": Row(reaction_problem, "base", 8, (16, 64)),
    "navier-stokes": Row(oa.navier_stokes_problem, "base", 8, (16, 64)),
    "darcy": Row(oa.darcy_problem, "base", 8, (24, 200)),
}


def saved(path, compute):
    """The result in a JSON file, which is computed first if the file is missing."""
    if not path.exists():
        start = time.process_time()
        result = {"curve": compute(), "cpu_seconds": time.process_time() - start}
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(result))
        partial.replace(path)
    return json.loads(path.read_text())


def load_model(problem, name, runs):
    path = runs / problem.name / f"{name}.safetensors"
    if problem.name == "reaction" and not path.exists():
        key = jax.random.key(0)
        trained = problem.train_base(problem.sample(key, problem.num_train), key=key)
        path.parent.mkdir(parents=True, exist_ok=True)
        oa.save_model(path, trained.model)
    return oa.load_model(path)


def rises(errors):
    """The mean rise of the squared error at the best point so far. Column 0 is the clean input."""
    squares = np.fmax.accumulate(np.asarray(errors, float) ** 2, axis=1)
    return np.mean(squares - squares[:, :1], axis=0).tolist()


def compare(row, runs, out, seed):
    """Each method's result. Its curve holds the rise for some numbers of solves."""
    problem, key, most = row.problem(), jax.random.key(seed), row.marks[-1]
    model, xs = load_model(problem, row.model, runs), problem.sample(key, row.inputs)
    oracle, constraint = problem.oracle, problem.constraint
    black_box = WithoutDerivatives(oracle)

    def rise_of(result):
        assert result.ok.all()
        return 2 * float(result.loss_increase.mean())

    def exact():
        return {50: rise_of(oa.attack(model, oracle, xs, constraint, key=key))}

    def guided():
        given = (lambda x: model(x)) if row.is_opaque else model
        result = oa.guided_attack(
            given, black_box, xs, constraint, key=key, max_solves=most, history=True
        )
        assert result.ok.all()
        return dict(enumerate(rises(result.history.error), start=1))

    def differences():
        return {
            mark: rise_of(oa.attack(model, black_box, xs, constraint, key=key, max_solves=mark))
            for mark in row.marks
        }

    def random():
        @jax.jit
        @jax.vmap
        def error_at(x, key, share):
            region = oa.Region(constraint, x, share * constraint.radius)
            changed = region.input(region.boundary(region.random_direction(key)))
            return oa.ErrorOperator(model, oracle)(changed).error

        keys = jax.random.split(key, (most, row.inputs))
        errors = [error_at(xs, keys[i], np.full(len(xs), i > 0, xs.dtype)) for i in range(most)]
        return dict(enumerate(rises(np.transpose(errors)), start=1))

    methods = {"exact": exact, "guided": guided, "differences": differences, "random": random}
    return {name: saved(out / f"{name}.json", method) for name, method in methods.items()}


def main(
    rows: tuple[str, ...] = tuple(ROWS),
    runs: Path = Path("runs"),
    out: Path = Path("runs/guided"),
    seed: int = 2027,
    max_solves: int | None = None,
):
    """Prints a table, and draws the curves.

    Args:
        rows: Which models to attack.
        runs: The folder of the trained models.
        out: Where the results and the picture go.
        seed: Draws the inputs.
        max_solves: Shortens the rows that have more solves for each input.
    """
    figure = Figure(figsize=(3.2 * len(rows), 3), layout="constrained")
    columns = ("Model", "Inputs", "Solves", "Guided", "Finite differences", "Random", "CPU seconds")
    print_header(*columns)
    for name, axes in zip(rows, figure.subplots(1, len(rows), squeeze=False)[0], strict=True):
        marks = sorted({min(mark, max_solves or mark) for mark in ROWS[name].marks})
        row = dataclasses.replace(ROWS[name], marks=tuple(marks))
        results = compare(row, runs, out / f"{name}-{marks[-1]}-seed{seed}", seed)
        (exact,) = results.pop("exact")["curve"].values()
        for mark in marks:
            shares = [f"{result['curve'][str(mark)] / exact:.0%}" for result in results.values()]
            seconds = round(results["guided"]["cpu_seconds"]) if mark == marks[-1] else ""
            print_row(name, row.inputs, mark, *shares, seconds)
        for method, result in results.items():
            solves, found = np.array(list(result["curve"].items()), float).T
            axes.semilogx(solves, found / exact, "o" if len(solves) < 3 else "-", label=method)
        axes.set(title=name, xlabel="Solves for each input", ylabel="Share of the exact rise")
    figure.axes[0].legend()
    figure.savefig(out / "fields.png", dpi=150)


if __name__ == "__main__":
    tyro.cli(main)
