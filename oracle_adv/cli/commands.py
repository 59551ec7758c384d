"""The commands. Each parses, calls the library and prints."""

import dataclasses
import shutil
import sys
from pathlib import Path
from typing import Literal

import jax
import numpy as np
from rich.console import Console

from ..auditing import driver as auditing
from ..auditing import result
from ..core import trees
from ..core.arguments import check_count, check_positive
from ..models.saving import save_model
from ..oracles.labels import describe_failures, label
from ..problems.experiment import run_and_audit
from ..problems.problem import Size
from ..report.wording import percent
from ..storage.atomic import claim_folder, write_json
from ..storage.pairs import write_arrays
from ..training import loop
from ..training.checkpoint import resume_or_replace
from .options import PROBLEMS, Budget, Data, Solver, devices_from, model_from, name_of, oracle_from

GATE_FAILED = 3


def _keys(seed: int) -> dict[str, jax.Array]:
    """Those of `run`, so that the audit's drawn inputs are never the training ones."""
    keys = jax.random.split(jax.random.key(seed), 5)
    return {"train": keys[0], "test": keys[1], "search": keys[3], "model": keys[4]}


def run(
    problem: Literal["burgers", "darcy", "navier-stokes"],
    /,
    out: Path,
    size: Size = "reduced",
    seed: int = 0,
    samples: int | None = None,
    epochs: int | None = None,
    hardening_epochs: int | None = None,
    devices: int | None = None,
    overwrite: bool = False,
) -> None:
    """Train an FNO on a benchmark, harden it, and audit both. An interrupted run resumes.

    Args:
        problem: The equation.
        out: The folder for both models, the figures and the audit.
        size: The reduced size takes minutes on two cores. The paper's has its grid and data.
        seed: For the data, the weights and the attacks.
        samples: Training inputs, instead of the size's own number.
        epochs: Of clean training, instead of the size's own number.
        hardening_epochs: Of adversarial training, instead of the size's own number.
        devices: How many to use; by default all. A CPU is split into this many.
        overwrite: Replace an earlier run in that folder.
    """
    changes, chosen = {}, devices_from(devices)
    for option, field, value in (
        ("--samples", "num_train", samples),
        ("--epochs", "base_epochs", epochs),
        ("--hardening-epochs", "hardening_epochs", hardening_epochs),
    ):
        if value is not None:
            check_count(option, value)
            changes[field] = value
    bundle = dataclasses.replace(PROBLEMS[problem](size), **changes)
    results, report = run_and_audit(bundle, out, seed, overwrite, chosen, progress=True)
    Console().print(report)
    print(f"Saved the models in {out}, after {results['seconds']:.0f} s. See {out / 'report.html'}")


def generate(
    solver: Solver,
    data: Data,
    out: Path,
    seed: int = 0,
    devices: int | None = None,
    overwrite: bool = False,
) -> None:
    """Solve a batch of inputs, and save the pairs.

    Args:
        solver: The oracle.
        data: The inputs.
        out: The .npz file to write.
        seed: For inputs that are drawn.
        devices: How many to use; by default all. A CPU is split into this many.
        overwrite: Replace that file.
    """
    chosen = devices_from(devices)
    if out.suffix != ".npz":
        raise ValueError(f"--out must end in .npz, but is {out}.")
    claim_folder(out.parent, [out.name], overwrite)
    oracle = solver.build()
    xs = data.load(solver, _keys(seed)["train"], lambda problem: problem.num_train).inputs
    pairs = jax.device_get(label(oracle, xs, devices=chosen))
    if not pairs.ok.any():
        raise RuntimeError(describe_failures(oracle, xs, pairs.status))
    if not pairs.ok.all():
        print(f"Left out: {describe_failures(oracle, xs, pairs.status)}", file=sys.stderr)
    arrays = {"inputs": xs, "outputs": pairs.labels, "sample": np.arange(len(pairs.status))}
    if trees.shapes(pairs.model_inputs) != trees.shapes(xs):
        arrays["model_inputs"] = pairs.model_inputs
    write_arrays(out, **trees.take(jax.device_get(arrays), pairs.ok))
    print(f"Saved {np.count_nonzero(pairs.ok)} pairs in {out}")


