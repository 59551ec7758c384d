"""The commands. Each takes its parsed options, calls the library and prints."""

import dataclasses
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree
from rich.console import Console

from ..auditing import driver as auditing
from ..auditing import result
from ..core import trees
from ..core.arguments import check_positive
from ..data.generation import label_on_host, save_pairs
from ..execution.devices import Devices
from ..models.saving import save_model
from ..oracles.labels import describe_failures, label
from ..oracles.protocol import AbstractOracle
from ..problems.experiment import run_and_audit
from ..problems.problem import Size
from ..report.wording import percent
from ..storage.atomic import claim_folder, write_json
from ..training import loop
from ..training.checkpoint import resume_or_replace
from ..training.history import TrainResult
from .imports import is_import, model_from, oracle_from
from .messages import IGNORE_OUTPUTS, OVERWRITE, Switch, spelled_as
from .options import PROBLEMS, Budget, Data, Solver, check_count_option, devices_from

GATE_FAILED = 3


class _Keys(NamedTuple):
    train: PRNGKeyArray
    test: PRNGKeyArray
    search: PRNGKeyArray
    model: PRNGKeyArray


def _keys(seed: int) -> _Keys:
    """The keys that `run` uses, so that an audit never draws the inputs that trained a model."""
    keys = jax.random.split(jax.random.key(seed), 5)
    return _Keys(train=keys[0], test=keys[1], search=keys[3], model=keys[4])


def _claim(folder: Path, names: tuple[str, ...], overwrite: bool) -> None:
    with spelled_as(overwrite=OVERWRITE):
        claim_folder(folder, names, overwrite)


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
        samples: How many training inputs, instead of the size's own number.
        epochs: Epochs of clean training, instead of the size's own number.
        hardening_epochs: Epochs of adversarial training, instead of the size's own number.
        devices: How many to use; by default all. A CPU is split into this many.
        overwrite: Replace an earlier run in that folder.
    """
    chosen_devices = devices_from(devices)
    check_count_option("--samples", samples)
    check_count_option("--epochs", epochs)
    check_count_option("--hardening-epochs", hardening_epochs)
    benchmark = PROBLEMS[problem](size)
    benchmark = dataclasses.replace(
        benchmark,
        num_train=samples or benchmark.num_train,
        base_epochs=epochs or benchmark.base_epochs,
        hardening_epochs=hardening_epochs or benchmark.hardening_epochs,
    )
    with spelled_as(overwrite=OVERWRITE, directory="--out"):
        results, report = run_and_audit(
            benchmark, out, seed=seed, overwrite=overwrite, devices=chosen_devices, progress=True
        )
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
    chosen_devices = devices_from(devices)
    keys = _keys(seed)
    if out.suffix != ".npz":
        raise ValueError(f"--out must end in .npz, but is {out}.")
    _claim(out.parent, (out.name,), overwrite)
    oracle = solver.build()
    xs = jax.tree.map(np.asarray, data.load(solver, keys.train, split="train").inputs)
    pairs = label_on_host(oracle, xs, chosen_devices)
    if not pairs.ok.any():
        raise RuntimeError(describe_failures(oracle, xs, pairs.status))
    if not pairs.ok.all():
        print(f"Left out: {describe_failures(oracle, xs, pairs.status)}", file=sys.stderr)
    save_pairs(out, xs, pairs)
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
        steps: The number of steps of each attack.
        max_seconds: A limit on the time.
        max_solves: A limit on the solver calls.
        skip_check: Do not test the oracle's derivatives first.
        seed: For the attacks, and for inputs that are drawn.
        devices: How many to use; by default all. A CPU is split into this many.
        overwrite: Replace an earlier audit in that folder.
    """
    chosen_devices = devices_from(devices)
    keys = _keys(seed)
    check_count_option("--attacked", attacked)
    if max_error is not None:
        with spelled_as(max_error="--max-error"):
            check_positive("max_error", max_error, or_zero=True)
    specs = _name_models(model, names)
    oracle = solver.build()
    models = {name: model_from(spec, like, add_channel) for name, spec in specs.items()}
    dataset = data.load(solver, keys.test, split="test")
    constraint = budget.build(solver, dataset.inputs)
    if out is not None:
        _claim(out, result.FILES, overwrite)
    shifted_suites = {
        name: solver.benchmark(instead_of="a benchmark for --suites").suite(name, 8)
        for name in suites or ()
    }

    with spelled_as(
        outputs=IGNORE_OUTPUTS,
        drop_endpoint="--drop-endpoint",
        samples="--attacked",
        steps="--steps",
        max_seconds="--max-seconds",
        max_solves="--max-solves",
        reference="--reference",
        check=Switch("--skip-check", False),
        add_channel=Switch("--add-channel", True),
        overwrite=OVERWRITE,
    ):
        report = auditing.audit(
            models,
            oracle,
            dataset.inputs,
            constraint,
            key=keys.search,
            outputs=dataset.outputs,
            suites=shifted_suites,
            samples=attacked,
            steps=steps,
            max_seconds=max_seconds,
            max_solves=max_solves,
            reference=None if reference is None else oracle_from(reference),
            check=not skip_check,
            devices=chosen_devices,
        )
        if out is not None:  # Before printing, so that a closed pipe loses nothing.
            report.save(out, overwrite=overwrite)
    Console().print(report)
    if out is not None:
        print(f"See {out / 'report.html'}")
    if max_error is not None:
        _gate(report.worst_error, max_error)


