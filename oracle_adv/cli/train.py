"""`oracle-adv train`: from a model and inputs to a trained model."""

import dataclasses
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from jaxtyping import PRNGKeyArray, PyTree

from ..core import trees
from ..execution.devices import Devices
from ..models.saving import save_model
from ..oracles.labels import label
from ..storage.atomic import write_json
from ..storage.folders import Results
from ..storage.pairs import write_arrays
from ..training import loop
from ..training.checkpoint import resume_or_replace
from ..training.history import TrainResult
from .budget import Budget
from .imports import model_from
from .messages import IGNORE_OUTPUTS, OVERWRITE, Switch, spelled_as
from .options import (
    Data,
    Solver,
    devices_from,
    keys_from,
)
from .results import claim_out
from .solves import Keeping

_MODEL = "model.safetensors"
_HISTORY = "history.json"
_SOLVES = "training_solves.npz"


def train(
    solver: Solver,
    data: Data,
    budget: Budget,
    keeping: Keeping,
    out: Path,
    model: str | None = None,
    like: str | None = None,
    add_channel: bool = False,
    clean: bool = False,
    epochs: int | None = None,
    max_seconds: float | None = None,
    max_solves: int | None = None,
    horizon: int | None = None,
    feedback: Literal["window", "channels"] | None = None,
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
        keeping: What happens to the solves of an ExternalOracle.
        out: The folder for model.safetensors, history.json and training_solves.npz.
        model: A saved file, or module:name for a JAX model or a PyTorch module, which is saved as
            a state dict. Without it, a benchmark makes a new one.
        like: module:name of a model with the same structure, for files of your own classes.
        add_channel: Give a PyTorch module a channel axis that the inputs lack.
        clean: Train on the clean inputs, with no attack.
        epochs: The most passes over the inputs: 100, unless there is another limit.
        max_seconds: A limit on the training time.
        max_solves: A limit on the solver calls. If it is small, each solve is chosen with care.
        horizon: For a model that is applied to its own output, the steps of its rollouts.
        feedback: With --horizon, what axis 0 of a state holds if that is larger than an output: a
            window of the latest frames, or the output's channels and then constant ones.
        learning_rate: The peak learning rate.
        batch_size: Pairs in each update.
        seed: For the order of the samples, and for inputs and weights that are drawn.
        devices: How many to use; by default all. A CPU is split into this many.
        overwrite: Replace an earlier run in that folder.
    """
    chosen_devices = devices_from(devices)
    keys = keys_from(seed)
    oracle = None if clean and solver.oracle is None else solver.build()
    model_file = out / _MODEL
    checkpoints = out / ".train-checkpoints"
    if clean and budget != Budget():
        raise ValueError("--clean makes no attack, so it takes no budget.")
    if model is not None and Path(model).resolve() == model_file.resolve():
        raise ValueError(
            f"--out would replace {model}, which the run needs to resume. Choose another."
        )
    dataset = data.load(solver, keys.train, split="train")
    if oracle is None and dataset.outputs is None:
        raise ValueError("Without --oracle, the file needs outputs. Name them with --output-key.")
    constraint = None
    if not clean:
        constraint = budget.build(
            solver, dataset.inputs, box=data.box, categories=dataset.categories
        )
    if model is None:
        initial_model = _new_model(solver, dataset.inputs, keys.model, chosen_devices)
    else:
        initial_model = model_from(model, like, add_channel)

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
            horizon=horizon,
            feedback=feedback,
            outputs=dataset.outputs,
            learning_rate=learning_rate,
            batch_size=batch_size,
            directory=checkpoints,
            devices=chosen_devices,
        )

    with (
        claim_out(out, (_HISTORY, _SOLVES, _MODEL), overwrite) as files,
        keeping.until_finished([oracle], out / ".train-solves", overwrite=overwrite) as kept,
    ):
        if kept.starts_afresh:
            shutil.rmtree(checkpoints, ignore_errors=True)
        with spelled_as(
            epochs="--epochs",
            max_seconds="--max-seconds",
            max_solves="--max-solves",
            horizon="--horizon",
            feedback="--feedback",
            every="--every",
            outputs=IGNORE_OUTPUTS,
            drop_endpoint="--drop-endpoint",
            learning_rate="--learning-rate",
            batch_size="--batch-size",
            add_channel=Switch("--add-channel", True),
            directory="--out",
            overwrite=OVERWRITE,
        ):
            trained = resume_or_replace(fit, checkpoints, overwrite)
        try:  # Saving comes first, so that a closed pipe loses nothing.
            _save(trained, files)
        finally:
            print(_summary(trained))
        shutil.rmtree(checkpoints)
        kept.saved = trained.solved
    print(f"Saved {model_file}")


def _save(trained: TrainResult, files: Results) -> None:
    history = [dataclasses.asdict(epoch) for epoch in trained.history]
    with files.writing() as staged:
        save_model(staged / _MODEL, trained.model)
        write_json(staged / _HISTORY, {"format_version": 1, "history": history})
        if trained.solved is not None:
            solved = trained.solved
            write_arrays(staged / _SOLVES, inputs=solved.inputs, outputs=solved.outputs)


def _summary(trained: TrainResult) -> str:
    last = trained.history[-1]
    if trained.held_out is not None:
        return (
            f"Trained for {len(trained.history)} rounds, {last.seconds:.0f} s and "
            f"{last.num_solves} solves. {trained.held_out}"
        )
    return (
        f"Trained for {len(trained.history)} epochs, {last.seconds:.0f} s and {last.num_solves} "
        f"solves. The last epoch's loss was {last.loss:.3g}."
    )


def _new_model(solver: Solver, xs: PyTree, key: PRNGKeyArray, devices: Devices) -> Callable:
    """A benchmark's untrained model, which takes its scales from the first few pairs."""
    benchmark = solver.benchmark(instead_of="--model")
    pairs = label(benchmark.oracle, trees.take(xs, slice(64)), devices=devices)
    return benchmark.make_model(key, trees.take(pairs, pairs.ok))
