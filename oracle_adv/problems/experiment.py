"""The main job: train a model on a problem, harden it, and audit both."""

import dataclasses
import importlib.metadata
import os
import shutil
import time
from pathlib import Path
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from ..attacks.result import AttackResult
from ..auditing import result
from ..auditing.driver import audit
from ..core import trees
from ..core.norms import relative
from ..core.status import valid_mean
from ..execution.devices import Devices
from ..models.saving import save_model
from ..report.cases import plot_worst_cases
from ..report.page import as_png
from ..storage.atomic import claim_folder, write_atomically, write_json
from ..training.checkpoint import resume_or_replace
from ..training.history import TrainResult
from ..training.loop import train
from .problem import Problem

FORMAT_VERSION = 1
FILES = (
    "base.safetensors",
    "hardened.safetensors",
    "worst_case.png",
    *result.FILES,
    "results.json",
)


def run_experiment(
    problem: Problem,
    out: str | os.PathLike,
    *,
    seed: int = 0,
    overwrite: bool = False,
    devices: Devices = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Runs what `oracle-adv run` does, and returns the figures that it saves as `results.json`.

    A run that was interrupted resumes from the checkpoints in its folder.

    Args:
        problem: Such as `burgers_problem()`.
        out: The folder for both models, the figures and the audit.
        seed: For the data, the weights and the attacks.
        overwrite: Whether to replace an earlier run in that folder. Its files stay until this
            run has ended.
        devices: To share the work between, such as `jax.devices()`.
        progress: Whether to show progress bars.
    """
    return run_and_audit(problem, Path(out), seed, overwrite, devices, progress)[0]


def run_and_audit(
    problem: Problem, out: Path, seed: int, overwrite: bool, devices: Devices, progress: bool
) -> tuple[dict[str, Any], result.Audit]:
    """The same, with the audit."""
    start, checkpoints = time.perf_counter(), out / ".run-checkpoints"
    claim_folder(out, FILES, overwrite)
    key = jax.random.key(seed)
    train_key, test_key, shifted_key, attack_key, *_, hardening_key = jax.random.split(key, 10)
    xs, test = (
        problem.sample(train_key, problem.num_train),
        problem.sample(test_key, problem.num_test),
    )
    options = lambda name, title: {
        "directory": checkpoints / name,
        "devices": devices,
        "progress": progress and title,
    }

    def fit() -> dict[str, TrainResult]:
        base = problem.train_base(xs, key=key, **options("base", "Training"))
        hardened = train(
            *(base.model, problem.oracle, xs, problem.constraint),
            key=hardening_key,
            epochs=problem.hardening_epochs,
            batch_size=problem.batch_size,
            **options("hardened", "Hardening"),
        )
        return {"base": base, "hardened": hardened}

    trained = resume_or_replace(fit, checkpoints, overwrite)
    report = audit(
        *(trained, problem.oracle, test, problem.constraint),
        key=attack_key,
        suites=_suites(problem, shifted_key),
        samples=problem.num_attacked,
        devices=devices,
        progress=progress,
    )
    (out / "results.json").unlink(missing_ok=True)  # It comes last, and so marks a whole run.
    for name, outcome in trained.items():
        save_model(out / f"{name}.safetensors", outcome.model)
    report.save(out, overwrite=True)
    attacks = {name: found.attack for name, found in report.models.items()}
    picture = plot_worst_cases(
        trees.take(report.inputs, report.attacked), attacks, indices=report.attacked
    )
    write_atomically(out / "worst_case.png", as_png(picture))
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "oracle_adv": importlib.metadata.version("oracle-adv"),
        "problem": problem.name,
        "input_shape": list(xs.shape[1:]),
        "num_train": problem.num_train,
        "seed": seed,
    }
    for name, figures in report.figures["models"].items():
        history = list(map(dataclasses.asdict, trained[name].history))
        results[name] = _headline(figures, attacks[name]) | {"history": history}
    results["seconds"] = time.perf_counter() - start
    write_json(out / "results.json", results)
    shutil.rmtree(checkpoints)
    return results, report


def _suites(problem: Problem, key: PRNGKeyArray) -> dict[str, dict[str, Array]]:
    shifted = {name: problem.sample(key, problem.num_test, name) for name in problem.shifted}
    suites = {name: problem.suite(name, min(8, problem.num_test)) for name in problem.suites}
    return {name: sets for name, sets in ({"validation": shifted} | suites).items() if sets}


def _headline(figures: dict[str, Any], attack: AttackResult) -> dict[str, Any]:
    shifted = figures["suites"].get("validation", {"mean": None, "sets": {}})
    parts = [figures["clean"], figures["attacked"], *figures["suites"].values()]
    return {
        "clean_relative_error": figures["clean"]["mean"],
        "shifted_relative_error": shifted["mean"],
        "shifted_sets": {name: row["mean"] for name, row in shifted["sets"].items()},
        "attacked_relative_error": valid_mean(
            relative(attack.error, attack.target_norm), attack.status
        ),
        "attacked_mse": figures["attacked"]["mse"],
        "num_failed": sum(part["failed"] for part in parts),
    }