def _name_models(specs: list[str], names: list[str] | None) -> dict[str, str]:
    """Each `--model` under its name. That is its file's or its variable's, if those all differ."""
    if names is None:
        short = [spec.rpartition(":")[2] if is_import(spec) else Path(spec).stem for spec in specs]
        names = short if len(set(short)) == len(specs) else specs
    if not len(set(names)) == len(names) == len(specs):
        raise ValueError(f"The {len(specs)} models need as many different --names.")
    return dict(zip(names, specs, strict=True))


def _gate(worst_error: float, limit: float) -> None:
    """Exits unless the error is within the limit. An unknown error is NaN, which never is."""
    if worst_error <= limit:
        return
    message = f"the worst error is {percent(worst_error)}, and the limit is {percent(limit)}."
    print(f"oracle-adv: {message}", file=sys.stderr)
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
        learning_rate: The peak learning rate.
        batch_size: Pairs in each update.
        seed: For the order of the samples, and for inputs and weights that are drawn.
        devices: How many to use; by default all. A CPU is split into this many.
        overwrite: Replace an earlier run in that folder.
    """
    chosen_devices = devices_from(devices)
    keys = _keys(seed)
    oracle = solver.build()
    model_file = out / "model.safetensors"
    history_file = out / "history.json"
    checkpoints = out / ".train-checkpoints"
    if clean and budget != Budget():
        raise ValueError("--clean makes no attack, so it takes no budget.")
    if model is not None and Path(model).resolve() == model_file.resolve():
        raise ValueError(
            f"--out would replace {model}, which the run needs to resume. Choose another."
        )
    dataset = data.load(solver, keys.train, split="train")
    constraint = None if clean else budget.build(solver, dataset.inputs)
    if model is None:
        initial_model = _new_model(solver, oracle, dataset.inputs, keys.model, chosen_devices)
    else:
        initial_model = model_from(model, like)
    _claim(out, (model_file.name, history_file.name), overwrite)

    def fit() -> TrainResult:
        return loop.train(
            initial_model,
            oracle,
            dataset.inputs,
            constraint,
            key=keys.search,
            epochs=epochs,
            max_seconds=max_seconds,
            max_solves=max_solves,
            outputs=dataset.outputs,
            learning_rate=learning_rate,
            batch_size=batch_size,
            directory=checkpoints,
            devices=chosen_devices,
        )

    with spelled_as(
        epochs="--epochs",
        max_seconds="--max-seconds",
        max_solves="--max-solves",
        outputs=IGNORE_OUTPUTS,
        drop_endpoint="--drop-endpoint",
        learning_rate="--learning-rate",
        batch_size="--batch-size",
        directory="--out",
        overwrite=OVERWRITE,
    ):
        trained = resume_or_replace(fit, checkpoints, overwrite)
    save_model(model_file, trained.model)
    history = [dataclasses.asdict(epoch) for epoch in trained.history]
    write_json(history_file, {"format_version": 1, "history": history})
    shutil.rmtree(checkpoints)
    last = trained.history[-1]
    print(
        f"Saved {model_file} after {len(history)} epochs, {last.seconds:.0f} s and "
        f"{last.num_solves} solves. The last epoch's loss was {last.loss:.3g}."
    )


def _new_model(
    solver: Solver, oracle: AbstractOracle, xs: PyTree, key: PRNGKeyArray, devices: Devices
) -> Callable:
    """A benchmark's untrained model, which takes its scales from the first few pairs."""
    benchmark = solver.benchmark(instead_of="--model")
    pairs = label(oracle, trees.take(xs, slice(64)), devices=devices)
    return benchmark.make_model(key, trees.take(pairs, pairs.ok))