def audit(
    model: list[str],
    solver: Solver,
    data: Data,
    budget: Budget,
    out: Path | None = None,
    names: list[str] | None = None,
    like: str | None = None,
    add_channel: bool = False,
    reference: str | None = None,
    max_error: float | None = None,
    suites: list[str] | None = None,
    attacked: int = 32,
    steps: int | None = None,
    max_seconds: float | None = None,
    max_solves: int | None = None,
    skip_check: bool = False,
    seed: int = 0,
    devices: int | None = None,
    overwrite: bool = False,
) -> None:
    """Find where one or more models and the oracle disagree, and report it.

    Args:
        model: Saved files, or module:name for JAX callables or PyTorch modules.
        solver: The oracle.
        data: The inputs.
        budget: How far an input may move. A benchmark has its own budget.
        out: A folder for report.html, audit.json and worst.npz.
        names: What to call the models.
        like: module:name of a model with the same structure, for files of your own classes.
        add_channel: Give PyTorch modules a channel axis that the inputs lack.
        reference: module:name of a more accurate oracle, to measure the solver's own error.
        max_error: Exit with status 3 if any clean or attacked relative error is larger (0.05 is
            five percent), or if one could not be measured.
        suites: A benchmark's shifted suites to measure, such as paper and broad.
        attacked: The most inputs to attack.
        steps: Of each attack.
        max_seconds: A limit on the time.
        max_solves: A limit on the solver calls.
        skip_check: Do not test the oracle's derivatives first.
        seed: For the attacks, and for inputs that are drawn.
        devices: How many to use; by default all. A CPU is split into this many.
        overwrite: Replace an earlier audit in that folder.
    """
    chosen, keys = devices_from(devices), _keys(seed)
    check_count("--attacked", attacked)
    if max_error is not None:
        check_positive("--max-error", max_error, or_zero=True)
    if names is None:
        names = list(map(name_of, model))
        names = names if len({*names}) == len(names) else model
    if not len({*names}) == len(names) == len(model):
        raise ValueError(f"The {len(model)} models need as many different --names.")
    oracle, models = (
        solver.build(),
        {n: model_from(spec, like, add_channel) for n, spec in zip(names, model, strict=True)},
    )
    dataset = data.load(solver, keys["test"], lambda problem: problem.num_test)
    constraint = budget.build(solver, dataset.inputs)
    if out is not None:
        claim_folder(out, result.FILES, overwrite)
    report = auditing.audit(
        *(models, oracle, dataset.inputs, constraint),
        key=keys["search"],
        outputs=dataset.outputs,
        suites={
            name: solver.problem("a benchmark for --suites").suite(name, 8) for name in suites or ()
        },
        samples=attacked,
        steps=steps,
        max_seconds=max_seconds,
        max_solves=max_solves,
        reference=None if reference is None else oracle_from(reference),
        check=not skip_check,
        devices=chosen,
    )
    if out is not None:  # First, so that a closed pipe loses nothing.
        report.save(out, overwrite=overwrite)
    Console().print(report)
    if out is not None:
        print(f"See {out / 'report.html'}")
    if max_error is not None and not report.worst_error <= max_error:
        worst = percent(report.worst_error)
        print(
            f"oracle-adv: the worst error is {worst}, and the limit is {percent(max_error)}.",
            file=sys.stderr,
        )
        sys.exit(GATE_FAILED)


def train(
    solver: Solver,
    data: Data,
    budget: Budget,
    out: Path,
    model: str | None = None,
    like: str | None = None,
    clean: bool = False,
    epochs: int | None = None,
    max_seconds: float | None = None,
    max_solves: int | None = None,
    learning_rate: float = loop.LEARNING_RATE,
    batch_size: int = 16,
    seed: int = 0,
    devices: int | None = None,
    overwrite: bool = False,
) -> None:
    """Harden a model, or train it on clean inputs. An interrupted run resumes.

    Args:
        solver: The oracle.
        data: The inputs.
        budget: How far an input may move. A benchmark has its own budget.
        out: The folder for model.safetensors and history.json.
        model: A saved file, or module:name. Without it, a benchmark makes a new one.
        like: module:name of a model with the same structure, for files of your own classes.
        clean: Train on the clean inputs, with no attack.
        epochs: The most passes over the inputs: 100, unless there is another limit.
        max_seconds: A limit on the training time.
        max_solves: A limit on the solver calls.
        learning_rate: The peak rate.
        batch_size: Pairs in each update.
        seed: For the order of the samples, and for inputs and weights that are drawn.
        devices: How many to use; by default all. A CPU is split into this many.
        overwrite: Replace an earlier run in that folder.
    """
    chosen, keys, oracle = devices_from(devices), _keys(seed), solver.build()
    if clean and budget != Budget():
        raise ValueError("--clean makes no attack, so it takes no budget.")
    if model is not None and Path(model).resolve() == (out / "model.safetensors").resolve():
        raise ValueError(
            f"--out would replace {model}, which the run needs to resume. Choose another."
        )
    dataset = data.load(solver, keys["train"], lambda problem: problem.num_train)
    constraint = None if clean else budget.build(solver, dataset.inputs)
    if model is None:
        pairs = label(oracle, trees.take(dataset.inputs, slice(64)), devices=chosen)
        start = solver.problem("--model").make_model(keys["model"], trees.take(pairs, pairs.ok))
    else:
        start = model_from(model, like)
    claim_folder(out, ("model.safetensors", "history.json"), overwrite)
    checkpoints = out / ".train-checkpoints"
    fit = lambda: loop.train(
        *(start, oracle, dataset.inputs, constraint),
        key=keys["search"],
        epochs=epochs,
        max_seconds=max_seconds,
        max_solves=max_solves,
        outputs=dataset.outputs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        directory=checkpoints,
        devices=chosen,
    )
    trained = resume_or_replace(fit, checkpoints, overwrite)
    save_model(out / "model.safetensors", trained.model)
    history, last = list(map(dataclasses.asdict, trained.history)), trained.history[-1]
    write_json(out / "history.json", {"format_version": 1, "history": history})
    shutil.rmtree(checkpoints)
    print(
        f"Saved {out / 'model.safetensors'} after {len(history)} epochs, {last.seconds:.0f} s and "
        f"{last.num_solves} solves. The last epoch's loss was {last.loss:.3g}."
    )
