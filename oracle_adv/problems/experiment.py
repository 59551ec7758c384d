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

from ..auditing.abstract import FILES as AUDIT_FILES
from ..auditing.driver import audit
from ..auditing.result import Audit
from ..auditing.rollout_result import RolloutAudit
from ..execution.devices import Devices
from ..models.saving import save_model
from ..report.figures import Figures, count_failed
from ..report.plotting import as_png
from ..report.rollout_pictures import worst_figure
from ..report.worst import worst_cases_figure
from ..storage.atomic import write_atomically, write_json
from ..storage.folders import Results, claim_results
from ..training.checkpoint import resume_or_replace
from ..training.history import TrainResult
from ..training.loop import train
from .problem import Problem

# In version 1, `attacked_relative_error` was over the norm of the attacked input's target. In
# version 2 it is the audit's figure, which is over that of the clean input's, and the attacked
# inputs are those that the screening found most promising.
FORMAT_VERSION = 2
FILES = (
    "base.safetensors",
    "hardened.safetensors",
    "worst_case.png",
    *AUDIT_FILES,
    "results.json",
)

_CHECKPOINTS = ".run-checkpoints"
_SUITE_SAMPLES = 8  # The most inputs in each set of a suite other than `validation`.


def run_experiment(
    problem: Problem,
    out: str | os.PathLike,
    *,
    seed: int = 0,
    overwrite: bool = False,
    devices: Devices = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Trains a model on a benchmark, hardens it and audits both, as `oracle-adv run` does.

    A run that was interrupted resumes from the checkpoints in its folder.

    Args:
        problem: The benchmark, such as `burgers_problem()`.
        out: The folder for both models, the figures and the audit.
        seed: The seed of the data, the weights and the attacks. The default is 0.
        overwrite: Whether to replace an earlier run in that folder, whose files then stay until
            this run has ended. By default an earlier run is an error.
        devices: The devices to share the work between, such as `jax.devices()`. By default it uses
            one.
        progress: Whether to show progress bars on a terminal. It does by default.

    Returns:
        The figures that it saves as `results.json`, with the entries `"base"` and `"hardened"`.
    """
    with claim_results(Path(out), FILES, overwrite) as files:
        experiment = run_and_audit(problem, files, seed=seed, devices=devices, progress=progress)
        return experiment.save(files)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """An experiment that has run, but is not yet saved.

    Attributes:
        trained: The base model's run and the hardened one's.
        report: The audit of both.
        results: The figures of `results.json`, but for the time.
        start: When it began, by `time.perf_counter`.
    """

    trained: dict[str, TrainResult]
    report: Audit | RolloutAudit
    results: dict[str, Any]
    start: float

    def save(self, files: Results) -> dict[str, Any]:
        """Writes all the files, deletes the checkpoints, and returns what `results.json` holds."""
        with files.writing() as staged:
            _save_models_and_audit(staged, self.trained, self.report)
            results = self.results | {"seconds": time.perf_counter() - self.start}
            write_json(staged / "results.json", results)
        shutil.rmtree(files.folder / _CHECKPOINTS)
        return results


def run_and_audit(
    problem: Problem, files: Results, *, seed: int, devices: Devices, progress: bool
) -> Experiment:
    """Trains, hardens and audits, with checkpoints in the folder that `FILES` are claimed in."""
    start = time.perf_counter()
    checkpoints = files.folder / _CHECKPOINTS
    key = jax.random.key(seed)
    # `train_base` splits the same key, and takes some of those that are left out here.
    train_key, test_key, shifted_key, attack_key, *_, hardening_key = jax.random.split(key, 10)
    train_inputs = problem.sample(train_key, problem.num_train)
    test_inputs = problem.sample(test_key, problem.num_test)

    def train_both() -> dict[str, TrainResult]:
        base = problem.train_base(
            train_inputs,
            key=key,
            directory=checkpoints / "base",
            devices=devices,
            progress="Training" if progress else False,
        )
        hardened = train(
            base.model,
            problem.oracle,
            train_inputs,
            problem.constraint,
            key=hardening_key,
            epochs=problem.hardening_epochs,
            horizon=problem.horizon,
            batch_size=problem.batch_size,
            directory=checkpoints / "hardened",
            devices=devices,
            progress="Hardening" if progress else False,
        )
        return {"base": base, "hardened": hardened}

    trained = resume_or_replace(train_both, checkpoints, files.overwrite)
    report = audit(
        trained,
        problem.oracle,
        test_inputs,
        problem.constraint,
        horizon=problem.horizon,
        key=attack_key,
        suites=_suites(problem, shifted_key),
        samples=problem.num_attacked,
        devices=devices,
        progress=progress,
    )
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "oracle_adv": importlib.metadata.version("oracle-adv"),
        "problem": problem.name,
        "input_shape": list(train_inputs.shape[1:]),
        "num_train": problem.num_train,
        "seed": seed,
    }
    for name, figures in report.figures["models"].items():
        history = [dataclasses.asdict(epoch) for epoch in trained[name].history]
        headline = headline_figures if problem.horizon is None else _rollout_headline
        results[name] = headline(figures) | {"history": history}
    return Experiment(trained=trained, report=report, results=results, start=start)


def headline_figures(figures: Figures) -> Figures:
    """One model's entry in `results.json`, picked from its entry in `audit.json`."""
    shifted = figures["suites"].get("validation", {"relative_l2": None, "sets": {}})
    return {
        "clean_relative_error": figures["relative_l2"]["clean"]["mean"],
        "shifted_relative_error": shifted["relative_l2"],
        "shifted_sets": {name: errors["relative_l2"] for name, errors in shifted["sets"].items()},
        "attacked_relative_error": figures["relative_l2"]["attacked"]["mean"],
        "attacked_mse": figures["attacked"]["mse"],
        "num_failed": count_failed(figures),
    }


def _rollout_headline(figures: Figures) -> Figures:
    """The same for a problem with a horizon."""
    starts = {kind: figures[kind] for kind in ("clean", "random", "attacked")}
    return {
        "one_step_error": figures["clean"]["median_error"][0],
        "valid_steps": {kind: found["median_valid_steps"] for kind, found in starts.items()},
        "blow_ups": {kind: found["blow_ups"] for kind, found in starts.items()},
        "num_failed": sum(found["failed_solves"] for found in starts.values()),
    }


def _suites(problem: Problem, key: PRNGKeyArray) -> dict[str, dict[str, Array]]:
    """The inputs of every suite that has any sets."""
    suites = {
        "validation": {
            name: problem.sample(key, problem.num_test, name) for name in problem.shifted
        }
    }
    for name in problem.suites:
        suites[name] = problem.suite(name, min(_SUITE_SAMPLES, problem.num_test))
    return {name: sets for name, sets in suites.items() if sets}


def _save_models_and_audit(
    out: Path, trained: dict[str, TrainResult], report: Audit | RolloutAudit
) -> None:
    for name, result in trained.items():
        save_model(out / f"{name}.safetensors", result.model)
    report.write_files(out)
    if isinstance(report, RolloutAudit):
        figure = worst_figure(report.models)
    else:
        figure = worst_cases_figure(report.models, report.subject, count=1)
    write_atomically(out / "worst_case.png", as_png(figure))
