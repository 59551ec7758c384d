"""What the scripts share: their options, base models, resumable results, tables and figures."""

import argparse
import dataclasses
import functools
import json
import time
from pathlib import Path

import jax
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

import oracle_adv as oa

KEY = jax.random.key(0)
HELD_OUT = jax.random.key(2510)
_COLOURS = [*colormaps["tab20"].colors[::2], *colormaps["tab20"].colors[1::2]]


class Study:
    """One script's run. Each result is kept in a file of its own, so a rerun does what is left."""

    def __init__(self, script, description, problems, **options):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument(
            "--size",
            choices=["reduced", "paper", "trial"],
            default="reduced",
            help="`trial` is a toy that only shows that the script runs",
        )
        parser.add_argument("--out", type=Path, default=Path("runs/paper"))
        parser.add_argument("--problems", nargs="+", choices=problems, default=problems)
        for name, default in options.items():
            many = isinstance(default, list)
            kind = type(default[0] if many else default)
            parser.add_argument(
                f"--{name}", type=kind, nargs="+" if many else None, default=default
            )
        self.args, self.script = parser.parse_args(), script
        self.trial, self.folder = self.args.size == "trial", self.args.out / self.args.size
        self.tables, self.seconds = {}, 0.0

    def count(self, number):
        """A number of samples or steps, which a trial cuts short."""
        return min(number, 3) if self.trial else number

    @functools.cache  # noqa: B019
    def problem(self, name):
        """A benchmark, or Burgers at viscosity 0.01 with an FNO (`viscous`) or a `deeponet`."""
        make = {"darcy": oa.darcy_problem, "navier-stokes": oa.navier_stokes_problem}
        problem = make.get(name, oa.burgers_problem)("reduced" if self.trial else self.args.size)
        changes = {"name": name}
        if name in ("viscous", "deeponet"):
            changes["oracle"] = oa.Burgers(problem.oracle.num_points, viscosity=1e-2)
        if name == "deeponet":

            def network(key, data):
                return oa.DeepONet(data.labels.shape[1:], key=key)

            def wrap(key, data):
                return oa.normalised(network(key, data), data.model_inputs, data.labels)

            changes |= {"make_model": wrap, "base_epochs": 300, "learning_rate": 1e-3}
        if name == "burgers" and self.args.size == "paper":
            changes["base_epochs"] = 5  # Which gives about the paper's test error, 0.018.
        if self.trial:
            changes |= _toy(problem)
        return dataclasses.replace(problem, **changes)

    def inputs(self, problem):
        """The training inputs."""
        return problem.sample(jax.random.split(KEY)[0], problem.num_train)

    def held_out(self, problem, count):
        return problem.sample(HELD_OUT, self.count(count))

    def model(self, name, fit):
        """The model that `fit(directory)` trains, which is trained only once."""
        path = self.folder / "models" / f"{name}.safetensors"
        if not path.exists():
            oa.save_model(path, fit(path.with_suffix("")).model)
        return oa.load_model(path)

    def base(self, problem):
        def fit(to):
            return problem.train_base(self.inputs(problem), key=KEY, directory=to)

        return self.model(f"{problem.name} base", fit)

    def result(self, name, compute, script=None):
        """What `compute()` returns, as JSON gives it back. It is computed only once."""
        path = self.folder / "results" / f"{script or self.script} {name}.json"
        if not path.exists():
            start = time.perf_counter()
            record = {"value": compute(), "seconds": time.perf_counter() - start}
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".partial")
            draft.write_text(json.dumps(record, default=lambda a: np.asarray(a).tolist()))
            draft.replace(path)
        record = json.loads(path.read_text())
        self.seconds += record["seconds"]
        return record["value"]

    def table(self, title, rows):
        """Prints `{row: {column: value}}` as Markdown, and keeps it for the JSON."""
        self.tables[title] = rows
        columns = list({column: None for row in rows.values() for column in row})

        def show(value):
            return f"{value:.3g}" if isinstance(value, float) else str(value)

        print(f"\n{title}\n\n| | {' | '.join(map(str, columns))} |\n|{'---|' * (len(columns) + 1)}")
        for name, row in rows.items():
            print(f"| {name} | {' | '.join(show(row.get(c, '')) for c in columns)} |", flush=True)

    def finish(self, panels):
        """Writes the tables, and a figure of `{(title, x, y, scales): {name: (xs, ys)}}`."""
        width = min(len(panels), 4)
        height = -(-len(panels) // width)
        figure = Figure(figsize=(4 * width + 2.4, 3.2 * height), layout="constrained")
        colours, handles = {}, {}
        for index, ((title, x, y, scales), curves) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(height, width, index)
            for name, (xs, ys) in curves.items():
                colour = colours.setdefault(name, _COLOURS[len(colours) % len(_COLOURS)])
                marks = {"marker": ".", "ls": "none"} if scales == "scatter" else {}
                (handles[name],) = axes.plot(xs, ys, color=colour, **marks)
            axes.set(title=title, xlabel=x, ylabel=y)
            if scales != "linear":
                axes.set_yscale("log", nonpositive="mask")
            if scales in ("log-log", "scatter"):
                axes.set_xscale("log", base=2 if scales == "log-log" else 10)
                axes.set_xticks([], minor=True)
        figure.legend(handles.values(), handles.keys(), loc="outside right upper", fontsize=8)
        stem = self.folder / "-".join([self.script, *self.args.problems])
        figure.savefig(stem.with_suffix(".png"), dpi=110)
        record = {"size": self.args.size, "seconds": self.seconds, "tables": self.tables}
        stem.with_suffix(".json").write_text(json.dumps(record, indent=1))
        print(f"\nWrote {stem}.json and .png. The results took {self.seconds / 60:.1f} minutes.")


def _toy(problem):
    grid = problem.oracle.grid
    few = {name: dict(list(sets.items())[:2]) for name, sets in problem.suites.items()}
    changes = {"num_train": 8, "base_epochs": 2, "suites": few}
    if problem.name == "navier-stokes":
        return changes
    return changes | {"make_model": lambda key, _: oa.FNO(grid.num_dims, 4, 4, depth=1, key=key)}


def mean(values):
    """The mean as a float. A failed sample makes it NaN, so that none goes unseen."""
    return float(np.mean(np.asarray(values, float)))


def valid(result, values):
    """Per-sample figures of a result, which must have no failed sample."""
    if not result.ok.all():
        raise RuntimeError(f"Samples failed: {oa.Status.summarise(result.status)}.")
    return np.asarray(values, float)


def budgets(problem):
    """The paper's Table 4 on this grid, as {its budget: (our constraint, its add rule)}."""
    if problem.name == "darcy":
        share = (problem.oracle.num_points / 211) ** 2
        counts = {count: round(count * share) for count in (100, 250, 437, 875)}
        flips = problem.constraint.with_radius
        return {name: (flips(count), oa.Add(np.ceil(count / 20))) for name, count in counts.items()}
    flow = problem.name == "navier-stokes"
    radii, root, steps = (
        ((8, 16, 32, 64), 256, 32) if flow else ((0.125, 0.25, 0.5, 0.75, 1), 32, 10)
    )
    return {r: (oa.LpBall(r / root, rms=True), oa.Add(r / root / steps)) for r in radii}
