"""The main job: train a model on a problem, attack it, harden it, and attack it again."""

import dataclasses
import importlib.metadata
import io
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from rich.table import Table

from .. import trees
from ..attacks.driver import attack
from ..attacks.result import AttackResult
from ..files import write_atomically
from ..labels import describe_failures, label
from ..metrics.generalisation import generalisation_error
from ..models.saving import save_model
from ..norms import norm, relative
from ..problems.problem import Problem
from ..progress import progress_bar
from ..training.loop import train

FORMAT_VERSION = 1
FILES = ("base.safetensors", "hardened.safetensors", "results.json", "worst_case.png")


def run_experiment(
    problem: Problem,
    out: str | os.PathLike,
    *,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Runs what `oracle-adv run` does, and returns the figures that it saves as `results.json`.

    Args:
        problem: Such as `burgers_problem()`.
        out: The folder for both models, the figures and a picture of the worst case.
        seed: For the data, the weights and the attacks.
        overwrite: Whether to replace the results of an earlier run in that folder.
        progress: Whether to show progress bars.
    """
    start, out = time.perf_counter(), Path(out)
    _prepare(out, overwrite)
    keys = iter(jax.random.split(jax.random.key(seed), 6 + len(problem.shifted)))
    xs, test = (problem.sample(next(keys), n) for n in (problem.num_train, problem.num_test))
    shifted = {name: problem.sample(next(keys), problem.num_test, name) for name in problem.shifted}
    attack_key = next(keys)
    with progress_bar("Solving", 1, show=progress) as advance:
        data = label(problem.oracle, xs)
        advance(f"{problem.num_train} inputs")
    if not data.ok.all():
        raise RuntimeError(f"Making the data: {describe_failures(problem.oracle, xs, data.status)}")

    def fit_base(model: Callable):
        return train(
            *(model, None, data.model_inputs),
            outputs=data.labels,
            key=next(keys),
            epochs=problem.base_epochs,
            batch_size=problem.batch_size,
            learning_rate=problem.learning_rate,
            progress=progress and "Training",
        )

    def harden(model: Callable):
        return train(
            *(model, problem.oracle, xs, problem.constraint),
            key=next(keys),
            epochs=problem.hardening_epochs,
            batch_size=problem.batch_size,
            progress=progress and "Hardening",
        )

    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "oracle_adv": importlib.metadata.version("oracle-adv"),
        "problem": problem.name,
        "input_shape": list(xs.shape[1:]),
        "num_train": problem.num_train,
        "seed": seed,
    }
    model, attacks = problem.make_model(next(keys), data), {}
    for name, fit in (("base", fit_base), ("hardened", harden)):
        trained = fit(model)
        model = trained.model
        save_model(out / f"{name}.safetensors", model)
        figures, attacks[name] = _evaluate(problem, model, test, shifted, attack_key, progress)
        results[name] = figures | {"history": list(map(dataclasses.asdict, trained.history))}

    from .plots import plot_worst_cases  # Matplotlib is slow to import.

    picture = io.BytesIO()
    plot_worst_cases(test, attacks).savefig(picture, format="png", dpi=110, bbox_inches="tight")
    write_atomically(out / "worst_case.png", picture.getvalue())
    results["seconds"] = time.perf_counter() - start
    write_atomically(out / "results.json", json.dumps(results, indent=1, allow_nan=False).encode())
    return results


def _prepare(out: Path, overwrite: bool) -> None:
    """Fails now, and not after minutes of training, if the results cannot be written."""
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"{out} is a file, but the results need a folder.")
    if not overwrite and (old := [name for name in FILES if (out / name).exists()]):
        raise FileExistsError(
            f"{out} already holds {old[0]}. Choose another folder, or ask to overwrite it."
        )
    out.mkdir(parents=True, exist_ok=True)
    if not os.access(out, os.W_OK):
        raise PermissionError(f"{out} is not writable.")
    for name in FILES:  # So that an interrupted run never leaves a mix of two runs.
        (out / name).unlink(missing_ok=True)


def _evaluate(
    problem: Problem,
    model: Callable,
    test: Array,
    shifted: dict[str, Array],
    key: Array,
    progress: bool,
) -> tuple[dict[str, Any], AttackResult]:
    failed = 0

    def mean(values: Float[Array, " batch"], xs: Array, status: Int[Array, " batch"]) -> float:
        if np.all(status != 0):
            raise RuntimeError(f"Evaluating: {describe_failures(problem.oracle, xs, status)}")
        return float(np.mean(np.asarray(values), where=np.asarray(status) == 0))

    with progress_bar("Attacking", len(shifted) + 2, show=progress) as advance:
        errors = []
        for xs in (test, *shifted.values()):
            error = generalisation_error(model, problem.oracle, xs)
            errors.append(mean(error.relative, xs, error.status))
            failed += int(np.count_nonzero(error.status))
            advance("")
        xs = trees.take(test, slice(problem.num_attacked))
        result = attack(model, problem.oracle, xs, problem.constraint, key=key)
        advance("")
    attacked = relative(result.error, jax.vmap(norm)(result.labels))
    figures = {
        "clean_relative_error": errors[0],
        "shifted_relative_error": float(np.mean(errors[1:])) if shifted else None,
        "shifted_sets": dict(zip(shifted, errors[1:], strict=True)),
        "attacked_relative_error": mean(attacked, xs, result.status),
        "attacked_mse": mean(result.error**2 / result.labels[0].size, xs, result.status),
        "num_failed": failed + int(np.count_nonzero(result.status)),
    }
    return figures, result


def results_table(results: dict[str, Any]) -> Table:
    """The before-and-after table of an experiment."""
    base, hardened = results["base"], results["hardened"]
    table = Table(title=f"{results['problem']}: mean error on held-out inputs")
    table.add_column("")
    for heading in ("before", "after", "after / before"):
        table.add_column(heading, justify="right")

    def add(title: str, key: str, before: dict = base, after: dict = hardened) -> None:
        table.add_row(
            title, *(f"{v:.3g}" for v in (before[key], after[key], after[key] / before[key]))
        )

    add("clean, relative L2", "clean_relative_error")
    add("shifted, relative L2", "shifted_relative_error")
    for name in base["shifted_sets"]:
        add(f"  {name}", name, base["shifted_sets"], hardened["shifted_sets"])
    add("attacked, relative L2", "attacked_relative_error")
    add("attacked, MSE", "attacked_mse")
    table.add_row("failed samples, left out", str(base["num_failed"]), str(hardened["num_failed"]))
    return table
